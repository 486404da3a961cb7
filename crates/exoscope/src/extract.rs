//! Copies a program, a region or a module out of a guest.

use std::ops::Range;
use std::path::Path;

use exoscope_linux::{Content, Damage, GuestText, Look, Missing, RegionKind, Unreadable};
use exoscope_memory::{PAGE_SIZE, ReadError, ReadPlan, VirtAddr};
use sha2::{Digest, Sha256};

use crate::draft::Draft;
use crate::error::Problem;
use crate::holders::Holder;
use crate::{CheckName, ErrorKind, Fact, Finding, Guest, Result, listing};

/// A process can reserve terabytes that it never touches.
const MAX_BYTES: u64 = 4 << 30;
/// How much is read in one look.
const CHUNK: u64 = 1 << 20;

/// Something in a guest that can be copied out.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Exhibit {
    /// The file that the process of this pid runs, even if it was deleted or is a memfd.
    Program(u32),
    /// The region of the process of this pid in which this address lies.
    Region(u32, u64),
    /// The whole file that is mapped there.
    MappedFile(u32, u64),
    /// The memory of the module of this name, even if it is hidden.
    Module(GuestText),
    /// The memory of the module whose `struct module` is at this address.
    ModuleAt(u64),
}

impl Exhibit {
    /// What a finding points at, if it is of a check that points at something to copy.
    pub fn of(finding: &Finding) -> Option<Self> {
        let number = |wanted| match finding.facts.iter().find(|(name, _)| *name == wanted)? {
            (_, Fact::Number(number) | Fact::Address(number)) => Some(*number),
            _ => None,
        };
        let pid = || number("pid")?.try_into().ok();
        Some(match finding.check {
            CheckName::HiddenModule => Self::ModuleAt(number("address")?),
            CheckName::InjectedCode if number("inode").is_some() => {
                Self::MappedFile(pid()?, number("address")?)
            }
            CheckName::InjectedCode => Self::Region(pid()?, number("address")?),
            CheckName::Preload => Self::MappedFile(pid()?, number("address")?),
            CheckName::FilelessExec
            | CheckName::HiddenProcess
            | CheckName::Masquerade
            | CheckName::ProcOvermount => Self::Program(pid()?),
            _ => return None,
        })
    }
}

/// What was copied.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Extraction {
    /// What it is, for people. Text from the guest is escaped in it.
    pub description: String,
    /// How many bytes were written.
    pub size: u64,
    /// Their SHA-256.
    pub sha256: [u8; 32],
    /// The offsets of the pages that were not in memory. Zeros were written in their place.
    pub missing: Vec<Range<u64>>,
    /// Where in the guest's memory the bytes lay. Empty for a file.
    pub parts: Vec<Part>,
}

/// Bytes of an [`Extraction`] that were adjacent in the guest.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Part {
    /// What they are: `region`, or a module's `text`, `rodata`, `data` or `init`.
    pub name: &'static str,
    /// Their address in the guest.
    pub address: u64,
    /// Their offset in what was written.
    pub offset: u64,
    /// How many there are.
    pub size: u64,
}

/// Where an exhibit's bytes are.
struct Origin {
    description: String,
    holder: Option<Holder>,
    size: u64,
    /// Memory of the holder, or else of the kernel.
    parts: Vec<Part>,
    /// The file's contents, and the offset in them, for all that the parts have not.
    file: Option<(VirtAddr, u64)>,
}

/// Why an exhibit cannot be read.
enum Obstacle {
    Lacks(Missing),
    Damaged(Damage),
    /// The cause, and the next step.
    NotThere(String, &'static str),
}

impl From<Missing> for Obstacle {
    fn from(missing: Missing) -> Self {
        Self::Lacks(missing)
    }
}

impl From<Damage> for Obstacle {
    fn from(damage: Damage) -> Self {
        Self::Damaged(damage)
    }
}

impl From<ReadError> for Obstacle {
    fn from(error: ReadError) -> Self {
        Self::Damaged(error.into())
    }
}

impl From<Obstacle> for Problem {
    fn from(obstacle: Obstacle) -> Self {
        match obstacle {
            Obstacle::Lacks(missing) => missing.into(),
            Obstacle::Damaged(damage) => Self::new(
                ErrorKind::Unreadable,
                format!("what leads to it is damaged: {damage}"),
                "try again, since the guest may have been changing it; or extract it from a dump",
            ),
            Obstacle::NotThere(cause, hint) => Self::new(ErrorKind::NotFound, cause, hint),
        }
    }
}

type Found<T> = std::result::Result<T, Obstacle>;

impl Guest {
    /// Saves an exhibit, of up to 4 GiB, in a new file that is private and gets its name when it is whole.
    pub fn extract(&mut self, exhibit: &Exhibit, path: &Path) -> Result<Extraction> {
        let draft = Draft::new(path)?;
        let origin = match *exhibit {
            Exhibit::Program(pid) => self.in_process(pid, program)?,
            Exhibit::Region(pid, at) => {
                self.in_process(pid, |look, holder| mapped(look, holder, at, false))?
            }
            Exhibit::MappedFile(pid, at) => {
                self.in_process(pid, |look, holder| mapped(look, holder, at, true))?
            }
            Exhibit::Module(_) | Exhibit::ModuleAt(_) => self.find(|look| module(look, exhibit))?,
        };
        if origin.size > MAX_BYTES {
            let cause = format!(
                "{} has {} bytes, and the limit is {MAX_BYTES}",
                origin.description, origin.size
            );
            return Err(Problem::new(
                ErrorKind::Unreadable,
                cause,
                "`exoscope dump` saves all of its memory",
            )
            .at(&self.target));
        }
        draft.start(&[], origin.size)?;
        let (mut hash, mut missing) = (Sha256::new(), Vec::<Range<u64>>::new());
        let boot = self.kernel.boot_identity();
        for start in (0..origin.size).step_by(CHUNK as usize) {
            let chunk = start..origin.size.min(start + CHUNK);
            let (bytes, absent) = self.find(|look| {
                let read = origin.read(look, chunk.clone());
                if look.kernel.boot_identity() != boot
                    || origin.holder.as_ref().is_some_and(|holder| !holder.is_there(look))
                {
                    let cause =
                        format!("{} went away while it was being copied", origin.description);
                    return Err(Obstacle::NotThere(
                        cause,
                        "pause the guest first, or extract it from a dump",
                    ));
                }
                read
            })?;
            for page in absent {
                match missing.last_mut() {
                    Some(last) if last.end == page.start => last.end = page.end,
                    _ => missing.push(page),
                }
            }
            hash.update(&bytes);
            draft.write(start, &bytes)?;
        }
        draft.settle()?;
        draft.publish()?;
        let Origin { description, size, parts, .. } = origin;
        Ok(Extraction { description, size, sha256: hash.finalize().into(), missing, parts })
    }

    fn in_process(
        &mut self,
        pid: u32,
        find: impl Fn(&Look<'_>, Holder) -> Found<Origin>,
    ) -> Result<Origin> {
        let task = self.choose(Some(pid))?.rows[0];
        self.find(|look| {
            let cause =
                || format!("process {pid} has no memory: it is part of the kernel, or has ended");
            let holder = Holder::of(&look.tasks()?, task)?;
            find(
                look,
                holder
                    .ok_or_else(|| Obstacle::NotThere(cause(), "`exoscope ps` shows its state"))?,
            )
        })
    }

    /// Looks again while the job meets damage, which on a running guest may be only a change.
    fn find<T>(&mut self, job: impl Fn(&Look<'_>) -> Found<T>) -> Result<T> {
        let mut retries = listing::RETRIES.into_iter();
        loop {
            let outcome = self.ask(|guest| {
                listing::look(
                    &guest.opened.source,
                    &guest.kernel,
                    &mut ReadPlan::default(),
                    |look| Ok(job(look)),
                )
            })?;
            match (outcome, retries.next()) {
                (Err(Obstacle::Damaged(_)), Some(wait)) => std::thread::sleep(wait),
                (outcome, _) => {
                    return outcome.map_err(|obstacle| Problem::from(obstacle).at(&self.target));
                }
            }
        }
    }
}

fn program(look: &Look<'_>, holder: Holder) -> Found<Origin> {
    let (files, spaces) = (look.files()?, look.spaces()?);
    let space = spaces.at(holder.holdings.memory);
    let none =
        || Obstacle::NotThere(format!("process {} has no program yet", holder.pid), "try again");
    let program = files.file(space.program()?.ok_or_else(none)?)?;
    // Under an overlay, only a mapping leads to the file that has the contents.
    let mut mapped =
        space.regions().items.into_iter().filter_map(|region| files.file(region.file?).ok());
    let contents = mapped.find(|file| file.place == program.place).unwrap_or(program).contents;
    let path = files.path(program.place)?;
    Ok(Origin {
        description: format!("the program of process {} ({}), {path}", holder.pid, holder.name),
        size: files.inode(program.inode)?.size,
        holder: Some(holder),
        parts: Vec::new(),
        file: Some((contents, 0)),
    })
}

fn mapped(look: &Look<'_>, holder: Holder, at: u64, is_whole_file: bool) -> Found<Origin> {
    let (files, spaces, at) = (look.files()?, look.spaces()?, VirtAddr(at));
    let owner = format!("process {} ({})", holder.pid, holder.name);
    let none = |what| {
        Obstacle::NotThere(
            format!("{owner} has no {what} at {at}"),
            "`exoscope maps` lists its regions",
        )
    };
    let walk = spaces.at(holder.holdings.memory).regions();
    let region = walk.items.into_iter().find(|region| (region.start..region.end).contains(&at));
    let region =
        region.ok_or_else(|| walk.damage.map_or_else(|| none("region"), Obstacle::Damaged))?;
    let (file, holder) = (region.file.map(|file| files.file(file)).transpose()?, Some(holder));
    if is_whole_file {
        let file = file.ok_or_else(|| none("file"))?;
        let description = format!("{}, which {owner} maps", files.path(file.place)?);
        let size = files.inode(file.inode)?.size;
        return Ok(Origin {
            description,
            holder,
            size,
            parts: Vec::new(),
            file: Some((file.contents, 0)),
        });
    }
    Ok(Origin {
        description: format!("the region {}-{} of {owner}", region.start, region.end),
        holder,
        size: region.size(),
        parts: vec![Part {
            name: "region",
            address: region.start.0,
            offset: 0,
            size: region.size(),
        }],
        file: file.map(|file| (file.contents, region.offset)),
    })
}

fn module(look: &Look<'_>, exhibit: &Exhibit) -> Found<Origin> {
    let modules = look.modules()?;
    let census = modules.census();
    let module = census.modules.iter().map(|seen| &seen.module).find(|module| match exhibit {
        Exhibit::Module(name) => module.name == *name,
        _ => *exhibit == Exhibit::ModuleAt(module.address),
    });
    let module = module.ok_or_else(|| {
        Obstacle::NotThere(
            "it has no such module".into(),
            "`exoscope modules` lists them, hidden ones too",
        )
    })?;
    let memory = modules.memory(module).map_err(|unreadable| match unreadable {
        Unreadable::Missing(missing) => Obstacle::from(missing),
        Unreadable::Memory(error) => error.into(),
    })?;
    let (mut parts, mut size) = (Vec::new(), 0);
    for (kind, region) in memory.regions {
        let name = match kind {
            RegionKind::Text => "text",
            RegionKind::ReadOnly => "rodata",
            RegionKind::Data => "data",
            RegionKind::Init => "init",
        };
        let part =
            Part { name, address: region.start.0, offset: size, size: region.end - region.start };
        size += part.size.next_multiple_of(PAGE_SIZE);
        parts.push(part);
    }
    Ok(Origin {
        description: format!("module {}", module.name),
        holder: None,
        size,
        parts,
        file: None,
    })
}

impl Origin {
    /// The bytes at these offsets, which start on a page, and the pages of them that are missing.
    fn read(&self, look: &Look<'_>, offsets: Range<u64>) -> Found<(Vec<u8>, Vec<Range<u64>>)> {
        let (files, spaces) = (look.files()?, look.spaces()?);
        let (mut bytes, mut missing) =
            (vec![0; (offsets.end - offsets.start) as usize], Vec::new());
        for (offset, page) in
            offsets.step_by(PAGE_SIZE as usize).zip(bytes.chunks_mut(PAGE_SIZE as usize))
        {
            let part = self.parts.iter().rfind(|part| part.offset <= offset);
            let mut content = match (
                part.map(|part| VirtAddr(part.address) + (offset - part.offset)),
                &self.holder,
            ) {
                (None, _) => Content::Untouched,
                (Some(at), Some(holder)) => spaces.at(holder.holdings.memory).read(at, page)?,
                (Some(at), None) => {
                    look.space.read(at, page).map_or(Content::Away, |()| Content::Present)
                }
            };
            if let (Content::Untouched, Some((contents, start))) = (content, self.file) {
                content = files.page_cache()?.read(contents, start.wrapping_add(offset), page)?;
            }
            if content == Content::Away {
                page.fill(0);
                missing.push(offset..offset + page.len() as u64);
            }
        }
        Ok((bytes, missing))
    }
}
