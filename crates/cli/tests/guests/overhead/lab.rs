//! Whole studies, with Debian's workloads run through ssh.

use exoscope_lab::Ram;
use exoscope_lab::study::{self, GUEST, Kit, REBOOT};
use exoscope_lab::xen::GuestType;
use serde_json::{Value, json};

use super::{number, overhead, row};
use crate::support::{Outcome, PROGRAM, Result};

#[test]
#[ignore = "slow"]
fn each_workload_runs_and_copies_of_private_ram_go_stale() -> Result {
    let (kit, folder) = (Kit::new()?, tempfile::tempdir()?);
    let (guest, via) = kit.on_qemu(Ram::Private)?;
    let (target, reboot) = (format!("pid:{}", guest.pid()), format!("{via} '{REBOOT}'"));
    let words = "--rounds 1 --run-time 300ms --modes cache,continuous";
    let outcome = Outcome::of(&mut overhead(
        &target,
        folder.path(),
        words,
        &["--via", &via, "--reboot", &reboot],
    ));
    assert!(outcome.status == Some(0) && !outcome.stderr.contains("warning"), "{outcome:?}");
    let rows = outcome.rows();
    for workload in ["compress", "render", "compile", "web", "memory", "wakeup", "echo"] {
        assert!(
            number(row(&rows, json!({"mode": "continuous", "workload": workload})), "value") > 0.0
        );
    }
    row(
        &rows,
        json!({"mode": "cache", "after_reboot": "stale", "short_lived_seen_percent": 0.0, "delay_seconds": null}),
    );
    let fresh = row(&rows, json!({"mode": "continuous", "after_reboot": "fresh"}));
    assert!(number(fresh, "short_lived_seen_percent") >= 75.0, "{fresh}");
    Ok(())
}

#[test]
#[ignore = "slow"]
fn on_xen_the_trace_shows_what_flushing_maps() -> Result {
    let kit = Kit::new()?;
    let dom0 = kit.xen_host(PROGRAM.as_ref())?.boot()?;
    let (_guest, via) = study::on_xen(&dom0, GuestType::Pv)?;
    let (_study, progress) = dom0.spawn(&format!(
        r#"exoscope overhead {GUEST} --out /tmp/study --rounds 1 --run-time 2s --workloads compress --modes cache,flush,continuous --via "{via}" --reboot "{via} '{REBOOT}'" --json >/tmp/rows"#
    ))?;
    // The whole study can outlast the lab's patience, but none of its steps does.
    let mut lines = Vec::new();
    while !lines.last().is_some_and(|line: &String| line.starts_with("@@exit ")) {
        lines.extend(progress.until(|_| true)?);
    }
    assert_eq!(lines.pop().as_deref(), Some("@@exit 0"), "{lines:#?}");
    let rows = dom0
        .run("cat /tmp/rows")?
        .lines()
        .map(serde_json::from_str)
        .collect::<Result<Vec<Value>, _>>()?;
    let traced = |mode, condition| {
        row(&rows, json!({"kind": "trace", "mode": mode, "condition": condition, "complete": true}))
    };
    // All of dom0's count here, with nothing taken off for its other programs.
    let per_list = |row: &Value| {
        number(row, "mapping_hypercalls") / number(row, "seconds") / number(row, "lists_per_second")
    };
    let (flush, continuous) =
        (per_list(traced("flush", "monitor")), per_list(traced("continuous", "monitor")));
    // The guest has 150 idle processes, each in a page of its own.
    assert!(flush > 150.0 && continuous < flush / 100.0, "{flush} and {continuous}");
    let cpu = |condition, field| number(traced("flush", condition), field);
    assert!(cpu("monitor", "dom0_cpu_percent") > cpu("idle", "dom0_cpu_percent"));
    assert!(cpu("workload", "guest_cpu_percent") > cpu("monitor", "guest_cpu_percent"));
    for (mode, answer) in [("cache", "stale"), ("flush", "fresh"), ("continuous", "fresh")] {
        row(&rows, json!({"mode": mode, "after_reboot": answer}));
    }
    assert!(!dom0.run("xl list")?.contains("(null)"), "a domain is held on to");
    Ok(())
}
