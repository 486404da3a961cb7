//! As many guests as a host has.

use std::collections::HashSet;

use exoscope_lab::{Kernel, Machine, Monitor, Ram};
use serde_json::json;

use super::{Served, named};
use crate::host::alone;
use crate::support::Result;

const GUESTS: usize = 40;

#[test]
#[ignore = "slow"]
fn forty_guests_that_boot_at_once_are_all_watched() -> Result {
    alone(|| {
        let mut served = Served::start("[[guests]]\nboot_timeout = '20m'")?;
        let start = |number: usize| {
            let (ram, monitor) = (
                [Ram::Private, Ram::Memfd][number % 2],
                [Monitor::Free, Monitor::None][number / 2 % 2],
            );
            named(
                &format!("guest-{number}"),
                Machine { ram, monitor, mib: 256, ..Machine::new(Kernel::V6_12) },
            )
            .start()
        };
        let guests = (0..GUESTS).map(start).collect::<Result<Vec<_>>>()?;
        // Two cores take minutes over this, which is longer than the lab waits for one line.
        for guest in &guests {
            (0..10).map(|_| guest.wait_for_shell()).find(Result::is_ok).expect("it boots")?;
        }
        for (number, guest) in guests.iter().enumerate() {
            served.expect(json!({"kind": "attached", "vm": format!("guest-{number}")}))?;
            served.follow(guest, &format!("in-{number}"))?;
        }
        let kinds = HashSet::<_>::from_iter(
            served.seen.iter().map(|record| record["kind"].as_str().unwrap()),
        );
        assert!(
            !["finding", "uncovered", "rebooted"].iter().any(|kind| kinds.contains(kind)),
            "{:#?}",
            served.of_kind("finding")
        );
        assert_eq!(served.of_kind("attached").len(), GUESTS);
        Ok(())
    })
}
