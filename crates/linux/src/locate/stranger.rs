//! Says what memory holds, once it has turned out to hold no Linux.

use exoscope_memory::{PAGE_SIZE, PhysAddr, PhysicalMemory, Refusal, Source, VirtAddr};

use super::image::translate;
use super::physical_word;

/// How the block begins by which Windows starts other CPUs: a jump, of which one byte varies, and a flag.
const START_BLOCK: (u64, u64) = (0xffff_ffff_ffff_00ff, 0x1_0006_00e9);
/// The `:\Wi` of `NtSystemRoot` in the page that Windows shares with its programs, with 64 bits and 32.
const SYSTEM_ROOT: [VirtAddr; 2] = [VirtAddr(0xffff_f780_0000_0032), VirtAddr(0xffdf_0032)];
const SAMPLES: u64 = 256;
const LEAST_SAMPLES: usize = 16;

pub(super) fn name(source: &Source) -> Option<Refusal> {
    let memory = &**source.layouts.first()?;
    if let Some(likeness) = &source.account.likeness {
        Some(likeness.clone())
    } else if is_windows(source, memory) {
        Some(Refusal::new("it is the memory of a Windows guest", "only Linux guests can be read"))
    } else {
        is_random(memory).then(|| {
            Refusal::new(
                "its bytes look random: it is encrypted, as with AMD's SEV, or is compressed",
                "the host cannot read a confidential guest; take an image inside it, with AVML or LiME",
            )
        })
    }
}

fn is_windows(source: &Source, memory: &dyn PhysicalMemory) -> bool {
    let mut pages = (PAGE_SIZE..1 << 20).step_by(PAGE_SIZE as usize);
    let vcpus = source.vcpus_without_pause().unwrap_or_default();
    let has_root = |tables, at| {
        let word = translate(memory, tables, at).ok().and_then(|at| physical_word(memory, at));
        word.is_some_and(|word| word.to_le_bytes().eq_ignore_ascii_case(b":\0\\\0W\0i\0"))
    };
    pages.any(|page| {
        physical_word(memory, PhysAddr(page))
            .is_some_and(|word| word & START_BLOCK.0 == START_BLOCK.1)
    }) || vcpus.iter().any(|vcpu| {
        let mut all = [vcpu.page_tables(), vcpu.narrow_page_tables()].into_iter().zip(SYSTEM_ROOT);
        all.any(|(tables, at)| tables.is_some_and(|tables| has_root(tables, at)))
    })
}

/// An encrypted guest has pages of zeros that it never touched, and a few that it shares in the clear.
fn is_random(memory: &dyn PhysicalMemory) -> bool {
    let (step, mut page) = (
        (memory.size() / SAMPLES).next_multiple_of(PAGE_SIZE).max(PAGE_SIZE),
        [0; PAGE_SIZE as usize],
    );
    let places = memory.ranges().into_iter().flat_map(|range| {
        (range.start.0.next_multiple_of(step)..range.end.0).step_by(step as usize)
    });
    let commonest = |at| {
        memory.read(PhysAddr(at), &mut page).ok()?;
        let mut counts = [0_u16; 256];
        page.iter().for_each(|&byte| counts[usize::from(byte)] += 1);
        counts.into_iter().max().filter(|&count| count < PAGE_SIZE as u16)
    };
    let used = Vec::from_iter(places.take(4 * SAMPLES as usize).filter_map(commonest));
    // Among 4,096 random bytes, each comes up about 16 times.
    used.len() >= LEAST_SAMPLES
        && 10 * used.iter().filter(|&&count| count < 48).count() >= 8 * used.len()
}
