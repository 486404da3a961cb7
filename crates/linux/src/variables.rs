//! The types of the kernel's variables.

use exoscope_memory::VirtAddr;
use exoscope_types::{Form, TypeRef};
use foldhash::HashMap;

use crate::kernel::Layout;
use crate::{Kernel, Look, Missing};

const TABLE: &str = include_str!("variables.txt");

#[derive(Default)]
struct Variables {
    by_name: HashMap<Vec<u8>, Declared>,
    by_ending: Vec<(&'static [u8], Declared)>,
}

#[derive(Clone, Copy)]
struct Declared {
    of_type: TypeRef,
    is_open_ended: bool,
}

impl Layout for Variables {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let (types, mut all) = (kernel.types(), Self::default());
        let lines = TABLE.lines().filter(|line| !line.starts_with('#'));
        for (name, spellings) in lines.filter_map(|line| line.split_once(' ')) {
            let declare = |spelling: &str| {
                let of_type = match spelling.strip_prefix('{') {
                    Some(member) => types.nameless_with(member.trim_end_matches('}')),
                    None => types.lookup(spelling),
                };
                Some(Declared { of_type: of_type?, is_open_ended: spelling.ends_with("[]") })
            };
            let Some(declared) = spellings.split('|').map(str::trim).find_map(declare) else {
                continue;
            };
            match name.strip_prefix('*') {
                Some(ending) => all.by_ending.push((ending.as_bytes(), declared)),
                None => _ = all.by_name.insert(name.into(), declared),
            }
        }
        let own = types
            .variables()
            .map(|(name, of_type)| (name.into(), Declared { of_type, is_open_ended: false }));
        all.by_name.extend(own);
        Ok(all)
    }
}

impl Look<'_> {
    /// The type of the variable that has this name and address, if that is known.
    pub fn type_of_variable(&self, name: &[u8], at: VirtAddr) -> Option<TypeRef> {
        let (types, all) = (self.kernel.types(), self.kernel.layout::<Variables>().ok()?);
        let by_ending =
            || all.by_ending.iter().find(|entry| name.ends_with(entry.0)).map(|entry| &entry.1);
        let &Declared { of_type, is_open_ended } = all.by_name.get(name).or_else(by_ending)?;
        let (Form::Array(element, _), true) = (types.form(of_type), is_open_ended) else {
            return Some(of_type);
        };
        let stride = types.size_of(element)?;
        let mut len = (self.kernel.symbols.after(at)? - at).checked_div(stride)?;
        if name == b"taint_flags" {
            // Each starts with its letter. Volatility would print the padding that follows them.
            let is_flag = |index: &u64| {
                self.space.word(at + index * stride).is_ok_and(|byte: u8| byte.is_ascii_uppercase())
            };
            len = (0..len.min(u64::BITS.into())).take_while(is_flag).count() as u64;
        }
        Some(of_type.with_len(len.try_into().ok()?))
    }
}
