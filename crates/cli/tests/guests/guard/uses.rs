//! A marked file is refused however it is reached, and wherever its bytes are.

use serde_json::json;

use super::REFUSED;
use crate::bed::Bed;
use crate::support::{Result, has};

pub fn marked_code_is_refused_and_clean_code_runs(bed: &Bed<'_>) -> Result {
    let run = |line: &str| bed.guest.run(line);
    run("cp /bin/busybox /mem/clean; cp /mem/clean /mem/program; echo $MARKER >>/mem/program")?;
    run(r"printf '#!/bin/sh\n# %s\n' $MARKER >/mem/script; printf '#!/bin/sh\n' >/mem/plain")?;
    run(r"printf '#!/mem/program\n' >/mem/handed-on; chmod +x /mem/*")?;
    run("cp /modules/nls_utf8.ko /mem/module; echo $MARKER >>/mem/module")?;
    let sum = run("sha256sum /mem/script")?;
    let mut guard = bed.guard("--deny")?;

    let pid: u32 = run("sh -c 'echo $$; exec /mem/script' 2>/dev/null; [ $? = 126 ]")?.parse()?;
    let finding = guard.next("finding")?;
    let fields = json!({
        "check": "malware", "path": "/mem/script", "pid": pid, "name": "sh", "uid": 0,
        "rule": "lab_marker", "sha256": sum[..64], "access": "exec", "action": "denied",
    });
    assert!(has(&finding, &fields), "{finding}");

    bed.expect(REFUSED, "exec", "/mem/program /mem/script /mem/handed-on");
    bed.expect(REFUSED, "memfd map protect mapped-memfd personality", "/mem/script");
    bed.expect(REFUSED, "finit init", "/mem/module");
    run(
        "ln /mem/script /mem/linked; ln -s script /mem/pointer; cp -p /mem/script /mem/new; mv /mem/new /mem/moved",
    )?;
    bed.expect(REFUSED, "exec", "/mem/linked /mem/pointer /mem/moved");
    bed.expect("ok", "exec memfd map protect mapped-memfd personality", "/mem/clean /mem/plain");
    bed.expect("ok", "open", "/mem/program");
    for way in ["finit", "init"] {
        bed.expect("ok", way, "/modules/nls_utf8.ko");
        run("rmmod nls_utf8")?;
    }
    assert_eq!(guard.finish()?["denied"], 14);
    bed.expect("ok", "exec", "/mem/script");
    Ok(())
}

pub fn without_deny_it_only_reports(bed: &Bed<'_>) -> Result {
    let mut guard = bed.guard("")?;
    bed.guest.run("cp /bin/busybox /disk/program; echo $MARKER >>/disk/program")?;
    bed.chill()?;
    bed.expect("ok", "exec", "/disk/program");
    let finding = guard.next("finding")?;
    assert!(has(&finding, &json!({"path": "/disk/program", "action": "allowed"})), "{finding}");
    assert_eq!((&guard.finish()?["denied"], guard.of_kind("finding").len()), (&json!(0), 1));
    bed.guest.run("rm /disk/program").map(drop)
}

pub fn every_way_to_open_meets_the_true_content(bed: &Bed<'_>, options: &str) -> Result {
    const WAYS: &str = "open update direct openat proc handle ring";
    let run = |line: &str| bed.guest.run(line);
    // The first 300 kB are a hole, and the mark lies across two pages.
    run(
        "put() { echo \"$2\" | dd of=$1 bs=1 seek=${3:-307190} conv=notrunc 2>/dev/null; }; rm -f /disk/[cfhs]*",
    )?;
    run("put /disk/cold $MARKER; put /disk/cold-eicar \"$EICAR\" 0; put /disk/clean nothing")?;
    run(
        "put /disk/split-1 ${MARKER%-MARKER}; put /disk/split-2 -MARKER 307202; put /disk/split-3 $MARKER 100",
    )?;
    let sum = run("sha256sum /disk/cold")?;
    let mut guard = bed.guard(&format!("--deny --every-open {options}"))?;

    run("put /disk/fresh $MARKER; put /mem/fresh \"$EICAR\"")?;
    bed.expect(REFUSED, WAYS, "/disk/fresh");
    bed.expect(REFUSED, "open proc handle ring", "/mem/fresh");
    bed.expect("ok", WAYS, "/disk/clean");
    for way in ["open", "direct", "ring"] {
        run("touch /disk/cold /disk/cold-eicar")?;
        bed.chill()?;
        bed.expect(REFUSED, way, "/disk/cold /disk/cold-eicar");
    }
    assert_eq!(
        guard.next_where("finding", |finding| finding["path"] == "/disk/cold")?["sha256"],
        sum[..64]
    );
    guard.next_where("finding", |finding| {
        finding["path"] == "/disk/cold-eicar" && finding["rule"] == "eicar"
    })?;

    // Half of the mark is written just now. The last has one block of its page written, and its mark in another.
    bed.chill()?;
    run(
        "put /disk/split-1 -MARKER 307202; printf ${MARKER%-MARKER} | dd of=/disk/split-2 bs=1 seek=307190 conv=notrunc",
    )?;
    run("dd if=/dev/zero of=/disk/split-3 bs=1024 seek=2 count=1 conv=notrunc")?;
    bed.expect(REFUSED, "open", "/disk/split-1 /disk/split-2 /disk/split-3");

    run(
        "fallocate -l 100000 /mem/reserved; cat /mem/reserved /proc/version /sys/kernel/notes >/dev/null",
    )?;
    run("rm -f /mem/a /mem/b; echo clean >/mem/a; echo $MARKER >/mem/b")?;
    let counts = run("uses swap 20 /mem/a /mem/b")?;
    assert_eq!(counts.split(' ').nth(1), Some("0"), "{counts}");
    guard.finish().map(drop)
}

pub fn cold_code_is_read_under_the_lock_of_a_mapping(bed: &Bed<'_>) -> Result {
    bed.guest.run("cp /bin/busybox /disk/library; echo $MARKER >>/disk/library")?;
    let mut guard = bed.guard("--deny")?;
    for way in ["protect", "map", "exec"] {
        bed.guest.run("touch /disk/library")?;
        bed.chill()?;
        bed.expect(REFUSED, way, "/disk/library");
        // Only one block of this page is written, which leaves the page unfilled.
        bed.guest.run("echo $MARKER | dd of=/disk/part bs=1 seek=5000; chmod +x /disk/part")?;
        bed.expect(REFUSED, way, "/disk/part");
    }
    guard.finish()?;
    bed.guest.run("rm /disk/library /disk/part").map(drop)
}

pub fn an_overlay_shows_the_layer_that_counts(bed: &Bed<'_>) -> Result {
    let run = |line: &str| bed.guest.run(line);
    run(
        "mkdir /disk/lower /mem/upper /mem/work /over; echo $MARKER >/disk/lower/marked; echo clean >/disk/lower/clean",
    )?;
    run(
        "mount -t overlay -o lowerdir=/disk/lower,upperdir=/mem/upper,workdir=/mem/work overlay /over",
    )?;
    let mut guard = bed.guard("--deny --every-open --path /over")?;
    bed.chill()?;
    bed.expect(REFUSED, "open", "/over/marked");
    assert_eq!(guard.next("finding")?["path"], "/over/marked");
    bed.expect("ok", "open map protect", "/over/clean");
    run("echo $MARKER >>/over/clean; echo clean >/over/marked")?;
    bed.expect(REFUSED, "open", "/over/clean");
    bed.expect("ok", "open", "/over/marked");
    guard.finish()?;
    let mut guard = bed.guard("--deny")?;
    bed.expect(REFUSED, "map protect", "/over/clean");
    guard.finish()?;
    run("umount /over").map(drop)
}

pub fn an_encrypted_disk_is_read_like_any_other(bed: &Bed<'_>) -> Result {
    let run = |line: &str| bed.guest.run(line);
    run("truncate -s 1M /mem/vault; losetup /dev/loop7 /mem/vault; cipher /dev/loop7 2048")?;
    run("mkdir /vault; mke2fs /dev/dm-0 >/dev/null; mount -t ext4 /dev/dm-0 /vault")?;
    run("echo $MARKER >/vault/marked; echo clean >/vault/clean")?;
    bed.chill()?;
    run("! grep -q $MARKER /mem/vault")?;
    let mut guard = bed.guard("--deny --fail closed")?;
    bed.expect(REFUSED, "map", "/vault/marked");
    bed.expect("ok", "map", "/vault/clean");
    guard.finish().map(drop)
}

/// Of FAT, as of NFS, it is not known which of its functions a held thread may call.
pub fn another_file_system_is_asked_to_read_ahead(bed: &Bed<'_>) -> Result {
    let run = |line: &str| bed.guest.run(line);
    run("truncate -s 40M /mem/fat; mkdosfs /mem/fat; mkdir /fat; mount -t vfat /mem/fat /fat")?;
    run("cp /bin/busybox /fat/clean; cp /fat/clean /fat/marked; echo $MARKER >>/fat/marked")?;
    let mut guard = bed.guard("--deny")?;
    for way in ["map", "protect"] {
        bed.chill()?;
        bed.expect(REFUSED, way, "/fat/marked");
        bed.expect("ok", way, "/fat/clean");
    }
    guard.finish().map(drop)
}

pub fn filters_spare_opens_but_no_code(bed: &Bed<'_>) -> Result {
    let files = "/mem/in/a.PHP /mem/in/a.txt /mem/in/not/a.php /mem/inn.php /mem/in/big.php";
    bed.guest
        .run(&format!("mkdir -p /mem/in/not; for file in {files}; do echo $MARKER >$file; done"))?;
    bed.guest.run("truncate -s 2049 /mem/in/big.php")?;
    let mut guard = bed.guard("--deny --every-open --path /mem/in --exclude /mem/in/not --extension .php,sh --max-size 2K")?;
    let (covered, spared) = files.split_once(' ').unwrap();
    bed.expect(REFUSED, "open", covered);
    bed.expect("ok", "open", spared);
    bed.expect(REFUSED, "map", files);
    guard.finish().map(drop)
}

pub fn two_hundred_threads_get_their_own_verdicts(bed: &Bed<'_>) -> Result {
    let is_marked = |number: usize| number.is_multiple_of(3);
    // Every tenth is another name of a file that a second thread wants.
    bed.guest.run(
        "mkdir -p /disk/crowd; for n in $(seq 0 199); do f=/disk/crowd/$n; if [ $((n % 10)) = 9 ]; then ln /disk/crowd/$((n - 3)) $f; \
        else echo $n >$f; [ $((n % 3)) != 0 ] || echo $MARKER >>$f; fi; done",
    )?;
    let mut guard = bed.guard("--deny --every-open --fail closed --timeout 10m")?;
    bed.chill()?;
    let expected: String =
        (0..200).map(|number| if is_marked(number) { 'x' } else { '.' }).collect();
    assert_eq!(bed.guest.run("uses crowd 200 open /disk/crowd")?, expected);

    // These all want one file, and come while the first of them waits for the disk.
    bed.guest.run(
        "mkdir /disk/one; cp /bin/busybox /disk/one/0; echo $MARKER >>/disk/one/0; for n in $(seq 19); do ln /disk/one/0 /disk/one/$n; done",
    )?;
    bed.chill()?;
    assert_eq!(bed.guest.run("uses crowd 20 open /disk/one; rm -r /disk/one")?, "x".repeat(20));
    assert_eq!(guard.finish()?["denied"], 67 + 20);
    Ok(())
}

pub fn the_guest_outlives_a_kill_with_a_thread_held(
    bed: &Bed<'_>,
    hold: &str,
    rounds: usize,
) -> Result {
    bed.guest.run("echo '# slow' >/mem/slow")?;
    for _ in 0..rounds {
        let mut guard = bed.spawn(&format!("stages $GUEST sleep every-open {hold}"))?;
        guard.lines.until(|line| line == "ready")?;
        guard.ask("3600000")?;
        let pid = bed.guest.run("{ sleep 0.1; exec cat /mem/slow; } >/mem/outcome & echo $!")?;
        guard.lines.until(|line| line == "scanning")?;
        if hold != "pause" {
            // The shell goes on meanwhile, and the kernel can unwind the thread's stack.
            let stack = bed.guest.run(&format!(
                "for try in $(seq 50); do cat /proc/{pid}/stack | grep _openat && break; done; true"
            ))?;
            assert!(stack.contains("_openat"), "{stack}");
            bed.guest.run("[ ! -s /mem/outcome ]")?;
        }
        guard.signal("KILL")?;
        guard.wait()?;
        bed.wait_for_guardian()?;
        assert_eq!(bed.guest.run(&format!("wait {pid}; cat /mem/outcome"))?, "# slow");
    }
    Ok(())
}
