//! Scenes that every method plays, in any guest.

use anyhow::{Context, ensure};
use exoscope_lab::Shell;

use crate::Result;

/// Runs a line that may take minutes. The shell is asked now and then, since it has little patience.
pub fn run_long(guest: &Shell, line: &str) -> Result<String> {
    guest.run(&format!("rm -f /tmp/status; ({line}; echo $? >/tmp/status.new; mv /tmp/status.new /tmp/status) >/tmp/output 2>&1 &"))?;
    wait_until(guest, "[ -f /tmp/status ]")
        .with_context(|| format!("{line}: {:?}", guest.run("cat /tmp/output")))?;
    guest.run("cat /tmp/output; [ $(cat /tmp/status) = 0 ]").context(line.to_owned())
}

pub fn wait_until(guest: &Shell, condition: &str) -> Result<()> {
    let round = format!(
        "for try in $(seq 100); do {condition} && echo met && break; sleep 0.2; done; true"
    );
    for _ in 0..45 {
        if guest.run(&round)?.ends_with("met") {
            return Ok(());
        }
    }
    anyhow::bail!("never true: {condition}")
}

pub fn the_kernel_is_unharmed(guest: &Shell, module: &str) -> Result<()> {
    let search = "dmesg | grep -E -A 25 'WARNING:|BUG:|Oops|Call Trace'";
    assert_eq!(guest.run(&format!("rmmod {module} && {{ {search}; true; }}"))?, "");
    Ok(())
}

/// Checks the last lines of `prove`, and prints the share of named pages that had not changed.
pub fn judge(output: &str, trackers: usize) -> Result<()> {
    let results: Vec<_> = output.lines().filter_map(|line| line.strip_prefix("result ")).collect();
    assert_eq!(results.len(), trackers, "{output}");
    for result in results {
        let figures: Vec<f64> = result.split(' ').filter_map(|word| word.parse().ok()).collect();
        let [missed, calm_changed, calm_named, changed, named] = figures[..] else {
            anyhow::bail!("{result}")
        };
        let excess = |changed: f64, named: f64| 100.0 * (named - changed) / named.max(1.0);
        println!(
            "    {result}: {:.0}% and {:.0}% in excess",
            excess(calm_changed, calm_named),
            excess(changed, named)
        );
        assert!(missed == 0.0 && changed > 0.0, "{output}");
        // To name everything would pass too.
        assert!(calm_named <= 1.5 * calm_changed, "{output}");
    }
    Ok(())
}

/// Each run has a tracker for each of its methods.
pub fn no_change_is_missed(guest: &Shell, runs: &[(&str, &str)]) -> Result<()> {
    // The real-time kernel has no huge pages of this kind, and no count of them.
    let counts =
        || guest.run("grep -E '^(pgmigrate_success|pswpout|pswpin|thp_fault_alloc) ' /proc/vmstat");
    let before = counts()?;
    for (options, methods) in runs {
        let output = run_long(guest, &format!("prove -t {options} {methods}"))?;
        ensure!(!output.contains("lapse"), "{output}");
        judge(&output, methods.split(' ').count())?;
    }
    for (before, after) in before.lines().zip(counts()?.lines()) {
        assert_ne!(before, after, "the writers never caused this");
    }
    Ok(())
}

pub fn odd_processes_get_errors_or_answers(guest: &Shell, method: &str) -> Result<()> {
    const ENDED: &str = "ESRCH: the process has exited or runs another program";
    const INHERITED: &str =
        "EINVAL: this tracker was started before a fork, and belongs to the parent";
    let rival = if method.ends_with("pml") {
        "complete"
    } else {
        "EBUSY: another process tracks it in this way"
    };
    let debugged =
        if method == "soft-dirty" { "a thread could not be stopped" } else { "complete" };
    let pinned = match method {
        "spml" | "epml" | "soft-dirty" => "#! named, complete",
        _ => "#! named, the process has pinned pages",
    };
    let vast = match method {
        "spml" | "epml" | "pagemap-scan" => "named, complete",
        _ => {
            "EOPNOTSUPP: the process maps 8192 GiB, and this method reads at most 4096; track ranges of it"
        }
    };
    let unprivileged = match method {
        "userfaultfd" => {
            "EPERM: both processes need CAP_SYS_PTRACE, unless vm.unprivileged_userfaultfd is 1"
        }
        _ => "named, complete\nclean, complete",
    };
    for (scene, expected) in [
        ("exits", &*format!("{ENDED}\n{ENDED}\nstatus 10")),
        ("execs", &format!("{ENDED}\ncomplete")),
        (
            "forks",
            &format!(
                "{INHERITED}\nnamed, complete\nnamed, complete\nclean, complete\nclean, complete"
            ),
        ),
        ("rejoins", "named, complete\nnamed, complete\nnamed, complete"),
        ("grows", "grown"),
        ("pins", pinned),
        ("pins_a_huge_page", pinned),
        ("competes", rival),
        ("is_debugged", debugged),
        ("is_vast", vast),
        ("is_unprivileged", unprivileged),
        ("pries", "EPERM: cannot open /proc/1/maps: permission denied"),
    ] {
        assert_eq!(
            guest.run(&format!("edges {scene} {method}"))?,
            expected,
            "{scene} with {method}"
        );
    }
    Ok(())
}

/// The third pre-dump is thrown away, as one that failed would be. The dump's parent is the second.
pub fn a_chain_of_checkpoints_is_restored(guest: &Shell, method: &str) -> Result<()> {
    let pids = guest.run("rm -rf /tmp/images; writer 7 | cat")?.replace('\n', " ");
    let root = pids.split(' ').next().context("the writer gave no pid")?;
    let advance = || -> Result<()> {
        for pid in pids.split(' ') {
            let size = format!("$(cat /tmp/progress-{pid} 2>/dev/null | wc -c)");
            let acts: u64 = guest.run(&format!("echo {size}"))?.parse()?;
            wait_until(guest, &format!("[ {size} -gt {} ]", acts + 40))?;
        }
        Ok(())
    };
    let criu = |number: u32, words: &str| {
        let folder = format!("/tmp/images/{number}");
        let line = format!(
            "mkdir -p {folder} && OOH_METHOD={method} criu {words} -D {folder} -v3 -o log --display-stats"
        );
        run_long(guest, &line)
            .with_context(|| guest.run(&format!("tail -n 30 {folder}/log")).unwrap_or_default())
    };
    // Of every mapping in the arena, as the kernel shows it.
    let digest = || {
        run_long(
            guest,
            &format!(
                "for pid in {pids}; do grep ^1000 /proc/$pid/maps | while IFS=' -' read -r from to _; do \
             dd if=/proc/$pid/mem bs=4k skip=$((0x$from / 4096)) count=$(((0x$to - 0x$from) / 4096)) 2>/dev/null; \
             done | md5sum; done"
            ),
        )
    };
    for (number, parent) in [(1, ""), (2, "--prev-images-dir ../1"), (3, "--prev-images-dir ../2")]
    {
        advance()?;
        criu(number, &format!("pre-dump -t {root} {parent}"))?;
    }
    let earlier = digest()?;
    advance()?;
    criu(4, &format!("dump -t {root} --track-mem --prev-images-dir ../2 --leave-stopped"))?;
    let log = guest.run("cat /tmp/images/[24]/log | grep libooh")?;
    assert!(
        log.lines().count() == 4
            && log.lines().all(|line| line.ends_with(&format!(" by {method}"))),
        "{log}"
    );
    let sizes =
        guest.run("for number in 1 4; do cat /tmp/images/$number/pages-*.img | wc -c; done")?;
    let sizes: Vec<u64> = sizes.lines().map(str::parse).collect::<Result<_, _>>()?;
    assert!(
        sizes[1] * 10 < sizes[0] * 9,
        "the last checkpoint is no smaller than the first: {sizes:?}"
    );

    let dumped = digest()?;
    assert_ne!(dumped, earlier);
    let kill = || -> Result<()> {
        guest.run(&format!("kill -KILL {pids}"))?;
        wait_until(
            guest,
            &format!("! ls -d /proc/{} 2>/dev/null | grep -q .", pids.replace(' ', " /proc/")),
        )
    };
    kill()?;
    // The keepers end with their processes.
    wait_until(guest, "[ -z \"$(ls /run/exoscope-ooh)\" ]")?;
    criu(4, "restore --restore-detached --leave-stopped")?;
    assert_eq!(digest()?, dumped);
    guest.run(&format!("kill -CONT {pids}"))?;
    advance()?;
    kill()
}

/// A tree that lost a node would give another checksum, or crash.
pub fn the_collector_runs_generationally(guest: &Shell, method: &str) -> Result<()> {
    let run =
        |settings: &str| run_long(guest, &format!("{settings} trees-gc gcbench 1000 12 12 2>&1"));
    let log = run(&format!("GC_PRINT_STATS=1 COLLECTOR=ooh OOH_METHOD={method}"))?;
    let checksum = |output: &str| output.lines().last()?.split(' ').next().map(str::to_owned);
    assert_eq!(checksum(&log), checksum(&run("")?));
    let (all, full) = (log.matches("--> Marking for").count(), log.matches("Full mark").count());
    assert!(all > 2 * full + 2, "{full} of {all} collections were full ones");
    Ok(())
}

pub fn the_collectors_own_test_passes(guest: &Shell, method: &str) -> Result<()> {
    let output = run_long(guest, &format!("OOH_METHOD={method} gctest"))?;
    assert!(
        output.contains(&format!("libooh: {method}"))
            && output.contains("Collector appears to work"),
        "{output}"
    );
    Ok(())
}
