use std::ffi::OsStr;
use std::time::Duration;

use exoscope_hooks::Tracer;

use crate::error::untraceable;
use crate::{BreakpointOptions, Call, Event, Filter, GuestText, Result, Setup, Site, Watch};

/// How long a call waits for its reader, which no hit has to wake.
const POLL: Duration = Duration::from_millis(20);

/// What to trace. Start from the default and change fields.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct TraceOptions {
    /// System calls, by name or by group, such as `execve` and `%network`.
    pub syscalls: Vec<String>,
    /// Functions and addresses.
    pub sites: Vec<Site>,
    /// Whose calls are reported.
    pub filter: Filter,
    /// Whether a system call or a function is reported when it returns, with its result.
    pub results: bool,
    /// How the breakpoints are set.
    pub breakpoints: BreakpointOptions,
}

/// Something that a trace saw.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TraceEvent {
    /// A call.
    Call(Call),
    /// This many calls came here, while too many were waiting to be taken.
    Dropped(u64),
    /// The guest has booted, stopped or gone, or there is a warning. The breakpoints are in place from
    /// [`Event::Attached`] on.
    Guest(Event),
}

/// Reports a guest's calls through all its boots. The guest does not wait for the reader.
///
/// ```no_run
/// use exoscope::{Trace, TraceEvent, TraceOptions};
///
/// let mut options = TraceOptions::default();
/// options.syscalls = vec!["execve".into()];
/// let mut trace = Trace::open("web-1", &options)?;
/// while let Some(wait) = trace.until_next_poll() {
///     std::thread::sleep(wait);
///     for event in trace.poll()? {
///         if let TraceEvent::Call(call) = event {
///             println!("{}", call.arguments[0]);
///         }
///     }
/// }
/// # Ok::<(), exoscope::Error>(())
/// ```
///
/// Dropping it removes every breakpoint. If this process is killed, a child that it has forked does.
pub struct Trace {
    watch: Watch,
    tracer: Tracer,
    is_busy: bool,
}

impl Trace {
    /// Opens a running guest. The breakpoints are set by the first poll that finds its kernel.
    pub fn open(target: impl AsRef<OsStr>, options: &TraceOptions) -> Result<Self> {
        let tracer =
            Tracer::new(&options.syscalls, &options.sites, &options.filter, options.results)
                .map_err(|fault| {
                    untraceable(fault, &GuestText::from(target.as_ref().as_encoded_bytes()))
                })?;
        let own = tracer.clone();
        let start = Box::new(move |subject, options: &_| own.attach(subject, options));
        let watch = Watch::of_boots(target.as_ref(), &options.breakpoints, start)?;
        Ok(Self { watch, tracer, is_busy: true })
    }

    /// The hypervisor's name for the guest.
    pub fn name(&self) -> &str {
        self.watch.name()
    }

    /// The guest's UUID, if it has one.
    pub fn uuid(&self) -> Option<&str> {
        self.watch.uuid()
    }

    /// How the breakpoints are set, while there are any.
    pub fn setup(&self) -> Option<&Setup> {
        self.watch.setup()
    }

    /// How long to wait before the next poll, or `None` after an error or [`Event::Detached`].
    pub fn until_next_poll(&self) -> Option<Duration> {
        self.watch
            .until_next_sweep()
            .map(|wait| if self.is_busy { Duration::ZERO } else { wait.min(POLL) })
    }

    /// The next things that have happened. After an error, [`Self::stop`] gives the last calls.
    pub fn poll(&mut self) -> Result<Vec<TraceEvent>> {
        let news = self.watch.news_of_boots()?;
        // Calls come after the start of their boot, and before its end.
        let mut events = match (
            news.iter().any(|event| matches!(event, Event::Attached { .. })),
            self.watch.setup(),
        ) {
            (true, _) => Vec::new(),
            (false, Some(_)) => self.take(),
            (false, None) => self.take_all(),
        };
        events.extend(news.into_iter().map(TraceEvent::Guest));
        Ok(events)
    }

    /// Removes the breakpoints, and returns the last calls. One that has not returned has no result.
    pub fn stop(mut self) -> Result<Vec<TraceEvent>> {
        self.watch.remove_breakpoints()?;
        Ok(self.take_all())
    }

    fn take(&mut self) -> Vec<TraceEvent> {
        let mut events = Vec::new();
        self.is_busy = self
            .tracer
            .take(|item| events.push(item.map_or_else(TraceEvent::Dropped, TraceEvent::Call)));
        events
    }

    fn take_all(&mut self) -> Vec<TraceEvent> {
        let mut events = self.take();
        while self.is_busy {
            events.extend(self.take());
        }
        events
    }
}
