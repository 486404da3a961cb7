use std::ffi::OsString;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::process;
use std::sync::atomic::{AtomicBool, Ordering};

use exoscope::{Dump, DumpOptions, DumpProgress, DumpStage};
use indicatif::ProgressBar;
use serde_json::{Value, json};

use crate::failure::{Failure, Status};
use crate::output::{self, Format, diagnostics, escaped, json, units};

static IS_INTERRUPTED: AtomicBool = AtomicBool::new(false);

#[derive(clap::Args)]
pub struct Args {
    /// A guest's name, qmp:SOCKET, libvirt:NAME, xen:NAME, pid:N, or the path of an image
    #[arg(value_hint = clap::ValueHint::FilePath)]
    target: OsString,

    /// The image to write, which must not exist. The manifest is FILE.manifest.json
    #[arg(value_hint = clap::ValueHint::FilePath)]
    file: PathBuf,

    /// Hold the guest still during the copy, so that the image shows one moment
    #[arg(long)]
    pause: bool,
}

pub fn run(args: &Args, format: Format) -> Result<Status, Failure> {
    // A second signal ends the program even if the disk hangs. The guest resumes then too.
    let on_signal = || {
        if IS_INTERRUPTED.swap(true, Ordering::Relaxed) {
            process::exit(Status::Error.code().into());
        }
    };
    ctrlc::set_handler(on_signal)
        .map_err(|error| Failure::new(format!("cannot catch signals: {error}"), "try again"))?;

    let mut options = DumpOptions::default();
    options.pause = args.pause;
    let bar = diagnostics::progress_bar();
    let dump = exoscope::dump(&args.target, &args.file, &options, |progress| {
        show(&bar, progress);
        if IS_INTERRUPTED.load(Ordering::Relaxed) {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    });
    bar.finish_and_clear();
    let dump = dump?;
    diagnostics::warnings(&dump.warnings);
    let file = args.file.to_string_lossy();
    match format {
        Format::Json => json::print([as_json(&file, &dump)])?,
        Format::Table => output::print(&as_lines(&file, &dump))?,
    }
    Ok(Status::Success)
}

fn show(bar: &ProgressBar, progress: DumpProgress) {
    let stage = if progress.stage == DumpStage::Copying { "Copying" } else { "Hashing" };
    if bar.message() != stage {
        bar.set_length(progress.total);
        bar.reset();
        bar.set_message(stage);
    }
    bar.set_position(progress.done);
}

fn as_json(file: &str, dump: &Dump) -> Value {
    json!({
        "vm": dump.name,
        "uuid": dump.uuid,
        "file": file,
        "manifest": dump.manifest.to_string_lossy(),
        "sha256": dump.sha256,
        "size": dump.size,
        "stored_bytes": dump.stored_bytes,
        "memory_bytes": dump.memory_bytes,
        "unreadable_bytes": dump.unreadable_bytes,
        "started": json::time(dump.started),
        "finished": json::time(dump.finished),
        "paused": dump.paused,
        "pause_seconds": dump.pause.map(|pause| pause.as_secs_f64()),
    })
}

fn as_lines(file: &str, dump: &Dump) -> String {
    let state = match (dump.pause, dump.paused) {
        (Some(pause), _) => format!("paused for {:.2} s", pause.as_secs_f64()),
        (None, true) => "found paused".into(),
        (None, false) => "with no pause".into(),
    };
    format!(
        "Saved {} of {}, {state}, to {} ({} on disk)\nSHA-256   {}\nManifest  {}\n",
        units::bytes(dump.memory_bytes),
        escaped(&dump.name),
        escaped(file),
        units::bytes(dump.stored_bytes),
        dump.sha256,
        escaped(&dump.manifest.to_string_lossy()),
    )
}
