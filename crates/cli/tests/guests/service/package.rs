//! The package, as an operator installs it under a real systemd.

use std::path::Path;
use std::process::Command;

use exoscope_lab::{Container, Kernel};

use super::eventually;
use crate::support::{Outcome, PROGRAM, Result};

/// As a user who is neither root nor the service's, with a socket that only that user may open.
const GUEST: &str = "systemd-run --unit=guest --uid=daemon --property=RuntimeDirectory=guest --property=UMask=077 \
    qemu-system-x86_64 -name web-1 -nodefaults -display none -m 384 -kernel /lab/vmlinuz -initrd /lab/initramfs \
    -append 'quiet cryptomgr.notests no_timer_check' -qmp unix:/run/guest/qmp,server=on,wait=off \
    -serial pipe:/srv/shell";

#[test]
#[ignore = "slow"]
fn the_package_installs_watches_upgrades_and_goes() -> Result {
    let (folder, script) = (
        tempfile::tempdir()?,
        concat!(env!("CARGO_MANIFEST_DIR"), "/../../packaging/build-deb.sh"),
    );
    let built = Outcome::of(Command::new(script).arg(PROGRAM).arg(folder.path()));
    assert_eq!(built.status, Some(0), "{built:?}");
    let host = Container::boot(Kernel::V6_12, &[Path::new(built.stdout.trim())])?;
    let until = |line: &str| {
        let log = |error: anyhow::Error| {
            error.context(host.run("journalctl -u exoscope -u guest").unwrap_or_default())
        };
        eventually(line, || Ok(host.run(line).ok())).map_err(log)
    };
    let recorded = |text: &str| until(&format!("grep '{text}' /var/log/exoscope/records.jsonl"));
    host.run("dpkg -i /lab/exoscope_*.deb && systemctl is-enabled exoscope && systemctl is-active exoscope")?;
    assert!(host.run("man exoscope-watch")?.contains("--config"));
    host.run("source /usr/share/bash-completion/completions/exoscope; complete -p exoscope")?;
    assert_eq!(host.run("systemd-analyze verify exoscope.service 2>&1")?, "");
    println!("{}", host.run("systemd-analyze security --threshold=45 exoscope | tail -1")?);

    host.run(&format!("mkfifo -m 666 /srv/shell.in /srv/shell.out; {GUEST}"))?;
    recorded(r#""kind":"attached".*"vm":"web-1""#)?;
    assert_eq!(host.run("ps -o user= -C exoscope-worker")?, "exoscope");
    host.run("printf '[[response]]\\nseverity = \"high\"\\npause = true\\ndump = true\\n' >>/etc/exoscope/exoscope.toml")?;
    host.run("systemctl reload exoscope")?;
    recorded("reloaded")?;
    host.run("timeout 90 grep -qa -m1 @@ready /srv/shell.out; echo '@@run echo /tmp/inert >/proc/sys/kernel/modprobe' >/srv/shell.in")?;
    recorded(r#""action":"pause".*"ok":true"#)?;
    recorded(r#""action":"dump".*"ok":true"#)?;
    assert!(host.run("exoscope history web-1 --since 1h")?.contains("helper-path (high)"));
    assert!(host.run("exoscope test-sinks")?.contains("yes"));
    host.run("exec 3<>/dev/tcp/127.0.0.1/9641; printf 'GET /metrics HTTP/1.0\\r\\n\\r\\n' >&3; grep 'exoscope_open_findings.*high.* 1' <&3")?;

    let before = host.run("systemctl show -P MainPID exoscope")?;
    host.run("dpkg -i /lab/exoscope_*.deb")?;
    assert_ne!(host.run("systemctl show -P MainPID exoscope")?, before);
    until(r#"exoscope top --json | grep '"findings":1,' | grep -v booting"#)?;
    assert_eq!(host.run("exoscope history web-1 --findings --json | wc -l")?, "1");
    host.run("echo 'budgit = 1' >>/etc/exoscope/exoscope.toml; ! systemctl reload exoscope && systemctl is-active exoscope")?;
    recorded("the old configuration stays in force")?;
    assert_eq!(host.run("systemctl show -P NRestarts exoscope")?, "0");
    host.run("dpkg --purge exoscope; ! pgrep exoscope && test ! -e /etc/exoscope && test -s /var/lib/exoscope/history.db")?;
    Ok(())
}
