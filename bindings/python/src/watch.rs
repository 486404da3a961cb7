//! A watch. Python does the waiting, so that a signal reaches it.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use exoscope::{BreakpointOptions, WatchOptions};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::failure::{Handle, run};
use crate::guest::{Choice, open_profile};
use crate::rows;

#[pyclass(frozen)]
pub struct Watch(Handle<exoscope::Watch>);

#[pymethods]
impl Watch {
    #[new]
    fn new(
        py: Python<'_>,
        target: OsString,
        profile: Option<PathBuf>,
        interval: f64,
        is_exact: bool,
        choice: Choice,
    ) -> PyResult<Self> {
        let mut options = WatchOptions::default();
        options.interval = Duration::try_from_secs_f64(interval)
            .map_err(|_| PyValueError::new_err("the interval must be 0 or more seconds"))?;
        options.exact = is_exact.then(BreakpointOptions::default);
        (options.checks, options.profile) =
            (choice.options(py)?, open_profile(py, profile.as_deref())?);
        Ok(Self(Handle::new(run(py, || exoscope::Watch::open(&target, &options))?, "watch")))
    }

    fn until_next_sweep(&self, py: Python<'_>) -> PyResult<Option<f64>> {
        self.0.with(py, |watch| Ok(watch.until_next_sweep().map(|wait| wait.as_secs_f64())))
    }

    fn sweep<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyDict>>> {
        self.0
            .with(py, exoscope::Watch::sweep)?
            .iter()
            .map(|event| rows::event(py, event))
            .collect()
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.0.close(py, |mut watch| watch.remove_breakpoints().map(drop))
    }
}
