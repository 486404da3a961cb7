use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use exoscope_overhead::report::{Table, figure};
use exoscope_overhead::xentrace::{Domain, IDLE_DOMAIN, RUN_STATES, Summary, Vcpu, compare};
use serde_json::{Value, json};

use crate::args::frequency;
use crate::failure::{Failure, Status};
use crate::output::{self, Format, diagnostics, escaped, json, table};

/// What `xenalyze` takes the processor's rate to be, unless it is told.
const ASSUMED_HZ: f64 = 2.4e9;
/// More rows go into further tables, so that not all are formatted at once.
const LONGEST_TABLE: usize = 10_000;

#[derive(clap::Args)]
#[command(after_help = "For example, in dom0:
  xentrace -D -T 10 -e 0x2a3000 busy.bin
  exoscope xentrace --cpu-hz 2.1GHz quiet.bin busy.bin")]
pub struct Args {
    /// A file that `xentrace` wrote, or the output of `xenalyze --summary`
    file: PathBuf,

    /// Another, to compare with the first
    other: Option<PathBuf>,

    /// The traced host's rate, as `cpu_mhz` of `xl info` has it, such as 2.1GHz; xenalyze assumes 2.4
    #[arg(long, value_name = "RATE", value_parser = frequency)]
    cpu_hz: Option<f64>,

    /// Count each vCPU's events too, and with --json give each vCPU a row
    #[arg(long, conflicts_with = "other")]
    vcpus: bool,
}

pub fn run(args: &Args, format: Format) -> Result<Status, Failure> {
    let first = read(&args.file, args)?;
    match (&args.other, format) {
        (None, Format::Json) => json::print(rows(&args.file, &first, args.vcpus))?,
        (None, Format::Table) => {
            output::print(&introduction(&args.file, &first, args))?;
            first.domains.iter().try_for_each(|domain| print_domain(&first, domain, args.vcpus))?;
        }
        (Some(other), _) => {
            print_changes([(&args.file, &first), (other, &read(other, args)?)], args, format)?
        }
    }
    Ok(Status::Success)
}

fn read(path: &Path, args: &Args) -> Result<Summary, Failure> {
    let summary = Summary::read(path, args.cpu_hz)?;
    for warning in &summary.warnings {
        diagnostics::warning(&format!("{}: {warning}", name(path)));
    }
    Ok(summary)
}

fn name(path: &Path) -> String {
    escaped(&path.to_string_lossy())
}

fn introduction(path: &Path, summary: &Summary, args: &Args) -> String {
    let is_assumed = args.cpu_hz.is_none() && summary.cpu_hz == ASSUMED_HZ;
    let doubt = if is_assumed {
        ", which xenalyze assumes; --cpu-hz gives the host's own rate"
    } else {
        ""
    };
    format!("{}: {:.2} s at {:.2} GHz{doubt}\n", name(path), summary.seconds, summary.cpu_hz / 1e9)
}

/// The whole domain, and then each of its vCPUs if those are wanted.
fn parts(domain: &Domain, with_vcpus: bool) -> impl Iterator<Item = (Option<u32>, &[Vcpu])> {
    let each =
        domain.vcpus.chunks(1).filter(move |_| with_vcpus).map(|vcpu| (Some(vcpu[0].id), vcpu));
    [(None, &domain.vcpus[..])].into_iter().chain(each)
}

fn rows(path: &Path, summary: &Summary, with_vcpus: bool) -> impl Iterator<Item = Value> {
    summary.domains.iter().flat_map(move |domain| {
        parts(domain, with_vcpus).map(move |(vcpu, vcpus)| {
            let totals = summary.totals(vcpus);
            let mut row = json!({
                "kind": if vcpu.is_some() { "vcpu" } else { "domain" },
                "file": path.to_string_lossy(),
                "domain": domain.id,
                "vcpu": vcpu,
                "vcpus": vcpus.len(),
                "idle": domain.id == IDLE_DOMAIN,
                "trace_seconds": rounded(summary.seconds),
                "cpu_hz": summary.cpu_hz.round() as u64,
                "hypercalls": totals.hypercalls,
            });
            for (state, seconds) in RUN_STATES.iter().zip(totals.seconds) {
                row[format!("{state}_seconds")] = rounded(seconds).into();
            }
            json::merge(row, Value::from_iter(totals.counts))
        })
    })
}

/// A sum of hundredths would otherwise end in the noise of its arithmetic.
fn rounded(seconds: f64) -> f64 {
    (seconds * 1e6).round() / 1e6
}

fn print_domain(summary: &Summary, domain: &Domain, with_vcpus: bool) -> std::io::Result<()> {
    let label = |vcpu: Option<u32>| vcpu.map_or("all".into(), |vcpu| format!("v{vcpu}"));
    let states = parts(domain, true).map(|(vcpu, vcpus)| {
        let (seconds, hypercalls) = Vcpu::times_and_hypercalls(vcpus);
        let seconds = seconds.map(|seconds| format!("{seconds:.2}"));
        [label(vcpu)].into_iter().chain(seconds).chain([figure(hypercalls as f64)]).collect()
    });
    let idle =
        if domain.id == IDLE_DOMAIN { " (idle: it runs when a processor has no work)" } else { "" };
    let headings =
        ["vCPU".into()].into_iter().chain(RUN_STATES.map(|state| format!("{state} (s)")));
    let mut text = table::titled(&Table {
        title: format!("Domain {}{idle}", domain.id),
        headings: headings.chain(["hypercalls".into()]).collect(),
        labels: 1,
        rows: states.collect(),
        remarks: Vec::new(),
    });
    for (vcpu, vcpus) in parts(domain, with_vcpus) {
        let mut counts = Vec::from_iter(summary.totals(vcpus).counts);
        counts.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
        let rate = |count: f64| {
            if summary.seconds > 0.0 { figure(count / summary.seconds) } else { "?".into() }
        };
        let row =
            |(name, count): (String, u64)| vec![name, figure(count as f64), rate(count as f64)];
        if !counts.is_empty() {
            text += &table::titled(&Table {
                title: format!(
                    "Events of domain {}, {}",
                    domain.id,
                    vcpu.map_or("all vCPUs".into(), |_| label(vcpu))
                ),
                headings: ["event", "count", "each second"].map(String::from).into(),
                labels: 1,
                rows: counts.into_iter().map(row).collect(),
                remarks: Vec::new(),
            });
        }
    }
    output::print(&text)
}

fn print_changes(
    traces: [(&Path, &Summary); 2],
    args: &Args,
    format: Format,
) -> Result<(), Failure> {
    let mut domains: BTreeMap<u32, [&[Vcpu]; 2]> = BTreeMap::new();
    for (side, (path, summary)) in traces.into_iter().enumerate() {
        if summary.seconds == 0.0 {
            let message =
                format!("{} lasted under a hundredth of a second, so it has no rates", name(path));
            return Err(Failure::new(message, "trace for longer"));
        }
        for domain in &summary.domains {
            domains.entry(domain.id).or_default()[side] = &domain.vcpus;
        }
    }
    let totals = |(id, vcpus): (u32, [&[Vcpu]; 2])| {
        (id, [0, 1].map(|side| traces[side].1.totals(vcpus[side])))
    };
    let changes =
        compare(domains.into_iter().map(totals), traces.map(|(_, summary)| summary.seconds));
    if format == Format::Json {
        let domains = traces.into_iter().flat_map(|(path, summary)| rows(path, summary, false));
        return Ok(json::print(domains.chain(changes.iter().map(|change| change.row())))?);
    }
    for (side, (path, summary)) in ["before", "after"].into_iter().zip(traces) {
        output::print(&format!("{side:6}  {}", introduction(path, summary, args)))?;
    }
    for alike in changes.chunk_by(|a, b| a.is_time == b.is_time) {
        let what = if alike[0].is_time { "Run states" } else { "Events" };
        for page in alike.chunks(LONGEST_TABLE) {
            let title = format!("{what}, by the change in their rates");
            output::print(&table::titled(&Table::of_changes(&title, page.iter())))?;
        }
    }
    Ok(())
}
