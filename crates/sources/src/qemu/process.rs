//! A QEMU process, as the host's `/proc` shows it.

use std::fs::{self, File};
use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use exoscope_memory::{Presence, SourceLost};
use procfs::ProcError;
use procfs::process::{MemoryMap, Process, all_processes};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use serde_json::json;

use super::command_line::{CommandLine, Properties};
use super::qmp::Qmp;
use crate::{OpenError, Vm};

/// The monitor that libvirt holds for as long as the guest runs.
const LIBVIRT_MONITOR: &str = "charmonitor";

pub(crate) struct QemuProcess {
    process: Process,
    pub(super) command_line: CommandLine,
}

/// Notices the end of a process, even if another takes its id.
pub(crate) struct Running(OwnedFd);

impl Presence for Running {
    fn check(&self) -> Result<(), SourceLost> {
        let ended = poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(&Timespec::default()));
        if ended == Ok(1) { Err(exited()) } else { Ok(()) }
    }
}

pub(crate) fn exited() -> SourceLost {
    SourceLost("QEMU has exited".into())
}

/// Every QEMU on this host that emulates a machine.
pub(crate) fn processes() -> Vec<QemuProcess> {
    let all = all_processes().into_iter().flatten().flatten();
    all.filter_map(QemuProcess::read).filter(QemuProcess::runs_a_guest).collect()
}

impl QemuProcess {
    pub fn new(pid: i32) -> Option<Self> {
        Self::read(Process::new(pid).ok()?).filter(Self::runs_a_guest)
    }

    fn read(process: Process) -> Option<Self> {
        let mut bytes = Vec::new();
        process.open_relative("cmdline").ok()?.read_to_end(&mut bytes).ok()?;
        let arguments = String::from_utf8_lossy(&bytes).split('\0').map(str::to_owned).collect();
        Some(Self { process, command_line: CommandLine::new(arguments) })
    }

    fn runs_a_guest(&self) -> bool {
        let program = self.command_line.program();
        // Under Xen, a QEMU only serves a domain's devices.
        (program.starts_with("qemu-system-") || ["qemu-kvm", "kvm", "qemu"].contains(&program))
            && self.command_line.values(&["xen-domid"]).next().is_none()
    }

    /// The QEMU that answers on this connection: the process that holds its first vCPU's thread.
    pub(super) fn behind(qmp: &mut Qmp) -> Result<Self, OpenError> {
        let thread = qmp.execute("query-cpus-fast", json!({}))?[0]["thread-id"].as_i64();
        let thread = thread.and_then(|thread| i32::try_from(thread).ok());
        // In a container, QEMU knows its threads by other ids than we do.
        let holds_thread = |process: &Process| {
            let statuses = process
                .tasks()
                .into_iter()
                .flatten()
                .flatten()
                .filter_map(|task| task.status().ok());
            statuses.into_iter().any(|status| {
                status.nspid.and_then(|ids| ids.last().copied()).or(Some(status.pid)) == thread
            })
        };
        let peer = qmp
            .peer()
            .and_then(|pid| Process::new(pid).ok())
            .filter(holds_thread)
            .and_then(Self::read);
        let owner = || Self::new(Process::new(thread?).ok()?.status().ok()?.tgid);
        peer.or_else(owner).ok_or_else(|| {
            OpenError::not_found(
                "the QEMU behind this socket is no process of this host",
                "run exoscope on the host that runs QEMU, outside any container",
            )
        })
    }

    pub fn pid(&self) -> i32 {
        self.process.pid
    }

    pub fn vm(&self) -> Vm {
        let line = &self.command_line;
        let target = format!("pid:{}", self.pid());
        let id = line.values(&["id"]).last().map(str::to_owned);
        let is_libvirt = line
            .each(&["chardev"], "backend")
            .any(|device| device.get("id") == Some(LIBVIRT_MONITOR));
        let smbios = line.merged(&["smbios"], "type");
        Vm {
            name: line.merged(&["name"], "guest").get("guest").unwrap_or(&target).to_owned(),
            hypervisor: if is_libvirt {
                "libvirt"
            } else if id.is_some() {
                "proxmox"
            } else {
                "qemu"
            },
            pid: Some(self.pid() as u32),
            uuid: line.values(&["uuid"]).last().or(smbios.get("uuid")).map(str::to_ascii_lowercase),
            id,
            target,
        }
    }

    /// The paths on which it listens for QMP, other than libvirt's.
    pub(super) fn qmp_sockets(&self) -> Vec<PathBuf> {
        let line = &self.command_line;
        let plain =
            line.values(&["qmp", "qmp-pretty"]).filter_map(|value| value.strip_prefix("unix:"));
        let monitors: Vec<Properties> = line
            .each(&["mon"], "chardev")
            .filter(|mon| mon.get("mode") == Some("control"))
            .collect();
        let is_qmp = |device: &Properties| {
            let id = device.get("id");
            id != Some(LIBVIRT_MONITOR)
                && monitors.iter().any(|monitor| monitor.get("chardev") == id)
        };
        (plain.map(|value| Properties::parse(value, "path")))
            .chain(line.each(&["chardev"], "backend").filter(is_qmp))
            .filter_map(|socket| self.listening_path(&socket))
            .collect()
    }

    /// The path on which the GDB stub of its command line listens.
    pub(super) fn stub_socket(&self) -> Option<PathBuf> {
        let socket = match self.command_line.values(&["gdb"]).last()?.split_once(':')? {
            ("unix", value) => Properties::parse(value, "path"),
            ("chardev", id) => self
                .command_line
                .each(&["chardev"], "backend")
                .find(|device| device.get("id") == Some(id))?,
            _ => return None,
        };
        self.listening_path(&socket)
    }

    pub(super) fn has_stub_option(&self) -> bool {
        self.command_line.values(&["gdb"]).next().is_some()
    }

    fn listening_path(&self, socket: &Properties) -> Option<PathBuf> {
        socket.get("server").filter(|&server| server != "off")?;
        Some(Path::new(&format!("/proc/{}/cwd", self.pid())).join(socket.get("path")?))
    }

    /// What tells it from every other process since the host booted.
    pub fn key(&self) -> String {
        format!("qemu-{}-{}", self.pid(), self.process.stat().map_or(0, |stat| stat.starttime))
    }

    pub fn presence(&self) -> Result<Running, OpenError> {
        let pidfd = Pid::from_raw(self.pid()).map(|pid| pidfd_open(pid, PidfdFlags::empty()));
        match pidfd {
            Some(Ok(pidfd)) => Ok(Running(pidfd)),
            Some(Err(rustix::io::Errno::SRCH)) | None => Err(self.gone()),
            Some(Err(error)) => Err(OpenError::unusable(
                format!("cannot follow QEMU (pid {}): {error}", self.pid()),
                "the host needs Linux 5.3 or later, and a free file descriptor",
            )),
        }
    }

    pub(super) fn maps(&self) -> Result<Vec<MemoryMap>, OpenError> {
        match self.process.maps() {
            Ok(maps) if !maps.0.is_empty() => Ok(maps.0),
            Err(ProcError::PermissionDenied(_)) => Err(self.denied()),
            Ok(_) | Err(ProcError::NotFound(_)) => Err(self.gone()),
            Err(error) => Err(OpenError::unusable(
                format!("cannot read the mappings of QEMU (pid {}): {error}", self.pid()),
                "try again, and check that /proc is mounted",
            )),
        }
    }

    pub fn holds_open(&self, file: &Path) -> bool {
        let Ok(wanted) = fs::metadata(file) else { return false };
        let is_file = |path: &PathBuf| {
            fs::metadata(path)
                .is_ok_and(|found| (found.dev(), found.ino()) == (wanted.dev(), wanted.ino()))
        };
        self.descriptors().any(|path| is_file(&path))
    }

    /// The file behind a mapping, which may have no name.
    pub(super) fn open_mapped(&self, map: &MemoryMap) -> Option<File> {
        // This is exact, but only for root. QEMU also keeps each backend's file open.
        let exact =
            format!("/proc/{}/map_files/{:x}-{:x}", self.pid(), map.address.0, map.address.1);
        let device = rustix::fs::makedev(map.dev.0 as u32, map.dev.1 as u32);
        let is_same = |path: &PathBuf| {
            fs::metadata(path).is_ok_and(|found| (found.dev(), found.ino()) == (device, map.inode))
        };
        let open = |path: PathBuf| {
            fs::metadata(&path)
                .ok()
                .filter(fs::Metadata::is_file)
                .and_then(|_| File::open(path).ok())
        };
        open(exact.into()).or_else(|| open(self.descriptors().find(is_same)?))
    }

    fn descriptors(&self) -> impl Iterator<Item = PathBuf> {
        fs::read_dir(format!("/proc/{}/fd", self.pid()))
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path())
    }

    pub(super) fn denied(&self) -> OpenError {
        OpenError::denied(
            format!("permission denied to the memory of QEMU (pid {})", self.pid()),
            "run as root or with CAP_SYS_PTRACE; `exoscope doctor` says more",
        )
    }

    pub(super) fn gone(&self) -> OpenError {
        OpenError::not_found(
            format!("QEMU (pid {}) has exited", self.pid()),
            "`exoscope vms` lists the running guests",
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Stock QEMU refuses `-id`, which Proxmox adds, so no lab guest can have it.
    #[test]
    fn a_proxmox_guest_has_its_vmid_its_uuid_and_one_socket() {
        let arguments = "/usr/bin/kvm -id 104 -name db,debug-threads=on -no-shutdown \
            -chardev socket,id=qmp,path=/run/104.qmp,server=on,wait=off -mon chardev=qmp,mode=control \
            -chardev socket,id=qmp-event,path=/run/events,reconnect=5 -mon chardev=qmp-event,mode=control \
            -chardev socket,id=qga0,path=/run/104.qga,server=on,wait=off \
            -smbios type=1,uuid=0B7E-55AA";
        let command_line = CommandLine::new(arguments.split(' ').map(Into::into).collect());
        let qemu = QemuProcess { process: Process::myself().unwrap(), command_line };
        let guest = qemu.vm();
        assert!(qemu.runs_a_guest());
        assert_eq!((guest.name.as_str(), guest.hypervisor), ("db", "proxmox"));
        assert_eq!((guest.id.as_deref(), guest.uuid.as_deref()), (Some("104"), Some("0b7e-55aa")));
        assert_eq!(qemu.qmp_sockets(), [Path::new("/run/104.qmp")]);
    }
}
