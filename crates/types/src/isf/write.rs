//! Writes a table. It is written as it goes, since a tree of its JSON would take a gigabyte.

use std::fmt::Write;

use foldhash::{HashMap, HashSet};

use crate::btf::{Record, kind};
use crate::explore::INTEGER_NAMES;
use crate::layout::{MAX_DEPTH, MAX_NAME};
use crate::{Form, TypeRef, Types};

/// A distribution's kernel gives some 16 MiB.
pub const MAX_TABLE_BYTES: usize = 256 << 20;

/// One symbol of a table.
pub struct TableSymbol {
    /// Its name, from [`plain_name`].
    pub name: String,
    /// The address that it was linked for.
    pub address: u64,
    /// Its type, if that is known.
    pub of_type: Option<TypeRef>,
    /// Its bytes, in Base64.
    pub contents: Option<String>,
}

/// A guest's name for a type or symbol, with `_` for whatever means something to a reader of tables.
pub fn plain_name(name: &[u8]) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b".$".contains(&byte);
    name.iter().map(|&byte| if is_plain(byte) { byte.into() } else { '_' }).collect()
}

struct Table<'a> {
    types: &'a Types,
    json: String,
    /// The name of each integer, structure, union and enumeration.
    names: HashMap<u32, String>,
}

macro_rules! put {
    ($table:expr, $($format:tt)*) => {
        write!($table.json, $($format)*).expect("a string takes anything")
    };
}

impl Types {
    /// The JSON of a table with these types and symbols, unless it would exceed [`MAX_TABLE_BYTES`].
    pub fn symbol_table(&self, symbols: &[TableSymbol]) -> Option<String> {
        let mut table = Table { types: self, json: String::new(), names: HashMap::default() };
        let [integers, composites, enumerations] = table.name_all();
        put!(
            table,
            r#"{{"metadata":{{"format":"6.2.0","producer":{{"name":"exoscope","version":"{}"}},"linux":{{"symbols":[],"types":[]}}}}"#,
            env!("CARGO_PKG_VERSION")
        );
        table.base_types(&integers)?;
        table.section("user_types", &composites, Table::composite)?;
        table.section("enums", &enumerations, Table::enumeration)?;
        put!(table, ",\"symbols\":{{");
        let mut seen = HashSet::default();
        for symbol in symbols.iter().filter(|symbol| seen.insert(&symbol.name)) {
            table.key(&symbol.name)?;
            put!(table, r#"{{"address":{}"#, symbol.address);
            if let Some(of_type) = symbol.of_type {
                put!(table, r#","type":"#);
                table.reference(of_type, 0);
            }
            if let Some(contents) = &symbol.contents {
                put!(table, r#","constant_data":"{contents}""#);
            }
            put!(table, "}}");
        }
        Some(table.json + "}}\n")
    }
}

type Entries = Vec<(String, u32)>;

impl Table<'_> {
    fn name_of(&self, offset: u32) -> String {
        plain_name(self.types.btf.name(offset, MAX_NAME))
    }

    /// Of several types with one name, the first keeps it. A typedef is one more name, or the only one.
    fn name_all(&mut self) -> [Entries; 3] {
        let btf = &self.types.btf;
        let section = |record: Record<'_>| match record.kind {
            kind::INT | kind::FLOAT => Some(0),
            kind::STRUCT | kind::UNION => Some(1),
            kind::ENUM | kind::ENUM64 => Some(2),
            _ => None,
        };
        let own = btf.records().filter(|(_, record)| record.name != 0);
        let by_typedef = btf
            .records()
            .filter(|(_, record)| record.kind == kind::TYPEDEF)
            .filter_map(|(id, alias)| {
                let (id, mut record) =
                    self.types.strip_to_id(id).filter(|(_, record)| section(*record) != Some(0))?;
                record.name = alias.name;
                Some((id, record))
            });
        let mut entries: [Entries; 3] = Default::default();
        let mut taken: HashSet<String> = ["pointer", "void"].map(Into::into).into_iter().collect();
        for (id, record) in own.chain(by_typedef) {
            let Some(section) = section(record) else { continue };
            let words = btf.name(record.name, MAX_NAME).split(|&byte| byte == b' ');
            let name = Vec::from_iter(words.map(plain_name)).join(" ");
            if taken.insert(name.clone()) {
                self.names.entry(id).or_insert_with(|| name.clone());
                entries[section].push((name, id));
            }
        }
        for (id, record) in btf.records() {
            if let Some(section) = section(record).filter(|_| !self.names.contains_key(&id)) {
                // No plain name has a colon.
                let name = format!(
                    "{}:{id}",
                    if record.name == 0 { "unnamed".into() } else { self.name_of(record.name) }
                );
                self.names.insert(id, name.clone());
                entries[section].push((name, id));
            }
        }
        entries
    }

    /// Starts a member of an object.
    fn key(&mut self, name: &str) -> Option<()> {
        let comma = if self.json.ends_with('{') { "" } else { "," };
        put!(self, "{comma}\"{name}\":");
        (self.json.len() <= MAX_TABLE_BYTES).then_some(())
    }

    fn section(
        &mut self,
        title: &str,
        entries: &[(String, u32)],
        write: impl Fn(&mut Self, Record<'_>) -> Option<()>,
    ) -> Option<()> {
        put!(self, ",\"{title}\":{{");
        for (name, id) in entries {
            self.key(name)?;
            write(self, self.types.btf.record(*id)?)?;
        }
        put!(self, "}}");
        Some(())
    }

    fn base_types(&mut self, integers: &[(String, u32)]) -> Option<()> {
        // Plugins ask for integers by either compiler's names.
        let mut all = integers.to_vec();
        for (name, other) in
            INTEGER_NAMES.into_iter().flat_map(|(one, two)| [(one, two), (two, one)])
        {
            let find = |wanted| integers.iter().find(|entry| entry.0 == wanted);
            all.extend(
                find(name).filter(|_| find(other).is_none()).map(|entry| (other.into(), entry.1)),
            );
        }
        self.section("base_types", &all, |table, record| {
            let kind = match &*table.name_of(record.name) {
                _ if record.kind == kind::FLOAT => "float",
                "_Bool" => "bool",
                _ if record.size_or_type == 1 => "char",
                _ => "int",
            };
            table.base(kind, record.size_or_type.into(), record.is_signed());
            Some(())
        })?;
        self.json.pop();
        let word = self.types.pointer_size();
        let made_up = [1, 2, 4, 8].into_iter().flat_map(|size| [(size, false), (size, true)]);
        for (size, is_signed) in made_up {
            self.key(&enumeration_base(size, is_signed))?;
            self.base("int", size.into(), is_signed);
        }
        for (name, kind, size) in [("pointer", "int", word), ("void", "void", 0)] {
            self.key(name)?;
            self.base(kind, size, false);
        }
        put!(self, "}}");
        Some(())
    }

    fn base(&mut self, kind: &str, size: u64, is_signed: bool) {
        put!(self, r#"{{"kind":"{kind}","size":{size},"signed":{is_signed},"endian":"little"}}"#);
    }

    fn composite(&mut self, record: Record<'_>) -> Option<()> {
        put!(self, r#"{{"kind":"{}","size":{},"fields":{{"#, keyword(record), record.size_or_type);
        for (index, [name, id, place]) in record.items().enumerate() {
            let (bit, len) =
                if record.flagged { (place & 0xff_ffff, place >> 24) } else { (place, 0) };
            let (bit, len, of_type) = (u64::from(bit), u64::from(len), TypeRef::of(id));
            self.key(&if name == 0 {
                format!("unnamed_field_{index}")
            } else {
                self.name_of(name)
            })?;
            if len == 0 {
                let is_anonymous = name == 0 && self.types.form(of_type) == Form::Composite;
                let mark = if is_anonymous { r#""anonymous":true,"# } else { "" };
                put!(self, r#"{{{mark}"offset":{},"type":"#, bit / 8);
                self.reference(of_type, 0);
            } else {
                // Its type is read whole. In a packed structure that cannot start where it is aligned.
                let unit = 8 * self.types.size_of(of_type).unwrap_or(1).max(1);
                let position = if bit % unit + len <= unit { bit % unit } else { bit % 8 };
                put!(
                    self,
                    r#"{{"offset":{},"type":{{"kind":"bitfield","bit_position":{position},"bit_length":{len},"type":"#,
                    (bit - position) / 8
                );
                self.reference(of_type, 0);
                put!(self, "}}");
            }
            put!(self, "}}");
        }
        put!(self, "}}}}");
        Some(())
    }

    fn enumeration(&mut self, record: Record<'_>) -> Option<()> {
        let (size, is_signed) = (record.size_or_type, record.flagged);
        let base = enumeration_base(size, is_signed);
        put!(self, r#"{{"size":{size},"base":"{base}","constants":{{"#);
        let constants: Vec<(u32, i128)> = match (record.kind, is_signed) {
            (kind::ENUM, false) => {
                record.items().map(|[name, value]| (name, value.into())).collect()
            }
            (kind::ENUM, true) => {
                record.items().map(|[name, value]| (name, (value as i32).into())).collect()
            }
            _ => (record.items())
                .map(|[name, low, high]| (name, u64::from(high) << 32 | u64::from(low)))
                .map(|(name, value)| {
                    (name, if is_signed { (value as i64).into() } else { value.into() })
                })
                .collect(),
        };
        for (name, value) in constants {
            self.key(&self.name_of(name))?;
            put!(self, "{value}");
        }
        put!(self, "}}}}");
        Some(())
    }

    fn reference(&mut self, of: TypeRef, depth: usize) {
        let (start, inner) = match self.types.form(of) {
            Form::Pointer(target) if depth < MAX_DEPTH => (r#""pointer""#.into(), target),
            Form::Array(element, len) if depth < MAX_DEPTH => {
                (format!(r#""array","count":{len}"#), element)
            }
            _ => return self.leaf(of),
        };
        put!(self, r#"{{"kind":{start},"subtype":"#);
        self.reference(inner, depth + 1);
        put!(self, "}}");
    }

    fn leaf(&mut self, of: TypeRef) {
        match self.types.beneath(of).map(|(id, record)| (record, self.names.get(&id))) {
            Some((record, Some(name))) => {
                put!(self, r#"{{"kind":"{}","name":"{name}"}}"#, keyword(record))
            }
            Some((record, None)) if record.kind == kind::FUNCTION_TYPE => {
                put!(self, r#"{{"kind":"function"}}"#)
            }
            // Volatility takes a structure that it cannot find for `void`, but knows it by its name.
            Some((record, None)) if record.kind == kind::DECLARATION => {
                let name = self.name_of(record.name);
                put!(self, r#"{{"kind":"struct","name":"{name}"}}"#);
            }
            _ => put!(self, r#"{{"kind":"base","name":"void"}}"#),
        }
    }
}

fn keyword(record: Record<'_>) -> &'static str {
    match record.kind {
        kind::STRUCT => "struct",
        kind::UNION => "union",
        kind::ENUM | kind::ENUM64 => "enum",
        _ => "base",
    }
}

/// BTF names no integer beneath an enumeration, so there is one for each size.
fn enumeration_base(size: u32, is_signed: bool) -> String {
    format!(
        "{}:{}",
        if is_signed { "int" } else { "uint" },
        8 * size.clamp(1, 8).next_power_of_two()
    )
}
