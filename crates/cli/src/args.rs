//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Parser, Subcommand};
use clap_complete::Shell;
use exoscope_service::config::Budget;
pub use exoscope_service::config::{duration, size};

use crate::breakpoint_args::BreakpointArgs;
use crate::check_args::{CheckArgs, ProfileArg};

const AFTER_HELP: &str = "\
Targets:
  NAME          a running guest, by name, UUID or Proxmox VMID
  qmp:SOCKET    the QEMU behind this QMP socket
  libvirt:NAME  a guest of libvirt's, where the name alone is ambiguous
  xen:NAME      a Xen domain, by name or id, from dom0
  pid:N         the QEMU with this process id
  PATH          a memory image, a dump, a saved guest, or a guest's RAM file

Exit status: 0 for success, 1 if `check` or `scan` has findings, 2 for an error.

Start with `exoscope vms`, then `exoscope ps NAME` and `exoscope watch NAME`.";

/// Detects intrusions in Linux guests from the host, with no agent, no profile and no pause
#[derive(Parser)]
#[command(name = "exoscope", version, after_help = AFTER_HELP)]
pub struct Args {
    /// Print JSON Lines: one object a line
    #[arg(long, global = true, overrides_with = "json")]
    pub json: bool,

    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// List this host's guests, and say which can be read
    Vms,
    /// Show a guest's kernel, paging and uptime, how they are known, and the checks that apply
    Info(Target),
    /// List a guest's processes, hidden ones too
    Ps(Ps),
    /// List a guest's kernel modules, hidden ones too
    Modules(Target),
    /// List the memory regions of a guest's processes
    Maps(Holders),
    /// List the open files of a guest's processes
    Files(Holders),
    /// List a guest's sockets, in every network namespace
    Sockets(Target),
    /// List a guest's ftrace, kprobe, tracepoint, BPF and live-patch hooks, with their owners
    Hooks(Target),
    /// Run every check once; exit with 1 if there are findings
    Check(Check),
    /// Report processes, modules and findings as they appear, until stopped
    Watch(Watch),
    /// Show guests, their findings and their processes, live; of this host or of a fleet
    Top(crate::commands::top::Args),
    /// Print what the service has recorded
    History(crate::commands::history::Args),
    /// Say whether the service could use a configuration, without running it
    CheckConfig(crate::commands::config::ConfigArg),
    /// Send a test finding through each sink of the service's configuration
    TestSinks(crate::commands::config::TestArgs),
    /// Report a guest's system calls as they happen, with breakpoints that it cannot read
    Trace(crate::commands::trace::Args),
    /// Scan a guest's files as they are used, and refuse those that match
    Guard(crate::commands::guard::Args),
    /// Run YARA rules over the memory of a guest's processes; exit with 1 if any matches
    Scan(crate::commands::scan::Args),
    /// Print a guest's kernel log
    Dmesg(Target),
    /// Write a guest's memory to an image that Volatility 3 opens, with a manifest
    Dump(crate::commands::dump::Args),
    /// Save a program, a memory region or a module as evidence
    Extract(crate::commands::extract::Args),
    /// Print a description of a guest's kernel, for Volatility 3 or LibVMI
    Profile(crate::commands::profile::Args),
    /// Measure what each way of monitoring costs a guest, and write a report
    Overhead(crate::commands::overhead::Args),
    /// Sum up a trace of Xen's for each domain, or compare two
    Xentrace(crate::commands::xentrace::Args),
    /// Say what this host lacks, and how to mend it
    Doctor,
    /// Print the completion script for a shell
    #[command(
        after_help = "For example: exoscope completions bash > /etc/bash_completion.d/exoscope"
    )]
    Completions {
        /// The shell that will read it
        shell: Shell,
    },
    /// Write a manual page for each command
    Manual {
        /// The folder to write them to
        #[arg(value_hint = clap::ValueHint::DirPath)]
        folder: PathBuf,
    },
}

#[derive(clap::Args)]
pub struct Target {
    /// A guest's name, qmp:SOCKET, libvirt:NAME, xen:NAME, pid:N, or the path of an image
    #[arg(value_hint = clap::ValueHint::FilePath)]
    pub target: OsString,

    #[command(flatten)]
    pub profile: ProfileArg,
}

#[derive(clap::Args)]
pub struct Ps {
    #[command(flatten)]
    pub target: Target,

    /// Show each process under its parent
    #[arg(long)]
    pub tree: bool,

    /// Show a row for each thread
    #[arg(long)]
    pub threads: bool,
}

#[derive(clap::Args)]
pub struct Holders {
    #[command(flatten)]
    pub target: Target,

    /// Only the process with this id, as `exoscope ps` shows it
    #[arg(long, value_name = "N")]
    pub pid: Option<u32>,
}

#[derive(clap::Args)]
pub struct Check {
    #[command(flatten)]
    pub target: Target,

    #[command(flatten)]
    pub checks: CheckArgs,
}

#[derive(clap::Args)]
#[command(mut_group("BreakpointArgs", |group| group.requires("exact")))]
pub struct Watch {
    /// Guests' names, qmp:SOCKET, libvirt:NAME, xen:NAME, pid:N, or paths [default: every guest of this host, now and later]
    #[arg(value_name = "TARGET", value_hint = clap::ValueHint::FilePath)]
    pub targets: Vec<OsString>,

    /// Run as the service, with the history, sinks, responses and metrics of this file
    #[arg(long, value_name = "FILE", value_hint = clap::ValueHint::FilePath)]
    #[arg(conflicts_with_all = ["interval", "boot_timeout", "CheckArgs", "profile", "registers", "exact", "budget"])]
    pub config: Option<PathBuf>,

    /// Keep within this share of one core, such as 5%, by slowing down for idle guests first
    #[arg(long, value_name = "SHARE", conflicts_with = "exact")]
    #[arg(value_parser = |text: &str| Budget::try_from(text.to_owned()))]
    pub budget: Option<Budget>,

    /// The time between sweeps, such as 10ms or 2s; 0 sweeps without a break [default: 50ms]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub interval: Option<Duration>,

    /// How long a guest may take to boot before the watch gives up [default: 60s]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub boot_timeout: Option<Duration>,

    /// Stop after this long
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub duration: Option<Duration>,

    #[command(flatten)]
    pub checks: CheckArgs,

    #[command(flatten)]
    pub profile: ProfileArg,

    /// Check registers on Xen too, where reading them pauses each vCPU for a moment
    #[arg(long)]
    pub registers: bool,

    /// Set breakpoints, so as to report every exec, exit and module load, however brief
    #[arg(long)]
    pub exact: bool,

    #[command(flatten)]
    pub breakpoints: BreakpointArgs,
}

pub fn frequency(text: &str) -> Result<f64, String> {
    let text = text.trim().to_ascii_lowercase();
    let text = text.strip_suffix("hz").unwrap_or(&text);
    let units = [("g", 1e9), ("m", 1e6), ("k", 1e3), ("", 1.0)];
    let rate = units.iter().find_map(|(unit, factor)| {
        Some(text.strip_suffix(unit)?.trim().parse::<f64>().ok()? * factor)
    });
    // `xl info` gives a bare number of megahertz, and no processor has so few hertz.
    let rate = rate.map(|rate| if (100.0..1e4).contains(&rate) { rate * 1e6 } else { rate });
    (rate.filter(|rate| (1e7..=1e11).contains(rate)))
        .ok_or_else(|| "give a processor's rate, such as 2.1GHz, 2100MHz or 2100000000".into())
}
