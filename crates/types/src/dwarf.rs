//! The types and the functions' prototypes in DWARF.
//!
//! Each of a kernel's thousands of units repeats the types that it uses. A structure is known by its
//! name and its size, and only its first definition is read.

use foldhash::{HashMap, HashSet};
use gimli::{AttributeValue, DwAt, DwTag, EndianSlice, LittleEndian, UnitOffset, constants as dw};

use crate::writer::{Field, Id, Writer};

type Bytes<'d> = EndianSlice<'d, LittleEndian>;
type Entry<'d> = gimli::DebuggingInformationEntry<Bytes<'d>>;
type Result<T> = std::result::Result<T, Flaw>;

/// Real types nest some ten deep, leaving pointers to named structures aside.
const MAX_DEPTH: usize = 64;

#[derive(Debug, thiserror::Error)]
enum Flaw {
    #[error(transparent)]
    Encoding(#[from] gimli::Error),
    #[error("a type contains itself")]
    Loop,
    #[error("its types exceed the limit of {} MiB", crate::MAX_BTF_BYTES >> 20)]
    TooMany,
}

struct Converter<'d> {
    dwarf: &'d gimli::Dwarf<Bytes<'d>>,
    writer: Writer,
    /// Each named structure or union, by its name and its size. One that is only declared has none.
    composites: HashMap<(&'d [u8], Option<u64>), Id>,
    first_of_name: HashMap<&'d [u8], Id>,
    enumerations: HashMap<&'d [u8], Id>,
    functions: HashSet<&'d [u8]>,
    /// The types of the current unit that have been converted.
    in_unit: HashMap<UnitOffset, Id>,
    /// Its structures that have a number, and have yet to be read.
    pending: Vec<(Id, UnitOffset)>,
}

/// Converts the DWARF whose sections `section` gives by their names. The error says what is damaged.
pub fn btf_of_dwarf<'d>(
    section: impl Fn(&str) -> &'d [u8],
    pointer_size: u64,
) -> std::result::Result<Vec<u8>, String> {
    let convert = || {
        let load = |id: gimli::SectionId| {
            Ok::<_, Flaw>(EndianSlice::new(section(id.name()), LittleEndian))
        };
        let dwarf = &gimli::Dwarf::load(load)?;
        let (composites, first_of_name, enumerations, functions, in_unit, pending) =
            Default::default();
        let writer = Writer::new(pointer_size);
        let mut converter = Converter {
            dwarf,
            writer,
            composites,
            first_of_name,
            enumerations,
            functions,
            in_unit,
            pending,
        };
        let mut units = dwarf.units();
        while let Some(header) = units.next()? {
            converter.read_unit(&dwarf.unit(header)?)?;
        }
        Ok(converter.finish())
    };
    convert().map_err(|flaw: Flaw| flaw.to_string())
}

fn number(entry: &Entry<'_>, name: DwAt) -> Option<u64> {
    let value = entry.attr_value(name)?;
    value.udata_value().or_else(|| value.sdata_value().map(|value| value as u64))
}

fn reference(entry: &Entry<'_>, name: DwAt) -> Option<UnitOffset> {
    if let AttributeValue::UnitRef(offset) = entry.attr_value(name)? { Some(offset) } else { None }
}

fn children<'d>(
    unit: &gimli::Unit<Bytes<'d>>,
    parent: UnitOffset,
    tag: DwTag,
) -> Result<Vec<Entry<'d>>> {
    let mut tree = unit.entries_tree(Some(parent))?;
    let (mut nodes, mut found) = (tree.root()?.children(), Vec::new());
    while let Some(node) = nodes.next()? {
        found.extend((node.entry().tag() == tag).then(|| node.entry().clone()));
    }
    Ok(found)
}

impl<'d> Converter<'d> {
    fn read_unit(&mut self, unit: &gimli::Unit<Bytes<'d>>) -> Result<()> {
        self.in_unit.clear();
        let mut tree = unit.entries_tree(None)?;
        let mut nodes = tree.root()?.children();
        while let Some(node) = nodes.next()? {
            let entry = node.entry();
            match entry.tag() {
                dw::DW_TAG_structure_type | dw::DW_TAG_enumeration_type
                    if entry.has_attr(dw::DW_AT_name) =>
                {
                    self.convert(unit, entry, 0)?;
                }
                dw::DW_TAG_subprogram => self.read_function(unit, entry)?,
                _ => {}
            }
        }
        while let Some((id, offset)) = self.pending.pop() {
            self.read_composite(unit, &unit.entry(offset)?, id, 0)?;
        }
        Ok(())
    }

    fn finish(mut self) -> Vec<u8> {
        for (&(name, size), &id) in &self.composites {
            if let (None, Some(&definition)) = (size, self.first_of_name.get(name)) {
                self.writer.define_alias(id, definition);
            }
        }
        self.writer.finish()
    }

    fn name(&self, unit: &gimli::Unit<Bytes<'d>>, entry: &Entry<'d>) -> &'d [u8] {
        let name = entry
            .attr_value(dw::DW_AT_name)
            .and_then(|name| self.dwarf.attr_string(unit, name).ok());
        name.map_or(&[], |name| name.slice())
    }

    /// The type that an entry refers to.
    fn type_of(
        &mut self,
        unit: &gimli::Unit<Bytes<'d>>,
        entry: &Entry<'d>,
        depth: usize,
    ) -> Result<Id> {
        let Some(offset) = reference(entry, dw::DW_AT_type) else { return Ok(0) };
        if let Some(&id) = self.in_unit.get(&offset) {
            return Ok(id);
        }
        let id = self.convert(unit, &unit.entry(offset)?, depth + 1)?;
        self.in_unit.insert(offset, id);
        Ok(id)
    }

    fn convert(
        &mut self,
        unit: &gimli::Unit<Bytes<'d>>,
        entry: &Entry<'d>,
        depth: usize,
    ) -> Result<Id> {
        if depth > MAX_DEPTH {
            return Err(Flaw::Loop);
        } else if self.writer.is_full() {
            return Err(Flaw::TooMany);
        }
        let (name, size) = (self.name(unit, entry), number(entry, dw::DW_AT_byte_size));
        Ok(match entry.tag() {
            dw::DW_TAG_base_type => {
                let encoding = entry.attr_value(dw::DW_AT_encoding);
                let is_signed = matches!(
                    encoding,
                    Some(AttributeValue::Encoding(dw::DW_ATE_signed | dw::DW_ATE_signed_char))
                );
                self.writer.integer(name, size.unwrap_or(0), is_signed)
            }
            dw::DW_TAG_structure_type | dw::DW_TAG_union_type if name.is_empty() => {
                let id = self.writer.reserve();
                self.in_unit.insert(entry.offset(), id);
                self.read_composite(unit, entry, id, depth).map(|()| id)?
            }
            dw::DW_TAG_structure_type | dw::DW_TAG_union_type => {
                *self.composites.entry((name, size)).or_insert_with(|| {
                    let id = self.writer.reserve();
                    if size.is_some() {
                        self.first_of_name.entry(name).or_insert(id);
                        self.pending.push((id, entry.offset()));
                    }
                    id
                })
            }
            dw::DW_TAG_enumeration_type => self.read_enumeration(unit, entry, name, size)?,
            dw::DW_TAG_subroutine_type => self.writer.function_type(0, &[]),
            dw::DW_TAG_pointer_type => {
                self.type_of(unit, entry, depth).map(|to| self.writer.pointer(to))?
            }
            dw::DW_TAG_const_type => {
                self.type_of(unit, entry, depth).map(|of| self.writer.constant(of))?
            }
            dw::DW_TAG_array_type => {
                let element = self.type_of(unit, entry, depth)?;
                let ranges = children(unit, entry.offset(), dw::DW_TAG_subrange_type)?;
                ranges.iter().rev().fold(element, |element, range| {
                    let by_bound =
                        || number(range, dw::DW_AT_upper_bound).map(|last| last.wrapping_add(1));
                    self.writer.array(
                        element,
                        number(range, dw::DW_AT_count).or_else(by_bound).unwrap_or(0),
                    )
                })
            }
            // Typedefs and other qualifiers change no layout.
            _ => self.type_of(unit, entry, depth)?,
        })
    }

    fn read_composite(
        &mut self,
        unit: &gimli::Unit<Bytes<'d>>,
        entry: &Entry<'d>,
        id: Id,
        depth: usize,
    ) -> Result<()> {
        let mut fields = Vec::new();
        for member in children(unit, entry.offset(), dw::DW_TAG_member)? {
            let of_type = self.type_of(unit, &member, depth)?;
            let bit_size = number(&member, dw::DW_AT_bit_size).unwrap_or(0);
            let name = self.writer.name(self.name(unit, &member));
            fields.push(Field {
                name,
                of_type,
                bit_offset: bit_offset(unit, &member, bit_size),
                bit_size: bit_size as u8,
            });
        }
        let (name, size) =
            (self.name(unit, entry), number(entry, dw::DW_AT_byte_size).unwrap_or(0));
        self.writer.define_composite(id, name, size, entry.tag() == dw::DW_TAG_union_type, &fields);
        Ok(())
    }

    fn read_enumeration(
        &mut self,
        unit: &gimli::Unit<Bytes<'d>>,
        entry: &Entry<'d>,
        name: &'d [u8],
        size: Option<u64>,
    ) -> Result<Id> {
        let Some(size) = size.filter(|_| !name.is_empty()) else {
            return Ok(self.writer.integer(b"", size.unwrap_or(4), false));
        };
        if let Some(&id) = self.enumerations.get(name) {
            return Ok(id);
        }
        let item = |item: &Entry<'d>| {
            [
                self.writer.name(self.name(unit, item)),
                number(item, dw::DW_AT_const_value).unwrap_or(0) as u32,
            ]
        };
        let items =
            Vec::from_iter(children(unit, entry.offset(), dw::DW_TAG_enumerator)?.iter().map(item));
        let id = self.writer.enumeration(name, size, &items);
        self.enumerations.insert(name, id);
        Ok(id)
    }

    fn read_function(&mut self, unit: &gimli::Unit<Bytes<'d>>, entry: &Entry<'d>) -> Result<()> {
        let name = self.name(unit, entry);
        if name.is_empty() || entry.has_attr(dw::DW_AT_declaration) || !self.functions.insert(name)
        {
            return Ok(());
        }
        let mut parameters = Vec::new();
        for parameter in children(unit, entry.offset(), dw::DW_TAG_formal_parameter)? {
            parameters.push([
                self.writer.name(self.name(unit, &parameter)),
                self.type_of(unit, &parameter, 0)?,
            ]);
        }
        let result = self.type_of(unit, entry, 0)?;
        let of_type = self.writer.function_type(result, &parameters);
        self.writer.function(name, of_type);
        Ok(())
    }
}

fn bit_offset(unit: &gimli::Unit<Bytes<'_>>, member: &Entry<'_>, bit_size: u64) -> u64 {
    if let Some(bits) = number(member, dw::DW_AT_data_bit_offset) {
        return bits;
    }
    // DWARF 2 has an expression that adds a constant.
    let by_expression = || {
        let expression = member.attr_value(dw::DW_AT_data_member_location)?.exprloc_value()?;
        match expression.operations(unit.encoding()).next() {
            Ok(Some(gimli::Operation::PlusConstant { value })) => Some(value),
            _ => None,
        }
    };
    let bytes = number(member, dw::DW_AT_data_member_location).or_else(by_expression).unwrap_or(0);
    // Before DWARF 4, a bit field is placed from the top of the integer that holds it.
    let from_top = number(member, dw::DW_AT_bit_offset).zip(number(member, dw::DW_AT_byte_size));
    let within = from_top
        .map_or(0, |(above, size)| size.wrapping_mul(8).wrapping_sub(above).wrapping_sub(bit_size));
    bytes.wrapping_mul(8).wrapping_add(within)
}
