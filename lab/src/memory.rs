//! Reads and edits the guest kernel's memory, with QEMU doing the translation.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, bail};

use crate::Guest;

/// The memory of one boot of a guest.
pub struct KernelMemory<'a> {
    pub(crate) guest: &'a Guest,
    qemu: File,
    symbols: RefCell<HashMap<String, u64>>,
    offsets: RefCell<HashMap<String, crate::Layout>>,
}

/// The words that an edit replaced, so that [`KernelMemory::undo`] can put them back.
#[derive(Debug, Default)]
pub struct Edit {
    old_words: Vec<(u64, u64)>,
}

impl Guest {
    /// Opens the memory of the kernel that runs now.
    pub fn memory(&self) -> Result<KernelMemory<'_>> {
        let qemu =
            File::options().read(true).write(true).open(format!("/proc/{}/mem", self.pid()))?;
        Ok(KernelMemory {
            guest: self,
            qemu,
            symbols: RefCell::default(),
            offsets: RefCell::default(),
        })
    }
}

impl KernelMemory<'_> {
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
            layouts.insert(structure.to_owned(), self.guest.kernel()?.layout(structure)?);
        }
        layouts[structure].offset(member)
    }

    /// The physical address behind a kernel address.
    pub fn physical(&self, address: u64) -> Result<u64> {
        // Under isolation, a vCPU that is in user mode cannot translate it.
        for _ in 0..1000 {
            if let Some(physical) = last_number(&self.guest.hmp(&format!("gva2gpa {address:#x}"))?)
            {
                return Ok(physical);
            }
        }
        bail!("QEMU cannot translate {address:#x}")
    }

    /// Where QEMU keeps a physical address in its own memory.
    pub fn in_qemu(&self, physical: u64) -> Result<u64> {
        let reply = self.guest.hmp(&format!("gpa2hva {physical:#x}"))?;
        last_number(&reply).context(reply)
    }

    /// Reads a word that lies within one page.
    pub fn read(&self, address: u64) -> Result<u64> {
        let mut word = [0; 8];
        self.qemu.read_exact_at(&mut word, self.in_qemu(self.physical(address)?)?)?;
        Ok(u64::from_le_bytes(word))
    }

    /// Reads a string that lies within one page.
    pub fn read_name(&self, address: u64) -> Result<String> {
        let mut bytes = [0; 16];
        self.qemu.read_exact_at(&mut bytes, self.in_qemu(self.physical(address)?)?)?;
        Ok(String::from_utf8_lossy(&bytes).split('\0').next().unwrap_or_default().to_owned())
    }

    /// Replaces words, given as address and value, in quick succession.
    pub fn write(&self, words: &[(u64, u64)]) -> Result<Edit> {
        let mut edit = Edit::default();
        let mut writes = Vec::new();
        for &(address, value) in words {
            edit.old_words.insert(0, (address, self.read(address)?));
            writes.push((self.in_qemu(self.physical(address)?)?, value));
        }
        for (at, value) in writes {
            self.qemu.write_all_at(&value.to_le_bytes(), at)?;
        }
        Ok(edit)
    }

    /// Overwrites physical memory, within one RAM block.
    pub fn write_physical(&self, physical: u64, bytes: &[u8]) -> Result<()> {
        Ok(self.qemu.write_all_at(bytes, self.in_qemu(physical)?)?)
    }

    /// Puts back what an edit replaced.
    pub fn undo(&self, edit: Edit) -> Result<()> {
        self.write(&edit.old_words).map(drop)
    }
}

fn last_number(reply: &str) -> Option<u64> {
    let (_, digits) = reply.rsplit_once(" 0x")?;
    u64::from_str_radix(digits, 16).ok()
}
