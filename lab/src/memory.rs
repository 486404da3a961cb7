//! Reads and edits the guest kernel's memory by its own addresses.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::host::output;
use crate::{KernelFiles, QemuWords, Shell};

/// A hypervisor's way to the words of a guest's kernel. They are as wide as its pointers, and none may
/// cross a page.
pub trait Words {
    /// Reads the word at a kernel address.
    fn read(&self, address: u64) -> Result<u64>;

    /// Replaces words, given as address and value, in quick succession.
    fn write(&self, words: &[(u64, u64)]) -> Result<()>;
}

/// The memory of one boot of a guest.
pub struct KernelMemory<'a, W = QemuWords<'a>> {
    guest: &'a Shell,
    kernel: &'a KernelFiles,
    pub(crate) words: W,
    symbols: RefCell<HashMap<String, u64>>,
    offsets: RefCell<HashMap<String, crate::Layout>>,
}

/// The words that an edit replaced, so that [`KernelMemory::undo`] can put them back.
#[derive(Debug, Default)]
pub struct Edit {
    old_words: Vec<(u64, u64)>,
}

impl<'a, W: Words> KernelMemory<'a, W> {
    pub(crate) fn new(guest: &'a Shell, kernel: &'a KernelFiles, words: W) -> Self {
        Self { guest, kernel, words, symbols: RefCell::default(), offsets: RefCell::default() }
    }

    /// A symbol's address, from the guest's `/proc/kallsyms` or from the file with the DWARF.
    pub fn symbol(&self, name: &str) -> Result<u64> {
        self.look_up(&[name])?;
        self.symbols.borrow().get(name).copied().with_context(|| format!("no symbol {name}"))
    }

    /// Asks for several symbols in one go, since each pass over them takes seconds.
    pub fn look_up(&self, names: &[&str]) -> Result<()> {
        let mut symbols = self.symbols.borrow_mut();
        if names.iter().all(|&name| symbols.contains_key(name)) {
            return Ok(());
        }
        if let Some(debug) = &self.kernel.debug {
            let text = self.guest.run("grep -m 1 ' _stext$' /proc/kallsyms")?;
            symbols.extend(moved_symbols(debug, text.split(' ').next().unwrap_or_default())?);
            return Ok(());
        }
        let patterns: String = names.iter().map(|name| format!(" -e ' {name}'")).collect();
        for line in self.guest.run(&format!("grep -F{patterns} /proc/kallsyms"))?.lines() {
            if let [address, _, name, ..] = line.split_whitespace().collect::<Vec<_>>()[..] {
                symbols.insert(name.to_owned(), u64::from_str_radix(address, 16)?);
            }
        }
        Ok(())
    }

    /// A member's offset, from `pahole`.
    pub fn offset(&self, structure: &str, member: &str) -> Result<u64> {
        let mut layouts = self.offsets.borrow_mut();
        if !layouts.contains_key(structure) {
            layouts.insert(structure.to_owned(), self.kernel.layout(structure)?);
        }
        layouts[structure].offset(member)
    }

    /// Reads a word that lies within one page.
    pub fn read(&self, address: u64) -> Result<u64> {
        self.words.read(address)
    }

    /// Reads a string of up to 16 bytes.
    pub fn read_name(&self, address: u64) -> Result<String> {
        let bytes = self.read_words(address..address + 16)?;
        Ok(String::from_utf8_lossy(&bytes).split('\0').next().unwrap_or_default().to_owned())
    }

    /// Replaces words, given as address and value, in quick succession.
    pub fn write(&self, words: &[(u64, u64)]) -> Result<Edit> {
        let old = |&(address, _): &(u64, u64)| Ok((address, self.read(address)?));
        let old_words = words.iter().rev().map(old).collect::<Result<_>>()?;
        self.words.write(words)?;
        Ok(Edit { old_words })
    }

    /// Replaces bytes, anywhere.
    pub fn write_bytes(&self, address: u64, bytes: &[u8]) -> Result<Edit> {
        let (size, skipped) = (self.word(), address % self.word());
        let places = address - skipped..address + bytes.len() as u64;
        let mut all = self.read_words(places.clone())?;
        all[skipped as usize..][..bytes.len()].copy_from_slice(bytes);
        let word =
            |bytes: &[u8]| bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte));
        self.write(&Vec::from_iter(
            places.step_by(size as usize).zip(all.chunks(size as usize).map(word)),
        ))
    }

    /// The size of a pointer in bytes.
    pub fn word(&self) -> u64 {
        self.kernel.architecture.word()
    }

    fn read_words(&self, places: Range<u64>) -> Result<Vec<u8>> {
        let size = self.word() as usize;
        let words =
            places.step_by(size).map(|at| Ok(self.read(at)?.to_le_bytes()[..size].to_vec()));
        Ok(words.collect::<Result<Vec<_>>>()?.concat())
    }

    /// Reads up to eight bytes, anywhere.
    pub fn read_unaligned(&self, address: u64) -> Result<u64> {
        let skipped = address % self.word();
        let bytes = self.read_words(address - skipped..address + 8)?;
        Ok(u64::from_le_bytes(bytes[skipped as usize..][..8].try_into()?))
    }

    /// The files of its kernel.
    pub fn kernel(&self) -> &KernelFiles {
        self.kernel
    }

    /// Puts back what an edit replaced.
    pub fn undo(&self, edit: Edit) -> Result<()> {
        self.words.write(&edit.old_words)
    }
}

/// What `nm` lists, moved so that `_stext` is at this address.
fn moved_symbols(file: &Path, text: &str) -> Result<HashMap<String, u64>> {
    let listing = output(Command::new("nm").arg(file))?;
    let symbol = |line: &str| {
        Some((
            line.rsplit(' ').next()?.to_owned(),
            u64::from_str_radix(line.split(' ').next()?, 16).ok()?,
        ))
    };
    let mut symbols: HashMap<String, u64> = listing.lines().filter_map(symbol).collect();
    let slide = u64::from_str_radix(text, 16)?.wrapping_sub(symbols["_stext"]);
    symbols.values_mut().for_each(|address| *address = address.wrapping_add(slide));
    Ok(symbols)
}
