//! The study's end of a monitor's process.

use std::process::Command;
use std::time::{Duration, Instant};

use super::{Setting, Step, Stop};
use crate::Mode;
use crate::job::{Happening, Job};
use crate::monitor::{Reading, Tally};

/// Longer than a monitor with the longest interval takes to settle.
const PATIENCE: Duration = Duration::from_secs(200);

/// A monitor that has settled. Dropping it waits until the monitor has let go of the guest.
pub(super) struct Watcher<'a> {
    setting: Setting<'a>,
    job: Job,
}

impl<'a> Watcher<'a> {
    pub fn start(setting: Setting<'a>, mode: &Mode) -> Step<Self> {
        let (program, arguments) =
            setting.options.monitor_command.split_first().expect("it names a program");
        let mut command = Command::new(program);
        command.args(arguments).arg(serde_json::to_string(mode).expect("a mode is plain data"));
        let job = Job::start(command.arg(&setting.guest.target))
            .map_err(|error| failed(&error.to_string()))?;
        let mut watcher = Self { setting, job };
        watcher.receive()?.trouble.map_or(Ok(watcher), |cause| Err(failed(&cause)))
    }

    /// All since the last reading.
    pub fn read(&mut self) -> Step<Reading> {
        self.job.send_line();
        self.receive()
    }

    /// The same, unless the monitor has failed meanwhile, and so has cost less than it should.
    pub fn read_sound(&mut self) -> Step<(Tally, Vec<u32>)> {
        let Reading { tally, appeared, trouble } = self.read()?;
        trouble.map_or(Ok((tally, appeared)), |cause| Err(failed(&cause)))
    }

    fn receive(&mut self) -> Step<Reading> {
        match self.setting.wait_for(&mut self.job, Instant::now() + PATIENCE)? {
            Happening::Line(_, line) => {
                serde_json::from_str(&line).map_err(|error| failed(&error.to_string()))
            }
            Happening::Ended(_, status) => Err(failed(&self.job.epitaph(status))),
            Happening::Nothing => Err(failed("it does not answer")),
        }
    }
}

impl Drop for Watcher<'_> {
    fn drop(&mut self) {
        self.job.close_input();
        self.job.wait(PATIENCE);
    }
}

fn failed(cause: &str) -> Stop {
    Stop::Failed(format!("the monitor failed: {cause}"))
}
