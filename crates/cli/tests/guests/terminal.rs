//! The command in a terminal of tmux's.

use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use crate::support::{Outcome, PROGRAM, Result, eventually};

pub struct Terminal(TempDir);

impl Terminal {
    pub fn start(words: &str) -> Result<Self> {
        Self::after("true", words)
    }

    /// Also keeps all that is sent to the terminal in a file.
    pub fn recorded(words: &str, file: &Path) -> Result<Self> {
        Self::after(&format!("tmux pipe-pane \"cat >'{}'\"", file.display()), words)
    }

    fn after(first: &str, words: &str) -> Result<Self> {
        let terminal = Self(tempfile::tempdir()?);
        let line = format!("{first}; '{PROGRAM}' {words}; echo ended $?; sleep 600");
        terminal.tmux(&["new-session", "-d", "-x", "130", "-y", "40", &line]);
        Ok(terminal)
    }

    pub fn tmux(&self, words: &[&str]) -> String {
        let mut tmux = Command::new("tmux");
        let outcome = Outcome::of(
            tmux.args(["-u", "-f", "/dev/null", "-S"])
                .arg(self.0.path().join("socket"))
                .args(words),
        );
        assert_eq!(outcome.status, Some(0), "{outcome:?}");
        outcome.stdout
    }

    pub fn wait_for(&self, texts: &[&str]) -> Result<String> {
        let screen = || self.tmux(&["capture-pane", "-p"]);
        let has_all = |screen: &String| texts.iter().all(|text| screen.contains(text));
        eventually("the screen", || Ok(Some(screen()).filter(has_all)))
            .map_err(|error| error.context(screen()))
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = Command::new("tmux")
            .arg("-S")
            .arg(self.0.path().join("socket"))
            .arg("kill-server")
            .status();
    }
}
