//! Typed places in the kernel's memory.

use std::sync::Arc;

use exoscope::{Guest, Object, Shape};
use pyo3::prelude::*;

use crate::failure::Handle;
use crate::rows::{self, Text};

#[pyclass(frozen)]
pub struct Place {
    guest: Arc<Handle<Guest>>,
    object: Object,
    shape: Shape,
}

impl Place {
    pub fn find(
        py: Python<'_>,
        guest: &Arc<Handle<Guest>>,
        find: impl FnOnce(&mut Guest) -> exoscope::Result<Object> + Send,
    ) -> PyResult<Self> {
        let (object, shape) = guest
            .with(py, |guest| find(guest).and_then(|object| Ok((object, guest.shape(object)?))))?;
        Ok(Self { guest: guest.clone(), object, shape })
    }

    fn all(&self, py: Python<'_>, objects: Vec<Object>) -> PyResult<Vec<Self>> {
        let Some(&first) = objects.first() else { return Ok(Vec::new()) };
        let shape = self.guest.with(py, |guest| guest.shape(first))?;
        Ok(objects
            .into_iter()
            .map(|object| Self { guest: self.guest.clone(), object, shape })
            .collect())
    }
}

#[pymethods]
impl Place {
    #[getter]
    fn address(&self) -> u64 {
        self.object.address()
    }

    #[getter]
    fn shape(&self) -> &'static str {
        match self.shape {
            Shape::Integer => "integer",
            Shape::Pointer => "pointer",
            Shape::Text => "text",
            Shape::Array(_) => "array",
            Shape::Structure => "structure",
            _ => "opaque",
        }
    }

    fn length(&self, py: Python<'_>) -> PyResult<Option<u64>> {
        Ok(match self.shape {
            Shape::Array(len) => Some(len),
            Shape::Text => Some(self.size(py)?),
            _ => None,
        })
    }

    fn size(&self, py: Python<'_>) -> PyResult<u64> {
        self.guest.with(py, |guest| guest.size_of(self.object))
    }

    fn type_name(&self, py: Python<'_>) -> PyResult<String> {
        Ok(self.guest.with(py, |guest| guest.type_name(self.object))?.to_string())
    }

    fn member_names(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        Ok(self
            .guest
            .with(py, |guest| guest.member_names(self.object))?
            .iter()
            .map(ToString::to_string)
            .collect())
    }

    fn member(&self, py: Python<'_>, path: &str) -> PyResult<Self> {
        Self::find(py, &self.guest, |guest| guest.member(self.object, path))
    }

    fn follow(&self, py: Python<'_>) -> PyResult<Self> {
        Self::find(py, &self.guest, |guest| guest.follow(self.object))
    }

    /// What is no array counts as the first element of one.
    fn element(&self, py: Python<'_>, index: u64) -> PyResult<Self> {
        Self::find(py, &self.guest, |guest| match self.shape {
            Shape::Array(_) | Shape::Text => guest.element(self.object, index),
            _ => Ok(self
                .object
                .at(self.address().wrapping_add(index.wrapping_mul(guest.size_of(self.object)?)))),
        })
    }

    fn integer(&self, py: Python<'_>) -> PyResult<i128> {
        self.guest.with(py, |guest| guest.integer(self.object))
    }

    fn text<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        Text(&self.guest.with(py, |guest| guest.text(self.object))?).into_pyobject(py)
    }

    fn per_cpu(&self, py: Python<'_>) -> PyResult<Vec<Self>> {
        self.all(py, self.guest.with(py, |guest| guest.per_cpu(self.object))?)
    }

    fn walk(&self, py: Python<'_>, type_name: &str, link: &str) -> PyResult<Vec<Self>> {
        let listing = self.guest.with(py, |guest| guest.list(self.object, type_name, link))?;
        rows::warn(py, &listing.warnings)?;
        self.all(py, listing.rows)
    }
}
