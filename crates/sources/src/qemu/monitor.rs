//! What is asked of QEMU's monitor. None of it stops the guest.

use std::path::{Path, PathBuf};
use std::time::Duration;

use exoscope_memory::x86_64::{RegisterSet, Vcpu};
use exoscope_memory::{PhysAddr, Registers, Run, RunState};
use serde_json::json;

use super::FOUND_SOCKET_PATIENCE;
use super::qmp::Qmp;
use super::registers::{sets, vcpus};
use crate::OpenError;
use crate::ram::{Layout, Region};

/// A watcher asks for the run state between sweeps, so it cannot wait long for a busy socket.
const RUN_STATE_PATIENCE: Duration = Duration::from_millis(50);

/// QEMU's own account of the guest's RAM, whose offsets are addresses in QEMU's process.
pub(super) fn layout(qmp: &mut Qmp) -> Result<Layout, OpenError> {
    let backends = qmp.execute("query-memdev", json!({}))?;
    let backends =
        backends.as_array().into_iter().flatten().filter_map(|backend| backend["id"].as_str());
    // Before QEMU 5.0, the default RAM had no backend.
    let names: Vec<&str> = backends.chain(["pc.ram"]).collect();
    let mut regions = Vec::new();
    for (start, len) in ram_ranges(&qmp.human("info mtree -f")?, &names) {
        let reply = qmp.human(&format!("gpa2hva {start}"))?;
        let address = reply.trim_end().rsplit_once(" is 0x").and_then(|(_, digits)| hex(digits));
        regions.extend(
            address.filter(|address| address.checked_add(len).is_some()).map(|offset| Region {
                start,
                len,
                block: 0,
                offset,
            }),
        );
    }
    if regions.is_empty() {
        return Err(OpenError::unusable(
            "QEMU reports no guest RAM",
            "check that this QEMU runs an x86 or arm64 machine",
        ));
    }
    Ok(Layout::new(regions))
}

/// Connects anew for each question.
pub(super) struct Monitor {
    socket: PathBuf,
}

impl Monitor {
    pub fn new(socket: &Path) -> Self {
        Self { socket: socket.to_owned() }
    }

    fn registers<T>(&self, parse: impl Fn(&str) -> Vec<T>) -> Option<Vec<T>> {
        let mut qmp = Qmp::connect(&self.socket, FOUND_SOCKET_PATIENCE).ok()?;
        Some(parse(&qmp.human("info registers -a").ok()?)).filter(|vcpus| !vcpus.is_empty())
    }
}

impl Registers for Monitor {
    fn vcpus(&self) -> Option<Vec<Vcpu>> {
        self.registers(vcpus)
    }

    fn sets(&self) -> Option<Vec<RegisterSet>> {
        self.registers(sets)
    }
}

impl RunState for Monitor {
    fn now(&self) -> Option<Run> {
        let mut qmp = Qmp::connect(&self.socket, RUN_STATE_PATIENCE).ok()?;
        let runs = qmp.execute("query-status", json!({})).ok()?["running"].as_bool()?;
        Some(if runs { Run::Running } else { Run::Paused })
    }
}

/// The parts of the system address space that these backends fill, from lines such as
/// `0000000000100000-000000003fffffff (prio 0, ram): pc.ram @0000000000100000 KVM`.
fn ram_ranges(tree: &str, backends: &[&str]) -> Vec<(PhysAddr, u64)> {
    let view = tree.split("FlatView #").find(|view| view.contains("AS \"memory\","));
    let parse = |line: &str| {
        let (range, rest) = line.trim_start().split_once(" (prio ")?;
        let (kind, name) = rest.split_once("): ")?;
        // Old machine types name a backend by its path, `/objects/ID`.
        let name = name.split_whitespace().next()?.rsplit('/').next()?;
        let (first, last) = range.split_once('-')?;
        let len = hex(last)?.checked_sub(hex(first)?)?.checked_add(1)?;
        // The BIOS write-protects its copy in RAM, which then shows as ROM.
        let is_ram = (kind.ends_with("ram") || kind.ends_with("rom")) && backends.contains(&name);
        is_ram.then_some((PhysAddr(hex(first)?), len))
    };
    view.unwrap_or_default().lines().filter_map(parse).collect()
}

pub(super) fn hex(digits: &str) -> Option<u64> {
    u64::from_str_radix(digits, 16).ok()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn only_backends_of_the_system_address_space_are_ram() {
        let tree = "FlatView #0\r\n AS \"cpu-smm-0\", root: memory\r\n\
            0000000000000000-00000000000fffff (prio 0, ram): pc.ram\r\n\
            FlatView #1\r\n AS \"memory\", root: system\r\n\
            0000000000000000-000000000009ffff (prio 0, ram): pc.ram KVM\r\n\
            00000000000c0000-00000000000c0fff (prio 0, rom): pc.ram @00000000000c0000 KVM\r\n\
            00000000fd000000-00000000fdffffff (prio 1, ram): vga.vram KVM\r\n\
            00000000fec00000-00000000fec00fff (prio 0, i/o): node1\r\n\
            0000000100000000-000000013fffffff (prio 0, ram): /objects/node1\r\n";
        let expected =
            [(PhysAddr(0), 0xa_0000), (PhysAddr(0xc_0000), 0x1000), (PhysAddr(1 << 32), 1 << 30)];
        assert_eq!(ram_ranges(tree, &["pc.ram", "node1"]), expected);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_range_is_parsed_exactly_or_dropped(first: u64, last: u64, noise in "\\PC*") {
            let tree = format!("AS \"memory\", root: system\n{first:016x}-{last:016x} (prio 0, ram): r\n{noise}");
            let expected = (first <= last).then(|| (PhysAddr(first), last - first + 1));
            prop_assert_eq!(ram_ranges(&tree, &["r"]), Vec::from_iter(expected));
        }
    }
}
