//! Discovery, and the commands that need no target.
//!
//! `vms`, `doctor` and a bare `watch` read every guest in sight. They run in a process namespace
//! that holds only the guests that the test starts.

use std::process::Command;

use exoscope_lab::{IN_NAMESPACE, Kernel, Machine, Monitor, Ram};
use rustix::process::{getgid, getuid};
use serde_json::json;

use crate::support::{Outcome, PROGRAM, Result, Watching, run};

const UUID: &str = "8f1d0c4e-52aa-4b7e-9d35-6c0a7be1f002";

/// Runs the calling test again inside the namespace, where it runs `test`.
pub fn alone(test: impl FnOnce() -> Result) -> Result {
    if std::env::var_os(IN_NAMESPACE).is_some() {
        return test();
    }
    const NAMESPACE: [&str; 4] = ["unshare", "--pid", "--kill-child", "--mount-proc"];
    let works = |extra: &[&str]| {
        Command::new("env")
            .args(NAMESPACE)
            .args(extra)
            .arg("true")
            .output()
            .is_ok_and(|probe| probe.status.success())
    };
    let mut again = Command::new("env");
    if works(&[]) {
        again.args(NAMESPACE);
    } else if works(&["--map-root-user"]) {
        again.args(NAMESPACE).arg("--map-root-user");
    } else {
        // Ubuntu lets only root make one. The test itself still runs as this user.
        again.args(["sudo", "--preserve-env"]).args(NAMESPACE);
        again.args([
            format!("--setuid={}", getuid().as_raw()),
            format!("--setgid={}", getgid().as_raw()),
        ]);
    }
    // As process 1, the shell reaps what a daemon leaves behind.
    again.args(["sh", "-c", r#""$@"; exit $?"#, "sh"]);
    again.arg(std::env::current_exe()?).args([
        "--exact",
        "--include-ignored",
        "--nocapture",
        std::thread::current().name().unwrap(),
    ]);
    // Process ids repeat from one namespace to the next, and so would the names of records.
    let records = tempfile::tempdir()?;
    let outcome = Outcome::of(again.env(IN_NAMESPACE, "1").env("EXOSCOPE_RUN_DIR", records.path()));
    assert!(outcome.stdout.contains(" 1 passed;"), "{}{}", outcome.stdout, outcome.stderr);
    print!("{}", outcome.stdout);
    Ok(())
}

fn bare(words: &str) -> Outcome {
    Outcome::of(Command::new(PROGRAM).args(words.split(' ')))
}

#[test]
fn guests_are_discovered_under_each_of_their_names() -> Result {
    alone(|| {
        assert_eq!(bare("vms --json").clean_rows().len(), 0);
        assert_eq!(bare("doctor --json").clean_rows().last().unwrap()["ok"], false);
        let waited = bare("watch --duration 0");
        assert!(waited.status == Some(0) && waited.stderr.contains("no guest runs"), "{waited:?}");

        // The options by which libvirt's guests are known.
        let folder = tempfile::tempdir()?;
        let options = format!(
            "-name guest=web,,1,debug-threads=on -uuid {UUID} -mon chardev=charmonitor,mode=control \
            -chardev socket,id=charmonitor,path={}/monitor,server=on,wait=off",
            folder.path().display()
        );
        let base =
            Machine { ram: Ram::Private, monitor: Monitor::None, ..Machine::new(Kernel::V6_12) };
        let web = Machine {
            qemu_arguments: options.split_whitespace().map(Into::into).collect(),
            ..base.clone()
        }
        .boot()?;
        for target in
            ["web,1", "libvirt:web,1", &UUID.to_uppercase(), &format!("pid:{}", web.pid())]
        {
            let info = run("info --json", target).clean_rows().remove(0);
            assert_eq!(json!([info["vm"], info["uuid"]]), json!(["web,1", UUID]));
            assert!(
                info["source"].as_str().unwrap().ends_with("without QMP"),
                "libvirt's monitor was used"
            );
        }
        let mut watching = Watching::start(&[], "--")?;
        let attached = watching.next("attached")?;
        assert_eq!(json!([attached["vm"], attached["uuid"]]), json!(["web,1", UUID]));
        assert_eq!(
            attached["host"],
            Outcome::of(Command::new("uname").arg("-n")).stdout.trim_end()
        );
        watching.stop()?;

        let empty = |name: &str| {
            Machine {
                kernel: None,
                qemu_arguments: vec!["-name".into(), name.into()],
                ..base.clone()
            }
            .start()
        };
        let (twin, _odd) = (empty("web,,1")?, empty("a\x1b[2J\nb")?);
        let ambiguous = run("ps", "web,1");
        ambiguous.assert_error("2 running guests");
        assert!(ambiguous.stderr.contains(&format!("pid:{}", twin.pid())));
        run("ps --json", "libvirt:web,1").clean_rows();

        let vms = bare("vms --json").clean_rows();
        let told: Vec<_> = vms
            .iter()
            .map(|vm| {
                json!([vm["name"], vm["hypervisor"], vm["readable"], vm["reason"].is_string()])
            })
            .collect();
        assert_eq!(
            json!(told),
            json!([
                ["web,1", "libvirt", true, false],
                ["web,1", "qemu", false, true],
                ["a\x1b[2J\nb", "qemu", false, true]
            ])
        );
        let table = bare("vms").stdout;
        assert!(
            table.lines().count() == 4
                && table.contains(r"a\u{1b}[2J\nb")
                && table.contains("yes: Linux 6.12"),
            "{table}"
        );
        let doctor: Vec<_> =
            bare("doctor --json").clean_rows().iter().map(|item| item["ok"].clone()).collect();
        assert_eq!(doctor[doctor.len() - 3..], [true, false, false]);
        Ok(())
    })
}

#[test]
fn completions_complete_in_a_real_shell() {
    let script = r#"source <("$0" completions bash); COMP_WORDS=(exoscope ps --t) COMP_CWORD=2; _exoscope exoscope --t ps; echo "${COMPREPLY[@]}""#;
    assert_eq!(
        Outcome::of(Command::new("bash").args(["-c", script, PROGRAM])).stdout,
        "--tree --threads\n"
    );
}

#[test]
fn an_interval_needs_its_unit() {
    let outcome = run("watch --interval 5", "guest");
    assert!(outcome.status == Some(2) && outcome.stderr.contains("such as 50ms"), "{outcome:?}");
}
