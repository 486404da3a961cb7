//! The `exoscope-ooh` command.

mod serve;
mod watch;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Result, anyhow, ensure};
use clap::Parser;
use exoscope_ooh::{Method, Options};

/// Tracks which pages of a process change, inside a guest or on any Linux
#[derive(Parser)]
#[command(name = "exoscope-ooh", version)]
enum Command {
    /// Say which methods work here, and which is chosen
    Methods {
        /// Try them on this process, and not on the command itself
        pid: Option<u32>,
    },
    /// Print how many pages of a process change in each interval
    Watch(watch::Args),
    /// In dom0: let the named guests use Xen's log of their dirty frames, for the method spml
    Serve(serve::Args),
    /// Stop tracking a process for CRIU; its next checkpoint is a full one
    Forget {
        /// The process
        pid: u32,
    },
    /// What libooh starts to track a process between checkpoints
    #[command(hide = true)]
    Keep { pid: u32 },
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Methods { pid } => methods(pid),
        Command::Watch(args) => watch::run(&args),
        Command::Serve(args) => serve::run(&args),
        Command::Forget { pid } => forget(pid),
        Command::Keep { pid } => ooh::keeper::keep(pid),
    };
    let is_closed_pipe = |error: &anyhow::Error| {
        error
            .downcast_ref::<io::Error>()
            .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
    };
    match outcome {
        Err(error) if !is_closed_pipe(&error) => {
            let _ = writeln!(io::stderr(), "error: {error:#}");
            ExitCode::from(2)
        }
        _ => ExitCode::SUCCESS,
    }
}

fn methods(pid: Option<u32>) -> Result<()> {
    let options = pid.into_iter().fold(Options::new(), Options::pid);
    let chosen = options.start().map(|tracker| tracker.method());
    for &method in Method::ALL {
        let verdict = match options.clone().method(method).start() {
            Ok(_) if chosen.as_ref().is_ok_and(|&chosen| chosen == method) => {
                "works, and is chosen".into()
            }
            Ok(_) => "works".into(),
            Err(error) => format!("no: {error}"),
        };
        writeln!(io::stdout(), "{method:14}{verdict}")?;
    }
    Ok(chosen.map(drop)?)
}

fn forget(pid: u32) -> Result<()> {
    let had_keeper = ooh::keeper::forget(pid).map_err(|failure| anyhow!(failure.message))?;
    ensure!(had_keeper, "no checkpoint of this user's tracks process {pid}");
    Ok(())
}
