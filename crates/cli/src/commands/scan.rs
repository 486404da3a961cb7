use std::path::PathBuf;

use exoscope::Rules;

use crate::args::Holders;
use crate::failure::{Failure, Status};
use crate::output::{self, Format, diagnostics, escaped};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    holders: Holders,

    /// A file of YARA rules, or a folder of them; repeat it for more
    #[arg(long, value_name = "FILE", required = true)]
    yara: Vec<PathBuf>,
}

pub fn run(args: &Args, format: Format) -> Result<Status, Failure> {
    let rules = Rules::load(&args.yara)?;
    super::on_guest(&args.holders.target, |guest| {
        let (scan, name) = (guest.scan(&rules, args.holders.pid)?, escaped(guest.name()));
        diagnostics::warnings(&scan.warnings);
        if !scan.findings.is_empty() {
            return super::print_findings(guest, scan.findings, format);
        }
        if scan.processes == 0 {
            let cause = format!("there is no process with memory of its own to scan in \"{name}\"");
            return Err(Failure::new(
                cause,
                "a kernel thread has none; `exoscope ps` lists the others",
            ));
        }
        if scan.incomplete > 0 {
            let cause = format!("cannot scan all of \"{name}\", so it may not be clean");
            return Err(Failure::new(cause, "see the warnings; try again, or scan a dump"));
        }
        guest.ensure_whole()?;
        if format == Format::Table {
            let (rules, processes) = (rules.count(), scan.processes);
            output::print(&format!(
                "No findings in {name} (rules: {rules}, processes: {processes})\n"
            ))?;
        }
        Ok(Status::Success)
    })
}
