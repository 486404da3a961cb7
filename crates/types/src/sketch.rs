//! Types of which only some members are known.

use std::collections::BTreeMap;

use crate::Types;
use crate::writer::{Field, Id, Writer};

/// What a member is.
#[derive(Clone, Debug)]
pub enum Shape {
    /// An integer of this many bytes.
    Integer(u64),
    /// This bit of its byte.
    Bit(u32),
    /// A pointer to the structure of this name, or to anything if the name is empty.
    Pointer(&'static str),
    /// The structure of this name.
    Structure(&'static str),
    /// So many of one shape.
    Array(Box<Shape>, u64),
}

impl Shape {
    /// An array of this.
    pub fn times(self, len: u64) -> Self {
        Self::Array(Box::new(self), len)
    }
}

#[derive(Clone, Default)]
struct Outline {
    size: u64,
    members: Vec<(&'static str, u64, Shape)>,
}

/// Structures and enumerations, as far as they have been filled in.
#[derive(Clone, Default)]
pub struct Sketch {
    structures: BTreeMap<&'static str, Outline>,
    enumerations: Vec<(&'static str, Vec<(&'static str, u32)>)>,
}

impl Sketch {
    /// Adds the member of a path such as `task_struct.pid`. Any parts on the way lie at offset zero.
    pub fn member(&mut self, path: &'static str, offset: u64, shape: Shape) {
        let (structure, member) = path.rsplit_once('.').unwrap_or((path, ""));
        if structure.contains('.') && !self.structures.contains_key(structure) {
            self.member(structure, 0, Shape::Structure(structure));
        }
        self.structures.entry(structure).or_default().members.push((member, offset, shape));
    }

    /// Sets a structure's size, which is otherwise zero.
    pub fn size(&mut self, structure: &'static str, size: u64) {
        self.structures.entry(structure).or_default().size = size;
    }

    /// Adds an enumeration whose values count from `first`.
    pub fn enumeration(&mut self, name: &'static str, first: u32, items: &[&'static str]) {
        self.enumerations.push((name, items.iter().copied().zip(first..).collect()));
    }

    /// The types, which say of what they lack that it is not known.
    pub fn finish(self, pointer_size: u64) -> Types {
        let mut writer = Writer::new(pointer_size);
        let ids: BTreeMap<&str, Id> =
            self.structures.keys().map(|&name| (name, writer.reserve())).collect();
        for (name, outline) in &self.structures {
            let field = |(name, offset, shape): &(&str, u64, Shape)| {
                let (bit, bit_size) =
                    if let &Shape::Bit(bit) = shape { (bit.into(), 1) } else { (0, 0) };
                let of_type = write(&mut writer, &ids, shape);
                Field {
                    name: writer.name(name.as_bytes()),
                    of_type,
                    bit_offset: offset.saturating_mul(8) | bit,
                    bit_size,
                }
            };
            let fields = Vec::from_iter(outline.members.iter().map(field));
            writer.define_composite(ids[name], name.as_bytes(), outline.size, false, &fields);
        }
        for (name, items) in &self.enumerations {
            let items = Vec::from_iter(
                items.iter().map(|(name, value)| [writer.name(name.as_bytes()), *value]),
            );
            writer.enumeration(name.as_bytes(), 4, &items);
        }
        let mut types = Types::from_btf(writer.finish()).expect("the writer makes BTF");
        types.is_sketch = true;
        types
    }
}

fn write(writer: &mut Writer, ids: &BTreeMap<&str, Id>, shape: &Shape) -> Id {
    let id = |name| ids.get(name).copied().unwrap_or(0);
    match *shape {
        Shape::Integer(size) => writer.integer(b"", size, false),
        Shape::Bit(_) => writer.integer(b"", 1, false),
        Shape::Pointer(name) => writer.pointer(id(name)),
        Shape::Structure(name) => id(name),
        Shape::Array(ref element, len) => {
            let element = write(writer, ids, element);
            writer.array(element, len)
        }
    }
}
