//! Streams that are compressed as a whole. They have no index, so they are unpacked once, into a file
//! that has no name and no blocks of zeros.

use std::env;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use super::store::{Bytes, Plain, Store};
use super::{MAX_RAM, Progress, absurd};
use crate::OpenError;
use crate::ram::MIB;

const PIECE: usize = 1 << 20;
const HOLE: usize = 64 << 10;
/// The host's other programs are left this much of the disk.
const SPARED: u64 = 256 * MIB;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Packing {
    Gzip,
    Bzip2,
    Xz,
    Zstd,
    /// What LiME writes with `compress=1`.
    Zlib,
}

impl Packing {
    pub fn of(head: &[u8]) -> Option<Self> {
        Some(match head {
            [0x1f, 0x8b, 8, ..] => Self::Gzip,
            [b'B', b'Z', b'h', b'1'..=b'9', ..] => Self::Bzip2,
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Self::Xz,
            // The second starts a frame that is skipped, as `pzstd` writes.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Self::Zstd,
            [0x38, 0x8d, ..] => Self::Zlib,
            _ => return None,
        })
    }

    pub fn name(self) -> &'static str {
        ["gzip", "bzip2", "xz", "zstd", "zlib"][self as usize]
    }

    fn decoder<'r>(self, packed: impl BufRead + 'r) -> io::Result<Box<dyn Read + 'r>> {
        Ok(match self {
            Self::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(packed)),
            Self::Bzip2 => Box::new(bzip2::bufread::MultiBzDecoder::new(packed)),
            Self::Xz => Box::new(lzma_rust2::XzReader::new(packed, true)),
            Self::Zstd => Box::new(zstd::Decoder::with_buffer(packed)?),
            Self::Zlib => Box::new(flate2::bufread::ZlibDecoder::new(packed)),
        })
    }

    /// The first bytes of what a store holds.
    pub fn peek(self, store: &dyn Store, len: u64) -> Vec<u8> {
        let mut head = Vec::new();
        // Whatever came before an error is all that there is.
        let _ = self
            .decoder(BufReader::new(store.cursor()))
            .and_then(|all| all.take(len).read_to_end(&mut head));
        head
    }

    /// What a store holds from an offset on, and whether that was whole.
    pub fn unpack(
        self,
        store: &dyn Store,
        start: u64,
        progress: Progress<'_>,
    ) -> Result<(Bytes, bool), OpenError> {
        // `/tmp` is often in memory.
        let folder = env::var_os("TMPDIR").map_or("/var/tmp".into(), PathBuf::from);
        let no_room = |error: io::Error| {
            OpenError::unusable(
                format!(
                    "it is packed with {}, and cannot be unpacked in {}: {error}",
                    self.name(),
                    folder.display()
                ),
                "set TMPDIR to a folder that has room for it",
            )
        };
        let file = tempfile::tempfile_in(&folder).map_err(no_room)?;
        let mut cursor = store.cursor();
        cursor.position = start;
        let packed =
            BufReader::with_capacity(PIECE, Reporting { cursor, total: store.len(), progress });
        let (mut piece, mut len) = (Vec::with_capacity(PIECE), 0);
        let mut decoder = self.decoder(packed);
        let is_whole = loop {
            piece.clear();
            let Ok(decoder) = &mut decoder else { break false };
            let outcome = decoder.take(PIECE as u64).read_to_end(&mut piece);
            write_sparsely(&file, len, &piece).map_err(no_room)?;
            len += piece.len() as u64;
            if len > MAX_RAM {
                return Err(absurd("bytes", len, MAX_RAM));
            }
            if piece.len() < PIECE {
                break outcome.is_ok();
            }
        };
        file.set_len(len)
            .and_then(|()| Plain::open(file))
            .map(|all| (all, is_whole))
            .map_err(no_room)
    }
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
    cursor: super::store::Cursor<'s>,
    total: u64,
    progress: Progress<'p>,
}

impl Read for Reporting<'_, '_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        (self.progress)(self.cursor.position, self.total);
        self.cursor.read(into)
    }
}
