use std::ffi::OsString;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;
use std::{process, thread};

use exoscope::{Event, Watch, WatchOptions};

use crate::args;
use crate::failure::{Failure, Status};
use crate::output::record::Recorder;
use crate::output::{self, Format, diagnostics, escaped};

/// What a shell reports for a program that Ctrl-C ended.
const INTERRUPTED: i32 = 130;

/// Tells every watch to end.
struct Stop {
    is_set: Mutex<bool>,
    changed: Condvar,
}

static STOP: Stop = Stop { is_set: Mutex::new(false), changed: Condvar::new() };

impl Stop {
    /// Says whether it was set already.
    fn set(&self) -> bool {
        let was_set = std::mem::replace(
            &mut *self.is_set.lock().unwrap_or_else(PoisonError::into_inner),
            true,
        );
        self.changed.notify_all();
        was_set
    }

    /// Waits, and says whether it was set meanwhile.
    fn wait(&self, time: Duration) -> bool {
        let is_set = self.is_set.lock().unwrap_or_else(PoisonError::into_inner);
        *self
            .changed
            .wait_timeout_while(is_set, time, |is_set| !*is_set)
            .unwrap_or_else(PoisonError::into_inner)
            .0
    }
}

pub fn run(args: &args::Watch, format: Format) -> Result<Status, Failure> {
    let mut options = WatchOptions::default();
    options.interval = args.interval.unwrap_or(options.interval);
    options.boot_timeout = args.boot_timeout.unwrap_or(options.boot_timeout);
    options.checks = args.checks.options()?;
    options.checks.may_pause = args.registers;
    let (watches, status) = open_all(&args.targets, &options)?;

    // A second signal ends the program even if its output is blocked.
    let on_signal = || {
        if STOP.set() {
            process::exit(INTERRUPTED);
        }
    };
    ctrlc::set_handler(on_signal)
        .map_err(|error| Failure::new(format!("cannot catch signals: {error}"), "try again"))?;
    if let Some(duration) = args.duration {
        thread::spawn(move || STOP.wait(duration) || STOP.set());
    }
    let threads: Vec<_> = watches
        .into_iter()
        .map(|watch| thread::spawn(move || follow(watch, format).unwrap_or_else(Failure::report)))
        .collect();
    Ok(threads
        .into_iter()
        .map(|thread| thread.join().unwrap_or(Status::Error))
        .fold(status, Status::max))
}

/// A target that the user named must open. Among all the host's guests, one may fail alone.
fn open_all(targets: &[OsString], options: &WatchOptions) -> Result<(Vec<Watch>, Status), Failure> {
    if !targets.is_empty() {
        return Ok((
            targets.iter().map(|target| Watch::open(target, options)).collect::<Result<_, _>>()?,
            Status::Success,
        ));
    }
    let (vms, left_out) = super::host_guests()?;
    if vms.is_empty() {
        let hint = "name a target, or run `exoscope doctor`";
        return Err(Failure::new("no guest runs on this host", hint));
    }
    let mut status = left_out.map_or(Status::Success, |problem| Failure::from(problem).report());
    let open = |vm: &exoscope::Vm| {
        Watch::open(&vm.target, options)
            .map_err(|error| status = Failure::from(error).report())
            .ok()
    };
    let watches = vms.iter().filter_map(open).collect();
    Ok((watches, status))
}

fn follow(mut watch: Watch, format: Format) -> Result<Status, Failure> {
    // A guest can come back under another name or UUID.
    let recorder = |watch: &Watch| Recorder::new(format, watch.name(), watch.uuid());
    // With nobody to tell, no guest is worth watching.
    let print = |lines: &str| output::print(lines).inspect_err(|_| _ = STOP.set());
    let mut has_attached = false;
    while let Some(wait) = watch.until_next_sweep() {
        if STOP.wait(wait) {
            print(&recorder(&watch).detached("the watch was stopped"))?;
            break;
        }
        let events = match watch.sweep() {
            Ok(events) => events,
            Err(error) => {
                if has_attached {
                    print(&recorder(&watch).detached(error.cause()))?;
                }
                return Err(error.into());
            }
        };
        if events.is_empty() {
            continue;
        }
        let (recorder, mut lines) = (recorder(&watch), String::new());
        for event in &events {
            has_attached |= matches!(event, Event::Attached { .. });
            if let Event::Warning(message) = event {
                diagnostics::warning(&format!("{}: {message}", escaped(watch.name())));
            }
            lines.extend(recorder.line(event));
        }
        if !lines.is_empty() {
            print(&lines)?;
        }
    }
    Ok(Status::Success)
}
