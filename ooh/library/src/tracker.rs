use std::ops::Range;
use std::{env, fmt, iter};

use rustix::process::{Pid, getpid};

use crate::error::{Error, ErrorKind};
use crate::feed::Subscription;
use crate::pages::Pages;
use crate::{Changes, Method, PAGE_SIZE, backend};

/// What to track, and how.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pid: Option<u32>,
    ranges: Vec<Range<u64>>,
    method: Option<Method>,
    is_held: bool,
}

/// Tracks a process until it is dropped. Any number can run at once, each with its own account.
///
/// The child of a fork gets an error from a tracker that it inherits, and must start its own.
pub struct Tracker {
    subscription: Subscription,
}

impl Options {
    /// All memory of the calling process, by the method that the variable `OOH_METHOD` names, or
    /// else by the best at hand.
    pub fn new() -> Self {
        Self::default()
    }

    /// Tracks another process, which the caller must have the right to debug.
    #[must_use]
    pub fn pid(self, pid: u32) -> Self {
        Self { pid: Some(pid), ..self }
    }

    /// Tracks only the pages that these addresses touch, and those of other calls. They need not be
    /// mapped yet.
    #[must_use]
    pub fn range(mut self, addresses: Range<u64>) -> Self {
        self.ranges.push(addresses);
        self
    }

    /// Uses this method or fails.
    #[must_use]
    pub fn method(self, method: Method) -> Self {
        Self { method: Some(method), ..self }
    }

    /// Promises that no other thread of the process writes to memory of interest during a
    /// collection, as in a checkpoint or with the world stopped. Soft-dirty then stops none.
    #[must_use]
    pub fn held(self, is_held: bool) -> Self {
        Self { is_held, ..self }
    }

    /// Starts to track. The first collection tells what has changed since.
    pub fn start(&self) -> Result<Tracker, Error> {
        let (pid, scope) = (self.process()?, self.scope()?);
        let start = |method| {
            let subscription = Subscription::start(pid, method, scope.clone(), self.is_held)?;
            Ok(Tracker { subscription })
        };
        if let Some(method) = self.method.map(Ok).or_else(method_of_environment).transpose()? {
            return start(method);
        }
        let (mut kind, mut causes) = (ErrorKind::Unavailable, Vec::new());
        for (method, objection) in backend::PREFERENCES {
            match objection().map_or_else(|| start(method), Err) {
                Err(error) if error.kind() != ErrorKind::Ended => {
                    if error.kind() != ErrorKind::Unavailable {
                        kind = error.kind();
                    }
                    causes.push(format!("{method}: {error}"));
                }
                outcome => return outcome,
            }
        }
        Err(Error::new(kind, format!("no method can track process {pid} ({})", causes.join("; "))))
    }

    fn process(&self) -> Result<Pid, Error> {
        self.pid.map_or(Ok(getpid()), |number| {
            let pid = i32::try_from(number).ok().and_then(Pid::from_raw);
            pid.ok_or_else(|| Error::new(ErrorKind::Invalid, format!("{number} is no process id")))
        })
    }

    fn scope(&self) -> Result<Pages, Error> {
        const LAST_PAGE: u64 = !(PAGE_SIZE - 1);
        if self.ranges.is_empty() {
            return Ok(iter::once(0..LAST_PAGE).collect());
        }
        let whole_pages = |range: &Range<u64>| match range.is_empty() {
            true => Err(Error::new(ErrorKind::Invalid, format!("the range {range:#x?} is empty"))),
            false => {
                Ok(range.start & LAST_PAGE..range.end.min(LAST_PAGE).next_multiple_of(PAGE_SIZE))
            }
        };
        self.ranges.iter().map(whole_pages).collect()
    }
}

fn method_of_environment() -> Option<Result<Method, Error>> {
    let name = env::var_os("OOH_METHOD")?;
    let name = name.to_string_lossy();
    let in_variable = |error| Error::new(ErrorKind::Invalid, format!("OOH_METHOD: {error}"));
    let is_open = name.trim().is_empty() || name.trim().eq_ignore_ascii_case("auto");
    (!is_open).then(|| name.parse().map_err(in_variable))
}

impl Tracker {
    /// The method that it uses.
    pub fn method(&self) -> Method {
        self.subscription.method()
    }

    /// Names the pages that have changed since the last collection, and starts afresh.
    ///
    /// Pages that the process cannot access are left out, and are named when it can again. Shared
    /// mappings are always named. After a failure the tracker can be asked again.
    pub fn collect(&mut self) -> Result<Changes, Error> {
        self.subscription.collect()
    }
}

impl fmt::Debug for Tracker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tracker").field("method", &self.method()).finish_non_exhaustive()
    }
}
