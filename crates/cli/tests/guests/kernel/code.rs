//! Marks in code that the guest never runs.

use std::fs;

use anyhow::Context;
use exoscope_lab::Words;
use serde_json::{Value, json};

use super::stage::{Mark, Proof, Stage, hex};
use crate::support::Result;

pub const SYMBOLS: &[&str] = &[
    "_stext",
    "_etext",
    "x64_sys_call",
    "__x64_sys_getpid",
    "__x64_sys_swapoff",
    "__x64_sys_acct",
    "__x64_sys_pivot_root",
    "__x64_sys_quotactl",
    "__x64_sys_swapon",
    "__x64_sys_modify_ldt",
    "__x64_sys_iopl",
    "__x64_sys_ioperm",
    "__SCT__tp_func_rtc_set_time",
    "__start___jump_table",
    "dummy_xmit",
    "dummy_get_stats64",
];
const CALL: u8 = 0xe8;
const JUMP: u8 = 0xe9;
const NOP: u8 = 0x90;
/// Their first four bytes.
const FIVE_BYTE_NOPS: [u32; 2] = [0x0044_1f0f, 0x6666_6666];

fn branch(opcode: &[u8], from: u64, to: u64) -> Vec<u8> {
    [opcode, &(to.wrapping_sub(from + opcode.len() as u64 + 4) as u32).to_le_bytes()].concat()
}

pub fn marks(stage: &Stage<'_, impl Words>) -> Result<Vec<Mark>> {
    let memory = &stage.memory;
    let (getpid, module) = (
        memory.symbol("__x64_sys_getpid")?,
        u64::from_str_radix(&stage.guest.modules()?[0].address[2..], 16)? + 16,
    );
    // ftrace's site is first, or follows the four bytes of an `endbr64`.
    let site = |name| -> Result<u64> {
        let start = memory.symbol(name)?;
        Ok(if FIVE_BYTE_NOPS.contains(&(memory.read_unaligned(start)? as u32)) {
            start
        } else {
            start + 4
        })
    };
    let mark = |at, bytes: &[u8], more: Value| -> Result<Mark> {
        let mut fields =
            json!({"check": "kernel-text", "severity": "critical", "address": hex(at)});
        fields.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        Ok(Mark::new(memory.write_bytes(at, bytes)?, fields))
    };
    let leaving = |target| json!({"reason": "branch", "target": hex(target)});

    let (near, far, pushed) = (
        site("__x64_sys_acct")? + 5,
        site("__x64_sys_pivot_root")? + 5,
        site("__x64_sys_swapon")? + 5,
    );
    let (forged, trampoline) =
        (site("__x64_sys_quotactl")?, memory.symbol("__SCT__tp_func_rtc_set_time")?);
    let in_module = site("dummy_xmit")? + 5;
    let (silent, silent_in_module) =
        (site("__x64_sys_modify_ldt")? + 5, site("dummy_get_stats64")? + 5);
    let (label, len) = idle_jump_label(stage)?;
    let (stacked, halves) = (site("__x64_sys_iopl")? + 5, site("__x64_sys_ioperm")? + 5);
    let (low, high) = ((module as u32).to_le_bytes(), ((module >> 32) as u32).to_le_bytes());
    let mut marks = vec![
        mark(
            stacked,
            &[&[0x48, 0xb8][..], &module.to_le_bytes(), &[0x50, 0xc3]].concat(),
            leaving(module),
        )?,
        mark(
            halves,
            &[&[0x68][..], &low, &[0xc7, 0x44, 0x24, 0x04], &high, &[0xc3]].concat(),
            leaving(module),
        )?,
        mark(near, &branch(&[JUMP], near, module), leaving(module))?,
        mark(
            far,
            &[&[0x48, 0xb8][..], &module.to_le_bytes(), &[0xff, 0xe0]].concat(),
            leaving(module),
        )?,
        mark(
            pushed,
            &[&[0x68][..], &(module as u32).to_le_bytes(), &[0xc3]].concat(),
            leaving(module),
        )?,
        mark(
            in_module,
            &branch(&[JUMP], in_module, module),
            json!({"reason": "branch", "function": "dummy:dummy_xmit", "module": "dummy"}),
        )?,
        mark(
            forged,
            &branch(&[CALL], forged, getpid),
            json!({"reason": "ftrace", "function": "__x64_sys_quotactl", "target_name": "__x64_sys_getpid"}),
        )?,
        mark(
            trampoline,
            &branch(&[JUMP], trampoline, getpid),
            json!({"reason": "static-call", "target": hex(getpid)}),
        )?,
        mark(label, &vec![NOP; len], json!({"reason": "jump-label"}))?,
        mark(silent, &[NOP], json!({"function": "__x64_sys_modify_ldt"}))?.needing(Proof::File),
        mark(silent_in_module, &[NOP], json!({"reason": "changed", "module": "dummy"}))?
            .needing(Proof::Baseline),
    ];
    // That kernel still calls through its table.
    if !memory.kernel().release()?.starts_with("5.10.") {
        let (dispatch, opcode) = dispatch_of_swapoff(stage)?;
        marks.push(mark(dispatch, &branch(&opcode, dispatch, getpid), json!({"reason": "dispatch", "function": "x64_sys_call", "target_name": "__x64_sys_getpid"}))?);
    }
    Ok(marks)
}

/// The branch of `x64_sys_call` that leads to `swapoff`, with its opcode, as the kernel's file has it.
fn dispatch_of_swapoff(stage: &Stage<'_, impl Words>) -> Result<(u64, Vec<u8>)> {
    let (memory, file) = (&stage.memory, fs::read(&stage.memory.kernel().vmlinux)?);
    let (start, target) = (memory.symbol("x64_sys_call")?, memory.symbol("__x64_sys_swapoff")?);
    // `p_offset` of the first segment.
    let text = u64::from_le_bytes(file[72..80].try_into()?);
    let code = &file[(text + start - memory.symbol("_stext")?) as usize..][..1 << 14];
    let is_offset = |&at: &usize| {
        code[at..at + 4] == (target.wrapping_sub(start + at as u64 + 4) as u32).to_le_bytes()
    };
    let at = (2..code.len() - 4).find(is_offset).context("no branch to swapoff")?;
    let len = if matches!(code[at - 1], CALL | JUMP) { 1 } else { 2 };
    Ok((start + (at - len) as u64, code[at - len..at].to_vec()))
}

/// A jump label that is a no-op now, and its length.
fn idle_jump_label(stage: &Stage<'_, impl Words>) -> Result<(u64, usize)> {
    let memory = &stage.memory;
    let text = memory.symbol("_stext")?..memory.symbol("_etext")?;
    for entry in (memory.symbol("__start___jump_table")?..).step_by(16).take(1000) {
        let site = entry.wrapping_add(memory.read(entry)? as i32 as u64);
        match text
            .contains(&site)
            .then(|| memory.read_unaligned(site))
            .transpose()?
            .map(u64::to_le_bytes)
        {
            Some([0x66, NOP, ..]) => return Ok((site, 2)),
            Some([0x0f, 0x1f, 0x44, ..] | [0x66, 0x66, 0x66, ..]) => return Ok((site, 5)),
            _ => {}
        }
    }
    anyhow::bail!("every jump label jumps")
}
