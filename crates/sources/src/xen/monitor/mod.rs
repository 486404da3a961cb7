//! Xen's `vm_event` interface: vCPUs that stop, and the changes to a domain that make them stop.
//!
//! Each change is put in the record first, and a guardian undoes them all, however this ends.

mod by_hand;
pub(super) mod calls;
pub(super) mod channel;
mod door;
mod frame;
mod migration;
mod ring;
mod undo;

use std::io;
use std::sync::Arc;

use exoscope_memory::{PAGE_SIZE, Paused, PhysAddr, Refusal};

use self::calls::{Calls, RingOrder, Topic};
use self::channel::{Channels, DeviceModel};
pub use self::door::{Abilities, Claimed, MonitorDoor};
pub use self::frame::Frame;
pub use self::migration::Lookout;
use self::ring::Ring;
pub use self::ring::{Action, Answer, Cause, MAX_READ, Request, Violation};
use self::undo::undo;
use super::domain::Domain;
use super::host::Xen;
use super::library::exclude_fork;
use crate::Waker;
use crate::guardian::Guardian;
use crate::traps::{BY_HAND, Claim};

/// Shadows lie this many frames above the domain's size, clear of what Linux adds above its RAM.
const SHADOW_DISTANCE: u64 = (8 << 30) / PAGE_SIZE;

/// One of a domain's maps from frames to pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum View {
    /// The one that it always has.
    Host = 0,
    /// The one in which it runs, with shadows in place of trapped frames.
    Trapped = 1,
    /// The one in which it makes single steps.
    Clean = 2,
}

/// What a vCPU may do to a frame without stopping: `xenmem_access_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rights {
    /// Nothing.
    None = 0,
    /// Read.
    Read = 1,
    /// Read and write.
    Data = 3,
    /// Execute.
    Execute = 4,
    /// Read and execute.
    ReadAndExecute = 5,
    /// Anything.
    All = 7,
}

/// A domain whose events we get. Dropping it leaves the domain as it was.
pub struct Monitor {
    guardian: Box<dyn Paused>,
    calls: Calls,
    domain: Arc<Domain>,
    ring: Ring,
    channels: Arc<Channels>,
    port: u32,
    loop_port: u32,
    model: DeviceModel,
    claim: Claim,
}

fn refused(what: &'static str) -> impl Fn(io::Error) -> Refusal {
    move |error| {
        Refusal::new(
            format!("Xen does not {what}: {error}"),
            "check that the domain runs, Xen's XSM policy, and the domain's shadow_memory",
        )
    }
}

fn store(calls: Calls, model: &DeviceModel, at: PhysAddr, bytes: &[u8]) -> io::Result<()> {
    let (number, offset) = (at.0 / PAGE_SIZE, at.page_offset() as usize);
    let frame = calls.map(number)?;
    (offset..).zip(bytes).for_each(|(offset, &byte)| frame.set(offset, byte));
    let _ = model.mark_changed(calls.id, number, 1);
    Ok(())
}

impl Monitor {
    fn start(claimed: Claimed, with_views: bool) -> Result<Self, Refusal> {
        let Claimed { abilities, domain, mut claim } = claimed;
        let (calls, uuid) = (Calls { xen: domain.xen, id: domain.id }, domain.info().uuid);
        let (channels, model) = (Arc::new(Channels::open()?), DeviceModel::open()?);
        let failed = refused("send the domain's events");
        let frame = calls.ring_frame().map_err(&failed)?;
        let ring = Ring(calls.map_or_add(frame).map_err(&failed)?);

        let (shelf, own_shelf) = (claim.shelf.clone(), claim.shelf.clone());
        let alone = exclude_fork();
        // A fork keeps neither mappings nor the buffers of Xen's libraries.
        let prepare = move || {
            drop(alone);
            let calls = Calls { xen: Box::leak(Box::new(Xen::connect().ok()?)), ..calls };
            let ring = Ring(calls.map(frame).ok()?);
            Some(move || undo(calls, uuid, &shelf, Some(&ring)).is_ok())
        };
        let without_child = move || undo(calls, uuid, &own_shelf, None).is_ok();
        #[allow(unsafe_code)]
        // SAFETY: the child uses only connections of its own, and no other thread holds a lock that it takes.
        let guardian = unsafe {
            Guardian::start_prepared(prepare, without_child, &[claim.descriptor()], BY_HAND)
        }?;

        // A guest that could reach the ring could forge events and answers.
        claim.note(|record| (record.paused, record.listening) = (true, true))?;
        calls.pause().map_err(&failed)?;
        ring.reset();
        let remote = match calls.ring(RingOrder::Enable) {
            Ok(port) => port,
            Err(error) => {
                claim.note(|record| record.listening = false)?;
                return Err(failed(error));
            }
        };
        calls.remove_frame(frame).map_err(&failed)?;
        calls.unpause().map_err(&failed)?;
        claim.note(|record| (record.paused, record.views) = (false, with_views))?;

        let port = channels.bind(calls.id.into(), remote).map_err(&failed)?;
        let loop_port = channels.bind_loop().map_err(&failed)?;
        if abilities.steps.is_ok() {
            calls.subscribe(Topic::Step, true).map_err(&failed)?;
            calls.subscribe(Topic::Unemulated, true).map_err(&failed)?;
        }
        calls.emulate_each_round().map_err(&failed)?;
        if with_views {
            (calls.switch_views(true))
                .and_then(|()| calls.create_view())
                .and_then(|()| calls.create_view())
                .and_then(|()| calls.enter_view(View::Trapped))
                .map_err(refused("make views of the domain's memory"))?;
        }

        let guardian = Box::new(guardian);
        Ok(Self { guardian, calls, domain, ring, channels, port, loop_port, model, claim })
    }

    /// What ends [`Self::wait`].
    pub fn waker(&self) -> Waker {
        let (channels, port) = (self.channels.clone(), self.loop_port);
        Arc::new(move || _ = channels.notify(port))
    }

    /// Waits for a vCPU to stop, or else to be woken. It must be answered before the next wait.
    #[inline]
    pub fn wait(&self, request: &mut Request) -> Result<bool, Refusal> {
        while !self.ring.peek(request) {
            match self.channels.wait() {
                Ok(port) if port == self.port => {}
                Err(error) if error.kind() != io::ErrorKind::Interrupted => {
                    return Err(refused("send the domain's events")(error));
                }
                _ => return Ok(false),
            }
        }
        Ok(true)
    }

    /// Lets a vCPU run on.
    #[inline]
    pub fn answer(&self, request: &Request, answer: Answer<'_>) -> Result<(), Refusal> {
        self.ring.answer(request, answer);
        self.channels.notify(self.port).map_err(refused("take an answer"))
    }

    /// Has a vCPU take `#BP` for an instruction of this length once it runs on, or else `#UD`.
    pub fn inject(&self, vcpu: u32, breakpoint: Option<u8>) -> Result<(), Refusal> {
        self.model.inject(self.calls.id, vcpu, breakpoint).map_err(refused("pass an exception on"))
    }

    /// Ends a vCPU's single steps, of either kind.
    pub fn cancel_step(&self, vcpu: u32) -> Result<(), Refusal> {
        self.calls.step(vcpu, false).map_err(refused("end a single step"))
    }

    /// Writes bytes that lie within one page, and that need never be undone.
    pub fn store(&self, at: PhysAddr, bytes: &[u8]) -> bool {
        store(self.calls, &self.model, at, bytes).is_ok()
    }

    /// Stops every vCPU, or lets them run again.
    pub fn pause(&mut self, is_paused: bool) -> Result<(), Refusal> {
        if is_paused {
            self.claim.note(|record| record.paused = true)?;
            return self.calls.pause().map_err(refused("pause the domain"));
        }
        self.calls.unpause().map_err(refused("resume the domain"))?;
        self.claim.note(|record| record.paused = false)
    }

    /// Maps a frame whose bytes or rights are going to be changed.
    pub fn take_frame(&mut self, frame: u64) -> Result<Frame, Refusal> {
        self.claim.note(|record| record.frames.insert(frame))?;
        self.calls.map(frame).map_err(refused("map the page for writing"))
    }

    /// Gives a frame its own page and all its rights back. Its bytes must be as they were.
    pub fn release_frame(&mut self, frame: u64, has_rights: bool) -> Result<(), Refusal> {
        if self.claim.record().views {
            self.redirect(View::Trapped, frame, None)?;
            self.set_rights(View::Clean, frame, Rights::All)?;
        } else if has_rights {
            self.set_rights(View::Host, frame, Rights::All)?;
        }
        let _ = self.model.mark_changed(self.calls.id, frame, 1);
        self.claim.note(|record| _ = record.frames.remove(&frame))
    }

    /// Says which bytes of a frame may be an `int3` of ours from now on, and what the guest has there.
    pub fn note_patches(
        &mut self,
        frame: u64,
        patches: impl Iterator<Item = (PhysAddr, u8)>,
    ) -> Result<(), Refusal> {
        self.claim.note(|record| {
            record.patches.retain(|address, _| address / PAGE_SIZE != frame);
            record.patches.extend(patches.map(|(at, original)| (at.0, original)));
        })
    }

    /// Adds a frame that the guest does not know of, and has no right to. It lasts until the end,
    /// since Xen empties a view when such a frame goes.
    pub fn add_shadow(&mut self) -> Result<(u64, Frame), Refusal> {
        let (calls, info) = (self.calls, self.domain.info());
        let last = self.claim.record().shadows.last().copied();
        let first = last.unwrap_or(info.page_limit.max(info.pages) + SHADOW_DISTANCE) + 1;
        let frame =
            (first..).find(|&frame| calls.map(frame).is_err()).expect("frames run out first");
        let is_full = info.pages >= info.page_limit;
        self.claim.note(|record| {
            record.shadows.insert(frame);
            record.page_limit = record.page_limit.or(is_full.then_some(info.page_limit));
        })?;
        let add = || {
            if is_full {
                calls.set_page_limit(info.pages + 1)?;
            }
            calls.add_frame(frame)?;
            calls.set_rights(View::Host, frame, Rights::None)?;
            Ok((frame, calls.map(frame)?))
        };
        add().map_err(refused("add a page to the domain"))
    }

    /// Whether a frame is one of those.
    pub fn is_shadow(&self, frame: u64) -> bool {
        self.claim.record().shadows.contains(&frame)
    }

    /// Sets what vCPUs in a view may do to a frame.
    pub fn set_rights(&self, view: View, frame: u64, rights: Rights) -> Result<(), Refusal> {
        self.calls.set_rights(view, frame, rights).map_err(refused("change a page's rights"))
    }

    /// Gives a frame the page and the rights of a shadow, or else its own.
    pub fn redirect(&self, view: View, frame: u64, shadow: Option<u64>) -> Result<(), Refusal> {
        self.calls.redirect(view, frame, shadow).map_err(refused("put a shadow in a page's place"))
    }

    /// Leaves the domain as it was, and fails unless that is known to have worked.
    pub fn close(self) -> Result<(), Refusal> {
        self.guardian.resume()
    }
}
