//! What each monitor sees: processes of a short life, and the guest after a reboot.

use std::time::{Duration, Instant};

use super::watcher::Watcher;
use super::{Setting, Step, Stop, Study};
use crate::Mode;
use crate::error::quoted;
use crate::job::Job;
use crate::journal::{AfterReboot, Record};

/// Starts forty processes in turn, and prints their pids.
const SHORT_LIVES: &str = "for _ in 1 2 3 4 5 6 7 8 9 10; do for life in 0.01 0.03 0.1 0.3; do
sleep $life & echo $!; wait; done; done";
const SHORT_LIVES_TIME: Duration = Duration::from_secs(5);
/// Starts one that even a list each second must see.
const LONG_LIFE: &str = "sleep 2.5 & echo $!; wait";
const LONG_LIFE_TIME: Duration = Duration::from_millis(2500);
/// A monitor's last list of them may still be on its way.
const STRAGGLING: Duration = Duration::from_millis(200);
const LIMIT: Duration = Duration::from_secs(60);

const BOOT_ID: &str = "cat /proc/sys/kernel/random/boot_id";
const ASKING_LIMIT: Duration = Duration::from_secs(10);
const REBOOT_TIME: Duration = Duration::from_secs(20);
const REBOOT_LIMIT: Duration = Duration::from_secs(10 * 60);
/// A monitor is stale once it has listed the guest, and missed the new process, this often in a row.
const MISSES: u32 = 3;
const SILENCE: Duration = Duration::from_secs(60);

impl Study<'_> {
    fn in_runs(&self, time: Duration) -> f64 {
        time.div_duration_f64(self.setting.options.run_time + Duration::from_secs(1))
    }

    fn unprobed(&self) -> Vec<Mode> {
        let is_possible = self.setting.options.via.is_some();
        self.modes_without(
            |record, name| matches!(record, Record::Probe { mode, .. } if mode == name),
        )
        .into_iter()
        .filter(|_| is_possible)
        .collect()
    }

    fn unrebooted(&self) -> Vec<Mode> {
        let is_possible = self.setting.options.reboot.is_some();
        self.modes_without(
            |record, name| matches!(record, Record::Reboot { mode, .. } if mode == name),
        )
        .into_iter()
        .filter(|_| is_possible)
        .collect()
    }

    pub(super) fn probes_left(&self) -> f64 {
        self.unprobed().len() as f64 * self.in_runs(SHORT_LIVES_TIME)
    }

    pub(super) fn reboots_left(&self) -> f64 {
        self.unrebooted().len() as f64 * self.in_runs(REBOOT_TIME)
    }

    pub(super) fn probe_short_lives(&mut self) -> Step {
        for mode in self.unprobed() {
            let what = format!("the count of short-lived processes under {}", quoted(&mode.name()));
            self.begin(&what, self.in_runs(SHORT_LIVES_TIME))?;
            if let Some(record) = self.or_skip(&what, short_lives(self.setting, &mode))? {
                self.journal.add(record)?;
            }
        }
        Ok(())
    }

    /// Each monitor gets a reboot of its own. On Xen, the pages that one keeps mapped would stay
    /// there for the others to read.
    pub(super) fn probe_reboots(&mut self) -> Step {
        let Some(command) = &self.setting.options.reboot else { return Ok(()) };
        for mode in self.unrebooted() {
            let what = format!("the reboot under {}", quoted(&mode.name()));
            self.begin(&what, self.in_runs(REBOOT_TIME))?;
            // After one that failed, the guest's state is not known.
            let Some(answer) = self.or_skip(&what, through_reboot(self.setting, command, &mode))?
            else {
                break;
            };
            self.journal.add(Record::Reboot { mode: mode.name(), answer })?;
        }
        Ok(())
    }
}

fn short_lives(setting: Setting<'_>, mode: &Mode) -> Step<Record> {
    let mut watcher = Watcher::start(setting, mode)?;
    let started = setting.numbers_from(SHORT_LIVES, LIMIT)?;
    setting.rest(STRAGGLING)?;
    let (_, appeared) = watcher.read_sound()?;
    let seen = started.iter().filter(|pid| appeared.contains(pid)).count();
    Ok(Record::Probe { mode: mode.name(), started: started.len(), seen })
}

fn through_reboot(setting: Setting<'_>, command: &str, mode: &Mode) -> Step<AfterReboot> {
    let mut watcher = Watcher::start(setting, mode)?;
    reboot(setting, command)?;
    let mut misses_left = MISSES + mode.period().div_duration_f64(LONG_LIFE_TIME) as u32;
    let mut heard_at = Instant::now();
    while misses_left > 0 {
        watcher.read()?;
        let started = setting.numbers_from(LONG_LIFE, LIMIT)?;
        let reading = watcher.read()?;
        if started.iter().any(|pid| reading.appeared.contains(pid)) {
            return Ok(AfterReboot::Fresh);
        } else if reading.tally.lists > 0 {
            (misses_left, heard_at) = (misses_left - 1, Instant::now());
        } else if heard_at.elapsed() >= SILENCE + mode.period() {
            return Ok(AfterReboot::Silent);
        }
    }
    Ok(AfterReboot::Stale)
}

/// Waits until the guest answers as another boot. The command may fail as its connection goes.
fn reboot(setting: Setting<'_>, command: &str) -> Step {
    let boot_id = || {
        let mut id = String::new();
        setting.start(BOOT_ID, ASKING_LIMIT)?.finish(|line| id = line).map(|_| id)
    };
    let (before, start) = (boot_id()?, Instant::now());
    let mut job = Job::shell(command).map_err(|error| Stop::Failed(error.to_string()))?;
    job.close_input();
    while start.elapsed() < REBOOT_LIMIT {
        let status = job.wait(Duration::from_millis(100));
        let failure = status.filter(|status| !status.success()).map(|status| job.epitaph(status));
        setting.rest(Duration::from_secs(1))?;
        match (boot_id(), &failure) {
            (Ok(id), _) if id != before => return Ok(()),
            (Ok(_), Some(cause)) if start.elapsed() >= SILENCE => {
                return Err(Stop::Failed(cause.clone()));
            }
            (Ok(_) | Err(Stop::Failed(_)), _) => {}
            (Err(stop), _) => return Err(stop),
        }
    }
    Err(Stop::Failed(format!("the guest did not answer as a new boot within {REBOOT_LIMIT:?}")))
}
