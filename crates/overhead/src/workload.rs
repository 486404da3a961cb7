//! What the guest does while it is monitored.

use serde::{Deserialize, Serialize};

use crate::error::quoted;

/// Defines `need`, `measure`, `on_each_cpu` and `$scratch`.
const PRELUDE: &str = include_str!("../workloads/prelude.sh");

/// Each script does work in proportion to `$size`.
const BUILT_IN: [(&str, Measure, &str); 7] = [
    ("compress", Measure::Time, include_str!("../workloads/compress.sh")),
    ("render", Measure::Time, include_str!("../workloads/render.sh")),
    ("compile", Measure::Time, include_str!("../workloads/compile.sh")),
    ("web", Measure::Time, include_str!("../workloads/web.sh")),
    ("memory", Measure::Score, include_str!("../workloads/memory.sh")),
    ("wakeup", Measure::Latency, include_str!("../workloads/wakeup.sh")),
    ("echo", Measure::Echo, "exec cat"),
];

/// How a run is judged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Measure {
    /// By its seconds, on this host's clock.
    Time,
    /// By the number that it prints, of which more is better.
    Score,
    /// By the number that it prints, of which less is better.
    Cost,
    /// By the longest wait that it prints, in microseconds.
    Latency,
    /// By the longest that it takes to send a line back, in microseconds on this host's clock.
    Echo,
}

impl Measure {
    /// A longest wait can grow a hundredfold, which says nothing of the guest's speed.
    pub fn is_latency(self) -> bool {
        matches!(self, Self::Latency | Self::Echo)
    }
}

/// One kind of work.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Workload {
    /// Its name in results.
    pub name: String,
    /// How a run is judged.
    pub measure: Measure,
    /// The user's line of shell. A built-in workload has none.
    pub command: Option<String>,
}

impl Workload {
    /// Those that need only Debian's packages in the guest.
    pub fn built_in() -> Vec<Self> {
        BUILT_IN.map(|(name, measure, _)| Self { name: name.into(), measure, command: None }).into()
    }

    /// Whether its size is fitted to the guest's speed.
    pub(crate) fn has_size(&self) -> bool {
        self.command.is_none() && self.measure != Measure::Echo
    }

    pub(crate) fn script(&self, size: u64) -> String {
        self.command.clone().unwrap_or_else(|| {
            let (.., script) =
                BUILT_IN.iter().find(|(name, ..)| *name == self.name).expect("it is built in");
            if self.has_size() {
                format!("size={size}\n{PRELUDE}{script}")
            } else {
                (*script).into()
            }
        })
    }
}

/// The score in a workload's last line. Of several numbers, none is guessed to be it.
pub(crate) fn score(line: &str) -> Result<f64, String> {
    let words =
        line.split(|character: char| character.is_whitespace() || ":=\u{feff}".contains(character));
    let numbers: Vec<f64> = words.filter_map(|word| word.parse().ok()).collect();
    match numbers[..] {
        [score] if score > 0.0 && score.is_finite() => Ok(score),
        [_] => Err(format!("its score must be above zero, and it printed {}", quoted(line))),
        _ => Err(format!(
            "its last line must have one number, such as 1234.5, and is {}",
            quoted(line)
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_score_is_the_one_number_of_its_line() {
        for line in ["12.5", " 12.5\r", "\u{feff}12.5", "Score: 12.5 ops/s", "p99=12.5", "1.25e1"] {
            assert_eq!(score(line), Ok(12.5), "{line}");
        }
        for line in ["", "done", "12,5", "1,234.5", "12.5 of 20", "0", "-3", "nan", "inf"] {
            assert!(score(line).is_err(), "{line}");
        }
    }
}
