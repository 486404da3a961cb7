//! A process whose program is a memfd, or was deleted and not replaced.

use std::time::{Duration, Instant, UNIX_EPOCH};

use exoscope_linux::{
    Damage, FileKind, Files, GuestText, Holdings, Inode, Look, NameCache, Place, Tasks, Unreadable,
};
use exoscope_memory::VirtAddr;
use foldhash::HashMap;

use super::groups::Groups;
use super::is_under;
use super::roster::Roster;
use super::subject::Subject;
use crate::checks::{Check, Observation, Pace, series};
use crate::{CheckName, Finding};

/// Some installers delete a program before they write the new one.
const TIME_TO_REPLACE: Duration = Duration::from_millis(500);
/// A package may take a program away for good. Malware deletes its own at once.
const INSTALLED_FOR: Duration = Duration::from_secs(60);
const SYSTEM_FOLDERS: [&str; 8] =
    ["/usr", "/bin", "/sbin", "/lib", "/lib64", "/opt", "/nix/store", "/gnu/store"];
/// Where a successor's name may have been forgotten, only a deletion this soon is suspect.
const AT_ONCE: Duration = Duration::from_secs(5);
/// Nothing is upgraded here.
const TEMPORARY_FOLDERS: [&str; 2] = ["/tmp", "/var/tmp"];
/// These file systems have no other record of their names than the cache.
const NEVER_FORGET: [&str; 4] = ["tmpfs", "ramfs", "rootfs", "devtmpfs"];
/// A runtime enters a container as a sealed copy of itself, so that the container cannot write to
/// the real one. These are the copies' names.
const RUNTIME_COPIES: [&[u8]; 4] =
    [b"memfd:runc_cloned:", b"memfd:crun_cloned:", b"memfd:lxc-attach", b"memfd:liblxc"];
/// Past this many processes or gaps, a look ends.
const MAX_REPORTS: usize = 1024;
/// How many processes of one program are reported, so that a swarm cannot crowd out other programs.
const MAX_PROCESSES: usize = 64;

pub(super) struct FilelessExec {
    programs: Groups<Place>,
    /// By dentry: what the last look knew of each program.
    known: HashMap<VirtAddr, Standing>,
    /// The name cache's count of evictions, in that look.
    evictions: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Standing {
    /// It has a name, if not always the one by which it was started.
    Linked,
    DeletedAt(Instant),
    /// The inode of this number was replaced or uninstalled, which may not show for ever.
    Excused(u64),
    /// The same, but only because a successor may have been forgotten.
    Presumed(u64),
    Suspect,
}

impl FilelessExec {
    pub fn new(roster: &Roster) -> Self {
        Self { programs: Groups::new(roster), known: HashMap::default(), evictions: None }
    }
}

impl Check for FilelessExec {
    fn run(&mut self, look: &Look<'_>) -> Result<Observation, Unreadable> {
        let (tasks, files, spaces) = (look.tasks()?, look.files()?, look.spaces()?);
        let names = files.names()?;
        let evictions = names.evictions();
        let earlier_evictions = std::mem::replace(&mut self.evictions, evictions);
        let judge = Judge { look, tasks: &tasks, files: &files, names, earlier_evictions };
        let key = |held: &Holdings| {
            spaces.at(held.memory).program()?.map(|file| Ok(files.file(file)?.place)).transpose()
        };
        let (programs, mut observation) = self.programs.update(look, "program", &key)?;
        let first_root =
            || files.root(programs.first()?.members(&tasks, &key).next()?.directories).ok();
        let (earlier, mut presumed) = (std::mem::take(&mut self.known), Vec::new());
        for program in programs {
            let dentry = program.key.dentry;
            if files.is_unhashed(dentry) == Ok(false) {
                self.known.insert(dentry, Standing::Linked);
                continue;
            }
            if observation.suspects.len() + observation.gaps.len() >= MAX_REPORTS {
                break;
            }
            let mut standing = earlier.get(&dentry).copied();
            for held in program.members(&tasks, &key).take(MAX_PROCESSES) {
                match judge.judge(program.key, &held, &mut standing, &first_root) {
                    Ok(suspect) => observation.suspects.extend(suspect),
                    Err(damage) => {
                        observation.gaps.push(
                            damage.in_table(format!("the program of process {}", held.task.pid)),
                        );
                        break;
                    }
                }
                if matches!(standing, Some(Standing::Presumed(_))) {
                    presumed.push(held.task.pid);
                }
                if standing != Some(Standing::Suspect) {
                    break;
                }
            }
            self.known.extend(standing.map(|standing| (dentry, standing)));
        }
        if !presumed.is_empty() {
            let pids = series(presumed.iter().take(MAX_PROCESSES));
            observation.limits.push(format!(
                "a deleted program is taken for upgraded, since the guest may have forgotten its successor's name: pid {pids}"
            ));
        }
        Ok(observation)
    }

    fn pace(&self) -> Pace {
        let is_waiting = |standing: &Standing| matches!(standing, Standing::DeletedAt(then) if then.elapsed() < 2 * TIME_TO_REPLACE);
        if self.known.values().any(is_waiting) { Pace::Undecided } else { Pace::Periodic }
    }
}

struct Judge<'j, 'l, 'a> {
    look: &'l Look<'a>,
    tasks: &'j Tasks<'l, 'a>,
    files: &'j Files<'l, 'a>,
    names: NameCache<'j, 'l, 'a>,
    earlier_evictions: Option<u64>,
}

impl Judge<'_, '_, '_> {
    fn judge(
        &self,
        program: Place,
        held: &Holdings,
        standing: &mut Option<Standing>,
        first_root: &dyn Fn() -> Option<Place>,
    ) -> Result<Option<Finding>, Damage> {
        let (files, address) = (self.files, self.files.dentry(program.dentry)?.inode);
        let (inode, name) = (files.inode(address)?, files.name(program.dentry)?);
        if files.is_memory(program)? {
            *standing = Some(Standing::Suspect);
            let is_runtime = RUNTIME_COPIES.iter().any(|copy| name.as_bytes().starts_with(copy));
            let is_excused = is_runtime && files.is_sealed(address)?;
            return Ok(if is_excused { None } else { self.finding(held, &inode, true) });
        }
        if inode.links != 0 {
            *standing = Some(Standing::Linked);
            return Ok(None);
        }
        if *standing == Some(Standing::Excused(inode.number))
            || self.is_replaced(program, &name, held)?
            || self.is_left_from_boot(&inode, first_root)?
            || *standing != Some(Standing::Suspect)
                && self.was_uninstalled(program, &inode, held)?
        {
            *standing = Some(Standing::Excused(inode.number));
            return Ok(None);
        }
        if *standing == Some(Standing::Presumed(inode.number))
            || *standing != Some(Standing::Suspect)
                && self.may_be_upgraded(program, &inode, held, standing.is_some())?
        {
            *standing = Some(Standing::Presumed(inode.number));
            return Ok(None);
        }
        // The guest's clock ends the wait sooner, unless it has stopped.
        let now = self
            .booted()
            .zip(self.look.time().ok())
            .map(|(booted, time)| booted.saturating_add(time.uptime));
        let is_recent = now.is_none_or(|now| now.saturating_sub(inode.changed) < TIME_TO_REPLACE);
        *standing = Some(match *standing {
            _ if !is_recent => Standing::Suspect,
            Some(Standing::Linked) if self.deleted_for(&inode) < TIME_TO_REPLACE => {
                Standing::DeletedAt(Instant::now())
            }
            Some(Standing::DeletedAt(then)) if then.elapsed() < TIME_TO_REPLACE => {
                Standing::DeletedAt(then)
            }
            _ => Standing::Suspect,
        });
        let is_suspect = *standing == Some(Standing::Suspect);
        Ok(is_suspect.then(|| self.finding(held, &inode, false)).flatten())
    }

    /// The time since an inode lost its last name, by the guest's clock.
    fn deleted_for(&self, inode: &Inode) -> Duration {
        let now =
            self.look.time().ok().and_then(|time| {
                time.booted.checked_add(time.uptime)?.duration_since(UNIX_EPOCH).ok()
            });
        now.unwrap_or_default().saturating_sub(inode.changed)
    }

    /// An updater may first move the old file aside, under a name that starts with the real one.
    fn is_replaced(
        &self,
        program: Place,
        name: &GuestText,
        held: &Holdings,
    ) -> Result<bool, Damage> {
        let started_as = self.tasks.name(held.task.address)?.name();
        let visible = name.as_bytes().strip_prefix(b".").unwrap_or(name.as_bytes());
        let was_moved = visible.starts_with(started_as.as_bytes());
        for name in [name].into_iter().chain(was_moved.then_some(&started_as)) {
            if let Some(successor) = self.names.beside(program.dentry, name)? {
                let kind = self.files.inode(self.files.dentry(successor)?.inode)?.kind;
                return Ok(matches!(kind, FileKind::Regular | FileKind::Link));
            }
        }
        Ok(false)
    }

    /// The initial RAM disk is emptied once the real root has taken over.
    fn is_left_from_boot(
        &self,
        inode: &Inode,
        first_root: &dyn Fn() -> Option<Place>,
    ) -> Result<bool, Damage> {
        if self.files.file_system_type(inode.file_system)? != "rootfs" {
            return Ok(false);
        }
        let root = first_root().map(|root| self.files.dentry(root.dentry)).transpose()?;
        Ok(root.is_some_and(|root| root.file_system != inode.file_system))
    }

    fn was_uninstalled(
        &self,
        program: Place,
        inode: &Inode,
        held: &Holdings,
    ) -> Result<bool, Damage> {
        Ok(inode.uid == 0
            && self.ran_for(program, inode, held)? >= Some(INSTALLED_FOR)
            && is_under(self.files.path(program)?.as_bytes(), &SYSTEM_FOLDERS))
    }

    /// Whether a successor may be there, whose name has left the cache.
    fn may_be_upgraded(
        &self,
        program: Place,
        inode: &Inode,
        held: &Holdings,
        was_seen: bool,
    ) -> Result<bool, Damage> {
        let before = if was_seen { self.earlier_evictions } else { Some(0) };
        let kind = self.files.file_system_type(inode.file_system)?;
        Ok(self.names.evictions().is_none_or(|now| Some(now) != before)
            && NEVER_FORGET.iter().all(|&name| kind != name)
            && self.ran_for(program, inode, held)? >= Some(AT_ONCE)
            && !is_under(self.files.path(program)?.as_bytes(), &TEMPORARY_FOLDERS))
    }

    /// From a process's start to its program's deletion.
    fn ran_for(
        &self,
        program: Place,
        inode: &Inode,
        held: &Holdings,
    ) -> Result<Option<Duration>, Damage> {
        let (files, mut deleted) = (self.files, inode.changed);
        let started = self
            .booted()
            .map(|booted| booted.saturating_add(Duration::from_nanos(held.start_time)));
        // A file of an overlay's lower layer keeps its times, and only its folder shows the change.
        if Some(deleted) < started && files.file_system_type(inode.file_system)? == "overlay" {
            let folder = files.dentry(files.dentry(program.dentry)?.parent)?;
            deleted = files.inode(folder.inode)?.changed;
        }
        Ok(started.map(|started| deleted.saturating_sub(started)))
    }

    /// The time from 1970 to the boot, by the guest's clock.
    fn booted(&self) -> Option<Duration> {
        self.look.time().ok()?.booted.duration_since(UNIX_EPOCH).ok()
    }

    fn finding(&self, held: &Holdings, inode: &Inode, is_memory: bool) -> Option<Finding> {
        let subject = Subject::read(self.look, held)?;
        let (path, Inode { number, size, .. }) = (subject.identity(), *inode);
        let (origin, does, why) = if is_memory {
            ("memfd", "runs a program that is only in memory", "was never in any directory")
        } else {
            (
                "deleted",
                "runs a program that was deleted",
                "has no name left, and no file has taken its place",
            )
        };
        let evidence = format!("inode {number}, of {size} bytes, {why}");
        let mut finding = subject.finding(
            self.look,
            CheckName::FilelessExec,
            number,
            format!("{does}, {path}"),
            evidence,
        );
        if !is_memory {
            finding.technique = "T1070.004";
        }
        Some(
            finding
                .text("origin", origin)
                .number("inode", number)
                .number("size", size)
                .identity(path),
        )
    }
}
