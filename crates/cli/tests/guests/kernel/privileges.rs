//! Marks in the credentials of processes that only sleep, and helpers that do not exist.

use exoscope_lab::Words;
use serde_json::json;

use super::stage::{Mark, Proof, Stage};
use crate::support::Result;

pub const SYMBOLS: &[&str] =
    &["init_cred", "root_user", "modprobe_path", "core_pattern", "poweroff_cmd", "reboot_cmd"];

pub fn marks(stage: &Stage<'_, impl Words>) -> Result<Vec<Mark>> {
    let (guest, memory) = (stage.guest, &stage.memory);
    guest.run("mkdir -p /etc && echo lab:x:1000:1000::/:/bin/sh >>/etc/passwd")?;
    let user = || anyhow::Ok(guest.run("su lab -c '/bin/workload idle 1 user'")?.parse::<u32>()?);
    let (kernels, borrower, overwritten, promoted, empowered) =
        (user()?, user()?, user()?, user()?, user()?);
    let own = |pid| anyhow::Ok(memory.task(pid)? + memory.offset("task_struct", "real_cred")?);
    let member = |pid, name| anyhow::Ok(memory.read(own(pid)?)? + memory.offset("cred", name)?);
    let mark = |pid: u32, reason: &str, words: &[(u64, u64)]| -> Result<Mark> {
        Ok(Mark::new(
            memory.write(words)?,
            json!({"check": "credentials", "pid": pid, "name": "user", "reason": reason}),
        ))
    };
    // The acting credentials follow the task's own.
    let lend =
        |pid, credentials| anyhow::Ok([(own(pid)?, credentials), (own(pid)? + 8, credentials)]);
    let helper = |setting: &str, value: &str, path: &str| -> Result<Mark> {
        let fields = json!({"check": "helper-path", "setting": setting, "value": value, "identity": format!("{setting}={path}")});
        Ok(Mark::new(
            memory.write_bytes(memory.symbol(setting)?, format!("{value}\0").as_bytes())?,
            fields,
        ))
    };
    let as_root = [
        (member(promoted, "uid")?, 0),
        (member(promoted, "euid")?, 0),
        (member(promoted, "user")?, memory.symbol("root_user")?),
    ];
    Ok(vec![
        mark(kernels, "kernel", &lend(kernels, memory.symbol("init_cred")?)?)?,
        mark(borrower, "borrowed", &lend(borrower, memory.read(own(1)?)?)?)?,
        mark(overwritten, "overwritten", &[(member(overwritten, "uid")?, 0)])?,
        mark(promoted, "gained", &as_root)?,
        mark(empowered, "gained", &[(member(empowered, "cap_effective")?, (1 << 38) - 1)])?,
        helper("modprobe_path", "/tmp/absent", "/tmp/absent")?,
        helper("core_pattern", "|/bin/sh /dev/shm/absent %p", "/dev/shm/absent")?,
        helper("poweroff_cmd", "/usr/.absent/off now", "/usr/.absent/off")?,
        // This one is a constant, of which only the first word changes.
        helper("reboot_cmd", "/tmp0/reboot", "/tmp0/reboot")?,
        Mark::seen(json!({"check": "kernel-rodata", "symbol": "reboot_cmd"})).needing(Proof::File),
    ])
}

/// A daemon that has given up root began as root, so only its history tells.
pub fn a_return_to_root_is_found(stage: &mut Stage<'_, impl Words>) -> Result {
    let pid: u32 = stage.guest.run("workload family")?.parse()?;
    let memory = &stage.memory;
    let euid = memory.read(memory.task(pid)? + memory.offset("task_struct", "real_cred")?)?
        + memory.offset("cred", "euid")?;
    // This finding takes three looks at every task, which gives the daemon its history.
    let sentinel = stage.guest.start_idle("sentinel")?;
    let own = memory.task(sentinel)? + memory.offset("task_struct", "real_cred")?;
    let edit = memory.write(&[(own, memory.symbol("init_cred")?)])?;
    stage.expect(vec![Mark::new(edit, json!({"check": "credentials", "pid": sentinel}))])?;

    let fields = json!({"check": "credentials", "pid": pid, "euid": 0, "reason": "gained"});
    let edit = stage.memory.write_bytes(euid, &[0; 4])?;
    stage.expect(vec![Mark::new(edit, fields).needing(Proof::Baseline)])
}
