//! Describes a machine, and starts it under stock QEMU.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use tempfile::TempDir;

use crate::guest::Guest;
use crate::kernel::Kernel;
use crate::{Architecture, QemuBuild, has_kvm, initramfs, launch};

/// Where QEMU keeps the guest's RAM.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ram {
    /// In its own anonymous memory, as it does unless told otherwise.
    Private,
    /// In a shared file, [`Guest::ram_file`].
    File,
    /// In a shared file that has no name.
    Memfd,
}

/// What QMP socket the product is left. The lab's own monitor has no path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Monitor {
    /// One that is free, [`Guest::qmp_socket`].
    Free,
    /// None, as under libvirt.
    None,
}

/// A machine to boot. Start from [`Machine::new`] and change fields.
#[derive(Clone, Debug)]
pub struct Machine {
    /// What it boots; without a kernel, it stays in its firmware.
    pub kernel: Option<Kernel>,
    /// Which QEMU runs it.
    pub build: QemuBuild,
    /// The value of `-machine`.
    pub machine_type: &'static str,
    /// How many vCPUs it has.
    pub cpus: u32,
    /// How much RAM it has, in MiB.
    pub mib: u64,
    /// How that RAM is kept.
    pub ram: Ram,
    /// The size in MiB of each NUMA node, each a RAM block of its own. They add up to `mib`.
    pub nodes: Vec<u64>,
    /// The size in MiB of each DIMM, beyond `mib`.
    pub dimms: Vec<u64>,
    /// Whether the product gets a QMP socket.
    pub monitor: Monitor,
    /// Whether its files include the kernel's DWARF, from which the lab then takes types and symbols.
    pub debug_info: bool,
    /// Whether it has five-level paging. On arm64 that takes a processor with 52-bit addresses.
    pub five_levels: bool,
    /// Whether it has page-table isolation.
    pub isolation: bool,
    /// More words for the kernel's command line.
    pub kernel_arguments: &'static str,
    /// More arguments for QEMU.
    pub qemu_arguments: Vec<String>,
    /// Files to put at the guest's root.
    pub files: Vec<PathBuf>,
}

impl Machine {
    /// A small `q35` or `virt` machine with its RAM in a file, and a free QMP socket.
    pub fn new(kernel: Kernel) -> Self {
        Self {
            kernel: Some(kernel),
            build: QemuBuild::Installed,
            machine_type: if kernel.architecture == Architecture::Arm64 { "virt" } else { "q35" },
            cpus: 1,
            mib: 384,
            ram: Ram::File,
            nodes: Vec::new(),
            dimms: Vec::new(),
            monitor: Monitor::Free,
            debug_info: false,
            five_levels: false,
            isolation: false,
            kernel_arguments: "",
            qemu_arguments: Vec::new(),
            files: Vec::new(),
        }
    }

    /// Starts the machine and waits for its shell.
    pub fn boot(&self) -> Result<Guest> {
        let guest = self.start()?;
        guest.wait_for_shell()?;
        Ok(guest)
    }

    /// Starts the machine. QEMU ends with the guest's value, or with the calling thread.
    pub fn start(&self) -> Result<Guest> {
        let files = self
            .kernel
            .map(if self.debug_info { Kernel::files_with_debug_info } else { Kernel::files })
            .transpose()?;
        let (mut qemu, name, folder) = self.hardware()?;
        if let Some(files) = &files {
            self.load(
                &mut qemu,
                &files.vmlinuz,
                &initramfs::build(files, &self.files, folder.path())?,
            );
        }
        qemu.args(&self.qemu_arguments);
        launch::start(qemu, name, folder, files)
    }

    /// The command for all but what it boots, with its name and its folder.
    pub(crate) fn hardware(&self) -> Result<(Command, String, TempDir)> {
        let mut qemu =
            self.build.command(["x86_64", "i386", "aarch64"][self.architecture() as usize])?;
        let (name, folder) = (launch::name(&mut qemu), launch::folder()?);
        let dir = folder.path();
        qemu.args(["-machine", self.machine_type, "-smp", &self.cpus.to_string()]);
        // Emulation has five levels whatever the host's CPU is. With a thread for each vCPU, QEMU 7.2
        // can keep an `int3` that Linux put in its code for a moment, and the guest then panics.
        let (is_arm, console) =
            (self.architecture() == Architecture::Arm64, format!("file:{}/console", dir.display()));
        let is_native = has_kvm() && !self.five_levels && !is_arm;
        let processor = match (is_arm, self.five_levels) {
            (false, true) => "max",
            (false, false) => "max,la57=off",
            // Signed pointers are slow to emulate.
            (true, true) => "max,pauth=off",
            (true, false) => "max,pauth=off,lpa2=off",
        };
        qemu.args([
            "-accel",
            if is_native { "kvm" } else { "tcg,thread=single" },
            "-cpu",
            processor,
        ]);
        if is_arm {
            qemu.args([
                "-serial",
                &console,
                "-chardev",
                "stdio,id=shell",
                "-device",
                "pci-serial,chardev=shell",
            ]);
        } else {
            qemu.args(["-serial", "stdio", "-serial", &console]);
        }
        if self.monitor == Monitor::Free {
            qemu.args(["-qmp", &format!("unix:{}/qmp,server=on,wait=off", dir.display())]);
        }
        self.add_ram(&mut qemu, dir);
        Ok((qemu, name, folder))
    }

    fn architecture(&self) -> Architecture {
        self.kernel.map_or(Architecture::Amd64, |kernel| kernel.architecture)
    }

    pub(crate) fn load(&self, qemu: &mut Command, kernel: &Path, initramfs: &Path) {
        qemu.arg("-kernel").arg(kernel).arg("-initrd").arg(initramfs);
        let isolation = if self.isolation { "pti=on" } else { "mitigations=off" };
        let console = if self.architecture() == Architecture::Arm64 { "ttyAMA0" } else { "ttyS1" };
        qemu.arg("-append").arg(format!(
            "console={console} quiet cryptomgr.notests no_timer_check {isolation} {}",
            self.kernel_arguments
        ));
    }

    fn add_ram(&self, qemu: &mut Command, dir: &Path) {
        let backend = |qemu: &mut Command, id: &str, mib: u64| {
            let kind = match self.ram {
                Ram::Private => "ram".to_owned(),
                Ram::File => format!("file,share=on,mem-path={}/{id}", dir.display()),
                Ram::Memfd => "memfd,share=on".to_owned(),
            };
            qemu.args(["-object", &format!("memory-backend-{kind},id={id},size={mib}M")]);
        };
        let total = self.mib + self.dimms.iter().sum::<u64>();
        qemu.args(["-m", &format!("{}M,slots={},maxmem={total}M", self.mib, self.dimms.len())]);
        // Made in reverse, so that their order in QEMU's memory gives nothing away.
        for (index, &mib) in self.nodes.iter().enumerate().rev() {
            backend(qemu, &format!("node{index}"), mib);
        }
        for index in 0..self.nodes.len() {
            qemu.args(["-numa", &format!("node,memdev=node{index}")]);
        }
        if self.nodes.is_empty() && self.ram != Ram::Private {
            backend(qemu, "ram", self.mib);
            qemu.args(["-machine", "memory-backend=ram"]);
        }
        for (index, &mib) in self.dimms.iter().enumerate() {
            backend(qemu, &format!("dimm{index}"), mib);
            qemu.args(["-device", &format!("pc-dimm,memdev=dimm{index}")]);
        }
    }
}
