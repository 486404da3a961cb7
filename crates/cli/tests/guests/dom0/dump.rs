//! A domain is saved from dom0.

use serde_json::Value;

use super::Stage;
use super::support::{outcome, run};
use crate::oracle::{assert_modules, assert_tasks};
use crate::support::Result;

pub fn a_dump_is_read_and_the_guest_runs_on(stage: &Stage<'_>) -> Result {
    let Stage { dom0, domain, target, .. } = stage;
    let is_paused = format!("xl list {} | grep -q ' ..p... '", domain.name());
    dom0.run("rm -rf /tmp/dump; mkdir /tmp/small /tmp/dump && mount -t tmpfs -o size=64m tmpfs /tmp/small")?;
    run(dom0, &format!("dump --pause {target} /tmp/small/image")).assert_error("room for 64 MiB");
    dom0.run("umount /tmp/small && rmdir /tmp/small")?;

    let dump = format!("dump --pause --json {target} /tmp/dump/image");
    let killed = format!(
        "exoscope {dump} & until {is_paused} || ! kill -0 $!; do :; done; kill -KILL $!; wait $!"
    );
    assert_eq!(outcome(dom0, &killed).status, Some(128 + 9));
    // Only a guest that runs can answer.
    domain.run("true")?;
    assert_eq!(dom0.run("ls -A /tmp/dump")?, "");

    assert_tasks(domain, false, || {
        let said = dom0.run_long(&format!("exoscope {dump}"))?;
        let row: Value = serde_json::from_str(&said).expect(&said);
        assert!(row["paused"] == true && row["pause_seconds"].is_number(), "{row}");
        assert!(row["memory_bytes"].as_u64().unwrap().abs_diff(256 << 20) < 1 << 20, "{row}");
        Ok(run(dom0, "ps --json /tmp/dump/image").clean_rows())
    })?;
    assert_modules(domain, &run(dom0, "modules --json /tmp/dump/image").clean_rows())?;
    let check = run(dom0, "check --json /tmp/dump/image");
    assert_eq!((check.status, check.stdout.as_str()), (Some(0), ""), "{check:?}");
    dom0.run("rm -r /tmp/dump").map(drop)
}
