//! The library that stands in for LibVMI.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use exoscope_lab::bindings::{Libvmi, source};
use exoscope_lab::xen::{Config, GuestType, Host, Processor, Release};
use exoscope_lab::{Kernel, Libvirt, Shell};
use serde_json::json;

use super::{bed, boot, converse};
use crate::bed::{Bed, Place};
use crate::host::alone;
use crate::oracle::populate;
use crate::support::{Outcome, PROGRAM, Result, perform};

const SANITIZED: &str = "-fsanitize=address,undefined -fno-sanitize-recover=all";
/// A step, a pause and an answer take their turns on an emulated Xen.
const FEW: usize = 40;

/// The functions in the manual's table, by whether they are supported.
fn in_manual(is_supported: bool) -> BTreeSet<String> {
    let manual = fs::read_to_string(source("../docs/libvmi.md")).unwrap();
    let rows = manual.lines().map(|line| Vec::from_iter(line.split('|').map(str::trim)));
    let rows = rows.filter(|cells| cells.get(2) == Some(&if is_supported { "yes" } else { "no" }));
    rows.flat_map(|cells| {
        cells[1].split('`').filter(|word| word.starts_with("vmi_")).map(str::to_owned)
    })
    .collect()
}

fn assert_lists_processes(guest: &Shell, list: impl FnOnce() -> Result<String>) -> Result {
    let ask = || -> Result<BTreeSet<String>> {
        let tasks = guest
            .tasks()?
            .into_iter()
            .filter(|task| task.pid == task.tid && task.ppid != 2 && task.name != "cat");
        Ok(tasks.map(|task| format!("{} {}", task.pid, task.name)).collect())
    };
    let (expected, listed) = (ask()?, BTreeSet::from_iter(list()?.lines().map(str::to_owned)));
    assert!(
        expected.len() > 5 && expected.is_subset(&listed) && listed.len() > 30,
        "{expected:?} {listed:?}"
    );
    Ok(())
}

/// Its breakpoint goes even if it is killed.
fn calls_are_counted(bed: &Bed<'_>, program: &str, count: usize, is_exact: bool) -> Result {
    for signal in ["TERM", "KILL"] {
        let mut counter = bed.spawn(&format!(
            "env EXOSCOPE_ALLOW_WRITES=1 {program} $GUEST __x64_sys_getpriority"
        ))?;
        counter.lines.until(|line| line == "counting")?;
        bed.guest.run(&format!("calls count {count}"))?;
        counter.signal(signal)?;
        let status = counter.wait()?;
        if signal == "TERM" {
            let counted: usize = counter.warnings.concat().trim_end_matches(" calls").parse()?;
            // On Xen, one vCPU can pass while the other makes its step.
            assert!(
                status == 0 && (counted == count || !is_exact && (1..count).contains(&counted)),
                "{counted}"
            );
        }
        bed.wait_for_guardian()?;
        bed.guest.run("calls count 5")?;
    }
    Ok(())
}

#[test]
fn programs_run_with_no_configuration_and_sanitized() -> Result {
    let (library, guest) = (Libvmi::install(PROGRAM)?, boot(Kernel::V6_1)?);
    let (bed, build) =
        (bed(&guest), |name| library.build(name, SANITIZED).map(|path| path.display().to_string()));
    let image = guest.folder().join("image").display().to_string();
    let modules = guest.run("cut -d ' ' -f 1 /proc/modules")?;
    perform(&[
        ("process-list", &|| {
            assert_lists_processes(&guest, || {
                bed.shell(&format!("{} {}", build("examples/process-list")?, guest.name()))
            })
        }),
        ("dump-memory", &|| {
            guest.qmp("stop", json!({}))?;
            bed.shell(&format!("{} {} {image}", build("examples/dump-memory")?, guest.name()))?;
            // Below this lie the holes for video memory and ROMs.
            bed.shell(&format!("cmp -i 1M {image} {}", guest.dump_raw(384)?.display()))?;
            guest.qmp("cont", json!({})).map(drop)
        }),
        ("module-list", &|| {
            let program = build("examples/module-list")?;
            for target in [guest.name(), &image] {
                assert_eq!(bed.shell(&format!("{program} {target}"))?, modules);
            }
            Ok(())
        }),
        ("breakpoint", &|| calls_are_counted(&bed, &build("examples/breakpoint")?, 200, true)),
        ("reads", &|| converse(&bed, &format!("{} $GUEST", build("tests/reads")?))),
        ("events", &|| converse(&bed, &format!("{} $GUEST 200", build("tests/events")?))),
        ("bad input", &|| {
            converse(
                &bed,
                &format!(
                    "{} $GUEST {}",
                    build("tests/bad-input")?,
                    Vec::from_iter(in_manual(false)).join(" ")
                ),
            )
        }),
    ])
}

#[test]
fn the_manual_the_headers_and_the_library_have_the_same_functions() -> Result {
    let names = |command: &str| -> BTreeSet<String> {
        let mut shell = Command::new("sh");
        let outcome = Outcome::of(shell.args(["-ec", command]).current_dir(source("c/include")));
        assert_eq!((outcome.status, &*outcome.stderr), (Some(0), ""));
        outcome.stdout.lines().map(Into::into).collect()
    };
    let library = Libvmi::install(PROGRAM)?;
    let exported =
        names(&format!("nm -D --defined-only {} | grep -o 'vmi_.*'", library.file().display()));
    let declared = names(
        r"cat libvmi/*.h | grep -v '^#include <[gj]' | gcc -E -I. -DLIBVMI_EXTRA_GLIB -DLIBVMI_EXTRA_JSON - | grep -oP '\bvmi_\w+(?=\()'",
    );
    assert!(exported.len() > 150);
    assert_eq!(declared, exported);
    assert_eq!(&in_manual(true) | &in_manual(false), exported);
    names(
        "for header in libvmi/*.h; do g++ -fsyntax-only -Wall -Wextra -Werror -I. -include $header -x c++ /dev/null; done",
    );
    Ok(())
}

#[test]
#[ignore = "slow"]
fn a_guest_of_libvirts_is_paused_and_known_by_its_uuid() -> Result {
    alone(|| {
        let library = Libvmi::install(PROGRAM)?;
        let (program, libvirt) =
            (library.build("examples/process-list", SANITIZED)?, Libvirt::start()?);
        let guest = libvirt.boot("web-1", Kernel::V6_12)?;
        populate(&guest)?;
        for target in ["web-1", libvirt.virsh(&["domuuid", "web-1"])?.trim(), "libvirt:web-1"] {
            assert_lists_processes(&guest, || {
                let outcome = Outcome::of(Command::new(&program).arg(target));
                assert_eq!((outcome.status, &*outcome.stderr), (Some(0), ""));
                Ok(outcome.stdout)
            })?;
        }
        let pause = exoscope::Guest::open("web-1")?.pause()?;
        assert_eq!(libvirt.virsh(&["domstate", "web-1"])?.trim(), "paused");
        pause.resume()?;
        assert_eq!(libvirt.virsh(&["domstate", "web-1"])?.trim(), "running");
        Ok(())
    })
}

fn on_xen(
    processor: Processor,
    types: &[GuestType],
    scenes: impl Fn(&Bed<'_>) -> Result,
) -> Result {
    let (library, kernel) = (Libvmi::install(PROGRAM)?, Kernel::V6_1);
    let mut host = Host { processor, guest_mib: 640, ..Host::new(Release::V4_17, kernel, PROGRAM) };
    host.programs.push((library.file(), "libvmi.so.0"));
    for (program, name) in [
        ("tests/reads", "reads"),
        ("tests/events", "events"),
        ("examples/breakpoint", "breakpoint"),
    ] {
        host.programs.push((library.build(program, "-Wl,-rpath,/bin")?, name));
    }
    let dom0 = host.boot()?;
    types.iter().try_for_each(|&guest_type| {
        let domain = dom0
            .create(&Config { settings: "vcpus=2;".into(), ..Config::new(guest_type, kernel) })?;
        scenes(&Bed {
            guest: &domain,
            host: Place::Xen(&dom0),
            target: format!("xen:{}", domain.name()),
        })?;
        dom0.run(&format!("xl destroy {}", domain.name())).map(drop)
    })
}

#[test]
#[ignore = "slow"]
fn pv_and_pvh_guests_of_xen_are_read_and_written() -> Result {
    on_xen(Processor::Amd, &[GuestType::Pv, GuestType::Pvh], |bed| converse(bed, "reads $GUEST"))
}

#[test]
#[ignore = "slow"]
fn xen_sends_breakpoints_steps_and_accesses() -> Result {
    on_xen(Processor::Intel, &[GuestType::Pvh], |bed| {
        perform(&[
            ("events", &|| converse(bed, &format!("events $GUEST {FEW}"))),
            ("breakpoint", &|| calls_are_counted(bed, "breakpoint", FEW, false)),
        ])
    })
}
