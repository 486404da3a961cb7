//! Sockets, and the processes that hold them.

use std::collections::HashSet;

use exoscope_linux::{FileKind, GuestText, Socket};
use exoscope_memory::ReadPlan;

use crate::holders::MAX_ROWS;
use crate::listing::{self, Draft};
use crate::{Guest, Listing, Result};

/// A socket, with one process that holds it. The process's fields are `None` if none does.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct HeldSocket {
    /// The socket.
    pub socket: Socket,
    /// The process's id.
    pub pid: Option<u32>,
    /// The process's name.
    pub name: Option<GuestText>,
    /// The process's lowest descriptor for it.
    pub fd: Option<u32>,
}

impl Guest {
    /// The sockets of every network namespace, each once for each process that holds it.
    pub fn sockets(&mut self) -> Result<Listing<HeldSocket>> {
        let mut listing = self.list_held(None, "file table", |look, holder, sheet| {
            let (files, sockets) = (look.files()?, look.sockets()?);
            let walk = files.open_files(holder.holdings.descriptors, MAX_ROWS);
            sheet.note(walk.damage.map_or(Ok(()), Err));
            let mut seen = HashSet::new();
            for open in walk.items.into_iter().filter(|open| seen.insert(open.file.inode)) {
                let inode = sheet.note(files.inode(open.file.inode));
                if inode.is_some_and(|inode| inode.kind == FileKind::Socket)
                    && let Some(Some(socket)) = sheet.note(sockets.behind(open.file.inode))
                {
                    let (pid, name) = (Some(holder.pid), Some(holder.name.clone()));
                    if !sheet.add(HeldSocket { socket, pid, name, fd: Some(open.number) }, None) {
                        break;
                    }
                }
            }
            Ok(())
        })?;
        let in_tables = self.ask(|guest| {
            listing::settle(&guest.opened.source, &guest.kernel, &mut ReadPlan::default(), |look| {
                let walk = look.sockets()?.list()?;
                let warnings =
                    Vec::from_iter(walk.damage.map(|damage| damage.in_table("a table of sockets")));
                Ok(Draft {
                    is_complete: warnings.is_empty(),
                    listing: Listing { rows: walk.items, warnings },
                })
            })
        })?;
        let identity = |socket: &Socket| (socket.address, socket.inode);
        let held: HashSet<_> = listing.rows.iter().map(|row| identity(&row.socket)).collect();
        let unheld = in_tables.rows.into_iter().filter(|socket| !held.contains(&identity(socket)));
        listing.rows.extend(unheld.map(|socket| HeldSocket {
            socket,
            pid: None,
            name: None,
            fd: None,
        }));
        listing.warnings.extend(in_tables.warnings);
        listing.rows.sort_by(|a, b| order(a).cmp(&order(b)));
        Ok(listing)
    }
}

fn order(HeldSocket { socket, pid, .. }: &HeldSocket) -> impl Ord {
    (socket.namespace, socket.protocol, &socket.local, &socket.remote, socket.inode, *pid)
}
