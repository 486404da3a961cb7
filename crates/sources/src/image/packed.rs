//! Streams that are compressed as a whole. They have no index, so they are unpacked once, into a file
//! that has no name and no blocks of zeros.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::mpsc;
use std::{env, thread};

use exoscope_packing::Packing;

use super::store::{Bytes, Cursor, Plain, Store};
use super::{MAX_RAM, Progress, absurd};
use crate::OpenError;
use crate::ram::MIB;

const PIECE: usize = 1 << 20;
/// How many pieces may wait for the disk.
const PIECES: usize = 4;
const HOLE: usize = 64 << 10;
/// The host's other programs are left this much of the disk.
const SPARED: u64 = 256 * MIB;

/// The first bytes of what a store holds.
pub(super) fn peek(packing: Packing, store: &dyn Store, len: u64) -> Vec<u8> {
    let mut head = Vec::new();
    // Whatever came before an error is all that there is.
    let _ = packing
        .decoder(BufReader::new(store.cursor()))
        .and_then(|all| all.take(len).read_to_end(&mut head));
    head
}

/// What a store holds from an offset on, and whether that was whole.
pub(super) fn unpack(
    packing: Packing,
    store: &dyn Store,
    start: u64,
    progress: Progress<'_>,
) -> Result<(Bytes, bool), OpenError> {
    // `/tmp` is often in memory.
    let folder = env::var_os("TMPDIR").map_or("/var/tmp".into(), PathBuf::from);
    let no_room = |error: io::Error| {
        let (name, folder) = (packing.name(), folder.display());
        OpenError::unusable(
            format!("it is packed with {name}, and cannot be unpacked in {folder}: {error}"),
            "set TMPDIR to a folder that has room for it",
        )
    };
    let file = tempfile::tempfile_in(&folder).map_err(no_room)?;
    let mut cursor = store.cursor();
    cursor.position = start;
    let packed =
        BufReader::with_capacity(PIECE, Reporting { cursor, total: store.len(), progress });
    let (len, is_whole) =
        packing.decoder(packed).and_then(|decoder| spool(decoder, &file)).map_err(no_room)?;
    if len > MAX_RAM {
        return Err(absurd("bytes", len, MAX_RAM));
    }
    file.set_len(len).and_then(|()| Plain::open(file)).map(|all| (all, is_whole)).map_err(no_room)
}

/// Says how much a decoder gave, and whether it came to its end. Writing costs half as much as the
/// fastest decoder does, so another thread does it.
fn spool(mut decoder: impl Read, file: &File) -> io::Result<(u64, bool)> {
    let (full, to_write) = mpsc::channel::<(u64, Vec<u8>, usize)>();
    let (written, empty) = mpsc::channel();
    (0..PIECES).for_each(|_| written.send(vec![0; PIECE]).expect("the receiver is at hand"));
    thread::scope(|scope| {
        let writer = thread::Builder::new().spawn_scoped(scope, move || {
            to_write.into_iter().try_for_each(|(start, piece, len)| {
                write_sparsely(file, start, &piece[..len]).map(|()| drop(written.send(piece)))
            })
        })?;
        let (mut total, mut is_whole) = (0, false);
        for mut piece in empty {
            let (len, outcome) = fill(&mut decoder, &mut piece);
            let is_taken = full.send((total, piece, len)).is_ok();
            (total, is_whole) = (total + len as u64, outcome.is_ok());
            if len < PIECE || total > MAX_RAM || !is_taken {
                break;
            }
        }
        drop(full);
        writer.join().expect("writing does not panic").map(|()| (total, is_whole))
    })
}

/// `read_exact` would not say how much came before an error.
fn fill(decoder: &mut impl Read, piece: &mut [u8]) -> (usize, io::Result<()>) {
    let mut len = 0;
    while len < piece.len() {
        match decoder.read(&mut piece[len..]) {
            Ok(more @ 1..) => len += more,
            end => return (len, end.map(drop)),
        }
    }
    (len, Ok(()))
}

fn write_sparsely(file: &File, start: u64, bytes: &[u8]) -> io::Result<()> {
    let disk = rustix::fs::fstatvfs(file)?;
    if disk.f_bavail.saturating_mul(disk.f_frsize) < SPARED {
        return Err(io::ErrorKind::StorageFull.into());
    }
    let parts = (start..).step_by(HOLE).zip(bytes.chunks(HOLE));
    parts
        .filter(|(_, part)| **part != [0; HOLE])
        .try_for_each(|(at, part)| file.write_all_at(part, at))
}

struct Reporting<'s, 'p> {
    cursor: Cursor<'s>,
    total: u64,
    progress: Progress<'p>,
}

impl Read for Reporting<'_, '_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        (self.progress)(self.cursor.position, self.total);
        self.cursor.read(into)
    }
}
