use std::cmp::Reverse;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::Command;
use std::thread;

use exoscope_lab::{Kernel, Machine, Monitor, Ram};
use serde_json::Value;

use crate::support::{Outcome, PROGRAM, Result, on_each_kernel, qmp, run};

const COMMANDS: [&str; 5] = ["ps", "modules", "info", "check", "watch"];

#[track_caller]
fn assert_refused(target: impl AsRef<Path>, cause: &str) {
    for command in COMMANDS {
        let outcome = run(command, target.as_ref());
        outcome.assert_error(cause);
        assert!(outcome.stderr.contains(&*target.as_ref().to_string_lossy()), "{outcome:?}");
    }
}

#[test]
fn files_that_hold_no_guest_are_refused_with_the_cause() -> Result {
    let folder = tempfile::tempdir()?;
    let file = |name: &str, bytes: &[u8]| {
        fs::write(folder.path().join(name), bytes).unwrap();
        folder.path().join(name)
    };
    let mut random = vec![0; 64 << 20];
    fastrand::Rng::with_seed(1).fill(&mut random);
    assert_refused(folder.path().join("missing"), "no such file");
    assert_refused("no-such-guest-anywhere", "no such running guest or file");
    assert_refused("pid:1", "no QEMU has this process id");
    assert_refused(folder.path(), "not a regular file");
    assert_refused(file("empty", b""), "empty");
    assert_refused(file("text", b"hello\n"), "only 6 bytes");
    assert_refused(file("zeros", &vec![0; 64 << 20]), "no running Linux kernel");
    assert_refused(file("random", &random), "encrypted");
    assert_refused(PROGRAM, "not a memory dump");

    File::create(folder.path().join("sparse"))?.set_len(1 << 40)?;
    assert_refused(folder.path().join("sparse"), "no running Linux kernel");
    let fifo = folder.path().join("fifo");
    rustix::fs::mkfifoat(rustix::fs::CWD, &fifo, rustix::fs::Mode::RWXU)?;
    assert_refused(fifo, "not a regular file");
    Ok(())
}

#[test]
fn sockets_that_are_not_qmp_are_refused_with_the_cause() -> Result {
    let folder = tempfile::tempdir()?;
    let serve = |name: &str, greeting: &'static [u8], repeats: usize| -> Result<String> {
        let listener = UnixListener::bind(folder.path().join(name))?;
        thread::spawn(move || {
            let mut clients = Vec::new();
            for mut client in listener.incoming().flatten() {
                let _ = (0..repeats).try_for_each(|_| client.write_all(greeting));
                clients.push(client);
            }
        });
        Ok(format!("qmp:{}", folder.path().join(name).display()))
    };
    assert_refused(format!("qmp:{}/missing", folder.path().display()), "no such socket");
    assert_refused(
        serve("monitor", b"QEMU 7.2 monitor - type 'help'\r\n(qemu) ", 1)?,
        "does not speak QMP",
    );
    assert_refused(serve("json", b"{\"hello\": 1}\n", 1)?, "does not speak QMP");
    assert_refused(folder.path().join("json"), "it is a socket");
    run("ps", serve("endless", &[b'['; 4096], usize::MAX)?).assert_error("does not speak QMP");
    run("ps", serve("silent", b"", 0)?).assert_error("did not answer");
    run("ps", serve("greeting-only", b"{\"QMP\": {}}\n", 1)?).assert_error("did not answer");
    drop(UnixListener::bind(folder.path().join("stale"))?);
    assert_refused(format!("qmp:{}/stale", folder.path().display()), "nothing listens");
    Ok(())
}

#[test]
fn a_cut_off_image_gives_what_it_holds_and_says_so() -> Result {
    let guest = Machine::new(Kernel::V6_12).boot()?;
    // KASLR moves the kernel, so most cuts are placed by it: above it, in it and below it.
    let edge = |part: &str, field: u32| -> Result<u64> {
        let at = guest
            .run(&format!("awk -F'[ -]+' '/Kernel {part}/ {{print ${field}}}' /proc/iomem"))?;
        Ok(u64::from_str_radix(&at, 16)? >> 20)
    };
    let mut cuts = vec![380, 200, 100, 8, edge("code", 2)? + 1, edge("rodata", 3)?];
    cuts.extend(edge("data", 2)?..edge("bss", 3)? + 4);
    cuts.retain(|&mib| mib <= 380);
    cuts.sort_by_key(|&mib| Reverse(mib));
    for image in [guest.dump_raw(384)?, guest.dump_elf()?] {
        let whole = run("ps --json", &image).clean_rows();
        for &mib in &cuts {
            File::options().write(true).open(&image)?.set_len(mib << 20)?;
            let listing = run("ps --json", &image);
            let pids = |rows: &[Value]| Vec::from_iter(rows.iter().map(|row| row["pid"].clone()));
            assert!(
                pids(&listing.rows()).iter().all(|pid| pids(&whole).contains(pid)),
                "{listing:?}"
            );
            if listing.status == Some(0) {
                assert_eq!(pids(&listing.rows()), pids(&whole));
            }
            assert!(
                mib != 380 || listing.stderr.contains(" MiB of the guest's RAM are missing"),
                "{listing:?}"
            );
            // What is left may hold part of a kernel, and then says only that this is damaged.
            for command in COMMANDS {
                let outcome = run(command, &image);
                if mib == 8 || ["check", "watch"].contains(&command) {
                    outcome.assert_error(if [380, 8].contains(&mib) { "cut off" } else { "" });
                } else if outcome.status != Some(0) {
                    outcome.assert_error("");
                }
                assert!(
                    outcome.stderr.contains("whole") || outcome.stderr.contains("cut off"),
                    "{outcome:?}"
                );
            }
        }
    }
    Ok(())
}

on_each_kernel!(no_cut_gives_a_finding, quick: ; slow: linux_5_10 V5_10, linux_7 V7);

fn no_cut_gives_a_finding(kernel: Kernel) -> Result {
    let guest = Machine::new(kernel).boot()?;
    guest.run("insmod /modules/dummy.ko; workload idle 20 idler")?;
    let image = guest.dump_raw(384)?;
    let mut accused = Vec::new();
    for mib in (2..384).rev() {
        File::options().write(true).open(&image)?.set_len(mib << 20)?;
        let outcome = run("check --json", &image);
        if outcome.status != Some(2) {
            accused.push((
                mib,
                outcome.status,
                outcome.rows().first().map(|row| row["summary"].to_string()),
            ));
        }
    }
    assert_eq!(accused, []);
    Ok(())
}

#[test]
fn a_guest_that_is_not_linux_is_refused() -> Result {
    for (monitor, cause) in
        [(Monitor::Free, "runs no kernel"), (Monitor::None, "no running Linux kernel")]
    {
        let guest = Machine {
            kernel: None,
            monitor,
            ram: Ram::Private,
            mib: 4096,
            ..Machine::new(Kernel::V6_1)
        }
        .start()?;
        for command in ["ps", "check", "watch --boot-timeout 500ms"] {
            run(command, guest.name()).assert_error(cause);
        }
    }
    Ok(())
}

/// A process in a user namespace of its own has no rights over anything outside, even root's.
#[test]
fn a_lack_of_permission_is_named() -> Result {
    let guest =
        Machine { kernel: None, ram: Ram::Private, ..Machine::new(Kernel::V6_1) }.start()?;
    let file = guest.folder().join("secret");
    fs::write(&file, "secret")?;
    fs::set_permissions(&file, fs::Permissions::from_mode(0o000))?;
    let powerless =
        |words: &[&str]| Outcome::of(Command::new("unshare").args(["--user", PROGRAM]).args(words));
    for target in [guest.name(), &qmp(&guest), file.to_str().unwrap()] {
        let outcome = powerless(&["ps", target]);
        outcome.assert_error("permission denied");
        assert!(outcome.stderr.contains("run as root"), "{outcome:?}");
    }
    let rights = powerless(&["doctor", "--json"]).rows().remove(0);
    assert!(rights["ok"] == false && rights["fix"].as_str().unwrap().contains("sudo"), "{rights}");
    Ok(())
}
