//! Ten hosts, each in a network namespace, deliver to one NATS that is restarted meanwhile.

use std::collections::HashSet;
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use exoscope_lab::jetstream::Consumer;
use exoscope_lab::servers::{self, Server};
use serde_json::Value;

use super::Running;
use crate::measure::{cpu_time, note, report, run_quietly};

pub const IN_NAMESPACE: &str = "fleet-in-namespace";
const HOSTS: usize = 10;
const FINDINGS: usize = 100_000;
const OUTAGE: Duration = Duration::from_secs(3);

/// The bridge and the hosts exist only inside one more namespace.
pub fn ten_hosts() -> Result<()> {
    servers::files()?;
    let mut again = Command::new("unshare");
    again.args((!rustix::process::geteuid().is_root()).then_some("--map-root-user"));
    let status = again
        .args(["--net", "--mount"])
        .arg(std::env::current_exe()?)
        .arg(IN_NAMESPACE)
        .status()?;
    ensure!(status.success(), "the fleet failed");
    Ok(())
}

pub fn in_namespace() -> Result<()> {
    let network = format!(
        "mount -t tmpfs lab /run; ip link set lo up
        ip link add hub type bridge; ip address add 10.0.0.254/24 dev hub; ip link set hub up
        for n in $(seq {HOSTS}); do
            ip netns add host-$n; ip link add port-$n type veth peer eth0 netns host-$n
            ip link set port-$n master hub up; ip -n host-$n address add 10.0.0.$n/24 dev eth0
            ip -n host-$n link set eth0 up; ip -n host-$n link set lo up
        done"
    );
    run_quietly(Command::new("sh").args(["-ec", &network]));
    let mut nats = Server::nats("10.0.0.254", "lab")?;
    let start = |number| {
        let settings = format!(
            "host = 'host-{number}'\n[[sink.nats]]\nservers = ['{}']\ntoken = 'lab'",
            nats.address
        );
        let host =
            Running::service(&["ip", "netns", "exec", &format!("host-{number}")], &settings, &[])?;
        host.metrics_address().map(|_| host)
    };
    let hosts = (1..=HOSTS).map(start).collect::<Result<Vec<_>>>()?;
    run_quietly(&mut hosts[0].command("test-sinks"));
    let (mut stream, began) = (Consumer::new(&nats, "lab", "EXOSCOPE")?, Instant::now());
    let spool = |host: &Running| {
        host.command(&format!("test-sinks --spool {}", FINDINGS / HOSTS))
            .stdout(Stdio::null())
            .spawn()
    };
    let drills = hosts.iter().map(spool).collect::<Result<Vec<_>, _>>()?;
    (0..FINDINGS / 5).try_for_each(|_| stream.take().map(drop))?;
    nats.stop()?;
    sleep(OUTAGE);
    for mut drill in drills {
        ensure!(drill.wait()?.success(), "a drill failed");
    }
    let (mut missing, mut waiting) = (HashSet::new(), 0);
    for host in &hosts {
        let history =
            String::from_utf8(host.command("history --findings --json").output()?.stdout)?;
        let id = |line| anyhow::Ok(serde_json::from_str::<Value>(line)?["record_id"].to_string());
        missing.extend(history.lines().map(id).collect::<Result<Vec<_>>>()?);
        waiting += usize::from(host.log.until(|line| line.contains("the sink nats fails")).is_ok());
    }
    ensure!(missing.len() == FINDINGS, "the hosts have {} findings", missing.len());
    nats.start()?;
    let (mut stream, mut twice, mut bytes) = (Consumer::new(&nats, "lab", "EXOSCOPE")?, 0, 0);
    // The first is the test that made the stream.
    stream.take()?;
    while !missing.is_empty()
        && let Ok((_, record)) = stream.take()
    {
        twice += usize::from(
            record["kind"] == "finding" && !missing.remove(&record["record_id"].to_string()),
        );
        bytes += record.to_string().len();
    }
    let figures = format!(
        "{} lost, {twice} twice, in {:.0?}; {waiting} hosts saw the outage",
        missing.len(),
        began.elapsed()
    );
    report(
        &format!("{FINDINGS} findings from {HOSTS} hosts"),
        &figures,
        "none lost",
        missing.is_empty(),
    );
    let spent = hosts.iter().map(|host| cpu_time(host.process.id())).sum::<Result<Duration>>()?;
    note(
        "for each: a host's processor time; its size",
        &format!("{:.0?}; {} bytes", spent / FINDINGS as u32, bytes / FINDINGS),
    );
    let (stored, before) = (nats.stored_bytes()? / FINDINGS as u64, cpu_time(nats.pid()?)?);
    hosts.iter().for_each(|host| {
        run_quietly(&mut host.command(&format!("test-sinks --spool {}", FINDINGS / HOSTS / 5)))
    });
    (0..FINDINGS / 5).try_for_each(|_| stream.take().map(drop))?;
    let spent = (cpu_time(nats.pid()?)? - before) / (FINDINGS / 5) as u32;
    note("for each: NATS's time in and out; its disk", &format!("{spent:.0?}; {stored} bytes"));
    Ok(())
}
