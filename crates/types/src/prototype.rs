//! What a function takes and returns.

use crate::Types;
use crate::btf::kind;

const MAX_NAME: usize = 64;
/// Further arguments lie on the stack.
const IN_REGISTERS: usize = 6;

/// What one register holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scalar {
    /// An integer of this many bytes, and whether it is signed.
    Integer(u8, bool),
    /// A `const char *`.
    Text,
    /// Another pointer, or a small structure.
    Word,
}

/// A function's type, as far as registers carry it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Prototype {
    /// Its first parameters. Each name has only letters, digits and underscores.
    pub parameters: Vec<(String, Scalar)>,
    /// Its result, if it has one.
    pub result: Option<Scalar>,
}

impl Types {
    /// The type of the function of this name. This reads every type.
    pub fn prototype(&self, name: &str) -> Option<Prototype> {
        let btf = &self.btf;
        let mut records = btf.records().map(|(_, record)| record);
        let function = records
            .find(|record| record.kind == kind::FUNCTION && btf.is_named(record.name, name))?;
        let shape =
            btf.record(function.size_or_type).filter(|shape| shape.kind == kind::FUNCTION_TYPE)?;
        let parameter = |[name, id]: [u32; 2]| {
            let letters = btf
                .name(name, MAX_NAME)
                .iter()
                .filter(|&&byte| byte.is_ascii_alphanumeric() || byte == b'_');
            Some((letters.copied().map(char::from).collect(), self.scalar(id)?))
        };
        // A larger structure would shift all that follow it.
        let parameters = shape.items().take(IN_REGISTERS).map_while(parameter).collect();
        Some(Prototype { parameters, result: self.scalar(shape.size_or_type) })
    }

    fn scalar(&self, id: u32) -> Option<Scalar> {
        let (record, size) =
            (self.strip(id)?, self.size(id).filter(|size| (1..=8).contains(size))?);
        let is_text = || {
            let target =
                self.btf.record(record.size_or_type).filter(|target| target.kind == kind::CONST);
            target
                .and_then(|target| self.strip(target.size_or_type))
                .is_some_and(|target| self.btf.is_named(target.name, "char"))
        };
        Some(match record.kind {
            kind::INT | kind::ENUM => Scalar::Integer(size as u8, record.is_signed()),
            kind::POINTER if is_text() => Scalar::Text,
            _ => Scalar::Word,
        })
    }
}
