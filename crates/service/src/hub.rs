//! What all the service's threads share.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::config::Config;
use crate::guest::Guest;
use crate::journal::{Change, Journal};
use crate::keeper::Pool;
use crate::record::Subject;
use crate::status::{GuestDetail, HostStatus};
use crate::{Record, lock};

/// Shows each record to whoever runs the service. The second argument says whether a sink takes records.
pub type Console = Box<dyn Fn(&Record, bool) + Send + Sync>;

pub(crate) struct Hub {
    config: Mutex<Arc<Config>>,
    console: Console,
    pub journal: Option<Arc<Journal>>,
    pub guests: Mutex<Vec<Arc<Guest>>>,
    pub pool: Pool,
    /// All but its guests and sinks.
    pub status: Mutex<HostStatus>,
    /// Images are written one at a time, so that their quota holds.
    pub dump_turn: Mutex<()>,
    pub has_missed_a_guest: AtomicBool,
    pub has_stale_config: AtomicBool,
}

impl Hub {
    pub fn new(config: Config, journal: Option<Arc<Journal>>, console: Console) -> Self {
        Self {
            config: Arc::new(config).into(),
            console,
            journal,
            guests: Mutex::default(),
            pool: Pool::default(),
            status: Mutex::default(),
            dump_turn: Mutex::default(),
            has_missed_a_guest: false.into(),
            has_stale_config: false.into(),
        }
    }

    pub fn config(&self) -> Arc<Config> {
        lock(&self.config).clone()
    }

    pub fn set_config(&self, config: Config) {
        *lock(&self.config) = Arc::new(config);
    }

    pub fn guests(&self) -> Vec<Arc<Guest>> {
        lock(&self.guests).clone()
    }

    /// A record of now, about a guest or else the host.
    pub fn record(
        &self,
        kind: &str,
        guest: Option<&Subject>,
        fields: Value,
        words: &str,
    ) -> Record {
        Record::new(kind, &self.config().host(), guest, fields, words)
    }

    pub fn emit(&self, record: Record, change: Change) {
        let has_sinks = !self.config().sinks.is_empty();
        if let Some(journal) = &self.journal {
            journal.push(record.clone(), change);
        }
        (self.console)(&record, has_sinks);
    }

    pub fn tell(&self, kind: &str, guest: Option<&Subject>, fields: Value, words: &str) {
        self.emit(self.record(kind, guest, fields, words), Change::None);
    }

    pub fn warn(&self, guest: Option<&Subject>, message: &str) {
        self.tell("warning", guest, json!({"message": message}), message);
    }

    pub fn host_status(&self) -> HostStatus {
        let (config, status) = (self.config(), lock(&self.status).clone());
        HostStatus {
            host: config.host(),
            budget: config.budget.0,
            guests: self.guests().iter().filter_map(|guest| guest.status()).collect(),
            sinks: self.journal.as_ref().map(|journal| journal.sinks()).unwrap_or_default(),
            ..status
        }
    }

    pub fn detail(&self, key: &str) -> GuestDetail {
        self.guests()
            .iter()
            .find(|guest| guest.key == key)
            .map(|guest| guest.detail())
            .unwrap_or_default()
    }
}
