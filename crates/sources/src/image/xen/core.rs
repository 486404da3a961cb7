//! `xl dump-core`: an ELF file with a section of pages, and one that gives the frame of each.

use std::sync::Arc;

use exoscope_memory::PAGE_SIZE;

use super::{CONTEXT, from_context, narrow_guest};
use crate::OpenError;
use crate::image::pass::Pass;
use crate::image::scattered::{Place, Scattered};
use crate::image::store::{Bytes, Fields, Store};
use crate::image::{Image, MAX_RAM, Progress, absurd, damaged};

/// Xen writes seven.
const MAX_SECTIONS: u64 = 64;
const MAX_VCPUS: u64 = 8192;
const NO_FRAME: u64 = u64::MAX;
const EM_386: u64 = 3;

/// The offset and size of each section that is of use.
struct Sections {
    contexts: (u64, u64),
    frames: (u64, u64),
    pages: (u64, u64),
    is_paravirtualized: bool,
}

impl Sections {
    /// The names come last in the file, so one that is cut off has none. The order is fixed.
    fn read(store: &dyn Store, header: &Fields<64>) -> Option<Self> {
        let (table, count) = (header.little(40, 8), header.little(60, 2).min(MAX_SECTIONS));
        let section = |index: u64| store.fields::<64>(table.checked_add(64 * index)?);
        let all: Vec<Fields<64>> = (0..count).map(section).collect::<Option<_>>()?;
        let place = |section: &Fields<64>| (section.little(24, 8), section.little(32, 8));
        let [_, _, notes, contexts, .., pages, frames] = &all[..] else { return None };
        store.fields::<4>(place(notes).0.checked_add(12)?).filter(|name| name.0 == *b"Xen\0")?;
        // A PV guest's table has its own number for each frame, and then the machine's.
        let is_paravirtualized = frames.little(56, 8) == 16;
        Some(Self {
            contexts: place(contexts),
            frames: place(frames),
            pages: place(pages),
            is_paravirtualized,
        })
    }
}

pub fn parse(store: Bytes, progress: Progress<'_>) -> Result<Image, OpenError> {
    let header = store.fields::<64>(0).ok_or_else(|| damaged("its ELF header"))?;
    let Sections { contexts, frames, pages, is_paravirtualized } =
        Sections::read(&*store, &header).ok_or_else(|| damaged("its list of sections"))?;
    if header.little(18, 2) == EM_386 {
        return Err(narrow_guest());
    }
    if pages.1 > MAX_RAM {
        return Err(absurd("bytes of RAM", pages.1, MAX_RAM));
    }
    let entry = if is_paravirtualized { 16 } else { 8 };
    let count = (pages.1 / PAGE_SIZE).min(frames.1 / entry);
    let (mut ram, mut held) = (Scattered::new(store.clone()), 0);
    let mut pass = Pass::new(&*store, frames.0, 256 << 10, progress);
    while held < count.min(store.written() / PAGE_SIZE) {
        let Some(frame) = pass.skip(entry - 8).and_then(|_| pass.fields::<8>()) else { break };
        let (frame, offset) = (frame.little(0, 8), pages.0.saturating_add(held * PAGE_SIZE));
        if frame != NO_FRAME && (frame >= MAX_RAM / PAGE_SIZE || offset > store.len()) {
            return Err(damaged("its list of frames"));
        } else if frame != NO_FRAME {
            ram.put(frame, Place::At(offset));
        }
        held += 1;
    }
    if held == 0 {
        let cause =
            "it is cut off, and has lost the table at its end that gives each page's address";
        return Err(OpenError::unusable(cause, "copy the whole dump again, or take a new one"));
    }

    let (kind, layout) = (if is_paravirtualized { "PV" } else { "HVM" }, ram.layout());
    let mut image = Image::new(format!("Xen core dump, {kind}"), Arc::new(ram), layout);
    let vcpu = |index: u64| {
        let context = store.fields(contexts.0.checked_add(index * CONTEXT as u64)?)?;
        Some(from_context(index as u32, &context, is_paravirtualized))
    };
    image.context.vcpus =
        (0..(contexts.1 / CONTEXT as u64).min(MAX_VCPUS)).map_while(vcpu).collect();
    image.context.is_paravirtualized = is_paravirtualized;
    image.account.cut_off = (held < count).then(|| (count - held) * PAGE_SIZE);
    // What the guest has given back to Xen is not there.
    image.account.is_selective = true;
    Ok(image)
}
