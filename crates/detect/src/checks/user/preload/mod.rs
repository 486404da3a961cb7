//! A library that the dynamic loader is told to put into processes.

mod environment;
mod system_wide;

use exoscope_linux::{Look, Place, Unreadable};

use super::groups::Groups;
use super::is_under;
use super::roster::Roster;
use super::rounds::Rounds;
use crate::checks::{Check, Observation};

/// The loader puts its own folder's name in place of `$LIB`.
const LIBRARY_FOLDERS: [&str; 18] = [
    "/lib",
    "/lib32",
    "/lib64",
    "/libx32",
    "/usr/lib",
    "/usr/lib32",
    "/usr/lib64",
    "/usr/libx32",
    "/usr/libexec",
    "/usr/local/lib",
    "/usr/local/lib64",
    "/$LIB",
    "/${LIB}",
    "/usr/$LIB",
    "/usr/${LIB}",
    "/snap",
    "/nix/store",
    "/gnu/store",
];
/// How many libraries of one process, or of one list, are reported.
const MAX_LIBRARIES: usize = 16;

pub(super) struct Preload {
    processes: Rounds<environment::Notes>,
    roots: Groups<Place>,
    lists: system_wide::Lists,
}

impl Preload {
    pub fn new(roster: &Roster) -> Self {
        Self {
            processes: Rounds::new(roster),
            roots: Groups::new(roster),
            lists: Default::default(),
        }
    }
}

impl Check for Preload {
    fn run(&mut self, look: &Look<'_>) -> Result<Observation, Unreadable> {
        let (files, spaces) = (look.files()?, look.spaces()?);
        let mut observation = self.processes.make(look, "environment", |held, notes| {
            notes.visit(look, &files, spaces.at(held.memory), held)
        })?;
        match self.lists.read(look, &files, &mut self.roots) {
            Ok(more) => {
                observation.suspects.extend(more.suspects);
                observation.gaps.extend(more.gaps);
                observation.gaps.dedup();
                observation.limits.extend(more.limits);
            }
            Err(missing) => {
                observation.limits.push(format!("/etc/ld.so.preload is left out: {missing}"))
            }
        }
        Ok(observation)
    }
}

fn is_system_library(path: &[u8]) -> bool {
    is_under(path, &LIBRARY_FOLDERS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_that_only_starts_like_a_system_folder_is_not_in_it() {
        for path in ["/usr/lib/x86_64-linux-gnu/libjemalloc.so.2", "/usr/$LIB/a.so", "/lib64/a..so"]
        {
            assert!(is_system_library(path.as_bytes()), "{path}");
        }
        for path in ["/usr/lib/../../tmp/a.so", "/library/a.so", "lib/a.so", "$ORIGIN/a.so", "/lib"]
        {
            assert!(!is_system_library(path.as_bytes()), "{path}");
        }
    }
}
