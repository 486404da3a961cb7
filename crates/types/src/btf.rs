//! The BTF encoding. Parsing only finds where each record starts, and the rest is decoded on
//! demand: a kernel has some 150,000 types, of which a few dozen are wanted.

use std::ops::{Deref, Range};

/// Kernels have 4 to 8 MiB.
pub const MAX_BTF_BYTES: usize = 64 << 20;

pub(crate) const MAGIC_AND_VERSION: u32 = 0x01_eb9f;
pub(crate) const MIN_HEADER: usize = 24;
const RECORD: usize = 12;

pub(crate) mod kind {
    pub const INT: u8 = 1;
    pub const POINTER: u8 = 2;
    pub const ARRAY: u8 = 3;
    pub const STRUCT: u8 = 4;
    pub const UNION: u8 = 5;
    pub const ENUM: u8 = 6;
    pub const DECLARATION: u8 = 7;
    pub const TYPEDEF: u8 = 8;
    pub const CONST: u8 = 10;
    pub const RESTRICT: u8 = 11;
    pub const FUNCTION: u8 = 12;
    pub const FUNCTION_TYPE: u8 = 13;
    pub const VARIABLE: u8 = 14;
    pub const FLOAT: u8 = 16;
    pub const TYPE_TAG: u8 = 18;
    pub const ENUM64: u8 = 19;
}

/// For each kind, the bytes that follow its record once, and once for each of its items.
const TRAILERS: [[u8; 2]; 20] = [
    [0, 0],  // unknown
    [4, 0],  // int
    [0, 0],  // pointer
    [12, 0], // array
    [0, 12], // struct
    [0, 12], // union
    [0, 8],  // enum
    [0, 0],  // forward declaration
    [0, 0],  // typedef
    [0, 0],  // volatile
    [0, 0],  // const
    [0, 0],  // restrict
    [0, 0],  // function
    [0, 8],  // function prototype
    [4, 0],  // variable
    [0, 12], // section
    [0, 0],  // float
    [4, 0],  // declaration tag
    [0, 0],  // type tag
    [0, 12], // 64-bit enum
];

/// Why some bytes are not BTF.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BtfError {
    /// It is larger than [`MAX_BTF_BYTES`].
    #[error("it claims {0} bytes, and the limit is {MAX_BTF_BYTES}")]
    TooLarge(u64),
    /// It does not start as little-endian BTF of version 1 does.
    #[error("it has no BTF header")]
    NoHeader,
    /// The header places this section outside the data.
    #[error("its {0} section lies outside it")]
    SectionOutside(&'static str),
    /// The type with this id runs past the end of its section.
    #[error("type {0} is cut off")]
    CutOff(usize),
    /// The type with this id has a kind whose length is unknown.
    #[error("type {id} has the unknown kind {kind}")]
    UnknownKind {
        /// The type.
        id: usize,
        /// Its kind.
        kind: u8,
    },
}

pub(crate) struct Btf {
    bytes: Box<dyn Deref<Target = [u8]> + Send>,
    strings: Range<usize>,
    /// Where each record starts, from type 1 on.
    starts: Vec<u32>,
    /// The start of the name, and the id, of each integer, structure and enumeration that has one.
    named: Vec<(u64, u32)>,
}

#[derive(Clone, Copy)]
pub(crate) struct Record<'a> {
    pub name: u32,
    pub kind: u8,
    pub flagged: bool,
    pub size_or_type: u32,
    count: usize,
    /// The rest of the data, of which only the first `count` items belong to this record.
    trailer: &'a [u8],
}

impl<'a> Record<'a> {
    fn at(bytes: &'a [u8]) -> Option<Self> {
        let (head, trailer) = bytes.split_first_chunk::<RECORD>()?;
        let [name, info, size_or_type] = words(head);
        let (kind, count) = ((info >> 24) as u8 & 0x7f, info as usize & 0xff_ffff);
        Some(Self { name, kind, flagged: info >> 31 != 0, size_or_type, count, trailer })
    }

    /// Whether it is a signed integer.
    pub fn is_signed(self) -> bool {
        self.kind == kind::INT && self.trailer.get(3).is_some_and(|encoding| encoding & 1 != 0)
    }

    /// Whether it only renames or qualifies another type.
    pub fn is_alias(self) -> bool {
        matches!(self.kind, kind::TYPEDEF..=kind::RESTRICT | kind::TYPE_TAG)
    }

    /// The items that follow the record, each of `WORDS` words.
    pub fn items<const WORDS: usize>(self) -> impl Iterator<Item = [u32; WORDS]> + use<'a, WORDS> {
        let count = if self.kind == kind::ARRAY { 1 } else { self.count };
        self.trailer.chunks_exact(WORDS * 4).take(count).map(words)
    }
}

impl Btf {
    pub fn parse(owned: impl Deref<Target = [u8]> + Send + 'static) -> Result<Self, BtfError> {
        let bytes = &*owned;
        if bytes.len() > MAX_BTF_BYTES {
            return Err(BtfError::TooLarge(bytes.len() as u64));
        }
        let [magic, header_len] = words(bytes.get(..MIN_HEADER).ok_or(BtfError::NoHeader)?);
        let header = bytes.get(..header_len as usize).unwrap_or_default();
        if magic & 0xff_ffff != MAGIC_AND_VERSION || header.len() < MIN_HEADER {
            return Err(BtfError::NoHeader);
        }
        let section = |name, field: usize| {
            let [offset, len] = header.get(field..field + 8).map_or([0, 0], words);
            let start = header.len() + offset as usize;
            let range = start..start + len as usize;
            if range.end > bytes.len() { Err(BtfError::SectionOutside(name)) } else { Ok(range) }
        };
        let (types, strings) = (section("type", 8)?, section("string", 16)?);
        // From Linux 7.1, the header may point at the lengths of kinds that are newer than we are.
        let newer_kinds = bytes[section("layout", 24)?].as_chunks::<4>().0;

        let mut starts = Vec::with_capacity(types.len() / 24);
        let mut named = Vec::new();
        let mut at = types.start;
        while at < types.end {
            let id = starts.len() + 1;
            let record = Record::at(&bytes[at..types.end]).ok_or(BtfError::CutOff(id))?;
            let kind = record.kind;
            let [once, each] = match TRAILERS.get(usize::from(kind)) {
                Some(&known) => known,
                None => match newer_kinds.get(usize::from(kind)) {
                    Some(&[once, each, ..]) => [once, each],
                    None => return Err(BtfError::UnknownKind { id, kind }),
                },
            };
            starts.push(at as u32);
            if record.name != 0 && matches!(kind, kind::INT | kind::STRUCT | kind::ENUM) {
                named.push((
                    prefix(bytes[strings.clone()].get(record.name as usize..).unwrap_or_default()),
                    id as u32,
                ));
            }
            at += RECORD + usize::from(once) + usize::from(each) * record.count;
            if at > types.end {
                return Err(BtfError::CutOff(id));
            }
        }
        Ok(Self { bytes: Box::new(owned), strings, starts, named })
    }

    pub fn rehouse<B>(&mut self, copy: impl FnOnce(&[u8]) -> Option<B>)
    where
        B: Deref<Target = [u8]> + Send + 'static,
    {
        if let Some(copy) = copy(&self.bytes) {
            self.bytes = Box::new(copy);
        }
    }

    pub fn record(&self, id: u32) -> Option<Record<'_>> {
        Record::at(&self.bytes[*self.starts.get(id.checked_sub(1)? as usize)? as usize..])
    }

    /// The first integer, structure or enumeration of this kind and name.
    pub fn find(&self, kind: u8, name: &str) -> Option<Record<'_>> {
        self.record(self.find_id(kind, name)?)
    }

    pub fn find_id(&self, kind: u8, name: &str) -> Option<u32> {
        let wanted = prefix(name.as_bytes());
        let is_it = |record: Record<'_>| record.kind == kind && self.is_named(record.name, name);
        let mut named = self.named.iter().filter(|entry| entry.0 == wanted).map(|entry| entry.1);
        named.find(|&id| self.record(id).is_some_and(is_it))
    }

    pub fn records(&self) -> impl Iterator<Item = (u32, Record<'_>)> {
        (1..=self.len() as u32).filter_map(|id| Some((id, self.record(id)?)))
    }

    pub fn is_named(&self, offset: u32, name: &str) -> bool {
        let strings = &self.bytes[self.strings.clone()];
        let found =
            strings.get(offset as usize..).and_then(|rest| rest.strip_prefix(name.as_bytes()));
        found.is_some_and(|rest| rest.first() == Some(&0))
    }

    /// The name at an offset, cut at `limit` bytes.
    pub fn name(&self, offset: u32, limit: usize) -> &[u8] {
        let rest = self.bytes[self.strings.clone()].get(offset as usize..).unwrap_or_default();
        rest[..rest.len().min(limit)].split(|&byte| byte == 0).next().unwrap_or_default()
    }

    pub fn len(&self) -> usize {
        self.starts.len()
    }
}

/// The first eight bytes of a name, or all of it.
fn prefix(name: &[u8]) -> u64 {
    name.iter()
        .take(8)
        .take_while(|&&byte| byte != 0)
        .fold(0, |word, &byte| word << 8 | u64::from(byte))
}

/// The first `N` words of `bytes`, which has that many.
fn words<const N: usize>(bytes: &[u8]) -> [u32; N] {
    std::array::from_fn(|index| u32::from_le_bytes(bytes.as_chunks().0[index]))
}
