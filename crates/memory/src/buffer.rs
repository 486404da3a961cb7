//! Room for large copies.

use rustix::mm::{Advice, madvise};

use crate::PAGE_SIZE;

/// Zeros that are about to be overwritten. Faulting them in page by page would cost more than the
/// copy does, so they are backed in one call where the host can (from Linux 5.14).
#[allow(unsafe_code)]
pub fn buffer(len: usize) -> Vec<u8> {
    let mut bytes = vec![0_u8; len];
    let skipped = bytes.as_ptr().align_offset(PAGE_SIZE as usize);
    if let Some(pages) = bytes.get_mut(skipped..) {
        // SAFETY: this advice changes no byte, and the range is ours.
        let _ =
            unsafe { madvise(pages.as_mut_ptr().cast(), pages.len(), Advice::LinuxPopulateWrite) };
    }
    bytes
}
