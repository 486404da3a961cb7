//! The configuration file. Its keys are public: add to them, and never rename or remove one.

mod guests;
mod load;
mod sinks;
#[cfg(test)]
mod tests;
mod values;

use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;
use toml::Spanned;

pub use self::guests::GuestSection;
pub(crate) use self::guests::{SPREAD_CHECKS, Settings};
pub use self::load::read_allow_list;
use self::sinks::Sinks;
pub use self::sinks::{Destination, Sink};
pub(crate) use self::sinks::{Filter, Nats, Syslog, SyslogAddress, Webhook};
pub(crate) use self::values::Names;
pub use self::values::{Budget, Check, Patterns, Time, duration, size};
use self::values::{HistorySize, Keep, Listen, Name, Size, Timeout, User};
use crate::Level;

/// Where the package puts the file.
pub const DEFAULT_PATH: &str = "/etc/exoscope/exoscope.toml";
const VERSION: u32 = 1;
const DAY: Duration = Duration::from_secs(24 * 60 * 60);

/// All that the service is told.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    version: u32,
    host: Option<Name>,
    /// The folder of the history and the baselines. With none, nothing is kept.
    pub state: Option<PathBuf>,
    pub(crate) user: Option<User>,
    /// What the whole service may use.
    pub budget: Budget,
    pub(crate) metrics: Listen,
    pub(crate) history: History,
    pub(crate) dumps: Dumps,
    guests: Vec<Spanned<GuestSection>>,
    sink: Sinks,
    response: Vec<Spanned<Response>>,
    /// The sinks of all kinds.
    #[serde(skip)]
    pub sinks: Vec<Sink>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct History {
    pub keep: Keep,
    pub size: HistorySize,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Dumps {
    pub folder: Option<PathBuf>,
    pub quota: Size,
}

/// What to do on a finding.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Response {
    pub severity: Level,
    #[serde(default)]
    pub guests: Patterns,
    #[serde(default)]
    pub checks: Vec<Check>,
    #[serde(default)]
    pub pause: bool,
    #[serde(default)]
    pub dump: bool,
    #[serde(default)]
    pub run: Vec<String>,
    cool_down: Option<Time>,
    timeout: Option<Timeout>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            version: VERSION,
            host: None,
            state: Some("/var/lib/exoscope".into()),
            user: None,
            budget: Budget(Some(0.05)),
            metrics: Listen(Some(([127, 0, 0, 1], 9641).into())),
            history: History::default(),
            dumps: Dumps::default(),
            guests: Vec::new(),
            sink: Sinks::default(),
            response: Vec::new(),
            sinks: Vec::new(),
        }
    }
}

impl Default for History {
    fn default() -> Self {
        Self { keep: Keep(30 * DAY), size: HistorySize(1 << 30) }
    }
}

impl Default for Dumps {
    fn default() -> Self {
        Self { folder: None, quota: Size(20 << 30) }
    }
}

impl Config {
    /// One with no file behind it, which keeps nothing, listens nowhere and limits no events.
    pub fn passing(mut guests: GuestSection, budget: Budget) -> Self {
        guests.max_events = Some(0);
        let guests = vec![Spanned::new(0..0, guests)];
        Self { guests, ..Self::default() }.only_watching(budget)
    }

    /// One that watches the same guests in the same way, and does nothing else.
    pub fn only_watching(self, budget: Budget) -> Self {
        let Self { host, user, guests, .. } = self;
        Self { host, user, guests, state: None, metrics: Listen(None), budget, ..Self::default() }
    }

    /// The name that its records carry.
    pub fn host(&self) -> String {
        let own = || rustix::system::uname().nodename().to_string_lossy().into_owned();
        self.host.as_ref().map_or_else(own, |name| name.0.clone())
    }

    pub(crate) fn responses(&self) -> impl Iterator<Item = &Response> {
        self.response.iter().map(Spanned::get_ref)
    }

    /// How many responses it has.
    pub fn response_count(&self) -> usize {
        self.response.len()
    }

    pub(crate) fn dump_folder(&self) -> Option<PathBuf> {
        self.dumps.folder.clone().or_else(|| Some(self.state.as_ref()?.join("dumps")))
    }

    /// How to watch the guest of these names, if at all.
    pub(crate) fn settings(&self, names: &Names) -> Option<Settings> {
        let sections = self.guests.iter().map(Spanned::get_ref);
        Settings::of(sections.filter(|section| section.patterns.match_any(names)))
    }
}

impl Response {
    /// A program is told of every finding, but one image or one pause serves for many.
    pub fn cool_down(&self) -> Duration {
        let usual = Duration::from_secs(if self.pause || self.dump { 600 } else { 0 });
        self.cool_down.map_or(usual, |time| time.0)
    }

    pub fn timeout(&self) -> Duration {
        self.timeout.map_or(Duration::from_secs(60), |time| time.0)
    }
}
