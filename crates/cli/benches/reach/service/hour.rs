//! An hour in which everything that could leak happens over and over.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use exoscope_lab::servers::Server;
use exoscope_lab::{Guest, Kernel, Machine, Ram};
use rustix::process::{Pid, Signal, kill_process};

use super::Running;
use crate::measure::{note, report, run_quietly};

const ROUNDS: u32 = 360;
const ROUND: Duration = Duration::from_secs(10);
/// What an allocator may come to hold back, in MiB.
const SLACK: f64 = 1.0;

pub fn an_hour() -> Result<()> {
    let mut nats = Server::nats("127.0.0.1", "lab")?;
    let settings = format!(
        "[history]\nsize = '1M'\n[[response]]\nseverity = 'high'\nrun = ['/bin/true']
        [[sink.nats]]\nservers = ['{}']\ntoken = 'lab'\nrecords = 'all'",
        nats.address
    );
    let service = Running::service(&["env"], &settings, &[])?;
    let metrics = service.metrics_address()?;
    let boot = |ram| Machine { ram, ..Machine::new(Kernel::V6_12) }.boot();
    let mut guests: [Guest; 3] = [boot(Ram::File)?, boot(Ram::Private)?, boot(Ram::Private)?];
    let (began, mut samples) = (Instant::now(), Vec::new());
    for round in 1..=ROUNDS {
        let (module, helper) = if round % 2 == 1 {
            ("insmod /modules/dummy.ko", "/tmp/inert")
        } else {
            ("rmmod dummy", "/sbin/modprobe")
        };
        for guest in &guests[..2] {
            guest.run(&format!("{module}; echo {helper} >/proc/sys/kernel/modprobe; killall idle; workload idle 10 idle"))?;
        }
        let mut scrape = TcpStream::connect(&metrics)?;
        scrape.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
        scrape.read_to_end(&mut Vec::new())?;
        run_quietly(&mut service.command("top --json"));
        match round % 30 {
            1 => guests[2] = boot(Ram::Private)?,
            8 => guests[2].reboot()?,
            14 => drop(nats.stop()?),
            16 => nats.start()?,
            20 => kill_process(Pid::from_child(&service.process), Signal::HUP)?,
            _ => {}
        }
        sleep((began + ROUND * round).saturating_duration_since(Instant::now()));
        let descriptors: usize =
            service.processes()?.iter().filter_map(|process| process.fd_count().ok()).sum();
        samples.push([service.heap()?, descriptors as f64]);
    }
    let history = String::from_utf8(service.command("history --json").output()?.stdout)?;
    ensure!(
        history.lines().rev().take(200).any(|line| line.contains(r#""kind":"finding""#)),
        "it no longer finds anything"
    );
    for (part, name, slack) in [(0, "MiB of heap", SLACK), (1, "descriptors", 0.0)] {
        let median = |sixth: &[[f64; 2]]| {
            let mut values = Vec::from_iter(sixth.iter().map(|sample| sample[part]));
            values.sort_by(f64::total_cmp);
            values[values.len() / 2]
        };
        let medians = Vec::from_iter(samples.chunks(samples.len() / 6).map(median));
        report(
            &format!("{name}, in each ten minutes"),
            &format!("{medians:.1?}"),
            "no growth",
            medians[5] <= medians[1] + slack,
        );
    }
    note("records that the history has kept", &history.lines().count().to_string());
    Ok(())
}
