//! User space: its listings, its checks and `extract`. A boot is slow, so each serves every scene.

mod damage;
mod evidence;
pub mod listings;
pub mod marks;
mod real_programs;

use exoscope_lab::{Kernel, Machine, Ram, Shell};
use serde_json::Value;

use crate::support::{Outcome, Result, has, on_each_kernel, run};

/// Runs `exoscope WORDS` on the guest.
pub type Exoscope<'a> = &'a dyn Fn(&str) -> Outcome;

on_each_kernel!(listings_checks_and_evidence,
    quick: linux_5_10 V5_10, linux_7 V7;
    slow: linux_6_1 V6_1, linux_6_12 V6_12, linux_6_12_rt V6_12_RT);

fn listings_checks_and_evidence(kernel: Kernel) -> Result {
    let ram = if [Kernel::V6_1, Kernel::V7].contains(&kernel) { Ram::Private } else { Ram::File };
    let kernel_arguments = if kernel == Kernel::V6_12_RT { "vsyscall=xonly" } else { "" };
    let five_levels = kernel == Kernel::V7;
    let guest = Machine { ram, kernel_arguments, five_levels, ..Machine::new(kernel) }.boot()?;
    let exoscope = |words: &str| run(words, guest.name());
    let mut watching = crate::kernel::watch(&guest, &[])?;
    marks::start_look_alikes(&guest)?;
    let holder = listings::equal_the_guests_own(&guest, &exoscope)?;
    assert_eq!(exoscope("check --json").clean_rows(), [Value::Null; 0]);

    let marks = marks::leave(&guest, &mut watching)?;
    let findings = marks.are_found(&exoscope, &mut watching)?;
    let image = guest.dump_elf()?;
    evidence::is_saved(&guest, guest.name().as_ref(), &findings)?;
    evidence::pages_that_their_process_may_not_read_are_saved(&guest)?;
    marks.are_cleared(&guest, &exoscope, &mut watching)?;
    watching.stop()?;
    assert_eq!(watching.of_kind("finding").len(), marks.count());

    assert_eq!(marks.assert_in(&run("check --json", &image)).len(), findings.len());
    if kernel == Kernel::V6_12 {
        evidence::is_saved(&guest, image.as_ref(), &findings)?;
        evidence::bad_requests_are_refused(&guest)?;
        evidence::a_hidden_module_is_saved(&guest)?;
        listings::tables_show_what_json_does(&exoscope, holder);
    }
    if [Kernel::V5_10, Kernel::V6_12].contains(&kernel) {
        damage::costs_a_warning(&guest, holder)?;
    }
    Ok(())
}

/// A process that a fixture has left, and the address or port that it told of.
#[derive(Clone, Copy)]
pub struct Started {
    pub pid: u32,
    pub address: u64,
}

/// Runs a line that starts a fixture, and waits until that is ready.
pub fn start(guest: &Shell, line: &str) -> Result<Started> {
    Ok(start_all(guest, &[line])?[0])
}

fn start_all(guest: &Shell, lines: &[&str]) -> Result<Vec<Started>> {
    let line: String = lines.iter().map(|line| format!("echo $({line}); ")).collect();
    let output = guest.run(&line)?;
    let parse = |line: &str| {
        let (pid, address) = line.split_once(' ')?;
        Some(Started { pid: pid.parse().ok()?, address: hex(address)? })
    };
    output.lines().map(|line| parse(line).ok_or_else(|| anyhow::anyhow!("{output}"))).collect()
}

fn hex(text: &str) -> Option<u64> {
    u64::from_str_radix(text.trim_start_matches("0x"), 16).ok()
}
