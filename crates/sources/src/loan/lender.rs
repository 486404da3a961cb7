//! The privileged side. It copies bytes of a guest, and never looks at them.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};

use exoscope_memory::{Access, PAGE_SIZE, PhysAddr, PhysicalMemory, ReadError, ReadPlan, View};
use memmap2::MmapMut;
use serde::Serialize;

use super::seat::Seat;
use super::{Ask, Fetch, Ram, Request, Terms, WINDOW};
use crate::wire::MAX_DESCRIPTORS;
use crate::{Opened, SharedPages, Wire};

/// A watcher holds one, and a second while it changes over.
const MAX_LOANS: usize = 4;
/// What a view serves from pages that it keeps mapped.
const SMALL_READ: u64 = 512;

/// Serves one borrower.
pub struct Lender {
    wire: Wire,
    target: OsString,
    /// What the first request to open gets.
    first: Option<Opened>,
    loans: BTreeMap<u32, Opened>,
    last_loan: u32,
    window: MmapMut,
    window_file: File,
    seat: Seat,
}

/// The machine that a borrower reads.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lent {
    /// The hypervisor's name for it.
    pub name: String,
    /// Its UUID.
    pub uuid: Option<String>,
    /// The target that opens it.
    pub target: OsString,
}

impl Lender {
    /// `opened` is what `target` gave.
    pub fn new(wire: Wire, target: OsString, opened: Opened) -> io::Result<Self> {
        let window_file = SharedPages::create(WINDOW)?;
        let (window, first) = (SharedPages::map(&window_file)?, Some(opened));
        Ok(Self {
            wire,
            target,
            first,
            loans: BTreeMap::new(),
            last_loan: 0,
            window,
            window_file,
            seat: Seat::default(),
        })
    }

    /// The machine of the newest loan that is still out.
    pub fn lent(&self) -> Option<Lent> {
        let source = &self.loans.values().next_back().or(self.first.as_ref())?.source;
        let target = source.target.as_ref().unwrap_or(&self.target).clone();
        Some(Lent { name: source.name.clone(), uuid: source.uuid.clone(), target })
    }

    /// Lets this thread run anywhere again, until the next request.
    pub fn rest(&mut self) {
        self.seat.leave();
    }

    /// Answers one request, and says whether the loans have changed. An error ends them.
    pub fn serve(&mut self) -> io::Result<bool> {
        let Request { loan, ask, cpu } = self.wire.receive()?;
        match (&ask, cpu) {
            // A thread that opening starts would inherit the seat.
            (Ask::Open | Ask::Successor, _) => self.seat.leave(),
            (_, Some(cpu)) => self.seat.take(cpu),
            (_, None) => {}
        }
        match ask {
            Ask::Open => {
                let opened = self.first.take().or_else(|| self.reopen());
                self.lend(opened)?;
            }
            Ask::Successor => {
                let succession =
                    self.loans.get(&loan).and_then(|old| old.source.succession.as_ref());
                let heir = succession.and_then(|succession| succession.next());
                self.lend(heir.map(|source| Opened {
                    source,
                    door: None,
                    file: None,
                    files: None,
                }))?;
            }
            Ask::Return => drop(self.loans.remove(&loan)),
            ask => {
                let opened = self.loans.get(&loan).ok_or_else(nonsense)?;
                return answer(&self.wire, opened, ask, &mut self.window).map(|()| false);
            }
        }
        Ok(true)
    }

    /// A process id can pass to another QEMU, so the first must still be there afterwards.
    fn reopen(&self) -> Option<Opened> {
        let mut opened = crate::open(&self.lent()?.target).ok()?;
        opened.find_writer();
        self.loans.values().next_back()?.source.check_presence().is_ok().then_some(opened)
    }

    fn lend(&mut self, opened: Option<Opened>) -> io::Result<()> {
        let Some(opened) = opened.filter(|_| self.loans.len() < MAX_LOANS) else {
            return self.wire.send(&None::<Terms>, &[]);
        };
        let source = &opened.source;
        // A borrower that maps RAM takes breakpoints out by itself, so it must notice new ones.
        let folder =
            opened.files.as_ref().and(opened.door.as_ref()).map(|door| door.shelf().open_folder());
        let can_map = folder.as_ref().is_none_or(Result::is_ok);
        let mut descriptors = vec![self.window_file.as_fd()];
        let ram = match &opened.files {
            Some(ram) if can_map && ram.files.len() + 2 <= MAX_DESCRIPTORS => {
                descriptors.extend(ram.files.iter().map(|ram| ram.file.as_fd()));
                descriptors.extend(folder.iter().flatten().map(File::as_fd));
                Ram::Files { count: ram.files.len(), layouts: ram.layouts.clone() }
            }
            _ => Ram::OnRequest(source.layouts.iter().map(|memory| memory.ranges()).collect()),
        };
        self.last_loan = self.last_loan.wrapping_add(1);
        let terms = Terms {
            loan: self.last_loan,
            name: source.name.clone(),
            uuid: source.uuid.clone(),
            description: source.description.clone(),
            is_paravirtualized: source.is_paravirtualized,
            account: source.account.clone(),
            ram,
            registers_pause: source.registers.as_ref().map(|registers| registers.pauses()),
            has_run_state: source.run_state.is_some(),
            has_cpu_clocks: source.cpu_clocks.is_some(),
            has_bulk: source.bulk.is_some(),
            has_presence: source.presence.is_some(),
            has_succession: source.succession.is_some(),
        };
        self.wire.send(&Some(terms), &descriptors)?;
        self.loans.insert(self.last_loan, opened);
        Ok(())
    }
}

impl AsFd for Lender {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.wire.as_fd()
    }
}

fn nonsense() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "a request that makes no sense")
}

fn answer(wire: &Wire, opened: &Opened, ask: Ask, window: &mut [u8]) -> io::Result<()> {
    let source = &opened.source;
    let bulk = || source.bulk.as_ref().ok_or_else(nonsense);
    match ask {
        Ask::Vcpus => wire.send(&source.registers.as_ref().and_then(|all| all.vcpus()), &[]),
        Ask::Run => wire.send(&source.run(), &[]),
        Ask::CpuTimes => wire.send(&source.cpu_times(), &[]),
        Ask::Presence => wire.send(&source.check_presence(), &[]),
        Ask::Patches => {
            wire.send(&opened.door.as_ref().ok_or_else(nonsense)?.shelf().originals(), &[])
        }
        Ask::Survey => wire.send(&bulk()?.survey(), &[]),
        Ask::Bulk(at, len) if at.page_offset() == 0 && (len as u64).is_multiple_of(PAGE_SIZE) => {
            wire.send(&bulk()?.copy(at, window.get_mut(..len).ok_or_else(nonsense)?), &[])
        }
        Ask::Memory(layout, wanted) => {
            fetch(wire, &**source.layouts.get(layout).ok_or_else(nonsense)?, wanted, window)
        }
        Ask::Open | Ask::Successor | Ask::Return | Ask::Bulk(..) => Err(nonsense()),
    }
}

fn fetch(
    wire: &Wire,
    memory: &dyn PhysicalMemory,
    wanted: Fetch,
    window: &mut [u8],
) -> io::Result<()> {
    fn reply(wire: &Wire, memory: &dyn PhysicalMemory, answer: impl Serialize) -> io::Result<()> {
        wire.send(&(answer, memory.health()), &[])
    }
    let ranges = memory.ranges();
    let is_ram = |at: PhysAddr, len: u64| {
        ranges.iter().any(|range| range.contains(&at) && len <= range.end - at)
    };
    match wanted {
        Fetch::Size => reply(wire, memory, memory.size()),
        Fetch::Populated(within) if is_ram(within.start, within.end - within.start) => {
            reply(wire, memory, memory.populated(within))
        }
        Fetch::Populated(_) => Err(nonsense()),
        Fetch::Read { at, len, is_often } => {
            let into = window.get_mut(..len).ok_or_else(nonsense)?;
            reply(wire, memory, read(memory, at, into, is_often))
        }
        Fetch::Batch(pieces) => {
            // A piece that left its page could reach what lies beside the RAM in QEMU's process.
            let total = pieces.iter().try_fold(0, |total, piece| {
                (piece.len as u64 <= PAGE_SIZE - piece.at.page_offset()).then(|| total + piece.len)
            });
            let mut into = total.and_then(|total| window.get_mut(..total)).ok_or_else(nonsense)?;
            if let Access::Batched(batched) = memory.access() {
                return reply(wire, memory, batched.read_batch(&pieces, into));
            }
            let mut plan = ReadPlan::default();
            let view = View::new(memory, &mut plan);
            let count = pieces.iter().take_while(|piece| {
                into.split_off_mut(..piece.len)
                    .is_some_and(|part| read_kept(&view, piece.at, part).is_ok())
            });
            let count = count.count();
            reply(wire, memory, count)
        }
    }
}

fn read(
    memory: &dyn PhysicalMemory,
    at: PhysAddr,
    into: &mut [u8],
    is_often: bool,
) -> Result<(), ReadError> {
    if is_often && matches!(memory.access(), Access::Paged(_)) {
        return read_kept(&View::new(memory, &mut ReadPlan::default()), at, into);
    }
    memory.read(at, into)
}

/// Reads in such a way that a source which maps single pages keeps them.
fn read_kept(view: &View<'_>, mut at: PhysAddr, mut into: &mut [u8]) -> Result<(), ReadError> {
    while !into.is_empty() {
        let (part, rest) =
            into.split_at_mut(into.len().min((SMALL_READ - at.0 % SMALL_READ) as usize));
        view.read(at, part)?;
        (at, into) = (at + part.len() as u64, rest);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use exoscope_memory::{Piece, Source};
    use proptest::prelude::*;

    use super::*;
    use crate::ram::{Layout, Region, RemoteRam};

    const PAGE: usize = PAGE_SIZE as usize;

    fn any_fetch() -> impl Strategy<Value = Fetch> {
        let at = || prop_oneof![0..3 * PAGE_SIZE, any::<u64>()].prop_map(PhysAddr);
        let len = || prop_oneof![0..3 * PAGE, any::<usize>()];
        let piece = (at(), len()).prop_map(|(at, len)| Piece { at, len });
        prop_oneof![
            (at(), len(), any::<bool>()).prop_map(|(at, len, is_often)| Fetch::Read {
                at,
                len,
                is_often
            }),
            prop::collection::vec(piece, 0..3).prop_map(Fetch::Batch),
            (at(), at()).prop_map(|(start, end)| Fetch::Populated(start..end)),
        ]
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_request_reaches_the_memory_beside_the_ram(wanted in any_fetch()) {
            let host = [vec![0xee_u8; PAGE], vec![1; 2 * PAGE], vec![0xee; 4 * PAGE]].concat();
            let offset = host[PAGE..].as_ptr() as u64;
            let layout = Layout::new(vec![Region { start: PhysAddr(0), len: 2 * PAGE_SIZE, block: 0, offset }]);
            let ram = RemoteRam::new(std::process::id() as i32, layout);
            let source = Source::new(String::new(), String::new(), vec![Box::new(ram)]);
            let opened = Opened { source, door: None, file: None, files: None };
            let ((near, _far), mut window) = (UnixStream::pair().unwrap(), vec![0; 8 * PAGE]);
            let inside = match wanted {
                Fetch::Read { at, len, .. } if at.0.saturating_add(len as u64) <= 2 * PAGE_SIZE => len,
                _ => 0,
            };
            let _ = answer(&Wire(near), &opened, Ask::Memory(0, wanted), &mut window);
            prop_assert!(!window.contains(&0xee) && !window[..inside].contains(&0));
        }
    }
}
