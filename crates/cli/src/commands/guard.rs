use std::ffi::OsString;
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use clap::{ArgGroup, ValueEnum};
use exoscope::{Event, Guard, GuardEvent, GuardOptions, Hold, OpenFilter, Scanner, ScannerOptions};

use crate::args::{duration, size};
use crate::breakpoint_args::BreakpointArgs;
use crate::failure::{Failure, Status};
use crate::output::record::Recorder;
use crate::output::{self, Format, diagnostics};
use crate::stop::{self, STOP};

const AFTER_HELP: &str = "\
SIGHUP compiles the rules again, and forgets every verdict.

Examples:
  exoscope guard web-1 --yara rules.yar
  exoscope guard web-1 web-2 --clamd /run/clamav/clamd.ctl --deny
  exoscope guard web-1 --yara rules/ --deny --every-open --path /srv --extension php,sh";

#[derive(clap::Args)]
#[command(after_help = AFTER_HELP, group = ArgGroup::new("engine").required(true).multiple(true))]
pub struct Args {
    /// Guests' names, qmp:SOCKET, libvirt:NAME, xen:NAME or pid:N
    #[arg(value_name = "TARGET", required = true)]
    targets: Vec<OsString>,

    /// A file of YARA rules, or a folder of them; repeat it for more
    #[arg(long, value_name = "FILE", group = "engine")]
    yara: Vec<PathBuf>,

    /// The Unix socket of ClamAV's daemon
    #[arg(long, value_name = "SOCKET", group = "engine")]
    clamd: Option<PathBuf>,

    /// Refuse a file that matches, with a permission error [default: only report it]
    #[arg(long)]
    deny: bool,

    /// Scan every file that is opened for reading [default: programs, scripts, libraries and modules]
    #[arg(long)]
    every_open: bool,

    /// Of those opens, only the ones beneath this folder of the guest's
    #[arg(long, value_name = "PATH", requires = "every_open", value_parser = absolute)]
    path: Vec<String>,

    /// None beneath this folder
    #[arg(long, value_name = "PATH", requires = "every_open", value_parser = absolute)]
    exclude: Vec<String>,

    /// Only those whose names have these endings, such as php,sh
    #[arg(long, value_name = "LIST", requires = "every_open", value_delimiter = ',', value_parser = extension)]
    extension: Vec<String>,

    /// Only those up to this size, such as 10M
    #[arg(long, value_name = "SIZE", requires = "every_open", value_parser = size)]
    max_size: Option<u64>,

    /// Whether --deny lets a file be used (open) or not (closed), if it cannot be scanned [default: open]
    #[arg(long, value_name = "HOW", ignore_case = true, requires = "deny")]
    fail: Option<Fail>,

    /// A larger file counts as one that cannot be scanned [default: 512M]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    size_limit: Option<u64>,

    /// So does one that takes longer [default: 30s]
    #[arg(long, value_name = "TIME", value_parser = timeout)]
    timeout: Option<Duration>,

    /// What waits for a verdict
    #[arg(long, value_name = "WHAT", ignore_case = true, default_value = "thread")]
    hold: Waiter,

    /// How many files are scanned at once [default: one for each processor, from 4 to 16]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=256))]
    threads: Option<u16>,

    /// Stop this long after the breakpoints are set
    #[arg(long, value_name = "TIME", value_parser = duration)]
    duration: Option<Duration>,

    #[command(flatten)]
    profile: crate::check_args::ProfileArg,

    #[command(flatten)]
    breakpoints: BreakpointArgs,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Fail {
    Open,
    Closed,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Waiter {
    Thread,
    Guest,
}

fn absolute(text: &str) -> Result<String, &'static str> {
    (text.starts_with('/')
        && !text.contains('*')
        && !text.split('/').any(|name| name == "." || name == ".."))
    .then(|| text.into())
    .ok_or("give a folder's whole path in the guest, with no pattern, such as /srv/www")
}

fn extension(text: &str) -> Result<String, &'static str> {
    let text = text.trim().trim_start_matches(['*', '.']);
    (!text.is_empty() && !text.contains(['*', '/', ' ', ';']))
        .then(|| text.into())
        .ok_or("give endings with commas between them, such as php,sh")
}

fn timeout(text: &str) -> Result<Duration, String> {
    Some(duration(text)?)
        .filter(|time| (Duration::from_millis(1)..=Duration::from_secs(3600)).contains(time))
        .ok_or_else(|| "give a time from 1ms to 1h".into())
}

impl Args {
    fn engines(&self) -> ScannerOptions {
        let mut engines = ScannerOptions::default();
        (engines.yara, engines.clamd) = (self.yara.clone(), self.clamd.clone());
        engines.threads = self.threads.map_or(engines.threads, usize::from);
        engines
    }

    fn options(&self) -> GuardOptions {
        let (mut options, mut filter) = (GuardOptions::default(), OpenFilter::default());
        (filter.paths, filter.excluded_paths) = (self.path.clone(), self.exclude.clone());
        (filter.extensions, filter.max_size) = (self.extension.clone(), self.max_size);
        let policy = &mut options.policy;
        (policy.deny, policy.fail_closed) = (self.deny, self.fail == Some(Fail::Closed));
        policy.opens = self.every_open.then_some(filter);
        policy.size_limit = self.size_limit.unwrap_or(policy.size_limit);
        policy.timeout = self.timeout.unwrap_or(policy.timeout);
        policy.hold = if self.hold == Waiter::Guest { Hold::Guest } else { Hold::Thread };
        options.breakpoints = self.breakpoints.options();
        options
    }
}

pub fn run(args: &Args, format: Format) -> Result<Status, Failure> {
    let mut options = args.options();
    options.breakpoints.profile = args.profile.open()?;
    if args.targets.len() > 1 && options.breakpoints.gdb.is_some() {
        return Err(Failure::new(
            "a stub belongs to one guest",
            "leave --gdb out, or name one target",
        ));
    }
    stop::refuse_suspension();
    let hang_ups = stop::HangUps::catch();
    let scanner = Scanner::new(&args.engines())?;
    let open = |target| Guard::open(target, &scanner, &options);
    let guards: Vec<Guard> = args.targets.iter().map(open).collect::<Result<_, _>>()?;
    stop::on_signal()?;
    hang_ups.on_each(move || match scanner.reload() {
        Ok(()) => diagnostics::note("The rules are reloaded."),
        Err(error) => diagnostics::warning(&format!("{error}; the old rules stay in force")),
    });
    let duration = args.duration;
    let start = |guard| {
        thread::spawn(move || follow(guard, duration, format).unwrap_or_else(Failure::report))
    };
    let threads: Vec<_> = guards.into_iter().map(start).collect();
    Ok(threads
        .into_iter()
        .map(|thread| thread.join().unwrap_or(Status::Error))
        .fold(Status::Success, Status::max))
}

fn follow(mut guard: Guard, duration: Option<Duration>, format: Format) -> Result<Status, Failure> {
    // With nobody to tell, no guest is worth guarding.
    let print = |lines: String| output::print(&lines).inspect_err(|_| _ = STOP.set());
    let lines = |guard: &Guard, events: &[GuardEvent]| -> String {
        let recorder = Recorder::new(format, guard.name(), guard.uuid());
        let line = |event: &GuardEvent| match event {
            GuardEvent::Guest(Event::Detached { reason, .. }) => {
                Some(recorder.totals(&guard.counts()) + &recorder.detached(reason))
            }
            GuardEvent::Guest(event) => recorder.report(event, guard.setup()),
            GuardEvent::Unscanned(unscanned) => Some(recorder.unscanned(unscanned)),
            GuardEvent::Dropped(count) => Some(recorder.dropped(*count, "records")),
            _ => None,
        };
        events.iter().filter_map(line).collect()
    };
    let (mut has_attached, mut outcome) = (false, Ok(Status::Success));
    loop {
        let Some(wait) = guard.until_next_poll() else { return Ok(Status::Success) };
        if STOP.wait(wait) || output::is_closed() {
            break;
        }
        match guard.poll() {
            Ok(events) if events.is_empty() => {}
            Ok(events) => {
                if guard.setup().is_some() && !std::mem::replace(&mut has_attached, true) {
                    stop::after(duration);
                }
                if let Err(error) = print(lines(&guard, &events))
                    && !output::is_closed()
                {
                    return Err(error.into());
                }
            }
            Err(error) if !has_attached => return Err(error.into()),
            Err(error) => {
                outcome = Err(error);
                break;
            }
        }
    }
    if output::is_closed() {
        diagnostics::warning("the output is closed, so the guard ends");
    }
    let (events, recorder) = (guard.stop()?, Recorder::new(format, guard.name(), guard.uuid()));
    let reason = outcome.as_ref().err().map_or("the guard was stopped", exoscope::Error::cause);
    print(lines(&guard, &events) + &recorder.totals(&guard.counts()) + &recorder.detached(reason))?;
    Ok(outcome?)
}
