//! The open files of processes.

use exoscope_linux::{FileKind, GuestText};

use crate::holders::MAX_ROWS;
use crate::{Guest, Listing, Result};

/// An open file of a process: one entry of `/proc/PID/fd`. What could not be read is `None`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Descriptor {
    /// Its process's id.
    pub pid: u32,
    /// Its process's name.
    pub name: GuestText,
    /// Its number.
    pub fd: u32,
    /// Its path from the root of its mount namespace, or a name such as `pipe:[71]`.
    pub path: Option<GuestText>,
    /// What sort of thing it is.
    pub kind: Option<FileKind>,
    /// The major and minor number of its file system's device.
    pub device: Option<(u32, u32)>,
    /// The number of its inode.
    pub inode: Option<u64>,
    /// The flags of `open`.
    pub flags: u32,
    /// Where in the file it stands.
    pub position: u64,
}

impl Guest {
    /// The open files of one process or of all, by pid and number.
    pub fn files(&mut self, pid: Option<u32>) -> Result<Listing<Descriptor>> {
        self.list_held(pid, "file table", |look, holder, sheet| {
            let files = look.files()?;
            let walk = files.open_files(holder.holdings.descriptors, MAX_ROWS);
            sheet.note(walk.damage.map_or(Ok(()), Err));
            for open in walk.items {
                let path = sheet.note(files.path(open.file.place));
                let inode = sheet.note(files.inode(open.file.inode));
                let row = Descriptor {
                    pid: holder.pid,
                    name: holder.name.clone(),
                    fd: open.number,
                    path: path.clone(),
                    kind: inode.map(|inode| inode.kind),
                    device: inode.map(|inode| inode.device),
                    inode: inode.map(|inode| inode.number),
                    flags: open.flags,
                    position: open.position,
                };
                if !sheet.add(row, path.as_ref()) {
                    break;
                }
            }
            Ok(())
        })
    }
}
