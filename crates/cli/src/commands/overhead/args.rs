use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use exoscope_overhead::study::Options;
use exoscope_overhead::{Measure, Mode, Workload};

use crate::args::{duration, frequency};
use crate::failure::Failure;

const LONGEST_TIME: Duration = Duration::from_secs(24 * 60 * 60);

const OF_A_STUDY: [&str; 17] = [
    "target",
    "via",
    "out",
    "modes",
    "monitor",
    "workloads",
    "time",
    "score",
    "cost",
    "rounds",
    "run_time",
    "lead_in",
    "timeout",
    "reboot",
    "no_trace",
    "cpu_hz",
    "note",
];

const AFTER_HELP: &str = "\
Modes:
  reattach      each second: attach, pause, list and detach
  poll          attach once, and list each second
  cache         list without a break, through a cache of 512 pages that is never flushed
  flush[:TIME]  the same, flushed after each list or at this interval
  watch[:TIME]  exoscope watch, at its default interval or at this one
  continuous    list without a break, through exoscope's library
Runs with no monitor are always made.

Workloads, which need these of Debian's packages in the guest:
  compress (gzip), render (tachyon), compile (gcc), web (nginx, apache2-utils),
  memory (mbw), wakeup (rt-tests, and root), echo

For example:
  exoscope overhead web-1 --via 'ssh root@web-1'
  exoscope overhead web-1 --via 'ssh web-1' --time 'build=make -B -C app' --modes watch,flush";

#[derive(clap::Args)]
#[command(after_help = AFTER_HELP, args_override_self = true)]
pub struct Args {
    /// A running guest: its name, qmp:SOCKET, libvirt:NAME, xen:NAME or pid:N
    #[arg(required_unless_present = "redraw")]
    pub target: Option<OsString>,

    /// A command that runs its last argument in the guest's shell, such as 'ssh root@web-1'
    #[arg(long, value_name = "COMMAND", value_parser = not_blank)]
    via: Option<String>,

    /// The folder for the results. A study that is there is resumed
    #[arg(long, value_name = "FOLDER", default_value = "overhead")]
    out: PathBuf,

    /// The modes to compare [default: all, with flush:10ms, flush:1s and watch:0]
    #[arg(long, alias = "mode", value_name = "MODE,...", value_delimiter = ',', value_parser = |text: &str| Mode::parse(text, time_or_zero))]
    modes: Vec<Mode>,

    /// Another mode: a command of this host's. If it ends, it is run again each second
    #[arg(long, value_name = "NAME=COMMAND", value_parser = named)]
    monitor: Vec<(String, String)>,

    /// The built-in workloads to run [default: all, unless you give your own]
    #[arg(long, alias = "workload", value_name = "NAME,...", value_delimiter = ',', value_parser = built_in, requires = "via")]
    workloads: Vec<Workload>,

    /// A workload to time. It runs through --via, or without that on this host
    #[arg(long, value_name = "NAME=COMMAND", value_parser = named)]
    time: Vec<(String, String)>,

    /// A workload whose last line has its score, of which more is better
    #[arg(long, value_name = "NAME=COMMAND", value_parser = named)]
    score: Vec<(String, String)>,

    /// A workload whose last line has its cost, of which less is better
    #[arg(long, value_name = "NAME=COMMAND", value_parser = named)]
    cost: Vec<(String, String)>,

    /// How often each workload runs under each mode. Four times as many halve an interval
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    rounds: u32,

    /// How long a run of a built-in workload takes
    #[arg(long, value_name = "TIME", default_value = "3s", value_parser = time)]
    run_time: Duration,

    /// How long the guest rests before each run, while its monitor settles
    #[arg(long, value_name = "TIME", default_value = "2500ms", value_parser = time_or_zero)]
    lead_in: Duration,

    /// When a run counts as hung [default: ten times its warm-up, and at least a minute]
    #[arg(long, value_name = "TIME", value_parser = time)]
    timeout: Option<Duration>,

    /// A command of this host's that reboots the guest. It is run at the end, once for each mode, to find stale answers
    #[arg(long, value_name = "COMMAND", value_parser = not_blank, requires = "via")]
    reboot: Option<String>,

    /// On Xen, make no traces
    #[arg(long)]
    no_trace: bool,

    /// On Xen, the host's rate, such as 2.1GHz [default: what /proc/cpuinfo says]
    #[arg(long, value_name = "RATE", value_parser = frequency)]
    cpu_hz: Option<f64>,

    /// Words for the top of the report
    #[arg(long, value_name = "TEXT")]
    note: Option<String>,

    /// Run nothing, and write the report again from the raw results in this folder
    #[arg(long, value_name = "FOLDER", conflicts_with_all = OF_A_STUDY)]
    pub redraw: Option<PathBuf>,

    /// How a study starts its monitors. It is no part of the interface.
    #[arg(long, hide = true)]
    pub as_monitor: Option<String>,
}

impl Args {
    pub fn options(self) -> Result<Options, Failure> {
        let mut workloads = self.workloads;
        for (commands, measure) in
            [(self.time, Measure::Time), (self.score, Measure::Score), (self.cost, Measure::Cost)]
        {
            workloads.extend(commands.into_iter().map(|(name, command)| Workload {
                name,
                measure,
                command: Some(command),
            }));
        }
        if workloads.is_empty() && self.via.is_none() {
            let hint = "say how to reach the guest, as in --via 'ssh root@web-1', or give a command with --time";
            return Err(Failure::new("there is no workload to run", hint));
        }
        let mut modes = if self.modes.is_empty() { Mode::defaults() } else { self.modes };
        modes.extend(self.monitor.into_iter().map(|(name, line)| Mode::Command { name, line }));
        Ok(Options {
            target: self.target.unwrap_or_default(),
            via: self.via,
            reboot: self.reboot,
            modes,
            workloads: if workloads.is_empty() { Workload::built_in() } else { workloads },
            rounds: self.rounds,
            run_time: self.run_time,
            lead_in: self.lead_in,
            timeout: self.timeout,
            traces: !self.no_trace,
            cpu_hz: self.cpu_hz,
            note: self.note,
            folder: self.out,
            // That is this very build, even if an upgrade has replaced its file.
            monitor_command: ["/proc/self/exe", "overhead", "--as-monitor"]
                .map(OsString::from)
                .into(),
        })
    }
}

fn time_or_zero(text: &str) -> Result<Duration, String> {
    Some(duration(text)?)
        .filter(|&time| time <= LONGEST_TIME)
        .ok_or_else(|| "it is longer than a day".into())
}

fn time(text: &str) -> Result<Duration, String> {
    Some(time_or_zero(text)?)
        .filter(|time| !time.is_zero())
        .ok_or_else(|| "it must be above zero".into())
}

fn not_blank(text: &str) -> Result<String, &'static str> {
    (!text.trim().is_empty()).then(|| text.into()).ok_or("it is empty")
}

fn named(text: &str) -> Result<(String, String), &'static str> {
    let parts = text.split_once('=').map(|(name, command)| (name.trim(), command.trim()));
    let parts = parts.filter(|(name, command)| !name.is_empty() && !command.is_empty());
    parts
        .map(|(name, command)| (name.into(), command.into()))
        .ok_or("give a name, an equals sign and a command, such as 'build=make -B'")
}

fn built_in(text: &str) -> Result<Workload, String> {
    let all = Workload::built_in();
    let found = all.iter().find(|workload| workload.name.eq_ignore_ascii_case(text.trim()));
    found.cloned().ok_or_else(|| {
        let names = Vec::from_iter(all.iter().map(|workload| workload.name.as_str())).join(", ");
        format!("the built-in workloads are {names}; give your own with --time, --score or --cost")
    })
}
