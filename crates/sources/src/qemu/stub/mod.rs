//! Breakpoints through QEMU's GDB stub. Each hit stops every vCPU.

mod by_hand;
mod door;
mod registers;
mod undo;
mod wire;

use std::fmt::Arguments;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use exoscope_memory::x86_64::Context;
use exoscope_memory::{Paused, PhysAddr, Refusal, VirtAddr};
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::io::Errno;

pub use self::door::StubDoor;
use self::undo::{has_closed, remove_all, undo};
use self::wire::{Hex, MIGRATED, PATIENCE, Survey, TRAPPED, Wire, stop_reply};
use super::NAMED_SOCKET_PATIENCE;
use crate::Waker;
use crate::guardian::Guardian;
use crate::traps::{BY_HAND, Claim, Record};

const MARKER: (&str, &str) = ("qC", "QC");
/// A migration takes longer than this from its start to its last stop.
const SURVEY_HOLDS: Duration = Duration::from_millis(50);

/// How a breakpoint is made. Under emulation, the guest can read neither.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Under KVM, an `int3` that the guest can read.
    Software = 0,
    /// Under KVM, one of four debug registers.
    Hardware = 1,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// It ran when we last heard of it, and QEMU will say when it stops.
    Running,
    /// One vCPU makes a step, and QEMU will say when that is done.
    Stepping,
    /// Somebody else has stopped it. We hear neither of its restart, nor of its next stop.
    Stopped,
    /// We have stopped it.
    Halted,
    /// This thread is at a breakpoint.
    AtTrap(u32),
}

/// A connection to a guest's stub. Dropping it leaves the guest as it was.
pub struct Stub {
    /// Whether a software breakpoint is an `int3` in memory.
    pub has_kvm: bool,
    guardian: Box<dyn Paused>,
    wire: Wire,
    state: State,
    alarm: Arc<OwnedFd>,
    surveyed_at: Instant,
    claim: Claim,
}

fn failed(error: impl Into<io::Error>) -> Refusal {
    let cause = match error.into() {
        error if has_closed(&error) => "QEMU has closed its GDB stub".into(),
        error => format!("QEMU's GDB stub fails: {error}"),
    };
    Refusal::new(cause, "check that the guest still runs")
}

fn migrating() -> Refusal {
    Refusal::new(
        "it is being migrated, and breakpoints do not move with it",
        "trace it on its new host, once it has arrived",
    )
}

impl Stub {
    fn start(
        door: &StubDoor,
        mut claim: Claim,
        path: Option<PathBuf>,
        left: Record,
    ) -> Result<Self, Refusal> {
        let (socket, theirs) = if path.is_some() {
            (super::qmp::unconnected().map_err(failed)?, None)
        } else {
            door.ensure_no_stub()?;
            UnixStream::pair().map(|(ours, theirs)| (ours, Some(theirs))).map_err(failed)?
        };
        // The guardian shares the socket from before it is connected, so there is no gap.
        let shared = Arc::new((door.clone(), socket.try_clone().map_err(failed)?));
        let kept = [shared.1.as_raw_fd(), claim.descriptor()];
        let finish = move || undo(&shared.0, &shared.1).is_ok();
        let in_child = finish.clone();
        #[allow(unsafe_code)]
        // SAFETY: the child uses only that socket and ones of its own, and takes no lock of ours.
        let guardian =
            unsafe { Guardian::start_prepared(|| Some(in_child), finish, &kept, BY_HAND) }?;

        let must_run = left.paused || !door.is_known_to_be_stopped();
        let absolute = path.as_ref().map(std::path::absolute).transpose().map_err(failed)?;
        claim.note(|record| {
            (record.paused, record.socket, record.patches) = (must_run, absolute, left.patches)
        })?;
        path.map_or(Ok(()), |path| door.connect(&socket, &path))?;
        theirs.map_or(Ok(()), |theirs| door.start_stub(theirs))?;
        let mut wire = Wire::new(socket);
        wire.patience = NAMED_SOCKET_PATIENCE;
        let survey = wire.survey(MARKER).map_err(|error| match error.kind() {
            ErrorKind::TimedOut => door::busy(),
            _ => failed(error),
        })?;
        wire.patience = PATIENCE;
        let is_ours = must_run || survey.is_held_by_stub;
        claim.note(|record| (record.paused, record.listening) = (is_ours, true))?;
        remove_all(&mut wire, MARKER, &claim.record().patches).map_err(failed)?;
        claim.note(|record| record.patches.clear())?;
        ensure_at_home(survey)?;
        Ok(Self {
            guardian: Box::new(guardian),
            wire,
            state: if is_ours { State::Halted } else { State::Stopped },
            alarm: Arc::new(eventfd(0, EventfdFlags::CLOEXEC).map_err(failed)?),
            surveyed_at: Instant::now(),
            has_kvm: survey.has_kvm,
            claim,
        })
    }

    /// What ends [`Self::wait`].
    pub fn waker(&self) -> Waker {
        let alarm = self.alarm.clone();
        Arc::new(move || _ = rustix::io::write(&alarm, &1_u64.to_ne_bytes()))
    }

    /// Lets the guest run until a vCPU stops, which may be at a breakpoint, or until it is woken.
    pub fn wait(&mut self) -> Result<Option<(u32, Context)>, Refusal> {
        self.wait_until(None)
    }

    /// The same, or until a time. With one, a signal ends the wait too.
    pub fn wait_until(
        &mut self,
        deadline: Option<Instant>,
    ) -> Result<Option<(u32, Context)>, Refusal> {
        if self.state == State::Stopped {
            self.halt()?;
        }
        if self.state == State::Halted {
            self.proceed(None)?;
        }
        loop {
            while let Some(place) = self.wire.take() {
                let packet = self.wire.packet(place);
                match stop_reply(packet) {
                    Some((TRAPPED, thread)) => return self.enter_trap(thread).map(Some),
                    Some((MIGRATED, _)) => return Err(migrating()),
                    Some(_) => self.state = State::Stopped,
                    None if packet.starts_with(b"E") => return Err(failed(ErrorKind::InvalidData)),
                    None => {}
                }
            }
            let mut both = [self.wire.socket.as_fd(), self.alarm.as_fd()]
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            let left = deadline.and_then(|deadline| {
                deadline.saturating_duration_since(Instant::now()).try_into().ok()
            });
            match poll(&mut both, left.as_ref()) {
                Err(Errno::INTR) if deadline.is_none() => continue,
                Ok(0) | Err(Errno::INTR) => return Ok(None),
                outcome => outcome.map_err(failed)?,
            };
            if both[0].revents().is_empty() {
                rustix::io::read(&self.alarm, &mut [0; 8]).map_err(failed)?;
                return Ok(None);
            }
            self.wire.fill().map_err(failed)?;
        }
    }

    fn enter_trap(&mut self, thread: u32) -> Result<(u32, Context), Refusal> {
        self.state = State::AtTrap(thread);
        if self.surveyed_at.elapsed() >= SURVEY_HOLDS {
            self.survey()?;
        }
        self.wire.queue(format_args!("Hg{thread:x}"));
        self.wire.queue(format_args!("g"));
        self.wire.flush().map_err(failed)?;
        loop {
            let reply = self.wire.reply().map_err(failed)?;
            if reply != b"OK" {
                let context =
                    registers::parse(reply).ok_or_else(|| failed(ErrorKind::InvalidData))?;
                return Ok((thread.saturating_sub(1), context));
            }
        }
    }

    fn survey(&mut self) -> Result<(), Refusal> {
        self.surveyed_at = Instant::now();
        ensure_at_home(self.wire.survey(MARKER).map_err(failed)?)
    }

    /// Stops the guest until the next wait, and fails if it is being migrated.
    pub fn halt(&mut self) -> Result<(), Refusal> {
        if matches!(self.state, State::Halted | State::AtTrap(_)) {
            return Ok(());
        }
        // Another's pause that we have not yet heard of would pass for our own.
        if self.wire.drain().map_err(failed)? {
            self.state = State::Stopped;
        }
        if self.state != State::Stopped {
            self.claim.note_paused(true)?;
        }
        self.surveyed_at = Instant::now();
        let survey = self.wire.survey(MARKER).map_err(failed)?;
        self.state = if survey.is_held_by_stub { State::Halted } else { State::Stopped };
        self.claim.note_paused(survey.is_held_by_stub)?;
        ensure_at_home(survey)
    }

    fn order(&mut self, packet: Arguments<'_>) -> Result<bool, Refusal> {
        self.halt()?;
        Ok(self.wire.ask(packet).map_err(failed)? == b"OK")
    }

    /// Sets a breakpoint for every vCPU, and says whether QEMU could.
    pub fn insert(&mut self, at: VirtAddr, kind: Kind) -> Result<bool, Refusal> {
        self.order(format_args!("Z{},{:x},1", kind as u8, at.0))
    }

    /// Removes one, and says whether QEMU could. KVM cannot while no vCPU maps an `int3`.
    pub fn remove(&mut self, at: VirtAddr, kind: Kind) -> Result<bool, Refusal> {
        self.order(format_args!("z{},{:x},1", kind as u8, at.0))
    }

    /// Says what the guest has at a byte that may be an `int3` of ours from now on, or that it is not.
    pub fn note_patch(&mut self, at: PhysAddr, original: Option<u8>) -> Result<(), Refusal> {
        self.claim.note(|record| match original {
            Some(byte) => _ = record.patches.insert(at.0, byte),
            None => _ = record.patches.remove(&at.0),
        })
    }

    /// Writes through the page tables of the vCPU that has stopped, whatever their rights.
    pub fn store(&mut self, at: VirtAddr, bytes: &[u8]) -> Result<bool, Refusal> {
        self.order(format_args!("M{:x},{:x}:{}", at.0, bytes.len(), Hex(bytes)))
    }

    /// Has the vCPU that has stopped run one instruction, while the others stand still.
    pub fn step(&mut self) -> Result<(), Refusal> {
        let State::AtTrap(thread) = self.state else { return Ok(()) };
        self.step_vcpu(thread.saturating_sub(1))
    }

    /// Lets the guest run, with new registers for the vCPU that has stopped.
    pub fn resume(&mut self, context: Option<&Context>) -> Result<(), Refusal> {
        if let (Some(context), State::AtTrap(thread)) = (context, self.state) {
            self.wire.queue(format_args!("Hg{thread:x}"));
            self.wire.queue(format_args!("G{}", Hex(&registers::changeable(context))));
        }
        self.state = State::Running;
        self.wire.queue(format_args!("c"));
        self.wire.flush().map_err(failed)
    }

    /// Leaves the guest as it was, and fails unless that is known to have worked.
    pub fn close(self) -> Result<(), Refusal> {
        self.guardian.resume()
    }
}

/// A migration that ends while we hold the guest would let us restart it on both hosts.
fn ensure_at_home(survey: Survey) -> Result<(), Refusal> {
    if survey.is_migrating || survey.is_handed_over { Err(migrating()) } else { Ok(()) }
}
