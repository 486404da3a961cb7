//! `exoscope-ooh watch`.

use std::io::{self, Write};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::Result;
use exoscope_ooh::{ErrorKind, Method, Options};
use serde_json::json;

#[derive(clap::Args)]
pub struct Args {
    /// The process
    pid: u32,
    /// soft-dirty, userfaultfd, pagemap-scan, spml or epml [default: $OOH_METHOD, or the best at hand]
    #[arg(long)]
    method: Option<Method>,
    /// Seconds between collections
    #[arg(long, default_value = "1", value_parser = seconds)]
    interval: Duration,
    /// End after so many collections [default: when the process ends, or at Ctrl-C]
    #[arg(long)]
    count: Option<u64>,
    /// Print a JSON object for each collection, with its ranges
    #[arg(long)]
    json: bool,
}

fn seconds(text: &str) -> Result<Duration, String> {
    let time = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    time.ok_or_else(|| "give a number of seconds, such as 0.5".into())
}

pub fn run(args: &Args) -> Result<()> {
    let (stop, stopped) = mpsc::channel();
    ctrlc::set_handler(move || stop.send(()).unwrap_or_default())?;
    let mut tracker =
        args.method.into_iter().fold(Options::new().pid(args.pid), Options::method).start()?;
    let method = tracker.method();
    for _ in 0..args.count.unwrap_or(u64::MAX) {
        if stopped.recv_timeout(args.interval).is_ok() {
            break;
        }
        let changes = match tracker.collect() {
            Err(ended) if ended.kind() == ErrorKind::Ended && args.count.is_none() => {
                return Ok(writeln!(io::stderr(), "{ended}")?);
            }
            changes => changes?,
        };
        let (pages, lapse) = (changes.pages(), changes.lapse().map(|lapse| lapse.to_string()));
        let line = if args.json {
            let ranges = changes
                .ranges()
                .iter()
                .map(|range| [range.start, range.end].map(|at| format!("{at:#x}")));
            json!({"method": method.name(), "pages": pages, "lapse": lapse, "ranges": Vec::from_iter(ranges)}).to_string()
        } else {
            let note = lapse.map(|lapse| format!(", which is all: {lapse}")).unwrap_or_default();
            format!("{method}: {pages} pages in {} ranges{note}", changes.ranges().len())
        };
        writeln!(io::stdout(), "{line}")?;
    }
    Ok(())
}
