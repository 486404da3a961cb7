//! One copy of what several guests have in common.
//!
//! A worker gets back only bytes that it has itself sent, in a file that nobody can change. So no guest has
//! any say in what another's worker reads, whatever kernel it claims to run.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::sync::{Arc, Mutex, Weak};

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use sha2::{Digest, Sha256};

use crate::lock;

/// The limit on a kernel's BTF.
const MAX_BYTES: u64 = 64 << 20;

#[derive(Default)]
pub(crate) struct Pool(Mutex<HashMap<[u8; 32], Weak<File>>>);

impl Pool {
    /// Reads `len` bytes, and gives a sealed file that holds just those.
    pub fn intern(&self, mut from: impl Read, len: u64) -> io::Result<Arc<File>> {
        if len > MAX_BYTES {
            return Err(io::Error::new(
                io::ErrorKind::InvalidData,
                format!("it offers {len} bytes"),
            ));
        }
        let mut file = File::from(memfd_create(
            "exoscope-pool",
            MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING,
        )?);
        let (mut hash, mut buffer) = (Sha256::new(), [0; 32 << 10]);
        for start in (0..len).step_by(buffer.len()) {
            let part = &mut buffer[..(len - start).min(32 << 10) as usize];
            from.read_exact(part)?;
            hash.update(&*part);
            file.write_all(part)?;
        }
        fcntl_add_seals(
            &file,
            SealFlags::WRITE | SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL,
        )?;
        let mut files = lock(&self.0);
        files.retain(|_, file| file.strong_count() > 0);
        let known = files.entry(hash.finalize().into()).or_default();
        let file = known.upgrade().unwrap_or_else(|| Arc::new(file));
        *known = Arc::downgrade(&file);
        Ok(file)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn only_the_very_same_bytes_are_shared_and_nobody_can_change_them() {
        let (pool, honest) = (Pool::default(), vec![7; 100_000]);
        let forged = [&honest[..99_999], &[8]].concat();
        let [forged, first, second] =
            [&forged, &honest, &honest].map(|bytes| pool.intern(&bytes[..], 100_000).unwrap());
        assert!(Arc::ptr_eq(&first, &second) && !Arc::ptr_eq(&first, &forged));
        assert!(first.write_at(&[0], 0).is_err() && first.set_len(0).is_err());
        let mut read = vec![0; 100_000];
        second.read_exact_at(&mut read, 0).unwrap();
        assert_eq!(read, honest);
    }
}
