//! Pairs each run with another of its block.

use std::collections::BTreeMap;

use crate::journal::{Record, Run};
use crate::stats::Effect;
use crate::{Measure, Mode, Workload};

/// The runs, by workload and mode, and then by block.
pub(super) struct Runs<'a>(BTreeMap<(&'a str, &'a str), BTreeMap<u64, &'a Run>>);

impl<'a> Runs<'a> {
    pub fn new(records: &'a [Record]) -> Self {
        let mut runs: BTreeMap<_, BTreeMap<_, _>> = BTreeMap::new();
        for record in records {
            if let Record::Run(run) = record {
                runs.entry((run.workload.as_str(), run.mode.as_str()))
                    .or_default()
                    .insert(run.block, run);
            }
        }
        Self(runs)
    }

    pub fn of(&self, workload: &Workload, mode: &Mode) -> impl Iterator<Item = &'a Run> + use<'a> {
        let name = mode.name();
        let blocks = self.0.get(&(workload.name.as_str(), name.as_str()));
        Vec::from_iter(blocks.into_iter().flat_map(|blocks| blocks.values().copied())).into_iter()
    }

    /// The values of each block in which both modes succeeded.
    pub fn pairs(&self, workload: &Workload, base: &Mode, mode: &Mode) -> Vec<[f64; 2]> {
        let value = |run: &Run| Some((run.block, run.value.filter(|&value| value > 0.0)?));
        let bases: BTreeMap<u64, f64> = self.of(workload, base).filter_map(value).collect();
        self.of(workload, mode)
            .filter_map(value)
            .filter_map(|(block, value)| Some([*bases.get(&block)?, value]))
            .collect()
    }

    pub fn log_ratios(&self, workload: &Workload, base: &Mode, mode: &Mode) -> Vec<f64> {
        let sign = if workload.measure == Measure::Score { -1.0 } else { 1.0 };
        self.pairs(workload, base, mode)
            .iter()
            .map(|[base, value]| sign * (value.ln() - base.ln()))
            .collect()
    }

    /// The workloads of a mode's average, each with its samples.
    pub fn averaged<'w>(
        &self,
        workloads: &'w [Workload],
        base: &Mode,
        mode: &Mode,
    ) -> (Vec<&'w Workload>, Vec<Vec<f64>>) {
        let averaged = workloads.iter().filter(|workload| !workload.measure.is_latency());
        let groups = Vec::from_iter(
            averaged.map(|workload| (workload, self.log_ratios(workload, base, mode))),
        );
        // A workload with one pair would leave the whole average with no interval.
        let fewest = if groups.iter().any(|(_, group)| group.len() > 1) { 2 } else { 1 };
        groups.into_iter().filter(|(_, group)| group.len() >= fewest).unzip()
    }

    pub fn average(&self, workloads: &[Workload], base: &Mode, mode: &Mode) -> Option<Effect> {
        Effect::of(&self.averaged(workloads, base, mode).1)
    }
}
