//! What Xen's trace says of each domain, by way of `xenalyze`.

mod compare;
mod parse;
mod raw;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use serde::{Deserialize, Serialize};

pub use self::compare::{Change, compare};
pub(crate) use self::raw::summarise;
use crate::{Error, Result};

/// The domain whose vCPUs run when a processor has nothing to do.
pub const IDLE_DOMAIN: u32 = 32767;

/// The states of a vCPU. It is `lost` for as long as the records of it are.
pub const RUN_STATES: [&str; 5] = ["running", "runnable", "blocked", "offline", "lost"];
const RUNNING: usize = 0;
const LOST: usize = 4;

const HINT: &str =
    "give a file that `xentrace` wrote, or all that `xenalyze --summary` printed of one";

/// A whole trace.
#[derive(Debug)]
pub struct Summary {
    /// How long it lasted.
    pub seconds: f64,
    /// The rate of the time-stamp counter, on which all its times rest.
    pub cpu_hz: f64,
    /// Its domains, in the file's order.
    pub domains: Vec<Domain>,
    /// What makes it incomplete.
    pub warnings: Vec<String>,
    /// All the kinds of event that it counts.
    events: Vec<Event>,
}

/// One domain in a trace.
#[derive(Debug)]
pub struct Domain {
    /// Its number.
    pub id: u32,
    /// Those of its vCPUs that the trace saw.
    pub vcpus: Vec<Vcpu>,
}

/// One vCPU in a trace.
#[derive(Debug, Default)]
pub struct Vcpu {
    /// Its number in its domain.
    pub id: u32,
    seconds: [f64; RUN_STATES.len()],
    hypercalls: u64,
    /// Places in [`Summary::events`], each with its count.
    counts: Box<[(u32, u32)]>,
}

/// What is counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Class {
    /// A hypercall, of a PV guest or of any other.
    Hypercall,
    /// Another entry of a PV guest into Xen.
    Pv,
    /// An exit of an HVM or PVH guest.
    Exit,
}

impl Class {
    /// Its name in output.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Hypercall => "hypercall",
            Self::Pv => "pv",
            Self::Exit => "exit",
        }
    }
}

#[derive(Debug)]
struct Event {
    class: Class,
    name: String,
}

/// The sums over one or more vCPUs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Totals {
    /// The time in each of [`RUN_STATES`].
    pub seconds: [f64; RUN_STATES.len()],
    /// All hypercalls. Each call within a multicall counts, as does the multicall.
    pub hypercalls: u64,
    /// By class and name, such as `hypercall.mmu_update`, `pv.page_fault` or `exit.HLT`.
    pub counts: BTreeMap<String, u64>,
}

impl Vcpu {
    /// The time that these spent in each of [`RUN_STATES`], and their hypercalls.
    pub fn times_and_hypercalls(vcpus: &[Self]) -> ([f64; RUN_STATES.len()], u64) {
        let seconds = std::array::from_fn(|state| {
            vcpus.iter().fold(0.0, |sum, vcpu| sum + vcpu.seconds[state])
        });
        (seconds, vcpus.iter().map(|vcpu| vcpu.hypercalls).sum())
    }
}

impl Totals {
    /// The time on a processor.
    pub fn running_seconds(&self) -> f64 {
        self.seconds[RUNNING]
    }
}

impl Summary {
    /// Reads a summary, or has `xenalyze` make one of a raw trace. The content tells which it is.
    /// With `cpu_hz`, times are those of a host whose time-stamp counter has that rate.
    pub fn read(path: &Path, cpu_hz: Option<f64>) -> Result<Self> {
        let failed = |error| Error::reading(path, error, HINT);
        let mut file = BufReader::new(File::open(path).map_err(failed)?);
        let mut summary = if raw::starts_trace(file.fill_buf().map_err(failed)?) {
            summarise(path, &mut tempfile::tempfile().map_err(failed)?)?
        } else {
            parse::summary(file).map_err(|cause| Error::reading(path, cause, HINT))?
        };
        cpu_hz.into_iter().for_each(|cpu_hz| summary.rescale(cpu_hz));
        Ok(summary)
    }

    pub(crate) fn rescale(&mut self, cpu_hz: f64) {
        let factor = std::mem::replace(&mut self.cpu_hz, cpu_hz) / cpu_hz;
        self.seconds *= factor;
        let vcpus = self.domains.iter_mut().flat_map(|domain| &mut domain.vcpus);
        vcpus.flat_map(|vcpu| &mut vcpu.seconds).for_each(|seconds| *seconds *= factor);
    }

    /// Adds these vCPUs of this trace up.
    pub fn totals(&self, vcpus: &[Vcpu]) -> Totals {
        let mut counts = BTreeMap::new();
        for &(event, count) in vcpus.iter().flat_map(|vcpu| &vcpu.counts) {
            *counts.entry(event).or_insert(0) += u64::from(count);
        }
        let name = |event: u32| {
            let Event { class, name } = &self.events[event as usize];
            [class.as_str(), ".", name].concat()
        };
        let (seconds, hypercalls) = Vcpu::times_and_hypercalls(vcpus);
        let counts = counts.into_iter().map(|(event, count)| (name(event), count)).collect();
        Totals { seconds, hypercalls, counts }
    }

    /// The sums of one domain, which are zero if the trace never saw it.
    pub(crate) fn totals_of(&self, id: u32) -> Totals {
        let domain = self.domains.iter().find(|domain| domain.id == id);
        self.totals(domain.map_or(&[], |domain| &domain.vcpus))
    }
}
