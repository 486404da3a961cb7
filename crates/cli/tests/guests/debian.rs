//! A whole Debian system does ordinary work, and a watch finds nothing in it.
//!
//! `EXOSCOPE_WORK_SECONDS` shortens the run, in which each piece of work is still done once.
//! `EXOSCOPE_WORK` chooses the pieces whose names hold one of its words.

use std::env;
use std::time::{Duration, Instant};

use exoscope_lab::Guest;
use exoscope_lab::system::System;
use serde_json::Value;

use crate::support::{Result, Watching, qmp, run};

const SECONDS: u64 = 600;

/// Runs a process until the watch has reported it, and so all that came before.
fn catch_up(guest: &Guest, watching: &mut Watching) -> Result {
    let pid: u32 = guest.run("(sleep 600 >/dev/null & echo $!)")?.parse()?;
    watching.next_where("process-start", |record| record["pid"] == pid)?;
    guest.run(&format!("kill {pid}")).map(drop)
}

fn is_alarm(record: &Value) -> bool {
    ["finding", "rebooted", "detached"].iter().any(|kind| record["kind"] == *kind)
}

#[test]
#[ignore = "slow"]
fn ten_minutes_of_ordinary_work_give_no_finding() -> Result {
    let seconds = env::var("EXOSCOPE_WORK_SECONDS").map_or(Ok(SECONDS), |text| text.parse())?;
    let guest = System::get()?.boot()?;
    let mut watching = Watching::attached(qmp(&guest))?;
    guest.run("work set-up")?;
    let (listed, words) = (guest.run("work list")?, env::var("EXOSCOPE_WORK").unwrap_or_default());
    let is_chosen = |piece: &&str| words.split(' ').any(|word| piece.contains(word));
    let pieces: Vec<&str> = listed.lines().filter(is_chosen).collect();
    assert!(!pieces.is_empty(), "EXOSCOPE_WORK chooses none of:\n{listed}");

    // Each failure names its piece, and the run goes on, so that one run shows them all.
    let (start, mut failures, mut judged) = (Instant::now(), Vec::new(), 0);
    let mut judge = |when: &str, watching: &mut Watching, failures: &mut Vec<String>| -> Result {
        catch_up(&guest, watching)?;
        let alarms = watching.seen[judged..].iter().filter(|record| is_alarm(record));
        failures.extend(alarms.map(|record| format!("{when}: {record}")));
        judged = watching.seen.len();
        Ok(())
    };
    judge("at rest", &mut watching, &mut failures)?;
    for (done, piece) in pieces.iter().cycle().enumerate() {
        if done >= pieces.len() && start.elapsed() >= Duration::from_secs(seconds) {
            break;
        }
        let (began, before) = (Instant::now(), failures.len());
        failures.extend(guest.run(&format!("work {piece}")).err().map(|error| error.to_string()));
        judge(piece, &mut watching, &mut failures)?;
        println!("{piece}: {:.0?} {}", began.elapsed(), failures[before..].join("\n"));
    }

    // What all that has left behind is no finding either, to one who never saw the system before.
    let cold = run("check --json", qmp(&guest));
    if cold.status != Some(0) {
        failures.push(format!("a cold check at the end: {}{}", cold.stdout, cold.stderr));
    }
    judge("at the end", &mut watching, &mut failures)?;
    let [starts, loads] = ["process-start", "module-load"].map(|kind| watching.of_kind(kind).len());
    println!("{starts} processes and {loads} modules were seen in {:.0?}", start.elapsed());
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    watching.stop()
}
