//! One to five guests that track at once.

use anyhow::{Context, Result};
use exoscope_lab::xen::Dom0;

use crate::applications::milliseconds;
use crate::rig::{Rig, numbers};
use crate::table::Table;

const GUESTS: usize = 5;

/// They share one processor, so the time until the last is done is divided by their number.
pub fn measure(rig: &Rig, dom0: &Dom0) -> Result<String> {
    let histogram =
        rig.sizes.applications().into_iter().find(|application| application.name == "histogram");
    let histogram = histogram.context("there is no histogram")?;
    let mut table = Table::new(
        "Guests at once, each running the histogram under Boehm: ms for each guest",
        1..=GUESTS,
    );
    let mut crowd = Vec::new();
    for count in 1..=GUESTS {
        eprintln!("guests: {count}");
        crowd.push(rig.guest(dom0, &format!("guest-{count}"), rig.sizes.crowd_guest_mib())?);
        let tracked = rig.methods().map(|(row, method)| (row, "ooh", method));
        for (row, collector, method) in [("Boehm, full", "full", "")].into_iter().chain(tracked) {
            // Every guest has Xen's wall clock.
            let [now] = numbers(&crowd[0].guest, "date +%s")?;
            let (start, program, arguments) =
                (now + 3 + count as u64, histogram.program, &histogram.arguments);
            let command = format!(
                "START_AT={start} COLLECTOR={collector} OOH_METHOD={method} {program}-gc {arguments} >/tmp/result 2>&1 &"
            );
            crowd.iter().try_for_each(|served| served.guest.run(&command).map(drop))?;
            let mut longest = 0;
            for served in &crowd {
                let [_, whole, ..] = numbers::<5>(&served.guest, "wait $!; cat /tmp/result")?;
                longest = longest.max(whole);
            }
            table.add(row, milliseconds(longest) / count as f64);
        }
    }
    Ok(table.to_string())
}
