//! Processes. A listing reads only their names, and the rest of them all when any of it is first wanted.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};
use std::time::Duration;

use exoscope::{GuestText, ProcessOutline};
use pyo3::exceptions::PyAttributeError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;

use crate::failure::Handle;
use crate::rows::{self, Text};

const DETAILS: [&str; 13] = [
    "ppid",
    "uid",
    "euid",
    "gid",
    "state",
    "kernel_thread",
    "threads",
    "start_time",
    "rss_bytes",
    "virtual_bytes",
    "cmdline",
    "container",
    "container_pid",
];

type Described = Arc<HashMap<(u32, Duration), exoscope::Process>>;

/// The details that one listing has yet to read, or has read.
struct Batch {
    guest: Arc<Handle<exoscope::Guest>>,
    described: OnceLock<Described>,
}

/// The listings of a guest that are still in use.
#[derive(Default)]
pub struct Batches(Mutex<Vec<Weak<Batch>>>);

fn describe(py: Python<'_>, guest: &Handle<exoscope::Guest>) -> PyResult<Described> {
    let all = guest.with(py, exoscope::Guest::processes)?.rows.into_iter();
    Ok(Arc::new(all.map(|process| ((process.pid, process.started_after), process)).collect()))
}

impl Batches {
    pub fn list(
        &self,
        py: Python<'_>,
        guest: &Arc<Handle<exoscope::Guest>>,
    ) -> PyResult<Vec<Process>> {
        let listing = guest.with(py, exoscope::Guest::process_outlines)?;
        rows::warn(py, &listing.warnings)?;
        let batch = Arc::new(Batch { guest: guest.clone(), described: OnceLock::new() });
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if all.len() == all.capacity() {
            all.retain(|batch| batch.strong_count() > 0);
        }
        all.push(Arc::downgrade(&batch));
        let process = |ProcessOutline { pid, name, started_after, address, .. }| Process {
            pid,
            tid: pid,
            name,
            started_after,
            address,
            batch: Some(batch.clone()),
            details: PyOnceLock::new(),
        };
        Ok(listing.rows.into_iter().map(process).collect())
    }

    /// Reads what is still to be read, since it soon cannot be. A guest that is gone has no details.
    pub fn settle(&self, py: Python<'_>) {
        let all = std::mem::take(&mut *self.0.lock().unwrap_or_else(PoisonError::into_inner));
        let mut described = None;
        for batch in
            all.iter().filter_map(Weak::upgrade).filter(|batch| batch.described.get().is_none())
        {
            let described =
                described.get_or_insert_with(|| describe(py, &batch.guest).unwrap_or_default());
            let _ = batch.described.set(described.clone());
        }
    }
}

/// A process, or one thread of it. What could not be read is None.
#[pyclass(frozen, module = "exoscope")]
pub struct Process {
    #[pyo3(get)]
    pid: u32,
    #[pyo3(get)]
    tid: u32,
    #[pyo3(get)]
    address: u64,
    name: GuestText,
    started_after: Duration,
    batch: Option<Arc<Batch>>,
    details: PyOnceLock<Py<PyDict>>,
}

impl Process {
    pub fn described(py: Python<'_>, process: &exoscope::Process) -> PyResult<Self> {
        let &exoscope::Process { pid, tid, address, started_after, .. } = process;
        let details = PyOnceLock::new();
        let _ = details.set(py, rows::details(py, process)?.unbind());
        Ok(Self {
            pid,
            tid,
            address,
            name: process.name.clone(),
            started_after,
            batch: None,
            details,
        })
    }

    fn details(&self, py: Python<'_>) -> PyResult<&Py<PyDict>> {
        self.details.get_or_try_init(py, || {
            let batch = self.batch.as_ref().expect("the others are described from the start");
            if batch.described.get().is_none() {
                let _ = batch.described.set(describe(py, &batch.guest)?);
            }
            let own =
                batch.described.get().and_then(|all| all.get(&(self.pid, self.started_after)));
            Ok(own
                .map_or_else(|| Ok(PyDict::new(py)), |process| rows::details(py, process))?
                .unbind())
        })
    }
}

#[pymethods]
impl Process {
    #[getter]
    fn name(&self) -> Text<'_> {
        Text(&self.name)
    }

    #[getter]
    fn start_seconds(&self) -> f64 {
        self.started_after.as_secs_f64()
    }

    fn __getattr__<'py>(&self, py: Python<'py>, name: &str) -> PyResult<Option<Bound<'py, PyAny>>> {
        if !DETAILS.contains(&name) {
            return Err(PyAttributeError::new_err(format!(
                "'Process' object has no attribute '{name}'"
            )));
        }
        self.details(py)?.bind(py).get_item(name)
    }

    fn __dir__(&self) -> Vec<&str> {
        ["pid", "tid", "name", "address", "start_seconds"].into_iter().chain(DETAILS).collect()
    }

    /// Two are equal if they are the same thread, whenever each was listed.
    fn __eq__(&self, other: &Self) -> bool {
        (self.tid, self.started_after) == (other.tid, other.started_after)
    }

    fn __hash__(&self) -> u64 {
        self.tid.into()
    }

    fn __repr__(&self) -> String {
        format!("Process(pid={}, name={:?})", self.pid, self.name)
    }
}
