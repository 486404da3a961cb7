//! Serves one guest over its channel, until either goes away or it breaks the protocol.

use std::sync::atomic::Ordering;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use exoscope_sources::{DirtyLog, Lookout, Vchan};
use rustix::time::{ClockId, clock_gettime};

use super::lease::Lease;
use super::protocol::{Answer, FOLDER, Order, REQUEST_SIZE};
use super::throttle::Throttle;
use super::{IS_STOPPING, TICK, explain, say};

pub struct Session {
    name: String,
    id: u16,
    channel: Vchan,
    lease: Lease<DirtyLog>,
    lookout: Lookout,
    /// When `xl migrate` was last seen.
    migration: Option<Instant>,
    throttle: Throttle,
    /// The thread's processor time that the guest has paid for.
    charged: Duration,
    checked_at: Instant,
    /// Why the log cannot be had, as that was last said, and when.
    excuse: Option<(String, Instant)>,
}

impl Session {
    pub fn open(name: &str, id: u16, rate: u32, must_reclaim: bool) -> Result<Option<Self>> {
        let log = DirtyLog::open(id).map_err(explain)?;
        let Some(channel) = Vchan::connect(id, FOLDER).map_err(explain)? else { return Ok(None) };
        if must_reclaim {
            log.switch(false)?;
        }
        let (canary, now) = (log.idle_frame()?, Instant::now());
        Ok(Some(Self {
            name: name.into(),
            id,
            channel,
            lookout: log.lookout(),
            lease: Lease::new(log, canary),
            migration: None,
            throttle: Throttle::new(rate, now),
            charged: Duration::ZERO,
            checked_at: now,
            excuse: None,
        }))
    }

    pub fn run(mut self) {
        // A service that was killed has left the log on.
        self.release();
        say(&self.name, &format!("serving domain {}", self.id));
        let Err(end) = self.serve();
        self.release();
        say(&self.name, &format!("no longer served: {end}"));
    }

    fn serve(&mut self) -> Result<std::convert::Infallible> {
        loop {
            let (mut request, mut length) = ([0; REQUEST_SIZE], 0);
            while length < REQUEST_SIZE {
                length += self.transfer(|channel| channel.read(&mut request[length..]))?;
            }
            let order = Order::parse(request)?;
            self.pay(1)?;
            if order == Order::Stop {
                self.release();
                continue;
            }
            let answer = self.fetch().bytes();
            let mut rest = &answer[..];
            while !rest.is_empty() {
                rest = &rest[self.transfer(|channel| channel.write(rest))?..];
            }
        }
    }

    fn transfer(
        &mut self,
        step: impl FnOnce(&mut Vchan) -> std::io::Result<usize>,
    ) -> Result<usize> {
        let length = step(&mut self.channel)?;
        if length == 0 {
            self.channel.wait(TICK)?;
        }
        self.pay(0).map(|()| length)
    }

    /// Every round of every loop comes through here, so no guest can keep the session from its end.
    fn pay(&mut self, requests: u32) -> Result<()> {
        let (used, now) =
            (Duration::try_from(clock_gettime(ClockId::ThreadCPUTime))?, Instant::now());
        let cost = used - std::mem::replace(&mut self.charged, used);
        thread::sleep(self.throttle.charge(requests, cost, now));
        ensure!(!IS_STOPPING.load(Ordering::SeqCst), "the service is stopping");
        if now >= self.checked_at + TICK {
            self.checked_at = now;
            ensure!(!self.lease.log.has_ended(), "the domain has ended");
        }
        Ok(())
    }

    fn fetch(&mut self) -> Answer {
        let now = Instant::now();
        let answer =
            if self.is_migrating() { self.lease.stand_back() } else { self.lease.fetch(now) };
        let excuse = if let Answer::Taken(excuse) = &answer { excuse.as_str() } else { "" };
        let is_news = match &self.excuse {
            Some((last, said_at)) => last != excuse && now >= *said_at + TICK,
            None => !excuse.is_empty(),
        };
        if is_news {
            let news = if excuse.is_empty() {
                "has its log again".into()
            } else {
                format!("all is dirty: {excuse}")
            };
            say(&self.name, &news);
            self.excuse = Some((excuse.into(), now));
        }
        answer
    }

    fn release(&mut self) {
        if self.is_migrating() {
            self.lease.stand_back();
        } else if let Err(error) = self.lease.release()
            && !self.lease.log.has_ended()
        {
            say(&self.name, &format!("its log may still be on: {error}"));
        }
    }

    /// Most toolstacks give no such warning, and the lease copes without it.
    fn is_migrating(&mut self) -> bool {
        match self.migration {
            Some(seen_at) if seen_at.elapsed() < TICK => return true,
            // Only a new lookout sees a process that is no longer new.
            Some(_) => self.lookout = self.lease.log.lookout(),
            None => {}
        }
        self.migration = self.lookout.sees_migration().then(Instant::now);
        self.migration.is_some()
    }
}
