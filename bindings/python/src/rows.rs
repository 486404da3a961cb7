//! Records as dictionaries. Their keys are those of the command's JSON.

use std::net::SocketAddr;
use std::time::SystemTime;

use exoscope::{
    Descriptor, Endpoint, Event, Fact, Finding, GuestText, HeldSocket, Hook, Info, Listing,
    LogRecord, Mapping, Module, Process, Report,
};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyDict, PyString, PyType};

pub type Row<'py> = PyResult<Bound<'py, PyDict>>;

macro_rules! row {
    ($py:expr, $($key:ident: $value:expr),* $(,)?) => {{
        let row = pyo3::types::PyDict::new($py);
        $(row.set_item(pyo3::intern!($py, stringify!($key)), $value)?;)*
        Ok(row)
    }};
}
pub(crate) use row;

/// It becomes an `exoscope.Text`.
pub struct Text<'a>(pub &'a GuestText);

impl<'py> IntoPyObject<'py> for Text<'_> {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        static CLASS: PyOnceLock<Py<PyType>> = PyOnceLock::new();
        let class = CLASS.import(py, "exoscope.text", "Text")?;
        match str::from_utf8(self.0.as_bytes()) {
            Ok(text) => class.call1((PyString::new(py, text),)),
            Err(_) => {
                class.call1((PyBytes::new(py, self.0.as_bytes()), "utf-8", "surrogateescape"))
            }
        }
    }
}

/// Bytes as one harmless line.
#[pyfunction]
pub fn escape(bytes: &[u8]) -> String {
    GuestText::from(bytes).to_string()
}

/// Issues each as a `GuestWarning`.
pub fn warn(py: Python<'_>, warnings: &[String]) -> PyResult<()> {
    warnings.iter().try_for_each(|warning| {
        py.import("exoscope.errors")?.call_method1("warn", (warning,)).map(drop)
    })
}

pub fn list<'py, T>(
    py: Python<'py>,
    listing: &Listing<T>,
    row: fn(Python<'py>, &T) -> Row<'py>,
) -> PyResult<Vec<Bound<'py, PyDict>>> {
    warn(py, &listing.warnings)?;
    listing.rows.iter().map(|item| row(py, item)).collect()
}

/// A guest's clock may say anything, so times are plain seconds since 1970.
fn seconds(time: Option<SystemTime>) -> Option<f64> {
    Some(time?.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_secs_f64())
}

#[pyfunction]
pub fn vms(py: Python<'_>) -> PyResult<Vec<Bound<'_, PyDict>>> {
    let row = |vm: exoscope::Vm| row!(py, name: Text(&vm.name.as_str().into()), target: vm.target, hypervisor: vm.hypervisor, pid: vm.pid, uuid: vm.uuid, id: vm.id);
    crate::failure::run(py, || Ok(exoscope::vms()))?.into_iter().map(row).collect()
}

pub fn info<'py>(py: Python<'py>, info: &Info) -> Row<'py> {
    row!(py,
        source: &info.source,
        memory_bytes: info.memory_bytes,
        kernel: info.release.as_ref().map(Text),
        banner: info.banner.as_ref().map(Text),
        hostname: info.hostname.as_ref().map(Text),
        architecture: info.architecture.to_string(),
        page_size: info.page_size,
        paging_levels: info.paging_levels,
        page_table: info.page_table,
        kaslr_offset: info.kaslr_offset,
        uptime_seconds: info.uptime.map(|uptime| uptime.as_secs_f64()),
        boot_time: seconds(info.boot_time),
        types_from: info.types_from.to_string(),
        checks: Vec::from_iter(info.checks.iter().map(|check| check.as_str())),
    )
}

/// What an outline lacks.
pub fn details<'py>(py: Python<'py>, process: &Process) -> Row<'py> {
    row!(py,
        ppid: process.ppid,
        uid: process.uid,
        euid: process.euid,
        gid: process.gid,
        state: process.state.letter(),
        kernel_thread: process.kernel_thread,
        threads: process.threads,
        start_time: seconds(process.start_time),
        rss_bytes: process.resident_bytes,
        virtual_bytes: process.virtual_bytes,
        cmdline: process.command_line.as_ref().map(Text),
        container: process.container.as_ref().map(Text),
        container_pid: process.container_pid,
    )
}

pub fn module<'py>(py: Python<'py>, module: &Module) -> Row<'py> {
    row!(py, name: Text(&module.name), size: module.size, state: module.state.to_string(), base: module.base, address: module.address)
}

pub fn socket<'py>(
    py: Python<'py>,
    HeldSocket { socket, pid, name, fd, .. }: &HeldSocket,
) -> Row<'py> {
    let end = |end: &Endpoint| {
        if let Endpoint::Unix(path) = end { path.clone() } else { end.to_string().as_str().into() }
    };
    let version = if matches!(socket.local, Endpoint::Ip(SocketAddr::V6(_))) { "6" } else { "" };
    row!(py,
        pid: pid,
        name: name.as_ref().map(Text),
        fd: fd,
        protocol: format!("{}{version}", socket.protocol),
        type: socket.kind,
        local: Text(&end(&socket.local)),
        remote: Text(&end(&socket.remote)),
        state: socket.state.to_string(),
        uid: socket.uid,
        inode: socket.inode,
        peer_inode: socket.peer_inode,
        namespace: socket.namespace,
        address: socket.address,
    )
}

pub fn region<'py>(py: Python<'py>, region: &Mapping) -> Row<'py> {
    row!(py,
        pid: region.pid,
        name: Text(&region.name),
        start: region.start,
        end: region.end,
        readable: region.readable,
        writable: region.writable,
        executable: region.executable,
        shared: region.shared,
        offset: region.offset,
        device: region.device,
        inode: region.inode,
        path: region.path.as_ref().map(Text),
    )
}

pub fn file<'py>(py: Python<'py>, file: &Descriptor) -> Row<'py> {
    row!(py,
        pid: file.pid,
        name: Text(&file.name),
        fd: file.fd,
        path: file.path.as_ref().map(Text),
        type: file.kind.map(|kind| kind.to_string()),
        flags: file.flags,
        position: file.position,
        device: file.device,
        inode: file.inode,
    )
}

pub fn message<'py>(py: Python<'py>, record: &LogRecord) -> Row<'py> {
    row!(py,
        sequence: record.sequence,
        seconds: record.logged_after.as_secs_f64(),
        level: record.level,
        facility: record.facility,
        message: Text(&record.text),
    )
}

pub fn tracing_hook<'py>(py: Python<'py>, hook: &Hook) -> Row<'py> {
    row!(py,
        mechanism: hook.mechanism.to_string(),
        site: Text(&hook.site),
        owner: Text(&hook.owner),
        handler: Text(&hook.handler),
        redirects: hook.redirects,
        identity: Text(&hook.identity),
    )
}

fn finding<'py>(py: Python<'py>, finding: &Finding) -> Row<'py> {
    let facts = PyDict::new(py);
    for (name, fact) in &finding.facts {
        match fact {
            Fact::Number(number) | Fact::Address(number) => facts.set_item(name, number)?,
            Fact::Text(text) => facts.set_item(name, Text(text))?,
            _ => {}
        }
    }
    row!(py,
        id: &finding.id,
        check: finding.check.as_str(),
        severity: finding.severity.to_string(),
        summary: &finding.summary,
        evidence: &finding.evidence,
        technique: finding.technique,
        facts: facts,
    )
}

pub fn report<'py>(py: Python<'py>, report: &Report) -> Row<'py> {
    row!(py,
        findings: report.findings.iter().map(|one| finding(py, one)).collect::<PyResult<Vec<_>>>()?,
        completed: Vec::from_iter(report.completed.iter().map(|check| check.as_str())),
        incomplete: Vec::from_iter(report.incomplete.iter().map(|(check, reason)| (check.as_str(), reason))),
        warnings: &report.warnings,
    )
}

pub fn event<'py>(py: Python<'py>, event: &Event) -> Row<'py> {
    let described = |process| crate::process::Process::described(py, process);
    match event {
        Event::Attached { kernel, .. } => {
            row!(py, kind: "attached", message: format!("Linux {kernel}"))
        }
        Event::ProcessStart { process, exec, .. } => {
            row!(py, kind: "process-start", process: described(process)?, exec: exec)
        }
        Event::ProcessExit(process) => row!(py, kind: "process-exit", process: described(process)?),
        Event::ModuleLoad(one) => row!(py, kind: "module-load", module: module(py, one)?),
        Event::ModuleUnload(one) => row!(py, kind: "module-unload", module: module(py, one)?),
        Event::HookAttach(hook) => row!(py, kind: "hook-attach", hook: tracing_hook(py, hook)?),
        Event::HookDetach(hook) => row!(py, kind: "hook-detach", hook: tracing_hook(py, hook)?),
        Event::Finding(one) => row!(py, kind: "finding", finding: finding(py, one)?, id: &one.id),
        Event::Cleared { id, check, .. } => {
            row!(py, kind: "cleared", id: id, message: check.as_str())
        }
        Event::Paused { reason, .. } => row!(py, kind: "paused", message: reason),
        Event::Resumed => row!(py, kind: "resumed"),
        Event::Rebooted => row!(py, kind: "rebooted"),
        Event::Saved => row!(py, kind: "saved"),
        Event::Restored => row!(py, kind: "restored"),
        Event::Crashed => row!(py, kind: "crashed"),
        Event::Detached { reason, .. } => row!(py, kind: "detached", message: reason),
        Event::Warning(message) => row!(py, kind: "warning", message: message),
        other => row!(py, kind: "warning", message: format!("{other:?}")),
    }
}
