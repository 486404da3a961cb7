//! How the pages of code and of read-only data are mapped.

use std::ops::Range;

use exoscope_linux::{Look, ModuleState, Phase, RegionKind, Unreadable, whole_pages};
use exoscope_memory::{CHUNK_SIZE, Mapping, VirtAddr};

use crate::checks::places::Places;
use crate::{CheckName, Finding};

/// Pages that are wrong in one way, by the addresses that the kernel knows them by.
struct Stretch {
    pages: Range<VirtAddr>,
    reason: &'static str,
    evidence: String,
}

pub(super) fn suspects(look: &Look<'_>) -> Result<Vec<Finding>, Unreadable> {
    if look.phase()? != Phase::Running {
        return Ok(Vec::new());
    }
    let (image, is_protected, mut stretches) =
        (look.kernel.image()?, look.protects_pages(), Vec::new());
    for section in [&image.text, &image.rodata].map(whole_pages) {
        let alias = look.image_alias(section.start)?;
        let aliases = mappings(look, alias..alias + (section.end - section.start));
        let own = mappings(look, section.clone());
        remapped(look, &own, &aliases, alias - section.start, &mut stretches)?;
        if is_protected {
            writable(&own, 0, "the kernel's own mapping", &mut stretches);
            writable(&aliases, alias - section.start, "the map of all RAM", &mut stretches);
        }
    }
    if let Some(modules) = look.modules().ok().filter(|_| look.protects_modules()) {
        let area = mappings(look, look.module_area());
        for module in modules.list().items.iter().filter(|module| module.state == ModuleState::Live)
        {
            let Some(memory) = modules
                .memory(module)
                .ok()
                .filter(|memory| memory.of_kind(RegionKind::Init).next().is_none())
            else {
                continue;
            };
            for region in
                memory.of_kind(RegionKind::Text).chain(memory.of_kind(RegionKind::ReadOnly))
            {
                writable(
                    &within(&area, &whole_pages(&region)),
                    0,
                    "the module's mapping",
                    &mut stretches,
                );
            }
        }
    }
    // A page that is made writable is so in both of its mappings.
    stretches.sort_by_key(|stretch| (stretch.pages.start, stretch.reason));
    stretches.dedup_by_key(|stretch| (stretch.pages.start, stretch.reason));
    let places = Places::new(look);
    Ok(stretches.into_iter().map(|stretch| finding(&places, stretch)).collect())
}

fn mappings(look: &Look<'_>, range: Range<VirtAddr>) -> Vec<Mapping> {
    let aligned = range.start - range.start.0 % CHUNK_SIZE..range.end;
    within(&look.kernel.page_tables.mappings(look.space.view(), aligned), &range)
}

fn within(mappings: &[Mapping], range: &Range<VirtAddr>) -> Vec<Mapping> {
    let first = mappings.partition_point(|mapping| mapping.start + mapping.len <= range.start);
    let clip = |mapping: &Mapping| {
        let (start, end) =
            (mapping.start.max(range.start), (mapping.start + mapping.len).min(range.end));
        Mapping {
            start,
            physical: mapping.physical + (start - mapping.start),
            len: end - start,
            ..*mapping
        }
    };
    mappings[first..].iter().take_while(|mapping| mapping.start < range.end).map(clip).collect()
}

fn writable(mappings: &[Mapping], shift: u64, which: &str, stretches: &mut Vec<Stretch>) {
    for mapping in mappings.iter().filter(|mapping| mapping.writable) {
        let evidence = || format!("{which} allows writes at {}", mapping.start);
        add(
            stretches,
            mapping.start - shift..mapping.start - shift + mapping.len,
            "writable",
            evidence,
        );
    }
}

/// The image lies in one piece, unless its frames are the hypervisor's. Then the map of all RAM says where.
fn remapped(
    look: &Look<'_>,
    own: &[Mapping],
    aliases: &[Mapping],
    shift: u64,
    stretches: &mut Vec<Stretch>,
) -> Result<(), Unreadable> {
    for mapping in own {
        for alias in within(aliases, &(mapping.start + shift..mapping.start + shift + mapping.len))
        {
            let (start, frame) =
                (alias.start - shift, mapping.physical + (alias.start - shift - mapping.start));
            let home = look.image_frame(start)?;
            if frame != home {
                add(stretches, start..start + alias.len, "remapped", || {
                    format!("{start} leads to physical address {frame}, but was loaded at {home}")
                });
            }
        }
    }
    Ok(())
}

fn add(
    stretches: &mut Vec<Stretch>,
    pages: Range<VirtAddr>,
    reason: &'static str,
    evidence: impl FnOnce() -> String,
) {
    match stretches.last_mut().filter(|last| last.reason == reason && last.pages.end == pages.start)
    {
        Some(last) => last.pages.end = pages.end,
        None => stretches.push(Stretch { pages, reason, evidence: evidence() }),
    }
}

fn finding(places: &Places<'_, '_>, Stretch { pages, reason, evidence }: Stretch) -> Finding {
    let (start, size, place) = (pages.start, pages.end - pages.start, places.name(pages.start));
    let summary = format!("{size} bytes of read-only pages at {place} are {reason}");
    Finding::new(
        places.look.kernel,
        CheckName::KernelRodata,
        format!("{reason} {start}"),
        summary,
        evidence,
    )
    .text("symbol", place.as_str())
    .text("reason", reason)
    .address("page", start)
    .number("size", size)
}
