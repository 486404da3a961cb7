//! A file for each command.

pub mod check;
pub mod config;
pub mod dmesg;
pub mod doctor;
pub mod dump;
pub mod extract;
pub mod files;
pub mod guard;
pub mod history;
pub mod hooks;
pub mod info;
pub mod maps;
pub mod modules;
pub mod overhead;
pub mod profile;
pub mod ps;
pub mod scan;
pub mod service;
pub mod sockets;
pub mod top;
pub mod trace;
pub mod vms;
pub mod watch;
pub mod xentrace;

use std::path::Path;

use clap::CommandFactory;
use clap_complete::Shell;
use exoscope::{Event, Finding, Guest, Listing, OpenOptions, Vm};
use serde_json::Value;

use crate::args::{Args, Target};
use crate::failure::{Failure, Status};
use crate::output::record::Recorder;
use crate::output::table::{self, Column};
use crate::output::{self, Format, diagnostics, json};

pub fn completions(shell: Shell) -> Result<Status, Failure> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Args::command(), "exoscope", &mut script);
    output::print(&String::from_utf8_lossy(&script))?;
    Ok(Status::Success)
}

pub fn manual(folder: &Path) -> Result<Status, Failure> {
    let command = Args::command().disable_help_subcommand(true);
    clap_mangen::generate_to(command, folder).map(|()| Status::Success).map_err(|error| {
        let folder = output::escaped(&folder.to_string_lossy());
        Failure::new(
            format!("cannot write to \"{folder}\": {error}"),
            "give a folder of your own that exists",
        )
    })
}

/// This host's guests, and why Xen's are left out if they are. That is an error if none is left.
fn host_guests() -> Result<(Vec<Vm>, Option<exoscope::Error>), Failure> {
    let vms = exoscope::vms();
    if vms.iter().any(|vm| vm.hypervisor == "xen") {
        return Ok((vms, None));
    }
    match exoscope::xen().filter(|xen| xen.is_dom0).and_then(|xen| xen.problem) {
        Some(problem) if vms.is_empty() => Err(problem.into()),
        problem => Ok((vms, problem)),
    }
}

/// Runs a command on a guest. One whose image is cut off gives what it can, and fails unless that is all.
fn on_guest(
    target: &Target,
    command: impl FnOnce(&mut Guest) -> Result<Status, Failure>,
) -> Result<Status, Failure> {
    let mut options = OpenOptions::default();
    options.profile = target.profile.open()?;
    let bar = diagnostics::progress_bar();
    let guest = Guest::open_with(&target.target, &options, |done, total| {
        bar.set_message("Reading");
        bar.set_length(total);
        bar.set_position(done);
    });
    bar.finish_and_clear();
    let mut guest = guest?;
    diagnostics::warnings(guest.warnings());
    match (command(&mut guest), guest.ensure_whole()) {
        (Ok(status @ (Status::Success | Status::Findings)), Err(error)) => {
            diagnostics::warning(error.cause());
            Ok(status)
        }
        (Err(Failure::ClosedPipe), _) => Err(Failure::ClosedPipe),
        (_, Err(error)) => Err(error.into()),
        (outcome, Ok(())) => outcome,
    }
}

fn print_findings(
    guest: &Guest,
    findings: Vec<Finding>,
    format: Format,
) -> Result<Status, Failure> {
    let recorder = Recorder::new(format, guest.name(), guest.uuid());
    let line = |finding| recorder.report(&Event::Finding(finding), None);
    let lines: String = findings.into_iter().filter_map(line).collect();
    // A reader that leaves early must not turn findings into success.
    match output::print(&lines).map_err(Failure::from) {
        Ok(()) | Err(Failure::ClosedPipe) => Ok(Status::Findings),
        Err(failure) => Err(failure),
    }
}

/// Prints a listing as JSON Lines or as a table, and then its warnings.
fn print_listing<T>(
    listing: &Listing<T>,
    format: Format,
    as_json: impl Fn(&T) -> Value,
    columns: &[Column],
    cells: impl Fn(&T) -> Vec<String>,
) -> Result<Status, Failure> {
    let rows = listing.rows.iter();
    match format {
        Format::Json => json::print(rows.map(as_json))?,
        Format::Table => table::print(columns, &rows.map(cells).collect::<Vec<_>>())?,
    }
    Ok(warn_of_gaps(&listing.warnings))
}

fn warn_of_gaps(warnings: &[String]) -> Status {
    diagnostics::warnings(warnings);
    if warnings.is_empty() { Status::Success } else { Status::Partial }
}
