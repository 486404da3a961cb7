//! Python, Volatility, C and Rust, each as installed.

mod c;
mod profile;
mod python;
mod rust;
mod volatility;

use std::cell::RefCell;

use anyhow::{bail, ensure};
use exoscope_lab::{Guest, Kernel, Machine, ProcessTable};
use serde_json::json;

use crate::bed::{Bed, Place};
use crate::oracle::populate;
use crate::support::Result;

fn boot(kernel: Kernel) -> Result<Guest> {
    let guest = Machine { cpus: 2, ..Machine::new(kernel) }.boot()?;
    populate(&guest).map(|()| guest)
}

fn bed(guest: &Guest) -> Bed<'_> {
    Bed { guest, host: Place::Qemu(guest), target: guest.name().into() }
}

/// Runs a test program, which must succeed. Its lines that start with `?` are run in the guest, and
/// those with `!` are orders for the host. Each gets one line in reply.
fn converse(bed: &Bed<'_>, line: &str) -> Result {
    let (running, edit, mut said) = (bed.spawn(line)?, RefCell::new(None), Vec::new());
    let obey = |order: &str| match (bed.host, &Vec::from_iter(order.split(' '))[..]) {
        (Place::Xen(dom0), ["status"]) => {
            let list = dom0.run(&format!("xl list {}", &bed.target["xen:".len()..]))?;
            Ok(if list.contains(" --p") || list.contains(" -bp") { "paused" } else { "running" }
                .into())
        }
        (Place::Qemu(guest), ["status"]) => {
            Ok(if guest.qmp("query-status", json!({}))?["running"] == true {
                "running"
            } else {
                "paused"
            }
            .into())
        }
        (Place::Qemu(guest), ["physical", address]) => {
            Ok(guest.memory()?.physical(address.parse()?)?.to_string())
        }
        (Place::Qemu(guest), ["offset", structure, member]) => {
            Ok(guest.memory()?.offset(structure, member)?.to_string())
        }
        (Place::Qemu(guest), ["hide", pid]) => {
            let memory = guest.memory()?;
            memory.prepare_marks(&[])?;
            edit.replace(Some(memory.hide_process(pid.parse()?, &[ProcessTable::TaskList])?));
            Ok(String::new())
        }
        (Place::Qemu(guest), ["undo"]) => {
            guest.memory()?.undo(edit.take().unwrap()).map(|()| String::new())
        }
        (Place::Qemu(guest), ["reboot"]) => guest.reboot().map(|()| String::new()),
        (Place::Qemu(guest), ["kill"]) => bed.shell(&format!("kill -9 {}", guest.pid())),
        _ => bail!("unknown order: {order}"),
    };
    loop {
        let line =
            running.lines.until(|_| true).map_err(|error| error.context(said.join("\n")))?.concat();
        match line.split_once(' ') {
            Some(("?", command)) => running.send(&bed.guest.run(command)?.replace('\n', "\x1f"))?,
            Some(("!", order)) => running.send(&obey(order)?)?,
            Some(("@@exit", status)) => {
                ensure!(status == "0", "it ended with {status}:\n{}", said.join("\n"));
                return Ok(());
            }
            _ => said.push(line),
        }
    }
}
