use crate::args;
use crate::failure::{Failure, Status};
use crate::output::{self, Format, diagnostics, escaped};

pub fn run(args: &args::Check, format: Format) -> Result<Status, Failure> {
    let options = args.checks.options()?;
    super::on_guest(&args.target, |guest| {
        let report = guest.check_with(&options)?;
        diagnostics::warnings(&report.warnings);
        for (check, reason) in &report.incomplete {
            diagnostics::warning(&format!("{check} is incomplete: {reason}"));
        }
        if !report.findings.is_empty() {
            return super::print_findings(guest, report.findings, format);
        }
        if report.incomplete.is_empty() && report.completed.is_empty() {
            let cause =
                format!("none of the chosen checks applies to \"{}\"", escaped(guest.name()));
            return Err(Failure::new(cause, "`exoscope info` lists those that do"));
        }
        if !report.incomplete.is_empty() {
            return Err(Failure::new(
                format!(
                    "cannot check all of \"{}\", so it may not be clean",
                    escaped(guest.name())
                ),
                "see the warnings; damage that lasts, in a running guest or a whole dump, is itself suspect",
            ));
        }
        guest.ensure_whole()?;
        if format == Format::Table {
            let checks: Vec<String> = report.completed.iter().map(ToString::to_string).collect();
            output::print(&format!(
                "No findings in {} (checked: {})\n",
                escaped(guest.name()),
                checks.join(", ")
            ))?;
        }
        Ok(Status::Success)
    })
}
