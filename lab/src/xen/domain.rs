//! A guest of the lab's Xen.

use std::ops::Deref;
use std::time::Duration;

use anyhow::{Context, Result};

use super::{Dom0, Job, LINUX_ARGUMENTS, Processor, XenWords};
use crate::{Kernel, KernelFiles, KernelMemory, Shell};

/// How Xen runs a guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GuestType {
    /// Paravirtualized: its page tables hold machine frames.
    Pv,
    /// With the processor's virtualization, and no emulated machine.
    Pvh,
    /// With an emulated machine and its firmware.
    Hvm,
}

/// A domain to create. Start from [`Config::new`] and change fields.
#[derive(Clone, Debug)]
pub struct Config {
    /// Its name.
    pub name: String,
    /// Its type.
    pub guest_type: GuestType,
    /// What it boots, which must be among the host's kernels.
    pub kernel: Kernel,
    /// How much RAM it has, in MiB.
    pub mib: u64,
    /// More settings for `xl`, each ending in a semicolon.
    pub settings: String,
}

impl Config {
    /// A small guest, named after its type.
    pub fn new(guest_type: GuestType, kernel: Kernel) -> Self {
        let name = format!("{guest_type:?}").to_lowercase();
        Self { name, guest_type, kernel, mib: 256, settings: String::new() }
    }

    /// The command that creates the domain, with these options of `xl create`.
    pub fn command(&self, options: &str) -> String {
        self.command_on(Processor::default(), options)
    }

    /// The same, for a host with this processor.
    pub fn command_on(&self, processor: Processor, options: &str) -> String {
        let Self { name, mib, settings, .. } = self;
        let (guest_type, image, devices) = match self.guest_type {
            GuestType::Pv => ("pv", "vmlinux", ""),
            GuestType::Pvh => ("pvh", "vmlinux", ""),
            GuestType::Hvm => ("hvm", "vmlinuz", r#"vga="none"; vnc=0;"#),
        };
        let (arguments, tables) = match (self.guest_type, processor) {
            (GuestType::Pv, _) => ("", ""),
            // QEMU mixes up the extended state of Xen and of a guest that the processor virtualizes.
            (_, Processor::Amd) => ("noxsave", ""),
            // Each view of the guest's memory takes its page tables from this pool.
            (_, Processor::Intel) => ("", "shadow_memory=16;"),
        };
        let boot = format!("/boot/{}", self.kernel.name);
        format!(
            r#"xl create -q {options} /dev/null 'name="{name}"; type="{guest_type}"; memory={mib}; kernel="{boot}/{image}"; ramdisk="{boot}/initramfs"; cmdline="{LINUX_ARGUMENTS} {arguments} no_timer_check port=hvc0"; {devices} {tables} {settings}'"#
        )
    }
}

/// A guest that runs, across its reboots. Dropping it destroys it.
pub struct Domain<'a> {
    dom0: &'a Dom0,
    name: String,
    kernel: KernelFiles,
    console: Console<'a>,
}

/// The console of one domain id.
struct Console<'a> {
    id: u32,
    shell: Shell,
    _bridge: Job<'a>,
}

impl Dom0 {
    /// Creates a domain and waits for its shell.
    pub fn create(&self, config: &Config) -> Result<Domain<'_>> {
        self.run(&config.command_on(self.machine.processor(), ""))?;
        let domain = Domain {
            dom0: self,
            name: config.name.clone(),
            kernel: config.kernel.files()?,
            console: self.console(&config.name, 0)?,
        };
        domain.wait_for_shell().with_context(|| self.account_of(&domain))?;
        Ok(domain)
    }

    /// What Xen and the tools know of a domain that does not boot.
    fn account_of(&self, domain: &Domain<'_>) -> String {
        let name = domain.name();
        let account = self.run(&format!(
            "xl list; xl debug-keys dv; xl dmesg | tail -n 90; tail /var/log/xen/*{name}.log; true"
        ));
        format!("{name} did not boot:\n{}", account.unwrap_or_else(|error| error.to_string()))
    }

    /// Waits for a domain of this name that came after the one with id `last`.
    fn console(&self, name: &str, last: u32) -> Result<Console<'_>> {
        // `cat` would wait for the terminal in `sendfile`, and keep a FIFO locked all the while.
        let (bridge, output) = self.spawn(&format!(
            r#"until id=$(xl domid {name}) && [ $id != {last} ] && tty=$(xenstore-read /local/domain/$id/console/tty) && [ "$tty" ]; do sleep 1; done 2>/dev/null; exec 3<>$tty; stty raw -echo <&3; echo $id; dd bs=4k <&3 & cat >&3"#
        ))?;
        let id = output.until(|_| true)?.concat().parse()?;
        let shell = Shell::new(bridge.stream.try_clone()?, output, self.machine.folder());
        Ok(Console { id, shell, _bridge: bridge })
    }
}

impl Domain<'_> {
    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its id now.
    pub fn id(&self) -> u32 {
        self.console.id
    }

    /// Runs a command of `xl` that takes the domain first, such as `mem-set 200`.
    pub fn xl(&self, command: &str) -> Result<String> {
        let (verb, rest) = command.split_once(' ').unwrap_or((command, ""));
        self.dom0.run(&format!("xl {verb} {} {rest}", self.name))
    }

    /// Lets each command of its shell take as long as it needs.
    pub fn wait_without_limit(&mut self) {
        self.console.shell.output.patience = Duration::from_secs(u32::MAX.into());
    }

    /// Gives it another name.
    pub fn rename(&mut self, name: &str) -> Result<()> {
        self.xl(&format!("rename {name}"))?;
        self.name = name.into();
        Ok(())
    }

    /// Waits for the domain that `xl` makes in its place, and for that one's shell.
    pub fn wait_for_restart(&mut self) -> Result<()> {
        self.console = self.dom0.console(&self.name, self.id())?;
        self.wait_for_shell()
    }

    /// Brings it back from the file that `xl save` wrote, and removes the file.
    pub fn restore(&mut self, file: &str) -> Result<()> {
        self.dom0.run(&format!("xl restore {file} >/dev/null 2>&1 && rm {file}"))?;
        self.reconnect()
    }

    /// Finds its shell again, in the domain to which it was restored or migrated.
    pub fn reconnect(&mut self) -> Result<()> {
        self.console = self.dom0.console(&self.name, self.id())?;
        self.run("true").map(drop)
    }

    /// Has its kernel switch the machine off.
    pub fn power_off(&self) -> Result<()> {
        self.exchange("poweroff -f", "reboot: ").map(drop)
    }

    /// Has its kernel panic.
    pub fn crash(&self) -> Result<()> {
        self.exchange("echo c >/proc/sysrq-trigger", "Kernel panic").map(drop)
    }

    /// Opens the memory of the kernel that runs now.
    pub fn memory(&self) -> Result<KernelMemory<'_, XenWords<'_>>> {
        Ok(KernelMemory::new(self, &self.kernel, XenWords::open(self.dom0, self.id())?))
    }
}

impl Deref for Domain<'_> {
    type Target = Shell;

    fn deref(&self) -> &Shell {
        &self.console.shell
    }
}

impl Drop for Domain<'_> {
    fn drop(&mut self) {
        let _ = self.xl("destroy");
    }
}
