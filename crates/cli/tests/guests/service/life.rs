//! One service and two guests, through findings, responses, kills and reloads.

use std::cell::RefCell;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Instant;

use exoscope_lab::{Guest, Kernel, Machine, Monitor, ProcessTable, Ram, servers};
use procfs::process::FDTarget;
use rustix::process::{Pid, Signal, getuid, kill_process};
use serde_json::{Value, json};

use super::{Served, empty, eventually, named, write_config};
use crate::host::alone;
use crate::support::{Outcome, Result, perform, run};

const SETTINGS: &str = "budget = '60%'\n[[guests]]\nmatch = 'left-*'\nwatch = false";

#[test]
fn a_service_watches_every_guest_and_outlives_its_own_troubles() -> Result {
    alone(|| {
        let served = RefCell::new(Served::start(SETTINGS)?);
        let base = Machine::new(Kernel::V6_12);
        let web = named("web", Machine { ram: Ram::Private, ..base.clone() }).start()?;
        let db =
            named("db", Machine { ram: Ram::Memfd, monitor: Monitor::None, ..base }).start()?;
        let _left_out = empty("left-out")?;
        web.wait_for_shell()?;
        db.wait_for_shell()?;
        web.run("insmod /modules/dummy.ko")?;
        let with = |scene: fn(&mut Served, &Guest, &Guest) -> Result| {
            scene(&mut served.borrow_mut(), &web, &db)
        };
        perform(&[
            ("guests that come later are found", &|| with(found)),
            ("workers have no rights", &|| with(confined)),
            ("a killed worker is replaced", &|| with(replaced)),
            ("findings and baselines outlive a kill", &|| with(restarted)),
            ("a reload is whole or refused", &|| with(reloaded)),
            ("a tracer's breakpoint is no finding", &|| with(traced)),
            ("responses", &|| with(responses)),
            ("top and metrics", &|| with(shown)),
            ("a flood is cut and counted", &|| with(flooded)),
            ("a small budget is owned up to", &|| with(starved)),
        ])?;
        let mut served = served.borrow_mut();
        drop(db);
        served.expect(json!({"kind": "detached", "vm": "db", "final": true}))?;
        served.signal(Signal::TERM)?;
        assert_eq!(served.end()?.0, Some(0));
        let is_webs = |file: fs::DirEntry| {
            file.file_name().to_string_lossy().starts_with(&format!("qemu-{}-", web.pid()))
        };
        let mut left =
            Vec::from_iter(fs::read_dir(served.path("state/baselines"))?.flatten().map(is_webs));
        left.dedup();
        assert_eq!(left, [true]);
        let history = served.run("history --json --since 1h").clean_rows();
        assert!(history.iter().all(|record| record["vm"] != "left-out"));
        let last = history.last().unwrap();
        assert_eq!(json!([last["reason"], last["final"]]), json!(["the watch was stopped", false]));
        Ok(())
    })
}

fn found(served: &mut Served, web: &Guest, db: &Guest) -> Result {
    for (name, guest) in [("web", web), ("db", db)] {
        served.expect(json!({"kind": "attached", "vm": name, "kernel": guest.run("uname -r")?}))?;
        served.follow(guest, name)?;
    }
    assert_eq!(
        served.of_kind("uncovered").len() + served.of_kind("finding").len(),
        0,
        "{:?}",
        served.seen
    );
    assert_eq!(served.metric("guests_left_out")?, 1.0);
    served.run("watch").assert_error("another exoscope");
    Ok(())
}

fn confined(served: &mut Served, _: &Guest, _: &Guest) -> Result {
    let (workers, mut pools) = (served.workers()?, Vec::new());
    assert_eq!(workers.len(), 2);
    let has_users =
        getuid().is_root() && !fs::read_to_string("/proc/self/uid_map")?.trim_end().ends_with(" 1");
    for worker in &workers {
        let status = worker.status()?;
        assert_eq!(
            (status.capeff, status.capprm, status.seccomp, status.nonewprivs),
            (0, 0, Some(2), Some(1))
        );
        // Nobody else may look into it.
        if has_users {
            assert!(
                status.ruid != 0
                    && status.suid != 0
                    && status.rgid != 0
                    && status.groups.is_empty()
            );
            for descriptor in worker.fd()?.flatten() {
                let is_folder = matches!(&descriptor.target, FDTarget::Path(path) if path.is_dir() || path.ends_with("null"));
                let is_channel =
                    matches!(descriptor.target, FDTarget::Socket(_) | FDTarget::Pipe(_));
                assert!(is_folder || is_channel || descriptor.mode & 0o200 == 0, "{descriptor:?}");
            }
            let maps = worker
                .maps()?
                .into_iter()
                .filter(|map| format!("{:?}", map.pathname).contains("exoscope-pool"));
            pools.push(std::collections::BTreeSet::from_iter(maps.map(|map| map.inode)));
        }
    }
    assert!(pools.iter().all(|pool| pool.len() == 3 && *pool == pools[0]), "{pools:?}");
    Ok(())
}

fn replaced(served: &mut Served, web: &Guest, db: &Guest) -> Result {
    served.forget();
    kill_process(Pid::from_raw(served.workers()?[0].pid).unwrap(), Signal::KILL)?;
    let uncovered = served.expect(json!({"kind": "uncovered"}))?;
    assert!(uncovered["reason"].as_str().unwrap().contains("SIGKILL"), "{uncovered}");
    served.follow(if uncovered["vm"] == "web" { db } else { web }, "meanwhile")?;
    served.expect(json!({"kind": "attached", "vm": uncovered["vm"]}))?;
    assert_eq!((served.of_kind("uncovered").len(), served.of_kind("attached").len()), (1, 1));
    Ok(())
}

fn restarted(served: &mut Served, web: &Guest, _: &Guest) -> Result {
    let memory = web.memory()?;
    memory.prepare_marks(&["udp_prot", "__x64_sys_getpid", "dummy_change_carrier"])?;
    let mut hidden = Vec::new();
    for name in ["stays", "too", "goes"] {
        let pid = served.follow(web, name)?;
        served.follow(web, "spacer")?;
        let edit = memory.hide_process(pid, &[ProcessTable::TaskList])?;
        hidden.push((
            served.expect(json!({"kind": "finding", "check": "hidden-process", "pid": pid}))?,
            edit,
        ));
    }
    served.kill()?;
    let [(stays, staying), (too, also), (goes, going)] = <[_; 3]>::try_from(hidden).unwrap();
    memory.undo(going)?;
    // Only a baseline shows these two.
    let slot = memory.symbol("udp_prot")? + memory.offset("proto", "ioctl")?;
    let pointer = memory.write(&[(slot, memory.symbol("__x64_sys_getpid")?)])?;
    let code = memory.write_bytes(memory.symbol("dummy_change_carrier")? + 9, &[0x90])?;
    let cold = run("check --json --only function-pointer,kernel-text", "web");
    assert_eq!(cold.clean_rows(), [Value::Null; 0]);

    // Findings that come again all at once must not be taken for a flood.
    write_config(
        &served.path(""),
        &format!("{SETTINGS}\n[[guests]]\nmatch = 'web'\nmax_findings = 1"),
    )?;
    served.start_again()?;
    served.expect(json!({"kind": "finding", "check": "function-pointer", "member": "ioctl"}))?;
    served.expect(
        json!({"kind": "finding", "check": "kernel-text", "module": "dummy", "reason": "changed"}),
    )?;
    served.expect(json!({"kind": "cleared", "id": goes["id"]}))?;
    let about = |id: &Value| {
        let history = served.run("history web --findings --json").clean_rows();
        Vec::from_iter(history.into_iter().filter(|record| record["id"] == *id))
    };
    assert_eq!([about(&stays["id"]), about(&too["id"])], [[stays.clone()], [too]]);
    assert_eq!(about(&goes["id"]).len(), 2);
    [also, staying, pointer, code].into_iter().try_for_each(|edit| memory.undo(edit))?;
    served.expect(json!({"kind": "cleared", "id": stays["id"]}))?;
    eventually(
        "no finding is open",
        || Ok((served.metric("open_findings")? == 0.0).then_some(())),
    )?;
    served.reload(SETTINGS)?;
    served.next("reloaded")?;
    served.next_where("attached", |record| record["vm"] == "web").map(drop)
}

fn reloaded(served: &mut Served, web: &Guest, db: &Guest) -> Result {
    served.forget();
    served.reload("[[guests]]\nwacth = false")?;
    let warning = served.next_where("warning", |record| record["vm"].is_null())?;
    assert!(
        warning["message"]
            .as_str()
            .unwrap()
            .ends_with("line 4: unknown key `wacth`; did you mean `watch`?"),
        "{warning}"
    );
    served.run("check-config").assert_error("line 4: unknown key `wacth`");
    assert_eq!(served.metric("reload_failing")?, 1.0);
    assert!(served.run("history web").stdout.contains("hidden-process"));
    served.follow(web, "still")?;

    served.reload(&format!("{SETTINGS}\n[[guests]]\nmatch = 'd?'\nwatch = false"))?;
    served.expect(
        json!({"kind": "detached", "vm": "db", "reason": "the configuration no longer covers it"}),
    )?;
    served.reload(SETTINGS)?;
    served.expect(json!({"kind": "attached", "vm": "db"}))?;
    served.follow(db, "again")?;
    assert_eq!((served.of_kind("attached").len(), served.metric("reload_failing")?), (1, 0.0));

    for settings in [&format!("user = 'daemon'\n{SETTINGS}"), SETTINGS] {
        served.forget();
        served.reload(settings)?;
        for name in ["web", "db"] {
            served.expect(json!({"kind": "attached", "vm": name}))?;
        }
    }
    Ok(())
}

/// Under emulation no breakpoint shows in RAM, so this plants one and its record as a tracer under KVM does.
fn traced(served: &mut Served, _: &Guest, db: &Guest) -> Result {
    served.forget();
    let memory = db.memory()?;
    let at = memory.symbol("__x64_sys_modify_ldt")? + 16;
    let physical = u64::from_str_radix(
        db.hmp(&format!("gva2gpa {at:#x}"))?.trim_start_matches("gpa: 0x"),
        16,
    )?;
    let key = served.run("top db --json").clean_rows()[0]["key"].as_str().unwrap().to_owned();
    let record = Path::new(&std::env::var("EXOSCOPE_RUN_DIR")?).join(format!("{key}.json"));
    let patches = json!({physical.to_string(): memory.read_unaligned(at)? as u8});
    fs::write(record.with_extension("new"), json!({"version": 1, "patches": patches}).to_string())?;
    fs::rename(record.with_extension("new"), &record)?;
    let (mark, marked) = (memory.write_bytes(at, &[0xcc])?, Instant::now());
    let delay =
        format!(r#"check_delay_seconds{{vm="db",target="pid:{}",check="kernel-text""#, db.pid());
    let has_been_round =
        || Ok((served.metric(&delay)? + 1.0 < marked.elapsed().as_secs_f64()).then_some(()));
    eventually("a round of the code", has_been_round)?;
    assert_eq!(served.metric("open_findings")?, 0.0);
    fs::remove_file(record)?;
    let finding = served.expect(json!({"kind": "finding", "vm": "db", "check": "kernel-text"}))?;
    memory.undo(mark)?;
    served.expect(json!({"kind": "cleared", "id": finding["id"]})).map(drop)
}

fn responses(served: &mut Served, web: &Guest, _: &Guest) -> Result {
    served.forget();
    let (program, inputs) = (served.path("program"), served.path("inputs"));
    fs::write(&program, "#!/bin/bash\ngrep -q 'SigBlk:.0*$' /proc/self/status && cat >>\"$1\"\n")?;
    fs::set_permissions(&program, fs::Permissions::from_mode(0o755))?;
    served.reload(&format!(
        "{SETTINGS}
        [dumps]\nquota = '500M'
        [[response]]\nseverity = 'critical'\nguests = 'web'\npause = true\ndump = true
        [[response]]\nseverity = 'critical'\nchecks = ['syscall-table']\ndump = true
        [[response]]\nseverity = 'high'\nrun = [{program:?}, {inputs:?}]
        [[response]]\nseverity = 'low'\nchecks = ['syscall-table']\nrun = ['/bin/sleep', '600']\ntimeout = '100ms'"
    ))?;
    served.expect(json!({"kind": "reloaded"}))?;
    let (memory, name) = (web.memory()?, "$(>x);`>x`");
    let pid = web.run(&format!("workload idle 1 '{name}'"))?.parse()?;
    served.follow(web, "spacer")?;
    let mark = memory.hide_process(pid, &[ProcessTable::TaskList])?;
    let first = served.expect(json!({"kind": "finding", "pid": pid, "name": name}))?;
    let done = |action: &str, finding: &Value| json!({"kind": "response", "action": action, "id": finding["id"], "ok": true});
    served.expect(done("pause", &first))?;
    let dump = served.expect(done("dump", &first))?;
    assert_eq!(web.qmp("query-status", json!({}))?["status"], "paused");
    let file = dump["file"].as_str().unwrap();
    let digest = Outcome::of(std::process::Command::new("sha256sum").arg(file)).stdout;
    assert_eq!(digest.split(' ').next(), dump["sha256"].as_str());
    assert_eq!(run("check --json --only hidden-process", file).rows()[0]["id"], first["id"]);
    memory.undo(mark)?;
    web.qmp("cont", json!({}))?;

    // The first response is cooling down, and the quota has no room for the second's image.
    let mark = memory.redirect_syscall(174, memory.symbol("__x64_sys_getpid")?)?;
    let second = served.expect(json!({"kind": "finding", "check": "syscall-table"}))?;
    for (action, reason) in [("dump", "of the quota of 500 MiB"), ("run", "killed after 100ms")] {
        let failed = served.expect(
            json!({"kind": "response", "action": action, "id": second["id"], "ok": false}),
        )?;
        assert!(failed["reason"].as_str().unwrap().contains(reason), "{failed}");
    }
    served.expect(done("run", &second))?;
    assert_eq!(web.qmp("query-status", json!({}))?["status"], "running");
    let inputs = fs::read_to_string(inputs)?;
    assert_eq!(
        Vec::from_iter(inputs.lines().map(|line| serde_json::from_str::<Value>(line).unwrap())),
        [first, second.clone()]
    );
    memory.undo(mark)?;
    served.reload(SETTINGS)?;
    served.expect(json!({"kind": "cleared", "id": second["id"]})).map(drop)
}

fn shown(served: &mut Served, web: &Guest, db: &Guest) -> Result {
    served.follow(db, "only-in-db")?;
    let pid = web.run(r#"workload idle 1 "$(printf 'a\033[2Jb')""#)?.parse()?;
    served.follow(web, "spacer")?;
    let (memory, terminal) = (web.memory()?, served.show("top")?);
    terminal.wait_for(&["2 of 2 guests watched", "Processes of db", "only-in-db"])?;
    let mark = memory.hide_process(pid, &[ProcessTable::TaskList])?;
    let finding = served.expect(json!({"kind": "finding", "pid": pid}))?;
    let screen = terminal.wait_for(&[
        "Findings of web: 1",
        "has a living task at",
        finding["id"].as_str().unwrap(),
        "spacer",
    ])?;
    assert!(
        screen.matches(r"a\u{1b}[2Jb").count() >= 3 && !screen.contains("only-in-db"),
        "{screen}"
    );
    terminal.tmux(&["send-keys", "Down"]);
    terminal.wait_for(&["Findings of db: 0", "only-in-db"])?;
    terminal.tmux(&["send-keys", "q"]);
    terminal.wait_for(&["ended 0"])?;

    assert_eq!(served.metric(r#"open_findings{vm="web""#)?, 1.0);
    assert_eq!(served.metric(r#"guests{state="watched"}"#)?, 2.0);
    assert!(
        served.metric("sweeps_total")? > 10.0 && served.metric("guest_cpu_seconds_total")? > 0.0
    );
    assert!(served.metric("check_delay_seconds")? > 0.0 && served.metric("findings_total")? >= 1.0);
    let page = served.page()?;
    fs::write(served.path("page"), &page)?;
    let checked = Outcome::of(
        servers::promtool()?.args(["check", "metrics"]).stdin(fs::File::open(served.path("page"))?),
    );
    assert_eq!(checked.status, Some(0), "{checked:?}");
    let rules = include_str!("../../../../../packaging/alerts.yml");
    for name in rules
        .split(|it: char| !it.is_ascii_lowercase() && it != '_')
        .filter(|word| word.starts_with("exoscope_"))
    {
        assert!(page.contains(&format!("# TYPE {name} ")), "the alerts name {name}");
    }
    memory.undo(mark)
}

fn flooded(served: &mut Served, web: &Guest, db: &Guest) -> Result {
    served.forget();
    served.reload(&format!("{SETTINGS}\n[[guests]]\nmatch = 'db'\nmax_events = 1"))?;
    served.expect(json!({"kind": "attached", "vm": "db"}))?;
    db.run("workload idle 200 flood; insmod /modules/dummy.ko")?;
    served.follow(web, "heard")?;
    served.expect(json!({"kind": "module-load", "vm": "db", "name": "dummy"}))?;
    served.expect(json!({"kind": "dropped", "vm": "db", "of": "process-start"}))?;
    let starts =
        served.of_kind("process-start").into_iter().filter(|record| record["vm"] == "db").count()
            as f64;
    let dropped = served.metric(r#"guest_dropped_records_total{vm="db""#)?;
    assert!(starts < 100.0 && starts + dropped >= 200.0, "{starts} and {dropped}");
    Ok(())
}

fn starved(served: &mut Served, _: &Guest, _: &Guest) -> Result {
    served.reload(&format!(
        "{}\n[[guests]]\ndelay.default = '1s'",
        SETTINGS.replace("60%", "0.1%")
    ))?;
    let behind = served
        .next_where("behind", |record| record["budget"] == 0.001 && record["needed"].is_number())?;
    assert!(behind["needed"].as_f64() > Some(0.001), "{behind}");
    assert_eq!(served.metric("behind")?, 1.0);
    Ok(())
}
