//! Shares the host's budget out among its guests, and steers each one's stretch to its share.
//!
//! First every guest gets what its longest delays cost, as far as that goes round. What is left is shared
//! by weight. No model of costs is needed: a guest that has used more than its share is slowed until it
//! has not, so in the long run the sum is the budget.

/// How many idle guests' shares one guest may take for its longest delays. Past that it breaks them, and
/// the others keep theirs.
const PROMISE_WEIGHT: f64 = 32.0;
/// A stretch changes by the factor e once a guest is off its share by this many seconds' worth, or by
/// more as its checks come more seldom...
const REACTION: f64 = 4.0;
/// ...and by this many seconds of a core, which is more than one run of its checks takes.
const LUMP: f64 = 0.008;
/// The same two for all slowed guests together. Their lumps even out, so their sum can be steered faster.
const JOINT_REACTION: f64 = 10.0;
const JOINT_LUMP: f64 = 0.1;
/// The seconds over which usage is averaged.
const MEMORY: f64 = 15.0;
/// Even a guest far beyond its share is looked at now and then.
const MAX_OVERLOAD: f64 = 100.0;

/// How much a guest deserves, beyond its longest delays.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Attention {
    Idle = 1,
    /// A process, a module or a hook has just come or gone.
    Changed = 4,
    /// It has a finding that is open, or fresh.
    Suspect = 16,
}

#[derive(Clone, Debug)]
pub(crate) struct Account {
    pub stretch: f64,
    /// The stretch at which it just keeps its delays.
    pub slowest: f64,
    /// The share of a core that it has used of late.
    pub usage: f64,
    /// The seconds of a core that it has used since the last sharing.
    pub used: f64,
    attention: Attention,
    /// The seconds that `usage` is the average of.
    age: f64,
    /// The steps up that its delays forbade. It makes up for them before it may step down.
    owed: f64,
}

impl Account {
    pub fn new(slowest: f64) -> Self {
        let attention = Attention::Idle;
        Self { stretch: 1.0, slowest, usage: 0.0, used: 0.0, attention, age: 0.0, owed: 0.0 }
    }

    /// Changes its pace at once with what it deserves. One at full pace may have had more than it needs.
    pub fn attend(&mut self, attention: Attention) {
        let gain = f64::from(attention as u8)
            / f64::from(std::mem::replace(&mut self.attention, attention) as u8);
        if self.stretch > 1.0 && self.stretch <= self.slowest {
            self.stretch = (self.stretch / gain).clamp(1.0, self.slowest);
        }
    }

    /// What its longest delays cost, if that is known because they are all that it gets.
    pub fn floor(&self) -> f64 {
        if self.stretch >= self.slowest { self.usage * self.stretch / self.slowest } else { 0.0 }
    }

    /// What it may use, if an idle guest may use `unit`.
    fn allowance(&self, unit: f64) -> f64 {
        (f64::from(self.attention as u8) * unit).max(self.floor().min(PROMISE_WEIGHT * unit))
    }

    /// The seconds of a core that it has used beyond that, and how many of them count in one step.
    fn excess(&self, unit: f64, seconds: f64) -> (f64, f64) {
        let allowance = self.allowance(unit);
        (self.used - allowance * seconds, allowance * self.stretch.clamp(REACTION, MEMORY) + LUMP)
    }

    /// Multiplies its stretch by e to the power of `step`, as far as `limit`.
    fn step(&mut self, step: f64, limit: f64) {
        let paid = self.owed.min(-step).max(0.0);
        let wish = self.stretch * (step + paid).exp();
        self.stretch = wish.clamp(1.0, limit.max(1.0));
        self.owed = (self.owed - paid + (wish / self.stretch).ln().max(0.0)).min(1.0);
    }

    /// How much of its allowance it has a use for.
    fn claim(&self, unit: f64) -> f64 {
        if self.stretch > 1.0 { self.allowance(unit) } else { self.allowance(unit).min(self.usage) }
    }
}

/// Takes in what each has used in the last `seconds`, and sets each one's stretch.
pub(crate) fn share(accounts: &mut [&mut Account], available: Option<f64>, seconds: f64) {
    for account in accounts.iter_mut() {
        account.age = (account.age + seconds).min(MEMORY.max(seconds));
        account.usage += (account.used - account.usage * seconds) / account.age;
    }
    let Some(available) = available else {
        return accounts.iter_mut().for_each(|account| account.stretch = 1.0);
    };
    let (mut unit, mut too_much) = (0.0, available);
    for _ in 0..24 {
        let middle = f64::midpoint(unit, too_much);
        let fits = accounts.iter().map(|account| account.claim(middle)).sum::<f64>() <= available;
        *(if fits { &mut unit } else { &mut too_much }) = middle;
    }
    let joint = joint_excess(accounts, unit, seconds);
    for account in accounts {
        let (excess, most) = account.excess(unit, seconds);
        let step =
            (excess / most).clamp(-0.5, 1.0) + if account.stretch > 1.0 { joint } else { 0.0 };
        let may_break = account.floor() > PROMISE_WEIGHT * unit;
        let limit = account.slowest * if may_break { MAX_OVERLOAD } else { 1.0 };
        // Once it can keep its delays again, it gets there in steps, so that its usage keeps up.
        account.step(step, limit.max(account.stretch * 0.9));
    }
}

/// In a crowd each share is far less than a lump, and each guest alone would take minutes to find its pace.
fn joint_excess(accounts: &[&mut Account], unit: f64, seconds: f64) -> f64 {
    let (mut excess, mut allowed) = (0.0, 0.0);
    // One that cannot be slowed any more must not slow the others.
    for account in
        accounts.iter().filter(|it| it.stretch > 1.0 && it.stretch < it.slowest * MAX_OVERLOAD)
    {
        let (own, most) = account.excess(unit, seconds);
        (excess, allowed) = (excess + own.min(most), allowed + account.allowance(unit));
    }
    (excess / (allowed * JOINT_REACTION + JOINT_LUMP)).clamp(-0.1, 0.1)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SLOWEST: f64 = 28.0;

    fn play(guests: &[(f64, Attention)], budget: f64) -> Vec<(f64, f64)> {
        play_until(guests, budget, 600)
    }

    /// Gives each guest's usage and its greatest stretch in the second half. A guest's cost is that of its
    /// full pace, and comes in lumps.
    fn play_until(guests: &[(f64, Attention)], budget: f64, end: u32) -> Vec<(f64, f64)> {
        let mut random = fastrand::Rng::with_seed(1);
        let mut accounts = vec![Account::new(SLOWEST); guests.len()];
        let mut outcome = vec![(0.0, 0.0_f64); guests.len()];
        for second in 0..end {
            for ((account, &(cost, attention)), outcome) in
                accounts.iter_mut().zip(guests).zip(&mut outcome)
            {
                account.attend(attention);
                account.used = cost / account.stretch * if random.u8(..8) == 0 { 4.5 } else { 0.5 };
                if second >= end / 2 {
                    *outcome = (
                        outcome.0 + account.used / f64::from(end / 2),
                        outcome.1.max(account.stretch),
                    );
                }
            }
            share(&mut Vec::from_iter(&mut accounts), Some(budget), 1.0);
        }
        outcome
    }

    #[track_caller]
    fn assert_spends(outcome: &[(f64, f64)], budget: f64) {
        let total: f64 = outcome.iter().map(|guest| guest.0).sum();
        assert!((total / budget - 1.0).abs() < 0.08, "{total} of {budget}");
    }

    #[test]
    fn an_ample_budget_slows_nobody() {
        assert!(play(&[(0.008, Attention::Idle); 3], 0.2).iter().all(|guest| guest.1 == 1.0));
    }

    #[test]
    fn a_tight_budget_is_spent_by_weight_and_keeps_every_delay() {
        let mut guests = vec![(0.02, Attention::Idle); 20];
        (guests[0].1, guests[1].1) = (Attention::Suspect, Attention::Changed);
        let outcome = play(&guests, 0.04);
        assert_spends(&outcome, 0.04);
        assert!(
            outcome[0].0 > 2.0 * outcome[1].0 && outcome[1].0 > 2.0 * outcome[2].0,
            "{outcome:?}"
        );
        assert!(outcome.iter().all(|guest| guest.1 <= SLOWEST), "{outcome:?}");
    }

    #[test]
    fn a_costly_guest_breaks_its_own_delays_and_nobody_elses() {
        let mut guests = vec![(0.008, Attention::Idle); 40];
        guests[0] = (5.0, Attention::Suspect);
        let outcome = play(&guests, 0.05);
        assert_spends(&outcome, 0.05);
        assert!(
            outcome[0].1 > SLOWEST && outcome[1..].iter().all(|guest| guest.1 <= SLOWEST),
            "{outcome:?}"
        );
    }

    #[test]
    fn checks_that_come_seldom_keep_to_a_budget_near_their_cost() {
        const BUDGET: f64 = 0.044;
        const SELDOM: f64 = 21.6;
        for least_cost in [0.9, 1.0, 1.3].map(|ratio| ratio * BUDGET / 20.0) {
            let mut random = fastrand::Rng::with_seed(1);
            let mut accounts = vec![Account::new(SLOWEST); 20];
            let mut waits = Vec::from_iter(accounts.iter().map(|_| random.f64()));
            let mut total = 0.0;
            for second in 0..900 {
                for (account, wait) in accounts.iter_mut().zip(&mut waits) {
                    // The frequent checks reach their longest delays at half the stretch.
                    let pace = SLOWEST / account.stretch;
                    account.used = 0.6 * least_cost * (pace / 2.0).max(pace.min(1.0));
                    *wait -= pace / SELDOM;
                    while *wait <= 0.0 {
                        *wait += 0.8 + 0.4 * random.f64();
                        account.used += 0.4 * least_cost * SELDOM;
                    }
                    total += if second >= 300 { account.used / 600.0 } else { 0.0 };
                }
                share(&mut Vec::from_iter(&mut accounts), Some(BUDGET), 1.0);
            }
            assert!((total / BUDGET - 1.0).abs() < 0.04, "{total} at {least_cost}");
        }
    }

    #[test]
    fn a_budget_that_cannot_keep_the_delays_is_kept_itself_within_a_minute() {
        let outcome = play_until(&[(0.02, Attention::Idle); 200], 0.05, 120);
        assert_spends(&outcome, 0.05);
        assert!(outcome.iter().all(|guest| guest.1 > SLOWEST));
    }
}
