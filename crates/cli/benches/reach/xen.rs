//! What watching costs on Xen, against mapping on demand. This program also runs itself in dom0.

use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use exoscope_detect::{CheckName, CheckOptions, Watcher};
use exoscope_lab::Kernel;
use exoscope_lab::xen::{Config, Dom0, Domain, GuestType, Host, Release};
use exoscope_linux::{Search, attach};
use exoscope_memory::ReadPlan;
use exoscope_overhead::monitor::{PageCache, pages_fetched};

use crate::PROGRAM;
use crate::measure::{fill, note, race, report};

pub const IN_DOM0: &str = "in-dom0";
const KERNEL: Kernel = Kernel::V6_1;
const SWEEP: Duration = Duration::from_millis(50);
/// Until the first leases have ended, more is mapped than is read.
const SETTLING_SECONDS: u64 = 30;
const SPAN_SECONDS: u64 = 60;
/// The checks that read little but what the baseline does.
const LISTS: &str = "hidden-process,hidden-module,syscall-table,idt";
/// A PV guest's reads alternate between a page table and the page that it maps.
const KEPT_ON_DEMAND: usize = 2;
const MIB: f64 = (1 << 20) as f64;
/// Prints each call that maps, and makes no other stop.
const TRACE_MAPPING: &str = "strace -f -qq --seccomp-bpf -e trace=mmap -y -o /tmp/calls";

pub fn run() -> Result<()> {
    println!("Xen, dom0 and the guests share one emulated processor. Times are dom0's.");
    let mut host = Host { guest_mib: 4352, ..Host::new(Release::V4_17, KERNEL, PROGRAM) };
    host.programs.push((std::env::current_exe()?, "reach"));
    let dom0 = host.boot()?;
    for guest_type in [GuestType::Pv, GuestType::Pvh] {
        let label = format!("{guest_type:?}").to_uppercase();
        let config = |mib| Config { mib, ..Config::new(guest_type, KERNEL) };
        let large = dom0.create(&config(4096)).and_then(|guest| attach_mib(&dom0, guest.name()))?;
        let guest = dom0.create(&config(512))?;
        let small = attach_mib(&dom0, guest.name())?;
        let figures = format!("{small:.1} MiB of 512 MiB, {large:.1} MiB of 4 GiB");
        report(
            &format!("mapped to attach, {label}"),
            &figures,
            "under 128",
            small.max(large) < 128.0,
        );

        sweeps(&dom0, &guest, &format!("{label}, as booted"))?;
        fill(&guest, 500)?;
        sweeps(&dom0, &guest, &format!("{label}, 500 processes"))?;
        let all = steady_watch(&dom0, guest.name())?;
        let figures = format!(
            "{:.0} pages/s in {:.1} calls/s; {:.1} MiB stay mapped",
            all.pages_per_second, all.calls_per_second, all.mib
        );
        note(&format!("steady mapping with every check, {label}"), &figures);
    }
    Ok(())
}

fn sweeps(dom0: &Dom0, guest: &Domain<'_>, label: &str) -> Result<()> {
    let (_job, lines) = dom0.spawn(&format!("reach {IN_DOM0} {}", guest.name()))?;
    let figures = lines.until(|_| true)?.concat();
    let figures: Result<Vec<f64>, _> = figures.split(' ').map(str::parse).collect();
    let [kept, on_demand, pages_per_sweep] = figures?[..] else { anyhow::bail!("no figures") };
    let ratio = on_demand / kept;
    let figures =
        format!("{:.0} µs, on demand {:.0} ms, ratio {ratio:.0}", kept * 1e6, on_demand * 1e3);
    report(&format!("list, {label}"), &figures, "at least 50", ratio >= 50.0);

    let steady = steady_watch(dom0, &format!("--only {LISTS} {}", guest.name()))?;
    let share = 100.0 * steady.pages_per_second * SWEEP.as_secs_f64() / pages_per_sweep;
    let figures = format!(
        "{:.0} pages/s, on demand {:.0}: {share:.2}%",
        steady.pages_per_second,
        pages_per_sweep / SWEEP.as_secs_f64()
    );
    report(&format!("steady mapping, {label}"), &figures, "under 1%", share < 1.0);
    let figures =
        format!("{:.1} calls/s; {:.1} MiB stay mapped", steady.calls_per_second, steady.mib);
    note(&format!("its renewal, {label}"), &figures);
    Ok(())
}

/// Prints the seconds of a list with kept mappings and on demand, and the pages that a sweep reads.
pub fn in_dom0(target: &str) -> Result<()> {
    let mut guest = exoscope::Guest::open(target)?;
    let mut source = exoscope_sources::open(target.as_ref())?.source;
    let kernel = attach(&source, Search::Quick)?;
    PageCache::install(&mut source, KEPT_ON_DEMAND);
    let mut plan = ReadPlan::default();
    let mut on_demand = || {
        let names = kernel.look(&source, &mut plan, |look| look.tasks().unwrap().names());
        assert!(names.unwrap().items.len() >= 40);
    };
    const REPEATS: u32 = 100;
    let mut kept = || (0..REPEATS).for_each(|_| drop(black_box(guest.process_names().unwrap())));
    let [kept, on_demand] = race(21, 1, [&mut kept, &mut on_demand]);
    drop(guest);
    let pages = pages_per_sweep(target)?;
    println!("{} {on_demand} {pages}", kept / f64::from(REPEATS));
    Ok(())
}

/// A page counts once in a sweep, however often it is read. Each sweep walks the task list, and
/// runs only the least of the checks.
fn pages_per_sweep(target: &str) -> Result<u64> {
    let mut source = exoscope_sources::open(target.as_ref())?.source;
    let cache = PageCache::install(&mut source, 4096);
    let mut options = CheckOptions::default();
    options.only = vec![CheckName::Idt];
    let mut watcher = Watcher::new(source, Duration::ZERO, Duration::ZERO, options);
    let sweep = |_| {
        cache.flush();
        let before = pages_fetched();
        watcher.sweep(&mut Vec::new()).map(|()| pages_fetched() - before)
    };
    let counts = (0..40).map(sweep).collect::<Result<Vec<_>, _>>()?;
    ensure!(!watcher.has_ended(), "the watch has ended");
    counts.into_iter().min().context("no sweep")
}

fn attach_mib(dom0: &Dom0, name: &str) -> Result<f64> {
    dom0.run(&format!("{TRACE_MAPPING} exoscope info {name}"))?;
    Ok(mapped_so_far(dom0)?.1 / MIB)
}

struct Steady {
    calls_per_second: f64,
    pages_per_second: f64,
    mib: f64,
}

fn steady_watch(dom0: &Dom0, words: &str) -> Result<Steady> {
    let (_watch, lines) = dom0.spawn(&format!("{TRACE_MAPPING} exoscope watch {words}"))?;
    lines.until(|line| line.contains("attached"))?;
    std::thread::sleep(Duration::from_secs(SETTLING_SECONDS));
    let (start, before) = (Instant::now(), mapped_so_far(dom0)?);
    std::thread::sleep(Duration::from_secs(SPAN_SECONDS));
    let (seconds, after) = (start.elapsed().as_secs_f64(), mapped_so_far(dom0)?);
    let kib =
        "awk '/^[0-9a-f]+-/ { ours = /privcmd/ } ours && /^Size/ { kib += $2 } END { print kib }'";
    let kib: f64 = dom0.run(&format!("{kib} /proc/$(pidof exoscope)/smaps"))?.parse()?;
    Ok(Steady {
        calls_per_second: (after.0 - before.0) / seconds,
        pages_per_second: (after.1 - before.1) / 4096.0 / seconds,
        mib: kib / 1024.0,
    })
}

/// The calls and the bytes in the trace.
fn mapped_so_far(dom0: &Dom0) -> Result<(f64, f64)> {
    let sums = dom0.run(
        "awk -F, '/privcmd/ { calls++; bytes += $2 } END { print calls, bytes }' /tmp/calls",
    )?;
    let (calls, bytes) = sums.split_once(' ').context("nothing was mapped")?;
    Ok((calls.parse()?, bytes.parse()?))
}
