//! The questions that inference asks of a kernel's memory.

use std::collections::{BTreeMap, BTreeSet};

use exoscope_memory::{AddressSpace, Architecture, PageTables, PhysAddr, VirtAddr};

use super::code::Clues;
use super::specimen::{Specimen, only};
use crate::Symbols;
use crate::knowledge::Version;
use crate::locate::read_or_zero;

/// `copy_process` has some 10 KiB.
const MAX_FUNCTION: u64 = 32 << 10;

pub(crate) struct Evidence<'e, 'a> {
    pub(super) space: &'e AddressSpace<'a>,
    pub(super) tables: PageTables,
    pub(super) symbols: &'e Symbols,
    pub(super) word: u64,
}

impl<'e, 'a> Evidence<'e, 'a> {
    pub fn new(space: &'e AddressSpace<'a>, tables: PageTables, symbols: &'e Symbols) -> Self {
        Self { space, tables, symbols, word: tables.paging.architecture().pointer_size() }
    }

    /// What its banner says. One that cannot be read counts as the newest.
    pub fn version(&self) -> Version {
        let read = || {
            let banner = self.copy(self.symbols.address("linux_banner")?, 32).bytes;
            let release =
                String::from_utf8_lossy(banner.strip_prefix(b"Linux version ")?).into_owned();
            let mut numbers =
                release.split(|letter: char| !letter.is_ascii_digit()).map(str::parse);
            numbers.next()?.ok().zip(numbers.next()?.ok())
        };
        read().unwrap_or((u32::MAX, 0))
    }

    /// The table that the kernel walks its own addresses from, which must map itself.
    pub fn top_table(&self) -> Option<VirtAddr> {
        let addresses = self.clues(&["vmalloc_to_page"]).addresses;
        let targets =
            BTreeSet::from_iter(addresses.into_iter().filter_map(|at| self.follow(VirtAddr(at))));
        only(targets.into_iter().filter(|&table| {
            let root = self.space.translate(table).ok().filter(|root| root.page_offset() == 0);
            root.is_some_and(|root| {
                self.translate(PageTables { root, ..self.tables }, table) == Some(root)
            })
        }))
    }

    pub(super) fn architecture(&self) -> Architecture {
        self.tables.paging.architecture()
    }

    pub(super) fn translate(&self, tables: PageTables, at: VirtAddr) -> Option<PhysAddr> {
        match tables.residence(self.space.view(), at) {
            Ok(exoscope_memory::Residence::At(found)) => Some(found),
            _ => None,
        }
    }

    pub(super) fn copy(&self, address: VirtAddr, len: u64) -> Specimen {
        let mut bytes = vec![0; len as usize];
        read_or_zero(self.space, address, &mut bytes);
        Specimen { address, bytes, word: self.word }
    }

    pub(super) fn int(&self, at: VirtAddr) -> Option<u32> {
        self.space.word(at).ok()
    }

    pub(super) fn follow(&self, at: VirtAddr) -> Option<VirtAddr> {
        if self.word == 8 { self.space.word(at).ok() } else { self.int(at).map(u64::from) }
            .map(VirtAddr)
    }

    pub(super) fn text(&self, at: VirtAddr) -> Option<Vec<u8>> {
        self.copy(at, 256).text(0, 256).map(Vec::from)
    }

    /// Whether a word could point at a structure.
    pub(super) fn is_pointer(&self, at: VirtAddr) -> bool {
        at.0 >= if self.word == 8 { 0xff << 56 } else { 1 << 30 }
            && at.0.is_multiple_of(4)
            && self.space.translate(at).is_ok()
    }

    /// Whether both neighbours of a `list_head` link back to it.
    pub(super) fn is_listed(&self, node: VirtAddr) -> bool {
        let back = |out, back| self.follow(self.follow(node + out)? + back);
        back(0, self.word) == Some(node) && back(self.word, 0) == Some(node)
    }

    /// The nodes of a list that follow its head, or precede it, as far as they link back.
    pub(super) fn nodes(
        &self,
        head: VirtAddr,
        is_backwards: bool,
    ) -> impl Iterator<Item = VirtAddr> {
        let (out, back) = if is_backwards { (self.word, 0) } else { (0, self.word) };
        let step = move |&from: &VirtAddr| {
            self.follow(from + out).filter(|&to| to != head && self.follow(to + back) == Some(from))
        };
        std::iter::successors(Some(head), step).skip(1)
    }

    /// What these functions hold, of those that the kernel has.
    pub(super) fn clues(&self, functions: &[&str]) -> Clues {
        let mut clues = Clues::default();
        for start in functions.iter().flat_map(|name| self.symbols.parts(name)) {
            let len = self.symbols.after(start).map_or(0, |end| (end - start).min(MAX_FUNCTION));
            clues.gather(self.architecture(), start.0, &self.copy(start, len).bytes);
        }
        clues
    }

    pub(super) fn offsets(&self, functions: &[&str]) -> BTreeSet<u64> {
        self.clues(functions).offsets
    }

    /// Each address that these functions hold, with those that do, and how many of them access it.
    pub(super) fn votes(
        &self,
        functions: &[&'static str],
    ) -> BTreeMap<VirtAddr, (Vec<&'static str>, usize)> {
        let mut votes = BTreeMap::<_, (Vec<_>, usize)>::new();
        for &function in functions {
            let clues = self.clues(&[function]);
            for address in clues.addresses {
                let (users, accesses) = votes.entry(VirtAddr(address)).or_default();
                users.push(function);
                *accesses += usize::from(clues.accessed.contains(&address));
            }
        }
        votes
    }
}
