//! Debian's own programs, overlays, swap and storms give no finding, and hide none.

use exoscope_lab::{Guest, Kernel, Machine, real_programs};
use serde_json::{Value, json};

use super::evidence::extract;
use super::listings::{assert_files, assert_maps};
use super::{has, start};
use crate::support::{Result, Watching, on_each_kernel, run};

on_each_kernel!(
    #[ignore = "slow"]
    are_told_from_intruders
);

fn are_told_from_intruders(kernel: Kernel) -> Result {
    let guest = Machine { cpus: 2, ..real_programs(kernel)? }.boot()?;
    guest.run(
        "ip link set lo up && insmod /modules/overlay.ko && insmod /modules/brd.ko rd_nr=1 rd_size=65536 && \
        mkswap /dev/ram0 && swapon /dev/ram0 && mount -t cgroup2 none /sys/fs/cgroup && \
        mkdir -p /etc /run /layers /bundle/rootfs && mount -t tmpfs none /layers && \
        mkdir -p /layers/lower/bin /layers/lower/etc /layers/upper /layers/work && \
        for name in marks upgraded dropped aged forgotten; do cp /bin/marks /layers/lower/bin/$name; done && \
        mount -t overlay -o lowerdir=/layers/lower,upperdir=/layers/upper,workdir=/layers/work none /bundle/rootfs",
    )?;
    let mut watching = Watching::attached(guest.name())?;
    a_late_deletion_is_found_while_no_name_was_forgotten(&guest, &mut watching)?;
    a_successor_that_was_forgotten_is_only_a_warning(&guest)?;
    start(&guest, "cp /bin/marks /usr/bin/retired; /usr/bin/retired rest")?;
    guest.run("sleep 62 & minute=$!")?;
    guest.run("workload storm & storm=$!")?;
    compilers_and_allocators_run(&guest, &mut watching)?;
    users_become_root(&guest)?;
    // runc needs fexecve, which fails on Debian 11's kernel.
    let contained = if kernel == Kernel::V5_10 {
        start(&guest, "chroot /bundle/rootfs /bin/marks rest")?.pid
    } else {
        runc_starts_a_container(&guest, &mut watching)?
    };
    start(
        &guest,
        "/bundle/rootfs/bin/upgraded rest; cd /bundle/rootfs/bin; cp marks new; mv new upgraded",
    )?;
    let jit = start(&guest, "marks jit")?;
    for _ in 0..2 {
        page_out(&guest, jit.pid)?;
        assert_silent(&guest, &mut watching)?;
        guest
            .run("swapoff /dev/ram0 && swapon /dev/ram0 && echo 1 >/proc/sys/vm/compact_memory")?;
        assert_silent(&guest, &mut watching)?;
    }
    guest.run(
        "kill $storm; while [ -e /proc/$minute/exe ]; do sleep 1; done; rm /usr/bin/retired",
    )?;
    assert_silent(&guest, &mut watching)?;
    let young =
        start(&guest, "cp /bin/marks /usr/bin/young; /usr/bin/young rest; rm /usr/bin/young")?;
    expect(&guest, &mut watching, json!({"pid": young.pid, "identity": "/usr/bin/young"}))?;

    marks_in_an_overlay_are_found(&guest, &mut watching, contained)?;
    a_real_shell_and_a_real_loader_are_found(&guest, &mut watching)?;
    guest.run("mkdir /fake && ln -s /proc2/self /fake/self && mkdir /proc2 && mount -t proc proc /proc2 && mount --bind /fake /proc")?;
    expect(&guest, &mut watching, json!({"summary": "a mount covers all of /proc"}))?;
    guest.run("umount /proc")?;
    pages_in_swap_are_named(&guest)?;
    watching.stop()
}

fn assert_silent(guest: &Guest, watching: &mut Watching) -> Result {
    for listing in ["maps", "files", "sockets", "check"] {
        let rows = run(&format!("{listing} --json"), guest.name()).clean_rows();
        assert!(listing != "check" || rows.is_empty());
    }
    // A mark is reported only after every process that was there before it has been read.
    let marker = start(guest, "marks image")?.pid;
    assert_eq!(watching.next("finding")?["pid"], marker);
    guest.run(&format!("kill {marker}"))?;
    watching.next("cleared")?;
    assert_eq!(watching.of_kind("finding").len(), watching.of_kind("cleared").len());
    Ok(())
}

fn a_late_deletion_is_found_while_no_name_was_forgotten(
    guest: &Guest,
    watching: &mut Watching,
) -> Result {
    let pid =
        start(guest, "/bundle/rootfs/bin/aged rest; sleep 6; rm /bundle/rootfs/bin/aged")?.pid;
    expect(guest, watching, json!({"pid": pid, "origin": "deleted"}))?;
    guest.run(&format!("kill {pid}"))?;
    watching.next("cleared").map(drop)
}

fn a_successor_that_was_forgotten_is_only_a_warning(guest: &Guest) -> Result {
    let upgrade = "sleep 6; cd /bundle/rootfs/bin; cp marks new; mv new forgotten; echo 2 >/proc/sys/vm/drop_caches";
    let pid = start(guest, &format!("/bundle/rootfs/bin/forgotten rest; {upgrade}"))?.pid;
    let cold = run("check --json", guest.name());
    assert_eq!((cold.status, cold.warnings().len()), (Some(0), 1), "{cold:?}");
    assert!(cold.stderr.ends_with(&format!("its successor's name: pid {pid}\n")), "{cold:?}");
    guest.run(&format!("sleep 3; kill {pid}")).map(drop)
}

fn compilers_and_allocators_run(guest: &Guest, watching: &mut Watching) -> Result {
    let script = "while true do loadstring('local s = 0 for i = 1, 1e4 do s = s + i end')() os.execute('sleep 1') end";
    let pid: u32 = guest
        .run(&format!("LD_PRELOAD=/usr/lib/x86_64-linux-gnu/libjemalloc.so.2 /usr/bin/luajit -e \"{script}\" & echo $!"))?
        .parse()?;
    guest.run(&format!(
        "until grep -q 'r-xp 00000000 00:00 0 $' /proc/{pid}/maps; do usleep 99999; done"
    ))?;
    guest.run(&format!("grep -q libjemalloc /proc/{pid}/maps"))?;
    assert_silent(guest, watching)
}

fn users_become_root(guest: &Guest) -> Result {
    guest.run(
        "printf 'root:x:0:0::/:/bin/sh\\nuser:x:1000:1000::/:/bin/sh\\n' >/etc/passwd && mkdir /etc/pam.d && \
        printf '%s sufficient pam_permit.so\\n' auth account session >/etc/pam.d/sudo && \
        printf 'Defaults !fqdn\\nuser ALL=(ALL) NOPASSWD: ALL\\n' >/etc/sudoers && chmod 4755 /usr/bin/sudo",
    )?;
    let root = guest.run("su user -c '/usr/bin/sudo /bin/sh -c \"sleep 2; id -u\"'")?;
    assert_eq!(root.lines().last(), Some("0"));
    Ok(())
}

/// Between `create` and `start`, its first process is runc's copy of itself.
fn runc_starts_a_container(guest: &Guest, watching: &mut Watching) -> Result<u32> {
    let namespaces = ["pid", "mount", "network", "uts"].map(|kind| json!({"type": kind}));
    let id = "abcd".repeat(16);
    let config = json!({
        "ociVersion": "1.0.2",
        "root": {"path": "rootfs"},
        "process": {"cwd": "/", "args": ["/bin/busybox", "sleep", "9999"]},
        "mounts": [{"destination": "/proc", "type": "proc", "source": "proc"}, {"destination": "/dev", "type": "tmpfs", "source": "tmpfs"}],
        "linux": {"namespaces": namespaces, "maskedPaths": ["/proc/kcore", "/proc/acpi"], "readonlyPaths": ["/proc/sys"]},
    });
    guest.run(&format!(
        "cp /bin/busybox /bundle/rootfs/bin && echo '{config}' >/bundle/config.json"
    ))?;
    guest.run(&format!(
        "/usr/sbin/runc create --no-pivot --bundle /bundle --pid-file /run/pid {id}"
    ))?;
    let pid: u32 = guest.run("cat /run/pid")?.parse()?;
    let program = guest.run(&format!("readlink /proc/{pid}/exe"))?;
    assert!(program.starts_with("/memfd:runc_cloned:"), "{program}");
    assert_silent(guest, watching)?;
    guest.run(&format!("/usr/sbin/runc start {id}"))?;
    let started = watching.next_where("process-start", |record| record["pid"] == pid)?;
    assert!(
        has(&started, &json!({"name": "busybox", "container": id, "container_pid": 1})),
        "{started}"
    );
    guest.run(&format!("until grep -q nanosleep /proc/{pid}/wchan; do usleep 99999; done"))?;
    let exoscope = |words: &str| run(words, guest.name());
    assert_maps(guest, &exoscope, pid)?;
    assert_files(guest, &exoscope, pid)?;
    Ok(pid)
}

/// Sends a process's own pages to swap, without waking it.
fn page_out(guest: &Guest, pid: u32) -> Result {
    // Only the processor that took a page can let go of it at first, and compaction has each do so.
    guest.run(&format!("echo 1 >/proc/sys/vm/compact_memory && marks page-out {pid}"))?;
    assert_ne!(guest.run(&format!("awk '/^VmSwap/ {{print $2}}' /proc/{pid}/status"))?, "0");
    Ok(())
}

fn expect(guest: &Guest, watching: &mut Watching, fields: Value) -> Result<Value> {
    let finding = watching.next("finding")?;
    assert!(has(&finding, &fields), "no {fields} in {finding}");
    assert!(
        run("check --json", guest.name()).rows().iter().any(|cold| cold["id"] == finding["id"])
    );
    Ok(finding)
}

fn marks_in_an_overlay_are_found(guest: &Guest, watching: &mut Watching, contained: u32) -> Result {
    guest.run("echo /lib/liba.so >/bundle/rootfs/etc/ld.so.preload")?;
    expect(guest, watching, json!({"pid": contained, "library": "/lib/liba.so"}))?;
    let pid = start(guest, "/bundle/rootfs/bin/dropped rest; rm /bundle/rootfs/bin/dropped")?.pid;
    expect(guest, watching, json!({"pid": pid, "identity": "/bundle/rootfs/bin/dropped"}))?;
    assert_maps(guest, &|words| run(words, guest.name()), pid)?;
    let saved =
        extract(guest.name().as_ref(), &guest.folder().join("dropped"), &format!("--pid {pid}"))
            .clean_rows();
    assert_eq!(saved[0]["sha256"], guest.run("sha256sum </bin/marks")?[..64]);
    Ok(())
}

fn a_real_shell_and_a_real_loader_are_found(guest: &Guest, watching: &mut Watching) -> Result {
    guest.run("cp /usr/lib/x86_64-linux-gnu/libm.so.6 /tmp/libb.so")?;
    let pid = start(guest, "marks tcp /usr/bin/bash")?.pid;
    expect(
        guest,
        watching,
        json!({"check": "remote-shell", "pid": pid, "program": "/usr/bin/bash"}),
    )?;
    let pid: u32 =
        guest.run("LD_PRELOAD=/tmp/libb.so /usr/bin/bash -c 'kill -STOP $$' & echo $!")?.parse()?;
    let finding = expect(
        guest,
        watching,
        json!({"check": "preload", "pid": pid, "library": "/tmp/libb.so"}),
    )?;
    guest.run(&format!("until grep -q stopped /proc/{pid}/status; do usleep 99999; done"))?;
    let words = format!("--finding {}", finding["id"].as_str().unwrap());
    let saved =
        extract(guest.name().as_ref(), &guest.folder().join("library"), &words).clean_rows();
    assert_eq!(saved[0]["sha256"], guest.run("sha256sum </tmp/libb.so")?[..64]);
    Ok(())
}

fn pages_in_swap_are_named(guest: &Guest) -> Result {
    let image = start(guest, "marks image")?;
    page_out(guest, image.pid)?;
    let file = guest.folder().join("region");
    let saved = extract(
        guest.name().as_ref(),
        &file,
        &format!("--pid {} --address {:#x}", image.pid, image.address),
    );
    assert!(saved.stderr.contains("3 of 4 pages were not in memory"), "{saved:?}");
    assert!(
        has(&saved.rows()[0], &json!({"missing": ["0x0-0x3000"], "missing_pages": 3})),
        "{saved:?}"
    );
    assert_eq!(std::fs::read(file)?, [0; 16384]);
    Ok(())
}
