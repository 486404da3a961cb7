//! The service as a whole: its start, its tick, its reload and its end.

use std::ffi::OsString;
use std::fs::{DirBuilder, File, TryLockError};
use std::net::SocketAddr;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sd_notify::NotifyState;
use serde_json::json;

use crate::config::Config;
use crate::exporter::Exporter;
use crate::guest::End;
use crate::hub::{Console, Hub};
use crate::journal::Journal;
use crate::outlets::Outlets;
use crate::pacer::Pacer;
use crate::roll::Roll;
use crate::{Error, Line, control};

const WORKERS_PATIENCE: Duration = Duration::from_secs(5);
const SINKS_PATIENCE: Duration = Duration::from_secs(3);

/// A running service. Its owner keeps the time.
pub struct Service {
    hub: Arc<Hub>,
    roll: Roll,
    pacer: Pacer,
    outlets: Option<Outlets>,
    metrics: Option<Exporter>,
    _claim: Option<File>,
}

impl Service {
    /// The time between calls of [`Self::tick`].
    pub const TICK: Duration = Duration::from_secs(1);

    /// Watches these targets, or with none every guest of the host, from the first tick on.
    pub fn start(config: Config, targets: Vec<OsString>, console: Console) -> Result<Self, Error> {
        // Each guest takes some ten descriptors.
        let files = getrlimit(Resource::Nofile).maximum;
        let _ = setrlimit(Resource::Nofile, Rlimit { current: files, maximum: files });
        let claim = config.state.as_deref().map(claim).transpose()?;
        let opened = config
            .state
            .as_deref()
            .map(|state| Journal::open(state, config.history))
            .transpose()?;
        let (journal, open) = opened.unzip();
        let hub = Arc::new(Hub::new(config.clone(), journal.clone(), console));
        let mut service = Self {
            roll: Roll::new(hub.clone(), targets, open.unwrap_or_default()),
            pacer: Pacer::new(hub.clone()),
            outlets: journal.map(|journal| Outlets::new(hub.clone(), journal)),
            metrics: None,
            _claim: claim,
            hub,
        };
        service.adopt(config)?;
        // Any user can take the port, and must not keep the guests from being watched.
        if let Err(error) = service.tend_metrics() {
            service.hub.warn(None, &format!("{}; it is tried again each second", error.message));
        }
        service
            .hub
            .config()
            .state
            .iter()
            .try_for_each(|state| control::listen(state, service.hub.clone()))?;
        if crate::worker::must_stay_root() {
            service.hub.warn(
                None,
                "without CAP_SETUID and CAP_SETGID, workers keep the user root, with no capability",
            );
        }
        notify(&[NotifyState::Ready]);
        Ok(service)
    }

    /// Where its metrics are served.
    pub fn metrics_address(&self) -> Option<SocketAddr> {
        self.metrics.as_ref().map(|metrics| metrics.bound)
    }

    /// A way to ask it what `top` shows.
    pub fn line(&self) -> Line {
        Line::within(self.hub.clone())
    }

    /// Takes in the guests that have come and gone, and shares the budget out.
    pub fn tick(&mut self) {
        self.roll.call();
        let _ = self.tend_metrics();
        self.pacer.tick();
        self.outlets.iter_mut().for_each(|outlets| outlets.report(false));
        notify(&[NotifyState::Watchdog]);
    }

    /// Changes over to a new configuration whole, or else keeps the old one and says why.
    pub fn reload(&mut self, loaded: Result<Config, Error>) {
        let user = self.hub.config().user.clone();
        let outcome = loaded.and_then(|config| self.adopt(config));
        self.hub.has_stale_config.store(outcome.is_err(), Ordering::Relaxed);
        match outcome {
            Ok(()) => {
                self.hub.tell("reloaded", None, json!({}), "the new configuration is in force");
                self.roll.reconsider(self.hub.config().user != user);
            }
            Err(error) => self
                .hub
                .warn(None, &format!("the old configuration stays in force: {}", error.message)),
        }
    }

    fn adopt(&mut self, config: Config) -> Result<(), Error> {
        if config.state != self.hub.config().state {
            return Err(Error::new("a change of `state` takes a restart", "restart the service"));
        }
        let prepared = self.outlets.as_ref().map(|outlets| outlets.prepare(&config)).transpose()?;
        if config.metrics != self.hub.config().metrics {
            // The new address may have the old one's port.
            self.metrics = None;
            let started = self.serve_metrics(&config);
            self.metrics = started.inspect_err(|_| _ = self.tend_metrics())?;
        }
        self.hub.journal.iter().for_each(|journal| journal.set_limits(config.history));
        self.hub.set_config(config);
        self.outlets
            .iter_mut()
            .zip(prepared)
            .try_for_each(|(outlets, prepared)| outlets.apply(prepared))
    }

    fn serve_metrics(&self, config: &Config) -> Result<Option<Exporter>, Error> {
        config.metrics.0.map(|address| Exporter::start(address, self.hub.clone())).transpose()
    }

    fn tend_metrics(&mut self) -> Result<(), Error> {
        if self.metrics.is_none() {
            self.metrics = self.serve_metrics(&self.hub.config())?;
        }
        Ok(())
    }

    /// Has every baseline saved, and the sinks take what waits. Says whether every guest could be read.
    pub fn stop(&mut self) -> bool {
        notify(&[NotifyState::Stopping]);
        let (guests, deadline) = (self.hub.guests(), Instant::now() + WORKERS_PATIENCE);
        guests.iter().for_each(|guest| guest.end(End::Stopped));
        for guest in &guests {
            let state = guest
                .wait(deadline.saturating_duration_since(Instant::now()), |state| state.has_ended);
            state.worker.iter().for_each(|worker| worker.kill());
        }
        let deadline = Instant::now() + Self::TICK;
        for guest in &guests {
            drop(
                guest.wait(deadline.saturating_duration_since(Instant::now()), |state| {
                    state.has_ended
                }),
            );
        }
        if let Some((journal, outlets)) = self.hub.journal.as_ref().zip(self.outlets.as_mut()) {
            journal.flush();
            outlets.report(true);
            journal.close(SINKS_PATIENCE);
        }
        !self.hub.has_missed_a_guest.load(Ordering::Relaxed)
    }
}

fn notify(states: &[NotifyState<'_>]) {
    // systemd notices silence by itself.
    let _ = sd_notify::notify(states);
}

fn claim(state: &Path) -> Result<File, Error> {
    let failure = |cause: &dyn std::fmt::Display, hint| {
        Error::new(format!("cannot keep its state in {}: {cause}", state.display()), hint)
    };
    let opened = DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(state)
        .and_then(|()| File::create(state.join("lock")));
    let file = opened
        .map_err(|error| failure(&error, "run as root, or set `state` to a folder of your own"))?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => Err(failure(
            &"another exoscope does",
            "`exoscope top` shows what that one sees; or set another `state`",
        )),
        Err(TryLockError::Error(error)) => {
            Err(failure(&error, "set `state` to a folder on a local disk"))
        }
    }
}
