//! The thread that answers write faults. It notes nothing: a page without protection is its own record.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use linux_raw_sys::general::uffd_msg;
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::io;

use super::descriptor::Descriptor;
use crate::PAGE_SIZE;
use crate::error::{Error, Result};
use crate::helper::BareThread;
use crate::ptrace::SPARED;

const MESSAGE: usize = size_of::<uffd_msg>();
const ADDRESS: usize = std::mem::offset_of!(uffd_msg, arg.pagefault.address);

pub(super) struct Handler {
    stop: Arc<OwnedFd>,
    is_spared: bool,
    _thread: BareThread<Box<dyn FnMut() + Send>>,
}

impl Handler {
    pub fn start(descriptor: Arc<Descriptor>, is_for_own_process: bool) -> Result<Self> {
        let stop =
            Arc::new(eventfd(0, EventfdFlags::CLOEXEC).map_err(Error::of("make an eventfd"))?);
        let their_stop = stop.clone();
        let job: Box<dyn FnMut() + Send> = Box::new(move || answer(&descriptor, &their_stop));
        let thread = BareThread::spawn(job).map_err(Error::of("start a thread"))?;
        if is_for_own_process {
            SPARED.store(thread.id.as_raw_pid(), Ordering::SeqCst);
        }
        Ok(Self { stop, is_spared: is_for_own_process, _thread: thread })
    }
}

impl Drop for Handler {
    fn drop(&mut self) {
        if self.is_spared {
            SPARED.store(0, Ordering::SeqCst);
        }
        let _ = io::write(&self.stop, &1_u64.to_ne_bytes());
    }
}

fn answer(descriptor: &Descriptor, stop: &OwnedFd) {
    let mut messages = [0; 16 * MESSAGE];
    loop {
        let mut files =
            [PollFd::new(&descriptor.0, PollFlags::IN), PollFd::new(stop, PollFlags::IN)];
        if poll(&mut files, None).is_ok() && !files[1].revents().is_empty() {
            // The thread that waits for this one may write before it closes the descriptor.
            return descriptor.give_up(stop);
        }
        let length = io::read(&descriptor.0, &mut messages).unwrap_or(0);
        for message in messages[..length].as_chunks::<MESSAGE>().0 {
            let address = u64::from_ne_bytes(message.as_chunks().0[ADDRESS / 8]);
            let page = address..address + PAGE_SIZE;
            if descriptor.protect(&page, false).is_err() {
                descriptor.wake(&page);
            }
        }
    }
}
