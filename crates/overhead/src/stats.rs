//! Paired ratios, and their confidence intervals.
//!
//! A sample is the logarithm of one run's cost over that of its pair. So a slowdown and a speed-up
//! of the same factor weigh the same, and a drift that both runs share falls out.

use statrs::distribution::{ContinuousCDF, StudentsT};

const CONFIDENCE: f64 = 0.95;

/// How much more one condition costs than another, in percent.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Effect {
    /// The geometric mean of the ratios.
    pub percent: f64,
    /// The 95% interval of that mean, if there are enough pairs.
    pub interval: Option<[f64; 2]>,
    /// How many pairs it rests on.
    pub pairs: usize,
}

impl Effect {
    /// Each group counts the same, whatever its size, and may have a variance of its own. The
    /// interval is Student's, with Welch and Satterthwaite's degrees of freedom.
    pub(crate) fn of(groups: &[Vec<f64>]) -> Option<Self> {
        let groups: Vec<&Vec<f64>> = groups.iter().filter(|group| !group.is_empty()).collect();
        let weight = 1.0 / groups.len() as f64;
        let (mut mean, mut variance, mut spread) = (0.0, 0.0, 0.0);
        for group in &groups {
            let count = group.len() as f64;
            let own = group.iter().sum::<f64>() / count;
            let squares: f64 = group.iter().map(|sample| (sample - own).powi(2)).sum();
            let share = weight * weight * squares / (count - 1.0) / count;
            mean += weight * own;
            variance += share;
            spread += share * share / (count - 1.0);
        }
        let percent = |log: f64| 100.0 * log.exp_m1();
        let half = match StudentsT::new(0.0, 1.0, variance * variance / spread) {
            _ if groups.iter().any(|group| group.len() < 2) => None,
            Ok(student) => Some(student.inverse_cdf((1.0 + CONFIDENCE) / 2.0) * variance.sqrt()),
            // Every sample is the same.
            Err(_) => Some(0.0),
        };
        (!groups.is_empty()).then(|| Self {
            percent: percent(mean),
            interval: half.map(|half| [percent(mean - half), percent(mean + half)]),
            pairs: groups.iter().map(|group| group.len()).sum(),
        })
    }

    /// Whether noise could be all that it is: its interval holds zero, or it lies in the interval
    /// that no monitor has against no monitor.
    pub(crate) fn is_within(&self, noise: Option<&Self>) -> bool {
        let holds = |interval: Option<[f64; 2]>, value| {
            interval.map(|[low, high]| (low..=high).contains(&value))
        };
        holds(self.interval, 0.0) != Some(false)
            || holds(noise.and_then(|noise| noise.interval), self.percent) == Some(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn logs(ratios: &[f64]) -> Vec<f64> {
        ratios.iter().map(|ratio| ratio.ln()).collect()
    }

    #[test]
    fn an_interval_is_students() {
        // The mean is 0.3 and its error 0.1581 / √5. The tables give 2.776 for 4 degrees of freedom.
        let effect = Effect::of(&[vec![0.1, 0.2, 0.3, 0.4, 0.5]]).unwrap();
        let [low, high] = effect.interval.unwrap().map(|percent| (percent / 100.0).ln_1p());
        assert!((low - 0.1037).abs() < 1e-4 && (high - 0.4963).abs() < 1e-4, "{effect:?}");
    }

    #[test]
    fn one_pair_has_no_interval_and_equal_pairs_an_empty_one() {
        let one = Effect::of(&[logs(&[2.0]), Vec::new()]).unwrap();
        assert_eq!((one.percent.round(), one.interval, one.is_within(None)), (100.0, None, true));
        let equal = Effect::of(&[vec![1.0; 4]]).unwrap();
        assert_eq!((equal.interval, equal.is_within(None)), (Some([equal.percent; 2]), false));
        assert_eq!(Effect::of(&[Vec::new()]), None);
    }

    #[test]
    fn an_effect_that_the_control_spans_is_noise() {
        let effect = Effect::of(&[logs(&[1.02, 1.021, 1.019])]).unwrap();
        let control = Effect::of(&[logs(&[0.98, 1.0, 1.03])]).unwrap();
        assert_eq!((effect.is_within(None), effect.is_within(Some(&control))), (false, true));
    }

    #[test]
    fn nineteen_intervals_in_twenty_hold_the_truth_under_uneven_noise_with_spikes() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut run = |scale: f64| {
            let noise: f64 = (0..12).map(|_| random.f64() - 0.5).sum();
            scale * noise + if random.u8(..20) == 0 { 0.5 } else { 0.0 }
        };
        let holds = |_: &u32| {
            let groups = [(0.02, 6), (0.1, 6), (0.3, 4)].map(|(scale, pairs)| {
                (0..pairs).map(|_| 1.1_f64.ln() + run(scale) - run(scale)).collect()
            });
            let [low, high] = Effect::of(&groups).unwrap().interval.unwrap();
            (low..high).contains(&10.0)
        };
        let held = (0..2000).filter(holds).count();
        assert!((1860..=1950).contains(&held), "{held}");
    }
}
