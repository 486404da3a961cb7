//! The bookkeeping alone, with time in the test's hands. A page's address stands for its frame.

use std::cell::RefCell;
use std::rc::Rc;

use proptest::prelude::*;

use super::*;

const SWEEP: Duration = Duration::from_millis(50);

#[derive(Default)]
struct Ledger {
    /// The frames of each mapping that was ever made, until it is dropped.
    mappings: Vec<Option<Vec<u64>>>,
    pages_mapped: usize,
}

#[derive(Clone, Default)]
struct Recorder(Rc<RefCell<Ledger>>);

struct Recorded(Recorder, usize);

fn is_hole(frame: u64) -> bool {
    frame % 101 == 7
}

impl Mapper for Recorder {
    type Mapping = Recorded;

    fn map(&self, frames: &[u64]) -> Option<Recorded> {
        let mut ledger = self.0.borrow_mut();
        ledger.pages_mapped += frames.len();
        ledger.mappings.push(Some(frames.into()));
        Some(Recorded(self.clone(), ledger.mappings.len() - 1))
    }

    fn has_room(&self) -> bool {
        true
    }
}

impl Mapping for Recorded {
    fn page(&self, index: usize) -> Option<NonNull<u8>> {
        let frame = self.0.0.borrow().mappings[self.1].as_ref()?[index];
        NonNull::new(std::ptr::without_provenance_mut((self.1 + 1) << 16 | index))
            .filter(|_| !is_hole(frame))
    }
}

impl Drop for Recorded {
    fn drop(&mut self) {
        self.0.0.borrow_mut().mappings[self.1] = None;
    }
}

impl Recorder {
    /// The frame that a page shows, unless it has been unmapped.
    fn frame_at(&self, page: NonNull<u8>) -> Option<u64> {
        let address = page.addr().get();
        Some(self.0.borrow().mappings[(address >> 16) - 1].as_ref()?[address & 0xffff])
    }

    /// How many mappings there are, and how many pages they hold.
    fn held(&self) -> (usize, usize) {
        let ledger = self.0.borrow();
        let live = || ledger.mappings.iter().flatten();
        (live().count(), live().flatten().filter(|&&frame| !is_hole(frame)).count())
    }
}

fn start() -> (Recorder, Leases<Recorder>, Instant) {
    let (recorder, now) = (Recorder::default(), Instant::now());
    (recorder.clone(), Leases::new(recorder, now), now)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, ..crate::seeded() })]

    #[test]
    fn a_page_shows_its_frame_until_the_next_upkeep(
        looks in prop::collection::vec((0..9000_u64, prop::collection::vec(0..400_u64, 0..30)), 1..40),
    ) {
        let (recorder, mut leases, mut now) = start();
        for (milliseconds, frames) in looks {
            now += Duration::from_millis(milliseconds);
            leases.upkeep(now);
            let pages: Vec<_> = frames.iter().map(|&frame| leases.kept(frame)).collect();
            for (frame, page) in frames.into_iter().zip(pages) {
                let expected = (!is_hole(frame)).then_some(Some(frame));
                prop_assert_eq!(page.map(|page| recorder.frame_at(page)), expected);
            }
            prop_assert_eq!(recorder.held().1, leases.pages);
        }
        leases.clear();
        prop_assert_eq!(recorder.held(), (0, 0));
    }
}

#[test]
fn pages_in_use_are_renewed_at_scattered_times_and_the_rest_go() {
    let (recorder, mut leases, start) = start();
    let frames: Vec<u64> = (0..300).map(|number| number * 1010).collect();
    let mut last: Vec<_> = frames.iter().map(|&frame| (leases.kept(frame), start)).collect();
    let (at_first, mut ages) = (recorder.0.borrow().pages_mapped, Vec::new());
    let sweeps = 2400;
    for now in (1..=sweeps).map(|sweep| start + SWEEP * sweep) {
        leases.upkeep(now);
        let before = recorder.0.borrow().pages_mapped;
        for (&frame, last) in frames.iter().zip(&mut last) {
            let page = leases.kept(frame);
            if page != last.0 {
                assert!(recorder.frame_at(last.0.unwrap()).is_some(), "the guest saw it at once");
                ages.push(now - std::mem::replace(last, (page, now)).1);
            }
            assert!(now - last.1 < LEASE.end + Duration::from_secs(1));
        }
        assert_eq!(recorder.0.borrow().pages_mapped, before, "a sweep mapped a page");
    }
    ages.sort();
    assert!(ages[ages.len() * 3 / 4] - ages[ages.len() / 4] > Duration::from_secs(3));
    let renewed = recorder.0.borrow().pages_mapped - at_first;
    assert!(renewed * 100 < frames.len() * sweeps as usize);
    assert!(recorder.held().1 <= 2 * frames.len());

    for second in 1..=30 {
        leases.upkeep(start + SWEEP * sweeps + Duration::from_secs(second));
    }
    assert_eq!(recorder.held(), (0, 0));
}

#[test]
fn a_guest_that_scatters_its_structures_is_read_within_the_limits() {
    let (recorder, mut leases, start) = start();
    let frames = || (0..10_000).map(|number| number * 1010);
    for second in 0..4 {
        leases.upkeep(start + Duration::from_secs(second));
        for frame in frames() {
            assert_eq!(recorder.frame_at(leases.passing(frame).unwrap()), Some(frame));
        }
        let (mappings, pages) = recorder.held();
        assert!(mappings <= MAX_MAPPINGS + MAX_PASSING && pages <= MAX_PAGES + MAX_PASSING);
    }
    // By now they have been packed together.
    let before = recorder.0.borrow().pages_mapped;
    assert!(frames().all(|frame| leases.kept(frame).is_some()));
    assert_eq!(recorder.0.borrow().pages_mapped, before);
}
