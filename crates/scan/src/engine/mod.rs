//! What judges a file's content.

mod clamd;
mod yara;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

pub(crate) use self::clamd::Clamd;
pub use self::yara::Rules;
pub(crate) use self::yara::{MAX_MATCHES, ensure_complete};

/// The names of the rules that match, or why there is no verdict.
pub(crate) type Answer = Result<Vec<String>, String>;
/// One thread's way to an engine. It is told how long it may take.
pub(crate) type Session<'e> = Box<dyn FnMut(&[u8], Duration) -> Answer + 'e>;

pub(crate) trait Engine: Send + Sync {
    fn session(&self) -> Session<'_>;
}

/// Why an engine cannot be used.
#[derive(Clone, Debug)]
pub struct EngineError {
    /// Its file or its socket.
    pub path: PathBuf,
    /// What is wrong.
    pub cause: String,
    /// The next step.
    pub hint: &'static str,
}

impl EngineError {
    pub(crate) fn new(path: &Path, cause: impl ToString, hint: &'static str) -> Self {
        Self { path: path.into(), cause: cause.to_string(), hint }
    }
}

type Function = dyn Fn(&[u8]) -> Answer + Send + Sync;

/// An engine of your own.
#[derive(Clone)]
pub struct Judge(Arc<Function>);

impl Judge {
    /// `judge` gets a whole file, on one of several threads. It returns the names of what it finds in
    /// it, or why it cannot tell. Its verdicts are remembered.
    pub fn new(
        judge: impl Fn(&[u8]) -> Result<Vec<String>, String> + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(judge))
    }
}

impl fmt::Debug for Judge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Judge")
    }
}

impl Engine for Judge {
    fn session(&self) -> Session<'_> {
        Box::new(|bytes, _| self.0(bytes))
    }
}
