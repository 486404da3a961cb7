//! What cannot be done is refused, with the cause, before the guest is changed.

use super::hiding::Function;
use crate::bed::{Bed, Place};
use crate::support::Result;

pub fn refuse(bed: &Bed<'_>, options: &str, words: &[&str]) -> Result {
    let outcome = bed.run(&format!("exoscope trace $GUEST {options}"))?;
    outcome.assert_error(words[0]);
    assert!(words.iter().all(|word| outcome.stderr.contains(word)), "no {words:?} in {outcome:?}");
    Ok(())
}

pub fn bad_sites_and_a_second_tracer(bed: &Bed<'_>) -> Result {
    let function = Function::start(bed)?;
    let stops = || match bed.host {
        Place::Qemu(guest) => guest.events().unwrap().len(),
        Place::Xen(_) => 0,
    };
    let (before, kernel, pid) = (stops(), bed.symbol("__x64_sys_getpriority")?, &function.pid);
    for (options, words) in [
        ("--syscall opnat".into(), &["no system call \"opnat\"", "nearest are openat"][..]),
        ("--syscall sync --function comit_creds".into(), &["no kernel function", "commit_creds"]),
        ("--function jiffies_64".into(), &["data, and no code"]),
        (
            format!("--syscall sync --address {:x}", kernel + 1),
            &["inside an instruction", "--force"],
        ),
        ("--address ffffffff00001000".into(), &["nothing is mapped"]),
        (format!("--address {:x}", function.address), &["nothing is mapped", "--pid"]),
        (format!("--pid {pid} --address {:x}", function.address + 6), &["inside an instruction"]),
        (format!("--pid {pid} --address 1000"), &["nothing is mapped", "exoscope maps"]),
        ("--pid 99999 --address 1000".into(), &["no process 99999"]),
        ("--pid 2 --address 1000".into(), &["kernel thread"]),
    ] {
        refuse(bed, &options, words)?;
    }
    assert_eq!(stops(), before);

    let mut first = bed.attach("trace --syscall getpriority")?;
    refuse(bed, "--syscall sync", &["another exoscope has breakpoints"])?;
    bed.guest.run("calls count 4")?;
    first.stop()?;
    assert_eq!(first.of_kind("call").len(), 4);
    Ok(())
}
