//! Marks in constants, and in pointers that the guest does not follow while it is idle.

use exoscope_lab::Words;
use serde_json::json;

use super::stage::{Mark, Proof, Stage, hex};
use crate::support::Result;

pub const SYMBOLS: &[&str] = &[
    "__stop_BTF",
    "kallsyms_names",
    "bad_inode_ops",
    "tcp4_seq_ops",
    "proc_root",
    "proc_root_operations",
    "proc_root_inode_operations",
    "null_fops",
    "tcp_prot",
    "udp_prot",
    "icmpv6_protocol",
    "n_tty_ops",
    "script_format",
    "capability_hooks",
    "dummy_change_carrier",
];

pub fn marks(stage: &Stage<'_, impl Words>) -> Result<Vec<Mark>> {
    let memory = &stage.memory;
    let (in_kernel, in_module) =
        (memory.symbol("__x64_sys_getpid")?, memory.symbol("dummy_change_carrier")?);
    let pointer = |at, target, member: &str| -> Result<Mark> {
        let fields = json!({"check": "function-pointer", "address": hex(at), "target": hex(target), "member": member});
        Ok(Mark::new(memory.write(&[(at, target)])?, fields))
    };
    let operation = |symbol, structure, member, target| {
        pointer(stage.member(symbol, structure, member)?, target, member)
    };
    let constant = |at: u64| -> Result<Mark> {
        let fields = json!({"check": "kernel-rodata", "address": hex(at & !7), "size": 8});
        Ok(Mark::new(memory.write_bytes(at, &[memory.read_unaligned(at)? as u8 ^ 1])?, fields)
            .needing(Proof::File))
    };

    // The second hook of the capabilities is asked whether the time may be set.
    let hook_size = memory
        .kernel()
        .layout("security_hook_list")?
        .members
        .values()
        .map(|(offset, size)| offset + size)
        .max()
        .unwrap();
    let security_hook = stage.member("capability_hooks", "security_hook_list", "hook")? + hook_size;
    let unlisted = memory.symbol("bad_inode_ops")?;
    let mut marks = vec![
        operation("tcp4_seq_ops", "seq_operations", "show", in_module)?,
        operation("proc_root_operations", "file_operations", "iterate_shared", in_kernel)?,
        operation("proc_root_inode_operations", "inode_operations", "mkdir", in_module)?,
        operation("tcp_prot", "proto", "recvmsg", in_module)?,
        operation("udp_prot", "proto", "ioctl", in_kernel)?.needing(Proof::Baseline),
        operation("icmpv6_protocol", "inet6_protocol", "err_handler", in_module)?,
        operation("n_tty_ops", "tty_ldisc_ops", "receive_buf", in_module)?,
        operation("script_format", "linux_binfmt", "core_dump", 0xffff_ffff_fee0_0000)?,
        operation("proc_root", "proc_dir_entry", "proc_dir_ops", memory.symbol("null_fops")?)?,
        pointer(security_hook, in_module, "settime")?,
        constant(memory.symbol("__stop_BTF")? - 12)?,
        Mark::new(
            memory.write(&[(unlisted, in_module)])?,
            json!({"check": "kernel-rodata", "symbol": "bad_inode_ops", "target": hex(in_module)}),
        ),
    ];
    // Older kernels have no symbols for their symbols. Each name starts with its length.
    if !["5.10.", "6.1."].iter().any(|old| memory.kernel().release().unwrap().starts_with(old)) {
        let next = |at: u64, _| anyhow::Ok(at + 1 + memory.read_unaligned(at)? % 256);
        marks.push(constant((0..40).try_fold(memory.symbol("kallsyms_names")?, next)? + 2)?);
    }
    Ok(marks)
}
