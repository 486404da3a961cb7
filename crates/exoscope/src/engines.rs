use std::path::PathBuf;

use exoscope_scan::EngineError;

use crate::error::Problem;
use crate::{Error, ErrorKind, Result, ScannerOptions};

/// Scan engines, their threads and their verdicts. Guards that share one scan equal content once.
#[derive(Clone)]
pub struct Scanner(pub(crate) exoscope_scan::Scanner);

impl Scanner {
    /// Compiles the rules, reaches the daemon and starts the threads.
    pub fn new(options: &ScannerOptions) -> Result<Self> {
        Ok(Self(exoscope_scan::Scanner::new(options)?))
    }

    /// Compiles the rules again, and forgets every verdict. If that fails, nothing changes.
    pub fn reload(&self) -> Result<()> {
        Ok(self.0.reload()?)
    }
}

/// YARA rules for [`Guest::scan`](crate::Guest::scan).
pub struct Rules(pub(crate) exoscope_scan::Rules);

impl Rules {
    /// Compiles these files, and the `.yar` and `.yara` files in these folders.
    pub fn load(paths: &[PathBuf]) -> Result<Self> {
        Ok(Self(exoscope_scan::Rules::load(paths)?))
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.0.count()
    }
}

impl From<EngineError> for Error {
    fn from(EngineError { path, cause, hint }: EngineError) -> Self {
        Problem::quoting(ErrorKind::BadEngine, &cause, hint)
            .at(&path.as_os_str().as_encoded_bytes().into())
    }
}
