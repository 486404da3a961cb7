//! The hooks and programs that the user knows.

use std::str::FromStr;

use exoscope_linux::GuestText;
use foldhash::HashSet;

use crate::{CheckName, Finding};

const VERSION: &str = "1";
const BYTE_ORDER_MARK: char = '\u{feff}';
/// How much of a line an error quotes.
const QUOTED: usize = 60;

/// Findings to accept. Its text has a check's name and a finding's identity on each line.
///
/// ```
/// let list: exoscope_detect::AllowList = "# Our crash reporter\n\
///     helper-path core_pattern=/srv/bin/report".parse()?;
/// # Ok::<(), exoscope_detect::AllowListError>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AllowList(HashSet<(CheckName, String)>);

/// A line of an allow-list that cannot be understood.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {cause}")]
pub struct AllowListError {
    line: usize,
    cause: String,
}

impl AllowList {
    /// Accepts the findings of this check that have this identity.
    pub fn insert(&mut self, check: CheckName, identity: &str) {
        self.0.insert((check, identity.trim().to_owned()));
    }

    /// Accepts what another list does, too.
    pub fn merge(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    pub(crate) fn accepts(&self, finding: &Finding) -> bool {
        let is_listed = |identity: String| self.0.contains(&(finding.check, identity));
        !self.0.is_empty() && finding.allow_as().is_some_and(is_listed)
    }

    fn add_line(&mut self, line: &str) -> Result<(), String> {
        let (word, rest) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
        let quoted = |text: &str| GuestText::from(&*text.chars().take(QUOTED).collect::<String>());
        match (CheckName::from_name(word), rest.trim()) {
            (Some(check), _) if !check.has_identities() => {
                return Err(format!(
                    "no healthy guest has what {check} finds, so none of it can be allowed; skip the check instead"
                ));
            }
            (Some(check), "") => return Err(format!("{check} lacks the identity of a finding")),
            (Some(check), identity) => self.insert(check, identity),
            (None, VERSION) if word.eq_ignore_ascii_case("version") => {}
            (None, other) if word.eq_ignore_ascii_case("version") => {
                return Err(format!(
                    "it is of version {}, but only {VERSION} is known",
                    quoted(other)
                ));
            }
            (None, _) => {
                return Err(format!(
                    "\"{}\" is no check's name; start a comment with #",
                    quoted(word)
                ));
            }
        }
        Ok(())
    }
}

impl FromStr for AllowList {
    type Err = AllowListError;

    fn from_str(text: &str) -> Result<Self, AllowListError> {
        let (mut list, text) = (Self::default(), text.replace("\r\n", "\n"));
        for (index, line) in text.split(['\n', '\r']).enumerate() {
            let line = line.trim_start_matches(BYTE_ORDER_MARK).trim();
            if !line.is_empty() && !line.starts_with('#') {
                list.add_line(line).map_err(|cause| AllowListError { line: index + 1, cause })?;
            }
        }
        Ok(list)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn error(text: &str) -> String {
        text.parse::<AllowList>().unwrap_err().to_string()
    }

    #[test]
    fn a_list_reads_the_same_however_it_was_saved() {
        let mut expected = AllowList::default();
        expected.insert(CheckName::Preload, "/opt/My Lib#2.so");
        for text in [
            "preload /opt/My Lib#2.so",
            "\u{feff}Version 1\r\n\r\n# Ours\r\n  PRELOAD\t/opt/My Lib#2.so \r\n",
            "# Ours\rpreload  /opt/My Lib#2.so\r",
        ] {
            assert_eq!(text.parse(), Ok(expected.clone()), "{text:?}");
        }
    }

    #[test]
    fn a_bad_line_is_named() {
        assert_eq!(
            error("\r\nOur list"),
            "line 2: \"Our\" is no check's name; start a comment with #"
        );
        assert_eq!(error("preload "), "line 1: preload lacks the identity of a finding");
        assert!(error("hidden-process 12").ends_with("skip the check instead"));
        assert_eq!(error("version 2"), "line 1: it is of version 2, but only 1 is known");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn an_error_is_one_short_harmless_line(text in prop::collection::vec(any::<char>(), 0..400)) {
            if let Err(error) = String::from_iter(text).parse::<AllowList>() {
                let message = error.to_string();
                prop_assert!(message.len() < 800 && !message.contains(char::is_control));
            }
        }
    }
}
