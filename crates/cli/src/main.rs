//! The `exoscope` command.

mod args;
mod breakpoint_args;
mod check_args;
mod commands;
mod failure;
mod output;
mod stop;

use std::process::ExitCode;

use clap::Parser;

use crate::args::{Args, Command};
use crate::failure::{Failure, Status};
use crate::output::Format;

fn main() -> ExitCode {
    if std::env::args_os().skip(1).eq([exoscope_service::WORKER_ARGUMENT]) {
        return commands::service::work().unwrap_or_else(Failure::report).into();
    }
    let args = Args::parse();
    let format = if args.json { Format::Json } else { Format::Table };
    run(args.command, format).unwrap_or_else(Failure::report).into()
}

fn run(command: Command, format: Format) -> Result<Status, Failure> {
    match command {
        Command::Vms => commands::vms::run(format),
        Command::Info(target) => commands::info::run(&target, format),
        Command::Ps(args) => commands::ps::run(&args, format),
        Command::Modules(target) => commands::modules::run(&target, format),
        Command::Maps(args) => commands::maps::run(&args, format),
        Command::Files(args) => commands::files::run(&args, format),
        Command::Sockets(target) => commands::sockets::run(&target, format),
        Command::Hooks(target) => commands::hooks::run(&target, format),
        Command::Check(args) => commands::check::run(&args, format),
        Command::Watch(args) => commands::watch::run(&args, format),
        Command::Top(args) => commands::top::run(&args, format),
        Command::History(args) => commands::history::run(&args, format),
        Command::CheckConfig(args) => commands::config::check(&args, format),
        Command::TestSinks(args) => commands::config::test_sinks(&args, format),
        Command::Trace(args) => commands::trace::run(&args, format),
        Command::Guard(args) => commands::guard::run(&args, format),
        Command::Scan(args) => commands::scan::run(&args, format),
        Command::Dmesg(target) => commands::dmesg::run(&target, format),
        Command::Dump(args) => commands::dump::run(&args, format),
        Command::Extract(args) => commands::extract::run(&args, format),
        Command::Profile(args) => commands::profile::run(&args, format),
        Command::Overhead(args) => commands::overhead::run(args, format),
        Command::Xentrace(args) => commands::xentrace::run(&args, format),
        Command::Doctor => commands::doctor::run(format),
        Command::Completions { shell } => commands::completions(shell),
        Command::Manual { folder } => commands::manual(&folder),
    }
}
