//! Waits for a guest whose machine has ended, where the hypervisor makes it another.

use std::time::{Duration, Instant};

use exoscope_memory::{Run, Source, SourceLost};

/// Each try lists the host's guests, so they grow rarer as the wait goes on.
const FIRST_RETRY: Duration = Duration::from_millis(200);
const LAST_RETRY: Duration = Duration::from_secs(1);
/// A toolstack that restarts a guest begins at once.
const RESTART_PATIENCE: Duration = Duration::from_secs(60);
/// A guest that switched itself off seldom comes back, and then does so within seconds.
const POWER_OFF_PATIENCE: Duration = Duration::from_secs(10);

pub(super) const SHUT_DOWN: &str = "the guest has shut down";

pub(super) struct Away {
    /// How the last machine ended.
    pub ending: Run,
    /// When it ceased to exist. The toolstack may keep it for inspection.
    gone_since: Option<Instant>,
    next_try: Instant,
    retry: Duration,
}

/// Where the guest runs now.
pub(super) enum Return {
    SameMachine,
    NewMachine(Box<Source>),
}

impl Away {
    /// Starts to wait, if the guest may come back.
    pub fn new(source: &Source) -> Option<Self> {
        let ending =
            source.run_of_only_boot().filter(|&run| run == Run::Suspended || run.has_ended())?;
        Some(Self { ending, gone_since: None, next_try: Instant::now(), retry: FIRST_RETRY })
    }

    pub fn poll(&mut self, source: &Source) -> Result<Option<Return>, SourceLost> {
        let now = Instant::now();
        if now < self.next_try {
            return Ok(None);
        }
        self.next_try = now + self.retry;
        self.retry = self.retry.mul_f64(1.1).min(LAST_RETRY);
        if let Some(next) = source.succession.as_ref().and_then(|succession| succession.next()) {
            // Its building may yet fail, and be tried again.
            self.gone_since = None;
            return Ok(
                (next.run() != Some(Run::Unstarted)).then(|| Return::NewMachine(Box::new(next)))
            );
        }
        let lost = match source.check_presence() {
            Err(lost) => lost,
            Ok(()) if source.run() != Some(self.ending) => return Ok(Some(Return::SameMachine)),
            Ok(()) if self.ending == Run::PoweredOff => SourceLost(SHUT_DOWN.into()),
            Ok(()) => return Ok(None),
        };
        let waited = now - *self.gone_since.get_or_insert(now);
        match self.ending {
            Run::PoweredOff if waited >= POWER_OFF_PATIENCE => Err(lost),
            Run::Rebooting | Run::Crashed if waited >= RESTART_PATIENCE => {
                Err(SourceLost(format!("{lost}, and was not started again")))
            }
            // A saved guest may be restored at any time.
            _ => Ok(None),
        }
    }
}
