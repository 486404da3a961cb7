//! How often a guest is looked at, as one number says: its stretch.
//!
//! At 1 everything runs at full pace. As it grows, each check slows until it reaches its longest delay.
//! At [`Tempo::slowest`] all have, and beyond that those delays are broken.

use std::time::Duration;

use exoscope::CheckName;
use exoscope_detect::usual_period;

use crate::config::{SPREAD_CHECKS, Settings};

/// The share of a delay that a period may take. The rest is for jitter, and to confirm a finding.
const PERIOD_SHARE: f64 = 0.72;
/// A check that reads a little in each sweep needs a sweep well within its delay.
const SPREAD_SHARE: f64 = 0.1;
/// An interval of zero can be stretched as if it were this.
const LEAST_INTERVAL: Duration = Duration::from_millis(1);

#[derive(Clone, Debug)]
pub(crate) struct Tempo {
    interval: Duration,
    period: Duration,
    longest_interval: Duration,
    longest_periods: Vec<(CheckName, Duration)>,
    pub slowest: f64,
}

impl Tempo {
    pub fn new(settings: &Settings) -> Self {
        let interval = settings.interval;
        let period = usual_period(interval).max(interval);
        let part = |delay: Duration, share| delay.mul_f64(share).max(interval);
        let longest_periods = Vec::from_iter(
            settings.delays().map(|(check, delay)| (check, part(delay, PERIOD_SHARE))),
        );
        let share =
            |check| if SPREAD_CHECKS.contains(&check) { SPREAD_SHARE } else { PERIOD_SHARE };
        let longest_interval =
            settings.delays().map(|(check, delay)| part(delay, share(check))).min();
        let longest_interval = longest_interval.unwrap_or(period);
        let ratio = |longest: Duration, fastest: Duration| {
            longest.div_duration_f64(fastest.max(LEAST_INTERVAL))
        };
        let ratios = longest_periods.iter().map(|&(_, longest)| ratio(longest, period));
        let slowest = ratios.fold(ratio(longest_interval, interval), f64::max).max(1.0);
        Self { interval, period, longest_interval, longest_periods, slowest }
    }

    /// By how many times the longest delays are broken: 1 if they are not.
    pub fn overload(&self, stretch: f64) -> f64 {
        (stretch / self.slowest).max(1.0)
    }

    pub fn interval(&self, stretch: f64) -> Duration {
        self.stretched(self.interval, self.longest_interval, stretch)
    }

    pub fn period(&self, check: CheckName, stretch: f64) -> Duration {
        let longest = self.longest_periods.iter().find(|entry| entry.0 == check);
        self.stretched(self.period, longest.map_or(self.period, |entry| entry.1), stretch)
    }

    /// The longest delay of each check. A longer interval than was promised is taken as meant.
    pub fn promises(&self) -> impl Iterator<Item = (CheckName, Duration)> {
        self.longest_periods.iter().map(|&(check, period)| (check, period.div_f64(PERIOD_SHARE)))
    }

    fn stretched(&self, fastest: Duration, longest: Duration, stretch: f64) -> Duration {
        let time = fastest + fastest.max(LEAST_INTERVAL).mul_f64(stretch - 1.0);
        time.min(longest).mul_f64(self.overload(stretch))
    }
}
