//! Attaching to a guest of 16 GiB, against one of 1 GiB.

use anyhow::Result;
use exoscope_lab::{Guest, Kernel, Machine, Monitor, Ram};

use crate::measure::{race, report};

/// Allows for the noise of a shared host, and for where KASLR put each kernel.
const FLAT: f64 = 1.25;

pub fn run() -> Result<()> {
    for (ram, monitor) in [(Ram::File, Monitor::Free), (Ram::Private, Monitor::None)] {
        let boot = |mib| Machine { mib, ram, monitor, ..Machine::new(Kernel::V6_12) }.boot();
        let guests = [boot(1024)?, boot(16 * 1024)?];
        if ram == Ram::File {
            compare("live, shared RAM, QMP", &guests, |guest| guest.name().into());
            compare("RAM file", &guests, |guest| guest.ram_file().display().to_string());
        } else {
            compare("live, private RAM, no QMP", &guests, |guest| guest.name().into());
        }
    }
    Ok(())
}

fn compare(what: &str, guests: &[Guest; 2], target: impl Fn(&Guest) -> String) {
    let [mut small, mut large] = guests
        .each_ref()
        .map(target)
        .map(|target| move || drop(exoscope::Guest::open(&target).unwrap()));
    let [small, large] = race(31, 1, [&mut small, &mut large]);
    let figures = format!(
        "16 GiB {:.1} ms, 1 GiB {:.1} ms, ratio {:.2}",
        large * 1e3,
        small * 1e3,
        large / small
    );
    report(what, &figures, "does not grow", large < FLAT * small);
}
