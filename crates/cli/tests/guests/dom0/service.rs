//! The service in dom0, whose workers cannot reach Xen.

use exoscope_lab::xen::GuestType::{Pv, Pvh};
use exoscope_lab::xen::{Config, Host, Release};
use exoscope_lab::{Kernel, ProcessTable};
use serde_json::json;

use super::support::{Watching, run};
use crate::support::{PROGRAM, Result};

const SETTINGS: &str = "state = '/tmp/state'\\nmetrics = 'off'\\nbudget = '20%%'\\n\
    [[guests]]\\nboot_timeout = '10m'\\n\
    [[response]]\\nseverity = 'high'\\nguests = 'pvh'\\npause = true\\ndump = true\\n";

#[test]
#[ignore = "slow"]
fn the_service_follows_every_domain() -> Result {
    let dom0 = Host::new(Release::V4_17, Kernel::V6_12, PROGRAM).boot()?;
    dom0.run(&format!("printf \"{SETTINGS}\" >/tmp/exoscope.toml"))?;
    let mut watching = Watching::with_every_check(&dom0, "--config /tmp/exoscope.toml 2>/tmp/log")?;
    for guest_type in [Pv, Pvh] {
        let mut domain = dom0.create(&Config::new(guest_type, Kernel::V6_12))?;
        assert_eq!(watching.next("attached")?["vm"], domain.name());
        let worker = dom0.run("for it in /proc/[0-9]*; do grep -sqx exoscope-worker $it/comm && last=$it; done; echo $last")?;
        let rights = dom0.run(&format!("cat {worker}/status {worker}/maps; ls -l {worker}/fd"))?;
        assert!(
            rights.contains("Uid:\t65534")
                && rights.contains("Seccomp:\t2")
                && !rights.contains("xen"),
            "{rights}"
        );

        let victim = domain.start_idle("victim")?;
        watching.sync(&domain)?;
        let edit = domain.memory()?.hide_process(victim, &[ProcessTable::PidTable])?;
        let finding = watching.next("finding")?;
        assert_eq!(json!([finding["vm"], finding["pid"]]), json!([domain.name(), victim]));
        if guest_type == Pvh {
            assert_eq!(watching.next("response")?["ok"], true);
            let dump = watching.next("response")?;
            let checked =
                run(&dom0, &format!("check --json --only hidden-process {}", dump["file"]));
            assert_eq!(checked.rows()[0]["id"], finding["id"], "{dump}");
            assert!(domain.xl("list")?.contains("--p---"));
            dom0.run("rm -r /tmp/state/dumps")?;
            domain.xl("unpause")?;
        }
        domain.xl("save /tmp/saved")?;
        watching.next("saved")?;
        domain.restore("/tmp/saved")?;
        watching.next("restored")?;
        domain.memory()?.undo(edit)?;
        assert_eq!(watching.next("cleared")?["id"], finding["id"]);
        domain.xl("reboot")?;
        watching.next("rebooted")?;
        domain.wait_for_restart()?;
        watching.next("attached")?;
        watching.sync(&domain)?;
        domain.xl("destroy")?;
        watching.next("detached")?;
    }
    let counts = ["attached", "finding", "uncovered"].map(|kind| watching.of_kind(kind).len());
    assert_eq!(counts, [4, 2, 0], "{}", dom0.run("cat /tmp/log")?);
    assert_eq!(dom0.run("xl list | wc -l")?, "2", "no page of a domain is still mapped");
    Ok(())
}
