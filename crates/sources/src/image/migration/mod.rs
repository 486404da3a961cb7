//! QEMU's migration stream, which its snapshots and libvirt's saved domains hold too.

mod blocks;
mod cpus;
mod ram;

use std::sync::Arc;

use self::ram::Ram;
use super::pass::Pass;
use super::store::Bytes;
use super::{Image, Progress, damaged};
use crate::OpenError;

pub(super) const MAGIC: &[u8] = b"QEVM\0\0\0\x03";
const MAX_MACHINE_NAME: u64 = 256;
/// How far the end of a section that is not RAM is looked for. Those have a few bytes, unless they
/// hold disks.
const MAX_FOREIGN_SECTION: u64 = 64 << 20;

const START: u64 = 1;
const PART: u64 = 2;
const END: u64 = 3;
const FULL: u64 = 4;
const SUBSECTION: u8 = 5;
const CONFIGURATION: u64 = 7;
const COMMAND: u64 = 8;
const FOOTER: u8 = 0x7e;

/// Why a stream was not read to the end of its RAM.
enum Stop {
    CutOff,
    Refused(OpenError),
}

/// What is not there was cut off.
fn need<T>(value: Option<T>) -> Result<T, Stop> {
    value.ok_or(Stop::CutOff)
}

fn unsupported(what: &str) -> Stop {
    Stop::Refused(OpenError::unusable(
        format!("it is a migration stream that {what}"),
        "load it into a paused QEMU with `-incoming`, and read that guest",
    ))
}

#[derive(Default)]
struct Configuration {
    machine: String,
    /// Whether each page has a fixed place in the file.
    is_mapped: bool,
}

/// The stream starts at an offset.
pub(super) fn parse(store: Bytes, start: u64, progress: Progress<'_>) -> Result<Image, OpenError> {
    let mut pass = Pass::new(&*store, start, 256 << 10, progress);
    pass.take(MAGIC.len() as u64)
        .filter(|&magic| magic == MAGIC)
        .ok_or_else(|| damaged("the start of its stream"))?;
    let (mut ram, mut configuration) = (Ram::new(store.clone()), Configuration::default());
    let is_whole = match read_sections(&mut pass, &mut configuration, &mut ram) {
        Err(Stop::Refused(error)) => return Err(error),
        outcome => outcome.is_ok(),
    };
    let main = blocks::main(&ram.blocks);
    if main.is_empty() {
        return Err(damaged("its list of RAM blocks"));
    }
    let missing = main.iter().map(|block| block.size - ram.held_bytes(block)).sum();
    let layouts = blocks::layouts(&configuration.machine, &main);
    let mut image = Image::guessed("QEMU migration stream", Arc::new(ram.pages), layouts);
    if is_whole {
        image.context.vcpus = cpus::find(&mut pass);
        // A balloon's hints and virtio-mem keep free pages out.
        image.note_filtered(missing);
    } else {
        image.account.cut_off = Some(missing);
        image
            .account
            .warnings
            .push("the migration had not ended, so its pages may be from different moments".into());
    }
    Ok(image)
}

/// Stops where the state of the devices begins.
fn read_sections(
    pass: &mut Pass<'_, '_>,
    configuration: &mut Configuration,
    ram: &mut Ram,
) -> Result<(), Stop> {
    let mut ram_section = None;
    loop {
        let (start, kind) = (pass.position, need(pass.big::<1>())?);
        match kind {
            CONFIGURATION => configuration.read(pass)?,
            COMMAND => {
                need(pass.big::<4>().and_then(|command| pass.skip(command & 0xffff)).map(drop))?
            }
            START | PART | END => {
                let section = need(pass.big::<4>())?;
                if kind == START {
                    let name = name(pass)?;
                    need(pass.skip(8))?;
                    ram_section = ram_section.or((name == "ram").then_some(section));
                }
                if ram_section == Some(section) {
                    ram.read_section(pass, configuration.is_mapped)?;
                    // Machines from before QEMU 2.4 have no footers.
                    if pass.peek(1) == Some(&[FOOTER]) {
                        need(pass.skip(5))?;
                    }
                    if kind == END {
                        return Ok(());
                    }
                } else {
                    pass_foreign(pass, section)?;
                }
            }
            // Some devices go ahead of the RAM.
            FULL if ram_section.is_none() => {
                let section = need(pass.big::<4>())?;
                pass_foreign(pass, section)?;
            }
            // A snapshot that was taken in the background has no last section.
            FULL => {
                pass.position = start;
                return Ok(());
            }
            _ => return Err(Stop::CutOff),
        }
    }
}

/// Nothing says how long a section is, but its footer repeats its number.
fn pass_foreign(pass: &mut Pass<'_, '_>, section: u64) -> Result<(), Stop> {
    let footer = [&[FOOTER], &(section as u32).to_be_bytes()[..]].concat();
    for _ in 0..MAX_FOREIGN_SECTION {
        let next = need(pass.peek(6))?;
        if next.starts_with(&footer) && (START..=FULL).contains(&next[5].into()) {
            pass.position += 5;
            return Ok(());
        }
        pass.position += 1;
    }
    Err(unsupported("holds disks or a device's memory"))
}

fn name(pass: &mut Pass<'_, '_>) -> Result<String, Stop> {
    let len = need(pass.big::<1>())?;
    Ok(String::from_utf8_lossy(need(pass.take(len))?).into())
}

impl Configuration {
    fn read(&mut self, pass: &mut Pass<'_, '_>) -> Result<(), Stop> {
        let len = need(pass.big::<4>().filter(|&len| len <= MAX_MACHINE_NAME))?;
        self.machine = String::from_utf8_lossy(need(pass.take(len))?).into();
        while pass.peek(1) == Some(&[SUBSECTION]) {
            need(pass.skip(1))?;
            let subsection = name(pass)?;
            need(pass.skip(4))?;
            match subsection.as_str() {
                "configuration/target-page-bits" => {
                    if need(pass.big::<4>())? != 12 {
                        return Err(unsupported("has pages of another size than 4 KiB"));
                    }
                }
                "configuration/uuid" => need(pass.skip(16)).map(drop)?,
                "configuration/capabilities" => {
                    for _ in 0..need(pass.big::<4>())? {
                        match name(pass)?.as_str() {
                            "mapped-ram" => self.is_mapped = true,
                            "x-ignore-shared" => {
                                return Err(unsupported("left the RAM in its own file"));
                            }
                            _ => {}
                        }
                    }
                }
                _ => return Err(unsupported("is newer than this program")),
            }
        }
        Ok(())
    }
}
