//! The pointers that a program passes and gets.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::NonNull;

use crate::failure::{Failure, Outcome};

#[cold]
pub fn null() -> Failure {
    Failure::quiet("an argument is a null pointer")
}

/// Where a result goes. Programs cast freely, so it may not be aligned.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    #[inline(always)]
    pub fn put(&self, value: T) -> Outcome {
        NonNull::new(self.0).map(|place| unsafe { place.write_unaligned(value) }).ok_or_else(null)
    }

    /// For a result that a program may do without.
    pub fn offer(&self, value: T) {
        NonNull::new(self.0)
            .into_iter()
            .zip([value])
            .for_each(|(place, value)| unsafe { place.write_unaligned(value) });
    }
}

/// A value that a program gives.
#[repr(transparent)]
pub struct In<T>(*const T);

impl<T: Copy> In<T> {
    #[inline(always)]
    pub fn get(&self) -> Outcome<T> {
        NonNull::new(self.0.cast_mut())
            .map(|place| unsafe { place.read_unaligned() })
            .ok_or_else(null)
    }
}

/// A string that a program gives.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Text(pub *const c_char);

impl Text {
    pub fn bytes<'a>(self) -> Outcome<&'a [u8]> {
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) }.to_bytes()).ok_or_else(null)
    }

    pub fn get(self) -> Outcome<String> {
        Ok(String::from_utf8_lossy(self.bytes()?).into())
    }
}

/// Bytes of a program's, whose number is given apart.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Buffer(*mut c_void);

impl Buffer {
    fn checked(self, len: usize) -> Outcome<*mut u8> {
        match self.0.is_null() {
            false if isize::try_from(len).is_ok() => Ok(self.0.cast()),
            false => Err(Failure::quiet("the count is larger than any buffer")),
            true => Err(null()),
        }
    }

    pub fn to_fill<'a>(self, len: usize) -> Outcome<&'a mut [u8]> {
        self.checked(len).map(|start| unsafe { std::slice::from_raw_parts_mut(start, len) })
    }

    pub fn contents<'a>(self, len: usize) -> Outcome<&'a [u8]> {
        self.checked(len).map(|start| unsafe { std::slice::from_raw_parts(start, len) })
    }
}

/// A copy that ends with a zero of type `T`, for the program to `free`.
#[inline(always)]
pub fn terminated<T: Default>(bytes: &[u8]) -> Outcome<*mut T> {
    let copy = NonNull::new(unsafe { libc::malloc(bytes.len() + size_of::<T>()) }.cast::<u8>());
    let copy = copy.ok_or_else(|| Failure::loud("there is no memory left"))?;
    unsafe {
        copy.copy_from_nonoverlapping(NonNull::from(bytes).cast(), bytes.len());
        copy.add(bytes.len()).cast::<T>().write(T::default());
    }
    Ok(copy.cast().as_ptr())
}
