//! `LD_PRELOAD` and `LD_AUDIT`, in the environment with which a process started.

use exoscope_linux::{Damage, Files, GuestText, Holdings, Look, Space};
use exoscope_memory::VirtAddr;

use super::super::file_name;
use super::super::rounds::Verdict;
use super::super::subject::Subject;
use super::{MAX_LIBRARIES, is_system_library};
use crate::{CheckName, Finding};

const VARIABLES: [&str; 2] = ["LD_PRELOAD", "LD_AUDIT"];
/// Linux allows no more, with the arguments.
const MAX_ENVIRONMENT: u64 = 6 << 20;
/// A longer name is cut.
const MAX_NAME: usize = 512;

#[derive(Default)]
pub(super) struct Notes {
    /// Whether all of the environment was in memory when it was read.
    is_read: bool,
    libraries: Vec<Library>,
    /// The size of the process's code the last two times that the libraries were sought in it. The
    /// first time, its regions may have been older than that size.
    code_pages: [Option<u64>; 2],
}

/// One that is outside the system's folders, or that is named without a folder and so may be.
#[derive(Debug, PartialEq, Eq)]
struct Library {
    variable: &'static str,
    name: GuestText,
    /// Where it is mapped, and from which path.
    loaded: Option<(VirtAddr, GuestText)>,
}

impl Notes {
    pub fn visit(
        &mut self,
        look: &Look<'_>,
        files: &Files<'_, '_>,
        space: Space<'_, '_>,
        held: &Holdings,
    ) -> Result<Verdict, Damage> {
        if !self.is_read {
            if held.task.in_exec {
                return Ok(Verdict::OPEN);
            }
            let (environment, is_read) = space.environment(MAX_ENVIRONMENT)?;
            *self = Self { is_read, libraries: libraries(&environment), code_pages: [None; 2] };
        }
        if self.libraries.is_empty() {
            return Ok(Verdict::default());
        }
        let code_pages = Some(space.outline()?.code_pages);
        if self.code_pages != [code_pages; 2] {
            self.seek(files, space)?;
            self.code_pages = [self.code_pages[1], code_pages];
        }
        let suspects = self.libraries.iter().filter(|library| library.is_suspect());
        Ok(suspects.filter_map(|library| library.finding(look, held)).collect())
    }

    fn seek(&mut self, files: &Files<'_, '_>, space: Space<'_, '_>) -> Result<(), Damage> {
        let walk = space.regions();
        walk.damage.map_or(Ok(()), Err)?;
        self.libraries.iter_mut().for_each(|library| library.loaded = None);
        for region in walk.items.iter().filter(|region| region.is_executable()) {
            let Some(file) = region.file else { continue };
            let place = files.file(file)?.place;
            let name = files.name(place.dentry)?;
            // A name such as `liba.so.1` is often a link to `liba.so.1.2`.
            let is_named = |library: &&mut Library| {
                let rest = name.as_bytes().strip_prefix(file_name(library.name.as_bytes()));
                library.loaded.is_none() && matches!(rest, Some([] | [b'.', ..]))
            };
            for library in self.libraries.iter_mut().filter(is_named) {
                library.loaded = Some((region.start, files.path(place)?));
            }
        }
        Ok(())
    }
}

impl Library {
    fn is_suspect(&self) -> bool {
        self.name.as_bytes().contains(&b'/')
            || self.loaded.as_ref().is_some_and(|(_, path)| !is_system_library(path.as_bytes()))
    }

    fn finding(&self, look: &Look<'_>, held: &Holdings) -> Option<Finding> {
        let (Self { variable, name, loaded }, subject) = (self, Subject::read(look, held)?);
        let does = format!("was started with {variable} naming {name}");
        let state =
            loaded.as_ref().map_or("no file of that name is loaded".into(), |(at, path)| {
                format!("{path} is loaded at {at}")
            });
        let evidence = format!("{name} is outside the system's library folders, and {state}");
        let finding =
            subject.finding(look, CheckName::Preload, format!("{variable} {name}"), does, evidence);
        let finding = finding.text("source", *variable).text("library", name.clone());
        Some(match loaded {
            Some((at, path)) if !name.as_bytes().starts_with(b"/") => {
                finding.address("address", *at).identity(path)
            }
            Some((at, _)) => finding.address("address", *at).identity(name),
            None => finding.identity(name),
        })
    }
}

/// Those with a folder come first, so that bare names cannot crowd them out.
fn libraries(environment: &[u8]) -> Vec<Library> {
    let settings = environment.split(|&byte| byte == 0).filter_map(|setting| {
        VARIABLES.into_iter().find_map(|variable| {
            Some((variable, setting.strip_prefix(variable.as_bytes())?.strip_prefix(b"=")?))
        })
    });
    let names = settings.flat_map(|(variable, value)| {
        value.split(|byte| b" :".contains(byte)).map(move |name| (variable, name))
    });
    let names = names.filter(|(_, name)| !name.is_empty() && !is_system_library(name));
    let has_folder = |(_, name): &(&str, &[u8])| name.contains(&b'/');
    let mut libraries = Vec::new();
    for (variable, name) in
        names.clone().filter(has_folder).chain(names.filter(|name| !has_folder(name)))
    {
        let library =
            Library { variable, name: name[..name.len().min(MAX_NAME)].into(), loaded: None };
        if libraries.len() < MAX_LIBRARIES && !libraries.contains(&library) {
            libraries.push(library);
        }
    }
    libraries
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_setting_is_split_as_the_loader_splits_it() {
        let environment = b"OLD_PRELOAD=/x\0LD_PRELOAD=\0LD_PRELOAD=a.so /lib/b.so::/tmp/c.so:/tmp/c.so\0LD_AUDIT=./d\0LD_PRELOADED=/y";
        let found = libraries(environment)
            .into_iter()
            .map(|library| format!("{} {}", library.variable, library.name));
        assert_eq!(
            Vec::from_iter(found),
            ["LD_PRELOAD /tmp/c.so", "LD_AUDIT ./d", "LD_PRELOAD a.so"]
        );
    }
}
