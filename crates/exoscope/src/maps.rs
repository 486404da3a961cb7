//! The memory regions of processes.

use exoscope_linux::{Damage, Files, GuestText, Inode, Look, Missing};
use exoscope_memory::{ReadPlan, VirtAddr};

use crate::holders::{Holder, Sheet};
use crate::{Guest, Listing, Result};

/// A region of a process's memory: one line of `/proc/PID/maps`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Mapping {
    /// Its process's id.
    pub pid: u32,
    /// Its process's name.
    pub name: GuestText,
    /// Its first address.
    pub start: u64,
    /// The address after its last.
    pub end: u64,
    /// Whether it may be read.
    pub readable: bool,
    /// Whether it may be written.
    pub writable: bool,
    /// Whether it may be run.
    pub executable: bool,
    /// Whether a write to it would reach its other users.
    pub shared: bool,
    /// Where in its file it starts.
    pub offset: u64,
    /// The major and minor number of its file's device, or zeros.
    pub device: (u32, u32),
    /// The number of its file's inode, or zero.
    pub inode: u64,
    /// Its file's path, a label such as `[heap]`, or nothing. `None` if that cannot be read.
    pub path: Option<GuestText>,
}

impl Guest {
    /// The memory regions of one process or of all, by pid and address.
    pub fn maps(&mut self, pid: Option<u32>) -> Result<Listing<Mapping>> {
        self.list_held(pid, "memory map", read)
    }
}

fn read(
    look: &Look<'_>,
    holder: &Holder,
    sheet: &mut Sheet<Mapping>,
) -> std::result::Result<(), Missing> {
    let (files, spaces, memory) = (look.files()?, look.spaces()?, holder.holdings.memory);
    let space = spaces.at(memory);
    let (outline, walk) = (space.outline(), space.regions());
    sheet.note(walk.damage.map_or(Ok(()), Err));
    // A file is mapped in several parts, one after the other.
    let mut last = (None, None);
    for region in walk.items.into_iter().chain(space.vsyscall_page()) {
        if region.file != last.0 {
            last = (region.file, region.file.and_then(|file| sheet.note(describe(&files, file))));
        }
        let (inode, path) = last.1.clone().unzip();
        let unlabelled = || if region.file.is_some() { path } else { Some(GuestText::default()) };
        let path = sheet.note(space.label(&region)).and_then(|label| label.or_else(unlabelled));
        let row = Mapping {
            pid: holder.pid,
            name: holder.name.clone(),
            start: region.start.0,
            end: region.end.0,
            readable: region.is_readable(),
            writable: region.is_writable(),
            executable: region.is_executable(),
            shared: region.is_shared(),
            offset: region.offset,
            device: inode.map_or((0, 0), |inode| inode.device),
            inode: inode.map_or(0, |inode| inode.number),
            path: path.clone(),
        };
        if !sheet.add(row, path.as_ref()) {
            break;
        }
    }
    let outline_now = |look: &Look<'_>| look.spaces().map(|spaces| spaces.at(memory).outline());
    sheet.is_torn = look.afresh(&mut ReadPlan::default(), outline_now)? != outline;
    Ok(())
}

fn describe(
    files: &Files<'_, '_>,
    file: VirtAddr,
) -> std::result::Result<(Inode, GuestText), Damage> {
    let file = files.file(file)?;
    Ok((files.inode(file.inode)?, files.path(file.place)?))
}
