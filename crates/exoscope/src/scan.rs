//! Rules over the memory of a guest's processes.

use std::cell::RefCell;

use exoscope_detect::malware_in_memory;
use exoscope_linux::{GuestText, Look, Missing, Region, TaskId};
use exoscope_memory::{PAGE_SIZE, ReadPlan, VirtAddr};
use exoscope_scan::ProcessScan;

use crate::holders::Holder;
use crate::{Finding, Guest, Result, Rules, listing};

/// A process can map the same pages over and over. It is read up to this many times the guest's RAM.
const MAX_TIMES_RAM: u64 = 8;
const MAX_NAMED: usize = 16;

/// What a scan of processes has found.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Scan {
    /// One for each rule that a process matches.
    pub findings: Vec<Finding>,
    /// How many processes were scanned.
    pub processes: usize,
    /// How many of them could not be scanned to their end.
    pub incomplete: usize,
    /// What was left out, and why.
    pub warnings: Vec<String>,
}

impl Guest {
    /// Runs rules over the memory of one process or of all, hidden ones too.
    pub fn scan(&mut self, rules: &Rules, pid: Option<u32>) -> Result<Scan> {
        let chosen = self.choose(pid)?;
        let mut report = Scan { warnings: chosen.warnings, ..Scan::default() };
        let (scan, mut away) = (RefCell::new(ProcessScan::new(&rules.0)), 0);
        for task in chosen.rows {
            let found = self.ask(|guest| {
                let (source, kernel) = (&guest.opened.source, &guest.kernel);
                let most = (kernel.memory(source).size() / PAGE_SIZE).saturating_mul(MAX_TIMES_RAM);
                listing::look(source, kernel, &mut ReadPlan::default(), |look| {
                    scan_process(look, task, most, &mut scan.borrow_mut())
                })
            })?;
            let Some(Scanned { findings, pages_away, problem }) = found else { continue };
            report.findings.extend(findings);
            report.processes += 1;
            report.incomplete += usize::from(problem.is_some());
            away += pages_away;
            let warning =
                |problem| format!("process {} was not scanned to its end: {problem}", task.pid);
            report.warnings.extend(problem.filter(|_| report.incomplete <= MAX_NAMED).map(warning));
        }
        report
            .warnings
            .extend((away > 0).then(|| format!("{away} pages are in swap, and were not scanned")));
        Ok(report)
    }
}

struct Scanned {
    findings: Vec<Finding>,
    pages_away: u64,
    problem: Option<String>,
}

/// There is nothing for a process that has no memory, or that ends meanwhile.
fn scan_process(
    look: &Look<'_>,
    task: TaskId,
    most_pages: u64,
    scan: &mut ProcessScan<'_>,
) -> std::result::Result<Option<Scanned>, Missing> {
    let Some(holder) = Holder::of(&look.tasks()?, task)? else { return Ok(None) };
    let memory = holder.holdings.memory;
    let list = || {
        look.afresh(&mut ReadPlan::default(), |look| {
            look.spaces().map(|all| all.at(memory).regions())
        })
    };
    let mut regions = list()?;
    for wait in listing::RETRIES {
        if regions.damage.is_some() {
            std::thread::sleep(wait);
            regions = list()?;
        }
    }
    for region in &regions.items {
        let mut at = region.start;
        while at < region.end && scan.coverage.tried < most_pages {
            at =
                look.afresh(&mut ReadPlan::default(), |look| scan.feed(look, memory, region, at))?;
        }
    }
    let (coverage, matches) = (scan.coverage, scan.finish());
    let damage = regions.damage.or(coverage.damage).map(|damage| damage.to_string());
    let too_much = (coverage.tried >= most_pages)
        .then(|| format!("it maps over {MAX_TIMES_RAM} times the guest's RAM"));
    let problem = damage.or(too_much).or(matches.clone().err());
    let finding = |(rule, at): (String, Option<VirtAddr>)| {
        let region =
            |at| regions.items.iter().find(|region| (region.start..region.end).contains(&at));
        let place = at.map(|at| {
            (at, region(at).and_then(|region| name(look, memory, region)).unwrap_or_default())
        });
        malware_in_memory(look.kernel, (holder.pid, &holder.name), &rule, place)
    };
    let findings = matches.into_iter().flatten().map(finding).collect();
    Ok(holder.is_there(look).then_some(Scanned { findings, pages_away: coverage.away, problem }))
}

fn name(look: &Look<'_>, memory: VirtAddr, region: &Region) -> Option<GuestText> {
    let (files, spaces) = (look.files().ok()?, look.spaces().ok()?);
    let path = || files.path(files.file(region.file?).ok()?.place).ok();
    spaces.at(memory).label(region).ok()?.or_else(path)
}
