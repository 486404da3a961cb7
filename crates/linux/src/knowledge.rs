//! Gathers a kernel's types and the symbols of its data: from a profile, from what the kernel says
//! of itself, or else from its code and data.

use std::fmt;

use exoscope_memory::{AddressSpace, Buffer, PageTables, PhysicalMemory, ReadPlan, View};
use exoscope_types::{BtfError, MAX_BTF_BYTES, Sketch, Types};

use crate::infer::{self, Evidence};
use crate::{Profile, Symbols};

/// The first two numbers of a release.
pub type Version = (u32, u32);

/// Linux 5.2 brought it, and Red Hat added it to its own release.
const FIRST_WITH_BTF: Version = (4, 18);

/// Where a kernel's types came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TypesFrom {
    /// Its own BTF.
    Btf,
    /// A file that the user gave.
    Profile,
    /// Its code and data.
    Inference,
}

impl fmt::Display for TypesFrom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Btf => "BTF",
            Self::Profile => "profile",
            Self::Inference => "inference",
        })
    }
}

/// Something that is known of a kernel, and how.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Origin {
    /// `symbols` or `types`; a symbol, such as `modules`; or a member, such as `task_struct.pid`.
    pub fact: String,
    /// How many symbols or types there are, or the symbol's address, or the member's offset.
    pub value: u64,
    /// Where it came from, or the evidence that agreed on it, for people.
    pub from: String,
}

impl Origin {
    pub(crate) fn new(fact: &str, value: u64, from: impl Into<String>) -> Self {
        Self { fact: fact.into(), value, from: from.into() }
    }
}

pub(crate) struct Knowledge {
    pub version: Version,
    pub types: Types,
    pub types_from: TypesFrom,
    pub origins: Vec<Origin>,
    /// Why the BTF that it has was not used.
    pub btf_fault: Option<String>,
    /// Whether something that every running kernel shows could not be inferred.
    pub is_unfinished: bool,
    /// What was inferred, if no module was there to show how one is laid out.
    pub without_modules: Option<Sketch>,
}

impl Knowledge {
    pub fn gather(
        memory: &dyn PhysicalMemory,
        tables: PageTables,
        symbols: &mut Symbols,
        profile: Option<&Profile>,
    ) -> Self {
        let mut plan = ReadPlan::default();
        let space = AddressSpace::new(View::new(memory, &mut plan), tables);
        symbols.forget_added();
        let mut origins = vec![Origin::new("symbols", symbols.count() as u64, "kallsyms")];
        if !symbols.is_complete() {
            match profile.and_then(|profile| profile.symbols_lacking_in(symbols)) {
                Some(lacking) => {
                    origins.push(Origin::new("symbols", lacking.len() as u64, "the profile"));
                    symbols.complete(lacking);
                }
                None => origins.extend(infer::add_symbols(&space, tables, symbols)),
            }
        }
        let mut version = Evidence::new(&space, tables, symbols).version();
        let own =
            profile.map_or_else(|| read_btf(&space, symbols), |profile| Ok(Some(profile.types())));
        let (btf_fault, mut is_unfinished, mut without_modules) =
            (own.as_ref().err().cloned(), false, None);
        if profile.is_none() && matches!(own, Ok(Some(_))) {
            // So a forged banner changes nothing in a kernel that describes itself.
            version = version.max(FIRST_WITH_BTF);
        }
        let (types, types_from) = match own {
            Ok(Some(types)) => {
                let from = if profile.is_some() { TypesFrom::Profile } else { TypesFrom::Btf };
                origins.push(Origin::new(
                    "types",
                    types.count() as u64,
                    if profile.is_some() { "the profile" } else { "BTF" },
                ));
                (types, from)
            }
            _ => {
                let inferred = infer::layouts(&space, tables, symbols, version);
                origins.extend(inferred.origins);
                is_unfinished = inferred.is_unfinished;
                without_modules = inferred.awaits_module.then(|| inferred.sketch.clone());
                (
                    inferred.sketch.finish(tables.paging.architecture().pointer_size()),
                    TypesFrom::Inference,
                )
            }
        };
        Self { version, types, types_from, origins, btf_fault, is_unfinished, without_modules }
    }

    pub fn btf_warning(&self) -> Option<String> {
        self.btf_fault
            .as_ref()
            .map(|fault| format!("the kernel's BTF is not used, since it {fault}"))
    }
}

/// Nothing if the kernel was built without.
fn read_btf(space: &AddressSpace<'_>, symbols: &Symbols) -> Result<Option<Types>, String> {
    let Some((start, end)) = symbols.address("__start_BTF").zip(symbols.address("__stop_BTF"))
    else {
        return Ok(None);
    };
    let damaged = |error: BtfError| format!("is damaged: {error}");
    if end - start > MAX_BTF_BYTES as u64 {
        return Err(damaged(BtfError::TooLarge(end - start)));
    }
    let mut bytes = Buffer::new((end - start) as usize);
    space.read(start, &mut bytes).map_err(|error| format!("cannot be read: {error}"))?;
    let types = Types::from_btf(bytes).map_err(damaged)?;
    types.structure("task_struct").map_err(|_| "does not describe its tasks")?;
    Ok(Some(types))
}
