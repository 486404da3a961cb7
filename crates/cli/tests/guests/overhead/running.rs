//! A study's own conduct. Its workloads run on this host, so that their results are known.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Stdio;
use std::thread;
use std::time::{Duration, Instant};

use exoscope_lab::{Guest, Kernel, Machine, Monitor};
use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::json;

use super::{number, overhead, raw, row};
use crate::support::{Outcome, PROGRAM, Result, qmp, run};

#[test]
fn a_study_reports_known_costs_and_survives_failures() -> Result {
    let guest = Machine::new(Kernel::V6_12).boot()?;
    known_costs_are_reported(&guest, tempfile::tempdir()?.path())?;
    runs_without_a_monitor_rest_first_too(&guest, tempfile::tempdir()?.path())?;
    each_mode_reads_as_it_says(&guest, tempfile::tempdir()?.path())?;
    failures_are_reported_and_left_out(&guest, tempfile::tempdir()?.path())?;
    an_interrupted_study_leaves_the_guest_running_and_resumes(&guest, tempfile::tempdir()?.path())
}

#[track_caller]
fn wait_until(has_happened: impl Fn() -> bool) {
    let start = Instant::now();
    while !has_happened() {
        assert!(start.elapsed() < Duration::from_secs(90), "it never happened");
        thread::sleep(Duration::from_millis(10));
    }
}

fn has_ended(pid_file: impl AsRef<Path>) -> bool {
    let pid = fs::read_to_string(pid_file).unwrap();
    !fs::read_to_string(format!("/proc/{}/stat", pid.trim()))
        .is_ok_and(|state| !state.contains(") Z "))
}

fn succeeded(outcome: Outcome) -> Outcome {
    assert_eq!(outcome.status, Some(0), "{outcome:?}");
    outcome
}

fn known_costs_are_reported(guest: &Guest, folder: &Path) -> Result {
    // Only a monitor's process has its command in this form among its arguments.
    let token = format!("true {}", guest.name());
    let monitor = format!("+<b>tool={token}");
    let choice = |with: u32| {
        format!(
            r#"if grep -qsa 'lin[e]":"{token}' /proc/[0-9]*/cmdline; then echo {with} units; else echo 100; fi"#
        )
    };
    let (cost, score) =
        (format!("</svg><script>=echo hello; {}", choice(150)), format!("@fast={}", choice(50)));
    let arguments = ["--monitor", &monitor, "--cost", &cost, "--score", &score];
    let rows = succeeded(Outcome::of(&mut overhead(
        guest.name(),
        folder,
        "--rounds 3 --modes none",
        &arguments,
    )))
    .rows();

    let slowdown = |mode, workload| row(&rows, json!({"mode": mode, "workload": workload}));
    let average = 100.0 * 3.0_f64.sqrt() - 100.0;
    for (workload, percent) in [("</svg><script>", 50.0), ("@fast", 100.0), ("average", average)] {
        let (tool, control) = (slowdown("+<b>tool", workload), slowdown("control", workload));
        assert!(
            (number(tool, "low_percent") - percent).abs() < 1e-6 && tool["within_noise"] == false,
            "{tool}"
        );
        assert!(
            number(control, "slowdown_percent") == 0.0 && control["within_noise"] == true,
            "{control}"
        );
    }
    let page = fs::read_to_string(folder.join("report.html"))?;
    assert!(page.contains("<svg") && page.contains("&lt;b&gt;tool"));
    assert!(!["<script", "<b>tool", "src=", "href="].iter().any(|markup| page.contains(markup)));
    let table = fs::read_to_string(folder.join("slowdowns.csv"))?;
    assert!(table.contains("\n'+<b>tool,'@fast,"), "{table}");
    Ok(())
}

fn runs_without_a_monitor_rest_first_too(guest: &Guest, folder: &Path) -> Result {
    let stamp = folder.join("stamp");
    fs::write(&stamp, "0")?;
    let since_last_run = format!(
        "gap=now=$(date +%s%N); echo $((now - $(cat {0}))); echo $now >{0}",
        stamp.display()
    );
    let words = "--rounds 1 --modes none --monitor tool=true --lead-in 1500ms";
    let out = folder.join("out");
    succeeded(Outcome::of(&mut overhead(guest.name(), &out, words, &["--cost", &since_last_run])));
    let gaps = Vec::from_iter(raw(&out, "run").iter().map(|run| number(run, "value")));
    assert!(gaps.len() == 3 && gaps.iter().all(|&gap| gap >= 1.5e9), "{gaps:?}");
    Ok(())
}

fn each_mode_reads_as_it_says(guest: &Guest, folder: &Path) -> Result {
    let stops =
        || Ok::<_, anyhow::Error>(guest.events()?.iter().filter(|&event| event == "STOP").count());
    let listing = format!("ps={PROGRAM} ps {}", guest.name());
    let arguments = ["--time", "rest=sleep 1.6", "--monitor", &listing];
    let words = "--rounds 1 --modes poll,cache,flush,FLUSH:200ms,watch,continuous";
    let rows =
        succeeded(Outcome::of(&mut overhead(guest.name(), folder, words, &arguments))).rows();
    assert_eq!(stops()?, 0);

    let processes = run("ps --json", guest.name()).clean_rows().len() as f64;
    let mode = |name| row(&rows, json!({"kind": "mode", "mode": name}));
    let pages_per_list = |name| {
        number(mode(name), "pages_mapped_per_second") / number(mode(name), "lists_per_second")
    };
    // Each task lies in a page of its own.
    assert!(pages_per_list("flush") >= 0.75 * processes, "{}", mode("flush"));
    assert!(
        (1e-9..processes / 2.0).contains(&pages_per_list("flush:200ms")),
        "{}",
        mode("flush:200ms")
    );
    assert!(pages_per_list("cache") < 1.0 && pages_per_list("continuous") == 0.0);
    assert!(
        number(mode("poll"), "lists_per_second") < 5.0
            && number(mode("watch"), "lists_per_second") < 40.0
    );
    assert!(number(mode("continuous"), "cpu_percent") > number(mode("poll"), "cpu_percent"));
    assert!(number(mode("ps"), "lists_per_second") < 5.0 && mode("ps")["paused_percent"].is_null());

    // A change waits half a period on average. Lists can be late, but never early.
    assert!(number(mode("poll"), "delay_seconds") >= 0.5, "{}", mode("poll"));
    assert!(number(mode("watch"), "delay_seconds") < number(mode("poll"), "delay_seconds"));

    let paused = folder.join("paused");
    let mut pausing =
        overhead(&qmp(guest), &paused, "--rounds 1 --modes reattach", &["--time", "rest=sleep 2"]);
    let rows = succeeded(Outcome::of(&mut pausing)).rows();
    assert!(
        number(row(&rows, json!({"kind": "mode", "mode": "reattach"})), "paused_percent") > 0.0
    );
    // A monitor lists once as it starts, and it is started twice.
    assert!(
        stops()? as f64
            >= number(&row(&raw(&paused, "run"), json!({"mode": "reattach"}))["tally"], "lists")
                + 2.0
    );
    Ok(())
}

fn failures_are_reported_and_left_out(guest: &Guest, folder: &Path) -> Result {
    let (count, pid) =
        (folder.join("count").display().to_string(), folder.join("pid").display().to_string());
    // After the warm-up and the first block's own, the second run fails and a later one hangs.
    let flaky = format!(
        "flaky=echo >>{count}; case $(wc -l <{count}) in 4) echo 9999; echo broken >&2; exit 3;; 9) sleep 600 & echo $! >{pid}; wait;; esac; echo 7"
    );
    let arguments = [
        "--via",
        "echo Welcome 2; sh -c",
        "--cost",
        &flaky,
        "--score",
        "mute=true",
        "--cost",
        "steady=echo 1",
        "--monitor",
        "bad=exit 5",
    ];
    let mut study =
        overhead(guest.name(), folder, "--rounds 3 --modes poll --timeout 3s", &arguments);
    let outcome = succeeded(Outcome::of(&mut study));
    for said in [
        "exit status: 3, after \"broken\"",
        "it hung",
        "\"mute\" is left out",
        "\"bad\" is left out",
    ] {
        assert!(outcome.stderr.contains(said), "no {said} in {}", outcome.stderr);
    }
    let runs = raw(folder, "run");
    assert_eq!(runs.iter().filter(|run| run["failure"].is_string()).count(), 2);
    assert!(
        outcome
            .rows()
            .iter()
            .all(|row| row["slowdown_percent"].as_f64().is_none_or(|percent| percent == 0.0))
    );
    wait_until(|| has_ended(&pid));

    let try_once = |arguments: &[&str]| {
        Outcome::of(&mut overhead(guest.name(), &folder.join("other"), "--modes poll", arguments))
    };
    try_once(&["--time", "a=false"]).assert_error("none of the workloads");
    try_once(&["--via", "echo no route >&2; false"]).assert_error("no route");
    try_once(&["--via", "true"]).assert_error("printed nothing of the script");
    try_once(&["--time", "a=true", "--time", "a=true"]).assert_error("is taken");
    try_once(&[]).assert_error("no workload");
    Ok(())
}

fn an_interrupted_study_leaves_the_guest_running_and_resumes(
    guest: &Guest,
    folder: &Path,
) -> Result {
    // Once the file is there, neither this tool nor a run under it ends. The test then pauses the
    // guest in the tool's name.
    let trigger = folder.join("trigger");
    let file = trigger.display();
    let monitor = format!("tool=if [ -s {file} ]; then echo $$ >{file}; exec sleep 600; fi");
    let workload = format!(
        "work=if kill -0 $(cat {file}); then echo $$ >{file}.pid; touch {file}.seen; sleep 600; fi; echo 1"
    );
    let arguments = ["--via", "sh -c", "--monitor", &monitor, "--cost", &workload];
    let study = |words| overhead(&qmp(guest), folder, words, &arguments);
    succeeded(Outcome::of(&mut study("--rounds 2 --modes poll")));

    fs::write(&trigger, "none")?;
    let mut child = study("--rounds 6 --modes poll")
        .process_group(0)
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()?;
    wait_until(|| folder.join("trigger.seen").exists());
    guest.qmp("stop", json!({}))?;
    Outcome::of(&mut study("--rounds 6 --modes poll")).assert_error("it is not running");
    kill_process_group(Pid::from_child(&child), Signal::INT)?;
    let said: Vec<String> =
        BufReader::new(child.stderr.take().unwrap()).lines().collect::<Result<_, _>>()?;
    assert!(
        child.wait()?.code() == Some(2) && said.concat().contains("was interrupted"),
        "{said:?}"
    );
    assert_eq!(guest.qmp("query-status", json!({}))?["status"], "running");
    wait_until(|| has_ended(folder.join("trigger.pid")));
    assert!(said.concat().contains("is not complete"), "{said:?}");

    ["trigger", "trigger.seen"]
        .into_iter()
        .try_for_each(|file| fs::remove_file(folder.join(file)))?;
    let before = raw(folder, "run");
    Outcome::of(&mut study("--rounds 6 --modes flush")).assert_error("other modes");
    let rows = succeeded(Outcome::of(&mut study("--rounds 8 --modes poll"))).rows();
    let runs = raw(folder, "run");
    assert!(
        before.len() >= 8 && runs.starts_with(&before) && (32..36).contains(&runs.len()),
        "{runs:#?}"
    );
    assert_eq!(row(&rows, json!({"mode": "tool", "workload": "work"}))["pairs"], 8);
    let mut blocks: BTreeMap<u64, Vec<&str>> = BTreeMap::new();
    runs.iter().for_each(|run| {
        blocks
            .entry(run["block"].as_u64().unwrap())
            .or_default()
            .push(run["mode"].as_str().unwrap())
    });
    assert!(BTreeSet::from_iter(blocks.values()).len() > 1, "the order is always the same");
    assert_eq!(succeeded(run("overhead --json --redraw", folder)).rows(), rows);
    Ok(())
}

#[test]
#[ignore = "slow"]
fn a_guest_that_cannot_be_paused_or_does_not_run_is_named() -> Result {
    let mut guest = Machine { monitor: Monitor::None, ..Machine::new(Kernel::V6_12) }.boot()?;
    let folder = tempfile::tempdir()?;
    let study = |target: &str| {
        Outcome::of(&mut overhead(
            target,
            folder.path(),
            "--rounds 1 --modes reattach,poll",
            &["--time", "a=true"],
        ))
    };
    assert!(
        succeeded(study(guest.name())).stderr.contains("a pause needs Xen, or a free QMP socket")
    );
    guest.kill()?;
    study(&guest.ram_file().display().to_string()).assert_error("it is an image");
    Ok(())
}
