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
const REBOOT_TIME: Duration = Duration::from_secs(40);
const REBOOT_LIMIT: Duration = Duration::from_secs(10 * 60);
/// A monitor is stale once it has listed the guest, and missed the new process, this often in a row.
const MISSES: u32 = 3;
const SILENCE: Duration = Duration::from_secs(60);

impl Study<'_> {
    fn in_runs(&self, time: Duration) -> f64 {
        time.div_duration_f64(self.setting.options.run_time.max(Duration::from_secs(1)))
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

    pub(super) fn reboot_left(&self) -> f64 {
        if self.unrebooted().is_empty() { 0.0 } else { self.in_runs(REBOOT_TIME) }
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

    /// One reboot serves all the monitors.
    pub(super) fn probe_reboot(&mut self) -> Step {
        let modes = self.unrebooted();
        let Some(command) = self.setting.options.reboot.as_ref().filter(|_| !modes.is_empty())
        else {
            return Ok(());
        };
        self.begin("rebooting the guest", self.reboot_left())?;
        let answers = self.or_skip("the reboot", through_reboot(self.setting, command, &modes))?;
        for (mode, answer) in modes.iter().zip(answers.into_iter().flatten()) {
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

fn through_reboot(setting: Setting<'_>, command: &str, modes: &[Mode]) -> Step<Vec<AfterReboot>> {
    let mut watchers =
        modes.iter().map(|mode| Watcher::start(setting, mode)).collect::<Step<Vec<_>>>()?;
    reboot(setting, command)?;
    let allowed_misses = |mode: &Mode| match mode {
        Mode::Flush(period) | Mode::Watch(Some(period)) => {
            MISSES + period.min(&SILENCE).div_duration_f64(LONG_LIFE_TIME).ceil() as u32
        }
        _ => MISSES,
    };
    let mut misses = vec![0; modes.len()];
    let mut answers = vec![None; modes.len()];
    let mut heard_at = Instant::now();
    while answers.contains(&None) && heard_at.elapsed() < SILENCE {
        watchers.iter_mut().try_for_each(|watcher| watcher.read().map(drop))?;
        let started = setting.numbers_from(LONG_LIFE, LIMIT)?;
        for (index, watcher) in watchers.iter_mut().enumerate() {
            let reading = watcher.read()?;
            if started.iter().any(|pid| reading.appeared.contains(pid)) {
                answers[index] = Some(AfterReboot::Fresh);
            } else if answers[index].is_none() && reading.tally.lists > 0 {
                (misses[index], heard_at) = (misses[index] + 1, Instant::now());
                answers[index] =
                    (misses[index] >= allowed_misses(&modes[index])).then_some(AfterReboot::Stale);
            }
        }
    }
    Ok(answers.into_iter().map(|answer| answer.unwrap_or(AfterReboot::Silent)).collect())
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
