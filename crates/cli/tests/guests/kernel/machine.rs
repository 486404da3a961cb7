//! Marks in page tables and in registers.

use exoscope_lab::Words;
use serde_json::json;

use super::stage::{Mark, Stage, hex};
use crate::support::Result;

pub const SYMBOLS: &[&str] = &["cpu_tlbstate", "__per_cpu_offset"];
const SMEP: u64 = 1 << 20;
const SMAP: u64 = 1 << 21;

/// The constants that `lab_pages` makes writable, and those that it maps to a copy.
fn altered(stage: &Stage<'_, impl Words>) -> Result<(u64, u64)> {
    Ok((stage.memory.symbol("sys_call_table")?, stage.memory.symbol("__stop_BTF")? - (2 << 20)))
}

pub fn pages(stage: &Stage<'_, impl Words>) -> Result<Vec<Mark>> {
    let (writable, remapped) = altered(stage)?;
    stage
        .guest
        .run(&format!("insmod /fixtures/lab_pages.ko writable={writable} remapped={remapped}"))?;
    let executable = stage.guest.run("cat /sys/module/lab_pages/parameters/executable")?.parse()?;
    let marks = [
        json!({"check": "unowned-code", "address": hex(executable), "size": 4096, "bytes": format!("c3{:030}", 0)}),
        json!({"check": "kernel-rodata", "reason": "writable"}),
        json!({"check": "kernel-rodata", "reason": "remapped"}),
    ];
    Ok(marks.map(Mark::seen).into())
}

pub fn pages_are_found(stage: &mut Stage<'_, impl Words>) -> Result {
    stage.expect_until(pages(stage)?, "rmmod lab_pages")?;
    let (writable, remapped) = altered(stage)?;
    for (reason, address) in [("writable", writable), ("remapped", remapped)] {
        let finding = stage
            .records
            .of_kind("finding")
            .into_iter()
            .find(|finding| finding["reason"] == reason)
            .unwrap();
        let page = u64::from_str_radix(&finding["page"].as_str().unwrap()[2..], 16)?;
        assert!(address - page < finding["size"].as_u64().unwrap(), "{finding}");
    }
    Ok(())
}

pub fn write_protection() -> Mark {
    Mark::seen(
        json!({"check": "cpu-state", "cpu": 0, "what": "write protection", "register": "CR0"}),
    )
}

/// Only Xen gives the system-call entry, and its emulated processor has no SMAP.
pub fn registers_are_found(stage: &mut Stage<'_, impl Words>, is_xen: bool) -> Result {
    let off = if is_xen { SMEP } else { SMEP | SMAP };
    stage.guest.run(&format!(
        "insmod /fixtures/lab_cpu.ko cr0_off=0x10000 cr4_off={off} copy_idt=1 detour={}",
        u8::from(is_xen)
    ))?;
    let last = if is_xen { ("system-call entry", "LSTAR") } else { ("SMAP", "CR4") };
    let marks = [("SMEP", "CR4"), ("interrupt table", "IDTR"), last].map(|(what, register)| {
        Mark::seen(json!({"check": "cpu-state", "cpu": 0, "what": what, "register": register}))
    });
    stage.expect_until(marks.into_iter().chain([write_protection()]).collect(), "rmmod lab_cpu")
}

/// What a source with no registers can still show.
pub fn copy_of_cr4(stage: &Stage<'_, impl Words>) -> Result<Vec<Mark>> {
    let memory = &stage.memory;
    let copy = stage
        .member("cpu_tlbstate", "tlb_state", "cr4")?
        .wrapping_add(memory.read(memory.symbol("__per_cpu_offset")?)?);
    let fields = json!({"check": "cpu-state", "what": "SMAP", "register": "the kernel's copy of CR4", "address": hex(copy)});
    Ok(vec![Mark::new(memory.write(&[(copy, memory.read(copy)? & !SMAP)])?, fields)])
}
