//! The engines, the threads that run them, and their verdicts. Any number of guests can share them.

use std::num::NonZero;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::{Duration, Instant};

use exoscope_hooks::lock;
use lru::LruCache;

use crate::engine::{Answer, Clamd, Engine, EngineError, Judge, Rules, Session};
use crate::spool::{Budget, Spool};

const MAX_VERDICTS: NonZero<usize> = NonZero::new(1 << 17).unwrap();
const MAX_THREADS: usize = 256;
const BETWEEN_VERSIONS: Duration = Duration::from_secs(60);
/// For the forecast of a scan's time, each file counts as this much larger than it is.
const FIXED_BYTES: u64 = 256 << 10;

/// Which engines judge files. Start from the default and change fields. A file that any of them
/// recognises is a match.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ScannerOptions {
    /// Files of YARA rules, and folders of them.
    pub yara: Vec<PathBuf>,
    /// The Unix socket of ClamAV's daemon.
    pub clamd: Option<PathBuf>,
    /// An engine of your own.
    pub judge: Option<Judge>,
    /// How many files are scanned at once: as many as there are processors, from 4 to 16.
    pub threads: usize,
}

impl Default for ScannerOptions {
    fn default() -> Self {
        let threads = thread::available_parallelism().map_or(1, NonZero::get).clamp(4, 16);
        Self { yara: Vec::new(), clamd: None, judge: None, threads }
    }
}

/// Engines that are ready. Their threads end with the last clone.
#[derive(Clone)]
pub struct Scanner {
    shared: Arc<Shared>,
    tasks: Sender<Task>,
    pub(crate) budget: Budget,
}

struct Shared {
    options: ScannerOptions,
    edition: Mutex<Arc<Edition>>,
    /// Picoseconds for each byte, lately.
    pace: AtomicU64,
}

/// The engines between two reloads, and what they have said.
struct Edition {
    engines: Vec<Arc<dyn Engine>>,
    verdicts: Mutex<LruCache<[u8; 32], Vec<String>>>,
}

struct Task {
    spool: Spool,
    deadline: Instant,
    reply: Sender<Answer>,
}

impl Edition {
    fn new(engines: Vec<Arc<dyn Engine>>) -> Arc<Self> {
        Arc::new(Self { engines, verdicts: Mutex::new(LruCache::new(MAX_VERDICTS)) })
    }

    fn load(options: &ScannerOptions) -> Result<Arc<Self>, EngineError> {
        let mut engines: Vec<Arc<dyn Engine>> = Vec::new();
        if !options.yara.is_empty() {
            engines.push(Arc::new(Rules::load(&options.yara)?));
        }
        engines.extend(options.clamd.clone().map(|socket| Arc::new(Clamd::new(socket)) as _));
        engines.extend(options.judge.clone().map(|judge| Arc::new(judge) as _));
        if engines.is_empty() {
            return Err(EngineError::new(
                Path::new(""),
                "there is no engine",
                "give YARA rules, or clamd's socket",
            ));
        }
        Ok(Self::new(engines))
    }

    fn verdict(&self, sha256: &[u8; 32]) -> Option<Vec<String>> {
        lock(&self.verdicts).get(sha256).cloned()
    }
}

impl Scanner {
    /// Compiles the rules, reaches the daemon and starts the threads.
    pub fn new(options: &ScannerOptions) -> Result<Self, EngineError> {
        let edition = Mutex::new(Edition::load(options)?);
        let clamd = options.clamd.clone().map(Clamd::new);
        clamd.iter().try_for_each(Clamd::ping)?;
        let shared =
            Arc::new(Shared { options: options.clone(), edition, pace: AtomicU64::new(0) });
        let (tasks, inbox) = mpsc::channel();
        let inbox = Arc::new(Mutex::new(inbox));
        let start = |job: Box<dyn FnOnce() + Send>| {
            let failed =
                |error| EngineError::new(Path::new(""), error, "check the limit on processes");
            thread::Builder::new().name("scanner".into()).spawn(job).map(drop).map_err(failed)
        };
        for _ in 0..options.threads.clamp(1, MAX_THREADS) {
            let (shared, inbox) = (shared.clone(), inbox.clone());
            start(Box::new(move || shared.work(&inbox)))?;
        }
        if let Some(clamd) = clamd {
            let shared = Arc::downgrade(&shared);
            start(Box::new(move || follow_updates(&clamd, &shared)))?;
        }
        Ok(Self { shared, tasks, budget: Budget::default() })
    }

    /// Compiles the rules again, and forgets every verdict. If that fails, nothing changes.
    pub fn reload(&self) -> Result<(), EngineError> {
        let edition = Edition::load(&self.shared.options)?;
        *lock(&self.shared.edition) = edition;
        Ok(())
    }

    /// The rules that match this content, if it has been scanned since the last reload.
    pub(crate) fn verdict(&self, sha256: &[u8; 32]) -> Option<Vec<String>> {
        self.shared.edition().verdict(sha256)
    }

    pub(crate) fn submit(&self, spool: Spool, deadline: Instant) -> Receiver<Answer> {
        let (reply, answer) = mpsc::channel();
        let _ = self.tasks.send(Task { spool, deadline, reply });
        answer
    }

    /// How long a file of this size is likely to take.
    pub(crate) fn forecast(&self, size: u64) -> Duration {
        let pace = self.shared.pace.load(Ordering::Relaxed);
        Duration::from_nanos(pace.saturating_mul(size + FIXED_BYTES) / 1000)
    }
}

impl Shared {
    fn edition(&self) -> Arc<Edition> {
        lock(&self.edition).clone()
    }

    fn work(&self, inbox: &Mutex<Receiver<Task>>) {
        let next = || lock(inbox).recv().ok();
        let mut waiting = next();
        while waiting.is_some() {
            let edition = self.edition();
            let mut sessions: Vec<Session<'_>> =
                edition.engines.iter().map(|engine| engine.session()).collect();
            let mut is_sound = true;
            while let Some(task) =
                waiting.take_if(|_| is_sound && Arc::ptr_eq(&edition, &self.edition()))
            {
                let answer =
                    catch_unwind(AssertUnwindSafe(|| self.judge(&edition, &mut sessions, &task)));
                is_sound = answer.is_ok();
                let Task { spool, reply, .. } = task;
                drop(spool);
                let _ = reply.send(answer.unwrap_or_else(|_| Err("an engine has panicked".into())));
                waiting = next();
            }
        }
    }

    fn judge(&self, edition: &Edition, sessions: &mut [Session<'_>], task: &Task) -> Answer {
        let (sha256, start) = (task.spool.sha256(), Instant::now());
        if let Some(rules) = edition.verdict(&sha256) {
            return Ok(rules);
        }
        let (mut rules, mut failure) = (Vec::new(), None);
        let ask_each = |bytes: &[u8]| {
            for session in sessions {
                let left = task.deadline.checked_duration_since(Instant::now());
                match left
                    .ok_or_else(|| "the engines are too busy".into())
                    .and_then(|left| session(bytes, left))
                {
                    Ok(more) => rules.extend(more),
                    Err(cause) => failure = Some(cause),
                }
            }
        };
        task.spool.lend(ask_each).map_err(|error| format!("its copy cannot be read: {error}"))?;
        match failure {
            Some(cause) if rules.is_empty() => return Err(cause),
            Some(_) => return Ok(rules),
            None => _ = lock(&edition.verdicts).put(sha256, rules.clone()),
        }
        let pace = (start.elapsed().as_nanos() as u64).saturating_mul(1000)
            / (task.spool.len + FIXED_BYTES);
        self.pace.store(pace.midpoint(self.pace.load(Ordering::Relaxed)), Ordering::Relaxed);
        Ok(rules)
    }
}

/// Forgets every verdict when clamd gets new signatures.
fn follow_updates(clamd: &Clamd, shared: &Weak<Shared>) {
    let mut known = clamd.version();
    loop {
        thread::sleep(BETWEEN_VERSIONS);
        let Some(shared) = shared.upgrade() else { return };
        if let Some(version) = clamd.version().filter(|version| known.as_ref() != Some(version)) {
            known = Some(version);
            let mut edition = lock(&shared.edition);
            *edition = Edition::new(edition.engines.clone());
        }
    }
}
