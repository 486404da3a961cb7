//! Keeps a pump on each sink, and says what goes wrong with them and with the disk.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::json;

use crate::config::{Config, Sink};
use crate::hub::Hub;
use crate::journal::{Health, Journal};
use crate::sinks::{self, Answerer, Outlet, Pump};
use crate::status::SinkStatus;
use crate::{Error, control};

const BETWEEN_COUNTS: Duration = Duration::from_secs(10);

pub(crate) struct Outlets {
    hub: Arc<Hub>,
    journal: Arc<Journal>,
    pumps: Vec<Pump>,
    /// What has been said of each sink, and of the disk.
    told: HashMap<String, SinkStatus>,
    told_of_disk: Health,
    counted_at: Option<Instant>,
}

/// Each sink of a configuration, with its outlet unless it has one already.
pub(crate) type Prepared = Vec<(Sink, Option<Box<dyn Outlet>>)>;

impl Outlets {
    pub fn new(hub: Arc<Hub>, journal: Arc<Journal>) -> Self {
        Self {
            hub,
            journal,
            pumps: Vec::new(),
            told: HashMap::new(),
            told_of_disk: Health::default(),
            counted_at: None,
        }
    }

    /// Does all that can fail, and changes nothing. A sink whose files may have changed is opened anew.
    pub fn prepare(&self, config: &Config) -> Result<Prepared, Error> {
        let hub = self.hub.clone();
        let answerer: Answerer = Arc::new(move |question| control::answer(&hub, question, false));
        let is_same_host = config.host() == self.hub.config().host();
        let prepare = |sink: &Sink| {
            let stays = is_same_host
                && !sink.reads_files()
                && self.pumps.iter().any(|pump| pump.sink == *sink);
            let outlet = (!stays)
                .then(|| sinks::open(sink, &config.host(), Some(answerer.clone())))
                .transpose();
            let failure = |cause| {
                Error::new(
                    format!("cannot use the sink {}: {cause}", sink.name),
                    "mend the configuration",
                )
            };
            Ok((sink.clone(), outlet.map_err(failure)?))
        };
        config.sinks.iter().map(prepare).collect()
    }

    pub fn apply(&mut self, prepared: Prepared) -> Result<(), Error> {
        let mut old = std::mem::take(&mut self.pumps);
        for (sink, outlet) in prepared {
            let same = old.extract_if(.., |pump| pump.sink.name == sink.name).next();
            let new =
                outlet.map(|outlet| Pump::start(sink, outlet, self.journal.clone())).transpose()?;
            self.pumps.extend(new.or(same));
        }
        for name in old.iter().map(|pump| &pump.sink.name) {
            self.told.remove(name);
            match self.journal.dismiss(name) {
                0 => {}
                count => self.hub.warn(
                    None,
                    &format!("the sink {name} has been removed, with {count} records waiting"),
                ),
            }
        }
        Ok(())
    }

    pub fn report(&mut self, is_last: bool) {
        let may_count =
            is_last || self.counted_at.is_none_or(|then| then.elapsed() >= BETWEEN_COUNTS);
        let mut losses = Vec::new();
        for now in self.journal.sinks() {
            let (told, name) = (self.told.entry(now.name.clone()).or_default(), &now.name);
            match (std::mem::replace(&mut told.problem, now.problem.clone()), &now.problem) {
                (None, Some(problem)) => self
                    .hub
                    .warn(None, &format!("the sink {name} fails, so its records wait: {problem}")),
                (Some(_), None) => self.hub.warn(None, &format!("the sink {name} works again")),
                _ => {}
            }
            if may_count && now.dropped > told.dropped {
                let count = now.dropped - std::mem::replace(&mut told.dropped, now.dropped);
                let words = format!(
                    "{count} records for the sink {name}, which refused them or was away past the spool's limit"
                );
                losses.push((json!({"count": count, "sink": name}), words));
            }
        }
        let (disk, told) = (self.journal.health(), &mut self.told_of_disk);
        match (std::mem::replace(&mut told.problem, disk.problem.clone()), disk.problem) {
            (None, Some(problem)) => {
                self.hub.warn(
                    None,
                    &format!("the history cannot be written, so records wait in memory: {problem}"),
                );
            }
            (Some(_), None) => self.hub.warn(None, "the history can be written again"),
            _ => {}
        }
        let lost = disk.lost + if is_last { self.journal.unsaved() as u64 } else { 0 };
        if may_count && lost > told.lost {
            let count = lost - std::mem::replace(&mut told.lost, lost);
            losses.push((
                json!({"count": count, "of": "history"}),
                format!("{count} records, which could not be written to the history"),
            ));
        }
        for (fields, words) in losses {
            self.counted_at = Some(Instant::now());
            self.hub.tell("dropped", None, fields, &words);
        }
    }
}
