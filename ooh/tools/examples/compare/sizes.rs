//! How large each workload is. Small, medium and large are the sizes of the paper's second table.

use anyhow::{Result, bail};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sizes {
    Quick,
    Small,
    Medium,
    Large,
}

/// A column's name, the program, and its arguments at each size.
const APPLICATIONS: [(&str, &str, &str, [&str; 4]); 12] = [
    (
        "GCBench",
        "trees",
        "gcbench",
        ["50000 12 14", "500000 16 18", "650000 18 20", "750000 20 22"],
    ),
    ("baby", "engines", "baby", ["15000 3", "9000000 3", "15000000 3", "30000000 3"]),
    ("cache", "engines", "cache", ["15000 5", "3000000 5", "5000000 5", "10000000 5"]),
    (
        "stdhash",
        "engines",
        "stdhash",
        ["15000 2 10000", "6000000 2 100000", "10000000 2 100000", "20000000 2 100000"],
    ),
    ("stdtree", "engines", "stdtree", ["15000 2", "6000000 2", "10000000 2", "20000000 2"]),
    (
        "tiny",
        "engines",
        "tiny",
        ["15000 3 100000", "15000000 3 30000000", "25000000 5 30000000", "35000000 7 30000000"],
    ),
    ("histogram", "mapreduce", "histogram", ["4096", "102400", "524288", "1572864"]),
    ("kmeans", "mapreduce", "kmeans", ["120", "500", "1000", "5000"]),
    ("matrix", "mapreduce", "matrix-multiply", ["160", "500", "1000", "2000"]),
    ("pca", "mapreduce", "pca", ["200", "1000", "5000", "10000"]),
    ("strings", "mapreduce", "string-match", ["512", "51200", "102400", "204800"]),
    ("words", "mapreduce", "word-count", ["1024", "51200", "102400", "204800"]),
];

pub struct Application {
    pub name: &'static str,
    pub program: &'static str,
    pub arguments: String,
}

impl Sizes {
    pub fn named(name: &str) -> Result<Self> {
        Ok(match name {
            "" | "quick" => Self::Quick,
            "small" => Self::Small,
            "medium" => Self::Medium,
            "large" | "paper" => Self::Large,
            _ => bail!("SIZES is {name:?}; it can be quick, or the paper's small, medium or large"),
        })
    }

    pub fn applications(self) -> [Application; 12] {
        APPLICATIONS.map(|(name, program, kind, sizes)| Application {
            name,
            program,
            arguments: format!("{kind} {}", sizes[self as usize]),
        })
    }

    pub fn array_mib(self) -> &'static [u64] {
        if self == Self::Quick { &[1, 10, 100, 1024] } else { &[1, 10, 50, 100, 250, 500, 1024] }
    }

    /// A guest holds its program's checkpoints too.
    pub fn application_guest_mib(self) -> u64 {
        [256, 3072, 5120, 8192][self as usize]
    }

    /// Each of five, which run the histogram.
    pub fn crowd_guest_mib(self) -> u64 {
        [224, 384, 896, 2048][self as usize]
    }

    pub fn host_mib(self) -> u64 {
        self.application_guest_mib().max(5 * (self.crowd_guest_mib() + 24))
    }
}
