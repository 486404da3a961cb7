use std::borrow::Cow;
use std::fmt::{self, Write};

/// Text that a guest chose, which may hold any bytes.
///
/// It displays as one harmless line: control and invisible characters, invalid UTF-8 and the
/// backslash are escaped.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GuestText(Vec<u8>);

impl GuestText {
    /// The text up to the first NUL.
    pub(crate) fn from_c(bytes: &[u8]) -> Self {
        Self(bytes[..memchr::memchr(0, bytes).unwrap_or(bytes.len())].to_vec())
    }

    /// The exact bytes.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// The text with nothing escaped, and U+FFFD for invalid UTF-8. It is not safe for a terminal.
    pub fn to_string_lossy(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.0)
    }
}

impl From<&[u8]> for GuestText {
    fn from(bytes: &[u8]) -> Self {
        Self(bytes.to_vec())
    }
}

impl From<&str> for GuestText {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl PartialEq<str> for GuestText {
    fn eq(&self, other: &str) -> bool {
        self.0 == other.as_bytes()
    }
}

impl PartialEq<&str> for GuestText {
    fn eq(&self, other: &&str) -> bool {
        self == *other
    }
}

impl fmt::Display for GuestText {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut escaped = String::with_capacity(self.0.len());
        for chunk in self.0.utf8_chunks() {
            for character in chunk.valid().chars() {
                match character {
                    '"' | '\'' => escaped.push(character),
                    _ => escaped.extend(character.escape_debug()),
                }
            }
            write!(escaped, "{}", chunk.invalid().escape_ascii())?;
        }
        f.pad(&escaped)
    }
}

impl fmt::Debug for GuestText {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{self}\"")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_could_mislead_is_escaped() {
        let text = GuestText::from(&b"a\n\x1b[2J\xff\\ \"caf\xc3\xa9\" \xc2\x9b\xe2\x80\xae"[..]);
        assert_eq!(text.to_string(), r#"a\n\u{1b}[2J\xff\\ "café" \u{9b}\u{202e}"#);
    }
}
