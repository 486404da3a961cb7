//! VMCOREINFO, the page of text in which the kernel describes itself for crash dumps.

use std::collections::HashSet;

use exoscope_memory::x86_64::{Levels, PageTables};
use exoscope_memory::{PAGE_SIZE, PhysAddr, PhysicalMemory, VirtAddr};

use super::image::{IMAGE, translate};

const FIRST_KEY: &[u8] = b"OSRELEASE=";
const SCAN_STEP: u64 = 256 << 10;
/// A program can fill RAM with notes. Each that differs costs a few reads for each layout.
const MAX_NOTES: usize = 1 << 16;

/// What a note says of its kernel's page tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Note {
    top_table: VirtAddr,
    tables: PageTables,
}

impl Note {
    fn parse(text: &str) -> Option<Self> {
        let top_table = VirtAddr(hex(text, "SYMBOL(init_top_pgt)")?);
        let base: i64 = value(text, "NUMBER(phys_base)")?.parse().ok()?;
        let levels = if value(text, "NUMBER(pgtable_l5_enabled)") == Some("1") {
            Levels::Five
        } else {
            Levels::Four
        };
        let root = PhysAddr(top_table - IMAGE.start) + base as u64;
        Some(Self { top_table, tables: PageTables { root, levels } })
    }

    /// The tables, if they map themselves where the note says.
    pub fn tables(self, memory: &dyn PhysicalMemory) -> Option<PageTables> {
        (translate(memory, self.tables, self.top_table) == Ok(self.tables.root))
            .then_some(self.tables)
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
    notes.sort_by_key(|note| note.tables.root);
    notes
}

pub(crate) fn hex(text: &str, key: &str) -> Option<u64> {
    u64::from_str_radix(value(text, key)?, 16).ok()
}

fn value<'a>(text: &'a str, key: &str) -> Option<&'a str> {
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
            let tables = Note::parse(&text).unwrap().tables;
            prop_assert_eq!(tables.root.0, (i128::from(symbol) + i128::from(base) - 0xffff_ffff_8000_0000) as u64);
            prop_assert_eq!(tables.levels == Levels::Five, five);
        }
    }
}
