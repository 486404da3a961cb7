//! Page walks over tables that are spelled out here, and read plans over a source that counts.

use std::cell::{Cell, RefCell};
use std::ops::Range;

use exoscope_memory::x86_64::Vcpu;
use exoscope_memory::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const SIZE: usize = 16 * 4096;

struct Ram {
    bytes: RefCell<Vec<u8>>,
    calls: Cell<usize>,
}

impl Ram {
    fn new(words: &[(u64, u64)]) -> Self {
        let ram = Self { bytes: RefCell::new(vec![0; SIZE]), calls: Cell::new(0) };
        words.iter().for_each(|&(at, word)| ram.set(at, word));
        ram
    }

    fn set(&self, at: u64, word: u64) {
        self.bytes.borrow_mut()[at as usize..][..8].copy_from_slice(&word.to_le_bytes());
    }

    fn copy(&self, at: PhysAddr, into: &mut [u8]) -> Option<()> {
        into.copy_from_slice(self.bytes.borrow().get(at.0 as usize..)?.get(..into.len())?);
        Some(())
    }

    fn translate(&self, tables: PageTables, at: u64) -> Result<u64, ReadError> {
        let mut plan = ReadPlan::default();
        AddressSpace::new(View::new(self, &mut plan), tables).translate(VirtAddr(at)).map(|at| at.0)
    }
}

impl PhysicalMemory for Ram {
    fn ranges(&self) -> Vec<Range<PhysAddr>> {
        self.populated(PhysAddr(0)..PhysAddr(SIZE as u64))
    }
    fn populated(&self, within: Range<PhysAddr>) -> Vec<Range<PhysAddr>> {
        vec![within]
    }
    fn read(&self, at: PhysAddr, into: &mut [u8]) -> Result<(), ReadError> {
        self.calls.set(self.calls.get() + 1);
        self.copy(at, into).ok_or(ReadError::Absent(at))
    }
    fn access(&self) -> Access<'_> {
        Access::Batched(self)
    }
    fn health(&self) -> Result<(), SourceLost> {
        Ok(())
    }
}

impl BatchedMemory for Ram {
    fn read_batch(&self, pieces: &[Piece], mut into: &mut [u8]) -> usize {
        self.calls.set(self.calls.get() + 1);
        let mut copy = |piece: &Piece| self.copy(piece.at, into.split_off_mut(..piece.len)?);
        pieces.iter().map_while(&mut copy).count()
    }
}

const FOUR: PageTables = PageTables { root: PhysAddr(0x1000), paging: Paging::x86_64(false) };
const FIVE: PageTables = PageTables { root: PhysAddr(0x5000), paging: Paging::x86_64(true) };

fn tables() -> Ram {
    Ram::new(&[
        (0x5000 + 511 * 8, 0x1001),        // level 5, last entry
        (0x1000 + 511 * 8, 0x2001),        // level 4, last entry
        (0x1000 + 300 * 8, 0x2081),        // level 4 has no large pages
        (0x2000 + 509 * 8, 0x1_4000_1081), // 1 GiB page, with the PAT bit
        (0x2000 + 510 * 8, 0x3001),        // 0xffffffff80000000
        (0x3000, 0x8000_0000_0060_1081),   // 2 MiB page, with the PAT bit, no execute
        (0x3000 + 8, 0x4001),              // 0xffffffff80200000
        (0x4000, 0x9003),                  // writable
        (0x4000 + 8, 0x7083),              // bit 7 is PAT here, not "large"
        (0x4000 + 16, 0x8003),             // follows its neighbour in RAM too
        (0x4000 + 24, 0xa002),             // not present
        (0x9ff8, 0x4433_2211_0000_0000),
        (0x7000, 0x8877_6655),
    ])
}

#[test]
fn pages_of_every_size_translate_at_both_depths() {
    let ram = tables();
    for tables in [FOUR, FIVE] {
        assert_eq!(ram.translate(tables, 0xffff_ffff_5234_4678), Ok(0x1_5234_4678));
        assert_eq!(ram.translate(tables, 0xffff_ffff_8012_2456), Ok(0x72_2456));
        assert_eq!(ram.translate(tables, 0xffff_ffff_8020_1abc), Ok(0x7abc));
    }
}

#[test]
fn what_the_processor_would_refuse_is_unmapped() {
    let ram = tables();
    let not_present = 0xffff_ffff_8020_3000;
    let not_canonical = 0x7fff_ffff_8020_0000;
    let reserved_large_page = 0xffff_9600_0000_0000;
    for at in [0, not_present, not_canonical, reserved_large_page] {
        assert_eq!(ram.translate(FOUR, at), Err(ReadError::Unmapped(VirtAddr(at))));
    }
}

#[test]
fn x86_has_two_levels_or_with_pae_three() {
    let two = PageTables { root: PhysAddr(0x1000), paging: Paging::X86 };
    let ram = Ram::new(&[
        (0x1000 + 768 * 4, 0x2003 << 32 | 0x0080_00e3), // a page of 4 MiB, and then a table
        (0x2000, 0x9003 << 32 | 0x7002),                // not present, and then a page
    ]);
    assert_eq!(ram.translate(two, 0xc032_1456), Ok(0xb2_1456));
    assert_eq!(ram.translate(two, 0xc040_1abc), Ok(0x9abc));
    for at in [0xc040_0000, 0x1_c040_1abc] {
        assert_eq!(ram.translate(two, at), Err(ReadError::Unmapped(VirtAddr(at))));
    }

    // A process's top table has 32 bytes, and need not start a page.
    let three = PageTables { root: PhysAddr(0x1020), paging: Paging::X86_PAE };
    let ram = Ram::new(&[
        (0x1020 + 3 * 8, 0x2001),
        (0x2000, 0x8000_0001_0020_00e3), // 2 MiB above 4 GiB, no execute
        (0x2000 + 8, 0x3003),
        (0x3000 + 8, 0x9003),
    ]);
    assert_eq!(ram.translate(three, 0xc012_3456), Ok(0x1_0032_3456));
    assert_eq!(ram.translate(three, 0xc020_1abc), Ok(0x9abc));
}

#[test]
fn arm64_has_blocks_and_pages_of_each_size() {
    let tables =
        |page_bits, bits| PageTables { root: PhysAddr(0), paging: Paging::arm64(page_bits, bits) };
    let ram = Ram::new(&[
        (511 * 8, 0x1003),
        (510 * 8, 0x4000_0401), // a block of 1 GiB
        (0x1000, 0x2003),
        (0x2000, 0x0060_0000_4000_9403), // a page that nobody may execute
        (0x2000 + 8, 0x4000_a401),       // the last level has no blocks
    ]);
    let small = tables(12, 39);
    assert_eq!(ram.translate(small, 0xffff_ffff_8123_4567), Ok(0x4123_4567));
    assert_eq!(ram.translate(small, 0xffff_ffff_c000_0abc), Ok(0x4000_9abc));
    // The second would be a process's, and the third lies between the halves.
    for at in [0xffff_ffff_c000_1000, 0x7f_c000_0abc, 0xffff_ff7f_c000_0abc] {
        assert_eq!(ram.translate(small, at), Err(ReadError::Unmapped(VirtAddr(at))));
    }

    let ram = Ram::new(&[(2047 * 8, 0x4003), (0x4000 + 8, 0x4000_c403), (2046 * 8, 0x4200_0401)]);
    assert_eq!(ram.translate(tables(14, 36), 0xffff_ffff_fe00_7abc), Ok(0x4000_fabc));
    assert_eq!(ram.translate(tables(14, 36), 0xffff_ffff_fd23_4567), Ok(0x4323_4567));
    // This table fills the RAM, so it serves as its own next level.
    let ram = Ram::new(&[(8191 * 8, 0x3), (8, 0x4003_0403), (8190 * 8, 0x6000_0401)]);
    assert_eq!(ram.translate(tables(16, 42), 0xffff_ffff_e001_fabc), Ok(0x4003_fabc));
    assert_eq!(ram.translate(tables(16, 42), 0xffff_ffff_d234_5678), Ok(0x7234_5678));
}

#[test]
fn a_word_across_two_pages_comes_from_both() {
    let (ram, mut plan) = (tables(), ReadPlan::default());
    let space = AddressSpace::new(View::new(&ram, &mut plan), FOUR);
    assert_eq!(space.word(VirtAddr(0xffff_ffff_8020_0ffc)), Ok(0x8877_6655_4433_2211_u64));
}

#[test]
fn mappings_merge_only_where_they_continue() {
    let (ram, mut plan) = (tables(), ReadPlan::default());
    let range = VirtAddr(0xffff_ffff_8000_0000)..VirtAddr(0xffff_ffff_c000_0000);
    let found = FOUR.mappings(&View::new(&ram, &mut plan), range);
    let found: Vec<_> =
        found.iter().map(|m| (m.physical.0, m.len, m.writable, m.executable)).collect();
    assert_eq!(
        found,
        [
            (0x60_0000, 2 << 20, false, false),
            (0x9000, 4096, true, true),
            (0x7000, 8192, true, true)
        ]
    );
}

#[test]
fn cr3_loses_its_pcid_and_cr4_gives_the_depth() {
    let vcpu =
        Vcpu { cr0: 0x8005_0033, cr3: 0x8000_0000_0000_5806, cr4: 0x2_1020, ..Vcpu::default() };
    assert_eq!(vcpu.page_tables(), Some(FIVE));
    assert_eq!(Vcpu { cr3: 0x1001, cr4: 0x2_0020, ..vcpu }.page_tables(), Some(FOUR));
    assert_eq!(Vcpu { cr0: 0x6000_0010, ..vcpu }.page_tables(), None);
}

#[test]
fn a_repeated_job_is_one_batch_of_fresh_bytes() {
    let (ram, mut plan) = (tables(), ReadPlan::default());
    for round in 0..10 {
        ram.set(0x8010, round);
        ram.calls.set(0);
        let space = AddressSpace::new(View::new(&ram, &mut plan), FOUR);
        assert_eq!(space.word(VirtAddr(0xffff_ffff_8020_2010)), Ok(round));
        assert!(round == 0 || ram.calls.get() == 1);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_plan_never_changes_what_is_read(
        views in prop::collection::vec(prop::collection::vec((0..SIZE + 5000, 0..700_usize), 0..30), 1..8),
    ) {
        let (ram, mut plan) = (Ram::new(&[]), ReadPlan::default());
        for (round, reads) in views.iter().enumerate() {
            *ram.bytes.borrow_mut() = (0..SIZE).map(|at| (at % 251 + round) as u8).collect();
            let view = View::new(&ram, &mut plan);
            for &(at, len) in reads.iter().filter(|read| read.1 > 0) {
                let mut bytes = vec![0; len];
                let read = view.read(PhysAddr(at as u64), &mut bytes).ok().map(|()| &bytes[..]);
                let truth = ram.bytes.borrow();
                prop_assert_eq!(read, truth.get(at..at + len));
            }
        }
    }

    #[test]
    fn hostile_tables_cause_no_panic(entry in any::<u64>(), step in any::<u64>(), at in any::<u64>()) {
        let ram = Ram::new(&[]);
        for index in 0..SIZE as u64 / 8 {
            ram.set(index * 8, entry.wrapping_add(index.wrapping_mul(step)) & 0xfff0_0000_0001_ffff);
        }
        let others = [Paging::X86, Paging::X86_PAE, Paging::arm64(12, 52), Paging::arm64(14, 47), Paging::arm64(16, 48)];
        for paging in others.into_iter().chain([FOUR.paging]) {
            for at in [at, at >> 32, at | 0xffff_8000_0000_0000, u64::MAX] {
                if let Ok(physical) = ram.translate(PageTables { paging, ..FOUR }, at) {
                    prop_assert_eq!(physical % 4096, at % 4096);
                }
            }
        }
    }
}
