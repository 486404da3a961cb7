//! The Python package.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use exoscope_lab::bindings::{python, source};
use exoscope_lab::{Guest, Kernel};

use super::{bed, boot, converse};
use crate::oracle::{assert_modules, assert_tasks};
use crate::support::{Outcome, Result, perform};

pub static BIN: LazyLock<PathBuf> = LazyLock::new(|| python("dev").unwrap());

/// Its output, from outside the checkout.
fn run(interpreter: &Path, script: &str, arguments: &[&str]) -> Outcome {
    let mut command = Command::new(interpreter);
    Outcome::of(
        command
            .arg("-B")
            .arg(source(&format!("python/{script}.py")))
            .args(arguments)
            .current_dir("/"),
    )
}

fn test(guest: &Guest, name: &str) -> Result {
    let script = source(&format!("python/tests/{name}.py"));
    converse(
        &bed(guest),
        &format!("{}/python -B -W error {} $GUEST", BIN.display(), script.display()),
    )
}

#[test]
fn every_job_is_done() -> Result {
    let (interpreter, guest) = (BIN.join("python"), boot(Kernel::V6_12)?);
    let rows = |listing| run(&interpreter, "tests/rows", &[guest.name(), listing]).clean_rows();
    perform(&[
        ("processes", &|| assert_tasks(&guest, false, || Ok(rows("processes")))),
        ("threads", &|| assert_tasks(&guest, true, || Ok(rows("threads")))),
        ("modules", &|| assert_modules(&guest, &rows("modules"))),
        ("events", &|| test(&guest, "events")),
        ("no hook is left", &|| guest.run("calls count 5").map(drop)),
        ("reading", &|| test(&guest, "reading")),
        ("example", &|| {
            let pid = guest.run("cp /bin/workload /tmp; /tmp/workload idle 1 copy")?;
            let said = run(&interpreter, "examples/own_check", &[guest.name()]).stdout;
            assert!(
                said.contains(&format!(
                    "high runs-from-tmp process {pid} runs code from /tmp/workload\n"
                )),
                "{said}"
            );
            Ok(())
        }),
        ("bad input", &|| test(&guest, "bad_input")),
    ])
}

/// The stub has to be installed with the package, and to say what the native part really has.
#[test]
fn a_users_program_passes_mypy() -> Result {
    let folder = tempfile::tempdir()?;
    let mypy = |text: &str| {
        std::fs::write(folder.path().join("own.py"), text).unwrap();
        Outcome::of(
            Command::new(BIN.join("mypy")).args(["--strict", "own.py"]).current_dir(&folder),
        )
    };
    let example = std::fs::read_to_string(source("python/examples/own_check.py"))?;
    let outcome = mypy(&example);
    assert_eq!(outcome.status, Some(0), "{outcome:?}");
    assert!(
        mypy(&format!("{example}    guest.processes()[0].pid.upper()\n"))
            .stdout
            .contains("\"int\" has no attribute")
    );
    Ok(())
}

#[test]
#[ignore = "slow"]
fn a_wheel_and_a_git_url_install() -> Result {
    let (folder, guest) = (tempfile::tempdir()?, boot(Kernel::V6_1)?);
    let project = source("").join("..").canonicalize()?;
    for (name, install) in [
        (
            "wheel",
            r#"bin/pip wheel -q "$1/bindings/python" && bin/pip install -q --no-index ./*.whl"#,
        ),
        ("git", r#"bin/pip install -q "git+file://$1#subdirectory=bindings/python""#),
    ] {
        let mut shell = Command::new("sh");
        shell
            .args(["-ec", &format!("python3 -m venv {name}; cd {name}; {install}"), "sh"])
            .arg(&project);
        shell
            .env("MATURIN_PEP517_ARGS", "--profile dev")
            .env("CARGO_TARGET_DIR", BIN.join("../.."));
        let outcome = Outcome::of(shell.current_dir(&folder));
        assert_eq!(outcome.status, Some(0), "{outcome:?}");
        let interpreter = folder.path().join(name).join("bin/python");
        assert_modules(
            &guest,
            &run(&interpreter, "tests/rows", &[guest.name(), "modules"]).clean_rows(),
        )?;
    }
    Ok(())
}
