//! Guests for `exoscope overhead`. They have Debian's workloads, and are reached by ssh.

use std::fs;
use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};

use anyhow::Result;
use tempfile::TempDir;

use crate::debian::Suite;
use crate::host::{output, script};
use crate::xen::{Config, Dom0, Domain, GuestType, Host, Release};
use crate::{Guest, Kernel, KernelFiles, Machine, Ram, cache, initramfs};

/// dom0 has this suite's C library.
const SUITE: &str = "trixie";
const PACKAGES: [&str; 14] = [
    "apache2-utils",
    "binutils-x86-64-linux-gnu",
    "coreutils",
    "cpp-14-x86-64-linux-gnu",
    "dash",
    "gcc-14-x86-64-linux-gnu",
    "gzip",
    "libtachyon-serial-0",
    "mbw",
    "nginx",
    "openssh-client",
    "openssh-server",
    "rt-tests",
    "tachyon-bin-nox",
];
const KERNEL: Kernel = Kernel::V6_1;
const MODULES: [&str; 9] = [
    "failover",
    "net_failover",
    "virtio",
    "virtio_net",
    "virtio_pci",
    "virtio_pci_legacy_dev",
    "virtio_pci_modern_dev",
    "virtio_ring",
    "xen-netfront",
];
const MIB: u64 = 512;
/// One connection serves every command, since an emulated key exchange takes a second.
const SSH_SETTINGS: &str = "User root
BatchMode yes
LogLevel error
StrictHostKeyChecking no
UserKnownHostsFile /dev/null
ControlMaster auto
ControlPersist 5m
ConnectTimeout 20";

/// The guest's name. It is always the same, so that a study can be resumed on another boot.
pub const GUEST: &str = "lab-study";
/// A script that reboots the guest once its own connection has closed.
pub const REBOOT: &str = "(sleep 1; reboot -f) >/dev/null 2>&1 &";

/// What a study's machine is made of. Its keys serve this one guest, and go with it.
pub struct Kit {
    folder: TempDir,
    programs: PathBuf,
    kernel: KernelFiles,
}

impl Kit {
    /// Fetches what the cache lacks, and makes the keys.
    pub fn new() -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("exoscope-lab-").tempdir()?;
        fs::write(folder.path().join("study.sh"), include_str!("../guest/study.sh"))?;
        fs::write(folder.path().join("vif.sh"), include_str!("../guest/vif.sh"))?;
        let mut make_keys = script(
            r#"mkdir keys study
            for key in host user; do ssh-keygen -q -t ed25519 -N '' -C lab -f keys/$key; done
            install vif.sh keys/user study"#,
        );
        output(make_keys.current_dir(&folder))?;
        Ok(Self { folder, programs: programs()?, kernel: KERNEL.files_with("study", &MODULES)? })
    }

    /// Boots the guest under QEMU. Returns it, and the command that runs a script in it.
    pub fn on_qemu(&self, ram: Ram) -> Result<(Guest, String)> {
        let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
        let network =
            format!("user,model=virtio-net-pci,restrict=on,hostfwd=tcp:127.0.0.1:{port}-:22");
        let vmlinuz = self.kernel.vmlinuz.display().to_string();
        let qemu_arguments =
            ["-kernel", &vmlinuz, "-nic", &network, "-name", GUEST].map(String::from).into();
        let mut files = self.guest_files();
        files.push(self.kernel.modules.clone());
        let guest =
            Machine { mib: MIB, ram, files, qemu_arguments, ..Machine::new(KERNEL) }.boot()?;
        let folder = self.folder.path();
        let settings = ssh_settings("127.0.0.1", port, &folder.join("keys/user"), folder);
        fs::write(folder.join("ssh"), settings)?;
        Ok((guest, format!("ssh -F {}/ssh guest", folder.display())))
    }

    /// A Xen host with one processor for dom0 and one for the guest.
    pub fn xen_host(&self, exoscope: &Path) -> Result<Host> {
        let study = self.folder.path().join("study");
        initramfs::build(&self.kernel, &self.guest_files(), &study)?;
        fs::copy(&self.kernel.vmlinux, study.join("vmlinux"))?;
        let settings = ssh_settings("10.0.2.15", 22, "/study/user".as_ref(), "/tmp".as_ref());
        fs::write(study.join("ssh"), settings)?;
        let files = vec![study, self.programs.join("dom0/usr")];
        let mut host = Host::new(Release::V4_17, KERNEL, exoscope);
        host.programs.push((xenalyze()?.join("xenalyze"), "xenalyze"));
        Ok(Host { kernels: Vec::new(), cpus: 2, files, ..host })
    }

    fn guest_files(&self) -> Vec<PathBuf> {
        let (programs, own) = (self.programs.join("guest"), self.folder.path());
        vec![programs.join("usr"), programs.join("lib64"), own.join("keys"), own.join("study.sh")]
    }
}

/// Boots the guest on a [`Kit::xen_host`]. Returns it, and dom0's command that runs a script in it.
pub fn on_xen(dom0: &Dom0, guest_type: GuestType) -> Result<(Domain<'_>, &'static str)> {
    dom0.run(r#"export PATH="$PATH:/usr/bin"; chmod 600 /study/user"#)?;
    let settings = r#"kernel="/study/vmlinux"; ramdisk="/study/initramfs"; vcpus=1; cpus="1";
        vif=["script=/study/vif.sh,mac=00:16:3e:00:00:01"];"#
        .replace('\n', "");
    let config =
        Config { name: GUEST.into(), mib: MIB, settings, ..Config::new(guest_type, KERNEL) };
    Ok((dom0.create(&config)?, "ssh -F /study/ssh guest"))
}

/// A folder with the `xenalyze` of Xen 4.17, which runs on this host and in dom0.
pub fn xenalyze() -> Result<PathBuf> {
    let unpack = |into: &Path| {
        Suite::open(crate::debian::BASE_SUITE)?.unpack(
            "xen-utils-common",
            &["*/bin/xenalyze"],
            into,
        )
    };
    Ok(cache::folder("xenalyze", unpack)?.join("usr/bin"))
}

fn ssh_settings(address: &str, port: u16, key: &Path, sockets: &Path) -> String {
    let (key, sockets) = (key.display(), sockets.display());
    format!(
        "HostName {address}\nPort {port}\nIdentityFile {key}\nControlPath {sockets}/control\n{SSH_SETTINGS}\n"
    )
}

fn programs() -> Result<PathBuf> {
    cache::folder("study-programs", |into| {
        eprintln!("Fetching the workloads into {}", cache::root()?.display());
        let packages = tempfile::tempdir_in(into)?;
        Suite::open(SUITE)?.unpack_with_libraries(&PACKAGES, packages.path())?;
        let mut install = script(include_str!("../guest/install-study.sh"));
        output(install.arg(packages.path()).current_dir(into)).map(drop)
    })
}
