//! Real Xen on an emulated machine, with a shell in dom0 and in each guest.

mod domain;
mod emulator;
mod job;
mod release;
mod root;
mod trace;
mod words;

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ops::Deref;
use std::path::PathBuf;

use anyhow::Result;

pub use self::domain::{Config, Domain, GuestType};
pub use self::job::Job;
pub use self::release::Release;
pub use self::trace::Trace;
pub use self::words::XenWords;
use crate::{Guest, Kernel, Shell, launch};

/// How many jobs and consoles can be open at once.
const PORTS: usize = 16;
/// With SMAP dom0 crashes at its entry, and with RDTSCP a PVH guest does.
const CPU: &str = "max,-smap,-rdtscp";
/// Without the last two, emulation corrupts the vector registers of every domain.
const XEN_ARGUMENTS: &str = "console=com2 com2=115200 noreboot dom0_max_vcpus=1 dom0_vcpus_pin \
    bootscrub=off spec-ctrl=no,eager-fpu=1";
const LINUX_ARGUMENTS: &str = "console=hvc0 quiet mitigations=off cryptomgr.notests";

/// A Xen host to boot. Start from [`Host::new`] and change fields.
#[derive(Clone, Debug)]
pub struct Host {
    /// Its hypervisor and tools.
    pub release: Release,
    /// The kernels that its guests can boot.
    pub kernels: Vec<Kernel>,
    /// Programs of this host to put on dom0's `PATH`, each with its name there.
    pub programs: Vec<(PathBuf, &'static str)>,
    /// Whether dom0 gets the QEMU that HVM guests need.
    pub with_hvm: bool,
    /// How much RAM is left for guests, in MiB.
    pub guest_mib: u64,
    /// How many processors it has. dom0 keeps to the first, and each has a thread of this host's.
    pub cpus: u32,
    /// Files to put at dom0's root.
    pub files: Vec<PathBuf>,
}

/// A Xen host that runs. Its shell is dom0's, and dropping it ends all its guests.
pub struct Dom0 {
    machine: Guest,
    release: Release,
    free_ports: RefCell<VecDeque<usize>>,
}

impl Host {
    /// A host with this build of exoscope, for guests that boot one kernel.
    pub fn new(release: Release, kernel: Kernel, exoscope: impl Into<PathBuf>) -> Self {
        Self {
            release,
            kernels: vec![kernel],
            programs: vec![(exoscope.into(), "exoscope")],
            with_hvm: false,
            guest_mib: 1024,
            cpus: 1,
            files: Vec::new(),
        }
    }

    /// Starts the machine and waits for dom0's shell.
    pub fn boot(&self) -> Result<Dom0> {
        const DOM0_MIB: u64 = 1536;
        let mut qemu = emulator::command()?;
        let (name, folder) = launch::prepare(&mut qemu)?;
        let dir = folder.path().display();
        let kernel = root::kernel()?;
        let initramfs = root::build(self, &kernel, folder.path())?;
        let accelerator = if self.cpus == 1 { "tcg,thread=single" } else { "tcg,thread=multi" };
        qemu.args(["-machine", "q35", "-accel", accelerator, "-cpu", CPU, "-no-reboot"]);
        qemu.args(["-smp", &self.cpus.to_string()]);
        qemu.args(["-m", &format!("{}M", DOM0_MIB + self.guest_mib + 128)]);
        qemu.args(["-serial", "null", "-serial", &format!("file:{dir}/console")]);
        qemu.args(["-device", "virtio-serial-pci", "-chardev", "stdio,id=shell"]);
        qemu.args(["-device", &format!("virtserialport,chardev=shell,nr={}", PORTS + 1)]);
        for port in 1..=PORTS {
            let socket = format!("socket,id=port{port},path={dir}/port{port},server=on,wait=off");
            qemu.args(["-chardev", &socket]);
            qemu.args(["-device", &format!("virtserialport,chardev=port{port},nr={port}")]);
        }
        qemu.arg("-kernel").arg(self.release.files()?.join("xen"));
        qemu.args(["-append", &format!("{XEN_ARGUMENTS} dom0_mem={DOM0_MIB}M,max:{DOM0_MIB}M")]);
        qemu.arg("-initrd").arg(format!(
            "{} {LINUX_ARGUMENTS} port=vport0p{},{}",
            kernel.vmlinux.display(),
            PORTS + 1,
            initramfs.display()
        ));
        let machine = launch::start(qemu, name, folder, Some(kernel))?;
        machine.wait_for_shell()?;
        Ok(Dom0 { machine, release: self.release, free_ports: RefCell::new((1..=PORTS).collect()) })
    }
}

impl Deref for Dom0 {
    type Target = Shell;

    fn deref(&self) -> &Shell {
        &self.machine
    }
}
