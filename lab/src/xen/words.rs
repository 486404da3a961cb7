//! Reads and edits a domain's memory from dom0, with Xen's library doing the translation.

use anyhow::{Context, Result};

use super::{Dom0, Job};
use crate::{KernelMemory, Lines, Words};

/// The [`Words`] of a domain.
pub struct XenWords<'a> {
    poke: Job<'a>,
    replies: Lines,
}

impl<'a> XenWords<'a> {
    /// Opens the domain of this id, which need not have booted.
    pub fn open(dom0: &'a Dom0, id: u32) -> Result<Self> {
        let (poke, replies) =
            dom0.spawn(&format!("poke libxenctrl.so.{} {id}", dom0.release.version))?;
        Ok(Self { poke, replies })
    }

    /// The frame that its page tables give for an address.
    pub fn frame(&self, address: u64) -> Result<u64> {
        self.ask(&format!("t {address:x}"))
    }

    fn ask(&self, line: &str) -> Result<u64> {
        self.poke.send(line)?;
        let reply = self.replies.until(|_| true)?.concat();
        u64::from_str_radix(&reply, 16).context(reply)
    }
}

impl Words for XenWords<'_> {
    fn read(&self, address: u64) -> Result<u64> {
        self.ask(&format!("r {address:x}"))
    }

    fn write(&self, words: &[(u64, u64)]) -> Result<()> {
        let pair = |(address, value): &(u64, u64)| format!("{address:x} {value:x} ");
        self.ask(&format!("w {}", words.iter().map(pair).collect::<String>())).map(drop)
    }
}

impl KernelMemory<'_, XenWords<'_>> {
    /// Gives a PVH or HVM guest a page that it does not know of.
    pub fn add_spare_page(&self) -> Result<()> {
        self.words.ask("a 0").map(drop)
    }

    /// Gives it a frame that it does not know of, for which Xen has no page in reserve.
    pub fn overcommit(&self) -> Result<()> {
        const POPULATE_ON_DEMAND: u32 = 1 << 16;
        self.words.ask(&format!("a {POPULATE_ON_DEMAND:x}")).map(drop)
    }

    /// Puts a copy behind the frame of a paused guest's page, as a balloon could. The spare page
    /// goes, so that the guest seems no larger to one who keeps the old page mapped.
    pub fn move_page(&self, address: u64) -> Result<()> {
        self.words.ask(&format!("m {address:x}")).map(drop)
    }
}
