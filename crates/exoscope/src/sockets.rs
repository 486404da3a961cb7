//! Sockets, and the processes that hold them.

use std::collections::{HashMap, HashSet};

use exoscope_linux::{FileKind, GuestText, Protocol, Socket};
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
        listing.rows = merge(listing.rows, in_tables.rows);
        listing.warnings.extend(in_tables.warnings);
        listing.rows.sort_by(|a, b| order(a).cmp(&order(b)));
        Ok(listing)
    }
}

/// Adds the sockets that no descriptor leads to.
fn merge(mut rows: Vec<HeldSocket>, in_tables: Vec<Socket>) -> Vec<HeldSocket> {
    let identity = |socket: &Socket| (socket.address, socket.inode);
    let held: HashSet<_> = rows.iter().map(|row| identity(&row.socket)).collect();
    // The flows of an MPTCP socket are TCP sockets with its inode's number, and stand for it.
    let mut outer = HashMap::<_, Vec<HeldSocket>>::new();
    for row in rows.extract_if(.., |row| row.socket.protocol == Protocol::OtherIp) {
        outer.entry(row.socket.inode).or_default().push(row);
    }
    let mut with_flows = HashSet::new();
    for socket in in_tables.into_iter().filter(|socket| !held.contains(&identity(socket))) {
        match outer.get(&socket.inode).filter(|_| socket.inode.is_some() && rows.len() < MAX_ROWS) {
            Some(holders) => {
                with_flows.insert(socket.inode);
                rows.extend(
                    holders
                        .iter()
                        .map(|holder| HeldSocket { socket: socket.clone(), ..holder.clone() }),
                );
            }
            None => rows.push(HeldSocket { socket, pid: None, name: None, fd: None }),
        }
    }
    outer.retain(|inode, _| !with_flows.contains(inode));
    rows.extend(outer.into_values().flatten());
    rows
}

fn order(HeldSocket { socket, pid, .. }: &HeldSocket) -> impl Ord {
    (socket.namespace, socket.protocol, &socket.local, &socket.remote, socket.inode, *pid)
}
