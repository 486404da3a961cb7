//! Lets one boot serve many tests.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

use anyhow::{Result, ensure};

/// Plays scenes, and keeps the name and the cause of each that has failed.
#[derive(Default)]
pub struct Scenes(Vec<String>);

impl Scenes {
    /// Plays a scene, unless `EXOSCOPE_SCENES` is set and its name holds none of those words.
    pub fn play(&mut self, name: &str, scene: impl FnOnce() -> Result<()>) {
        let chosen = std::env::var("EXOSCOPE_SCENES");
        if chosen.is_ok_and(|words| !words.split(' ').any(|word| name.contains(word))) {
            return println!("{name}: left out");
        }
        let start = Instant::now();
        let outcome = catch_unwind(AssertUnwindSafe(|| scene().unwrap()));
        let verdict = if outcome.is_ok() { "ok" } else { "FAILED" };
        println!("{name}: {verdict} in {:.0?}", start.elapsed());
        if let Err(panic) = outcome {
            let cause = panic.downcast_ref::<String>().map(String::as_str);
            let cause = cause.or(panic.downcast_ref::<&str>().copied()).unwrap_or_default();
            self.0.push(format!("{name}: {cause}"));
        }
    }

    /// Fails if any scene has so far. The causes are repeated, since a long log is read from its end.
    pub fn verdict(&self) -> Result<()> {
        ensure!(self.0.is_empty(), "these scenes failed:\n{}", self.0.join("\n"));
        Ok(())
    }
}
