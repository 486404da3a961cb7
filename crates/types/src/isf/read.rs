//! Reads a table.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::Deserialize;

use crate::writer::{Field, Id, Writer};

type Named<'j, T> = BTreeMap<Cow<'j, str>, T>;

/// What such a table says of a kernel.
pub struct SymbolTable {
    /// Its types.
    pub btf: Vec<u8>,
    /// Each symbol, at the address that it was linked for.
    pub symbols: Vec<(String, u64)>,
    /// The text of `linux_banner`, in Base64.
    pub banner: Option<String>,
}

#[derive(Deserialize)]
struct Table<'j> {
    base_types: Named<'j, Base>,
    user_types: Named<'j, Composite<'j>>,
    enums: Named<'j, Enumeration<'j>>,
    symbols: BTreeMap<String, Symbol>,
}

#[derive(Deserialize)]
struct Base {
    size: u64,
    signed: bool,
}

#[derive(Deserialize)]
struct Composite<'j> {
    kind: Cow<'j, str>,
    size: u64,
    fields: Named<'j, Member<'j>>,
}

#[derive(Deserialize)]
struct Member<'j> {
    offset: u64,
    #[serde(rename = "type")]
    of_type: Reference<'j>,
    #[serde(default)]
    anonymous: bool,
}

#[derive(Deserialize)]
struct Reference<'j> {
    kind: Cow<'j, str>,
    #[serde(default)]
    name: Cow<'j, str>,
    #[serde(alias = "type")]
    subtype: Option<Box<Reference<'j>>>,
    #[serde(default)]
    count: u64,
    #[serde(default)]
    bit_position: u8,
    #[serde(default)]
    bit_length: u8,
}

#[derive(Deserialize)]
struct Enumeration<'j> {
    size: u64,
    constants: Named<'j, i128>,
}

#[derive(Deserialize)]
struct Symbol {
    address: u64,
    constant_data: Option<String>,
}

impl SymbolTable {
    /// Reads the JSON. The error says where it is wrong.
    pub fn parse(json: &[u8]) -> Result<Self, String> {
        let table: Table<'_> = serde_json::from_slice(json).map_err(|error| error.to_string())?;
        let pointer = table.base_types.get("pointer").ok_or("it gives pointers no size")?;
        let mut writer = Writer::new(pointer.size);
        let mut ids = BTreeMap::new();
        for (name, base) in &table.base_types {
            ids.insert(("base", &**name), writer.integer(name.as_bytes(), base.size, base.signed));
        }
        for (name, enumeration) in &table.enums {
            let item = |(name, &value): (&Cow<'_, str>, &i128)| {
                [writer.name(name.as_bytes()), value as u32]
            };
            let items = Vec::from_iter(enumeration.constants.iter().map(item));
            ids.insert(
                ("enum", name),
                writer.enumeration(name.as_bytes(), enumeration.size, &items),
            );
        }
        ids.extend(table.user_types.keys().map(|name| (("user", &**name), writer.reserve())));
        for (name, composite) in &table.user_types {
            let field = |(name, member): (&Cow<'_, str>, &Member<'_>)| Field {
                name: if member.anonymous { 0 } else { writer.name(name.as_bytes()) },
                of_type: write(&mut writer, &ids, &member.of_type),
                bit_offset: member
                    .offset
                    .saturating_mul(8)
                    .saturating_add(member.of_type.bit_position.into()),
                bit_size: member.of_type.bit_length,
            };
            let mut fields = Vec::from_iter(composite.fields.iter().map(field));
            fields.sort_by_key(|field| field.bit_offset);
            let (id, is_union) = (ids[&("user", &**name)], composite.kind == "union");
            writer.define_composite(id, name.as_bytes(), composite.size, is_union, &fields);
        }
        Ok(Self {
            btf: writer.finish(),
            banner: table
                .symbols
                .get("linux_banner")
                .and_then(|banner| banner.constant_data.clone()),
            symbols: table
                .symbols
                .into_iter()
                .map(|(name, symbol)| (name, symbol.address))
                .collect(),
        })
    }
}

/// The JSON parser bounds how deep references nest.
fn write(writer: &mut Writer, ids: &BTreeMap<(&str, &str), Id>, reference: &Reference<'_>) -> Id {
    let inner = reference.subtype.as_ref().map_or(0, |inner| write(writer, ids, inner));
    let named = |class| ids.get(&(class, &*reference.name)).copied().unwrap_or(0);
    match &*reference.kind {
        "pointer" => writer.pointer(inner),
        "array" => writer.array(inner, reference.count),
        "bitfield" => inner,
        "function" => writer.function_type(0, &[]),
        class @ ("base" | "enum") => named(class),
        _ => named("user"),
    }
}
