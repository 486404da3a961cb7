//! RAM that is private to another process.

use std::cell::OnceCell;
use std::ffi::c_void;
use std::io;
use std::ops::Range;

use exoscope_memory::{
    Access, BatchedMemory, PAGE_SIZE, PhysAddr, PhysicalMemory, Piece, ReadError, SourceLost,
};
use procfs::process::{MemoryMap, MemoryPageFlags, PageInfo, Process};

use super::Layout;

/// Linux takes at most this many pieces in one call.
const IOV_MAX: usize = 1024;
const PAGES_PER_QUERY: u64 = 64 * 1024;

pub(crate) struct RemoteRam {
    pid: i32,
    /// Its offsets are addresses in that process.
    layout: Layout,
    failure: OnceCell<io::Error>,
}

impl RemoteRam {
    pub fn new(pid: i32, layout: Layout) -> Self {
        Self { pid, layout, failure: OnceCell::new() }
    }

    /// Fails unless this process may read that one's memory.
    pub fn probe(pid: i32, address: u64) -> io::Result<()> {
        gather(pid, &[piece(address, 1)], &mut [0]).map(drop)
    }

    /// How many bytes were copied. A bad address fails one read; any other failure is for good.
    fn copy(&self, pieces: &[libc::iovec], into: &mut [u8]) -> usize {
        gather(self.pid, pieces, into).unwrap_or_else(|error| {
            if error.raw_os_error() != Some(libc::EFAULT) {
                let _ = self.failure.set(error);
            }
            0
        })
    }

    fn resident(&self, within: &Range<PhysAddr>) -> Option<Vec<Range<PhysAddr>>> {
        let (_, region) = self.layout.find(within.start)?;
        let process = Process::new(self.pid).ok()?;
        // A page of a file has its bytes whether or not the process has it mapped in.
        let wanted = region.offset_of(within.start)..region.offset_of(within.end);
        let is_file = |map: &MemoryMap| {
            map.inode != 0 && map.address.0 < wanted.end && wanted.start < map.address.1
        };
        if process.maps().ok()?.iter().any(is_file) {
            return None;
        }
        let mut pagemap = process.pagemap().ok()?;
        let mut parts: Vec<Range<PhysAddr>> = Vec::new();
        let mut at = within.start;
        while at < within.end {
            let first = region.offset_of(at) / PAGE_SIZE;
            let count = (within.end - at).div_ceil(PAGE_SIZE).min(PAGES_PER_QUERY);
            for page in pagemap.get_range_info(first as usize..(first + count) as usize).ok()? {
                let untouched = matches!(page, PageInfo::MemoryPage(flags) if !flags.contains(MemoryPageFlags::PRESENT));
                match parts.last_mut() {
                    _ if untouched => {}
                    Some(last) if last.end == at => last.end = at + PAGE_SIZE,
                    _ => parts.push(at..at + PAGE_SIZE),
                }
                at = at + PAGE_SIZE;
            }
        }
        Some(parts)
    }
}

impl PhysicalMemory for RemoteRam {
    fn ranges(&self) -> Vec<Range<PhysAddr>> {
        self.layout.ranges()
    }

    fn populated(&self, within: Range<PhysAddr>) -> Vec<Range<PhysAddr>> {
        self.resident(&within).unwrap_or_else(|| vec![within])
    }

    fn read(&self, at: PhysAddr, into: &mut [u8]) -> Result<(), ReadError> {
        self.layout.read(at, into, |region, at, part| {
            self.copy(&[piece(region.offset_of(at), part.len())], part) == part.len()
        })
    }

    fn access(&self) -> Access<'_> {
        Access::Batched(self)
    }

    fn health(&self) -> Result<(), SourceLost> {
        match self.failure.get() {
            None => Ok(()),
            Some(error) if error.raw_os_error() == Some(libc::ESRCH) => Err(crate::qemu::exited()),
            Some(error) => Err(SourceLost(format!("QEMU's memory cannot be read: {error}"))),
        }
    }
}

impl BatchedMemory for RemoteRam {
    fn read_batch(&self, pieces: &[Piece], into: &mut [u8]) -> usize {
        let locate = |wanted: &Piece| {
            let (_, region) = self.layout.find(wanted.at)?;
            Some(piece(region.offset_of(wanted.at), wanted.len))
        };
        let located: Vec<libc::iovec> = pieces.iter().map_while(locate).collect();
        let mut copied = 0;
        for batch in located.chunks(IOV_MAX) {
            let len: usize = batch.iter().map(|piece| piece.iov_len).sum();
            let got = self.copy(batch, &mut into[copied..copied + len]);
            copied += got;
            if got < len {
                break;
            }
        }
        let whole =
            |piece: &libc::iovec| copied.checked_sub(piece.iov_len).map(|rest| copied = rest);
        located.iter().map_while(whole).count()
    }
}

fn piece(address: u64, len: usize) -> libc::iovec {
    libc::iovec { iov_base: address as *mut c_void, iov_len: len }
}

#[allow(unsafe_code)]
fn gather(pid: i32, pieces: &[libc::iovec], into: &mut [u8]) -> io::Result<usize> {
    let local = libc::iovec { iov_base: into.as_mut_ptr().cast(), iov_len: into.len() };
    // SAFETY: the call writes only to `into`. The kernel checks the other process's addresses.
    let copied =
        unsafe { libc::process_vm_readv(pid, &local, 1, pieces.as_ptr(), pieces.len() as _, 0) };
    usize::try_from(copied).map_err(|_| io::Error::last_os_error())
}
