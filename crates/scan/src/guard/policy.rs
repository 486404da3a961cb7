//! Which files are scanned, and what becomes of their callers.

use std::time::Duration;

/// What a guard scans and does. Start from the default and change fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Policy {
    /// Whether a file that matches is refused. Otherwise it is only reported.
    pub deny: bool,
    /// With this, files are scanned when they are opened for reading too. Programs, scripts that are
    /// run, libraries and modules always are.
    pub opens: Option<OpenFilter>,
    /// Whether a file that cannot be scanned is refused as well, if matches are.
    pub fail_closed: bool,
    /// A larger file cannot be scanned: 512 MiB by default.
    pub size_limit: u64,
    /// Nor can one that takes longer: 30 seconds by default, and at most an hour.
    pub timeout: Duration,
    /// What waits for a verdict.
    pub hold: Hold,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            deny: false,
            opens: None,
            fail_closed: false,
            size_limit: 512 << 20,
            timeout: Duration::from_secs(30),
            hold: Hold::Thread,
        }
    }
}

/// What waits for a verdict.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Hold {
    /// The thread that wants the file, which sleeps.
    Thread,
    /// The whole guest, which is paused.
    Guest,
}

/// Which opens are scanned. A file must pass each field that is set. The default lets all pass.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct OpenFilter {
    /// The file is one of these, or lies beneath one.
    pub paths: Vec<String>,
    /// It is none of these, and lies beneath none.
    pub excluded_paths: Vec<String>,
    /// Its name ends in a dot and one of these, in any letter case.
    pub extensions: Vec<String>,
    /// It has at most this many bytes.
    pub max_size: Option<u64>,
}

impl OpenFilter {
    pub(super) fn passes_name(&self, name: &[u8]) -> bool {
        let has = |extension: &String| {
            let extension = extension.trim_start_matches(['*', '.']).as_bytes();
            let split = name.len().checked_sub(extension.len()).map(|at| name.split_at(at));
            split.is_some_and(|(stem, end)| {
                stem.ends_with(b".") && end.eq_ignore_ascii_case(extension)
            })
        };
        self.extensions.is_empty() || self.extensions.iter().any(has)
    }

    pub(super) fn needs_path(&self) -> bool {
        !self.paths.is_empty() || !self.excluded_paths.is_empty()
    }

    pub(super) fn passes_path(&self, path: &[u8]) -> bool {
        let holds = |folder: &String| {
            let rest = path.strip_prefix(folder.trim_end_matches('/').as_bytes());
            rest.is_some_and(|rest| matches!(rest, [] | [b'/', ..] | b" (deleted)"))
        };
        // A path that is too long has lost its front, and could lie anywhere.
        !path.starts_with(b"/")
            || (self.paths.is_empty() || self.paths.iter().any(holds))
                && !self.excluded_paths.iter().any(holds)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_extension_is_taken_however_it_is_typed() {
        for typed in ["php", ".php", "*.PHP"] {
            let filter = OpenFilter { extensions: vec![typed.into()], ..OpenFilter::default() };
            let names = ["a.php", "A.Php", ".php", "php", "aphp", "a.php5"];
            assert_eq!(
                names.map(|name| filter.passes_name(name.as_bytes())),
                [true, true, true, false, false, false]
            );
        }
    }

    #[test]
    fn a_folder_holds_whole_names_and_a_cut_path_is_scanned() {
        let (paths, excluded_paths) = (vec!["/srv/".into()], vec!["/srv/log".into()]);
        let filter = OpenFilter { paths, excluded_paths, ..OpenFilter::default() };
        let paths = ["/srv/a", "/srv/logs/a", ".../a", "/srv2/a", "/srv/log/a", "/srv/log"];
        assert_eq!(
            paths.map(|path| filter.passes_path(path.as_bytes())),
            [true, true, true, false, false, false]
        );
    }
}
