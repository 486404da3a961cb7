//! Bounds what one guest can cost dom0.

use std::time::{Duration, Instant};

/// A guest gets at most this fraction of a core, whether by requests or by mere signals.
const SHARE: u32 = 4;
/// What an idle guest saves up.
const BURST: Duration = Duration::from_secs(1);

pub struct Throttle {
    interval: Duration,
    /// When the guest will have paid for all that it has had.
    paid_at: Instant,
}

impl Throttle {
    /// Nothing is saved up at first, or a guest would gain by ending its sessions.
    pub fn new(rate: u32, now: Instant) -> Self {
        Self { interval: Duration::from_secs(1) / rate, paid_at: now + BURST }
    }

    /// Returns how long the guest must wait.
    pub fn charge(&mut self, requests: u32, processor_time: Duration, now: Instant) -> Duration {
        self.paid_at =
            self.paid_at.max(now) + (self.interval * requests).max(processor_time * SHARE);
        self.paid_at.saturating_duration_since(now + BURST)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many times a guest that never rests is served in a minute.
    fn served(requests: u32, cost: Duration) -> u32 {
        let start = Instant::now();
        let (mut throttle, mut now, mut count) = (Throttle::new(100, start), start, 0);
        while now < start + Duration::from_secs(60) {
            now += cost;
            now += throttle.charge(requests, cost, now);
            count += 1;
        }
        count
    }

    #[test]
    fn a_flood_gets_its_rate_or_a_quarter_of_a_core() {
        assert_eq!(served(1, Duration::from_micros(10)), 6000);
        assert_eq!(served(1, Duration::from_millis(100)), 150);
        assert_eq!(served(0, Duration::from_millis(1)), 15_000);
    }
}
