//! The examples of the public crate.

use std::process::Command;

use exoscope_lab::Kernel;

use super::{bed, boot};
use crate::bed::example;
use crate::support::{Outcome, Result};

#[test]
fn the_examples_give_the_guests_own_answers() -> Result {
    let guest = boot(Kernel::V5_10)?;
    let pid = guest.start_idle("victim")?;
    guest.run("nc -l -p 7777 >/dev/null 2>&1 & until grep -qi :1e61 /proc/net/tcp /proc/net/tcp6; do usleep 10000; done")?;
    let assert_prints = |name, lines: &[String]| {
        let outcome = Outcome::of(Command::new(example(name)).arg(guest.name()));
        assert!(
            outcome.status == Some(0)
                && lines.iter().all(|line| outcome.stdout.contains(&format!("{line}\n"))),
            "{lines:?} {outcome:?}"
        );
    };
    assert_prints(
        "listings",
        &[
            format!("process {pid} victim"),
            format!("module {}", guest.run("head -n 1 /proc/modules | cut -d ' ' -f 1,2")?),
            ":7777 LISTEN".into(),
            format!("region {}", guest.run("head -n 1 /proc/1/maps | cut -d ' ' -f 1")?),
        ],
    );
    let bed = bed(&guest);
    assert_prints(
        "structures",
        &[
            format!("banner {:x} Linux version", bed.symbol("linux_banner")?),
            format!("program {pid} workload"),
        ],
    );

    guest.run("rmmod nls_utf8")?;
    let mut events = bed.spawn(&format!("{} $GUEST", example("events").display()))?;
    assert_eq!(events.lines.until(|line| line == "watching")?, ["0 findings", "watching"]);
    guest.run("insmod /modules/nls_utf8.ko")?;
    assert_eq!(
        (events.wait()?, events.warnings.join("; ")),
        (0, "insmod starts a module; nls_utf8 is loaded".into())
    );
    Ok(())
}
