//! Executable memory of no file that holds an ELF image, or that another process wrote.

use exoscope_linux::{
    Content, Damage, File, Files, Holdings, Look, Outline, PageCache, Region, Space, Unreadable,
};
use exoscope_memory::{PAGE_SIZE, VirtAddr};

use super::roster::Roster;
use super::rounds::{Rounds, Verdict};
use super::slumber::Slumber;
use super::subject::Subject;
use crate::checks::{Check, Observation};
use crate::{CheckName, Finding};

const ELF_MAGIC: [u8; 4] = *b"\x7fELF";
/// Beside the first page of each region: how many more are read in one, and in one process.
const PAGES_IN_REGION: u64 = 64;
const PAGES_IN_PROCESS: u64 = 256;
/// How many regions and pages a round reads, in known processes whose regions have changed and again
/// in the others, where a read is a load and where it is a system call. New code is read regardless.
const MAPPED_BUDGET: usize = 2048;
const COPIED_BUDGET: usize = 384;
/// A change of rights to pages that were never touched leaves the outline as it was.
const VISITS_BETWEEN_WALKS: u8 = 8;
/// With more candidates than this, a process's regions are walked at each visit.
const KEPT_CANDIDATES: usize = 32;
const MAX_SUSPECTS: usize = 16;

pub(super) struct InjectedCode(Rounds<Notes>);

#[derive(Default)]
struct Notes {
    outline: Option<Outline>,
    /// How many more visits may go by without a walk of its regions.
    visits_left: u8,
    candidates: Vec<Candidate>,
    is_suspect: bool,
    slumber: Slumber,
}

/// An executable region that no file on any disk accounts for.
struct Candidate {
    region: Region,
    /// Its memfd, or the file behind shared anonymous memory.
    file: Option<File>,
    /// The starts of the anonymous regions just below it, where a loader would put a header.
    below: Vec<VirtAddr>,
}

enum Sign {
    /// An ELF header is at this address.
    Image(VirtAddr),
    /// Its memfd is an ELF file.
    Library(File),
    /// This page has contents, though its process could never write to it.
    Forced(VirtAddr),
    /// This page changed while its process did not run.
    Planted(VirtAddr),
}

impl InjectedCode {
    pub fn new(roster: &Roster) -> Self {
        Self(Rounds::new(roster))
    }
}

impl Check for InjectedCode {
    fn run(&mut self, look: &Look<'_>) -> Result<Observation, Unreadable> {
        let (files, spaces) = (look.files()?, look.spaces()?);
        let cache = files.page_cache();
        let mut budgets =
            [if look.space.view().is_mapped() { MAPPED_BUDGET } else { COPIED_BUDGET }; 2];
        let mut observation = self.0.make(look, "memory map", |held, notes| {
            let space = spaces.at(held.memory);
            let outline = space.outline()?;
            let has_new_code = notes.outline.is_none_or(|old| old.code_pages != outline.code_pages);
            // Idle compilers must not hold up a process whose regions have changed.
            let budget = &mut budgets[usize::from(notes.outline == Some(outline))];
            if *budget == 0 && !has_new_code && !notes.is_suspect {
                return Ok(Verdict::OPEN);
            }
            let mut visit =
                Visit { look, files: &files, cache: cache.as_ref().ok(), space, held, reads: 0 };
            let verdict = visit.make(notes, outline);
            if !has_new_code {
                *budget = budget.saturating_sub(visit.reads);
            }
            verdict
        })?;
        observation.limits.extend(
            cache.err().map(|missing| format!("a library in a memfd may be missed: {missing}")),
        );
        Ok(observation)
    }
}

struct Visit<'v, 'l, 'a> {
    look: &'l Look<'a>,
    files: &'v Files<'l, 'a>,
    cache: Option<&'v PageCache<'v, 'l, 'a>>,
    space: Space<'v, 'a>,
    held: &'v Holdings,
    reads: usize,
}

impl Visit<'_, '_, '_> {
    fn make(&mut self, notes: &mut Notes, outline: Outline) -> Result<Verdict, Damage> {
        if notes.outline != Some(outline) || notes.visits_left == 0 {
            notes.candidates = self.candidates()?;
            // Copied regions may be older than a new outline, so the visit that follows walks too.
            let is_sure = notes.outline == Some(outline) || self.look.space.view().is_mapped();
            notes.visits_left = if is_sure { VISITS_BETWEEN_WALKS } else { 1 };
            notes.outline = Some(outline);
        }
        notes.visits_left -= 1;
        let mut own = Vec::new();
        for Candidate { region, .. } in notes.candidates.iter().take(KEPT_CANDIDATES) {
            // Other processes and devices have reason to write to a stack or a heap.
            own.extend(
                (region.is_anonymous && self.space.label(region)?.is_none()).then_some(*region),
            );
        }
        self.reads += notes.slumber.compare(self.look, self.held, &own)?;

        let (mut suspects, mut pages_left) = (Vec::<Finding>::new(), PAGES_IN_PROCESS);
        for candidate in &notes.candidates {
            let planted = notes.slumber.planted_in(&candidate.region).map(Sign::Planted);
            if let Some(sign) = self.sign(candidate, &mut pages_left)?.or(planted) {
                let finding = self.finding(&candidate.region, sign)?;
                suspects.extend(finding.filter(|new| suspects.iter().all(|old| old.id != new.id)));
            }
            if suspects.len() >= MAX_SUSPECTS {
                break;
            }
        }
        // Another process can write to such a region while this one sleeps.
        let is_open = !notes.candidates.is_empty();
        if notes.candidates.len() > KEPT_CANDIDATES {
            (notes.candidates, notes.visits_left) = (Vec::new(), 0);
        }
        notes.is_suspect = !suspects.is_empty();
        Ok(Verdict { suspects, is_open })
    }

    fn candidates(&mut self) -> Result<Vec<Candidate>, Damage> {
        let (files, walk) = (self.files, self.space.regions());
        walk.damage.map_or(Ok(()), Err)?;
        let (regions, mut candidates) = (walk.items, Vec::new());
        self.reads += regions.len();
        let program = self.space.program()?.map(|file| files.file(file)).transpose()?;
        for (index, &region) in
            regions.iter().enumerate().filter(|(_, region)| region.is_executable())
        {
            let file = region.file.map(|file| files.file(file)).transpose()?;
            // A program in a memfd is for `fileless-exec` to report.
            let is_candidate = match file {
                Some(file) => {
                    program.is_none_or(|own| own.place != file.place)
                        && files.is_memory(file.place)?
                }
                None => region.is_anonymous,
            };
            if is_candidate {
                let pairs = regions[..=index].windows(2).rev().take(2);
                let is_header = |low: &Region| low.is_anonymous && !low.is_executable();
                let below =
                    pairs.take_while(|pair| pair[0].end == pair[1].start && is_header(&pair[0]));
                candidates.push(Candidate {
                    region,
                    file,
                    below: below.map(|pair| pair[0].start).collect(),
                });
            }
        }
        Ok(candidates)
    }

    fn sign(
        &mut self,
        candidate: &Candidate,
        pages_left: &mut u64,
    ) -> Result<Option<Sign>, Damage> {
        let Candidate { region, file, below } = candidate;
        if let Some(file) = file
            && self.head_in_file(file, 0)? == ELF_MAGIC
        {
            return Ok(Some(Sign::Library(*file)));
        }
        let more =
            (region.size() / PAGE_SIZE).saturating_sub(1).min(PAGES_IN_REGION).min(*pages_left);
        *pages_left -= more;
        let pages = || (0..=more).map(|page| region.start + page * PAGE_SIZE);
        for page in pages() {
            let mut head = [0; 4];
            if let (Content::Untouched, Some(file)) = (self.read(page, &mut head)?, file) {
                head = self.head_in_file(file, region.offset.wrapping_add(page - region.start))?;
            }
            if head == ELF_MAGIC {
                return Ok(Some(Sign::Image(page)));
            }
        }
        for &start in below {
            let mut header = [0; 512];
            self.read(start, &mut header)?;
            if has_code_at(&header, region.start - start) {
                return Ok(Some(Sign::Image(start)));
            }
        }
        for page in pages().filter(|_| region.is_anonymous && region.was_never_writable()) {
            let mut bytes = [0; PAGE_SIZE as usize];
            if self.read(page, &mut bytes)? == Content::Present && bytes != [0; PAGE_SIZE as usize]
            {
                return Ok(Some(Sign::Forced(page)));
            }
        }
        Ok(None)
    }

    fn read(&mut self, at: VirtAddr, into: &mut [u8]) -> Result<Content, Damage> {
        self.reads += 1;
        self.space.read(at, into)
    }

    fn head_in_file(&self, file: &File, offset: u64) -> Result<[u8; 4], Damage> {
        let mut head = [0; 4];
        self.cache.map(|cache| cache.read(file.contents, offset, &mut head)).transpose()?;
        Ok(head)
    }

    fn finding(&self, region: &Region, sign: Sign) -> Result<Option<Finding>, Damage> {
        let Some(subject) = Subject::read(self.look, self.held) else { return Ok(None) };
        let (start, end) = (region.start, region.end);
        let new = |object: u64, does: &str, seen: String| {
            let evidence = format!("{start}-{end} is executable, and {seen}");
            (subject.finding(self.look, CheckName::InjectedCode, object, does, evidence))
                .address("address", start)
                .number("size", region.size())
                .identity(subject.identity())
        };
        let foreign = format!("has code at {start} that was written from outside it");
        Ok(Some(match sign {
            Sign::Image(header) => {
                let does = format!("has an ELF image in anonymous memory at {header}");
                let seen = format!("of no file; an ELF header is at {header}");
                new(header.0, &does, seen).text("sign", "elf-image").address("header", header)
            }
            Sign::Library(file) => {
                let (path, inode) =
                    (self.files.path(file.place)?, self.files.inode(file.inode)?.number);
                let does = format!("has loaded code from memory, {path}");
                let seen = format!("maps {path}, an ELF file that was never in any directory");
                new(inode, &does, seen)
                    .text("sign", "memfd-library")
                    .text("path", path)
                    .number("inode", inode)
            }
            Sign::Forced(page) => {
                let seen = format!(
                    "was never writable, yet the page at {page} has contents, as after ptrace or a write to /proc/PID/mem"
                );
                new(page.0, &foreign, seen).text("sign", "forced-write").address("page", page)
            }
            Sign::Planted(page) => {
                let seen =
                    format!("of no file; the page at {page} changed while the process did not run");
                new(page.0, &foreign, seen).text("sign", "foreign-write").address("page", page)
            }
        }))
    }
}

/// Whether these bytes start an ELF image that has code this far from its start.
fn has_code_at(header: &[u8], distance: u64) -> bool {
    const PT_LOAD: u64 = 1;
    const PF_X: u64 = 1;
    let field = |bytes: &[u8], at: usize, len| {
        bytes[at..at + len].iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte))
    };
    if !header.starts_with(&ELF_MAGIC) || header.len() < 64 {
        return false;
    }
    // The size of a word and of a segment's entry, and where an entry has its flags.
    let (word, size, flags) = if header[4] == 1 { (4, 32, 24) } else { (8, 56, 4) };
    let table = header.get(field(header, 24 + word, word) as usize..).unwrap_or_default();
    let segments = table.chunks_exact(size).take(field(header, 32 + 3 * word, 2) as usize);
    let mut loaded = segments.filter(|segment| field(segment, 0, 4) == PT_LOAD).peekable();
    let page = |segment: &[u8]| field(segment, 2 * word, word) / PAGE_SIZE;
    let first = loaded.peek().map_or(0, |segment| page(segment));
    loaded.any(|segment| {
        let within = (distance / PAGE_SIZE).wrapping_sub(page(segment).wrapping_sub(first));
        field(segment, flags, 4) & PF_X != 0 && within <= field(segment, 5 * word, word) / PAGE_SIZE
    })
}
