//! VMCOREINFO, the page of text in which the kernel describes itself for crash dumps.

use std::collections::HashSet;

use exoscope_memory::{PAGE_SIZE, PageTables, Paging, PhysAddr, PhysicalMemory, VirtAddr};

use super::image::{Candidate, IMAGE, translate};
use super::narrow::KERNEL_BASES;
use super::probe::FORMATS;

pub(crate) const FIRST_KEY: &[u8] = b"OSRELEASE=";
const SCAN_STEP: u64 = 256 << 10;
/// A program can fill RAM with notes. Each that differs costs a few reads for each layout.
const MAX_NOTES: usize = 1 << 16;

/// What a note says of its kernel's page tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Note {
    top_table: VirtAddr,
    placement: Placement,
}

/// How the physical address of the top table follows from its symbol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Placement {
    X86_64 { base: u64, has_five_levels: bool },
    X86 { has_pae: bool },
    Arm64 { offset: u64 },
}

impl Note {
    pub fn parse(text: &str) -> Option<Self> {
        let symbols = ["SYMBOL(init_top_pgt)", "SYMBOL(init_level4_pgt)", "SYMBOL(swapper_pg_dir)"];
        let top_table = VirtAddr(symbols.iter().find_map(|name| hex(text, name))?);
        let placement = if let Some(offset) = value(text, "NUMBER(kimage_voffset)") {
            Placement::Arm64 { offset: u64::from_str_radix(offset.strip_prefix("0x")?, 16).ok()? }
        } else if let Some(base) = value(text, "NUMBER(phys_base)") {
            let has_five_levels = value(text, "NUMBER(pgtable_l5_enabled)") == Some("1");
            Placement::X86_64 { base: base.parse::<i64>().ok()? as u64, has_five_levels }
        } else {
            (top_table.0 >> 32 == 0)
                .then(|| Placement::X86 { has_pae: value(text, "CONFIG_X86_PAE").is_some() })?
        };
        Some(Self { top_table, placement })
    }

    /// The tables that it may mean.
    fn tables(self) -> Vec<PageTables> {
        let tables = |root, paging| PageTables { root: PhysAddr(root), paging };
        let at = self.top_table.0;
        match self.placement {
            Placement::X86_64 { base, has_five_levels } => {
                vec![tables(
                    (self.top_table - IMAGE.start).wrapping_add(base),
                    Paging::x86_64(has_five_levels),
                )]
            }
            Placement::X86 { has_pae } => {
                let paging = if has_pae { Paging::X86_PAE } else { Paging::X86 };
                KERNEL_BASES
                    .iter()
                    .filter_map(|&base| Some(tables(at.checked_sub(base)?, paging)))
                    .collect()
            }
            Placement::Arm64 { offset } => {
                FORMATS.map(|paging| tables(at.wrapping_sub(offset), paging)).into()
            }
        }
    }

    /// The tables, if they map themselves where the note says.
    pub fn candidate(self, memory: &dyn PhysicalMemory) -> Option<Candidate> {
        let maps_itself =
            |tables: &PageTables| translate(memory, *tables, self.top_table) == Ok(tables.root);
        self.tables()
            .into_iter()
            .find(maps_itself)
            .map(|tables| Candidate::around(tables, self.top_table))
    }
}

/// Reads all the RAM that the guest has touched, for pages that start as a note does.
pub(super) fn scan(memory: &dyn PhysicalMemory) -> Vec<Note> {
    let mut notes = HashSet::new();
    let mut window = vec![0; SCAN_STEP as usize];
    for range in memory.ranges().into_iter().flat_map(|range| memory.populated(range)) {
        let first_page = range.start - range.start.page_offset();
        for start in (first_page.0..range.end.0).step_by(SCAN_STEP as usize) {
            let window = &mut window[..SCAN_STEP.min(range.end.0 - start) as usize];
            if notes.len() < MAX_NOTES && memory.read(PhysAddr(start), window).is_ok() {
                let pages =
                    window.chunks(PAGE_SIZE as usize).filter(|page| page.starts_with(FIRST_KEY));
                notes.extend(pages.filter_map(|page| Note::parse(&String::from_utf8_lossy(page))));
            }
        }
    }
    let mut notes: Vec<Note> = notes.into_iter().collect();
    notes.sort();
    notes
}

pub(crate) fn hex(text: &str, key: &str) -> Option<u64> {
    u64::from_str_radix(value(text, key)?, 16).ok()
}

pub(crate) fn value<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix('='))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn the_root_is_the_symbol_moved_by_the_base(symbol: u64, base: i64, five: bool, noise in "\\PC*") {
            let text = format!(
                "OSRELEASE={noise}\nNUMBER(phys_base)={base}\nSYMBOL(init_top_pgt)={symbol:x}\nNUMBER(pgtable_l5_enabled)={}\n",
                u8::from(five)
            );
            let tables = Note::parse(&text).unwrap().tables()[0];
            prop_assert_eq!(tables.root.0, (i128::from(symbol) + i128::from(base) - 0xffff_ffff_8000_0000) as u64);
            prop_assert_eq!(tables.paging, Paging::x86_64(five));
        }
    }
}
