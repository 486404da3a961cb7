//! How each guest is watched. Every section that matches it applies, the last one last.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;

use exoscope::{CheckName, CheckOptions, KernelFile, Profile, WatchOptions};
use serde::{Deserialize, Serialize};

use super::DAY;
use super::values::{Check, Delay, DelayKey, Patterns, Time};

const USUAL_DELAY: Duration = Duration::from_secs(30);
/// These are cheap, and what they find is certain.
const QUICK_CHECKS: [CheckName; 2] = [CheckName::HiddenProcess, CheckName::HiddenModule];
const QUICK_DELAY: Duration = Duration::from_secs(2);
/// These read tens of megabytes, a little in each sweep.
pub(crate) const SPREAD_CHECKS: [CheckName; 2] = [CheckName::KernelText, CheckName::KernelRodata];
const SPREAD_DELAY: Duration = Duration::from_secs(60);
const MAX_EVENTS: u32 = 100;

/// One `[[guests]]`. Its fields are its keys.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[allow(missing_docs)]
pub struct GuestSection {
    #[serde(rename = "match")]
    pub patterns: Patterns,
    pub watch: Option<bool>,
    pub only: Option<Vec<Check>>,
    pub skip: Option<Vec<Check>>,
    /// Lines of an allow-list. Those of the files join them when the file is loaded.
    pub allow: Vec<String>,
    pub allow_files: Vec<PathBuf>,
    pub kernel: Option<PathBuf>,
    pub profile: Option<PathBuf>,
    pub registers: Option<bool>,
    pub max_findings: Option<usize>,
    pub max_events: Option<u32>,
    pub interval: Option<Time>,
    pub boot_timeout: Option<Time>,
    pub delay: HashMap<DelayKey, Delay>,
}

/// What the sections come to for one guest.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Settings {
    /// For each of [`CheckName::ALL`] that runs, its longest delay.
    delays: Vec<Option<Duration>>,
    allow: Vec<String>,
    kernel: Option<PathBuf>,
    profile: Option<PathBuf>,
    registers: bool,
    max_findings: usize,
    pub max_events: u32,
    pub interval: Duration,
    pub boot_timeout: Duration,
}

impl Settings {
    pub(super) fn of<'a>(sections: impl Iterator<Item = &'a GuestSection>) -> Option<Self> {
        let (sections, usual) = (Vec::from_iter(sections), WatchOptions::default());
        let latest = || sections.iter().rev();
        latest().find_map(|section| section.watch).unwrap_or(true).then_some(())?;
        let only = latest().find_map(|section| section.only.as_deref()).unwrap_or_default();
        let skip = latest().find_map(|section| section.skip.as_deref()).unwrap_or_default();
        let delay = |&check: &CheckName| {
            let runs =
                (only.is_empty() || only.contains(&Check(check))) && !skip.contains(&Check(check));
            let given = |key| {
                latest().find_map(|section| section.delay.get(&DelayKey(key))).map(|delay| delay.0)
            };
            let default = given(None).unwrap_or(if SPREAD_CHECKS.contains(&check) {
                SPREAD_DELAY
            } else {
                USUAL_DELAY
            });
            let default =
                if QUICK_CHECKS.contains(&check) { default.min(QUICK_DELAY) } else { default };
            runs.then(|| given(Some(check)).unwrap_or(default))
        };
        let time = |given: Option<Time>, usual| given.map_or(usual, |time| time.0.min(DAY));
        Some(Self {
            delays: CheckName::ALL.iter().map(delay).collect(),
            allow: sections.iter().flat_map(|section| section.allow.clone()).collect(),
            kernel: latest().find_map(|section| section.kernel.clone()),
            profile: latest().find_map(|section| section.profile.clone()),
            registers: latest().find_map(|section| section.registers).unwrap_or(false),
            max_findings: latest()
                .find_map(|section| section.max_findings)
                .unwrap_or(usual.checks.max_findings),
            max_events: latest().find_map(|section| section.max_events).unwrap_or(MAX_EVENTS),
            interval: time(latest().find_map(|section| section.interval), usual.interval),
            boot_timeout: time(
                latest().find_map(|section| section.boot_timeout),
                usual.boot_timeout,
            ),
        })
    }

    /// Each check that runs, with its longest delay.
    pub fn delays(&self) -> impl Iterator<Item = (CheckName, Duration)> {
        CheckName::ALL
            .iter()
            .zip(&self.delays)
            .filter_map(|(&check, delay)| Some((check, (*delay)?)))
    }

    /// This reads the file, if there is one.
    pub fn profile(&self) -> Result<Option<Profile>, String> {
        self.profile
            .as_deref()
            .map(Profile::open)
            .transpose()
            .map_err(|error| format!("its profile: {error}"))
    }

    /// This reads the kernel's file, if there is one.
    pub fn check_options(&self) -> Result<CheckOptions, String> {
        let mut options = CheckOptions::default();
        let is_skipped = |check: &CheckName| !self.delays().any(|(runs, _)| runs == *check);
        options.skip = CheckName::ALL.iter().copied().filter(is_skipped).collect();
        for lines in &self.allow {
            options.allow.merge(lines.parse().map_err(|error| format!("its allow-list: {error}"))?);
        }
        let kernel = self.kernel.as_deref().map(KernelFile::open).transpose();
        options.kernel = kernel.map_err(|error| format!("its kernel's file: {error}"))?;
        (options.max_findings, options.may_pause) = (self.max_findings, self.registers);
        Ok(options)
    }
}
