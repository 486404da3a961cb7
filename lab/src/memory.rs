//! Reads and edits the guest kernel's memory by its own addresses.

use std::cell::RefCell;
use std::collections::HashMap;

use anyhow::{Context, Result};

use crate::{KernelFiles, QemuWords, Shell};

/// A hypervisor's way to the words of a guest's kernel. None may cross a page.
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

    /// A symbol's address, from the guest's `/proc/kallsyms`.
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
        let bytes = [self.read(address)?, self.read(address + 8)?].map(u64::to_le_bytes).concat();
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
        let places = (address & !7..address + bytes.len() as u64).step_by(8);
        let mut words = places
            .clone()
            .map(|at| Ok(self.read(at)?.to_le_bytes()))
            .collect::<Result<Vec<_>>>()?;
        words.as_flattened_mut()[address as usize % 8..][..bytes.len()].copy_from_slice(bytes);
        self.write(&places.zip(words.into_iter().map(u64::from_le_bytes)).collect::<Vec<_>>())
    }

    /// Reads up to eight bytes, anywhere.
    pub fn read_unaligned(&self, address: u64) -> Result<u64> {
        let pair =
            u128::from(self.read((address & !7) + 8)?) << 64 | u128::from(self.read(address & !7)?);
        Ok((pair >> (address % 8 * 8)) as u64)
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
