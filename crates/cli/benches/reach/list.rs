//! A fresh list of processes, against a bare pointer chase over the same tasks.

use std::fs::File;
use std::hint::black_box;
use std::time::Duration;

use anyhow::Result;
use exoscope::CheckName::{HiddenModule, HiddenProcess, Idt, SyscallTable};
use exoscope::{Watch, WatchOptions};
use exoscope_lab::{Guest, Kernel, Machine, Ram};

use crate::measure::{fill, note, race, report};

const MICROSECONDS: f64 = 1e6;

pub fn run() -> Result<()> {
    for ram in [Ram::File, Ram::Private] {
        let label = if ram == Ram::File { "shared" } else { "private" };
        let boot = |processes| {
            let guest = Machine { mib: 1024, ram, ..Machine::new(Kernel::V6_1) }.boot()?;
            fill(&guest, processes).map(|()| guest)
        };
        let (small, large) = (boot(500)?, boot(5000)?);
        let mut handles =
            [exoscope::Guest::open(small.name())?, exoscope::Guest::open(large.name())?];
        let [mut few, mut many] =
            handles.each_mut().map(|handle| || drop(black_box(handle.process_names().unwrap())));
        if ram == Ram::File {
            let chase = Chase::new(&small)?;
            let [ours, bare] = race(201, 50, [&mut few, &mut || assert!(chase.run() >= 490)]);
            let figures = format!(
                "{:.1} µs, chase {:.1} µs, ratio {:.2}",
                ours * MICROSECONDS,
                bare * MICROSECONDS,
                ours / bare
            );
            report("list of 500, shared RAM", &figures, "at most 4", ours <= 4.0 * bare);
            let chase_many = Chase::new(&large)?;
            let [few, many] = race(
                101,
                20,
                [&mut || _ = black_box(chase.run()), &mut || _ = black_box(chase_many.run())],
            );
            note(
                "bare chase of 5,000 against 500",
                &format!(
                    "{:.1} µs, {:.1} µs, ratio {:.1}",
                    many * MICROSECONDS,
                    few * MICROSECONDS,
                    many / few
                ),
            );
        }
        scaling(
            &format!("list of 5,000 against 500, {label}"),
            race(101, 20, [&mut few, &mut many]),
        );

        let [mut few, mut many] =
            handles.each_mut().map(|handle| || drop(black_box(handle.processes().unwrap())));
        scaling(
            &format!("full ps of 5,000 against 500, {label}"),
            race(21, 1, [&mut few, &mut many]),
        );

        let mut options = WatchOptions::default();
        options.interval = Duration::ZERO;
        options.checks.only = vec![HiddenProcess, HiddenModule, SyscallTable, Idt];
        let mut watches =
            [Watch::open(small.name(), &options)?, Watch::open(large.name(), &options)?];
        let [mut few, mut many] = watches.each_mut().map(|watch| || drop(watch.sweep().unwrap()));
        scaling(
            &format!("sweep and four checks, 5,000 : 500, {label}"),
            race(51, 5, [&mut few, &mut many]),
        );
    }
    Ok(())
}

fn scaling(what: &str, [few, many]: [f64; 2]) {
    let figures = format!(
        "{:.0} µs, {:.1} µs, ratio {:.1}",
        many * MICROSECONDS,
        few * MICROSECONDS,
        many / few
    );
    report(what, &figures, "at most 12", many <= 12.0 * few);
}

/// Follows `tasks.next` through the RAM file and does nothing else: no page tables, no checks, no
/// pid and no name.
pub struct Chase {
    ram: memmap2::MmapRaw,
    direct_map: u64,
    first: u64,
    head: u64,
}

impl Chase {
    pub fn new(guest: &Guest) -> Result<Self> {
        let memory = guest.memory()?;
        let head = memory.symbol("init_task")? + memory.offset("task_struct", "tasks")?;
        let first = memory.read(head)?;
        let ram = memmap2::MmapOptions::new().map_raw_read_only(&File::open(guest.ram_file())?)?;
        Ok(Self { ram, direct_map: first - memory.physical(first)?, first, head })
    }

    #[allow(unsafe_code)]
    pub fn run(&self) -> usize {
        let (mut node, mut count) = (self.first, 0);
        let base = self.ram.as_ptr().wrapping_sub(self.direct_map as usize);
        while node != self.head {
            assert!(
                node.wrapping_sub(self.direct_map) <= self.ram.len() as u64 - 8 && node % 8 == 0
            );
            // SAFETY: the word is aligned and lies in the mapping.
            node = unsafe { base.wrapping_add(node as usize).cast::<u64>().read_volatile() };
            count += 1;
        }
        count
    }
}
