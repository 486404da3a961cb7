//! Images that the real tools have made.

mod inside;
mod libvirt;
mod others;
mod qemu;

use std::fs::File;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::support::{Outcome, Result, run};

/// Runs a script on the host, with paths for its arguments.
#[track_caller]
fn host(script: &str, paths: &[&Path]) -> String {
    let outcome = Outcome::of(Command::new("bash").args(["-ec", script, "bash"]).args(paths));
    assert_eq!(outcome.status, Some(0), "{outcome:?}");
    outcome.stdout.trim_end().into()
}

/// Expects the image to be named so, and to give no finding but that of a crash.
#[track_caller]
fn assert_named_and_clean(image: &Path, source: &str) -> Value {
    let check = run("check --json --skip guest-panic", image);
    assert_eq!((check.status, check.stdout.as_str()), (Some(0), ""), "{source}: {check:?}");
    let info = run("info --json", image).rows().remove(0);
    assert_eq!(info["source"], source);
    info
}

/// Cuts an image shorter and shorter. It is never taken for whole, and shows nothing new.
fn assert_cuts_are_told(image: &Path) -> Result {
    let (whole, size) = (run("ps --json", image).rows(), image.metadata()?.len());
    for percent in [90, 50, 10] {
        File::options().write(true).open(image)?.set_len(size / 100 * percent)?;
        let listing = run("ps --json", image);
        assert!(listing.stderr.contains("cut off"), "{percent}: {listing:?}");
        for row in listing.rows() {
            assert!(whole.iter().any(|known| known["pid"] == row["pid"]), "invented: {row}");
        }
        let check = run("check --json --skip guest-panic", image);
        assert_eq!((check.status, check.stdout.as_str()), (Some(2), ""), "{percent}: {check:?}");
    }
    Ok(())
}
