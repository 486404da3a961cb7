//! What is reported of calls. The oracle is the guest's own program, which knows what it passed.

use serde_json::{Value, json};

use crate::bed::Bed;
use crate::support::{Result, has};

/// The first argument of `calls count` that differs from call to call.
const FIRST: u64 = 1_000_000;

/// How often each of so many calls from all vCPUs was seen, and what the trace said of its methods.
pub fn sightings(bed: &Bed<'_>, options: &str, count: usize) -> Result<(Vec<u32>, Value)> {
    let mut trace = bed.attach(&format!("trace --syscall getpriority {options}"))?;
    bed.guest.run(&format!("calls count {count}"))?;
    trace.stop()?;
    let (mut seen, calls) = (vec![0; count], trace.of_kind("call"));
    calls.iter().for_each(|call| seen[(call["args"][1].as_u64().unwrap() - FIRST) as usize] += 1);
    assert!([0, 1].iter().all(|vcpu| calls.iter().any(|call| call["vcpu"] == *vcpu)));
    assert!(!options.contains("--results") || calls.iter().all(|call| call["error"] == "ESRCH"));
    Ok((seen, trace.records[0].clone()))
}

pub fn each_is_seen_once(bed: &Bed<'_>, method: &str, options: &str, count: usize) -> Result {
    let (seen, attached) = sightings(bed, &format!("--method {method} {options}"), count)?;
    assert_eq!(attached["methods"], json!([method]));
    assert_eq!(Vec::from_iter(seen.iter().enumerate().filter(|(_, times)| **times != 1)), []);
    Ok(())
}

pub fn arguments_are_decoded(bed: &Bed<'_>) -> Result {
    for results in ["", "--results"] {
        let options = format!("--syscall openat,OPEN connect kill execve --name calls {results}");
        let (calls, pid) = bed.trace(&options, "calls show")?;
        let pid: u32 = pid.parse()?;
        let expected = [
            (
                "openat",
                64,
                json!(["AT_FDCWD", "/tmp/shown", "O_WRONLY|O_CREAT|O_CLOEXEC", "0640"]),
                json!(null),
            ),
            ("openat", 64, json!(["AT_FDCWD", "/no/such", "O_RDONLY"]), json!("ENOENT")),
            ("connect", 64, json!([null, "127.0.0.1:9", 16]), json!("ENETUNREACH")),
            ("connect", 64, json!([null, "/tmp/no.sock", 110]), json!("ENOENT")),
            ("kill", 64, json!([pid, 0]), json!(null)),
            ("openat", 64, json!(["AT_FDCWD", "/tmp/not-paged-in"]), json!("ENOENT")),
            ("open", 32, json!(["/tmp/from-32-bits", "O_RDONLY"]), json!("ENOENT")),
            ("connect", 32, json!([null, "127.0.0.1:32", 16]), json!("ENETUNREACH")),
            ("openat", 64, json!(["AT_FDCWD", "/tmp/new\nline\x1b[31m"]), json!("ENOENT")),
            ("execve", 64, json!(["/bin/true", ["true", "one", "two words"]]), json!(null)),
        ];
        assert_eq!(calls.len(), expected.len(), "{calls:#?}");
        for (call, (name, bits, arguments, error)) in calls.iter().zip(expected) {
            let fields = json!({"call": name, "bits": bits, "pid": pid, "name": "calls", "uid": 0, "partial": null});
            assert!(has(call, &fields), "{call} is not {fields}");
            let mut pairs = arguments.as_array().unwrap().iter().enumerate();
            assert!(
                pairs.all(|(index, value)| value.is_null() || call["args"][index] == *value),
                "{call} lacks {arguments}"
            );
            assert_eq!(call["result"].is_i64(), !results.is_empty(), "{call}");
            assert!(results.is_empty() || call["error"] == error, "{call}");
        }
    }
    Ok(())
}

pub fn a_table_is_safe_for_a_terminal(bed: &Bed<'_>) -> Result {
    let mut trace = bed.spawn("exoscope trace $GUEST --syscall openat --name calls --results")?;
    let attached = trace.lines.until(|line| line.contains("attached"))?.concat();
    assert!(attached.contains("by skip, hiding: "), "{attached}");
    bed.guest.run("calls show")?;
    let line = trace.lines.until(|line| line.contains("/tmp/new"))?.pop().unwrap();
    assert!(
        line.contains(
            r#"(calls)  openat(dirfd=AT_FDCWD, path="/tmp/new\nline\u{1b}[31m", flags=O_RDONLY"#
        ),
        "{line}"
    );
    assert!(line.ends_with(") = -2 ENOENT"), "{line}");
    trace.signal("TERM")?;
    assert_eq!(trace.wait()?, 0);
    Ok(())
}

pub fn functions_have_their_types_and_filters_hold(bed: &Bed<'_>) -> Result {
    let (calls, _) = bed.trace(
        "--function do_sys_openat2 vfs_statfs --results --name calls --user root",
        "calls show; cat /proc/uptime",
    )?;
    let call = calls.iter().find(|call| call["args"][1] == "/no/such");
    let fields =
        json!({"call": "do_sys_openat2", "arg_names": ["dfd", "filename", "how"], "result": -2});
    assert!(call.is_some_and(|call| has(call, &fields) && call["args"][0] == -100), "{calls:#?}");
    assert!(calls.iter().all(|call| call["name"] == "calls"));
    assert_eq!(
        bed.trace("--syscall getpriority --user 1000", "calls count 4")?.0,
        [Value::Null; 0]
    );
    let (calls, _) = bed.trace("--syscall chdir --pid 1", "(cd /proc); cd /tmp; cd /")?;
    assert_eq!(Vec::from_iter(calls.iter().map(|call| &call["args"][0])), ["/tmp", "/"]);
    Ok(())
}

pub fn a_modules_function_is_traced_until_it_goes(bed: &Bed<'_>) -> Result {
    bed.guest.run("insmod /modules/dummy.ko")?;
    let mut trace = bed.attach("trace --function dummy_get_stats64")?;
    bed.guest.run("cat /proc/net/dev")?;
    trace.next_where("call", |call| call["name"] == "cat")?;
    bed.guest.run("rmmod dummy")?;
    trace.lines.until(|line| line.contains("its code has been removed"))?;
    bed.guest.run("insmod /modules/nls_utf8.ko && rmmod nls_utf8")?;
    trace.stop()?;
    // These calls return to code that is freed each time.
    let twice = "for n in 1 2; do insmod /modules/dummy.ko; rmmod dummy; usleep 200000; done";
    let (calls, _) = bed.trace("--function register_netdevice --results", twice)?;
    assert_eq!(Vec::from_iter(calls.iter().map(|call| &call["result"])), [0, 0]);
    Ok(())
}

pub fn brief_lives_are_all_reported(bed: &Bed<'_>, count: usize) -> Result {
    let mut watch = bed.attach("watch --exact --interval 1s --only hidden-module")?;
    bed.guest.run(&format!(
        "calls brief {count}; for n in 1 2 3; do insmod /modules/nls_utf8.ko; rmmod nls_utf8; done"
    ))?;
    watch.stop()?;
    let (starts, exits) = (watch.of_kind("process-start"), watch.of_kind("process-exit"));
    for line in (0..count).map(|number| format!("true brief-{number}")) {
        let [start] = Vec::from_iter(starts.iter().filter(|start| start["cmdline"] == line))[..]
        else {
            panic!("{line} did not start once: {starts:#?}")
        };
        assert!(has(start, &json!({"exec": true, "name": "true"})), "{start}");
        assert_eq!(exits.iter().filter(|exit| exit["pid"] == start["pid"]).count(), 1, "{line}");
    }
    let modules = watch
        .records
        .iter()
        .filter(|record| record["name"] == "nls_utf8")
        .map(|record| &record["kind"]);
    assert_eq!(Vec::from_iter(modules), ["module-load", "module-unload"].repeat(3));
    Ok(())
}

/// The reader waits, so the pipe fills, and then the tracer's own buffer.
pub fn a_slow_reader_loses_calls_and_is_told(bed: &Bed<'_>) -> Result {
    const BATCH: u64 = 4000;
    const BATCHES: u64 = 17;
    let script = "exec 3<&0; exoscope --json trace $GUEST --syscall getpriority | { head -n 1; read go <&3; cat; }";
    let mut trace = bed.spawn(&format!("sh -c '{script}'"))?;
    trace.next("attached")?;
    for _ in 0..BATCHES {
        bed.guest.run(&format!("calls count {BATCH}"))?;
    }
    trace.send("go")?;
    let dropped = trace.next("dropped")?["count"].as_u64().unwrap();
    assert_eq!(trace.of_kind("call").len() as u64 + dropped, BATCH * BATCHES);
    trace.signal("KILL")?;
    bed.wait_for_guardian()
}
