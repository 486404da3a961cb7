//! What `virsh` writes.

use std::path::Path;

use exoscope_lab::{Kernel, Libvirt};

use super::assert_named_and_clean;
use crate::host::alone;
use crate::oracle::{assert_modules, assert_tasks, populate};
use crate::support::{Result, run};

#[test]
#[ignore = "slow"]
fn dumps_and_saved_domains_are_read() -> Result {
    alone(|| {
        const IMAGE: &str = "/run/lab/image";
        Kernel::V6_12.files()?;
        let libvirt = Libvirt::start()?;
        let guest = libvirt.boot("web-1", Kernel::V6_12)?;
        populate(&guest)?;
        let saved = "QEMU migration stream, saved by libvirt";
        for (words, source) in [
            ("dump web-1 --memory-only --file", "ELF dump"),
            ("dump web-1 --memory-only --format kdump-zlib --file", "kdump (zlib), flattened"),
            ("dump web-1 --file", "QEMU migration stream"),
            ("snapshot-create-as web-1 --no-metadata --memspec", saved),
        ] {
            assert_tasks(&guest, true, || {
                libvirt.virsh(&Vec::from_iter(words.split(' ').chain([IMAGE])))?;
                Ok(run("ps --threads --json", IMAGE).clean_rows())
            })?;
            assert_modules(&guest, &run("modules --json", IMAGE).clean_rows())?;
            assert_named_and_clean(Path::new(IMAGE), source);
            std::fs::remove_file(IMAGE)?;
        }
        let modules = run("modules", "web-1").stdout;
        libvirt.virsh(&["save", "web-1", IMAGE])?;
        assert_eq!(run("modules", IMAGE).stdout, modules);
        assert_named_and_clean(Path::new(IMAGE), saved);
        Ok(())
    })
}
