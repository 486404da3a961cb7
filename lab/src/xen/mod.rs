//! Real Xen on an emulated machine, with a shell in dom0 and in each guest.

mod bare;
mod bochs;
mod domain;
mod emulator;
mod epml;
mod job;
mod machine;
pub(crate) mod release;
mod root;
mod trace;
mod words;

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ops::Deref;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use self::bochs::Bochs;
pub use self::domain::{Config, Domain, GuestType};
pub use self::epml::Epml;
pub use self::job::Job;
pub use self::machine::Processor;
use self::machine::{Boot, Machine};
pub use self::release::Release;
pub use self::trace::{Exit, Trace};
pub use self::words::XenWords;
use crate::{Kernel, Shell, launch};

/// How many jobs and consoles can be open at once.
const PORTS: usize = 16;
const SHELL_PORT: usize = PORTS + 1;
const XEN_MIB: u64 = 128;
const XEN_ARGUMENTS: &str =
    "console=com2 com2=115200 noreboot dom0_max_vcpus=1 dom0_vcpus_pin bootscrub=off";
const LINUX_ARGUMENTS: &str = "console=hvc0 quiet mitigations=off cryptomgr.notests";

/// A Xen host to boot. Start from [`Host::new`] and change fields.
#[derive(Clone, Debug)]
pub struct Host {
    /// Its hypervisor and tools.
    pub release: Release,
    /// Whose virtualization it has, which decides the emulator.
    pub processor: Processor,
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
    /// Files to put at the root of each guest.
    pub guest_files: Vec<PathBuf>,
    /// On Bochs, how many instructions make a second of the machine's time.
    pub rate: u32,
    /// On Bochs, which parts are patched.
    pub epml: Epml,
}

/// A Xen host that runs. Its shell is dom0's, and dropping it ends all its guests.
pub struct Dom0 {
    machine: Machine,
    release: Release,
    free_ports: RefCell<VecDeque<usize>>,
}

impl Host {
    /// A host with this build of exoscope, for guests that boot one kernel.
    pub fn new(release: Release, kernel: Kernel, exoscope: impl Into<PathBuf>) -> Self {
        Self {
            release,
            processor: Processor::default(),
            kernels: vec![kernel],
            programs: vec![(exoscope.into(), "exoscope")],
            with_hvm: false,
            guest_mib: 1024,
            cpus: 1,
            files: Vec::new(),
            guest_files: Vec::new(),
            rate: 100_000_000,
            epml: Epml::default(),
        }
    }

    /// Starts the machine and waits for dom0's shell.
    pub fn boot(&self) -> Result<Dom0> {
        ensure!(self.processor == Processor::Amd || self.cpus == 1, "Bochs gets one processor");
        let folder = launch::folder()?;
        let kernel = root::kernel()?;
        let (own, mib) = (self.processor.xen_arguments(), self.processor.dom0_mib(self.guest_mib)?);
        let boot = Boot {
            xen: self.epml.xen(self.release)?,
            xen_arguments: format!("{XEN_ARGUMENTS} {own} dom0_mem={mib}M,max:{mib}M"),
            initramfs: root::build(self, &kernel, folder.path())?,
            kernel,
            linux_arguments: format!("{LINUX_ARGUMENTS} port=vport0p{SHELL_PORT}"),
            mib: mib + self.guest_mib + XEN_MIB,
        };
        let machine = match self.processor {
            Processor::Amd => Machine::Qemu(emulator::start(boot, self.cpus, folder)?),
            Processor::Intel => {
                Machine::Bochs(Bochs::start(&self.epml.bochs()?, &boot, self.rate, folder)?)
            }
        };
        machine.shell().wait_for_shell()?;
        Ok(Dom0 { machine, release: self.release, free_ports: RefCell::new((1..=PORTS).collect()) })
    }
}

impl Deref for Dom0 {
    type Target = Shell;

    fn deref(&self) -> &Shell {
        self.machine.shell()
    }
}
