//! Lets one boot serve many tests.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

use anyhow::{Result, ensure};

/// Plays a scene, unless `EXOSCOPE_SCENES` is set and its name holds none of those words. Says whether
/// it failed.
pub fn play(name: &str, scene: impl FnOnce() -> Result<()>) -> bool {
    let chosen = std::env::var("EXOSCOPE_SCENES");
    if chosen.is_ok_and(|words| !words.split(' ').any(|word| name.contains(word))) {
        println!("{name}: left out");
        return false;
    }
    let start = Instant::now();
    let outcome = catch_unwind(AssertUnwindSafe(|| scene().unwrap()));
    println!(
        "{name}: {} in {:.0?}",
        if outcome.is_ok() { "ok" } else { "FAILED" },
        start.elapsed()
    );
    outcome.is_err()
}

/// The scenes that have failed. Each is played all the same.
#[derive(Default)]
pub struct Scenes(Vec<String>);

impl Scenes {
    /// See [`play`].
    pub fn play(&mut self, name: &str, scene: impl FnOnce() -> Result<()>) {
        self.0.extend(play(name, scene).then(|| name.to_owned()));
    }

    /// Fails if any has.
    pub fn end(self) -> Result<()> {
        ensure!(self.0.is_empty(), "these scenes failed: {:?}", self.0);
        Ok(())
    }
}
