//! A guest: its listings, memory, symbols and checks.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use exoscope::{CheckName, CheckOptions, GuestText, KernelFile, OpenOptions, Profile, Space};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};

use crate::failure::{Handle, exception, run};
use crate::objects::Place;
use crate::process::{Batches, Process};
use crate::rows::{self, Row, Text, row};

const MAX_READ: usize = 1 << 30;

type Rows<'py> = PyResult<Vec<Bound<'py, PyDict>>>;

#[pyclass(frozen)]
pub struct Guest {
    handle: Arc<Handle<exoscope::Guest>>,
    batches: Batches,
    pub profile: Option<Profile>,
    #[pyo3(get)]
    pub target: OsString,
    #[pyo3(get)]
    uuid: Option<String>,
    name: GuestText,
}

#[pyclass(frozen)]
pub struct Pause(Handle<exoscope::Pause>);

/// Which checks run, and what they accept.
#[derive(FromPyObject)]
pub struct Choice(Vec<String>, Vec<String>, Vec<(String, String)>, Option<PathBuf>);

fn open_file<T: Send, E: ToString + Send>(
    py: Python<'_>,
    path: Option<&Path>,
    open: fn(&Path) -> Result<T, E>,
) -> PyResult<Option<T>> {
    let Some(path) = path else { return Ok(None) };
    run(py, || Ok(open(path)))?.map(Some).map_err(|error| {
        let message = GuestText::from(
            format!("cannot use \"{}\": {}", path.display(), error.to_string()).as_str(),
        );
        exception(
            py,
            "BadFile",
            &message.to_string(),
            "check the path, and that the file is of the guest's kernel",
        )
    })
}

pub fn open_profile(py: Python<'_>, path: Option<&Path>) -> PyResult<Option<Profile>> {
    open_file(py, path, |path| Profile::open(path))
}

impl Choice {
    pub fn options(&self, py: Python<'_>) -> PyResult<CheckOptions> {
        let (Self(only, skip, allow, kernel), mut options) = (self, CheckOptions::default());
        let check = |name: &String| {
            CheckName::from_name(name).ok_or_else(|| {
                let all =
                    Vec::from_iter(CheckName::ALL.iter().map(|check| check.as_str())).join(", ");
                PyValueError::new_err(format!("there is no check {name:?}; there are {all}"))
            })
        };
        options.only = only.iter().map(check).collect::<PyResult<_>>()?;
        options.skip = skip.iter().map(check).collect::<PyResult<_>>()?;
        for (name, identity) in allow {
            options.allow.insert(check(name)?, identity);
        }
        options.kernel = open_file(py, kernel.as_deref(), |path| KernelFile::open(path))?;
        Ok(options)
    }
}

/// No id means physical memory, and zero the kernel's.
fn space(pid: Option<u32>) -> Space {
    match pid {
        None => Space::Physical,
        Some(0) => Space::Kernel,
        Some(pid) => Space::Process(pid),
    }
}

fn within_limit(size: usize) -> PyResult<usize> {
    let refusal =
        || PyValueError::new_err(format!("one read may have {} MiB at most", MAX_READ >> 20));
    Some(size).filter(|size| *size <= MAX_READ).ok_or_else(refusal)
}

#[pymethods]
impl Guest {
    #[new]
    fn new(py: Python<'_>, target: OsString, profile: Option<PathBuf>) -> PyResult<Self> {
        let mut options = OpenOptions::default();
        options.profile = open_profile(py, profile.as_deref())?;
        let guest = run(py, || exoscope::Guest::open_with(&target, &options, |_, _| {}))?;
        rows::warn(py, guest.warnings())?;
        rows::warn(py, guest.ensure_whole().err().map(|error| error.cause().into()).as_slice())?;
        let (name, uuid) = (guest.name().into(), guest.uuid().map(Into::into));
        Ok(Self {
            handle: Arc::new(Handle::new(guest, "guest")),
            batches: Batches::default(),
            profile: options.profile,
            target,
            name,
            uuid,
        })
    }

    #[getter]
    fn name(&self) -> Text<'_> {
        Text(&self.name)
    }

    fn settle(&self, py: Python<'_>) {
        self.batches.settle(py);
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.settle(py);
        self.handle.close(py, |_| Ok(()))
    }

    fn info<'py>(&self, py: Python<'py>) -> Row<'py> {
        rows::info(py, &self.handle.with(py, exoscope::Guest::info)?)
    }

    fn processes(&self, py: Python<'_>) -> PyResult<Vec<Process>> {
        self.batches.list(py, &self.handle)
    }

    fn threads(&self, py: Python<'_>) -> PyResult<Vec<Process>> {
        let listing = self.handle.with(py, exoscope::Guest::threads)?;
        rows::warn(py, &listing.warnings)?;
        listing.rows.iter().map(|thread| Process::described(py, thread)).collect()
    }

    fn modules<'py>(&self, py: Python<'py>) -> Rows<'py> {
        rows::list(py, &self.handle.with(py, exoscope::Guest::modules)?, rows::module)
    }

    fn sockets<'py>(&self, py: Python<'py>) -> Rows<'py> {
        rows::list(py, &self.handle.with(py, exoscope::Guest::sockets)?, rows::socket)
    }

    fn regions<'py>(&self, py: Python<'py>, pid: Option<u32>) -> Rows<'py> {
        rows::list(py, &self.handle.with(py, |guest| guest.maps(pid))?, rows::region)
    }

    fn files<'py>(&self, py: Python<'py>, pid: Option<u32>) -> Rows<'py> {
        rows::list(py, &self.handle.with(py, |guest| guest.files(pid))?, rows::file)
    }

    fn log<'py>(&self, py: Python<'py>) -> Rows<'py> {
        rows::list(py, &self.handle.with(py, exoscope::Guest::log)?, rows::message)
    }

    fn tracing_hooks<'py>(&self, py: Python<'py>) -> Rows<'py> {
        rows::list(py, &self.handle.with(py, exoscope::Guest::hooks)?, rows::tracing_hook)
    }

    fn check<'py>(&self, py: Python<'py>, choice: Choice) -> Row<'py> {
        let options = choice.options(py)?;
        rows::report(py, &self.handle.with(py, |guest| guest.check_with(&options))?)
    }

    fn read<'py>(
        &self,
        py: Python<'py>,
        pid: Option<u32>,
        address: u64,
        size: usize,
        is_partial: bool,
    ) -> PyResult<Bound<'py, PyBytes>> {
        let mut bytes = vec![0; within_limit(size)?];
        let len = self.handle.with(py, |guest| match is_partial {
            true => guest.read_some(space(pid), address, &mut bytes),
            false => guest.read(space(pid), address, &mut bytes).map(|()| size),
        })?;
        PyBytes::new_with(py, len, |copy| {
            copy.copy_from_slice(&bytes[..len]);
            Ok(())
        })
    }

    fn read_text<'py>(
        &self,
        py: Python<'py>,
        pid: u32,
        address: u64,
        limit: usize,
    ) -> PyResult<Bound<'py, PyAny>> {
        let limit = within_limit(limit)?;
        Text(&self.handle.with(py, |guest| guest.read_text(space(Some(pid)), address, limit))?)
            .into_pyobject(py)
    }

    fn translate(&self, py: Python<'_>, pid: u32, address: u64) -> PyResult<u64> {
        self.handle.with(py, |guest| guest.translate(space(Some(pid)), address))
    }

    fn ram(&self, py: Python<'_>) -> PyResult<Vec<(u64, u64)>> {
        self.handle.with(py, |guest| {
            Ok(guest.ram().into_iter().map(|range| (range.start, range.end)).collect())
        })
    }

    fn symbol(&self, py: Python<'_>, name: &str) -> PyResult<u64> {
        self.handle.with(py, |guest| guest.symbol(name))
    }

    fn symbol_at<'py>(
        &self,
        py: Python<'py>,
        address: u64,
    ) -> PyResult<Option<Bound<'py, PyDict>>> {
        let row = |symbol: exoscope::Symbol| row!(py, name: Text(&symbol.name), address: symbol.address, module: symbol.module.as_ref().map(Text));
        self.handle.with(py, |guest| guest.symbol_at(address))?.map(row).transpose()
    }

    fn variable(&self, py: Python<'_>, name: &str) -> PyResult<Place> {
        Place::find(py, &self.handle, |guest| guest.variable(name))
    }

    fn object(&self, py: Python<'_>, type_name: &str, address: u64) -> PyResult<Place> {
        Place::find(py, &self.handle, |guest| guest.object(type_name, address))
    }

    fn offset_of(&self, py: Python<'_>, type_name: &str, path: &str) -> PyResult<u64> {
        self.handle.with(py, |guest| guest.offset_of(type_name, path))
    }

    fn registers(&self, py: Python<'_>) -> PyResult<BTreeMap<u32, BTreeMap<&'static str, u64>>> {
        let sets = self.handle.with(py, exoscope::Guest::registers)?;
        Ok(sets.iter().map(|set| (set.vcpu(), set.iter().collect())).collect())
    }

    fn pause(&self, py: Python<'_>) -> PyResult<Pause> {
        Ok(Pause(Handle::new(self.handle.with(py, exoscope::Guest::pause)?, "pause")))
    }

    fn volatility_table(&self, py: Python<'_>) -> PyResult<String> {
        self.handle.with(py, exoscope::Guest::volatility_table)
    }
}

#[pymethods]
impl Pause {
    fn resume(&self, py: Python<'_>) -> PyResult<()> {
        self.0.close(py, exoscope::Pause::resume)
    }
}
