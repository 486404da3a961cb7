//! What a toolstack does less often. Each scene has a guest of its own.

use exoscope_lab::Kernel;
use exoscope_lab::xen::{Config, Dom0, GuestType};

use super::support::{Watching, outcome, run};
use crate::support::Result;

pub const KERNEL: Kernel = Kernel::V6_12;

type Scene = fn(&Dom0) -> Result;

pub const SCENES: [(&str, Scene); 5] = [
    ("restores", a_restore_may_fail_or_go_back_in_time),
    ("rename", a_renamed_guest_is_not_mistaken_for_its_namesake),
    ("power", a_power_off_ends_the_watch_unless_the_guest_comes_back),
    ("no restart", a_reboot_that_nothing_follows_ends_the_watch),
    ("overcommitted", an_overcommitted_guest_is_mapped_page_by_page),
];

fn pv(settings: &str) -> Config {
    Config { settings: settings.into(), ..Config::new(GuestType::Pv, KERNEL) }
}

fn a_restore_may_fail_or_go_back_in_time(dom0: &Dom0) -> Result {
    let mut domain = dom0.create(&pv(""))?;
    let mut watching = Watching::attached(dom0, "pv")?;
    domain.xl("save /tmp/old")?;
    watching.next("saved")?;
    let cut_off = "head -c 150000000 /tmp/old >/tmp/copy; xl restore /tmp/copy";
    assert_ne!(outcome(dom0, cut_off).status, Some(0));
    dom0.run("cp /tmp/old /tmp/copy")?;
    domain.restore("/tmp/copy")?;
    watching.next("restored")?;

    // It is not in the old save, yet never exits.
    let newer = domain.start_idle("newer")?;
    domain.run("sleep 5")?;
    watching.sync(&domain)?;
    domain.xl("save /dev/null")?;
    domain.restore("/tmp/old")?;
    watching.next("attached")?;
    watching.stop()?;
    let story = ["attached", "saved", "restored", "saved", "rebooted", "attached", "detached"];
    assert_eq!(watching.story(), story);
    assert!(watching.of_kind("process-exit").iter().all(|row| row["pid"] != newer));
    Ok(())
}

fn a_renamed_guest_is_not_mistaken_for_its_namesake(dom0: &Dom0) -> Result {
    let mut domain = dom0.create(&pv(""))?;
    let mut watching = Watching::attached(dom0, "pv")?;
    domain.rename("renamed")?;
    let _namesake = dom0.create(&pv(""))?;
    domain.xl("reboot")?;
    domain.wait_for_restart()?;
    let attached = watching.next("attached")?;
    assert_eq!(
        (&attached["vm"], &attached["uuid"]),
        (&"renamed".into(), &watching.seen[0]["uuid"])
    );
    watching.sync(&domain)
}

fn a_power_off_ends_the_watch_unless_the_guest_comes_back(dom0: &Dom0) -> Result {
    let mut domain = dom0.create(&pv(r#"on_poweroff="restart";"#))?;
    let mut watching = Watching::attached(dom0, "pv")?;
    domain.power_off()?;
    domain.wait_for_restart()?;
    watching.next("attached")?;
    assert_eq!(watching.story(), ["attached", "rebooted", "attached"]);
    drop((watching, domain));

    let domain = dom0.create(&pv(""))?;
    let mut watching = Watching::attached(dom0, "pv")?;
    domain.power_off()?;
    assert_eq!(watching.end()?["reason"], "the domain has shut down");
    assert_eq!(watching.story(), ["attached", "detached"]);
    Ok(())
}

fn a_reboot_that_nothing_follows_ends_the_watch(dom0: &Dom0) -> Result {
    let domain = dom0.create(&pv(r#"on_reboot="destroy";"#))?;
    let mut watching = Watching::attached(dom0, "pv")?;
    domain.xl("reboot")?;
    assert!(watching.end()?["reason"].as_str().unwrap().ends_with("was not started again"));
    Ok(())
}

fn an_overcommitted_guest_is_mapped_page_by_page(dom0: &Dom0) -> Result {
    let domain = dom0.create(&Config::new(GuestType::Pvh, KERNEL))?;
    let maps_single_pages = || -> Result<bool> {
        let mappings = Watching::attached(dom0, "pvh")?.mappings()?;
        Ok(2 * mappings.iter().filter(|(_, size)| *size == 4096).count() > mappings.len())
    };
    assert!(!maps_single_pages()?);
    domain.memory()?.overcommit()?;
    assert!(maps_single_pages()?);
    assert!(run(dom0, "ps --json pvh").clean_rows().len() > 30);
    run(dom0, "dump pvh /tmp/image").assert_error("would crash it");
    Ok(())
}
