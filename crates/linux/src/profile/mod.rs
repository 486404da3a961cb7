//! A description of one build of a kernel, which the user supplies.

mod file;

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use exoscope_memory::{ReadPlan, Source, VirtAddr};
use exoscope_types::Types;

pub use self::file::ProfileError;

use crate::{GuestText, Kernel, Symbols};

/// How many of a profile's functions are looked for in the guest.
const SAMPLE: usize = 256;
/// With so many of them in their places, it is of that build.
const CONVINCING: usize = 32;
/// What two builds are least likely to share.
const TELLING_MEMBERS: [&str; 12] = [
    "task_struct.tasks",
    "task_struct.mm",
    "task_struct.pid",
    "task_struct.real_parent",
    "task_struct.real_cred",
    "task_struct.comm",
    "task_struct.signal",
    "task_struct.self_exec_id",
    "mm_struct.pgd",
    "mm_struct.arg_start",
    "module.core_layout",
    "module.mem",
];

/// The types of one build of a kernel, and perhaps its symbols. Its clones share their memory.
#[derive(Clone)]
pub struct Profile(Arc<Contents>);

struct Contents {
    /// The file's path.
    name: GuestText,
    btf: Vec<u8>,
    /// Each at the address that it was linked for, in that order.
    symbols: Vec<(u64, GuestText)>,
    banner: Option<GuestText>,
}

/// A profile is of another kernel than the guest's.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the profile \"{profile}\" is not of its kernel, which is \"{guest}\": {difference}")]
pub struct WrongProfile {
    profile: GuestText,
    guest: GuestText,
    difference: String,
}

impl Deref for Profile {
    type Target = [u8];

    /// Its types, as BTF.
    fn deref(&self) -> &[u8] {
        &self.0.btf
    }
}

impl fmt::Debug for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Profile").field(&self.0.name).finish()
    }
}

impl Profile {
    pub(crate) fn types(&self) -> Types {
        Types::from_btf(self.clone()).expect("they were parsed when the file was opened")
    }

    fn linked(&self, name: &str) -> Option<u64> {
        self.0.symbols.iter().find(|symbol| symbol.1 == name).map(|symbol| symbol.0)
    }

    /// Where the code was linked to start, and how far the guest has moved it.
    fn placement(&self, own: &Symbols) -> Option<(u64, u64)> {
        let start = self.linked("_stext")?;
        Some((start, own.address("_stext")?.0.wrapping_sub(start)))
    }

    /// Its symbols that a table of functions lacks, where the guest has them.
    pub(crate) fn symbols_lacking_in(&self, own: &Symbols) -> Option<Vec<(GuestText, VirtAddr)>> {
        let (start, slide) = self.placement(own).filter(|_| self.is_settled_by_code(own))?;
        let sections = [("_stext", "_etext"), ("_sinittext", "_einittext")];
        let code = sections
            .map(|(first, last)| self.linked(first).unwrap_or(0)..self.linked(last).unwrap_or(0));
        let lacking = self
            .0
            .symbols
            .iter()
            .filter(|symbol| !code.iter().any(|code| code.contains(&symbol.0)));
        // The per-CPU symbols of x86-64 count from zero, and stay.
        let moved = |address: u64| {
            VirtAddr(if address < start / 2 { address } else { address.wrapping_add(slide) })
        };
        let symbols = lacking.map(|(address, name)| (name.clone(), moved(*address)));
        Some(
            symbols
                .filter(|(name, address)| !own.at(*address).any(|known| known.name == *name))
                .collect(),
        )
    }

    /// How many of a sample of its functions the guest has in their places, and how many it has at all.
    fn functions_in_place(&self, own: &Symbols) -> Option<(usize, usize)> {
        let ((start, slide), end) = (self.placement(own)?, self.linked("_etext")?);
        let functions =
            Vec::from_iter(self.0.symbols.iter().filter(|symbol| (start..end).contains(&symbol.0)));
        let sample = functions.iter().step_by(functions.len() / SAMPLE + 1);
        let in_place = sample.filter_map(|(address, name)| {
            let (name, address) = (name.to_string_lossy(), VirtAddr(address.wrapping_add(slide)));
            own.address(&name).map(|first| first == address || own.is_at(&name, address))
        });
        Some(
            in_place
                .fold((0, 0), |(right, all), is_right| (right + usize::from(is_right), all + 1)),
        )
    }

    fn is_settled_by_code(&self, own: &Symbols) -> bool {
        self.functions_in_place(own).is_some_and(|(right, _)| right >= CONVINCING)
    }

    /// An intruder can rewrite the banner, but cannot move the kernel's functions.
    fn difference_in_code(&self, own: &Symbols) -> Option<String> {
        let (right, all) = self.functions_in_place(own)?;
        (all == 0 || 20 * right < 19 * all).then(|| match &self.0.banner {
            Some(banner) => format!("it describes \"{banner}\""),
            None => "its functions lie elsewhere".into(),
        })
    }

    fn difference_in_types(&self, kernel: &Kernel) -> Option<String> {
        let types = self.types();
        if types.pointer_size() != kernel.word() {
            return Some(format!("it is for {} bits", 8 * types.pointer_size()));
        }
        if self.is_settled_by_code(&kernel.symbols) {
            return None;
        }
        TELLING_MEMBERS.into_iter().find_map(|path| {
            let ((structure, member), found) = (path.split_once('.')?, kernel.offset(path).ok()?);
            let given = types.structure(structure).ok()?.offset(member).ok()?;
            (given != found)
                .then(|| format!("it has {path} at offset {given}, and the kernel at {found}"))
        })
    }
}

impl Kernel {
    /// Takes its types from a profile from now on, and any symbols that it lacks.
    pub fn adopt(&mut self, source: &Source, profile: &Profile) -> Result<(), WrongProfile> {
        let (memory, needless) = (self.memory(source), self.knowledge.btf_warning());
        let mut difference =
            profile.difference_in_code(&self.symbols).or_else(|| profile.difference_in_types(self));
        if difference.is_none() {
            self.profile = Some(profile.clone());
            self.relearn(memory);
            let is_misnamed = self.look_in(memory, &mut ReadPlan::default(), |look| {
                let idle = look.tasks().ok().zip(look.kernel.symbols.address("init_task"));
                idle.and_then(|(tasks, idle)| tasks.name(idle).ok())
                    .is_some_and(|idle| !idle.name().as_bytes().starts_with(b"swapper"))
            });
            if is_misnamed == Ok(true) && !profile.is_settled_by_code(&self.symbols) {
                difference = Some("it does not fit the first task".into());
                self.profile = None;
                self.relearn(memory);
            }
        }
        let Some(difference) = difference else {
            self.warnings.retain(|warning| Some(warning) != needless.as_ref());
            return Ok(());
        };
        let banner = self
            .look_in(memory, &mut ReadPlan::default(), |look| look.banner().unwrap_or_default());
        Err(WrongProfile {
            profile: profile.0.name.clone(),
            guest: banner.unwrap_or_default(),
            difference,
        })
    }
}
