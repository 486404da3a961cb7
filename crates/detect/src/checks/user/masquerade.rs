//! A process that poses as a kernel thread.

use exoscope_linux::{Look, Unreadable};

use super::roster::Roster;
use super::rounds::{Rounds, Verdict};
use super::subject::Subject;
use crate::CheckName;
use crate::checks::{Check, Observation};

/// How the names of kernel threads start, where no program's does.
const STEMS: [&str; 25] = [
    "cpuhp/",
    "idle_inject/",
    "irq/",
    "jbd2/",
    "kauditd",
    "kblockd",
    "kcompactd",
    "kdevtmpfs",
    "khugepaged",
    "khungtaskd",
    "kintegrityd",
    "ksoftirqd",
    "kswapd",
    "kthreadd",
    "kthrotld",
    "kworker",
    "migration/",
    "oom_reaper",
    "rcu_bh",
    "rcu_gp",
    "rcu_preempt",
    "rcu_sched",
    "rcu_tasks",
    "scsi_eh_",
    "watchdog/",
];
/// Twice the longest name of a kernel thread, with its brackets.
const ARGUMENTS_READ: u64 = 128;

/// It remembers a title that was a pose, in case that goes to swap.
pub(super) struct Masquerade(Rounds<Option<Vec<u8>>>);

impl Masquerade {
    pub fn new(roster: &Roster) -> Self {
        Self(Rounds::new(roster))
    }
}

impl Check for Masquerade {
    fn run(&mut self, look: &Look<'_>) -> Result<Observation, Unreadable> {
        let (tasks, spaces) = (look.tasks()?, look.spaces()?);
        Ok(self.0.make(look, "arguments", |held, title| {
            // A helper that the kernel starts has its maker's name until its exec is over.
            if held.task.in_exec {
                return Ok(Verdict::OPEN);
            }
            if let Some(arguments) = spaces.at(held.memory).arguments(ARGUMENTS_READ)? {
                *title = pose_in_title(&arguments).map(Into::into);
            }
            let name = tasks.name(held.task.address)?.name();
            let (place, pose) = match title {
                Some(title) => ("command line", title[..].into()),
                None if is_kernel_name(name.as_bytes()) => ("name", name),
                None => return Ok(Verdict::default()),
            };
            let finding = Subject::read(look, held).map(|subject| {
                let does = format!("poses as the kernel thread {pose}");
                let evidence = format!(
                    "its {place} is a kernel thread's, but it has a program and memory of its own"
                );
                let finding = subject.finding(look, CheckName::Masquerade, "", does, evidence);
                finding.text("pose", pose).identity(subject.identity())
            });
            Ok(finding.into_iter().collect())
        })?)
    }
}

fn is_kernel_name(name: &[u8]) -> bool {
    let name = name.strip_prefix(b"[").unwrap_or(name);
    STEMS.iter().any(|stem| name.starts_with(stem.as_bytes()))
}

/// `ps` shows a kernel thread as one word in brackets. Programs that use them write more than that.
fn pose_in_title(arguments: &[u8]) -> Option<&[u8]> {
    let mut words = arguments.split(|byte| b" \0".contains(byte)).filter(|word| !word.is_empty());
    let first = words.next()?;
    let is_pose = match first {
        [b'[', _, .., b']'] if words.next().is_none() => true,
        [b'[', ..] => is_kernel_name(first),
        // `migration/run` may be a path.
        _ => first.starts_with(b"k") && is_kernel_name(first),
    };
    is_pose.then_some(first)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn brackets_alone_are_no_pose() {
        for title in
            ["[kworker/0:1]\0\0", "[ext4-rsv-conver]  \0", "[kswapd0]\x00100\0", "kworker/u8:2\0"]
        {
            assert!(pose_in_title(title.as_bytes()).is_some(), "{title:?}");
        }
        for title in [
            "[\0-f\0x\0]\0",
            "[[\0a\0]]",
            "[lxc monitor] /var/lib/lxc web",
            "[celeryd@web:Main] -active-",
            "migration/run\0",
            "grep\0[kworker]\0",
            "[]",
            "",
        ] {
            assert_eq!(pose_in_title(title.as_bytes()), None, "{title:?}");
        }
    }
}
