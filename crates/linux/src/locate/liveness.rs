//! Tells a kernel that runs from one that merely lies intact in memory.

use std::thread;
use std::time::{Duration, Instant, SystemTime};

use exoscope_memory::x86_64::Vcpu;
use exoscope_memory::{PhysAddr, ReadPlan, Run, Source};

use super::{Search, Trampoline, attach, image, physical_word, read_trampoline, register_tables};
use crate::{FoundBy, Kernel};

/// Even an idle guest's clock nearly always ticks within this time.
const TICK_PATIENCE: Duration = Duration::from_secs(2);
const TICK_POLL: Duration = Duration::from_millis(10);
/// A kernel whose last tick was this close to now, by its own clock, has only just run.
const JUST_NOW: Duration = Duration::from_secs(2);
/// Linux ticks at most a thousand times a second, and catches up after an idle spell.
const TICKS_PER_SECOND: u64 = 1000;
const LONGEST_IDLE_SECONDS: u64 = 10;
/// The time of day in the BIOS data area.
const BIOS_CLOCK: PhysAddr = PhysAddr(0x46c);

/// Whether a clock went on from `before` to `now`, and was not simply overwritten.
pub fn is_tick(before: u64, now: u64, elapsed: Duration) -> bool {
    (1..=(elapsed.as_secs() + LONGEST_IDLE_SECONDS) * TICKS_PER_SECOND)
        .contains(&now.wrapping_sub(before))
}

/// Whether the guest has left this kernel behind, though it may still lie intact in memory.
///
/// Ask only of a kernel whose clock has stopped: one that ticks is alive, whatever this says.
pub fn is_superseded(source: &Source, kernel: &Kernel, vcpus: Option<Vec<Vcpu>>) -> bool {
    let memory = kernel.memory(source);
    match vcpus {
        Some(vcpus) => {
            !register_tables(memory, &vcpus).any(|tables| image::maps(memory, tables, kernel))
        }
        // The registers have overruled that page table once already.
        None if kernel.found_by == FoundBy::Registers && kernel.anchor.is_none() => false,
        None => matches!(read_trampoline(memory, kernel), Trampoline::Disagrees),
    }
}

/// Whether another kernel runs in the same memory. This takes as long as an attach, and is for those
/// that leave no trace of a new boot in any fixed place.
pub fn has_successor(source: &Source, kernel: &Kernel) -> bool {
    kernel.found_by == FoundBy::Probe
        && attach(source, Search::Quick)
            .is_ok_and(|other| other.boot_identity() != kernel.boot_identity())
}

/// When the BIOS last ran. It sets this clock at each reset, and Linux leaves that page alone. UEFI
/// firmware has no such clock.
pub fn bios_clock(source: &Source, kernel: &Kernel) -> Option<u32> {
    let word = physical_word(kernel.memory(source), BIOS_CLOCK)?;
    Some(word as u32).filter(|&ticks| ticks != 0)
}

/// Whether the guest executes nothing now, on a machine that never goes back to its firmware. Then
/// nothing is writing over its kernel.
pub fn rests_in_kernel(source: &Source) -> bool {
    source.run_of_only_boot().is_some_and(|run| run != Run::Running)
}

/// Whether a live guest still runs this kernel, or is paused in it. Without registers, this waits
/// for the clock, and a paused guest cannot be told from one that is rebooting.
pub fn is_alive(source: &Source, kernel: &Kernel) -> bool {
    let vcpus = source.vcpus_without_pause();
    (vcpus.is_some() || rests_in_kernel(source)) && !is_superseded(source, kernel, vcpus)
        || ticking(source, std::slice::from_ref(kernel)).is_some()
}

/// A warning if a live guest may have left this kernel before it was found. It takes time only if
/// the guest's clock is wrong or has stopped.
pub fn doubt_of_life(source: &Source, kernel: &Kernel) -> Option<String> {
    if source.run_of_only_boot() == Some(Run::Crashed) {
        return Some("the guest has crashed, and this is what it left".into());
    }
    if source.presence.is_none() || kernel.found_by == FoundBy::Registers {
        return None;
    }
    let time =
        kernel.look(source, &mut ReadPlan::default(), |look| look.time().ok()).ok().flatten();
    let distance = |then: SystemTime| then.elapsed().unwrap_or_else(|ahead| ahead.duration());
    let has_just_run = time.is_some_and(|time| distance(time.booted + time.uptime) < JUST_NOW);
    (!has_just_run && !is_alive(source, kernel)).then(|| {
        "this kernel's clock stands still: the guest is paused or hung, or has rebooted and left it behind".into()
    })
}

/// The first of these kernels whose clock is seen to tick.
pub(super) fn ticking(source: &Source, kernels: &[Kernel]) -> Option<usize> {
    let ticks = |kernel: &Kernel| {
        kernel.look(source, &mut ReadPlan::default(), |look| look.ticks().ok()).ok().flatten()
    };
    let before: Vec<Option<u64>> = kernels.iter().map(ticks).collect();
    let start = Instant::now();
    while !kernels.is_empty() && start.elapsed() < TICK_PATIENCE {
        thread::sleep(TICK_POLL);
        let has_ticked = |(kernel, &before): (&Kernel, &Option<u64>)| {
            before
                .zip(ticks(kernel))
                .is_some_and(|(before, now)| is_tick(before, now, start.elapsed()))
        };
        if let Some(index) = kernels.iter().zip(&before).position(has_ticked) {
            return Some(index);
        }
    }
    None
}
