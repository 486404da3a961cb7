//! A domain's id changes and it dies, and the watch follows its name.

use std::io;

use exoscope_lab::ProcessTable;
use exoscope_lab::xen::GuestType;

use super::Stage;
use super::support::{LIGHT, Watching, outcome, run};
use crate::support::Result;

const SERVE: &str = "EXOSCOPE_TEST_IN_DOM0";

/// In dom0, this program holds a guest open through the library, and lists it for each line.
pub fn serve_if_in_dom0() {
    let Some(target) = std::env::var_os(SERVE) else { return };
    let mut guest = exoscope::Guest::open(target).unwrap();
    println!("\nopened");
    for _ in io::stdin().lines() {
        let listing = guest.process_names().map_err(|error| error.kind());
        let names = listing
            .map(|listing| Vec::from_iter(listing.rows.iter().map(|row| row.name().to_string())));
        println!("answer {names:?}");
    }
    std::process::exit(0);
}

fn open_through_library<'a>(stage: &Stage<'a>) -> Result<impl Fn() -> Result<String> + use<'a>> {
    let line = format!("{SERVE}={} tests --nocapture pv_and_pvh", stage.target);
    let (job, lines) = stage.dom0.spawn(&line)?;
    lines.until(|line| line == "opened")?;
    Ok(move || {
        job.send("")?;
        Ok(lines.until(|line| line.starts_with("answer "))?.concat())
    })
}

pub fn pause_save_and_restore_are_reported(stage: &mut Stage<'_>) -> Result {
    let Stage { dom0, domain, target, .. } = stage;
    let mut watching = Watching::attached(dom0, target)?;
    let victim = domain.start_idle("victim")?;
    watching.sync(domain)?;
    domain.xl("pause")?;
    let paused = watching.next("paused");
    let listing = run(dom0, &format!("ps --json {target}"));
    domain.xl("unpause")?;
    assert_eq!(paused?["reason"], "the hypervisor has paused the guest");
    assert!(listing.clean_rows().iter().any(|row| row["pid"] == victim));
    watching.next("resumed")?;

    // A finding stands across the restore, under the same id.
    let edit = domain.memory()?.hide_process(victim, &[ProcessTable::PidTable])?;
    let finding = watching.next("finding")?;
    domain.xl("save /tmp/saved")?;
    watching.next("saved")?;
    assert_eq!(dom0.run(&format!("xl list {} 2>/dev/null; true", domain.id()))?, "");
    domain.restore("/tmp/saved")?;
    watching.next("restored")?;
    watching.sync(domain)?;
    assert_eq!(run(dom0, &format!("check --json {LIGHT} {target}")).rows()[0]["id"], finding["id"]);
    domain.memory()?.undo(edit)?;
    assert_eq!(watching.next("cleared")?["id"], finding["id"]);
    watching.stop()?;
    let mut story = watching.story();
    // A slow save also stops the guest's clock for long enough to be reported.
    story.retain(|kind| !["paused", "resumed"].contains(kind));
    assert_eq!(story, ["attached", "finding", "saved", "restored", "cleared", "detached"]);
    Ok(())
}

pub fn a_reboot_is_followed(stage: &mut Stage<'_>) -> Result {
    let ask = open_through_library(stage)?;
    let Stage { dom0, domain, .. } = stage;
    let mut watching = Watching::attached(dom0, &format!("xen:{}", domain.id()))?;
    domain.xl("reboot")?;
    watching.next("rebooted")?;
    domain.wait_for_restart()?;
    assert_eq!(watching.next("attached")?["modules"], 0);
    watching.sync(domain)?;
    let answer = ask()?;
    assert!(answer.contains("marker") && !answer.contains("family"), "{answer}");
    watching.stop()?;
    assert_eq!(watching.story(), ["attached", "rebooted", "attached", "detached"]);
    Ok(())
}

pub fn a_crash_is_reported_and_its_remains_are_read(stage: &mut Stage<'_>) -> Result {
    let Stage { dom0, domain, target, config } = stage;
    let mut watching = Watching::attached(dom0, target)?;
    let pid = domain.start_idle("last-words")?;
    domain.crash()?;
    watching.next("crashed")?;
    // An HVM guest asks for a reboot after a panic, so `xl` keeps nothing of it.
    if config.guest_type != GuestType::Hvm {
        let remains = run(dom0, &format!("ps --json {target}"));
        assert!(remains.stderr.contains("has crashed"), "{remains:?}");
        assert!(remains.rows().iter().any(|row| row["pid"] == pid));
        domain.xl("destroy")?;
        dom0.run(&config.command(""))?;
    }
    watching.next("rebooted")?;
    domain.wait_for_restart()?;
    assert_eq!(watching.next("attached")?["uuid"], domain.run("cat /sys/hypervisor/uuid")?);
    watching.stop()?;
    // An HVM guest may be gone before a sweep has seen its panic.
    let panics = watching.of_kind("finding");
    assert!(panics.len() == 1 || config.guest_type == GuestType::Hvm);
    assert!(
        panics.iter().all(|finding| finding["message"] == "sysrq triggered crash"),
        "{panics:?}"
    );
    let mut story = watching.story();
    story.retain(|kind| !["finding", "cleared"].contains(kind));
    assert_eq!(story, ["attached", "crashed", "rebooted", "attached", "detached"]);
    Ok(())
}

/// Of its four readers one sweeps, one sleeps, one is idle, and one is in the middle of a read.
pub fn no_zombie_stays(stage: &mut Stage<'_>) -> Result {
    let ask = open_through_library(stage)?;
    let Stage { dom0, domain, target, .. } = stage;
    let mut watching = Watching::attached(dom0, target)?;
    let sleeper = Watching::attached(dom0, &format!("--interval 1h {target}"))?;
    assert!(!sleeper.mappings()?.is_empty());
    let stop = "strace -D -e trace=ioctl -e status=failed -e inject=ioctl:signal=STOP:when=100";
    let (reader, lines) = dom0.spawn(&format!("{stop} exoscope ps {target}"))?;
    lines.until(|line| line.contains("stopped by SIGSTOP"))?;

    let (id, pid) = (domain.id(), reader.pid()?);
    let listed =
        outcome(dom0, &format!("xl destroy {id}; kill -CONT {pid}; sleep 2; xl list {id}"));
    assert_eq!((listed.status, listed.stdout.as_str()), (Some(1), ""), "{listed:?}");
    assert_eq!(watching.end()?["reason"], "the domain was destroyed");
    assert_eq!(sleeper.mappings()?, []);
    assert!(ask()?.ends_with("Err(Gone)"));
    let said = lines.until(|line| line.starts_with("@@exit"))?.join("\n");
    assert!(
        said.contains(": the domain was destroyed\nhint: ") && said.ends_with("@@exit 2"),
        "{said}"
    );
    Ok(())
}
