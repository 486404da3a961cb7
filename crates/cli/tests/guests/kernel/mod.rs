//! The checks of the kernel. A boot is slow, so each scene sets many marks at once.

mod benign;
pub mod code;
pub mod data;
pub mod hooks;
mod limits;
pub mod machine;
mod options;
pub mod privileges;
pub mod stage;
mod stopped;

use exoscope_lab::{Guest, Kernel, MODULES, Machine, Ram, Shell};

use self::stage::Stage;
use crate::support::{Result, Watching, on_each_kernel, run};

/// Every check then runs three times a second.
const BRISK: [&str; 2] = ["--interval", "10ms"];

fn boot(machine: Machine) -> Result<Guest> {
    let files = vec![machine.kernel.unwrap().fixtures()?];
    let guest = Machine { files, ..machine }.boot()?;
    prepare(&guest)?;
    guest.run(&MODULES.map(|name| format!("insmod /modules/{name}.ko")).join(" && "))?;
    Ok(guest)
}

pub fn prepare(guest: &Shell) -> Result {
    guest.run("mount -t tracefs tracefs /sys/kernel/tracing").map(drop)
}

pub fn watch(guest: &Guest, options: &[&str]) -> Result<Watching> {
    let mut watching = Watching::start(&[&BRISK, options].concat(), guest.name())?;
    watching.next("attached")?;
    Ok(watching)
}

on_each_kernel!(each_mark_is_found_and_cleared,
    quick: linux_5_10 V5_10, linux_7 V7;
    slow: linux_6_1 V6_1, linux_6_12 V6_12, linux_6_12_rt V6_12_RT);

fn each_mark_is_found_and_cleared(kernel: Kernel) -> Result {
    let ram = if kernel == Kernel::V6_12_RT { Ram::Private } else { Ram::File };
    let guest = boot(Machine { ram, ..Machine::new(kernel) })?;
    let mut watching = watch(&guest, &[])?;
    // A socket that is named is waited for, and the watch keeps taking it.
    let socket = format!("qmp:{}", guest.qmp_socket().display());
    let check = |words: &str| run(&format!("check --json{words}"), &socket);
    let vmlinuz = guest.kernel()?.vmlinuz.to_str().unwrap();
    let mut stage = Stage::new(&guest, guest.memory()?, &mut watching, &check, vmlinuz)?;

    let marks = [
        code::marks(&stage)?,
        data::marks(&stage)?,
        privileges::marks(&stage)?,
        machine::copy_of_cr4(&stage)?,
    ];
    stage.expect(marks.into_iter().flatten().collect())?;
    privileges::a_return_to_root_is_found(&mut stage)?;
    hooks::hidden_and_unknown_owners_are_found(&mut stage)?;
    hooks::redirections_are_found(&mut stage)?;
    machine::pages_are_found(&mut stage)?;
    machine::registers_are_found(&mut stage, false)?;
    stage.assert_clean();
    watching.stop()?;
    assert!(!guest.events()?.contains(&"STOP".into()));
    Ok(())
}

on_each_kernel!(an_image_and_a_late_watch_show_what_was_done_before,
    quick: linux_6_12 V6_12;
    slow: linux_5_10 V5_10, linux_6_1 V6_1, linux_6_12_rt V6_12_RT, linux_7 V7);

/// The watch meets the marks before the code that they replaced.
fn an_image_and_a_late_watch_show_what_was_done_before(kernel: Kernel) -> Result {
    let guest = boot(Machine::new(kernel))?;
    let mut early = watch(&guest, &["--only", "idt"])?;
    let (nothing, vmlinuz) = (|_: &str| unreachable!(), guest.kernel()?.vmlinuz.to_str().unwrap());
    let stage = Stage::new(&guest, guest.memory()?, &mut early, &nothing, vmlinuz)?;
    guest.run("insmod /fixtures/lab_hooks.ko && insmod /fixtures/lab_cpu.ko cr0_off=0x10000")?;
    let (holders, mut marks) = hooks::redirecting_programs(&guest)?;
    marks.extend(machine::pages(&stage)?);
    marks.extend(hooks::hide_owner(&stage)?);
    marks.extend(
        [code::marks(&stage)?, data::marks(&stage)?, privileges::marks(&stage)?]
            .into_iter()
            .flatten(),
    );
    marks.push(machine::write_protection());

    let image = guest.dump_elf()?;
    let cold = run("check --json --max-findings 0", &image);
    assert_eq!(
        (cold.status, cold.stderr.as_str()),
        (Some(1), "warning: guest-hang is skipped: it needs a running guest\n")
    );
    stage::assert_found(&cold.rows(), &marks, stage::Proof::Itself);

    let mut late = watch(&guest, &["--kernel", vmlinuz, "--max-findings", "0"])?;
    let count = marks.iter().filter(|mark| mark.proof <= stage::Proof::File).count();
    let found = (0..count).map(|_| late.next("finding")).collect::<Result<Vec<_>>>()?;
    stage::assert_found(&found, &marks, stage::Proof::File);
    // What the baseline has taken for the kernel's own would be a change once it is put back. That
    // goes for the security hook too, since it lies among the constants that the boot writes.
    marks.retain(|mark| mark.proof <= stage::Proof::File && mark.fields["member"] != "settime");
    stage.undo(marks)?;
    guest.run(&format!("rmmod lab_cpu lab_pages && kill {holders}"))?;
    (1..count).try_for_each(|_| late.next("cleared").map(drop))?;
    late.stop()?;
    assert_eq!(late.of_kind("finding").len(), count);
    Ok(())
}
