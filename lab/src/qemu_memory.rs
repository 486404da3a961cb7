//! Reads and edits a guest's memory inside QEMU's process, with QEMU doing the translation.

use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, bail};

use crate::Guest;
use crate::memory::{KernelMemory, Words};

/// The [`Words`] of a guest under QEMU.
pub struct QemuWords<'a> {
    guest: &'a Guest,
    qemu: File,
    size: usize,
}

impl Guest {
    /// Opens the memory of the kernel that runs now.
    pub fn memory(&self) -> Result<KernelMemory<'_>> {
        let qemu =
            File::options().read(true).write(true).open(format!("/proc/{}/mem", self.pid()))?;
        let size = self.kernel()?.architecture.word() as usize;
        Ok(KernelMemory::new(self, self.kernel()?, QemuWords { guest: self, qemu, size }))
    }
}

impl QemuWords<'_> {
    fn physical(&self, address: u64) -> Result<u64> {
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
    fn in_qemu(&self, physical: u64) -> Result<u64> {
        let reply = self.guest.hmp(&format!("gpa2hva {physical:#x}"))?;
        last_number(&reply).context(reply)
    }
}

impl Words for QemuWords<'_> {
    fn read(&self, address: u64) -> Result<u64> {
        let mut word = [0; 8];
        self.qemu.read_exact_at(&mut word[..self.size], self.in_qemu(self.physical(address)?)?)?;
        Ok(u64::from_le_bytes(word))
    }

    fn write(&self, words: &[(u64, u64)]) -> Result<()> {
        let place = |&(address, value)| Ok((self.in_qemu(self.physical(address)?)?, value));
        for (at, value) in words.iter().map(place).collect::<Result<Vec<(u64, u64)>>>()? {
            self.qemu.write_all_at(&value.to_le_bytes()[..self.size], at)?;
        }
        Ok(())
    }
}

impl KernelMemory<'_> {
    /// The physical address behind a kernel address.
    pub fn physical(&self, address: u64) -> Result<u64> {
        self.words.physical(address)
    }

    /// Overwrites physical memory, within one RAM block.
    pub fn write_physical(&self, physical: u64, bytes: &[u8]) -> Result<()> {
        Ok(self.words.qemu.write_all_at(bytes, self.words.in_qemu(physical)?)?)
    }
}

fn last_number(reply: &str) -> Option<u64> {
    let (_, digits) = reply.rsplit_once(" 0x")?;
    u64::from_str_radix(digits, 16).ok()
}
