use std::ffi::OsString;
use std::thread;

use exoscope::{Event, Watch, WatchOptions};

use crate::args;
use crate::failure::{Failure, Status};
use crate::output::record::Recorder;
use crate::output::{self, Format};
use crate::stop::{self, STOP};

pub fn run(args: &args::Watch, format: Format) -> Result<Status, Failure> {
    // Breakpoints need the rights that the service's workers give up.
    if args.config.is_some() || args.budget.is_some() || args.targets.is_empty() && !args.exact {
        return super::service::run(args, format);
    }
    let mut options = WatchOptions::default();
    options.interval = args.interval.unwrap_or(options.interval);
    options.boot_timeout = args.boot_timeout.unwrap_or(options.boot_timeout);
    options.checks = args.checks.options()?;
    options.profile = args.profile.open()?;
    options.checks.may_pause = args.registers;
    if args.exact {
        options.exact = Some(args.breakpoints.options());
        stop::refuse_suspension();
    }
    let (watches, status) = open_all(&args.targets, &options)?;

    stop::on_signal()?;
    stop::after(args.duration);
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
        let is_stopped = STOP.wait(wait) || watch.setup().is_some() && output::is_closed();
        let events = match if is_stopped { watch.remove_breakpoints() } else { watch.sweep() } {
            Ok(events) => events,
            Err(error) => {
                if has_attached {
                    print(&recorder(&watch).detached(error.cause()))?;
                }
                return Err(error.into());
            }
        };
        if events.is_empty() && !is_stopped {
            continue;
        }
        let (recorder, mut lines) = (recorder(&watch), String::new());
        for event in &events {
            has_attached |= matches!(event, Event::Attached { .. });
            lines.extend(recorder.report(event, watch.setup()));
        }
        if is_stopped {
            print(&(lines + &recorder.detached("the watch was stopped")))?;
            break;
        }
        if !lines.is_empty() {
            print(&lines)?;
        }
    }
    Ok(Status::Success)
}
