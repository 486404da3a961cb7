//! Has a thread that has stopped in the kernel call some of the kernel's functions, and come back.
//!
//! Each function returns into the code that ends an NMI, which loads every register from the stack. So
//! the way back lies wholly in the guest, and needs nobody outside. No code is added. The end of other
//! interrupts would not do: the kernel takes an interrupt at that `iretq` for a fault, and crashes.

use std::time::Duration;

use exoscope_memory::VirtAddr;
use exoscope_memory::x86_64::Context;

use crate::kernel::Layout;
use crate::{Kernel, Look, Missing};

/// How the way back begins: it pops `POPPED`, skips a word and a spare frame, and clears the word
/// behind the frame that its `iretq` takes.
const WAY_BACK: &[u8] = b"\x41\x5f\x41\x5e\x41\x5d\x41\x5c\x5d\x5b\x41\x5b\x41\x5a\x41\x59\x41\x58\
    \x58\x59\x5a\x5e\x5f\x48\x83\xc4\x30\xfd\x48\xc7\x44\x24\x28\0\0\0\0";
/// Indices into [`Context::general`].
const POPPED: [usize; 15] = [15, 14, 13, 12, 5, 3, 11, 10, 9, 8, 0, 1, 2, 6, 7];
const KERNEL_CODE: u64 = 0x10;
const KERNEL_DATA: u64 = 0x18;
const INTERRUPTS: u64 = 1 << 9;
/// With this flag, the instruction that the thread comes back to would pass a hardware breakpoint.
const RESUME: u64 = 1 << 16;
const TASK_UNINTERRUPTIBLE: u64 = 2;
const POSIX_FADV_WILLNEED: u64 = 3;
/// The room for a `struct kiocb`, and as much for a `struct iov_iter`.
const ARGUMENT_WORDS: usize = 12;

/// What a thread is sent to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Errand {
    /// Sleep.
    Sleep(Duration),
    /// Start reading part of a `struct file` into the page cache. The device may limit the length.
    ReadAhead {
        /// The file.
        file: VirtAddr,
        /// The part's start and length.
        part: (u64, u64),
        /// Whether the file system may lock the inode for it.
        may_lock: bool,
    },
    /// Read part of a `struct file` through the page cache, and keep none of it.
    Read {
        /// The file.
        file: VirtAddr,
        /// The part's start and length.
        part: (u64, u64),
        /// The function that does it, which takes a `struct kiocb` and a `struct iov_iter`.
        reader: VirtAddr,
    },
}

/// What must be changed for a thread to run errands.
pub struct Detour {
    /// Its new registers.
    pub context: Context,
    /// The bytes from its new stack pointer up to its old one.
    pub stack: Vec<u8>,
}

struct DetourLayout {
    way_back: VirtAddr,
    sleep: VirtAddr,
    advise: VirtAddr,
    advise_unlocked: VirtAddr,
    discard: VirtAddr,
    /// Which words of a `struct kiocb` hold the file and the offset.
    request: [usize; 2],
}

impl Layout for DetourLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let symbols = &kernel.symbols;
        let word = |path| Ok::<_, Missing>((kernel.offset(path)? / 8) as usize);
        let request = [word("kiocb.ki_filp")?, word("kiocb.ki_pos")?];
        let size = kernel.structure("kiocb")?.size().max(kernel.structure("iov_iter")?.size());
        if size > 8 * ARGUMENT_WORDS as u64 || request.iter().any(|&at| at >= ARGUMENT_WORDS) {
            return Err(Missing::Mechanism("the usual requests to read"));
        }
        Ok(Self {
            way_back: symbols.require("nmi_restore")?,
            // Linux 5.16 gave it a third argument, and another name.
            sleep: symbols.require("usleep_range_state").or(symbols.require("usleep_range"))?,
            advise: symbols.require("vfs_fadvise")?,
            advise_unlocked: symbols.require("generic_fadvise")?,
            discard: symbols.require("iov_iter_discard")?,
            request,
        })
    }
}

impl Look<'_> {
    /// Fails unless the kernel has all that errands need.
    pub fn ensure_detours(&self) -> Result<(), Missing> {
        let (start, mut code) =
            (self.kernel.layout::<DetourLayout>()?.way_back, [0; WAY_BACK.len()]);
        let is_known = self.space.read(start, &mut code).is_ok() && code == WAY_BACK;
        is_known.then_some(()).ok_or(Missing::Mechanism("the usual end of an NMI"))
    }

    /// Plans errands for a thread at a place where it may sleep. It then comes to that place again.
    pub fn detour(&self, from: &Context, errands: &[Errand]) -> Option<Detour> {
        let may_sleep = !from.is_user && from.rflags & INTERRUPTS != 0;
        Some(self.kernel.layout::<DetourLayout>().ok().filter(|_| may_sleep)?.plan(from, errands))
    }
}

impl DetourLayout {
    fn plan(&self, from: &Context, errands: &[Errand]) -> Detour {
        let context = Context { rflags: from.rflags & !RESUME, ..*from };
        let mut detour = Detour { context, stack: Vec::new() };
        for &errand in errands.iter().rev() {
            match errand {
                Errand::Sleep(time) => {
                    let least = time.as_micros() as u64;
                    let arguments = [least, least + least / 16, TASK_UNINTERRUPTIBLE];
                    self.call_first(&mut detour, self.sleep, |_| arguments);
                }
                Errand::ReadAhead { file, part: (offset, len), may_lock } => {
                    let advise = if may_lock { self.advise } else { self.advise_unlocked };
                    self.call_first(&mut detour, advise, |_| {
                        [file.0, offset, len, POSIX_FADV_WILLNEED]
                    });
                }
                Errand::Read { file, part: (offset, len), reader } => {
                    let (mut request, mut sink) = ([0; ARGUMENT_WORDS], 0);
                    (request[self.request[0]], request[self.request[1]]) = (file.0, offset);
                    self.call_first(&mut detour, reader, |detour| {
                        sink = detour.push(&[0; ARGUMENT_WORDS]);
                        [detour.push(&request), sink]
                    });
                    self.call_first(&mut detour, self.discard, |_| [sink, 0, len]);
                }
            }
        }
        detour
    }

    /// Puts a call before all that is planned. `arguments` may leave data on the stack.
    fn call_first<const N: usize>(
        &self,
        detour: &mut Detour,
        function: VirtAddr,
        arguments: impl FnOnce(&mut Detour) -> [u64; N],
    ) {
        let then = detour.context;
        for (register, value) in Context::ARGUMENTS.into_iter().zip(arguments(detour)) {
            detour.context.general[register] = value;
        }
        // The kernel's unwinder reads the spare frame.
        let frame = [then.rip, KERNEL_CODE, then.rflags, then.stack().0, KERNEL_DATA];
        let registers = POPPED.map(|register| then.general[register]);
        detour.push(&[&registers[..], &[u64::MAX], &frame, &frame, &[0]].concat());
        detour.push(&[self.way_back.0]);
        detour.context.rip = function.0;
    }
}

impl Detour {
    /// Returns where the words will lie.
    fn push(&mut self, words: &[u64]) -> u64 {
        self.stack.splice(..0, words.iter().flat_map(|word| word.to_le_bytes()));
        self.context.general[Context::RSP] = (self.context.stack() - 8 * words.len() as u64).0;
        self.context.stack().0
    }
}
