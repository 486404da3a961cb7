use std::io;
use std::time::Duration;

use clap::ArgGroup;
use exoscope::{Breakpoints, Event, Setup, Site, Trace, TraceEvent, TraceOptions};

use crate::args::{Target, duration};
use crate::breakpoint_args::BreakpointArgs;
use crate::failure::{Failure, Status};
use crate::output::record::Recorder;
use crate::output::{self, Format, diagnostics};
use crate::stop::{self, STOP};

const AFTER_HELP: &str = "\
Groups of system calls: %file, %desc, %process, %network, %signal, %memory, %creds, %module, %all.

Examples:
  exoscope trace web-1 --syscall execve
  exoscope trace web-1 --syscall %file --name nginx --results
  exoscope trace web-1 --function commit_creds
  exoscope trace web-1 --pid 812 --address 0x401136";

#[derive(clap::Args)]
#[command(after_help = AFTER_HELP, group = ArgGroup::new("what").required(true).multiple(true))]
pub struct Args {
    #[command(flatten)]
    target: Target,

    /// System calls, by name or by group, 32-bit ones included
    #[arg(long, value_name = "NAME", num_args = 1.., value_delimiter = ',', group = "what")]
    syscall: Vec<String>,

    /// Functions of the kernel or of a module
    #[arg(long, value_name = "NAME", num_args = 1.., value_delimiter = ',', group = "what")]
    function: Vec<String>,

    /// Instructions, in hexadecimal: the kernel's, or those of each process that --pid names
    #[arg(long, num_args = 1.., value_delimiter = ',', value_parser = address, group = "what")]
    address: Vec<u64>,

    /// Only these processes, as `exoscope ps` shows them
    #[arg(long, value_name = "N", value_delimiter = ',')]
    pid: Vec<u32>,

    /// Only threads of this name
    #[arg(long)]
    name: Vec<String>,

    /// Only these real users, by their numbers in the guest
    #[arg(long, alias = "uid", value_name = "UID", value_delimiter = ',', value_parser = user)]
    user: Vec<u32>,

    /// Report each call when it returns, with its result
    #[arg(long)]
    results: bool,

    /// Stop this long after the breakpoints are set
    #[arg(long, value_name = "TIME", value_parser = duration)]
    duration: Option<Duration>,

    /// Only remove the breakpoints of a tracer that was killed together with its guardian
    #[arg(long, group = "what", conflicts_with_all = ["syscall", "function", "address"])]
    clean_up: bool,

    #[command(flatten)]
    breakpoints: BreakpointArgs,
}

fn address(text: &str) -> Result<u64, &'static str> {
    let text = text.trim().to_ascii_lowercase();
    u64::from_str_radix(text.trim_start_matches("0x"), 16)
        .map_err(|_| "give it in hexadecimal, such as 0x401136")
}

fn user(text: &str) -> Result<u32, &'static str> {
    match text.trim() {
        "root" => Ok(0),
        number => number
            .parse()
            .map_err(|_| "give root or a number, as `id -u NAME` prints it in the guest"),
    }
}

impl Args {
    fn options(&self) -> TraceOptions {
        let mut options = TraceOptions::default();
        options.syscalls.clone_from(&self.syscall);
        options.sites.extend(self.function.iter().map(|name| Site::Function(name.trim().into())));
        for &address in &self.address {
            if (address as i64) < 0 || self.pid.is_empty() {
                options.sites.push(Site::Kernel(address));
            } else {
                options.sites.extend(self.pid.iter().map(|&pid| Site::Process { pid, address }));
            }
        }
        let filter = &mut options.filter;
        (filter.pids, filter.names, filter.uids) =
            (self.pid.clone(), self.name.clone(), self.user.clone());
        (options.results, options.breakpoints) = (self.results, self.breakpoints.options());
        options
    }
}

pub fn run(args: &Args, format: Format) -> Result<Status, Failure> {
    let (target, mut options) = (&args.target.target, args.options());
    options.breakpoints.profile = args.target.profile.open()?;
    if args.clean_up {
        let had_any = Breakpoints::clean_up(target, &options.breakpoints)?;
        diagnostics::note(if had_any {
            "The breakpoints are removed."
        } else {
            "No breakpoint was left in it."
        });
        return Ok(Status::Success);
    }
    stop::refuse_suspension();
    let mut trace = Trace::open(target, &options)?;
    stop::on_signal()?;
    let (mut has_attached, mut outcome) = (false, Ok(Status::Success));
    loop {
        let Some(wait) = trace.until_next_poll() else { return Ok(Status::Success) };
        if STOP.wait(wait) || output::is_closed() {
            break;
        }
        let events = match trace.poll() {
            Ok(events) => events,
            Err(error) if !has_attached => return Err(error.into()),
            Err(error) => {
                outcome = Err(error);
                break;
            }
        };
        if events.iter().any(|event| matches!(event, TraceEvent::Guest(Event::Attached { .. })))
            && !has_attached
        {
            has_attached = true;
            stop::after(args.duration);
        }
        if !events.is_empty() {
            print(&Recorder::new(format, trace.name(), trace.uuid()), &events, trace.setup())?;
        }
    }
    let recorder = Recorder::new(format, trace.name(), trace.uuid());
    print(&recorder, &trace.stop()?, None)?;
    output::print(
        &recorder.detached(
            outcome.as_ref().err().map_or("the trace was stopped", exoscope::Error::cause),
        ),
    )?;
    Ok(outcome?)
}

fn print(recorder: &Recorder, events: &[TraceEvent], setup: Option<&Setup>) -> io::Result<()> {
    let line = |event: &TraceEvent| match event {
        TraceEvent::Call(call) => Some(recorder.call(call)),
        TraceEvent::Dropped(count) => Some(recorder.dropped(*count, "calls")),
        TraceEvent::Guest(event) => recorder.report(event, setup),
        _ => None,
    };
    output::print(&events.iter().filter_map(line).collect::<String>())
}
