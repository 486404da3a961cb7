//! What changed in one domain from one trace to another.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{RUN_STATES, Totals};

/// One measure in two traces.
#[derive(Clone, Debug, PartialEq)]
pub struct Change {
    /// The domain's number.
    pub domain: u32,
    /// `running_seconds` and its like, `hypercalls`, or a name in [`Totals::counts`].
    pub measure: String,
    /// Whether it is a time, and not a count.
    pub is_time: bool,
    /// Its value in the first trace and in the second.
    pub values: [f64; 2],
    /// The same, for each second of each trace.
    pub rates: [f64; 2],
}

impl Change {
    /// How much its rate grew.
    pub fn growth(&self) -> f64 {
        self.rates[1] - self.rates[0]
    }

    /// The second rate over the first, unless that is zero.
    pub fn ratio(&self) -> Option<f64> {
        (self.rates[0] > 0.0).then(|| self.rates[1] / self.rates[0])
    }

    /// Its row of JSON.
    pub fn row(&self) -> Value {
        let value = |side: usize| {
            if self.is_time { json!(self.values[side]) } else { json!(self.values[side] as u64) }
        };
        json!({
            "kind": "change",
            "domain": self.domain,
            "measure": self.measure,
            "before": value(0),
            "after": value(1),
            "before_per_second": self.rates[0],
            "after_per_second": self.rates[1],
            "change_per_second": self.growth(),
            "ratio": self.ratio(),
        })
    }
}

/// Compares domains, each with its totals in two traces that lasted `seconds`. Times come before
/// counts, and among each the largest change of rate comes first.
pub fn compare(
    domains: impl IntoIterator<Item = (u32, [Totals; 2])>,
    seconds: [f64; 2],
) -> Vec<Change> {
    let mut changes = Vec::new();
    for (domain, totals) in domains {
        let mut add = |measure: String, is_time, value: &dyn Fn(&Totals) -> f64| {
            let values = totals.each_ref().map(value);
            let rates = [0, 1].map(|side| values[side] / seconds[side]);
            if values != [0.0; 2] {
                changes.push(Change { domain, measure, is_time, values, rates });
            }
        };
        for (state, name) in RUN_STATES.iter().enumerate() {
            add(format!("{name}_seconds"), true, &|totals| totals.seconds[state]);
        }
        add("hypercalls".into(), false, &|totals| totals.hypercalls as f64);
        let names: BTreeSet<_> = totals.iter().flat_map(|totals| totals.counts.keys()).collect();
        for name in names {
            add(name.clone(), false, &|totals| {
                totals.counts.get(name).map_or(0.0, |&count| count as f64)
            });
        }
    }
    changes.sort_by(|a, b| {
        b.is_time.cmp(&a.is_time).then(b.growth().abs().total_cmp(&a.growth().abs()))
    });
    changes
}
