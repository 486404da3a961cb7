//! Lists the host's guests time and again, at a small part of the cost of listing them afresh.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::DirEntryExt;

use crate::qemu::QemuProcess;
use crate::{OpenError, Vm, xen};

/// Any process may yet run QEMU in its place. A new one is asked in this many scans in a row.
const YOUTH: u64 = 30;
/// Of the older ones, each scan asks this many.
const OLD_PER_SCAN: usize = 64;

/// One guest's machine.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Machine {
    /// What tells it from every other, and is fit for a file's name. No guest or user can choose it.
    pub key: String,
    /// Its names.
    pub vm: Vm,
}

/// Remembers which processes are no guests.
#[derive(Default)]
pub struct Scout {
    /// By process id and inode, which differs for the next process with that id.
    processes: HashMap<(i32, u64), Seen>,
    scans: u64,
}

struct Seen {
    machine: Option<Machine>,
    /// The scans that first and last listed it, and the last that asked what it runs.
    first: u64,
    last: u64,
    asked: u64,
}

impl Scout {
    /// The guests, and why Xen's are left out if they are.
    pub fn scan(&mut self) -> (Vec<Machine>, Option<OpenError>) {
        let mut machines = self.qemu_machines();
        if !xen::is_dom0() {
            return (machines, None);
        }
        // A domain's UUID lasts through its reboots, and its id does not.
        let machine = |vm: Vm| {
            let mut name = vm.uuid.clone().or(vm.id.clone()).unwrap_or_default();
            name.retain(|character| character.is_ascii_hexdigit());
            Machine { key: format!("xen-{name}"), vm }
        };
        let problem = xen::vms().map(|vms| machines.extend(vms.into_iter().map(machine))).err();
        (machines, problem)
    }

    fn qemu_machines(&mut self) -> Vec<Machine> {
        self.scans += 1;
        let now = self.scans;
        for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
            let Some(pid) = entry.file_name().to_str().and_then(|name| name.parse().ok()) else {
                continue;
            };
            let new = Seen { machine: None, first: now, last: now, asked: 0 };
            self.processes.entry((pid, entry.ino())).or_insert(new).last = now;
        }
        self.processes.retain(|_, seen| seen.last == now);

        // The first scan finds every process, whatever its age.
        let is_young = |seen: &Seen| seen.asked == 0 || seen.first > 1 && now - seen.first < YOUTH;
        let (young, mut old): (Vec<_>, Vec<_>) = (self.processes.iter_mut())
            .filter(|(_, seen)| seen.machine.is_none())
            .partition(|(_, seen)| is_young(seen));
        old.sort_unstable_by_key(|(_, seen)| seen.asked);
        for (&(pid, _), seen) in young.into_iter().chain(old.into_iter().take(OLD_PER_SCAN)) {
            seen.asked = now;
            seen.machine =
                QemuProcess::new(pid).map(|qemu| Machine { key: qemu.key(), vm: qemu.vm() });
        }
        self.processes.values().filter_map(|seen| seen.machine.clone()).collect()
    }
}
