mod args;

use std::io::{self, IsTerminal};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use exoscope_overhead::monitor;
use exoscope_overhead::report::Report;
use exoscope_overhead::study::{self, Ending, News, Options};
use indicatif::{ProgressBar, ProgressStyle};

pub use self::args::Args;
use crate::failure::{Failure, Status};
use crate::output::{self, Format, diagnostics, escaped, json, table, units};

const BAR: &str = "{bar:20} {percent:>3}% {wide_msg}";
const STEPS: u64 = 1000;
/// Where there is no terminal, progress is a line this often.
const BETWEEN_LINES: Duration = Duration::from_secs(15);

static IS_INTERRUPTED: AtomicBool = AtomicBool::new(false);

pub fn run(args: Args, format: Format) -> Result<Status, Failure> {
    if let Some(folder) = &args.redraw {
        return show(&Report::read(folder)?, folder, format);
    }
    if let Some((mode, target)) = args.as_monitor.as_ref().zip(args.target.as_ref()) {
        return Ok(monitor::serve(mode, target).map(|()| Status::Success)?);
    }
    let options = args.options()?;
    ctrlc::set_handler(|| IS_INTERRUPTED.store(true, Ordering::Relaxed))
        .map_err(|error| Failure::new(format!("cannot catch signals: {error}"), "try again"))?;
    let ending = conduct(&options)?;
    let report = Report::read(&options.folder);
    if ending == Ending::Complete {
        return show(&report?, &options.folder, format);
    }
    report.ok().map(|report| show(&report, &options.folder, format)).transpose()?;
    let folder = escaped(&options.folder.to_string_lossy());
    Err(Failure::new(
        format!("the study was interrupted; its results so far are in {folder}"),
        "the same command resumes it",
    ))
}

fn conduct(options: &Options) -> exoscope_overhead::Result<Ending> {
    // It draws on standard error, and only if that is a terminal.
    let bar = ProgressBar::new(STEPS)
        .with_style(ProgressStyle::with_template(BAR).expect("the template is valid"));
    let mut next_line = Instant::now();
    let ending = study::run(options, &IS_INTERRUPTED, &mut |news| match news {
        News::Note(message) => bar.suspend(|| diagnostics::note(message)),
        News::Warning(message) => bar.suspend(|| diagnostics::warning(message)),
        News::Progress { doing, done, left } => {
            let left =
                left.map(|left| format!("{} left: ", units::duration(left))).unwrap_or_default();
            if !io::stderr().is_terminal() && Instant::now() >= next_line {
                diagnostics::note(&format!("{:3.0}% {left}{doing}", 100.0 * done));
                next_line = Instant::now() + BETWEEN_LINES;
            }
            bar.set_position((done * STEPS as f64) as u64);
            bar.set_message(left + doing);
        }
    });
    bar.finish_and_clear();
    ending
}

fn show(report: &Report, folder: &Path, format: Format) -> Result<Status, Failure> {
    let page = report.write(folder)?;
    match format {
        Format::Json => json::print(report.rows())?,
        Format::Table => {
            output::print(
                &report.introduction().iter().map(|line| escaped(line) + "\n").collect::<String>(),
            )?;
            output::print(&report.tables().iter().map(table::titled).collect::<String>())?;
        }
    }
    diagnostics::warnings(&report.notes);
    diagnostics::note(&format!(
        "\nThe plots are in {}, with CSV and JSON Lines beside it.",
        escaped(&page.to_string_lossy())
    ));
    Ok(Status::Success)
}
