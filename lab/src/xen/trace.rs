//! Xen's own record of each time that it put a vCPU to sleep, which is how it pauses one.

use anyhow::{Context, Result, ensure};

use super::{Dom0, Job};
use crate::Lines;

/// `TRC_SCHED_VERBOSE`, and in it `TRC_SCHED_SLEEP`, whose first datum is the domain.
const CLASS: u32 = 0x0002_8000;
const SLEEP: u32 = 0x0002_8003;
const LOST_RECORDS: u32 = 0x0001_f001;
const FILE: &str = "/tmp/trace";

/// `xentrace`, running.
pub struct Trace<'a> {
    dom0: &'a Dom0,
    job: Job<'a>,
    output: Lines,
}

impl Dom0 {
    /// Starts to trace the scheduler.
    pub fn trace(&self) -> Result<Trace<'_>> {
        self.run(&format!("rm -f {FILE}"))?;
        let (job, output) = self.spawn(&format!("xentrace -D -S 512 -e {CLASS:#x} {FILE}"))?;
        self.run(&format!("until [ -s {FILE} ]; do sleep 0.1; done"))?;
        Ok(Trace { dom0: self, job, output })
    }
}

impl Trace<'_> {
    /// Ends the trace, and returns the id of the domain in each pause of a vCPU.
    pub fn pauses(self) -> Result<Vec<u32>> {
        self.job.signal("INT")?;
        self.output.until(|line| line == "@@exit 0")?;
        let text = self.dom0.run(&format!("xxd -p -c 4096 {FILE}"))?.replace('\n', "");
        let word =
            |digits: &[u8]| Ok(u32::from_str_radix(str::from_utf8(digits)?, 16)?.swap_bytes());
        let words = text.as_bytes().chunks(8).map(word).collect::<Result<Vec<u32>>>()?;
        let (mut rest, mut pauses) = (&words[..], Vec::new());
        while let [header, ..] = *rest {
            // A record is a header, a timestamp if its top bit says so, and up to seven data.
            let (event, data, start) = (
                header & 0x0fff_ffff,
                (header >> 28 & 7) as usize,
                1 + 2 * (header >> 31) as usize,
            );
            ensure!(event != LOST_RECORDS, "xentrace lost records");
            if event == SLEEP {
                pauses.push(rest[start]);
            }
            rest = rest.get(start + data..).context("the trace is cut off")?;
        }
        Ok(pauses)
    }
}
