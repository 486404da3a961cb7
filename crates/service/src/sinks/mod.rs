//! Delivers records. A batch counts as delivered only once the far end has confirmed it, as far as it can.

mod jsonl;
pub(crate) mod nats;
mod syslog;
mod webhook;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use rustls::pki_types::CertificateDer;
use rustls_native_certs::{load_certs_from_paths, load_native_certs};
use serde_json::json;

use crate::config::{Config, Destination, Sink};
use crate::journal::Journal;
use crate::record::Subject;
use crate::{Error, Record, tame};

/// How long a server may take over anything.
const PATIENCE: Duration = Duration::from_secs(10);
const FIRST_RETRY: Duration = Duration::from_millis(250);
const LAST_RETRY: Duration = Duration::from_secs(10);
const IDLE_WAIT: Duration = Duration::from_secs(5);

/// Answers a question of `top`'s, in JSON.
pub(crate) type Answerer = Arc<dyn Fn(&[u8]) -> Vec<u8> + Send + Sync>;

pub(crate) trait Outlet: Send {
    /// Returns how many of them the far end will never take. After an error, all are sent again.
    fn deliver(&mut self, records: &[Record]) -> Result<u64, String>;

    /// Connects, if it needs a connection even while it has nothing to deliver.
    fn tend(&mut self) -> Result<(), String> {
        Ok(())
    }

    fn batch_size(&self) -> usize {
        256
    }
}

/// Checks the settings and reads the files that they name. It connects to nothing.
pub(crate) fn open(
    sink: &Sink,
    host: &str,
    answerer: Option<Answerer>,
) -> Result<Box<dyn Outlet>, String> {
    Ok(match &sink.destination {
        Destination::JsonLines(settings) => Box::new(jsonl::JsonLines(settings.path.clone())),
        Destination::Syslog(settings) => Box::new(syslog::Sender::new(settings)?),
        Destination::Webhook(settings) => Box::new(webhook::Poster::new(settings)?),
        Destination::Nats(settings) => Box::new(nats::Publisher::new(settings, host, answerer)?),
    })
}

/// Those in a file, or else the host's.
fn authorities(own: Option<&Path>) -> Result<Vec<CertificateDer<'static>>, &'static str> {
    let (found, lack) = match own {
        Some(file) => (
            load_certs_from_paths(Some(file), None),
            "the file that `ca` names cannot be read, or holds no certificate in PEM",
        ),
        None => (
            load_native_certs(),
            "this host trusts no certificates; install ca-certificates, or give `ca`",
        ),
    };
    Some(found.certs).filter(|all| !all.is_empty()).ok_or(lack)
}

/// A finding that is plainly a test, and that is grave enough for every sink.
pub(crate) fn test_finding(host: &str) -> Record {
    let (id, summary) =
        (format!("{:016x}", fastrand::u64(..)), "this is a test, and no guest has been touched");
    let fields = json!({
        "id": id, "check": "test", "severity": "critical", "summary": summary, "technique": "",
        "evidence": "somebody ran `exoscope test-sinks`",
    });
    let guest = Subject { name: "exoscope-test".into(), uuid: None };
    Record::new("finding", host, Some(&guest), fields, &format!("test (critical): {summary}"))
}

/// Sends one test finding straight to each sink, all at once. Gives each sink's name and its failure.
pub fn test_sinks(config: &Config) -> Vec<(String, Option<String>)> {
    let (host, record) = (config.host(), [test_finding(&config.host())]);
    let test = |sink| match open(sink, &host, None)?.deliver(&record)? {
        0 => Ok(()),
        _ => Err("the server refuses the record as it is".to_owned()),
    };
    thread::scope(|scope| {
        let tests =
            Vec::from_iter(config.sinks.iter().map(|sink| (sink, scope.spawn(|| test(sink)))));
        let failure = |test: thread::ScopedJoinHandle<'_, _>| {
            test.join().unwrap_or(Err("it has crashed".into())).err()
        };
        tests
            .into_iter()
            .map(|(sink, test)| (sink.name.clone(), failure(test).as_deref().map(tame)))
            .collect()
    })
}

/// Feeds one sink from the journal, until it is dropped.
pub(crate) struct Pump {
    pub sink: Sink,
    is_stopped: Arc<AtomicBool>,
}

impl Pump {
    pub fn start(
        sink: Sink,
        mut outlet: Box<dyn Outlet>,
        journal: Arc<Journal>,
    ) -> Result<Self, Error> {
        let pump = Self { sink, is_stopped: Arc::default() };
        let (name, is_stopped) = (pump.sink.name.clone(), pump.is_stopped.clone());
        journal.enrol(&name, pump.sink.filter);
        crate::spawn("sink", move || {
            let (mut retry, is_on) = (FIRST_RETRY, || !is_stopped.load(Ordering::Relaxed));
            while is_on() {
                let outcome = step(&mut *outlet, &journal, &name, &is_on);
                if outcome == Ok(Step::Inconclusive) {
                    continue;
                }
                if is_on() {
                    journal.note_problem(&name, outcome.as_ref().err().map(|cause| tame(cause)));
                }
                if outcome.is_ok() {
                    retry = FIRST_RETRY;
                } else {
                    // A fleet must not come back to its server all at once.
                    thread::sleep(retry.mul_f64(0.5 + fastrand::f64()));
                    retry = (retry * 2).min(LAST_RETRY);
                }
            }
        })?;
        Ok(pump)
    }
}

impl Drop for Pump {
    fn drop(&mut self) {
        self.is_stopped.store(true, Ordering::Relaxed);
    }
}

#[derive(Debug, PartialEq)]
enum Step {
    /// Records were delivered, or none wait.
    Well,
    /// No finding was there to overtake the backlog, so nothing was tried.
    Inconclusive,
}

fn step(
    outlet: &mut dyn Outlet,
    journal: &Journal,
    name: &str,
    is_on: &dyn Fn() -> bool,
) -> Result<Step, String> {
    outlet.tend()?;
    if let Some(batch) =
        journal.next_batch(name, outlet.batch_size(), IDLE_WAIT)?.filter(|_| is_on())
    {
        let refused = if batch.records.is_empty() { 0 } else { outlet.deliver(&batch.records)? };
        // A count of refusals that is refused must not be counted in its turn, for ever.
        let are_counts = batch
            .records
            .iter()
            .all(|record| record.fields.contains_key("sink") && record.kind() == "dropped");
        journal.advance(name, &batch, if are_counts { 0 } else { refused });
        if batch.overtakes && batch.records.is_empty() {
            return Ok(Step::Inconclusive);
        }
    }
    Ok(Step::Well)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::journal::Change;

    #[test]
    fn a_dead_sink_with_a_backlog_never_seems_well() {
        let state = tempfile::tempdir().unwrap();
        let (journal, _) = Journal::open(state.path(), Default::default()).unwrap();
        journal.enrol("dead", Default::default());
        let mut outlet = jsonl::JsonLines("/dev/full".into());
        let push = |kind| journal.push(Record::new(kind, "hv", None, json!({}), ""), Change::None);
        (0..300).for_each(|_| push("reloaded"));
        for _ in 0..3 {
            push("process-start");
            journal.flush();
            let mut step = || step(&mut outlet, &journal, "dead", &|| true);
            assert_eq!(step(), Ok(Step::Inconclusive));
            assert!(step().is_err());
        }
    }
}
