//! Disks and file systems for a guest that otherwise has only its memory.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::host::{output, script};
use crate::{Kernel, cache};

/// Each kernel has some of these built in, or has no such module.
const DRIVERS: &str = "ext4 jbd2 mbcache crc16 crc32c_generic loop overlay dm-mod dm-crypt cbc aes_generic libaes \
    fat vfat nls_cp437 nls_ascii virtio virtio_ring virtio_pci virtio_pci_legacy_dev virtio_pci_modern_dev virtio_blk \
    virtio_balloon";

/// A line of shell that loads [`Kernel::drivers`], each once those that it needs are in.
pub const LOAD_DRIVERS: &str = "for round in 1 2 3 4 5; do for driver in /drivers/*.ko; do \
    insmod $driver 2>/dev/null && rm $driver; done; done; dmesg -c >/dev/null";

impl Kernel {
    /// A folder for a guest's root, which it has as `/drivers`.
    pub fn drivers(self) -> Result<PathBuf> {
        self.drivers_named(DRIVERS)
    }

    pub(crate) fn drivers_named(self, names: &str) -> Result<PathBuf> {
        let release = self.files()?.release()?;
        let folder =
            cache::folder(&cache::name_for(&format!("drivers-{release}"), names), |into| {
                let suite = self.suite()?;
                // From 6.19 the image package is empty.
                let find = |part| {
                    suite.newest(&format!("^linux-{part}-{}$", regex_lite::escape(&release)))
                };
                let package = find("modules").or_else(|_| find("image"))?;
                let unpacked = tempfile::tempdir_in(into)?;
                suite.unpack(&package, &["*/kernel/*"], unpacked.path())?;
                let mut choose = script(
                    r#"mkdir drivers
                for name in $2; do find "$1" -name "$name.ko*" -exec mv -t drivers {} +; done
                find drivers -name '*.xz' -exec unxz {} +"#,
                );
                output(choose.arg(unpacked.path()).arg(names).current_dir(into)).map(drop)
            })?;
        Ok(folder.join("drivers"))
    }
}

/// Makes the image of an empty ext4 file system, whose blocks are a quarter of a page.
pub fn make_ext4(image: &Path, mib: u64) -> Result<()> {
    File::create(image)?.set_len(mib << 20)?;
    // Linux 5.10 cannot write to one with an orphan file.
    let options = ["-q", "-b", "1024", "-I", "256", "-O", "^orphan_file"];
    output(Command::new("/sbin/mkfs.ext4").args(options).arg(image)).map(drop)
}
