//! `trace`, `watch --exact` and the library's breakpoints. The same scenes play on QEMU and on Xen.

mod bed;
mod calls;
mod hiding;
mod qemu;
mod refusals;
mod survival;
mod xen;

use crate::support::{Result, play};

/// A scene that fails may have stalled the guest, so it is the last.
fn perform(scenes: &[(&str, &dyn Fn() -> Result)]) -> Result {
    match scenes.iter().find(|(name, scene)| play(name, scene)) {
        Some((name, _)) => anyhow::bail!("the scene \"{name}\" failed"),
        None => Ok(()),
    }
}
