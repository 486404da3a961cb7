//! The native part of the Python package. It gives plain values, which `python/exoscope` dresses.

mod failure;
mod guest;
mod hooks;
mod objects;
mod process;
mod rows;
mod watch;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::guest::{Guest, Pause};
    #[pymodule_export]
    use super::hooks::{Breakpoint, Breakpoints};
    #[pymodule_export]
    use super::objects::Place;
    #[pymodule_export]
    use super::process::Process;
    #[pymodule_export]
    use super::rows::{escape, vms};
    #[pymodule_export]
    use super::watch::Watch;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
