use std::fmt::Display;
use std::path::Path;

use exoscope::GuestText;

/// What went wrong, and the next step. Both are safe to print.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    /// What went wrong.
    pub message: String,
    /// The next step.
    pub hint: String,
}

/// This crate's result.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub(crate) fn new(message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { message: message.into(), hint: hint.into() }
    }

    pub(crate) fn reading(path: &Path, cause: impl Display, hint: &str) -> Self {
        Self::new(format!("cannot read {}: {cause}", quoted_path(path)), hint)
    }

    pub(crate) fn writing(path: &Path, cause: impl Display) -> Self {
        let hint = "check the folder's rights and free space, or give another with --out";
        Self::new(format!("cannot write {}: {cause}", quoted_path(path)), hint)
    }
}

impl From<exoscope::Error> for Error {
    fn from(error: exoscope::Error) -> Self {
        Self::new(error.to_string(), error.hint())
    }
}

/// Text from outside, cut short and made harmless, for a message.
pub(crate) fn quoted(text: &str) -> String {
    const LONGEST: usize = 200;
    let end = text.char_indices().nth(LONGEST).map_or(text.len(), |(end, _)| end);
    let more = if end < text.len() { "..." } else { "" };
    format!("\"{}{more}\"", GuestText::from(&text[..end]))
}

pub(crate) fn quoted_path(path: &Path) -> String {
    format!("\"{}\"", GuestText::from(path.as_os_str().as_encoded_bytes()))
}
