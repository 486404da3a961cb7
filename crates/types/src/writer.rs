//! Writes BTF.

use foldhash::HashMap;

use crate::btf::{MAGIC_AND_VERSION, MAX_BTF_BYTES, MIN_HEADER, kind};

/// A type's number. Zero is `void`.
pub(crate) type Id = u32;

/// BTF has 24 bits for a member's place.
const MAX_BIT_OFFSET: u64 = (1 << 24) - 1;

pub(crate) struct Field {
    pub name: u32,
    pub of_type: Id,
    pub bit_offset: u64,
    /// Zero, unless it is a bit field.
    pub bit_size: u8,
}

pub(crate) struct Writer {
    records: Vec<Vec<u32>>,
    /// The records that refer to nothing which is still to be defined.
    shared: HashMap<Vec<u32>, Id>,
    strings: Vec<u8>,
    offsets: HashMap<Box<[u8]>, u32>,
    words: usize,
}

impl Writer {
    pub fn new(pointer_size: u64) -> Self {
        let (records, shared, offsets) = Default::default();
        let mut writer = Self { records, shared, strings: vec![0], offsets, words: 0 };
        // Readers take the size of a pointer from this type.
        writer.integer(b"long unsigned int", pointer_size, false);
        writer
    }

    /// Whether it is past the size that any reader takes.
    pub fn is_full(&self) -> bool {
        4 * self.words + self.strings.len() > MAX_BTF_BYTES
    }

    pub fn name(&mut self, name: &[u8]) -> u32 {
        if name.is_empty() {
            return 0;
        }
        self.offsets.get(name).copied().unwrap_or_else(|| {
            let offset = self.strings.len() as u32;
            self.strings.extend(name.iter().chain(&[0]));
            self.offsets.insert(name.into(), offset);
            offset
        })
    }

    /// The number for a type that others must name before it is defined. Until then it is nothing.
    pub fn reserve(&mut self) -> Id {
        self.records.push(vec![0; 3]);
        self.words += 3;
        self.records.len() as Id
    }

    fn define(&mut self, id: Id, record: Vec<u32>) {
        self.words += record.len() - 3;
        self.records[id as usize - 1] = record;
    }

    fn share(&mut self, record: Vec<u32>) -> Id {
        self.shared.get(&record).copied().unwrap_or_else(|| {
            let id = self.reserve();
            self.shared.insert(record.clone(), id);
            self.define(id, record);
            id
        })
    }

    pub fn integer(&mut self, name: &[u8], size: u64, is_signed: bool) -> Id {
        let encoding = u32::from(is_signed) << 24 | (size.min(16) * 8) as u32;
        let record = vec![self.name(name), info(kind::INT, 0), size as u32, encoding];
        self.share(record)
    }

    pub fn pointer(&mut self, to: Id) -> Id {
        self.share(vec![0, info(kind::POINTER, 0), to])
    }

    pub fn constant(&mut self, of: Id) -> Id {
        self.share(vec![0, info(kind::CONST, 0), of])
    }

    pub fn array(&mut self, of: Id, len: u64) -> Id {
        self.share(vec![0, info(kind::ARRAY, 0), 0, of, 1, len as u32])
    }

    /// Its parameters are names and types.
    pub fn function_type(&mut self, result: Id, parameters: &[[u32; 2]]) -> Id {
        self.share(
            [&[0, info(kind::FUNCTION_TYPE, parameters.len()), result], parameters.as_flattened()]
                .concat(),
        )
    }

    pub fn function(&mut self, name: &[u8], of_type: Id) {
        let (id, name) = (self.reserve(), self.name(name));
        self.define(id, vec![name, info(kind::FUNCTION, 0), of_type]);
    }

    /// Its items are names and values.
    pub fn enumeration(&mut self, name: &[u8], size: u64, items: &[[u32; 2]]) -> Id {
        let head = [self.name(name), info(kind::ENUM, items.len()), size as u32];
        self.share([&head, items.as_flattened()].concat())
    }

    pub fn define_alias(&mut self, id: Id, of: Id) {
        self.define(id, vec![0, info(kind::TYPEDEF, 0), of]);
    }

    pub fn define_composite(
        &mut self,
        id: Id,
        name: &[u8],
        size: u64,
        is_union: bool,
        fields: &[Field],
    ) {
        let placed = fields.iter().filter(|field| field.bit_offset <= MAX_BIT_OFFSET);
        let kind = if is_union { kind::UNION } else { kind::STRUCT };
        let mut record =
            vec![self.name(name), 1 << 31 | info(kind, placed.clone().count()), size as u32];
        record.extend(placed.flat_map(|field| {
            [field.name, field.of_type, u32::from(field.bit_size) << 24 | field.bit_offset as u32]
        }));
        self.define(id, record);
    }

    pub fn finish(self) -> Vec<u8> {
        let (types, strings) = (4 * self.words as u32, self.strings.len() as u32);
        let header = [MAGIC_AND_VERSION, MIN_HEADER as u32, 0, types, types, strings];
        let words = header.into_iter().chain(self.records.into_iter().flatten());
        words.flat_map(u32::to_le_bytes).chain(self.strings).collect()
    }
}

fn info(kind: u8, count: usize) -> u32 {
    u32::from(kind) << 24 | count as u32 & 0xff_ffff
}
