//! The thread that serves a guest's breakpoints, so that no vCPU ever waits for the caller.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, TryRecvError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle, ThreadId};
use std::time::Duration;

use exoscope_linux::{Kernel, Look};
use exoscope_memory::{Access, Hold, Source};
use exoscope_sources::{Door, Waker};

use crate::sight::Sight;
use crate::site::Place;
use crate::traps::{Handler, Setup, Traps};
use crate::{BreakpointOptions, Fault, Hiding};

const TICK: Duration = Duration::from_millis(50);
const MAX_WARNINGS: usize = 1000;

/// A guest whose kernel has been found.
pub struct Subject {
    /// The guest.
    pub source: Source,
    /// The way to its breakpoints.
    pub door: Door,
    /// Its kernel.
    pub kernel: Kernel,
}

type Job<H> = Box<dyn FnOnce(&mut H, &mut Traps<'_>) -> Result<(), Fault> + Send>;

#[derive(Default)]
struct Shared {
    /// Whether there is more to do than to wait for hits.
    is_called: AtomicBool,
    warnings: Mutex<Vec<String>>,
}

/// Reaches the thread from any other.
pub(crate) struct Remote<H> {
    /// With no job, it ends.
    jobs: Sender<Option<Job<H>>>,
    waker: Waker,
    thread: ThreadId,
}

/// Breakpoints that are being served. Dropping it removes them all.
pub(crate) struct Runner<H> {
    pub remote: Remote<H>,
    setup: Setup,
    shared: Arc<Shared>,
    thread: Option<JoinHandle<Result<(), Fault>>>,
}

/// Locks a mutex, even one whose last holder panicked.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn no_thread(error: std::io::Error) -> Fault {
    Fault::refused(format!("cannot start a thread: {error}"), "check the limit on processes")
}

fn panicked() -> Fault {
    Fault::refused(
        "a callback has panicked, so every breakpoint was removed",
        "mend the callback, and attach again",
    )
}

impl<H: Handler> Runner<H> {
    /// `prepare` finds the first sites, whose tags are their places in its list.
    pub fn start(
        subject: Subject,
        options: &BreakpointOptions,
        prepare: impl FnOnce(&Look<'_>, &mut Vec<String>) -> Result<(Vec<Place>, H), Fault>
        + Send
        + 'static,
    ) -> Result<Self, Fault> {
        let (shared, options) = (Arc::new(Shared::default()), options.clone());
        let ((jobs, inbox), (report, started)) = (mpsc::channel(), mpsc::channel());
        let theirs = shared.clone();
        let work = move || {
            let Subject { source, door, kernel } = &subject;
            let sight = Sight::new(source, kernel);
            let (places, mut handler) =
                sight.look_once(|look| prepare(look, &mut lock(&theirs.warnings)))??;
            let (mut traps, setup) = Traps::start(&sight, door, &options, &places)?;
            let (wake, called) = (traps.waker(), theirs.clone());
            let waker: Waker = Arc::new(move || {
                called.is_called.store(true, Ordering::SeqCst);
                wake();
            });
            let _ticker = start_ticker(waker.clone())?;
            waker();
            let _ = report.send((setup, waker));
            let outcome = serve(&mut traps, &mut handler, &inbox, &theirs);
            drop(inbox);
            let closed = traps.close();
            handler.end();
            closed.map_err(Fault::from).and(outcome)
        };
        let thread =
            thread::Builder::new().name("breakpoints".into()).spawn(work).map_err(no_thread)?;
        let Ok((setup, waker)) = started.recv() else {
            return Err(thread.join().ok().and_then(Result::err).unwrap_or_else(panicked));
        };
        let remote = Remote { jobs, waker, thread: thread.thread().id() };
        Ok(Self { remote, setup, shared, thread: Some(thread) })
    }
}

impl<H> Session for Runner<H> {
    fn setup(&self) -> &Setup {
        &self.setup
    }

    fn warnings(&self) -> Vec<String> {
        std::mem::take(&mut lock(&self.shared.warnings))
    }

    fn has_ended(&self) -> bool {
        self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }

    fn stop(&mut self) -> Result<(), Fault> {
        let _ = self.remote.jobs.send(None);
        (self.remote.waker)();
        let thread = self.thread.take().filter(|_| !self.remote.is_in_callback());
        thread.map_or(Ok(()), |thread| thread.join().unwrap_or_else(|_| Err(panicked())))
    }
}

impl<H> Drop for Runner<H> {
    fn drop(&mut self) {
        let _ = self.stop();
    }
}

impl<H> Remote<H> {
    pub fn is_in_callback(&self) -> bool {
        thread::current().id() == self.thread
    }

    /// Has a job done between two hits, and waits for it unless this is a callback. A job that fails
    /// ends all breakpoints.
    pub fn call<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut H, &mut Traps<'_>) -> Result<T, Fault> + Send + 'static,
    ) -> Option<T> {
        let (sender, receiver) = mpsc::channel();
        let job: Job<H> =
            Box::new(move |handler, traps| job(handler, traps).map(|value| _ = sender.send(value)));
        self.jobs.send(Some(job)).ok()?;
        (self.waker)();
        (!self.is_in_callback()).then(|| receiver.recv().ok())?
    }
}

impl<H> Clone for Remote<H> {
    fn clone(&self) -> Self {
        Self { jobs: self.jobs.clone(), waker: self.waker.clone(), thread: self.thread }
    }
}

/// With a clock of its own, the wait for a hit needs no timer. It ends when its result is dropped.
fn start_ticker(waker: Waker) -> Result<Sender<()>, Fault> {
    let (alive, ended) = mpsc::channel();
    let tick = move || {
        while ended.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
            waker();
        }
    };
    thread::Builder::new()
        .name("breakpoint-tick".into())
        .spawn(tick)
        .map(|_| alive)
        .map_err(no_thread)
}

fn serve<H: Handler>(
    traps: &mut Traps<'_>,
    handler: &mut H,
    inbox: &Receiver<Option<Job<H>>>,
    shared: &Shared,
) -> Result<(), Fault> {
    let (sight, mut may_show) = (traps.sight, traps.options.hiding == Some(Hiding::Off));
    let end_wait = traps.waker();
    loop {
        // While it is held, no look stops to renew mappings.
        let hold = match sight.kernel.memory(sight.source).access() {
            Access::Paged(memory) => Some(Hold::new(memory)),
            _ => None,
        };
        while !shared.is_called.load(Ordering::Relaxed) {
            if handler.work(traps)? {
                end_wait();
            }
            traps.serve(handler)?;
        }
        drop(hold);
        shared.is_called.store(false, Ordering::SeqCst);
        loop {
            match inbox.try_recv() {
                Ok(Some(job)) => job(handler, traps)?,
                Ok(None) | Err(TryRecvError::Disconnected) => return Ok(()),
                Err(TryRecvError::Empty) => break,
            }
        }
        traps.tend()?;
        handler.tick(traps)?;
        if traps.hiding() == Hiding::Off && !std::mem::replace(&mut may_show, true) {
            traps.warnings.push(
                "the guest can read its breakpoints: KVM hides only four, and Xen on AMD none"
                    .into(),
            );
        }
        let mut warnings = lock(&shared.warnings);
        warnings.append(&mut traps.warnings);
        warnings.truncate(MAX_WARNINGS);
    }
}

/// Breakpoints that are being served, whatever for. Dropping it removes them all.
pub trait Session: Send {
    /// How they were set.
    fn setup(&self) -> &Setup;

    /// What has limited them since this was last asked.
    fn warnings(&self) -> Vec<String>;

    /// Whether they have all been removed, for a reason that [`Self::stop`] gives.
    fn has_ended(&self) -> bool;

    /// Removes them all. It fails if that did not work, or if they had ended by themselves.
    fn stop(&mut self) -> Result<(), Fault>;
}
