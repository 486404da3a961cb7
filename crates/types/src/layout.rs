//! Questions about layouts, answered by name.

use std::ops::Deref;

use crate::btf::{Btf, BtfError, Record, kind};

/// Real chains of typedefs, arrays or anonymous members are a few links long; forged ones loop.
pub(crate) const MAX_DEPTH: usize = 16;
/// How many members one search may visit, anonymous parts included.
pub(crate) const MAX_MEMBERS: usize = 100_000;
/// No array that is read is near this long.
const MAX_ELEMENTS: u32 = 4096;

/// The largest table of operations, that of the security hooks, has under 300 members.
const MAX_LISTED_MEMBERS: usize = 1024;
pub(crate) const MAX_NAME: usize = 128;

/// A kernel's types.
pub struct Types {
    pub(crate) btf: Btf,
    pointer_size: u32,
    pub(crate) is_sketch: bool,
}

/// A type or member that this kernel lacks, or has in a form that cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{} {what}", if *.is_unknown { "the kernel has no BTF, and nothing was inferred of" } else { "the kernel's types have no" })]
pub struct MissingType {
    what: String,
    /// Whether the types are a sketch, so that the kernel may well have it.
    pub is_unknown: bool,
}

/// A structure or union.
#[derive(Clone)]
pub struct Structure<'a> {
    types: &'a Types,
    name: String,
    record: Record<'a>,
}

/// A member of a structure, at any depth.
#[derive(Clone)]
pub struct Member<'a> {
    types: &'a Types,
    path: String,
    bit_offset: u64,
    bit_size: u32,
    type_id: u32,
}

/// A member that is an integer, an enumeration or a pointer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Integer {
    /// Its distance from the start of the structure.
    pub offset: u64,
    /// Its size: 1, 2, 4 or 8 bytes.
    pub size: u8,
}

/// A member that is one bit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flag {
    /// The distance of its byte from the start of the structure.
    pub offset: u64,
    /// Its bit in that byte.
    pub mask: u8,
}

/// A member that is an array.
#[derive(Clone)]
pub struct Array<'a> {
    first: Member<'a>,
    /// The distance between elements.
    pub stride: u64,
    /// How many elements it has.
    pub len: u64,
}

impl Types {
    /// Moves to another copy of the same bytes, if `copy` gives one.
    pub fn rehouse<B>(&mut self, copy: impl FnOnce(&[u8]) -> Option<B>)
    where
        B: Deref<Target = [u8]> + Send + 'static,
    {
        self.btf.rehouse(copy);
    }

    /// Indexes a kernel's `.BTF` section.
    pub fn from_btf(bytes: impl Deref<Target = [u8]> + Send + 'static) -> Result<Self, BtfError> {
        let btf = Btf::parse(bytes)?;
        // BTF gives pointers no size, but Linux makes them as wide as `long`. Clang names it anew.
        let long = ["long unsigned int", "unsigned long"]
            .iter()
            .find_map(|name| btf.find(kind::INT, name));
        let pointer_size = if long.is_some_and(|long| long.size_or_type == 4) { 4 } else { 8 };
        Ok(Self { btf, pointer_size, is_sketch: false })
    }

    /// The size of a pointer in bytes.
    pub fn pointer_size(&self) -> u64 {
        self.pointer_size.into()
    }

    /// Whether they are only what could be inferred.
    pub fn is_sketch(&self) -> bool {
        self.is_sketch
    }

    fn lack(&self, what: String) -> MissingType {
        MissingType { what, is_unknown: self.is_sketch }
    }

    /// How many types there are.
    pub fn count(&self) -> usize {
        self.btf.len()
    }

    /// The first structure of this name. Where a name may recur, follow a pointer to it instead.
    pub fn structure(&self, name: &str) -> Result<Structure<'_>, MissingType> {
        let record =
            self.btf.find(kind::STRUCT, name).ok_or_else(|| self.lack(format!("struct {name}")))?;
        Ok(Structure { types: self, name: name.to_owned(), record })
    }

    /// The value of one name of an enumeration.
    pub fn enumerator(&self, enumeration: &str, name: &str) -> Result<u64, MissingType> {
        (self.btf.find(kind::ENUM, enumeration))
            .and_then(|record| record.items().find(|&[item, _]| self.btf.is_named(item, name)))
            .map(|[_, value]| value.into())
            .ok_or_else(|| self.lack(format!("{name} in enum {enumeration}")))
    }

    /// The name of one value of an enumeration, as the guest spells it.
    pub fn enumerator_name(&self, enumeration: &str, value: u64) -> Option<&[u8]> {
        let mut items = self.btf.find(kind::ENUM, enumeration)?.items();
        items
            .find(|&[_, other]| u64::from(other) == value)
            .map(|[name, _]| self.btf.name(name, MAX_NAME))
    }

    /// The type beneath any typedefs and qualifiers.
    pub(crate) fn strip(&self, id: u32) -> Option<Record<'_>> {
        self.strip_to_id(id).map(|(_, record)| record)
    }

    pub(crate) fn strip_to_id(&self, mut id: u32) -> Option<(u32, Record<'_>)> {
        for _ in 0..MAX_DEPTH {
            let record = self.btf.record(id)?;
            if !record.is_alias() {
                return Some((id, record));
            }
            id = record.size_or_type;
        }
        None
    }

    pub(crate) fn composite(&self, id: u32) -> Option<Record<'_>> {
        self.strip(id).filter(|record| matches!(record.kind, kind::STRUCT | kind::UNION))
    }

    pub(crate) fn size(&self, mut id: u32) -> Option<u64> {
        let mut elements = 1_u32;
        for _ in 0..MAX_DEPTH {
            let record = self.strip(id)?;
            let size = match record.kind {
                kind::INT | kind::STRUCT | kind::UNION | kind::ENUM | kind::ENUM64 => {
                    record.size_or_type
                }
                kind::POINTER => self.pointer_size,
                kind::ARRAY => {
                    let [element, _, len] = record.items().next()?;
                    (id, elements) = (element, elements.checked_mul(len)?);
                    continue;
                }
                _ => return None,
            };
            return elements.checked_mul(size).map(u64::from);
        }
        None
    }

    /// The bit offset, bit size and type of a member, which may lie in an anonymous part.
    pub(crate) fn search(
        &self,
        of: Record<'_>,
        name: &str,
        depth: usize,
        budget: &mut usize,
    ) -> Option<(u64, u32, u32)> {
        for [member, type_id, place] in of.items() {
            *budget = budget.checked_sub(1)?;
            let (offset, bits) =
                if of.flagged { (place & 0xff_ffff, place >> 24) } else { (place, 0) };
            if self.btf.is_named(member, name) {
                return Some((offset.into(), bits, type_id));
            }
            if member == 0
                && depth < MAX_DEPTH
                && let Some(part) = self.composite(type_id)
                && let Some((inner, bits, type_id)) = self.search(part, name, depth + 1, budget)
            {
                return Some((u64::from(offset) + inner, bits, type_id));
            }
        }
        None
    }
}

impl<'a> Structure<'a> {
    /// The member at a path such as `mkobj.kobj.name`, if this kernel has it.
    pub fn member(&self, path: &str) -> Option<Member<'a>> {
        let mut scope = Some(self.record);
        let (mut bit_offset, mut bit_size, mut type_id) = (0, 0, 0);
        for name in path.split('.') {
            let offset;
            (offset, bit_size, type_id) =
                self.types.search(scope?, name, 0, &mut { MAX_MEMBERS })?;
            bit_offset += offset;
            scope = self.types.composite(type_id);
        }
        let path = format!("{}.{path}", self.name);
        Some(Member { types: self.types, path, bit_offset, bit_size, type_id })
    }

    /// The member at a path, or the error that names it.
    pub fn require(&self, path: &str) -> Result<Member<'a>, MissingType> {
        self.member(path).ok_or_else(|| self.types.lack(format!("member {}.{path}", self.name)))
    }

    /// The offset of the member at a path.
    pub fn offset(&self, path: &str) -> Result<u64, MissingType> {
        Ok(self.require(path)?.offset())
    }

    /// Its size in bytes.
    pub fn size(&self) -> u64 {
        self.record.size_or_type.into()
    }

    /// Its own members in their order, each with its name as the guest spells it.
    pub fn members(&self) -> impl Iterator<Item = (&'a [u8], Member<'a>)> {
        let (types, flagged) = (self.types, self.record.flagged);
        self.record.items().take(MAX_LISTED_MEMBERS).map(move |[name, type_id, place]| {
            let (offset, bit_size) =
                if flagged { (place & 0xff_ffff, place >> 24) } else { (place, 0) };
            let path = format!("member of {}", self.name);
            let member = Member { types, path, bit_offset: offset.into(), bit_size, type_id };
            (types.btf.name(name, MAX_NAME), member)
        })
    }

    /// The integer or pointer at a path.
    pub fn integer(&self, path: &str) -> Result<Integer, MissingType> {
        self.require(path)?.integer()
    }
}

impl<'a> Member<'a> {
    /// Its distance from the start of the outermost structure.
    pub fn offset(&self) -> u64 {
        self.bit_offset / 8
    }

    /// Its size in bytes.
    pub fn size(&self) -> Result<u64, MissingType> {
        self.types.size(self.type_id).ok_or_else(|| self.is_no("size for"))
    }

    /// This member as an integer. A wrapper of the same size, such as `atomic_t`, is one too.
    pub fn integer(&self) -> Result<Integer, MissingType> {
        match self.size()? {
            size @ (1 | 2 | 4 | 8) if self.bit_size == 0 => {
                Ok(Integer { offset: self.offset(), size: size as u8 })
            }
            _ => Err(self.is_no("integer")),
        }
    }

    /// This member as an integer, which may be a bit field of whole bytes.
    pub fn bytes(&self) -> Result<Integer, MissingType> {
        match (self.bit_size, self.bit_offset % 8) {
            (8 | 16, 0) => Ok(Integer { offset: self.offset(), size: (self.bit_size / 8) as u8 }),
            _ => self.integer(),
        }
    }

    /// This member as a single bit.
    pub fn flag(&self) -> Result<Flag, MissingType> {
        let flag = Flag { offset: self.offset(), mask: 1 << (self.bit_offset % 8) };
        if self.bit_size == 1 { Ok(flag) } else { Err(self.is_no("one-bit field")) }
    }

    /// This member as an array.
    pub fn array(&self) -> Result<Array<'a>, MissingType> {
        let record = self.types.strip(self.type_id).filter(|record| record.kind == kind::ARRAY);
        match record.and_then(|record| record.items().next()) {
            Some([type_id, _, len]) if len <= MAX_ELEMENTS => {
                let first = Self { type_id, ..self.clone() };
                Ok(Array { stride: first.size()?, len: len.into(), first })
            }
            _ => Err(self.is_no("plausible array")),
        }
    }

    /// A member of this member, still measured from the start of the outermost structure.
    pub fn require(&self, path: &str) -> Result<Self, MissingType> {
        let inner = self.structure(self.type_id)?.require(path)?;
        Ok(Self { bit_offset: self.bit_offset + inner.bit_offset, ..inner })
    }

    /// Whether this member points at a function.
    pub fn is_function_pointer(&self) -> bool {
        let pointer = self.types.strip(self.type_id).filter(|record| record.kind == kind::POINTER);
        (pointer.and_then(|pointer| self.types.strip(pointer.size_or_type)))
            .is_some_and(|target| target.kind == kind::FUNCTION_TYPE)
    }

    /// Whether this member points at a pointer.
    pub fn points_at_pointer(&self) -> bool {
        let behind = |id| {
            self.types
                .strip(id)
                .filter(|record| record.kind == kind::POINTER)
                .map(|record| record.size_or_type)
        };
        behind(self.type_id).and_then(behind).is_some()
    }

    /// The structure that this member points at.
    pub fn pointee(&self) -> Result<Structure<'a>, MissingType> {
        let pointer = self.types.strip(self.type_id).filter(|record| record.kind == kind::POINTER);
        self.structure(pointer.ok_or_else(|| self.is_no("pointer"))?.size_or_type)
    }

    fn structure(&self, id: u32) -> Result<Structure<'a>, MissingType> {
        let record = self.types.composite(id).ok_or_else(|| self.is_no("structure at"))?;
        Ok(Structure { types: self.types, name: self.path.clone(), record })
    }

    fn is_no(&self, what: &str) -> MissingType {
        self.types.lack(format!("{what} {}", self.path))
    }
}

impl<'a> Array<'a> {
    /// One element. Index 0 is allowed of a flexible array, whose length is given as 0.
    pub fn element(&self, index: u64) -> Result<Member<'a>, MissingType> {
        if index >= self.len.max(1) {
            return Err(self.first.is_no(&format!("element {index} of")));
        }
        Ok(Member {
            bit_offset: self.first.bit_offset + index * self.stride * 8,
            ..self.first.clone()
        })
    }
}
