//! Waits for a guest whose machine has ended, where the hypervisor makes it another.

use std::time::{Duration, Instant};

use exoscope_memory::{Run, Source, SourceLost};

const RETRY: Duration = Duration::from_millis(200);
/// A toolstack that restarts a guest begins at once.
const RESTART_PATIENCE: Duration = Duration::from_secs(60);

pub(super) struct Away {
    /// How the last machine ended.
    pub ending: Run,
    /// When it ceased to exist. The toolstack may keep it for inspection.
    gone_since: Option<Instant>,
    next_try: Instant,
}

/// Where the guest runs now.
pub(super) enum Return {
    SameMachine,
    NewMachine(Source),
}

impl Away {
    /// Starts to wait, if the guest may come back.
    pub fn new(source: &Source) -> Option<Self> {
        source.succession.as_ref()?;
        let may_return = |run: &Run| matches!(run, Run::Suspended | Run::Rebooting | Run::Crashed);
        let ending = source.run().filter(may_return)?;
        Some(Self { ending, gone_since: None, next_try: Instant::now() })
    }

    pub fn poll(&mut self, source: &Source) -> Result<Option<Return>, SourceLost> {
        let now = Instant::now();
        if now < self.next_try {
            return Ok(None);
        }
        self.next_try = now + RETRY;
        if let Some(next) = source.succession.as_ref().and_then(|succession| succession.next()) {
            return Ok(Some(Return::NewMachine(next)));
        }
        let Err(lost) = source.check_presence() else {
            return Ok((source.run() != Some(self.ending)).then_some(Return::SameMachine));
        };
        // A saved guest may be restored at any time.
        if self.ending != Run::Suspended
            && now - *self.gone_since.get_or_insert(now) >= RESTART_PATIENCE
        {
            return Err(SourceLost(format!("{lost}, and was not started again")));
        }
        Ok(None)
    }
}
