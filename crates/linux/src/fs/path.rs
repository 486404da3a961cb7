//! A file's full path, as the kernel's `d_path` writes it.

use exoscope_memory::{ReadError, VirtAddr};
use exoscope_types::Integer;

use super::{Files, Place};
use crate::{Damage, GuestText, Kernel, Missing};

/// `PATH_MAX`. Any program can make a longer path, so that is no damage, and is cut at its front.
const MAX_PATH: usize = 4096;
const CUT: &[u8] = b"...";
/// A name takes two bytes at least, and mounts lie between the names.
const MAX_STEPS: usize = 2 * MAX_PATH;
const MAX_NAMESPACE_NAME: usize = 32;

/// How the kernel names a file that is in no directory.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Pseudo {
    Socket,
    Pipe,
    Anonymous,
    Process,
    Namespace,
    Memory,
    Buffer,
}

const NAMERS: [(&str, Pseudo); 7] = [
    ("sockfs_dname", Pseudo::Socket),
    ("pipefs_dname", Pseudo::Pipe),
    ("anon_inodefs_dname", Pseudo::Anonymous),
    ("pidfs_dname", Pseudo::Process),
    ("ns_dname", Pseudo::Namespace),
    ("simple_dname", Pseudo::Memory),
    ("dmabuffs_dname", Pseudo::Buffer),
];

pub(super) struct PseudoLayout {
    namer: Integer,
    namers: Vec<(VirtAddr, Pseudo)>,
    /// The pointers that lead from a namespace's dentry to the name of its type.
    namespace_type: Vec<Integer>,
}

impl PseudoLayout {
    pub fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        // Linux 6.9 began to share a namespace's dentry, and left `d_fsdata` unused.
        let to_operations: &[&str] =
            if kernel.member("ns_common.stashed").is_ok_and(|stashed| stashed.pointee().is_ok()) {
                &["dentry.d_inode", "inode.i_private", "ns_common.ops"]
            } else {
                &["dentry.d_fsdata"]
            };
        let to_name = to_operations.iter().chain(&["proc_ns_operations.name"]);
        let find = |(name, kind)| Some((kernel.symbols.address(name)?, kind));
        Ok(Self {
            namer: kernel.integer("dentry_operations.d_dname")?,
            namers: NAMERS.into_iter().filter_map(find).collect(),
            namespace_type: to_name.map(|path| kernel.integer(path)).collect::<Result<_, _>>()?,
        })
    }
}

/// One step towards the root.
enum Step {
    /// Out of a file of this name, into its directory.
    Directory(GuestText, Place),
    /// Off a mount's root, to the place that it covers.
    Mount(Place),
    Top,
}

impl Files<'_, '_> {
    /// What `readlink` gives for a descriptor of this file: a path from the root of its namespace.
    pub fn path(&self, place: Place) -> Result<GuestText, Damage> {
        let dentry = self.dentry(place.dentry)?;
        let (pseudo, name) = (self.pseudo(place)?, || self.name(place.dentry));
        let numbered = |kind: &[u8]| -> Result<Vec<u8>, ReadError> {
            let number = self.look.integer(dentry.inode, self.layout.inode.number)?;
            Ok([kind, format!(":[{number}]").as_bytes()].concat())
        };
        let path = match pseudo {
            Some(Pseudo::Socket) => numbered(b"socket")?,
            Some(Pseudo::Pipe) => numbered(b"pipe")?,
            Some(Pseudo::Namespace) => numbered(self.namespace_type(place.dentry)?.as_bytes())?,
            Some(Pseudo::Anonymous) => [b"anon_inode:", name()?.as_bytes()].concat(),
            Some(Pseudo::Process) => b"anon_inode:[pidfd]".to_vec(),
            Some(Pseudo::Memory) => [b"/", name()?.as_bytes(), b" (deleted)"].concat(),
            Some(Pseudo::Buffer) => [b"/", name()?.as_bytes(), b":"].concat(),
            None => {
                let is_deleted = dentry.parent != place.dentry && self.is_unhashed(place.dentry)?;
                let suffix: &[u8] = if is_deleted { b" (deleted)" } else { b"" };
                [&join(place, |place| self.step(place))?, suffix].concat()
            }
        };
        Ok(path[..].into())
    }

    /// Whether a file is only memory, and never had a path: a memfd, or shared anonymous memory.
    pub fn is_memory(&self, place: Place) -> Result<bool, ReadError> {
        Ok(self.pseudo(place)? == Some(Pseudo::Memory))
    }

    fn pseudo(&self, place: Place) -> Result<Option<Pseudo>, ReadError> {
        let (look, layout) = (self.look, self.layout);
        let operations = look.pointer(place.dentry, layout.dentry.operations)?;
        // A namespace that is mounted somewhere goes by that place.
        if operations.is_null() || self.mount_root(place.mount)? == place {
            return Ok(None);
        }
        let namer = look.pointer(operations, layout.pseudo.namer)?;
        Ok(layout.pseudo.namers.iter().find(|known| known.0 == namer).map(|known| known.1))
    }

    fn namespace_type(&self, dentry: VirtAddr) -> Result<GuestText, ReadError> {
        let mut pointers = self.layout.pseudo.namespace_type.iter();
        let name = pointers.try_fold(dentry, |at, &member| self.look.pointer(at, member))?;
        self.look.text(name, MAX_NAMESPACE_NAME)
    }

    fn step(&self, place: Place) -> Result<Step, Damage> {
        self.allowance.spend(1)?;
        if self.mount_root(place.mount)? == place {
            let point = self.mount_point(place.mount)?;
            return Ok(if point.mount == place.mount { Step::Top } else { Step::Mount(point) });
        }
        let dentry = self.look.pointer(place.dentry, self.layout.dentry.parent)?;
        // A file that was moved out of a bound directory never meets its mount's root.
        if dentry == place.dentry {
            return Ok(Step::Top);
        }
        Ok(Step::Directory(self.name(place.dentry)?, Place { dentry, ..place }))
    }
}

fn join(mut place: Place, step: impl Fn(Place) -> Result<Step, Damage>) -> Result<Vec<u8>, Damage> {
    let (mut backwards, mut landmark) = (Vec::new(), place);
    for count in 1..=MAX_STEPS {
        place = match step(place)? {
            Step::Top if backwards.is_empty() => return Ok(b"/".to_vec()),
            Step::Top => return Ok(backwards.into_iter().rev().collect()),
            Step::Mount(point) => point,
            Step::Directory(name, _) if backwards.len() + name.as_bytes().len() >= MAX_PATH => {
                break;
            }
            Step::Directory(name, directory) => {
                backwards.extend(name.as_bytes().iter().rev().chain(b"/"));
                directory
            }
        };
        if place == landmark {
            return Err(Damage::Ring(place.dentry));
        }
        if count.is_power_of_two() {
            landmark = place;
        }
    }
    Ok(CUT.iter().copied().chain(backwards.into_iter().rev()).collect())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Each place has a name unless it is a mount's root, and leads to `next` of its index.
    fn path_of(names: &[Option<String>], next: impl Fn(usize) -> usize) -> Result<String, Damage> {
        let place = |index| Place { mount: VirtAddr(0), dentry: VirtAddr(index as u64) };
        let path = join(place(0), |at| {
            let index = at.dentry.0 as usize;
            Ok(match names.get(index) {
                None => Step::Top,
                Some(None) => Step::Mount(place(next(index))),
                Some(Some(name)) => Step::Directory(name.as_str().into(), place(next(index))),
            })
        });
        path.map(|path| String::from_utf8(path).unwrap())
    }

    fn names(pattern: &'static str) -> impl Strategy<Value = Vec<Option<String>>> {
        prop::collection::vec(prop::option::weighted(0.8, pattern), 1..80)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_path_is_its_names_and_is_cut_only_where_linux_would_fail(names in names("[a-z. ]{1,200}")) {
            let parts: Vec<&str> = names.iter().rev().flatten().map(String::as_str).collect();
            let (whole, path) = (format!("/{}", parts.join("/")), path_of(&names, |index| index + 1)?);
            if whole.len() <= MAX_PATH {
                prop_assert_eq!(path, whole);
            } else {
                let end = path.strip_prefix("...").unwrap();
                prop_assert!(whole.ends_with(end) && (MAX_PATH - 200..=MAX_PATH).contains(&end.len()));
            }
        }

        #[test]
        fn a_loop_of_directories_or_mounts_is_damage(names in names("[a-z]{0,8}"), back: prop::sample::Index) {
            let next = |index| if index + 1 < names.len() { index + 1 } else { back.index(names.len()) };
            prop_assert!(matches!(path_of(&names, next), Err(Damage::Ring(_))));
        }
    }

    #[test]
    fn an_endless_stack_of_mounts_is_cut() {
        assert_eq!(path_of(&vec![None; 2 * MAX_STEPS], |index| index + 1).unwrap(), "...");
    }
}
