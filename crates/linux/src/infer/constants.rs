//! Searches the kernel's read-only data, where no program can put a decoy.

use std::ops::Range;

use exoscope_memory::{Architecture, CHUNK_SIZE, PageTables, VirtAddr};
use memchr::memmem;

use super::Evidence;
use super::specimen::{Specimen, only};
use crate::locate::join;
use crate::syscalls::{Calls, TABLE};
use crate::{GuestText, Origin};

/// A distribution's kernel has some 12 MiB.
const MAX_BYTES: u64 = 64 << 20;
const MAX_NAME: usize = 128;
/// A kernel has some 15,000.
const MAX_EXPORTS: usize = 1 << 17;
/// How many places that match a pattern are looked into.
const MAX_MATCHES: usize = 16;
/// One function of each table: that for every module, and that for those under the GPL.
const EXPORTED: [&str; 2] = ["kfree", "ktime_get"];
/// The magic number, the version, no flags, and the length of the header.
const BTF_HEADER: &[u8] = b"\x9f\xeb\x01\0\x18\0\0\0";
const SAMPLED_CALLS: usize = 64;
/// On x86-64. The table of x32 shares most calls with the true one, but not this.
const EXECVE: u64 = 59;

pub(super) struct Constants(Vec<Specimen>);

/// One form of `struct kernel_symbol`.
#[derive(Clone, Copy)]
struct Form {
    /// From Linux 4.19 its members are offsets from themselves.
    is_relative: bool,
    member: u64,
    size: u64,
}

impl Constants {
    pub fn read(evidence: &Evidence<'_, '_>, tables: PageTables) -> Self {
        let symbol = |name| evidence.symbols.address(name);
        let Some((start, end)) = symbol("_etext").zip(symbol("_sinittext")) else {
            return Self(Vec::new());
        };
        let end = start + (end - start).min(MAX_BYTES);
        let mappings = tables.mappings(evidence.space.view(), start - start.0 % CHUNK_SIZE..end);
        let is_protected = mappings.iter().any(|mapping| !mapping.writable);
        let ranges = join(mappings.iter().filter(|mapping| !(is_protected && mapping.writable)));
        let clip =
            |range: Range<VirtAddr>| range.start.max(start - start.0 % 8)..range.end.min(end);
        let ranges = ranges.into_iter().map(clip).filter(|range| !range.is_empty());
        Self(ranges.map(|range| evidence.copy(range.start, range.end - range.start)).collect())
    }

    fn holding(&self, at: VirtAddr) -> Option<(&Specimen, u64)> {
        let part = self.0[..self.0.partition_point(|part| part.address <= at)].last()?;
        Some((part, at - part.address)).filter(|(part, offset)| *offset < part.bytes.len() as u64)
    }

    fn search<'s>(&'s self, pattern: &'s [u8]) -> impl Iterator<Item = (&'s Specimen, u64)> {
        let matches = |part: &'s Specimen| {
            memmem::find_iter(&part.bytes, pattern).map(move |offset| (part, offset as u64))
        };
        self.0.iter().flat_map(matches).take(MAX_MATCHES)
    }

    /// The data that is exported to modules. Their tables are known by entries that agree with kallsyms.
    pub fn exports(&self, evidence: &Evidence<'_, '_>) -> Vec<(GuestText, VirtAddr)> {
        let (word, mut all) = (evidence.word, Vec::<(&[u8], VirtAddr)>::new());
        let form = |is_relative, member, members: u64| Form {
            is_relative,
            member,
            size: member * members,
        };
        for name in EXPORTED {
            let is_known = all.iter().any(|export| export.0 == name.as_bytes());
            let Some(function) = evidence.symbols.address(name).filter(|_| !is_known) else {
                continue;
            };
            let places = self.0.iter().flat_map(|part| {
                let words = (part.address.0..).step_by(4).zip(part.bytes.as_chunks().0);
                let leads_there = move |&(at, &bytes): &(u64, &[u8; 4])| {
                    let low = u32::from_le_bytes(bytes);
                    low == function.0 as u32 || low.wrapping_add(at as u32) == function.0 as u32
                };
                words.filter(leads_there).map(|(at, _)| VirtAddr(at))
            });
            let forms = [form(true, 4, 3), form(true, 4, 2), form(false, word, 2)];
            let mut guesses = places.take(MAX_MATCHES).flat_map(|at| forms.map(|form| (at, form)));
            let is_table = |&(at, form): &(VirtAddr, Form)| {
                self.export(at, form, word) == Some((name.as_bytes(), function))
                    && (1..4).all(|index| self.export(at + index * form.size, form, word).is_some())
            };
            let Some((at, form)) = guesses.find(is_table) else { continue };
            for (first, step) in [(at, form.size), (at - form.size, form.size.wrapping_neg())] {
                let entries = std::iter::successors(Some(first), |&at| Some(at + step));
                all.extend(entries.take(MAX_EXPORTS).map_while(|at| self.export(at, form, word)));
            }
        }
        let code =
            ["_stext", "_etext"].map(|name| evidence.symbols.address(name).unwrap_or_default());
        let data = all.into_iter().filter(|export| !(code[0]..code[1]).contains(&export.1));
        data.map(|(name, address)| (name.into(), address)).collect()
    }

    fn export(&self, at: VirtAddr, form: Form, word: u64) -> Option<(&[u8], VirtAddr)> {
        let member = |at: VirtAddr| {
            let value = self.holding(at).map(|(part, offset)| part.integer(offset, form.member))?;
            let target =
                if form.is_relative { (at + i64::from(value as i32) as u64).0 } else { value };
            Some(VirtAddr(target & u64::MAX >> (64 - 8 * word)))
        };
        let (part, offset) = self.holding(member(at + form.member)?)?;
        let is_name =
            |name: &&[u8]| name.iter().all(|&byte| byte == b'_' || byte.is_ascii_alphanumeric());
        part.text(offset, MAX_NAME).filter(is_name).zip(member(at))
    }

    /// The banner, the BTF and the table of system calls.
    pub fn landmarks(&self, evidence: &Evidence<'_, '_>) -> Vec<Origin> {
        let mut found = Vec::new();
        let mut add = |name, at: Option<VirtAddr>, why| {
            let at = at.filter(|_| evidence.symbols.address(name).is_none());
            found.extend(at.map(|at| Origin::new(name, at.0, format!("read-only data {why}"))));
        };
        add("linux_banner", self.banner(evidence), "that ends as `uname` does");
        let btf =
            only(self.search(BTF_HEADER).filter(|(part, offset)| part.int(offset + 12) >= 1 << 16));
        let end = btf.map(|(part, offset)| {
            part.address + offset + 24 + part.int(offset + 16) + part.int(offset + 20)
        });
        add(
            "__start_BTF",
            btf.map(|(part, offset)| part.address + offset),
            "that starts as BTF does",
        );
        add("__stop_BTF", end, "whose header says so");
        add(TABLE, self.syscall_table(evidence), "that holds most system calls by their numbers");
        found
    }

    /// Newer kernels keep a first draft of it too, without the time of the build.
    fn banner(&self, evidence: &Evidence<'_, '_>) -> Option<VirtAddr> {
        let names = evidence.copy(evidence.symbols.address("init_uts_ns")?, 1024);
        // It is the fourth of the names, after those of the system, the host and the release.
        let build = names.text(memmem::find(&names.bytes, b"Linux\0")? as u64 + 3 * 65, 65)?;
        let mut banners = self.search(b"Linux version ");
        let (part, offset) = banners.find(|&(part, offset)| {
            part.bytes[offset as usize..]
                .split(|&byte| byte == b'\n' || byte == 0)
                .next()
                .is_some_and(|line| line.ends_with(build))
        })?;
        Some(part.address + offset)
    }

    fn syscall_table(&self, evidence: &Evidence<'_, '_>) -> Option<VirtAddr> {
        let (calls, word) = (Calls::of(evidence.architecture()), evidence.word);
        let known = (0..SAMPLED_CALLS).filter_map(|number| {
            Some((number as u64 * word, calls.functions(evidence.symbols, number).next()?.1))
        });
        let known = Vec::from_iter(known);
        let mut tables = std::collections::BTreeSet::new();
        // Any one of them may have been redirected.
        for (slot, function) in known.iter().step_by(8) {
            let pattern = &function.0.to_le_bytes()[..word as usize];
            tables.extend(self.search(pattern).map(|(part, offset)| part.address + offset - *slot));
        }
        let is_table = |&table: &VirtAddr| {
            let is_right = |(slot, function): &&(u64, VirtAddr)| {
                evidence.follow(table + *slot) == Some(*function)
            };
            let is_x32 = evidence.architecture() == Architecture::X86_64
                && evidence
                    .follow(table + EXECVE * word)
                    .is_some_and(|call| calls.is_filler(evidence.symbols, call));
            2 * known.iter().filter(is_right).count() > known.len() && !is_x32
        };
        // Of two, the tidier may be a decoy.
        only(tables.into_iter().filter(is_table))
    }
}
