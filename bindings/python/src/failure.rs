//! Exceptions, and the one way in which Rust's work is done.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, PoisonError};

use exoscope::ErrorKind;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// An instance of a class of `exoscope.errors`.
pub fn exception(py: Python<'_>, class: &str, message: &str, hint: &str) -> PyErr {
    let instance =
        py.import("exoscope.errors").and_then(|errors| errors.call_method1(class, (message, hint)));
    instance.map_or_else(|error| error, PyErr::from_value)
}

fn of_error(py: Python<'_>, error: &exoscope::Error) -> PyErr {
    let class = match error.kind() {
        ErrorKind::NotFound => "NotFound",
        ErrorKind::PermissionDenied => "PermissionDenied",
        ErrorKind::BadTarget => "BadTarget",
        ErrorKind::NoKernel => "NoKernel",
        ErrorKind::Unreadable => "Unreadable",
        ErrorKind::Gone => "Gone",
        ErrorKind::Refused => "Refused",
        ErrorKind::WrongKernel | ErrorKind::WrongProfile => "BadFile",
        ErrorKind::BadAddress => "BadAddress",
        ErrorKind::WrongType => "WrongType",
        _ => "Error",
    };
    exception(py, class, &error.to_string(), error.hint())
}

/// Does a job without the GIL. A panic becomes an ordinary exception.
pub fn run<T: Send>(
    py: Python<'_>,
    job: impl FnOnce() -> exoscope::Result<T> + Send,
) -> PyResult<T> {
    match py.detach(|| catch_unwind(AssertUnwindSafe(job))) {
        Ok(outcome) => outcome.map_err(|error| of_error(py, &error)),
        Err(_) => {
            Err(exception(py, "Error", "the call has met a bug of exoscope's", "please report it"))
        }
    }
}

/// Something that can be closed. Nobody waits for it with the GIL, and so its drop does not either.
pub struct Handle<T: Send>(Mutex<Option<T>>, &'static str, u32);

impl<T: Send> Handle<T> {
    pub fn new(inner: T, noun: &'static str) -> Self {
        Self(Mutex::new(Some(inner)), noun, std::process::id())
    }

    pub fn with<R: Send>(
        &self,
        py: Python<'_>,
        job: impl FnOnce(&mut T) -> exoscope::Result<R> + Send,
    ) -> PyResult<R> {
        let outcome = run(py, || {
            self.0.lock().unwrap_or_else(PoisonError::into_inner).as_mut().map(job).transpose()
        })?;
        outcome.ok_or_else(|| PyValueError::new_err(format!("the {} is closed", self.1)))
    }

    /// A child of a fork lacks the threads that closing would wait for.
    fn is_inherited(&self) -> bool {
        self.2 != std::process::id()
    }

    /// It does nothing the second time.
    pub fn close(
        &self,
        py: Python<'_>,
        finish: impl FnOnce(T) -> exoscope::Result<()> + Send,
    ) -> PyResult<()> {
        if self.is_inherited() {
            return Ok(());
        }
        run(py, || {
            let inner = self.0.lock().unwrap_or_else(PoisonError::into_inner).take();
            inner.map_or(Ok(()), finish)
        })
    }
}

impl<T: Send> Drop for Handle<T> {
    fn drop(&mut self) {
        match self.0.get_mut().unwrap_or_else(PoisonError::into_inner).take() {
            Some(inner) if self.is_inherited() => std::mem::forget(inner),
            Some(inner) => _ = Python::try_attach(|py| py.detach(|| drop(inner))),
            None => {}
        }
    }
}
