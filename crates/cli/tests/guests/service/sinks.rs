//! Each sink against its real server, through outages, kills, a full disk and hostile names.

use std::collections::HashSet;
use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::Command;
use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use exoscope_lab::jetstream::Consumer;
use exoscope_lab::servers::{self, Server};
use exoscope_lab::{Kernel, Machine};
use serde_json::{Value, json};

use super::{Served, empty, eventually, write_config};
use crate::host::alone;
use crate::support::{Outcome, Result, Watching};

const SECRET: &str = "hunter2";
const FORGERY: &str =
    "a.b * >\n<10>1 - evil exoscope - finding - {}\r\n\"} 1\nexoscope_forged{a=\"\\\x1b[2J\u{202e}";

/// A web server that answers with a status that can be changed, and hands on what it has accepted.
struct Hook {
    address: SocketAddr,
    status: Arc<AtomicU16>,
    taken: mpsc::Receiver<(String, Value)>,
}

impl Hook {
    fn start() -> Result<Self> {
        let (listener, (sender, taken)) = (TcpListener::bind("127.0.0.1:0")?, mpsc::channel());
        let hook = Self { address: listener.local_addr()?, status: Arc::new(204.into()), taken };
        let status = hook.status.clone();
        let serve = move |stream: TcpStream| -> Result {
            let mut reader = BufReader::new(&stream);
            let head = Vec::from_iter(
                (&mut reader).lines().map_while(|line| line.ok().filter(|line| !line.is_empty())),
            );
            let head = head.join("\n").to_lowercase();
            let length =
                head.lines().find_map(|line| line.strip_prefix("content-length: ")).unwrap_or("0");
            let (mut body, status) = (vec![0; length.parse()?], status.load(Ordering::SeqCst));
            reader.read_exact(&mut body)?;
            if status == 204 {
                sender.send((head, serde_json::from_slice(&body)?))?;
            }
            Ok(write!(
                &stream,
                "HTTP/1.1 {status} -\r\nConnection: close\r\nContent-Length: 0\r\n\r\n"
            )?)
        };
        std::thread::spawn(move || {
            listener.incoming().flatten().for_each(|stream| drop(serve(stream)))
        });
        Ok(hook)
    }

    fn take(&self) -> Result<(String, Value)> {
        Ok(self.taken.recv_timeout(Duration::from_secs(90))?)
    }
}

/// What rsyslog has made of its next message of ours, and the record in that.
fn from_syslog(rsyslog: &Server) -> Result<(Value, Value)> {
    let is_foreign = |line: &str| !line.contains(r#""inputname":"rsyslogd""#);
    let parts: Value = serde_json::from_str(&rsyslog.log()?.until(is_foreign)?.pop().unwrap())?;
    assert_eq!(
        json!([parts["protocol-version"], parts["app-name"], parts["hostname"]]),
        json!(["1", "exoscope", "hv.lab"]),
        "{parts}"
    );
    let record: Value = serde_json::from_str(parts["msg"].as_str().unwrap())?;
    assert_eq!(parts["msgid"], record["kind"]);
    Ok((parts, record))
}

fn next_of(kind: &str, mut take: impl FnMut() -> Result<Value>) -> Result<Value> {
    loop {
        let record = take()?;
        if record["kind"] == kind {
            return Ok(record);
        }
    }
}

#[test]
fn every_sink_gets_every_finding_through_an_outage_and_a_kill() -> Result {
    alone(|| {
        let (mut nats, mut rsyslog, hook) =
            (Server::nats("127.0.0.1", SECRET)?, Server::rsyslog()?, Hook::start()?);
        let mut served = Served::start(&format!(
            "host = 'hv.lab'\n[[guests]]\nboot_timeout = '0'
            [[sink.jsonl]]\nname = 'file'\npath = 'records'
            [[sink.syslog]]\naddress = 'tcp://{}'\nfacility = 'local4'
            [[sink.webhook]]\nurl = 'http://{}/{SECRET}'\nheaders.Authorization = 'Bearer {SECRET}'
            [[sink.nats]]\nservers = ['{}']\ntoken = '{SECRET}'",
            rsyslog.address, hook.address, nats.address
        ))?;
        assert!(served.run("test-sinks --json").stdout.matches(r#""ok":true"#).count() == 5);
        let mut stream = Consumer::new(&nats, SECRET, "EXOSCOPE")?;
        let (test, (parts, in_syslog), (head, in_hook)) =
            (stream.take()?, from_syslog(&rsyslog)?, hook.take()?);
        assert_eq!(
            (&*test.0, &test.1["check"]),
            ("exoscope.records.hv%2Elab.exoscope-test.finding", &json!("test"))
        );
        assert_eq!([&in_syslog, &in_hook], [&test.1; 2]);
        assert_eq!(parts["pri"], "162");
        let key = format!("idempotency-key: {}", test.1["record_id"].as_str().unwrap());
        assert!(
            head.contains(&key) && head.contains(&format!("authorization: bearer {SECRET}")),
            "{head}"
        );

        // The second name runs past what rsyslog takes, with a whole message at its end.
        for name in [
            FORGERY.to_owned(),
            format!("{}{FORGERY}", "\n48 <10>1 - evil exoscope - finding - {}".repeat(400)),
        ] {
            let guest = empty(&name)?;
            let record = served.expect(json!({"kind": "uncovered", "vm": name}))?;
            let in_syslog = next_of("uncovered", || Ok(from_syslog(&rsyslog)?.1))?;
            assert!(
                in_syslog == record
                    || in_syslog["truncated"] == true
                        && name.starts_with(in_syslog["vm"].as_str().unwrap())
            );
            let (subject, in_stream) = stream.take()?;
            assert!(
                in_stream == record
                    && subject.split('.').count() == 5
                    && subject.ends_with(".uncovered"),
                "{subject}"
            );
            fs::write(served.path("page"), served.page()?)?;
            let checked = Outcome::of(
                servers::promtool()?
                    .args(["check", "metrics"])
                    .stdin(fs::File::open(served.path("page"))?),
            );
            assert!(checked.status == Some(0) && served.metric("forged").is_err(), "{checked:?}");
            assert!(!served.run("history").stdout.contains(['\x1b', '\r', '\u{202e}']));
            if name == FORGERY {
                let seen = served.run("top --fleet --json").clean_rows().remove(0);
                assert_eq!(
                    json!([seen["host"], seen["vm"], seen["state"]]),
                    json!(["hv.lab", name, "uncovered"])
                );
                served.show("top --fleet")?.wait_for(&[
                    "hv.lab",
                    r"a.b * >\n<10>1",
                    "Not covered: ",
                ])?;
                eventually("a retry", || {
                    Ok((served.metric("guest_failures_total")? > 1.0).then_some(()))
                })?;
                assert_eq!(served.of_kind("uncovered").len(), 1);
            }
            drop(guest);
            assert_eq!(stream.take()?.1["kind"], "detached");
        }

        nats.stop()?;
        rsyslog.stop()?;
        hook.status.store(503, Ordering::SeqCst);
        let failed = served.run("test-sinks");
        failed.assert_error("3 of 5 sinks");
        served.run("test-sinks --spool 600").stdout.contains("spooled").then_some(()).unwrap();
        eventually("three sinks fail", || {
            Ok((served.metric("sink_failing")? == 3.0).then_some(()))
        })?;
        let mut log = served.stderr.until(|line| line.contains("the sink webhook fails"))?;
        served.signal(rustix::process::Signal::KILL)?;
        log.extend(served.end()?.1);
        nats.start()?;
        rsyslog.start()?;
        hook.status.store(204, Ordering::SeqCst);
        served.start_again()?;

        let history = served.run("history --json").clean_rows();
        let id = |record: &Value| record["record_id"].as_str().unwrap().to_owned();
        let all: HashSet<String> =
            history.iter().filter(|record| record["kind"] == "finding").map(id).collect();
        assert_eq!(all.len(), 600);
        let mut stream = Consumer::new(&nats, SECRET, "EXOSCOPE")?;
        let takers: [&mut dyn FnMut() -> Result<Value>; 3] =
            [&mut || Ok(stream.take()?.1), &mut || Ok(from_syslog(&rsyslog)?.1), &mut || {
                Ok(hook.take()?.1)
            }];
        for take in takers {
            let mut missing = all.clone();
            while !missing.is_empty() {
                missing.remove(&id(&take()?));
            }
        }
        let file = fs::read_to_string(served.path("records"))?;
        assert!(all.iter().all(|id| file.contains(id)));
        assert!(!format!("{log:?}{failed:?}{history:?}{}", served.page()?).contains(SECRET));

        // A record that the server will never take does not hold up the next.
        eventually("the spool is empty", || {
            Ok((served.metric("sink_waiting")? == 0.0).then_some(()))
        })?;
        hook.status.store(413, Ordering::SeqCst);
        served.run("test-sinks --spool 1");
        served.expect(json!({"kind": "dropped", "sink": "webhook"}))?;

        write_config(
            &served.path(""),
            &format!("host = 'hv.lab'\n[[sink.syslog]]\naddress = 'udp://{}'", rsyslog.address),
        )?;
        assert_eq!(served.run("test-sinks").status, Some(0));
        while from_syslog(&rsyslog)?.0["inputname"] != "imudp" {}
        Ok(())
    })
}

#[test]
fn a_full_disk_loses_nothing_silently() -> Result {
    alone(|| {
        let folder = tempfile::tempdir()?;
        let disk = folder.path().join("state");
        fs::create_dir(&disk)?;
        let mount = |options: &str| {
            Command::new("mount").args(["-t", "tmpfs", "-o", options, "lab"]).arg(&disk).status()
        };
        assert!(mount("size=1m")?.success());
        let mut served = Served::start_in(
            folder,
            "[[sink.jsonl]]\nname = 'dead'\npath = '/dev/full'\nrecords = 'findings'",
        )?;
        served.run("test-sinks --spool 60000");
        served.stderr.until(|line| line.contains("the history cannot be written"))?;
        let counted = |served: &Served, sink: &str| -> Result<f64> {
            let series = ["waiting_records", "dropped_records_total", "delivered_records_total"];
            series.iter().map(|name| served.metric(&format!("sink_{name}{{sink=\"{sink}\""))).sum()
        };
        assert_eq!(counted(&served, "dead")?, 60_000.0);
        served.expect(json!({"kind": "dropped", "sink": "dead"}))?;
        served.expect(json!({"kind": "dropped", "of": "history"}))?;
        assert!(
            served.of_kind("finding").len() > 30_000,
            "a sink that works still gets what memory holds"
        );

        assert!(mount("remount,size=200m")?.success());
        served.stderr.until(|line| line.contains("the history can be written again"))?;
        let stored = served.run("history --findings --json").stdout.lines().count() as f64;
        assert_eq!(stored + served.metric(r#"sink_dropped_records_total{sink="dead""#)?, 60_000.0);
        served.kill()?;
        assert!(Command::new("umount").arg(&disk).status()?.success());
        Ok(())
    })
}

#[test]
fn no_request_harms_the_metrics_and_a_reload_can_take_their_port_over() -> Result {
    alone(|| {
        let mut served = Served::start("")?;
        let mut clients = Vec::new();
        for request in [
            "GET /metrics HTTP/1.1\r\nContent-Length: 900000000000000\r\n\r\n",
            "GET /me",
            &"x".repeat(9000),
        ] {
            clients.push(TcpStream::connect(&served.metrics)?);
            clients.last().unwrap().write_all(request.as_bytes())?;
        }
        assert_eq!(served.metric("info")?, 1.0);
        fs::write(
            served.path("exoscope.toml"),
            format!("state = 'state'\nmetrics = '{}'", served.metrics),
        )?;
        served.signal(rustix::process::Signal::HUP)?;
        served.next("reloaded")?;
        assert_eq!(served.metric("reload_failing")?, 0.0);
        Ok(())
    })
}

#[test]
fn a_port_that_is_taken_keeps_no_guest_from_being_watched() -> Result {
    alone(|| {
        let (folder, squatter) = (tempfile::tempdir()?, TcpListener::bind("127.0.0.1:0")?);
        let (config, address) = (folder.path().join("exoscope.toml"), squatter.local_addr()?);
        fs::write(&config, format!("state = 'state'\nmetrics = '{address}'"))?;
        let mut watching = Watching::start(&["--config"], &config)?;
        watching.stderr.until(|line| line.contains("cannot serve metrics"))?;
        let machine = Machine { qemu_arguments: vec!["-S".into()], ..Machine::new(Kernel::V6_12) };
        let _unstarted = machine.start()?;
        watching.next("paused")?;
        drop(squatter);
        let served = Served { folder, watching, metrics: address.to_string() };
        assert_eq!(eventually("the metrics", || Ok(served.metric("guest_covered").ok()))?, 0.0);
        Ok(())
    })
}

#[test]
fn the_alerts_pass_promtool_and_fire_when_they_should() -> Result {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../packaging");
    for words in [["check", "rules", "alerts.yml"], ["test", "rules", "alerts-test.yml"]] {
        let outcome = Outcome::of(servers::promtool()?.args(words).current_dir(folder));
        assert!(
            outcome.status == Some(0) && outcome.stdout.contains("SUCCESS"),
            "{}{}",
            outcome.stdout,
            outcome.stderr
        );
    }
    Ok(())
}
