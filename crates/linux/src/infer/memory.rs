//! `struct mm_struct`.

use exoscope_memory::VirtAddr;
use exoscope_types::Shape;

use super::findings::Findings;
use super::specimen::{Specimen, best, most, only};
use super::tasks::Tasks;

const WINDOW: u64 = 2048;
/// Linux allows a program's arguments and environment 6 MiB.
const MAX_STRINGS: u64 = 8 << 20;

pub(super) fn infer(found: &mut Findings<'_, '_>, tasks: &Tasks) -> Option<()> {
    let (evidence, word) = (found.evidence, found.evidence.word);
    let spaces =
        Vec::from_iter(tasks.user.iter().map(|task| evidence.copy(task.pointer(tasks.mm), WINDOW)));
    // The stack's start, the arguments and the environment follow one another, here as in memory.
    // The copy may reach into the next of its slab, so the first counts.
    let arguments = spaces.first()?.places(word).find(|&at| {
        most(&spaces, |mm| {
            let [stack, start, end, next, last] =
                [0, 1, 2, 3, 4].map(|index| mm.long(at + index * word));
            0 < stack
                && stack < start
                && start < end
                && end == next
                && next <= last
                && last - stack < MAX_STRINGS
        })
    })? + word;
    let reaches_arguments = |mm: &Specimen, pgd| {
        let (root, mut last) = (evidence.space.translate(mm.pointer(pgd)), [1]);
        let end = mm.pointer(arguments + word) - 1;
        let read = |root| {
            evidence.space.read_other(evidence.tables.of_process(root), end - 1, &mut last).is_ok()
                && last[0].is_ascii_graphic()
        };
        mm.long(pgd).is_multiple_of(32) && root.is_ok_and(read)
    };
    // Many may be in swap, or filtered out of a dump. Then x86's tables still map the kernel.
    let maps_kernel = |mm: &Specimen, pgd| {
        let root =
            evidence.space.translate(mm.pointer(pgd)).ok().filter(|root| root.0.is_multiple_of(32));
        let frame = root.and_then(|root| {
            evidence.translate(evidence.tables.of_process(root), tasks.idle.address)
        });
        frame.is_some() && frame == evidence.space.translate(tasks.idle.address).ok()
    };
    let places = || spaces[0].places(word).take_while(|&pgd| pgd < arguments);
    let witnesses = |pgd| (pgd, spaces.iter().filter(|mm| reaches_arguments(mm, pgd)).count());
    let pgd = only(places().filter(|&pgd| most(&spaces, |mm| maps_kernel(mm, pgd))))
        .or_else(|| best(places().map(witnesses).filter(|(_, count)| *count > 0)));
    if let Some(pgd) = pgd {
        found.accept(
            "mm_struct.pgd",
            pgd,
            Shape::Pointer(""),
            "it leads to page tables; they map the kernel or the arguments",
        );
    }
    for (path, index) in
        [("mm_struct.arg_start", 0), ("mm_struct.arg_end", 1), ("mm_struct.env_end", 3)]
    {
        found.accept(
            path,
            arguments + index * word,
            found.long(),
            "five addresses in the order of a new stack; they agree in each process",
        );
    }
    sizes(found, &spaces);
    Some(())
}

fn sizes(found: &mut Findings<'_, '_>, spaces: &[Specimen]) -> Option<()> {
    let (evidence, word) = (found.evidence, found.evidence.word);
    let in_code = evidence.offsets(&["task_statm"]);
    let sizes = evidence.offsets(&["task_vsize"]);
    let total = *only(sizes.intersection(&in_code).filter(|&&total| {
        total > 4 * word && most(spaces, |mm| (1..1 << 36).contains(&mm.long(total)))
    }))?;
    found.accept(
        "mm_struct.total_vm",
        total,
        found.long(),
        "the code of task_vsize and task_statm; it is a count of pages",
    );

    // Pages of files, anonymous ones, those in swap, and from Linux 4.5 shared ones.
    let used: &[u64] = if found.version < (4, 5) { &[0, 1] } else { &[0, 1, 3] };
    let is_read = |first: u64, stride: u64| {
        used.iter().all(|index| in_code.contains(&(first + index * stride)))
    };
    let why = "the code of task_statm; the counts add up to less than the whole";
    let fits = |count: u64, stride: u64| {
        most(spaces, |mm| {
            used.iter().all(|index| mm.long(count + index * stride) <= mm.long(total))
        })
    };
    if let Some(&first) = only(
        in_code
            .iter()
            .filter(|&&first| first != total && is_read(first, word) && fits(first, word)),
    ) {
        found.accept(
            "mm_struct.rss_stat.count",
            first,
            found.long().times(used.len() as u64 + 1),
            why,
        );
        return Some(());
    }
    // From Linux 6.2 each has a lock, a count, a list and a per-CPU part. The code uses either of the first.
    let (count, stride) = (word, 8 + 4 * word);
    let is_counter = |&first: &u64| {
        fits(first + count, stride)
            && most(spaces, |mm| evidence.is_listed(VirtAddr(mm.address.0 + first + count + 8)))
    };
    let starts = in_code
        .iter()
        .filter(|&&first| is_read(first, stride))
        .flat_map(|&first| [first, first.wrapping_sub(count)]);
    let first = only(
        std::collections::BTreeSet::from_iter(starts)
            .into_iter()
            .filter(|&first| first < WINDOW)
            .filter(is_counter),
    )?;
    found.sketch.size("percpu_counter", stride);
    found.fixed("percpu_counter.count", count, Shape::Integer(8));
    found.fixed("percpu_counter.counters", stride - word, Shape::Pointer(""));
    found.accept("mm_struct.rss_stat", first, Shape::Structure("percpu_counter").times(4), why);
    Some(())
}
