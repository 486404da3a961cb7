//! The CD from which Bochs boots Xen, since it cannot load a kernel itself.

use std::fs;
use std::path::Path;

use anyhow::Result;

use super::{kernel, packages};
use crate::debian::unpacked_program;
use crate::host::output;
use crate::xen::Boot;

/// dom0 then skips a walk of all its page tables, and a buffer for devices that it does not have.
const SHORTCUTS: &str = "rodata=off swiotlb=512";

/// Writes `boot.iso` into `folder`.
pub(super) fn build(boot: &Boot, folder: &Path) -> Result<()> {
    let stage = tempfile::tempdir_in(folder)?;
    let (root, loaders) = (stage.path(), packages::files()?.join("usr/lib"));
    fs::copy(loaders.join("ISOLINUX/isolinux.bin"), root.join("isolinux.bin"))?;
    for module in ["ldlinux.c32", "libcom32.c32", "mboot.c32"] {
        fs::copy(loaders.join("syslinux/modules/bios").join(module), root.join(module))?;
    }
    fs::copy(&boot.xen, root.join("xen"))?;
    kernel::copy(&boot.kernel.vmlinux, &root.join("vmlinux"))?;
    fs::rename(&boot.initramfs, root.join("initrd"))?;
    let Boot { xen_arguments, linux_arguments, .. } = boot;
    let linux = format!("vmlinux {linux_arguments} {SHORTCUTS}");
    let modules = format!("xen {xen_arguments} --- {linux} --- initrd");
    let menu = format!("default xen\nlabel xen\nkernel mboot.c32\nappend {modules}\n");
    fs::write(root.join("isolinux.cfg"), menu)?;
    let mut xorriso = unpacked_program(&packages::files()?, "usr/bin/xorriso")?;
    xorriso.args(["-no_rc", "-as", "mkisofs", "-quiet", "-b", "isolinux.bin", "-no-emul-boot"]);
    xorriso.args(["-boot-load-size", "4", "-boot-info-table", "-o"]);
    output(xorriso.arg(folder.join("boot.iso")).arg(root)).map(drop)
}
