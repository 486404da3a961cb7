//! What the traces of one mode say.

use super::quotient;
use crate::journal::{Condition, Record, Trace};
use crate::xentrace::{Change, Totals, compare};

/// A PV dom0 maps and unmaps a guest's page by the first two, and a PVH dom0 by the third.
const MAPPING: [&str; 3] =
    ["hypercall.mmu_update", "hypercall.update_va_mapping", "hypercall.memory_op"];

pub(super) struct Traced {
    pub trace: Trace,
    pub dom0_cpu_percent: f64,
    pub guest_cpu_percent: f64,
    /// dom0's hypercalls that map or unmap, of all its programs.
    pub mapping_hypercalls: u64,
    /// Those beyond an idle host's, for each list. Under a workload, its own would drown them.
    pub mapping_per_list: Option<f64>,
    /// What the monitor changed, against that same condition.
    pub changes: Vec<Change>,
}

impl Traced {
    /// The latest trace of each condition.
    pub fn of(mode: &str, records: &[Record]) -> Vec<Self> {
        let find = |condition| {
            records.iter().rev().find_map(|record| match record {
                Record::Trace(trace)
                    if trace.mode == mode
                        && trace.condition == condition
                        && trace.seconds > 0.0 =>
                {
                    Some(trace)
                }
                _ => None,
            })
        };
        let conditions = [
            (Condition::Idle, None),
            (Condition::Monitor, Some(Condition::Idle)),
            (Condition::Workload, None),
            (Condition::Both, Some(Condition::Workload)),
        ];
        let traced = |(condition, without): (_, Option<_>)| {
            Some(Self::new(find(condition)?, without.and_then(find)))
        };
        conditions.into_iter().filter_map(traced).collect()
    }

    fn new(trace: &Trace, without: Option<&Trace>) -> Self {
        let mapping_rate = |trace: &Trace| mapping(&trace.dom0) as f64 / trace.seconds;
        let changes = |without: &Trace| {
            let dom0 = (0, [without.dom0.clone(), trace.dom0.clone()]);
            let guest = (trace.guest_id, [without.guest.clone(), trace.guest.clone()]);
            compare([dom0, guest], [without.seconds, trace.seconds])
        };
        Self {
            dom0_cpu_percent: 100.0 * trace.dom0.running_seconds() / trace.seconds,
            guest_cpu_percent: 100.0 * trace.guest.running_seconds() / trace.seconds,
            mapping_hypercalls: mapping(&trace.dom0),
            mapping_per_list: without
                .filter(|_| trace.condition == Condition::Monitor)
                .zip(trace.lists_per_second)
                .and_then(|(without, lists)| {
                    quotient((mapping_rate(trace) - mapping_rate(without)).max(0.0), lists)
                }),
            changes: without.map(changes).unwrap_or_default(),
            trace: trace.clone(),
        }
    }
}

fn mapping(totals: &Totals) -> u64 {
    MAPPING
        .iter()
        .filter_map(|&name| totals.counts.get(name))
        .fold(0, |sum, &count| sum.saturating_add(count))
}
