//! Breakpoints that call Python's functions.

use std::sync::Arc;

use exoscope::{BreakpointOptions, Hit, Site};
use pyo3::prelude::*;

use crate::failure::{Handle, run};
use crate::guest::Guest;
use crate::rows::{self, Row, Text, row};

/// It is shared, so that no lock is held while a breakpoint is set and a callback may be running.
#[pyclass(frozen)]
pub struct Breakpoints(Handle<Arc<exoscope::Breakpoints>>);

#[pyclass(frozen)]
pub struct Breakpoint(Handle<exoscope::Breakpoint>);

#[derive(FromPyObject)]
enum Where {
    Function(String),
    Address(u64),
}

fn describe<'py>(py: Python<'py>, hit: &Hit<'_>) -> Row<'py> {
    let caller = hit.caller();
    row!(py,
        vcpu: hit.vcpu(),
        address: hit.address(),
        general: hit.registers().to_vec(),
        pid: caller.map(|caller| caller.pid),
        tid: caller.map(|caller| caller.tid),
        uid: caller.map(|caller| caller.uid),
        name: caller.map(|caller| caller.name()).as_ref().map(Text),
        task_address: caller.map(|caller| caller.address),
    )
}

#[pymethods]
impl Breakpoints {
    #[new]
    fn new(py: Python<'_>, guest: &Guest) -> PyResult<Self> {
        let mut options = BreakpointOptions::default();
        options.profile = guest.profile.clone();
        Ok(Self(Handle::new(
            Arc::new(run(py, || exoscope::Breakpoints::attach(&guest.target, &options))?),
            "hook",
        )))
    }

    fn set(
        &self,
        py: Python<'_>,
        site: Where,
        pid: Option<u32>,
        callback: Py<PyAny>,
    ) -> PyResult<Breakpoint> {
        let site = match (site, pid) {
            (Where::Function(name), _) => Site::Function(name),
            (Where::Address(address), None) => Site::Kernel(address),
            (Where::Address(address), Some(pid)) => Site::Process { pid, address },
        };
        let call = move |hit: &Hit<'_>| {
            Python::try_attach(|py| {
                if let Err(error) = describe(py, hit).and_then(|hit| callback.call1(py, (hit,))) {
                    error.write_unraisable(py, None);
                }
            });
        };
        let all = self.0.with(py, |all| Ok(all.clone()))?;
        let (breakpoint, warnings) = run(py, move || Ok((all.set(site, call)?, all.warnings())))?;
        let breakpoint = Breakpoint(Handle::new(breakpoint, "hook"));
        rows::warn(py, &warnings).map(|()| breakpoint)
    }

    fn has_ended(&self, py: Python<'_>) -> PyResult<bool> {
        self.0.with(py, |all| Ok(all.has_ended()))
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.0.close(py, |all| Arc::into_inner(all).map_or(Ok(()), exoscope::Breakpoints::detach))
    }
}

#[pymethods]
impl Breakpoint {
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.0.close(py, |_| Ok(()))
    }
}
