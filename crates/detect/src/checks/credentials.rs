//! A task with credentials that it borrowed, or had no legitimate way to.
//!
//! Linux gives privilege only at an exec, or to a task that may already set its user id. And it
//! shares credentials only among the threads of one process.

use exoscope_linux::{Bearer, Credentials, CredentialsReader, Look, TaskId, Tasks, Unreadable};
use exoscope_memory::VirtAddr;
use foldhash::{HashMap, HashSet};

use super::{Check, Observation, gaps};
use crate::archive::{Notebook, StoredCredentials, restore_task, store_task};
use crate::{CheckName, Finding};

const CAP_SETUID: u64 = 1 << 7;
const NEARLY_ALL: u32 = 32;

#[derive(Default)]
pub(super) struct TaskCredentials {
    /// By task and program. An exec starts a history afresh.
    histories: HashMap<TaskId, History>,
}

#[derive(Clone, Copy)]
struct History {
    /// What the last look read, and whether it was found right.
    last: (Credentials, bool),
    /// The least that two looks in a row agreed on. One look may read credentials as they are freed.
    settled: Option<Credentials>,
}

/// What is wrong, in a word for programs and in a clause, and what shows it.
struct Fault(&'static str, String, String);

impl Check for TaskCredentials {
    fn save(&self, notebook: &Notebook) {
        let stored = self.histories.iter().filter_map(|(task, history)| {
            let Credentials { uids, fsuid, capabilities, inheritable, is_global, account } =
                history.settled?;
            Some((store_task(task), uids, fsuid, capabilities, inheritable, is_global, account))
        });
        notebook
            .write(CheckName::Credentials.as_str(), &Vec::<StoredCredentials>::from_iter(stored));
    }

    fn restore(&mut self, _: &Look<'_>, notebook: &Notebook) {
        let stored: Vec<StoredCredentials> =
            notebook.read(CheckName::Credentials.as_str()).unwrap_or_default();
        for (task, uids, fsuid, capabilities, inheritable, is_global, account) in stored {
            let settled =
                Credentials { uids, fsuid, capabilities, inheritable, is_global, account };
            self.histories.insert(
                restore_task(task),
                History { last: (settled, true), settled: Some(settled) },
            );
        }
    }

    fn take_baseline(&mut self, look: &Look<'_>) {
        for _ in 0..2 {
            let _ = self.run(look);
        }
    }

    fn run(&mut self, look: &Look<'_>) -> Result<Observation, Unreadable> {
        let tasks = look.tasks()?;
        let reader = tasks.credentials()?;
        let (all, damage) = reader.bearers();
        let (kernels, mut suspects) = (reader.of_kernel()?, Vec::new());
        // The oldest process that has some credentials is their owner, unless it began with none.
        let mut owners =
            HashMap::<VirtAddr, &Bearer>::with_capacity_and_hasher(all.len(), Default::default());
        let rank = |bearer: &Bearer| {
            (
                !bearer.is_kernel_thread
                    && reader
                        .unprivileged_start(bearer.task.address)
                        .is_ok_and(|uid| uid.is_some()),
                bearer.task.start_time,
            )
        };
        for bearer in &all {
            let owner = owners.entry(bearer.own).or_insert(bearer);
            if owner.task.pid != bearer.task.pid && rank(bearer) < rank(owner) {
                *owner = bearer;
            }
        }

        let mut reported = HashSet::default();
        let mut histories = HashMap::with_capacity_and_hasher(all.len(), Default::default());
        for bearer in all.iter().filter(|bearer| !bearer.is_kernel_thread && !bearer.task.in_exec) {
            let Ok(now) = reader.read(bearer.own) else { continue };
            let before = self.histories.get(&bearer.task).copied();
            let settled = before.and_then(|before| before.settled);
            let is_known = before.is_some_and(|before| before.last == (now, true));
            let fault = borrowed(bearer, kernels, &owners)
                .or_else(|| if is_known { None } else { unearned(&reader, bearer, &now, settled) });
            let settled = if is_known { Some(now) } else { settled };
            histories.insert(bearer.task, History { last: (now, fault.is_none()), settled });
            // Threads share their credentials, and the first thread comes first.
            let fault = fault.filter(|_| reported.insert(bearer.task.pid));
            suspects.extend(fault.and_then(|fault| finding(look, &tasks, bearer, &now, fault)));
        }
        if damage.is_empty() {
            self.histories = histories;
        } else {
            self.histories.retain(|task, _| tasks.is_alive(*task));
            self.histories.extend(histories);
        }
        Ok(Observation { suspects, gaps: gaps(&damage), ..Observation::default() })
    }
}

fn borrowed(
    bearer: &Bearer,
    kernels: VirtAddr,
    owners: &HashMap<VirtAddr, &Bearer>,
) -> Option<Fault> {
    let acting =
        (bearer.is_at_rest && bearer.acting != bearer.own).then_some(("cred", bearer.acting));
    [("real_cred", bearer.own)].into_iter().chain(acting).find_map(|(member, at)| {
        if at == kernels {
            return Some(Fault(
                "kernel",
                "has the kernel's own credentials".into(),
                format!("its {member} is {at}, which is init_task's"),
            ));
        }
        let owner =
            owners.get(&at).map(|owner| owner.task.pid).filter(|&pid| pid != bearer.task.pid)?;
        Some(Fault(
            "borrowed",
            format!("has the credentials of process {owner}"),
            format!("its {member} is {at}, as that process's is"),
        ))
    })
}

fn unearned(
    reader: &CredentialsReader<'_, '_, '_>,
    bearer: &Bearer,
    now: &Credentials,
    before: Option<Credentials>,
) -> Option<Fault> {
    if let Some(account) = reader.account(now).ok().filter(|&account| account != now.uids[0]) {
        let evidence = format!(
            "the kernel still accounts it to user {account}, which every change of user would have changed"
        );
        return Some(Fault(
            "overwritten",
            format!("had its user id overwritten with {}", now.uids[0]),
            evidence,
        ));
    }
    let is_root =
        |credentials: &Credentials| credentials.uids.contains(&0) || credentials.fsuid == 0;
    let gain = |root, evidence| {
        let what = if root { "has become root" } else { "has gained capabilities" };
        Some(Fault("gained", format!("{what} with no legitimate way to it"), evidence))
    };
    if !now.is_global {
        return None;
    }
    if let Some(before) = before {
        let could_be_root =
            is_root(&before) || before.is_global && before.capabilities & CAP_SETUID != 0;
        let became_root = is_root(now) && !could_be_root;
        let had = if before.is_global { before.capabilities } else { 0 };
        if became_root || now.capabilities & !had != 0 {
            return gain(
                became_root,
                format!(
                    "it was user {} with the capabilities {had:#x}, and has run no program since",
                    before.uids[1]
                ),
            );
        }
    }
    // Ambient capabilities survive an ordinary exec. They are inheritable until the program says
    // otherwise, and nobody hands on nearly all of them.
    let became_root = is_root(now) && now.inheritable & CAP_SETUID == 0;
    if !became_root && (now.capabilities & !now.inheritable).count_ones() < NEARLY_ALL {
        return None;
    }
    let uid = reader.unprivileged_start(bearer.task.address).ok()??;
    gain(
        became_root,
        format!("its program started as user {uid}, and was neither setuid nor given capabilities"),
    )
}

fn finding(
    look: &Look<'_>,
    tasks: &Tasks<'_, '_>,
    bearer: &Bearer,
    now: &Credentials,
    Fault(reason, what, proof): Fault,
) -> Option<Finding> {
    let TaskId { pid, address, .. } = bearer.task;
    let name = tasks.name(address).ok()?.name();
    let [uid, euid, _] = now.uids;
    let evidence = format!(
        "the task at {address} has uid {uid}, euid {euid} and the capabilities {:#x}; {proof}",
        now.capabilities
    );
    let finding = Finding::new(
        look.kernel,
        CheckName::Credentials,
        pid,
        format!("process {pid} ({name}) {what}"),
        evidence,
    )
    .number("pid", pid)
    .text("name", name)
    .number("uid", uid)
    .number("euid", euid)
    .text("reason", reason)
    .address("address", address)
    .address("credentials", bearer.own);
    Some(finding)
}
