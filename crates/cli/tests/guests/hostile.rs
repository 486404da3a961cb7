//! Guests whose memory lies.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::process::Command;

use exoscope_lab::{Kernel, Machine};
use serde_json::json;

use crate::oracle::populate;
use crate::support::{Outcome, PROGRAM, Result, Watching, run};

#[test]
fn a_broken_task_list_costs_a_warning_and_no_row() -> Result {
    let guest = Machine::new(Kernel::V6_12).boot()?;
    let (first, last) =
        (guest.start_idle("first")?, guest.run("workload idle 3 behind")?.parse::<u32>()?);
    let memory = guest.memory()?;
    let link = memory.task(first)? + memory.offset("task_struct", "tasks")?;
    let previous = memory.read(link + 8)?;
    for (next, cause) in
        [(link, "a loop"), (previous, "a loop"), (0xdead_0000_0000_0100, "wild"), (0, "wild")]
    {
        let edit = memory.write(&[(link, next)])?;
        let listing = run("ps --json", guest.name());
        assert_eq!(listing.status, Some(0));
        assert!(
            listing.stderr.contains("the task list cannot be read")
                && listing.stderr.contains(cause),
            "{listing:?}"
        );
        assert!(
            [first, last].iter().all(|pid| listing.rows().iter().any(|row| row["pid"] == *pid))
        );
        // An image may have caught the kernel in the middle of a change. A running guest has no such excuse.
        if next == link {
            run("check", guest.dump_elf()?).assert_error("may not be clean");
            let rows = run("check --json --only hidden-process", guest.name()).rows();
            assert_eq!(json!([rows.len(), rows[0]["severity"]]), json!([1, "medium"]));
            assert!(rows[0]["evidence"].as_str().unwrap().contains("the task list cannot be read"));
        }

        let names = exoscope::Guest::open(guest.name())?.process_names()?;
        assert_eq!((names.warnings.len(), names.rows[0].pid), (1, 1));
        memory.undo(edit)?;
    }

    // The kernel follows no link backwards here, so it runs on with this one broken.
    let mut watching = Watching::attached(guest.name())?;
    memory.write(&[(link + 8, 0)])?;
    watching.stderr.until(|line| line.contains("hidden-process is incomplete"))?;
    watching.next_where("finding", |finding| finding["check"] == "hidden-process")?;
    watching.sync(&guest)?;
    assert!(watching.of_kind("process-exit").iter().all(|record| record["pid"] != last));
    Ok(())
}

#[test]
fn a_looped_module_list_and_a_loop_of_parents_lose_no_row() -> Result {
    let guest = Machine::new(Kernel::V6_12).boot()?;
    populate(&guest)?;
    let (a, b) = (guest.start_idle("a")?, guest.start_idle("b")?);
    let memory = guest.memory()?;
    let link = memory.module("nls_cp850")? + memory.offset("module", "list")?;
    let (task_a, task_b, parent) =
        (memory.task(a)?, memory.task(b)?, memory.offset("task_struct", "real_parent")?);
    let credentials = memory.offset("task_struct", "real_cred")?;
    memory.write(&[
        (link, link),
        (task_a + parent, task_b),
        (task_b + parent, task_a),
        (task_a + credentials, 1),
    ])?;

    let modules = run("modules --json", guest.name());
    assert_eq!(modules.rows().len(), 4);
    assert!(modules.stderr.contains("the module list cannot be read"), "{modules:?}");
    let tree = run("ps --tree --json", guest.name()).rows();
    let row =
        |pid| tree.iter().find(|row| row["pid"] == pid).map(|row| json!([row["ppid"], row["uid"]]));
    assert_eq!([row(a), row(b)], [Some(json!([b, null])), Some(json!([a, 0]))]);
    Ok(())
}

#[test]
fn a_hostile_name_stays_one_harmless_row() -> Result {
    let guest = Machine::new(Kernel::V6_12).boot()?;
    let mut watching = Watching::attached(guest.name())?;
    let pid = guest.start_idle(r#""$(printf 'a\n\033[2J\377\302\233\342\200\256\rb')""#)?;
    let name = "a\n\x1b[2J\u{fffd}\u{9b}\u{202e}\rb";
    assert_eq!(watching.next_where("process-start", |record| record["pid"] == pid)?["name"], name);
    guest.memory()?.hide_process(pid, &[exoscope_lab::ProcessTable::TaskList])?;

    for words in ["ps", "ps --tree", "ps --json", "check", "check --json"] {
        let mut command = Command::new(PROGRAM);
        // With colour forced on, nothing strips escape sequences on the way out.
        let outcome = Outcome::of(
            command.args(words.split(' ')).arg(guest.name()).env("CLICOLOR_FORCE", "1"),
        );
        let text = ["\x1b[0m", "\x1b[1m", "\x1b[31m"]
            .iter()
            .fold(outcome.stdout.clone(), |text, style| text.replace(style, ""));
        assert!(text.chars().all(|c| c == '\n' || (' '..='~').contains(&c)), "{words}: {text:?}");
        let is_table = !words.ends_with("json");
        let shown = if is_table {
            r"a\n\u{1b}[2J\xff\u{9b}\u{202e}\rb"
        } else {
            r"a\n\u001b[2J\ufffd\u009b\u202e\rb"
        };
        assert!(
            text.lines().any(|line| line.contains(shown) && line.contains(&pid.to_string())),
            "{words}: {text}"
        );
    }
    Ok(())
}

#[test]
fn arguments_that_many_processes_share_are_not_copied_without_bound() -> Result {
    let guest = Machine::new(Kernel::V6_12).boot()?;
    guest.run("workload idle 200 long $(printf %070000d 0)")?;
    let listing = run("ps --json", guest.name());
    let rows = listing.rows();
    let lengths: Vec<usize> = rows
        .iter()
        .filter(|row| row["name"] == "long")
        .map(|row| row["cmdline"].as_str().unwrap().len())
        .collect();
    assert_eq!((lengths.len(), lengths[0], lengths[199]), (200, 64 << 10, 256));
    assert!(listing.stdout.len() < 9 << 20 && listing.stderr.contains("exceed 8 MiB"));
    Ok(())
}

#[test]
fn a_member_that_was_erased_from_btf_is_named_and_is_not_called_clean() -> Result {
    let guest = Machine::new(Kernel::V6_12).boot()?;
    let path = guest.dump_raw(384)?;
    let image = File::options().read(true).write(true).open(&path)?;
    let memory = guest.memory()?;
    let start = memory.physical(memory.symbol("__start_BTF")?)?;
    let mut btf = vec![0; (memory.symbol("__stop_BTF")? - memory.symbol("__start_BTF")?) as usize];
    image.read_exact_at(&mut btf, start)?;
    let name = btf.windows(11).position(|bytes| bytes == b"\0pid_links\0").unwrap();
    image.write_all_at(b"x", start + name as u64 + 1)?;

    let check = run("check", &path);
    check.assert_error("may not be clean");
    assert!(check.stderr.contains("task_struct.pid_links"), "{check:?}");
    run("modules --json", &path).clean_rows();
    Ok(())
}

/// Seeded damage to what a real kernel says of itself, and to the structures that are walked.
fn survive_forgeries(rounds: usize) -> Result {
    let guest = Machine::new(Kernel::V6_12).boot()?;
    populate(&guest)?;
    let memory = guest.memory()?;
    let symbols = [
        ("__start_BTF", 32),
        ("__start_BTF", 1 << 20),
        ("kallsyms_num_syms", 64),
        ("kallsyms_markers", 4096),
        ("kallsyms_token_table", 2048),
        ("kallsyms_offsets", 1 << 16),
        ("init_task", 4096),
        ("init_top_pgt", 4096),
        ("init_pid_ns", 64),
        ("mod_tree", 32),
        ("shadow_timekeeper", 256),
        ("sys_call_table", 4096),
        ("idt_table", 4096),
        ("x64_sys_call", 4096),
        ("__start___jump_table", 4096),
        ("__start_static_call_sites", 4096),
        ("__start___tracepoints_ptrs", 4096),
        ("ftrace_pages_start", 16),
        ("ftrace_ops_list", 16),
        ("kprobe_table", 512),
        ("prog_idr", 24),
        ("proc_root", 192),
        ("super_blocks", 16),
        ("init_net", 4096),
        ("level2_kernel_pgt", 4096),
        ("init_cred", 192),
        ("__per_cpu_offset", 16),
    ];
    memory.look_up(&[&symbols.map(|symbol| symbol.0)[..], &["modules"]].concat())?;
    let mut places = vec![(memory.task(1)?, 3072), (memory.module("dummy")?, 1024)];
    places.extend(symbols.iter().map(|&(name, len)| (memory.symbol(name).unwrap(), len)));
    let places: Vec<(u64, u64)> =
        places.iter().map(|&(at, len)| (memory.physical(at).unwrap(), len)).collect();
    let path = guest.dump_raw(384)?;
    let image = File::options().read(true).write(true).open(&path)?;

    let mut random = fastrand::Rng::with_seed(1);
    let mut noticed = 0;
    for round in 0..rounds {
        let (start, len) = places[round % places.len()];
        let mut original = vec![0; len as usize];
        image.read_exact_at(&mut original, start)?;
        for _ in 0..1 + random.u64(..len.min(1024) / 8) {
            let word = [u32::MAX, 0, i32::MAX as u32, random.u32(..), random.u32(..1 << 17)]
                [random.usize(..5)];
            image.write_all_at(&word.to_le_bytes(), start + random.u64(..len / 4) * 4)?;
        }
        let words = [
            "ps --tree --threads",
            "check",
            "info",
            "modules",
            "watch --interval 0 --duration 20ms",
            "ps --json",
            "check --json",
        ][round / places.len() % 7];
        let outcome = Outcome::of(
            Command::new("prlimit")
                .args(["--data=200000000", PROGRAM])
                .args(words.split(' '))
                .arg(&path),
        );
        assert!(
            matches!(outcome.status, Some(0..=2)) && !outcome.stderr.contains("panicked"),
            "round {round}: {outcome:?}"
        );
        noticed += usize::from(outcome.status != Some(0) || !outcome.stderr.is_empty());
        image.write_all_at(&original, start)?;
    }
    assert!(noticed > rounds / 4, "only {noticed} forgeries hit anything that is read");
    Ok(())
}

#[test]
fn forged_symbols_types_and_structures_cause_no_panic_and_no_large_allocation() -> Result {
    survive_forgeries(203)
}

#[test]
#[ignore = "slow"]
fn thousands_of_forgeries_do_not_either() -> Result {
    survive_forgeries(4200)
}
