//! `/etc/ld.so.preload`, under each root directory that some process has.

use exoscope_linux::{
    Content, Damage, FileKind, Files, GuestText, Holdings, Look, Missing, PageCache, Place,
};
use exoscope_memory::{PAGE_SIZE, VirtAddr};
use foldhash::HashMap;

use super::super::file_name;
use super::super::groups::Groups;
use super::super::subject::Subject;
use super::{MAX_LIBRARIES, is_system_library};
use crate::checks::Observation;
use crate::{CheckName, Finding};

const LIST: &str = "/etc/ld.so.preload";
const MAX_LIST: u64 = 16 << 10;
/// Stands for the libraries of a list that is too large to be honest, or is a link.
const UNKNOWN: &str = "?";
/// Administrators do put these into every process.
const ALLOCATORS: [&str; 6] =
    ["libjemalloc", "libtcmalloc", "libmimalloc", "libhardened_malloc", "libtbbmalloc", "libscudo"];

/// By dentry: the suspect libraries of each list when it was last in memory.
#[derive(Default)]
pub(super) struct Lists(HashMap<VirtAddr, Vec<GuestText>>);

impl Lists {
    pub fn read(
        &mut self,
        look: &Look<'_>,
        files: &Files<'_, '_>,
        roots: &mut Groups<Place>,
    ) -> Result<Observation, Missing> {
        let (tasks, names, cache) = (look.tasks()?, files.names()?, files.page_cache()?);
        let key = |held: &Holdings| files.root(held.directories).map(Some);
        let (roots, mut observation) = roots.update(look, "root directory", &key)?;
        let mut earlier = std::mem::take(&mut self.0);
        for root in roots {
            let Some(held) = root.members(&tasks, &key).next() else { continue };
            let mut read = || -> Result<(), Damage> {
                let Some(etc) = names.child(root.key, b"etc")? else { return Ok(()) };
                let list = names.child(etc, b"ld.so.preload")?;
                // Many roots may lead to one list.
                let Some(list) = list.filter(|list| !self.0.contains_key(&list.dentry)) else {
                    return Ok(());
                };
                let path = files.path(list)?;
                let libraries =
                    libraries(files, &cache, list)?.or_else(|| earlier.remove(&list.dentry));
                if libraries.is_none() {
                    observation
                        .limits
                        .push(format!("{path} of process {} is not in memory", held.task.pid));
                }
                let libraries = self.0.entry(list.dentry).or_insert(libraries.unwrap_or_default());
                let folder = files.inode(files.dentry(etc.dentry)?.inode)?;
                let object = format!("{:?} {}", folder.device, folder.number);
                let suspect = |library| finding(look, &held, &object, &path, library);
                observation.suspects.extend(libraries.iter().filter_map(suspect));
                Ok(())
            };
            if let Err(damage) = read() {
                observation
                    .gaps
                    .push(damage.in_table(format!("{LIST} of process {}", held.task.pid)));
            }
        }
        Ok(observation)
    }
}

/// The suspect libraries of a list, unless it is not in memory.
fn libraries(
    files: &Files<'_, '_>,
    cache: &PageCache<'_, '_, '_>,
    list: Place,
) -> Result<Option<Vec<GuestText>>, Damage> {
    let (contents, size) = cache.contents(list.dentry)?;
    let kind = files.inode(files.dentry(list.dentry)?.inode)?.kind;
    if kind != FileKind::Regular && kind != FileKind::Link {
        return Ok(Some(Vec::new()));
    }
    if kind == FileKind::Link || size > MAX_LIST {
        return Ok(Some(vec![UNKNOWN.into()]));
    }
    let mut text = vec![0; size as usize];
    for (offset, page) in (0..).step_by(PAGE_SIZE as usize).zip(text.chunks_mut(PAGE_SIZE as usize))
    {
        if cache.read(contents, offset, page)? == Content::Away {
            return Ok(None);
        }
    }
    Ok(Some(parse(&text)))
}

fn parse(text: &[u8]) -> Vec<GuestText> {
    let lines = text
        .split(|&byte| byte == b'\n')
        .filter_map(|line| line.split(|&byte| byte == b'#').next());
    let names = lines.flat_map(|line| line.split(|byte| b" \t:\0".contains(byte)));
    let is_allocator = |name: &[u8]| {
        ALLOCATORS.iter().any(|known| file_name(name).starts_with(known.as_bytes()))
            && (is_system_library(name) || !name.contains(&b'/'))
    };
    let mut names: Vec<&[u8]> =
        names.filter(|name| !name.is_empty() && !is_allocator(name)).collect();
    names.sort_unstable();
    names.dedup();
    names.into_iter().take(MAX_LIBRARIES).map(Into::into).collect()
}

fn finding(
    look: &Look<'_>,
    held: &Holdings,
    object: &str,
    path: &GuestText,
    library: &GuestText,
) -> Option<Finding> {
    let subject = Subject::read(look, held)?;
    let (summary, seen) = if library == UNKNOWN {
        (
            format!("{path} forces unknown libraries into every new process"),
            format!("is a link, or has over {MAX_LIST} bytes"),
        )
    } else {
        (format!("{path} forces {library} into every new process"), format!("names {library}"))
    };
    let evidence = format!("{LIST}, under the root directory of {subject}, {seen}");
    let finding = Finding::new(
        look.kernel,
        CheckName::Preload,
        format!("{object} {library}"),
        summary,
        evidence,
    );
    Some(
        subject
            .add_facts(finding)
            .text("source", LIST)
            .text("library", library.clone())
            .identity(library),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_is_all_suspect_but_for_comments_and_the_systems_allocators() {
        let text = b"# /lib/a.so\n/lib/b.so:/usr/lib/libjemalloc.so.2\t/tmp/libjemalloc.so # c.so\n\n/lib/b.so";
        assert_eq!(parse(text), ["/lib/b.so", "/tmp/libjemalloc.so"]);
    }
}
