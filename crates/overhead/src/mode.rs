//! The ways of monitoring a guest that a study compares.

use std::time::Duration;

use jiff::SignedDuration;
use serde::{Deserialize, Serialize};

/// Each run waits for a random part of it.
const LONGEST_INTERVAL: Duration = Duration::from_secs(60);

/// One way to monitor a guest.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    /// No monitor. Every other run is paired with one of these.
    None,
    /// No monitor either, so its effect is the noise.
    Control,
    /// Each second: attach, pause, list and detach.
    Reattach,
    /// Each second: list through the cache.
    Poll,
    /// List without a break through the cache, and never flush it.
    Cache,
    /// The same, but flush it at this interval. At zero, that is after each list.
    Flush(Duration),
    /// `exoscope watch`, at its default interval or at this one.
    Watch(Option<Duration>),
    /// List without a break through exoscope's library.
    Continuous,
    /// A command of the user's.
    Command {
        /// What the report calls it.
        name: String,
        /// A line for this host's shell.
        line: String,
    },
}

impl Mode {
    /// Those of a study that names none.
    pub fn defaults() -> Vec<Self> {
        let flushes = [0, 10, 1000].map(|time| Self::Flush(Duration::from_millis(time)));
        let own = [Self::Watch(None), Self::Continuous, Self::Watch(Some(Duration::ZERO))];
        [Self::Reattach, Self::Poll, Self::Cache].into_iter().chain(flushes).chain(own).collect()
    }

    /// The built-in mode of this name, in any letter case. `time` reads what follows a colon.
    pub fn parse(
        text: &str,
        time: impl Fn(&str) -> Result<Duration, String>,
    ) -> Result<Self, String> {
        let text = text.trim().to_ascii_lowercase();
        let (name, interval) = match text.split_once(':') {
            Some((name, interval)) => (name, Some(time(interval)?)),
            None => (text.as_str(), None),
        };
        if interval > Some(LONGEST_INTERVAL) {
            return Err("an interval can be a minute at most".into());
        }
        Ok(match (name, interval) {
            ("none", None) => Self::None,
            ("control", None) => Self::Control,
            ("reattach", None) => Self::Reattach,
            ("poll", None) => Self::Poll,
            ("cache", None) => Self::Cache,
            ("flush", _) => Self::Flush(interval.unwrap_or_default()),
            ("watch", _) => Self::Watch(interval),
            ("continuous", None) => Self::Continuous,
            _ => {
                return Err("the modes are none, reattach, poll, cache, flush, flush:TIME, watch, watch:TIME and continuous".into());
            }
        })
    }

    /// Its name in results.
    pub fn name(&self) -> String {
        match self {
            Self::None => "none".into(),
            Self::Control => "control".into(),
            Self::Reattach => "reattach".into(),
            Self::Poll => "poll".into(),
            Self::Cache => "cache".into(),
            Self::Flush(Duration::ZERO) => "flush".into(),
            Self::Flush(interval) => format!("flush:{}", words(*interval)),
            Self::Watch(None) => "watch".into(),
            Self::Watch(Some(interval)) => format!("watch:{}", words(*interval)),
            Self::Continuous => "continuous".into(),
            Self::Command { name, .. } => name.clone(),
        }
    }

    /// What it does, for a reader of the report.
    pub fn description(&self) -> String {
        let cached = "lists without a break, through a cache of 512 pages that is";
        match self {
            Self::None => "no monitor: the baseline of every pair".into(),
            Self::Control => "no monitor either, so its effect is the noise".into(),
            Self::Reattach => "each second: attaches, pauses, lists and detaches".into(),
            Self::Poll => {
                "attaches once, and lists each second through a cache, with no pause".into()
            }
            Self::Cache => format!("{cached} never flushed"),
            Self::Flush(Duration::ZERO) => format!("{cached} flushed after each list"),
            Self::Flush(interval) => format!("{cached} flushed every {}", words(*interval)),
            Self::Watch(None) => "exoscope watch, with every check, at its default interval".into(),
            Self::Watch(Some(Duration::ZERO)) => {
                "exoscope watch, running every check without a break".into()
            }
            Self::Watch(Some(interval)) => {
                format!("exoscope watch, with a sweep every {}", words(*interval))
            }
            Self::Continuous => "lists without a break, through exoscope's library".into(),
            Self::Command { line, .. } => format!("the command {line}"),
        }
    }

    /// How often it repeats itself, or zero if it works without a break.
    pub(crate) fn period(&self) -> Duration {
        match self {
            Self::Reattach | Self::Poll | Self::Command { .. } => Duration::from_secs(1),
            Self::Flush(interval) | Self::Watch(Some(interval)) => *interval,
            Self::Watch(None) => exoscope::WatchOptions::default().interval,
            Self::None | Self::Control | Self::Cache | Self::Continuous => Duration::ZERO,
        }
    }

    /// Whether anything reads the guest.
    pub fn has_monitor(&self) -> bool {
        !matches!(self, Self::None | Self::Control)
    }
}

fn words(time: Duration) -> String {
    match SignedDuration::try_from(time).unwrap_or(SignedDuration::MAX) {
        SignedDuration::ZERO => "0".into(),
        time => format!("{time:#}").replace(' ', "").replace('µ', "u"),
    }
}
