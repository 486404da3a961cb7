use std::time::{Duration, SystemTime};

use exoscope_detect::CheckName;
use exoscope_linux::{GuestText, Kernel, LookError, Origin, TypesFrom};
use exoscope_memory::{Architecture, ReadPlan};
use exoscope_sources::Opened;

use crate::listing;

/// What a guest runs, and how it is read. What could not be read is `None`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Info {
    /// Where its memory comes from, for people.
    pub source: String,
    /// How much memory the source has, in bytes.
    pub memory_bytes: u64,
    /// What `uname -r` prints.
    pub release: Option<GuestText>,
    /// The line of `/proc/version`.
    pub banner: Option<GuestText>,
    /// What `uname -n` prints.
    pub hostname: Option<GuestText>,
    /// What led to the kernel: `registers`, `note`, `trampoline`, `probe` or `scan`.
    pub found_by: String,
    /// The processors that it runs on.
    pub architecture: Architecture,
    /// The size of its pages, in bytes.
    pub page_size: u64,
    /// How many levels its page tables have.
    pub paging_levels: u8,
    /// The physical address of the kernel's own top-level page table.
    pub page_table: u64,
    /// How far KASLR moved the kernel.
    pub kaslr_offset: Option<u64>,
    /// How long it has run, as of its last timer tick.
    pub uptime: Option<Duration>,
    /// When it booted, by its own clock.
    pub boot_time: Option<SystemTime>,
    /// How many symbols its kernel has.
    pub symbols: usize,
    /// How many types its kernel's BTF or its profile has.
    pub types: Option<usize>,
    /// Where the layouts of its structures came from.
    pub types_from: TypesFrom,
    /// Where its symbols and types came from, and each symbol and member that was worked out.
    pub origins: Vec<Origin>,
    /// The checks that can run on it.
    pub checks: Vec<CheckName>,
    /// The checks that cannot, with the reason.
    pub unavailable_checks: Vec<(CheckName, String)>,
}

pub(crate) fn read(opened: &Opened, kernel: &Kernel) -> Result<Info, LookError> {
    let availability = exoscope_detect::availability(&opened.source, kernel)?;
    listing::look(&opened.source, kernel, &mut ReadPlan::default(), |look| {
        let time = look.time().ok();
        Info {
            source: opened.source.description.clone(),
            memory_bytes: kernel.memory(&opened.source).size(),
            release: look.release().ok(),
            banner: look.banner().ok(),
            hostname: look.hostname().ok(),
            found_by: kernel.found_by.to_string(),
            architecture: kernel.architecture(),
            page_size: kernel.page_size(),
            paging_levels: kernel.page_tables.paging.levels() as u8,
            page_table: kernel.page_tables.root.0,
            kaslr_offset: look.kaslr_offset().ok(),
            uptime: time.map(|time| time.uptime),
            boot_time: time.map(|time| time.booted),
            symbols: kernel.symbols.count(),
            types: (!kernel.types().is_sketch()).then(|| kernel.types().count()),
            types_from: kernel.types_from(),
            origins: kernel.origins().into(),
            checks: availability
                .iter()
                .filter(|(_, missing)| missing.is_none())
                .map(|&(check, _)| check)
                .collect(),
            unavailable_checks: availability
                .iter()
                .filter_map(|(check, missing)| Some((*check, missing.as_ref()?.to_string())))
                .collect(),
        }
    })
}
