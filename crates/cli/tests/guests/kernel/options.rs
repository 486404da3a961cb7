//! Choosing checks, allow-lists, floods, and files that are not this guest's kernel.

use std::fs;

use exoscope_lab::{Kernel, Machine};
use serde_json::{Value, json};

use super::{boot, watch};
use crate::support::{Result, run};

fn checks(words: &str, target: &str) -> Vec<Value> {
    run(&format!("check --json {words}"), target)
        .rows()
        .iter()
        .map(|row| row["check"].clone())
        .collect()
}

#[test]
fn checks_are_chosen_findings_are_allowed_and_floods_are_folded() -> Result {
    let guest = boot(Machine::new(Kernel::V6_12))?;
    let (name, list) = (guest.name(), guest.folder().join("allow"));
    let allow = format!("--allow {}", list.display());
    guest.run("echo /tmp/absent >/proc/sys/kernel/modprobe; insmod /fixtures/lab_hooks.ko function=__x64_sys_getdents redirects=1")?;
    assert_eq!(checks("--only Helper-Path,idt", name), ["helper-path"]);
    assert_eq!(checks("--skip helper-path --skip kernel-text", name), ["tracing-hook"]);
    run("check --only idt --skip idt", name).assert_error("no check to run");
    assert!(run("check --only idtt", name).stderr.contains("a similar value exists: 'idt'"));

    // The lines that the table offers are all that it takes.
    let table = run("check", name).stdout;
    let lines: Vec<&str> =
        table.lines().filter_map(|line| Some(line.split_once("--allow file: ")?.1)).collect();
    let build_id =
        guest.run("tail -c 20 /sys/module/lab_hooks/notes/.note.gnu.build-id | xxd -p")?;
    assert_eq!(
        lines,
        [
            &format!("tracing-hook module lab_hooks {build_id}"),
            "helper-path modprobe_path=/tmp/absent"
        ]
    );
    fs::write(&list, format!("\u{feff}# Ours\r\n\r\n{}\r\n", lines.join("\r\n")))?;
    assert_eq!(run(&format!("check {allow}"), name).status, Some(0));
    let mut watching = watch(&guest, &["--allow", list.to_str().unwrap()])?;
    guest.run("echo /tmp/other >/proc/sys/kernel/modprobe")?;
    assert_eq!(watching.next("finding")?["path"], "/tmp/other");
    fs::write(&list, "Known programs\n")?;
    run(&format!("check {allow}"), name).assert_error("line 1: \"Known\" is no check's name");
    run("watch --allow /absent", name).assert_error("No such file");

    guest.run(
        "mkdir /group && mount -t cgroup -o none,name=lab,release_agent=/tmp/agent none /group",
    )?;
    assert_eq!(watching.next("finding")?["identity"], "release_agent=/tmp/agent");

    // A lock that seems to be held excuses code, but does not make a check clean.
    let memory = guest.memory()?;
    memory.look_up(&["kprobe_mutex", "init_task", "sys_call_table", "__x64_sys_getpid"])?;
    let table = memory.symbol("sys_call_table")?;
    guest.run(&format!("insmod /fixtures/lab_pages.ko writable={table} remapped={table}"))?;
    let edit = memory.write(&[(memory.symbol("kprobe_mutex")?, memory.symbol("init_task")?)])?;
    let excused = run("check --only unowned-code", name);
    memory.undo(edit)?;
    guest.run("rmmod lab_pages")?;
    assert!(
        excused.status != Some(0) && excused.stderr.contains("nobody owns the code at"),
        "{excused:?}"
    );

    // This kernel no longer calls through its table.
    let elsewhere = memory.symbol("__x64_sys_getpid")? + 1;
    let edit =
        memory.write(&Vec::from_iter((0..100).map(|number| (table + 8 * number, elsewhere))))?;
    let rows = run("check --json --only syscall-table", name).rows();
    assert_eq!((rows.len(), &rows[20]["count"]), (21, &json!(80)));
    assert_eq!(checks("--only syscall-table --max-findings 0", name).len(), 100);
    let fold = watching.next_where("finding", |finding| {
        finding["check"] == "syscall-table" && finding["count"].is_number()
    })?;
    assert_eq!(fold["count"], 80);
    memory.undo(edit)?;
    watching.next_where("cleared", |cleared| cleared["id"] == fold["id"])?;
    Ok(())
}

#[test]
fn a_file_that_is_not_the_guests_kernel_is_refused() -> Result {
    let guest = Machine::new(Kernel::V6_12).boot()?;
    let (own, path) = (guest.kernel()?, guest.folder().join("file"));
    let with = |command, bytes: &[u8]| {
        fs::write(&path, bytes).unwrap();
        run(
            &format!("{command} --only kernel-text,kernel-rodata --kernel {}", path.display()),
            guest.name(),
        )
    };
    let other = Kernel::V6_12_RT.files()?;
    for command in ["check", "watch"] {
        let outcome = with(command, &fs::read(&other.vmlinux)?);
        outcome.assert_error("not this guest's kernel");
        assert!(
            [own.release()?, other.release()?]
                .iter()
                .all(|release| outcome.stderr.contains(release))
                && outcome.stdout.is_empty()
        );
    }
    let (packed, elf) = (fs::read(&own.vmlinuz)?, fs::read(&own.vmlinux)?);
    with("check", b"").assert_error("no x86-64 Linux kernel");
    with("check", &fs::read("/bin/true")?).assert_error("no x86-64 Linux kernel");
    with("check", &packed[..packed.len() / 2]).assert_error("cut off");
    with("check", &elf[..elf.len() / 2]).assert_error("cut off");
    assert_eq!(with("check", &elf).status, Some(0));
    Ok(())
}

/// Other distributions pack the same thing in other ways.
#[test]
#[ignore = "slow"]
fn each_packing_is_read_and_seeded_damage_is_survived() -> Result {
    let guest = Machine::new(Kernel::V6_1).boot()?;
    let (own, path) = (guest.kernel()?, guest.folder().join("file"));
    let (vmlinuz, elf) = (fs::read(&own.vmlinuz)?, fs::read(&own.vmlinux)?);
    let with = |bytes: &[u8]| {
        fs::write(&path, bytes).unwrap();
        run(
            &format!("check --only kernel-text,kernel-rodata --kernel {}", path.display()),
            guest.name(),
        )
    };
    let start = (usize::from(vmlinuz[0x1f1]) + 1) * 512
        + u32::from_le_bytes(vmlinuz[0x248..0x24c].try_into()?) as usize;
    for packer in ["gzip -1", "bzip2 -1", "lz4 -l", "zstd --ultra -22"] {
        let words: Vec<&str> = packer.split(' ').collect();
        let mut payload = std::process::Command::new(words[0])
            .args(&words[1..])
            .stdin(fs::File::open(&own.vmlinux)?)
            .output()?
            .stdout;
        if words[0] != "gzip" {
            payload.extend((elf.len() as u32).to_le_bytes());
        }
        let mut file = [&vmlinuz[..start], &payload].concat();
        file[0x24c..0x250].copy_from_slice(&(payload.len() as u32).to_le_bytes());
        assert_eq!(with(&file).status, Some(0), "{packer}");
    }

    let mut random = fastrand::Rng::with_seed(1);
    let headers = u64::from_le_bytes(elf[40..48].try_into()?) as usize;
    for round in 0..100 {
        let (mut file, place) =
            (elf.clone(), [0..400, headers..headers + 2600, headers..elf.len()][round % 3].clone());
        (0..4).for_each(|_| file[random.usize(place.clone())] = random.u8(..));
        let outcome = with(&file);
        assert!(
            matches!(outcome.status, Some(0..=2)) && !outcome.stderr.contains("panicked"),
            "round {round}: {outcome:?}"
        );
    }
    Ok(())
}
