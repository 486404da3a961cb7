use std::path::{Path, PathBuf};

use exoscope::{CheckOptions, Exhibit, Extraction, Guest};
use serde_json::{Value, json};

use crate::args::Target;
use crate::failure::{Failure, Status};
use crate::output::{self, Format, diagnostics, escaped, json};

const PAGE_SIZE: u64 = 4096;
/// How many ranges of missing pages a warning names. JSON has them all.
const NAMED_RANGES: usize = 8;

#[derive(clap::Args)]
#[command(
    group = clap::ArgGroup::new("exhibit").required(true).args(["finding", "pid", "module"]),
    after_help = "For example: exoscope extract web-1 program.bin --pid 4121"
)]
pub struct Args {
    #[command(flatten)]
    target: Target,

    /// The file to write, which must not exist
    #[arg(value_hint = clap::ValueHint::FilePath)]
    file: PathBuf,

    /// Save what the finding with this id points at
    #[arg(long, value_name = "ID")]
    finding: Option<String>,

    /// Save this process's program, even if it was deleted or is a memfd
    #[arg(long, value_name = "N")]
    pid: Option<u32>,

    /// Save instead the process's region in which this address lies
    #[arg(long, value_name = "HEX", conflicts_with_all = ["finding", "module"], value_parser = address)]
    address: Option<u64>,

    /// Save instead the whole file that is mapped at that address
    #[arg(long, requires = "address", conflicts_with_all = ["finding", "module"])]
    mapped_file: bool,

    /// Save this module's memory, even if it is hidden
    #[arg(long, value_name = "NAME")]
    module: Option<String>,
}

fn address(text: &str) -> Result<u64, &'static str> {
    u64::from_str_radix(text.to_ascii_lowercase().trim_start_matches("0x"), 16)
        .map_err(|_| "give an address in hexadecimal, as `exoscope maps` shows it")
}

pub fn run(args: &Args, format: Format) -> Result<Status, Failure> {
    super::on_guest(&args.target, |guest| {
        let exhibit = choose(args, guest)?;
        let saved = guest.extract(&exhibit, &args.file)?;
        if !saved.missing.is_empty() {
            diagnostics::warning(&missing(&saved));
        }
        match format {
            Format::Json => json::print([as_json(&saved, &args.file, guest.name())])?,
            Format::Table => output::print(&as_lines(&saved, &args.file))?,
        }
        Ok(if saved.missing.is_empty() { Status::Success } else { Status::Partial })
    })
}

fn choose(args: &Args, guest: &mut Guest) -> Result<Exhibit, Failure> {
    const BY_HAND: &str = "name what to save with --pid, --address or --module";
    Ok(match (args.pid, args.address, &args.module) {
        (Some(pid), None, _) => Exhibit::Program(pid),
        (Some(pid), Some(at), _) if args.mapped_file => Exhibit::MappedFile(pid, at),
        (Some(pid), Some(at), _) => Exhibit::Region(pid, at),
        (None, _, Some(name)) => Exhibit::Module(name.as_str().into()),
        (None, _, None) => {
            let (id, mut options) =
                (args.finding.as_deref().unwrap_or_default(), CheckOptions::default());
            options.max_findings = 0;
            let report = guest.check_with(&options)?;
            let finding =
                report.findings.iter().find(|finding| finding.id.eq_ignore_ascii_case(id));
            let finding = finding.ok_or_else(|| {
                for (check, reason) in &report.incomplete {
                    diagnostics::warning(&format!("{check} is incomplete: {reason}"));
                }
                let message =
                    format!("\"{}\" has no finding {} now", escaped(guest.name()), escaped(id));
                Failure::new(
                    message,
                    format!("it may have ended, or only a watch can see it; {BY_HAND}"),
                )
            })?;
            let message =
                format!("finding {}, of {}, points at nothing to save", finding.id, finding.check);
            Exhibit::of(finding).ok_or_else(|| Failure::new(message, BY_HAND))?
        }
    })
}

fn missing_pages(saved: &Extraction) -> u64 {
    saved.missing.iter().map(|range| (range.end - range.start).div_ceil(PAGE_SIZE)).sum()
}

fn missing_ranges(saved: &Extraction) -> Vec<String> {
    saved.missing.iter().map(|range| format!("{:#x}-{:#x}", range.start, range.end)).collect()
}

fn missing(saved: &Extraction) -> String {
    let mut ranges = missing_ranges(saved);
    if ranges.len() > NAMED_RANGES {
        ranges.splice(NAMED_RANGES.., ["and more, which --json lists".into()]);
    }
    let (count, total) = (missing_pages(saved), saved.size.div_ceil(PAGE_SIZE));
    format!(
        "{count} of {total} pages were not in memory, and are zeros in the file: {}",
        ranges.join(", ")
    )
}

fn as_json(saved: &Extraction, file: &Path, vm: &str) -> Value {
    let mut row = json!({
        "file": file.to_string_lossy(),
        "vm": vm,
        "description": saved.description,
        "size": saved.size,
        "sha256": hex::encode(saved.sha256),
        "missing_pages": missing_pages(saved),
        "missing": missing_ranges(saved),
    });
    row["parts"] = parts(saved).collect();
    row
}

fn parts(saved: &Extraction) -> impl Iterator<Item = String> {
    saved.parts.iter().map(|part| {
        format!(
            "{} {:#x}-{:#x} {:#x}",
            part.name,
            part.offset,
            part.offset + part.size,
            part.address
        )
    })
}

fn as_lines(saved: &Extraction, file: &Path) -> String {
    let file = escaped(&file.to_string_lossy());
    let parts: String = parts(saved).map(|part| format!("part     {part}\n")).collect();
    format!(
        "Saved {}\nfile     {file}\nsize     {} bytes\nsha256   {}\nmissing  {} pages\n{parts}",
        saved.description,
        saved.size,
        hex::encode(saved.sha256),
        missing_pages(saved)
    )
}
