//! Many guests on one budget.

use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use exoscope_lab::{Guest, Kernel, Machine, ProcessTable, Ram};

use super::Running;
use crate::measure::{fill, note, report};

const GUESTS: usize = 20;
const IMAGES: usize = 200;
const PROCESSES: usize = 150;
const SETTLING: Duration = Duration::from_secs(40);
/// Twice the longest delay.
const SPAN: Duration = Duration::from_secs(60);

pub fn twenty_guests(ram: Ram, label: &str) -> Result<()> {
    let machine = Machine { ram, ..Machine::new(Kernel::V6_12) };
    let mut guests = vec![machine.boot()?];
    fill(&guests[0], PROCESSES)?;
    let service = Running::service(&["env"], "", &[])?.attached(1)?;
    sleep(SETTLING / 8);
    let (heap_of_one, mut waits) = (service.heap()?, Vec::new());
    while guests.len() < GUESTS {
        guests.push(machine.boot()?);
        let booted = Instant::now();
        service.next("attached")?;
        waits.push(booted.elapsed().as_secs_f64());
        fill(&guests[guests.len() - 1], PROCESSES)?;
    }
    report_times(&format!("from a new guest's shell to attached, {label}"), waits);
    let victims = guests.iter().map(victim).collect::<Result<Vec<_>>>()?;
    sleep(SETTLING);
    let (share, heap, late) = (service.share(SPAN)?, service.heap()?, late_guests(&service)?);

    let mut delays = Vec::new();
    for (guest, pid) in guests.iter().zip(victims) {
        let memory = guest.memory()?;
        memory.task(pid)?;
        sleep(Duration::from_millis(fastrand::u64(..1500)));
        let mark = memory.hide_process(pid, &[ProcessTable::TaskList])?;
        let marked = Instant::now();
        let finding = service.next("finding")?;
        delays.push(marked.elapsed().as_secs_f64());
        ensure!(finding["vm"] == guest.name() && finding["pid"] == pid, "{finding}");
        memory.undo(mark)?;
    }
    report_times(&format!("from hiding a process to its finding, {label}"), delays);
    let files = fs::read_dir(service.folder.path().join("state/baselines"))?;
    let on_disk: u64 = files.filter_map(|file| Some(file.ok()?.metadata().ok()?.len())).sum();
    drop(service);

    let plain = Running::plain(guests.iter().map(Guest::name))?.attached(GUESTS)?;
    sleep(SETTLING / 4);
    let (plain_share, plain_heap) = (plain.share(SPAN / 4)?, plain.heap()? / GUESTS as f64);
    let figures = format!(
        "{share:.2}% of a core, {:.2} of a plain watch's {plain_share:.1}%; {late} late",
        share / plain_share
    );
    report(&format!("{GUESTS} idle guests, {label}"), &figures, "under 5%", share < 5.0);
    let further = (heap - heap_of_one) / (GUESTS - 1) as f64;
    let figures =
        format!("{further:.1} MiB, {:.2} of a plain watch's {plain_heap:.0}", further / plain_heap);
    report(
        &format!("heap for each further guest, {label}"),
        &figures,
        "under 16 MiB",
        further < 16.0,
    );
    let figures = format!("{heap_of_one:.0} MiB; {} MiB", (on_disk / GUESTS as u64) >> 20);
    note(&format!("heap with one guest; disk for each, {label}"), &figures);
    Ok(())
}

/// How many it says are past their longest delays.
fn late_guests(service: &Running) -> Result<usize> {
    let rows = String::from_utf8(service.command("top --json").output()?.stdout)?;
    Ok(rows.matches(r#""is_late":true"#).count())
}

/// A process that is not the last of the list, which the guest would write to.
fn victim(guest: &Guest) -> Result<u32> {
    let pid = guest.start_idle("victim")?;
    guest.start_idle("spacer").map(|_| pid)
}

fn report_times(what: &str, mut seconds: Vec<f64>) {
    seconds.sort_by(f64::total_cmp);
    let (median, longest) = (seconds[seconds.len() / 2], seconds[seconds.len() - 1]);
    report(
        what,
        &format!("median {median:.2} s, longest {longest:.2} s"),
        "within 2 s",
        longest <= 2.0,
    );
}

pub fn two_hundred_images() -> Result<()> {
    let guest = Machine::new(Kernel::V6_12).boot()?;
    fill(&guest, PROCESSES)?;
    let (image, mut images) = (guest.dump_raw(384)?, Vec::new());
    for number in 0..IMAGES {
        images.push(guest.folder().join(format!("lab-image-{number}")));
        fs::hard_link(&image, &images[number])?;
    }
    for budget in [20.0, 5.0] {
        let service = Running::service(&["env"], &format!("budget = '{budget}%'"), &images)?
            .attached(IMAGES)?;
        sleep(SETTLING * 3);
        let share = service.share(SPAN)?;
        let late = late_guests(&service)?;
        let figures = format!(
            "{share:.2}%, or {:.2} of it; {late} late; {:.0} MiB",
            share / budget,
            service.heap()?
        );
        report(
            &format!("{IMAGES} images on a budget of {budget}%"),
            &figures,
            "within 10%",
            (share / budget - 1.0).abs() <= 0.1,
        );
    }
    Ok(())
}
