//! Memory in a file, whose content tells its format.

mod elf;
mod flattened;
mod kdump;
mod libvirt;
mod lime;
mod memory;
mod migration;
mod notes;
mod packed;
mod pass;
mod plan;
mod qcow2;
mod raw;
mod scattered;
mod spliced;
mod store;
mod units;
mod xen;

use std::fs::{self, File};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

use exoscope_memory::x86_64::Vcpu;
use exoscope_memory::{Account, Refusal, Registers, Source};
use exoscope_packing::Packing;

use self::memory::StoredRam;
pub use self::notes::Context;
use self::notes::Notes;

pub use self::plan::Plan;
use self::store::{Bytes, Plain};
use crate::ram::{Layout, MIB, RamFile, RamFiles};
use crate::{OpenError, Opened};

pub(crate) const FORMATS: &str = "give a raw image, a guest's RAM file, or a dump or saved state from exoscope, QEMU, \
    libvirt, Xen, makedumpfile, LiME or AVML";
/// No address in an image may be higher. The largest guests have 32 TiB.
const MAX_RAM: u64 = 256 << 40;
/// Enough for each format's magic, and for tar's.
const HEAD: u64 = 512;

/// Is told how many bytes of a file have been passed, and how many it has.
pub type Progress<'p> = &'p mut dyn FnMut(u64, u64);

/// What a format's parser has found.
struct Image {
    description: String,
    /// The layouts' offsets are in this.
    store: Bytes,
    layouts: Vec<Layout>,
    context: Context,
    account: Account,
}

impl Image {
    fn new(description: impl Into<String>, store: Bytes, layout: Layout) -> Self {
        let layouts = vec![layout.clipped(|_| store.len())];
        Self::guessed(description, store, layouts)
    }

    fn guessed(description: impl Into<String>, store: Bytes, layouts: Vec<Layout>) -> Self {
        let (context, account) = Default::default();
        Self { description: description.into(), store, layouts, context, account }
    }

    fn within(self, wrapping: &str) -> Self {
        Self { description: format!("{}, {wrapping}", self.description), ..self }
    }

    fn ended_early(mut self, is_so: bool) -> Self {
        self.account.cut_off = self.account.cut_off.or(is_so.then_some(0));
        self
    }

    fn take_notes(&mut self, Notes { context, kernel_note, .. }: Notes) {
        // The kernel that a crash starts keeps its own RAM out of the dump.
        self.account.is_selective |=
            context.is_selective || kernel_note.is_some() && context.vcpus.is_empty();
        (self.context, self.account.note) = (context, kernel_note);
    }

    fn note_filtered(&mut self, bytes: u64) {
        if bytes > 0 {
            (self.account.is_selective, self.account.is_filtered) = (true, true);
            self.account.warnings.push(format!(
                "{} MiB of the guest's RAM were filtered out of the image, and what lay there is absent",
                bytes.div_ceil(MIB)
            ));
        }
    }

    fn into_source(self, name: String) -> (Source, Option<RamFiles>) {
        // A block device cannot be mapped, and neither may a file in `/proc`.
        let file = self.store.file().and_then(|file| RamFile::new(file.try_clone().ok()?).ok());
        let (layouts, files) = match file.filter(|file| file.len() == self.store.len()) {
            Some(file) => {
                let files = RamFiles { files: [file].into(), layouts: self.layouts };
                (files.memories(), Some(files))
            }
            None => {
                let ram = |layout| Box::new(StoredRam { store: self.store.clone(), layout }) as _;
                (self.layouts.into_iter().map(ram).collect(), None)
            }
        };
        let mut source = Source::new(name, self.description, layouts);
        (source.is_paravirtualized, source.account) =
            (self.context.is_paravirtualized, self.account);
        if !self.context.vcpus.is_empty() {
            source.registers = Some(Box::new(Saved(self.context.lasting_vcpus())));
        }
        (source, files)
    }
}

/// The registers that a dump recorded.
struct Saved(Vec<Vcpu>);

impl Registers for Saved {
    fn vcpus(&self) -> Option<Vec<Vcpu>> {
        Some(self.0.clone())
    }
}

fn damaged(part: &str) -> OpenError {
    OpenError::unusable(
        format!("it is cut off or damaged in {part}"),
        "copy the whole image again, or take a new one",
    )
}

fn absurd(things: &str, claimed: u64, limit: u64) -> OpenError {
    OpenError::unusable(
        format!("it claims {claimed} {things}, and the limit is {limit}"),
        "its header is damaged or forged; copy the image again, or take a new one",
    )
}

pub(crate) fn open(path: &Path, progress: Progress<'_>) -> Result<Opened, OpenError> {
    let failed = |error| OpenError::of_path(&error, "file");
    let kind = fs::metadata(path).map_err(failed)?.file_type();
    if kind.is_socket() {
        let hint = format!("if it is QEMU's QMP socket, say qmp:{}", path.display());
        return Err(OpenError::unusable("it is a socket", hint));
    }
    if !kind.is_file() && !kind.is_block_device() {
        return Err(OpenError::unusable("it is not a regular file or a block device", FORMATS));
    }
    // The path may have become a FIFO since, which would block.
    let file =
        File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).map_err(failed)?;
    let store = Plain::open(file).map_err(failed)?;
    let parsed = parse(store.clone(), progress);
    store.health().map_err(|lost| OpenError::unusable(lost.0, "check the disk, and try again"))?;
    let (source, files) = parsed?.into_source(path.display().to_string());
    Ok(Opened { source, door: None, file: Some(path.into()), files })
}

/// Opens an image that is in memory, as tests and fuzzers have it.
pub fn open_bytes(bytes: Vec<u8>) -> Result<Source, OpenError> {
    Ok(parse(Arc::new(bytes), &mut |_, _| {})?.into_source(String::new()).0)
}

type Parser = fn(Bytes, Progress<'_>) -> Result<Image, OpenError>;

/// The parser for a file that starts so. Raw memory has no magic.
fn parser(head: &[u8]) -> Option<Parser> {
    let parsers: [(&[u8], Parser); 9] = [
        (&object::elf::ELFMAG, elf::parse),
        (kdump::MAGIC, |store, _| kdump::parse(store)),
        (flattened::MAGIC, parse_flattened),
        (lime::LIME, |store, progress| lime::parse(store, lime::LIME, progress)),
        (lime::AVML, |store, progress| lime::parse(store, lime::AVML, progress)),
        (xen::save::MAGIC, xen::save::parse),
        (migration::MAGIC, |store, progress| migration::parse(store, 0, progress)),
        (libvirt::MAGIC, libvirt::parse),
        (qcow2::MAGIC, qcow2::parse),
    ];
    parsers.into_iter().find(|(magic, _)| head.starts_with(magic)).map(|(_, parser)| parser)
}

fn parse(store: Bytes, progress: Progress<'_>) -> Result<Image, OpenError> {
    let head = store.head(HEAD);
    let image = match (parser(&head), Packing::of(&head)) {
        _ if head.is_empty() => Err(OpenError::unusable("the file is empty", FORMATS)),
        (Some(parser), _) => parser(store, progress),
        (None, Some(packing)) => parse_packed(store, packing, progress),
        (None, None) => raw::parse(store),
    }?;
    match (image.layouts.iter().all(|layout| layout.regions().is_empty()), image.account.cut_off) {
        (true, Some(_)) => Err(damaged("its index, before the first page")),
        (true, None) => Err(OpenError::unusable("the image holds no memory", FORMATS)),
        (false, _) => Ok(image),
    }
}

fn parse_flattened(store: Bytes, progress: Progress<'_>) -> Result<Image, OpenError> {
    let (inner, is_whole) = flattened::parse(&store, progress)?;
    let image = match inner.head(HEAD) {
        head if head.starts_with(kdump::MAGIC) => kdump::parse(inner),
        head if head.starts_with(&object::elf::ELFMAG) => elf::parse(inner, progress),
        _ => Err(damaged("the header of the dump that it holds")),
    };
    Ok(image?.within("flattened").ended_early(!is_whole))
}

/// What is not known to be memory is not worth the wait and the room.
fn parse_packed(
    store: Bytes,
    packing: Packing,
    progress: Progress<'_>,
) -> Result<Image, OpenError> {
    let head = packed::peek(packing, &*store, HEAD);
    let is_raw = packing == Packing::Zlib && head.len() == HEAD as usize;
    let parser = parser(&head).filter(|_| !head.starts_with(qcow2::MAGIC));
    let Some(parser) = parser.or(is_raw.then_some(|store, _| raw::parse(store))) else {
        let likeness = Refusal::new(format!("it is {}", packing.archive()), raw::ARCHIVE);
        return raw::parse_like(store, Some(likeness));
    };
    let (inner, is_whole) = packed::unpack(packing, &*store, 0, progress)?;
    Ok(parser(inner, progress)?.within(packing.name()).ended_early(!is_whole))
}
