//! A domain of a real libvirtd's, whose monitor the service never gets.

use exoscope_lab::{Kernel, Libvirt};
use serde_json::json;

use super::Served;
use super::changes::follow_into_new_memory;
use crate::host::alone;
use crate::support::{Result, run};

#[test]
fn a_domain_is_found_followed_and_paused_and_never_tainted() -> Result {
    alone(|| {
        Kernel::V6_12.files()?;
        let libvirt = Libvirt::start()?;
        let mut served =
            Served::start("budget = '50%'\n[[response]]\nseverity = 'high'\npause = true")?;
        let guest = libvirt.boot("web-1", Kernel::V6_12)?;
        let uuid = libvirt.virsh(&["domuuid", "web-1"])?;
        served.expect(json!({"kind": "attached", "vm": "web-1", "uuid": uuid.trim()}))?;
        assert_eq!(run("vms", "--json").clean_rows()[0]["hypervisor"], "libvirt");

        follow_into_new_memory(&mut served, &guest, || libvirt.plug("web-1", 256))?;

        guest.run("echo /tmp/inert >/proc/sys/kernel/modprobe")?;
        served.expect(json!({"kind": "response", "action": "pause", "ok": true}))?;
        assert_eq!(libvirt.virsh(&["domstate", "web-1"])?.trim(), "paused");
        assert_eq!(served.of_kind("finding").len(), 1, "{:?}", served.seen);

        let is_tainted = || anyhow::Ok(libvirt.virsh(&["dominfo", "web-1"])?.contains("tainted"));
        assert!(!is_tainted()?);
        libvirt.virsh(&["qemu-monitor-command", "web-1", "--hmp", "info status"])?;
        assert!(is_tainted()?, "this is how a taint shows");
        libvirt.virsh(&["destroy", "web-1"])?;
        served.expect(json!({"kind": "detached", "vm": "web-1"})).map(drop)
    })
}
