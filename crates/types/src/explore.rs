//! Any type and any member, for a caller that learns what they are only as it goes.

use crate::Types;
use crate::btf::{Record, kind};
use crate::layout::{MAX_DEPTH, MAX_MEMBERS, MAX_NAME};

/// What people and Clang call an integer, and what GCC does.
pub(crate) const INTEGER_NAMES: [(&str, &str); 7] = [
    ("bool", "_Bool"),
    ("short", "short int"),
    ("unsigned short", "short unsigned int"),
    ("long", "long int"),
    ("unsigned long", "long unsigned int"),
    ("long long", "long long int"),
    ("unsigned long long", "long long unsigned int"),
];

/// One of a kernel's types, or a pointer to it or an array of either, which the kernel need not have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TypeRef {
    pub(crate) id: u32,
    pointers: u8,
    elements: Option<u32>,
}

/// What a type is, beneath its typedefs and qualifiers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// An integer or enumeration, and whether it is signed.
    Integer(bool),
    /// A pointer to this.
    Pointer(TypeRef),
    /// So many of this. A flexible array has none.
    Array(TypeRef, u32),
    /// A structure or union.
    Composite,
    /// `void`, a function, a float, or what is only declared.
    Opaque,
}

/// A member, measured from the start of the structure in which it was sought.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field {
    /// Where it starts.
    pub bit_offset: u64,
    /// Zero, unless it is a bit field.
    pub bit_size: u8,
    /// Its type.
    pub of_type: TypeRef,
}

impl TypeRef {
    pub(crate) fn of(id: u32) -> Self {
        Self { id, pointers: 0, elements: None }
    }

    /// An array of another length, if this is one that [`Types::lookup`] has made.
    pub fn with_len(self, len: u32) -> Self {
        Self { elements: self.elements.map(|_| len), ..self }
    }
}

impl Types {
    /// The type that C would spell so, such as `struct page *[8]`. The keyword may be left out.
    pub fn lookup(&self, spelling: &str) -> Option<TypeRef> {
        let (rest, elements) = match spelling.trim().strip_suffix(']') {
            Some(rest) => match rest.split_once('[')? {
                (rest, "") => (rest, Some(0)),
                (rest, len) => (rest, Some(len.trim().parse().ok()?)),
            },
            None => (spelling, None),
        };
        let name = rest.trim_end_matches(['*', ' ']);
        let pointers = rest[name.len()..].matches('*').count().try_into().ok()?;
        let words = Vec::from_iter(name.split_whitespace().filter(|word| *word != "const"));
        let id = match words[..] {
            ["void"] => 0,
            ["struct", name] => self.btf.find_id(kind::STRUCT, name)?,
            ["union", name] => self.scan(&[kind::UNION], name)?,
            ["enum", name] => self.scan(&[kind::ENUM, kind::ENUM64], name)?,
            ["unsigned"] => self.btf.find_id(kind::INT, "unsigned int")?,
            _ => self.any_named(&words.join(" "))?,
        };
        Some(TypeRef { id, pointers, elements })
    }

    fn any_named(&self, name: &str) -> Option<u32> {
        let pair = INTEGER_NAMES.iter().find(|pair| pair.0 == name || pair.1 == name);
        let names = pair.map_or([name; 2], |&pair| pair.into());
        (self.btf.find_id(kind::STRUCT, name))
            .or_else(|| names.iter().find_map(|name| self.btf.find_id(kind::INT, name)))
            .or_else(|| self.scan(&[kind::TYPEDEF, kind::UNION, kind::ENUM, kind::ENUM64], name))
    }

    fn scan(&self, kinds: &[u8], name: &str) -> Option<u32> {
        let is_it = |record: &Record<'_>| {
            kinds.contains(&record.kind) && record.name != 0 && self.btf.is_named(record.name, name)
        };
        self.btf.records().find(|(_, record)| is_it(record)).map(|(id, _)| id)
    }

    /// The first structure with no name that has a member of this name.
    pub fn nameless_with(&self, member: &str) -> Option<TypeRef> {
        let is_it = |record: &Record<'_>| {
            (record.kind, record.name) == (kind::STRUCT, 0)
                && record.items().any(|[name, _, _]| self.btf.is_named(name, member))
        };
        self.btf.records().find(|(_, record)| is_it(record)).map(|(id, _)| TypeRef::of(id))
    }

    /// The variables whose types it has: in most kernels, only those that each CPU has a copy of.
    pub fn variables(&self) -> impl Iterator<Item = (&[u8], TypeRef)> {
        let all = self.btf.records().filter(|(_, record)| record.kind == kind::VARIABLE);
        all.map(|(_, record)| {
            (self.btf.name(record.name, MAX_NAME), TypeRef::of(record.size_or_type))
        })
    }

    /// The record beneath a type that is one of the kernel's own.
    pub(crate) fn beneath(&self, of: TypeRef) -> Option<(u32, Record<'_>)> {
        self.strip_to_id(of.id).filter(|_| of == TypeRef::of(of.id))
    }

    /// What a type is.
    pub fn form(&self, of: TypeRef) -> Form {
        if let Some(len) = of.elements {
            return Form::Array(TypeRef { elements: None, ..of }, len);
        }
        if let Some(pointers) = of.pointers.checked_sub(1) {
            return Form::Pointer(TypeRef { pointers, ..of });
        }
        let Some(record) = self.strip(of.id) else { return Form::Opaque };
        match (record.kind, record.items().next()) {
            (kind::INT, _) => Form::Integer(record.is_signed()),
            (kind::ENUM | kind::ENUM64, _) => Form::Integer(record.flagged),
            (kind::POINTER, _) => Form::Pointer(self.completed(record.size_or_type)),
            (kind::ARRAY, Some([element, _, len])) => Form::Array(TypeRef::of(element), len),
            (kind::STRUCT | kind::UNION, _) => Form::Composite,
            _ => Form::Opaque,
        }
    }

    /// A pointer may lead to a declaration, although another file has defined the structure.
    fn completed(&self, id: u32) -> TypeRef {
        let declared = self.strip(id).filter(|record| record.kind == kind::DECLARATION);
        let name =
            declared.and_then(|record| str::from_utf8(self.btf.name(record.name, MAX_NAME)).ok());
        TypeRef::of(name.and_then(|name| self.btf.find_id(kind::STRUCT, name)).unwrap_or(id))
    }

    /// How many bytes a type takes.
    pub fn size_of(&self, of: TypeRef) -> Option<u64> {
        let each = if of.pointers > 0 { self.pointer_size() } else { self.size(of.id)? };
        Some(each * u64::from(of.elements.unwrap_or(1)))
    }

    /// Whether a type is `char`, of which text is made.
    pub fn is_character(&self, of: TypeRef) -> bool {
        self.beneath(of).is_some_and(|(_, record)| self.btf.is_named(record.name, "char"))
    }

    /// A member of a structure or union, which may lie in an anonymous part.
    pub fn field(&self, of: TypeRef, name: &str) -> Option<Field> {
        let record = self.composite(self.beneath(of)?.0).filter(|_| !name.is_empty())?;
        let (bit_offset, bit_size, id) = self.search(record, name, 0, &mut { MAX_MEMBERS })?;
        Some(Field { bit_offset, bit_size: bit_size as u8, of_type: TypeRef::of(id) })
    }

    /// The names that [`Self::field`] takes, in their order.
    pub fn field_names(&self, of: TypeRef) -> Vec<&[u8]> {
        let mut names = Vec::new();
        if let Some((id, _)) = self.beneath(of) {
            self.gather_names(id, 0, &mut { MAX_MEMBERS }, &mut names);
        }
        names
    }

    fn gather_names<'a>(
        &'a self,
        id: u32,
        depth: usize,
        budget: &mut usize,
        into: &mut Vec<&'a [u8]>,
    ) {
        let record = self.composite(id).filter(|_| depth <= MAX_DEPTH);
        for [name, of_type, _] in record.into_iter().flat_map(Record::items) {
            let Some(left) = budget.checked_sub(1) else { return };
            *budget = left;
            match name {
                0 => self.gather_names(of_type, depth + 1, budget, into),
                _ => into.push(self.btf.name(name, MAX_NAME)),
            }
        }
    }

    /// A type as C would spell it, without qualifiers.
    pub fn spell(&self, mut of: TypeRef) -> Vec<u8> {
        let mut suffix = String::new();
        for _ in 0..MAX_DEPTH {
            let own = self.btf.record(of.id).filter(|_| of == TypeRef::of(of.id));
            match (own, self.form(of)) {
                (Some(record), _) if record.name != 0 && record.kind != kind::TYPE_TAG => break,
                (Some(record), _) if record.is_alias() => of = TypeRef::of(record.size_or_type),
                (_, Form::Pointer(target)) => (of, suffix) = (target, format!("*{suffix}")),
                (_, Form::Array(element, len)) => {
                    (of, suffix) = (element, format!("{suffix}[{len}]"))
                }
                _ => break,
            }
        }
        let record = self.btf.record(of.id);
        let keyword = match record.map(|record| record.kind) {
            None => "void",
            Some(kind::STRUCT | kind::DECLARATION) => "struct",
            Some(kind::UNION) => "union",
            Some(kind::ENUM | kind::ENUM64) => "enum",
            Some(kind::FUNCTION_TYPE) => "function",
            Some(_) => "",
        };
        let name = record.map_or(&[][..], |record| self.btf.name(record.name, MAX_NAME));
        let gap = if suffix.starts_with('*') { " " } else { "" };
        let words = [keyword.as_bytes(), name].join(&b' ');
        [words.trim_ascii(), gap.as_bytes(), suffix.as_bytes()].concat()
    }
}
