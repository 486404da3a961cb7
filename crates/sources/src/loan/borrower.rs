//! The unprivileged side: a source whose every ability is a question to the lender.

use std::cell::OnceCell;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use exoscope_memory::x86_64::Vcpu;
use exoscope_memory::{
    Access, BatchedMemory, BulkMemory, CpuClocks, CpuTime, PhysAddr, PhysicalMemory, Piece,
    Presence, ReadError, Refusal, Registers, Run, RunState, Source, SourceLost, Succession,
};
use memmap2::MmapMut;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::fstat;
use rustix::io::retry_on_intr;
use serde::de::DeserializeOwned;

use super::seat::Seat;
use super::{Ask, Fetch, Fetched, Ram, Request, Terms, WINDOW};
use crate::ram::{RamFile, RamFiles};
use crate::traps::{Originals, PatchNews, unpatch_by};
use crate::{SharedPages, Wire};

/// Two changes to a folder within this time can leave it with one time stamp.
const TIME_STAMP_GRAIN: Duration = Duration::from_millis(20);

/// The way to a lender.
#[derive(Clone)]
pub struct Borrower(Arc<Mutex<Line>>);

struct Line {
    wire: Wire,
    seat: Seat,
}

impl Line {
    fn request(&mut self, loan: u32, ask: Ask) -> io::Result<()> {
        if matches!(ask, Ask::Memory(..)) && self.seat.cpu().is_none() {
            self.seat.take(rustix::thread::sched_getcpu());
        }
        self.wire.send(&Request { loan, ask, cpu: self.seat.cpu() }, &[])
    }

    fn answer<T: DeserializeOwned>(&self) -> io::Result<T> {
        // A thread that waits in `recv` is also woken when its own request is read.
        retry_on_intr(|| poll(&mut [PollFd::new(&self.wire, PollFlags::IN)], None))?;
        self.wire.receive()
    }
}

struct Loan {
    borrower: Borrower,
    number: u32,
    window: MmapMut,
    registers_pause: bool,
}

#[derive(Clone)]
struct Ability(Arc<Loan>);

struct LentRam {
    loan: Arc<Loan>,
    layout: usize,
    ranges: Vec<Range<PhysAddr>>,
    lost: OnceCell<SourceLost>,
}

impl Borrower {
    /// The other end of the wire is a [`Lender`](crate::Lender).
    pub fn new(wire: Wire) -> Self {
        Self(Arc::new(Mutex::new(Line { wire, seat: Seat::default() })))
    }

    /// Has the lender open its machine, as that is now.
    pub fn open(&self) -> io::Result<Source> {
        self.borrow(0, Ask::Open)
    }

    /// Lets this thread run anywhere again, until its next read. Call it before a sleep.
    pub fn rest(&self) {
        self.line().seat.leave();
    }

    fn line(&self) -> MutexGuard<'_, Line> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn borrow(&self, loan: u32, ask: Ask) -> io::Result<Source> {
        let mut line = self.line();
        line.request(loan, ask)?;
        let (terms, descriptors): (Option<Terms>, _) = line.wire.receive_with()?;
        drop(line);
        self.assemble(terms.ok_or(io::ErrorKind::NotFound)?, descriptors)
    }

    fn assemble(&self, terms: Terms, descriptors: Vec<OwnedFd>) -> io::Result<Source> {
        let mut files = descriptors.into_iter().map(File::from);
        let loan = Arc::new(Loan {
            borrower: self.clone(),
            number: terms.loan,
            window: SharedPages::map(&files.next().ok_or(io::ErrorKind::InvalidData)?)?,
            registers_pause: terms.registers_pause == Some(true),
        });
        let layouts = match terms.ram {
            Ram::Files { count, layouts } => {
                let files =
                    files.by_ref().take(count).map(RamFile::new).collect::<io::Result<_>>()?;
                RamFiles { files, layouts }.memories()
            }
            Ram::OnRequest(all) => {
                let ram = |(layout, ranges)| LentRam {
                    loan: loan.clone(),
                    layout,
                    ranges,
                    lost: OnceCell::new(),
                };
                all.into_iter().enumerate().map(|layout| Box::new(ram(layout)) as _).collect()
            }
        };
        let ability = |has: bool| has.then(|| Box::new(Ability(loan.clone())));
        let source = Source {
            uuid: terms.uuid,
            is_paravirtualized: terms.is_paravirtualized,
            account: terms.account,
            registers: ability(terms.registers_pause.is_some()).map(|it| it as _),
            run_state: ability(terms.has_run_state).map(|it| it as _),
            cpu_clocks: ability(terms.has_cpu_clocks).map(|it| it as _),
            bulk: ability(terms.has_bulk).map(|it| it as _),
            presence: ability(terms.has_presence).map(|it| it as _),
            succession: ability(terms.has_succession).map(|it| it as _),
            ..Source::new(terms.name, terms.description, layouts)
        };
        Ok(match files.next().map(Arc::new) {
            Some(folder) => unpatch_by(source, || patch_news(loan.clone(), folder.clone())),
            None => source,
        })
    }
}

/// Asks for the record only when its folder has changed.
fn patch_news(loan: Arc<Loan>, folder: Arc<File>) -> PatchNews {
    let mut known = None;
    Box::new(move || {
        let changed = fstat(&folder).ok().filter(|folder| folder.st_nlink > 0).map(|folder| {
            SystemTime::UNIX_EPOCH
                + Duration::new(folder.st_ctime as u64, folder.st_ctime_nsec as u32)
        });
        if changed.is_some() && changed == known {
            return None;
        }
        known = changed.filter(|time| time.elapsed().is_ok_and(|age| age > TIME_STAMP_GRAIN));
        loan.ask::<Originals>(Ask::Patches).ok()
    })
}

impl Loan {
    fn ask<T: DeserializeOwned>(&self, ask: Ask) -> Result<T, SourceLost> {
        let mut line = self.borrower.line();
        let answer = line.request(self.number, ask).and_then(|()| line.answer());
        answer.map_err(|error| SourceLost(format!("its reader has gone: {error}")))
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let _ = self.borrower.line().request(self.number, Ask::Return);
    }
}

impl Registers for Ability {
    fn vcpus(&self) -> Option<Vec<Vcpu>> {
        self.0.ask(Ask::Vcpus).ok()?
    }

    fn pauses(&self) -> bool {
        self.0.registers_pause
    }
}

impl RunState for Ability {
    fn now(&self) -> Option<Run> {
        self.0.ask(Ask::Run).ok()?
    }
}

impl CpuClocks for Ability {
    fn times(&self) -> Option<Vec<CpuTime>> {
        self.0.ask(Ask::CpuTimes).ok()?
    }
}

impl Presence for Ability {
    fn check(&self) -> Result<(), SourceLost> {
        self.0.ask(Ask::Presence)?
    }
}

impl Succession for Ability {
    fn next(&self) -> Option<Source> {
        self.0.borrower.borrow(self.0.number, Ask::Successor).ok()
    }
}

impl BulkMemory for Ability {
    fn survey(&self) -> Result<Vec<Range<PhysAddr>>, Refusal> {
        self.0.ask(Ask::Survey).map_err(|lost| Refusal::new(lost.0, "try again"))?
    }

    fn copy(&self, at: PhysAddr, into: &mut [u8]) -> Result<u64, SourceLost> {
        let mut absent = 0;
        for (part, offset) in into.chunks_mut(WINDOW).zip((0..).step_by(WINDOW)) {
            absent +=
                self.0.ask::<Result<u64, SourceLost>>(Ask::Bulk(at + offset, part.len()))??;
            part.copy_from_slice(&self.0.window[..part.len()]);
        }
        Ok(absent)
    }
}

impl LentRam {
    fn fetch<T: DeserializeOwned>(&self, wanted: Fetch) -> Option<T> {
        let fetched = self.loan.ask::<Fetched<T>>(Ask::Memory(self.layout, wanted));
        let answer = fetched.and_then(|(answer, health)| health.map(|()| answer));
        answer.map_err(|lost| self.lost.set(lost)).ok()
    }

    fn copy(&self, at: PhysAddr, into: &mut [u8], is_often: bool) -> Result<(), ReadError> {
        for (part, offset) in into.chunks_mut(WINDOW).zip((0..).step_by(WINDOW)) {
            let (at, len) = (at + offset, part.len());
            self.fetch::<Result<(), _>>(Fetch::Read { at, len, is_often })
                .unwrap_or(Err(ReadError::Absent(at)))?;
            part.copy_from_slice(&self.loan.window[..len]);
        }
        Ok(())
    }
}

impl PhysicalMemory for LentRam {
    fn ranges(&self) -> Vec<Range<PhysAddr>> {
        self.ranges.clone()
    }

    fn size(&self) -> u64 {
        self.fetch(Fetch::Size).unwrap_or(0)
    }

    fn populated(&self, within: Range<PhysAddr>) -> Vec<Range<PhysAddr>> {
        self.fetch(Fetch::Populated(within)).unwrap_or_default()
    }

    fn read(&self, at: PhysAddr, into: &mut [u8]) -> Result<(), ReadError> {
        self.copy(at, into, false)
    }

    fn read_often(&self, at: PhysAddr, into: &mut [u8]) -> Result<(), ReadError> {
        self.copy(at, into, true)
    }

    fn access(&self) -> Access<'_> {
        Access::Batched(self)
    }

    fn health(&self) -> Result<(), SourceLost> {
        self.lost.get().cloned().map_or(Ok(()), Err)
    }
}

impl BatchedMemory for LentRam {
    fn read_batch(&self, pieces: &[Piece], mut into: &mut [u8]) -> usize {
        let mut done = 0;
        while done < pieces.len() {
            let mut room = WINDOW;
            let fitting = pieces[done..].iter().map_while(|&piece| {
                room = room.checked_sub(piece.len)?;
                Some(piece)
            });
            let batch: Vec<Piece> = fitting.collect();
            let (wanted, got) = (batch.len(), self.fetch(Fetch::Batch(batch)).unwrap_or(0));
            let len = pieces[done..done + got].iter().map(|piece| piece.len).sum();
            let (part, rest) = into.split_at_mut(len);
            part.copy_from_slice(&self.loan.window[..len]);
            (into, done) = (rest, done + got);
            if got < wanted {
                break;
            }
        }
        done
    }
}
