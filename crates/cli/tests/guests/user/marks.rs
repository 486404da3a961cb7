//! Each mark is found, with its evidence, and nothing that only looks like one is.

use anyhow::Context;
use exoscope_lab::Shell;
use serde_json::{Value, json};

use super::{Exoscope, has, start, start_all};
use crate::support::{Outcome, Records, Result};

/// The marks that are in a guest, as the fields that their findings must have.
pub struct Marks {
    cold: Vec<Value>,
    /// This one leaves nothing that a single look could tell from a compiler's work.
    watched: Value,
    undo: String,
}

/// Starts what healthy guests run too. It all goes on running.
pub fn start_look_alikes(guest: &Shell) -> Result {
    guest.run(
        "ip link set lo up && mkdir -p /etc /usr/lib /opt/app/bin /masked && cp /bin/marks /usr/lib/libjemalloc.so.2 && \
        printf '# none\\n/usr/lib/libjemalloc.so.2\\n' >/etc/ld.so.preload && \
        for name in renamed moved linked app/bin/tool setuid; do cp /bin/marks /opt/$name; done && \
        chmod 4755 /opt/setuid && echo 'user:x:1000:1000::/:/bin/sh' >/etc/passwd && \
        printf '#!/bin/sh\\nread line\\n' >/opt/service && chmod 755 /opt/service",
    )?;
    start_all(
        guest,
        &[
            "marks jit",
            "marks busy-jit",
            "marks empty",
            "/opt/renamed rest; cp /bin/marks /opt/new; mv /opt/new /opt/renamed",
            "/opt/moved rest; mv /opt/moved /opt/moved.old; cp /bin/marks /opt/moved; rm /opt/moved.old",
            "/opt/linked rest; ln /opt/linked /opt/other; rm /opt/linked",
            "/opt/app/bin/tool rest; cp -r /opt/app /opt/new; sh -c 'rm -r /opt/app; mv /opt/new /opt/app'",
            "su user -c '/opt/setuid rest'",
            "marks sealed runc_cloned:/proc/self/exe",
            "LD_PRELOAD=/usr/lib/libjemalloc.so.2 marks map /usr/lib/libjemalloc.so.2",
            "LD_PRELOAD=libjemalloc.so marks map /usr/lib/libjemalloc.so.2",
            "marks title '[lxc monitor] /var/lib/lxc web'",
            "unshare -m sh -c 'mount -t tmpfs none /proc/sys; mount -t proc proc /proc; mount -t tmpfs none /proc; marks rest'",
        ],
    )?;
    Ok(())
}

/// Leaves one mark of each technique.
pub fn leave(guest: &Shell, records: &mut Records) -> Result<Marks> {
    guest.run("cp /bin/marks /tmp/dropped && cp /bin/marks /tmp/liba.so.1 && mkdir -p /jail/etc /jail/bin && \
        cp /bin/marks /jail/bin && mount -t tmpfs none /jail/etc && echo /lib/libc2.so >/jail/etc/ld.so.preload")?;
    let page = guest.page_size()?;
    let lines = [
        "marks memfd payload",
        "marks memfd 'payload '",
        "marks headless runc_cloned:/proc/self/exe",
        "/tmp/dropped rest",
        "marks image",
        "marks segments",
        "marks library plugin",
        "marks empty",
        "marks jit",
        "LD_PRELOAD=/usr/lib/../../tmp/absent.so marks rest",
        "LD_AUDIT=/dev/shm/absent.so marks rest",
        "LD_LIBRARY_PATH=/tmp LD_PRELOAD=liba.so marks map /tmp/liba.so.1",
        "chroot /jail marks rest",
        "marks title '[kworker/0:9]'",
        "marks name kswapd1",
        "marks tcp sh",
        "marks tcp6 busybox ash",
        "marks rest",
        "unshare -m sh -c 'set -- $(marks rest); mount --bind /bin/busybox /proc/$1/cmdline; echo $@'",
        // These two are no shells, or take no commands.
        "marks tcp cat",
        "marks tcp /opt/service",
    ];
    let started = start_all(guest, &lines)?;
    let [
        memfd,
        spaced,
        headless,
        deleted,
        image,
        segments,
        library,
        forced,
        jit,
        absent,
        audited,
        loaded,
        jailed,
        title,
        name,
        shell,
        shell6,
        covered,
        disguised,
        ..,
    ] = started[..]
    else {
        unreachable!()
    };
    // These marks are made after the watch has read their processes, most of which sleep on.
    records.next_where("finding", |finding| finding["pid"] == disguised.pid)?;
    guest.run(&format!(
        "rm /tmp/dropped && marks force {} {:#x} && echo /lib/libc1.so >>/etc/ld.so.preload && mount --bind /masked /proc/{}",
        forced.pid, forced.address + page, covered.pid
    ))?;
    start(guest, &format!("marks scribble {} {:#x}", jit.pid, jit.address))?;
    let size: u64 = guest.run("stat -c %s /bin/marks")?.parse()?;

    let at = |address: u64| format!("{address:#x}");
    let cold = vec![
        json!({"check": "fileless-exec", "pid": memfd.pid, "origin": "memfd", "program": "/memfd:payload (deleted)",
            "identity": "/memfd:payload", "size": size, "technique": "T1620", "severity": "high", "uid": 0, "ppid": 1}),
        json!({"check": "fileless-exec", "pid": spaced.pid, "identity": r"/memfd:payload\u{20}"}),
        json!({"check": "fileless-exec", "pid": headless.pid, "origin": "memfd"}),
        json!({"check": "fileless-exec", "pid": deleted.pid, "origin": "deleted", "identity": "/tmp/dropped", "name": "dropped", "cmdline": "/tmp/dropped rest"}),
        json!({"check": "injected-code", "pid": image.pid, "sign": "elf-image", "address": at(image.address), "size": 4 * page, "identity": "/bin/marks"}),
        json!({"check": "injected-code", "pid": segments.pid, "sign": "elf-image", "address": at(segments.address), "header": at(segments.address - page)}),
        json!({"check": "injected-code", "pid": library.pid, "sign": "memfd-library", "address": at(library.address), "path": "/memfd:plugin (deleted)"}),
        json!({"check": "injected-code", "pid": forced.pid, "sign": "forced-write", "address": at(forced.address), "page": at(forced.address + page)}),
        json!({"check": "preload", "pid": absent.pid, "source": "LD_PRELOAD", "identity": "/usr/lib/../../tmp/absent.so", "address": null}),
        json!({"check": "preload", "pid": audited.pid, "source": "LD_AUDIT", "identity": "/dev/shm/absent.so"}),
        json!({"check": "preload", "pid": loaded.pid, "library": "liba.so", "identity": "/tmp/liba.so.1", "address": at(loaded.address)}),
        json!({"check": "preload", "pid": 1, "source": "/etc/ld.so.preload", "identity": "/lib/libc1.so"}),
        json!({"check": "preload", "pid": jailed.pid, "summary": "/jail/etc/ld.so.preload forces /lib/libc2.so into every new process"}),
        json!({"check": "masquerade", "pid": title.pid, "pose": "[kworker/0:9]", "identity": "/bin/marks"}),
        json!({"check": "masquerade", "pid": name.pid, "pose": "kswapd1"}),
        json!({"check": "remote-shell", "pid": shell.pid, "remote": format!("127.0.0.1:{}", shell.address), "streams": "input, output and error", "identity": "sh"}),
        json!({"check": "remote-shell", "pid": shell6.pid, "remote": format!("[::1]:{}", shell6.address), "protocol": "tcp"}),
        json!({"check": "proc-overmount", "pid": covered.pid, "name": "marks", "path": format!("/proc/{}", covered.pid), "identity": "/proc/PID"}),
        json!({"check": "proc-overmount", "pid": disguised.pid, "identity": "/proc/PID/cmdline"}),
    ];
    let watched = json!({"check": "injected-code", "pid": jit.pid, "sign": "foreign-write", "page": at(jit.address)});
    let pids: String = started.iter().map(|process| format!(" {}", process.pid)).collect();
    let undo = format!("umount /proc/{} && : >/etc/ld.so.preload && kill -9{pids}", covered.pid);
    Ok(Marks { cold, watched, undo })
}

impl Marks {
    pub fn count(&self) -> usize {
        self.cold.len() + 1
    }

    /// Expects a `check` to have found these marks and no more, and returns its findings.
    #[track_caller]
    pub fn assert_in(&self, check: &Outcome) -> Vec<Value> {
        assert_eq!((check.status, check.warnings()), (Some(1), Vec::new()), "{check:?}");
        let mut findings = check.rows();
        // A check that looks again, to confirm the others, may see that page change.
        findings.retain(|finding| !has(finding, &self.watched));
        for fields in &self.cold {
            assert!(
                findings.iter().any(|finding| has(finding, fields)),
                "no {fields} in {}",
                check.stdout
            );
        }
        assert_eq!(findings.len(), self.cold.len(), "{}", check.stdout);
        findings
    }

    /// Returns the findings of a cold check, which the watch has reported under the same ids.
    pub fn are_found(&self, exoscope: Exoscope<'_>, records: &mut Records) -> Result<Vec<Value>> {
        let findings = self.assert_in(&exoscope("check --json"));
        // The watch may have met another process first, and name that one.
        let ids = findings.iter().map(|cold| (json!({"id": cold["id"]}), &cold["summary"]));
        for (fields, summary) in ids.chain([(self.watched.clone(), &self.watched["sign"])]) {
            if !records.of_kind("finding").iter().any(|finding| has(finding, &fields)) {
                let found = records.next_where("finding", |finding| has(finding, &fields));
                found.with_context(|| format!("the watch has not found {summary}"))?;
            }
        }
        for finding in records.of_kind("finding") {
            assert!(
                has(finding, &self.watched)
                    || findings.iter().any(|cold| cold["id"] == finding["id"]),
                "{finding}"
            );
        }
        Ok(findings)
    }

    pub fn are_cleared(
        &self,
        guest: &Shell,
        exoscope: Exoscope<'_>,
        records: &mut Records,
    ) -> Result {
        assert_eq!(records.of_kind("cleared").len(), 0);
        guest.run(&self.undo)?;
        (0..self.count()).try_for_each(|_| records.next("cleared").map(drop))?;
        assert_eq!(exoscope("check --json").clean_rows(), [Value::Null; 0]);
        Ok(())
    }
}
