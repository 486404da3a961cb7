//! The ways in which a kernel, a profile or a memory image may be compressed as a whole.
//!
//! This crate is internal to exoscope, and its interface may change in any release.

use std::io::{self, BufRead, Read};

use lz4_flex::frame::FrameDecoder;

/// A format of compressed streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Packing {
    Gzip,
    Bzip2,
    Xz,
    Zstd,
    Lz4,
    /// What LiME writes with `compress=1`.
    Zlib,
}

impl Packing {
    /// The format of a stream that starts so.
    pub fn of(head: &[u8]) -> Option<Self> {
        Some(match head {
            [0x1f, 0x8b, 8, ..] => Self::Gzip,
            [b'B', b'Z', b'h', b'1'..=b'9', ..] => Self::Bzip2,
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Self::Xz,
            // The second starts a frame that is skipped, as `pzstd` writes.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Self::Zstd,
            // The second is the legacy frame, which Linux is packed in.
            [0x04, 0x22, 0x4d, 0x18, ..] | [0x02, 0x21, 0x4c, 0x18, ..] => Self::Lz4,
            [0x38, 0x8d, ..] => Self::Zlib,
            _ => return None,
        })
    }

    /// What its tool is called.
    pub fn name(self) -> &'static str {
        ["gzip", "bzip2", "xz", "zstd", "lz4", "zlib"][self as usize]
    }

    /// What a file in this format is called, with its article.
    pub fn archive(self) -> String {
        match self {
            Self::Xz => "an xz archive".into(),
            Self::Lz4 => "an LZ4 archive".into(),
            _ => format!("a {} archive", self.name()),
        }
    }

    /// Unpacks a stream. Except with zlib, several may follow each other.
    pub fn decoder<'r>(self, packed: impl BufRead + 'r) -> io::Result<Box<dyn Read + 'r>> {
        Ok(match self {
            Self::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(packed)),
            Self::Bzip2 => Box::new(bzip2::bufread::MultiBzDecoder::new(packed)),
            Self::Xz => Box::new(lzma_rust2::XzReader::new(packed, true)),
            Self::Zstd => Box::new(zstd::Decoder::with_buffer(packed)?),
            Self::Lz4 => Box::new(Lz4Frames(FrameDecoder::new(packed))),
            Self::Zlib => Box::new(flate2::bufread::ZlibDecoder::new(packed)),
        })
    }
}

/// The decoder takes the end of each frame for the end of the stream.
struct Lz4Frames<R: BufRead>(FrameDecoder<R>);

impl<R: BufRead> Read for Lz4Frames<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        loop {
            let len = self.0.read(into)?;
            if len > 0 || into.is_empty() || self.0.get_mut().fill_buf()?.is_empty() {
                return Ok(len);
            }
        }
    }
}
