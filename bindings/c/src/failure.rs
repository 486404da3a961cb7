//! Why a call has failed. C gets only a status, so the cause is kept for each thread.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};

use exoscope::internal::bare::Refusal;
use exoscope::{ErrorKind, GuestText};

/// `status_t`.
pub type Status = c_int;
pub const SUCCESS: Status = 0;
pub const FAILURE: Status = 1;

pub type Outcome<T = ()> = Result<T, Failure>;

/// It is boxed, so that a success is returned in registers.
pub struct Failure(Box<Details>);

struct Details {
    message: String,
    kind: Option<ErrorKind>,
    /// Whether it is printed. Programs expect many a read or look-up to fail.
    is_loud: bool,
}

thread_local! {
    static LAST: RefCell<CString> = RefCell::default();
}

impl Failure {
    #[cold]
    pub fn quiet(message: impl AsRef<str>) -> Self {
        let message = GuestText::from(message.as_ref()).to_string();
        Self(Box::new(Details { message, kind: None, is_loud: false }))
    }

    #[cold]
    pub fn loud(message: impl AsRef<str>) -> Self {
        Self::quiet(message).printed()
    }

    pub fn printed(mut self) -> Self {
        self.0.is_loud = true;
        self
    }

    pub fn kind(&self) -> Option<ErrorKind> {
        self.0.kind
    }

    #[cold]
    pub fn record(self) {
        let Details { message, is_loud, .. } = *self.0;
        let message = CString::new(message).unwrap_or_default();
        let _ = LAST.try_with(|last| {
            // A program may try again and again.
            if is_loud && *last.borrow() != message {
                let _ = writeln!(std::io::stderr(), "exoscope: {}", message.to_string_lossy());
            }
            last.replace(message)
        });
    }
}

impl From<exoscope::Error> for Failure {
    #[cold]
    fn from(error: exoscope::Error) -> Self {
        let is_loud = !matches!(error.kind(), ErrorKind::BadAddress | ErrorKind::NotFound);
        Self(Box::new(Details {
            message: format!("{error}; {}", error.hint()),
            kind: Some(error.kind()),
            is_loud,
        }))
    }
}

impl From<Refusal> for Failure {
    fn from(Refusal { cause, hint }: Refusal) -> Self {
        Self::loud(format!("{cause}; {hint}"))
    }
}

/// Does the work of a call. No panic gets past it.
#[inline(always)]
pub fn guard<T>(job: impl FnOnce() -> Outcome<T>) -> Option<T> {
    let outcome = catch_unwind(AssertUnwindSafe(job));
    outcome
        .unwrap_or_else(|_| Err(Failure::loud("the call has met a bug of exoscope's")))
        .map_err(Failure::record)
        .ok()
}

#[inline(always)]
pub fn status(outcome: Option<()>) -> Status {
    outcome.map_or(FAILURE, |()| SUCCESS)
}

#[unsafe(no_mangle)]
extern "C" fn vmi_exoscope_last_error() -> *const c_char {
    LAST.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}
