//! Xen's own record of each VM exit, or of each time that it put a vCPU to sleep to pause it.

use anyhow::{Context, Result, ensure};

use super::{Dom0, Job};
use crate::Lines;

/// `TRC_SCHED_VERBOSE`, and in it `TRC_SCHED_SLEEP`, whose first datum is the domain.
const SCHEDULER: u32 = 0x0002_8000;
const SLEEP: u32 = 0x0002_8003;
/// `TRC_HVM`. In it `TRC_HVM_VMEXIT64` has the reason and the address, and the record of an exit's
/// handler follows.
const GUESTS: u32 = 0x0008_f000;
const EXIT: u32 = 0x0008_1102;
const HYPERCALL: u32 = 0x0008_2012;
const MSR_WRITE: u32 = 0x0008_200d;
const EXCEPTION: u32 = 0x0008_2023;
const LOST_RECORDS: u32 = 0x0001_f001;
const FILE: &str = "/tmp/trace";

/// One VM exit of a 64-bit guest.
#[derive(Clone, Copy, Debug)]
pub struct Exit {
    /// The processor's number for it.
    pub reason: u32,
    /// Of the guest's instruction.
    pub address: u64,
    /// The number of the hypercall, the register that was written, or the exception.
    pub detail: Option<u32>,
}

/// `xentrace`, running.
pub struct Trace<'a> {
    dom0: &'a Dom0,
    job: Job<'a>,
    output: Lines,
}

impl Dom0 {
    /// Starts to trace the scheduler.
    pub fn trace(&self) -> Result<Trace<'_>> {
        self.trace_class(SCHEDULER)
    }

    /// Starts to trace the exits of all guests.
    pub fn trace_exits(&self) -> Result<Trace<'_>> {
        self.trace_class(GUESTS)
    }

    fn trace_class(&self, class: u32) -> Result<Trace<'_>> {
        self.run(&format!("rm -f {FILE}"))?;
        let (job, output) = self.spawn(&format!("xentrace -D -S 512 -e {class:#x} {FILE}"))?;
        self.run(&format!("until [ -s {FILE} ]; do sleep 0.1; done"))?;
        Ok(Trace { dom0: self, job, output })
    }
}

impl Trace<'_> {
    /// Ends the trace, and returns the id of the domain in each pause of a vCPU.
    pub fn pauses(self) -> Result<Vec<u32>> {
        let records = self.records()?.into_iter();
        Ok(records.filter(|(event, _)| *event == SLEEP).map(|(_, data)| data[0]).collect())
    }

    /// Ends the trace, and returns the exits in order.
    pub fn exits(self) -> Result<Vec<Exit>> {
        let mut exits = Vec::<Exit>::new();
        for (event, data) in self.records()? {
            match (event, &data[..], exits.last_mut()) {
                (EXIT, &[reason, low, high], _) => {
                    let address = u64::from(high) << 32 | u64::from(low);
                    exits.push(Exit { reason, address, detail: None });
                }
                (HYPERCALL | MSR_WRITE | EXCEPTION, &[number, ..], Some(exit)) => {
                    exit.detail = Some(number)
                }
                _ => {}
            }
        }
        Ok(exits)
    }

    /// Each event with its data.
    fn records(self) -> Result<Vec<(u32, Vec<u32>)>> {
        self.job.signal("INT")?;
        self.output.until(|line| line == "@@exit 0")?;
        let text = self.dom0.run(&format!("xxd -p -c 4096 {FILE}"))?.replace('\n', "");
        let word =
            |digits: &[u8]| Ok(u32::from_str_radix(str::from_utf8(digits)?, 16)?.swap_bytes());
        let words = text.as_bytes().chunks(8).map(word).collect::<Result<Vec<u32>>>()?;
        let (mut rest, mut records) = (&words[..], Vec::new());
        while let [header, ..] = *rest {
            // A record is a header, a timestamp if its top bit says so, and up to seven data.
            let (event, data, start) = (
                header & 0x0fff_ffff,
                (header >> 28 & 7) as usize,
                1 + 2 * (header >> 31) as usize,
            );
            ensure!(event != LOST_RECORDS, "xentrace lost records");
            let data = rest.get(start..start + data).context("the trace is cut off")?;
            records.push((event, data.to_vec()));
            rest = &rest[start + data.len()..];
        }
        Ok(records)
    }
}
