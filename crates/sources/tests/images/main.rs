//! Every parser of images, on files that are whole, cut off and forged.

mod samples;

use exoscope_memory::{PhysAddr, Source};
use exoscope_sources::open_bytes;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed};

use self::samples::{FORMATS, FRAMES, Ram, page};

fn any_ram() -> impl Strategy<Value = Ram> {
    prop::collection::btree_map(0..FRAMES, any::<u8>(), 1..6)
}

/// The pages that can be read, under the likeliest layout.
fn pages(source: &Source) -> Vec<(u64, Vec<u8>)> {
    let read = |frame| {
        let mut page = vec![0; 4096];
        source.layouts[0].read(PhysAddr(frame << 12), &mut page).ok().map(|()| (frame, page))
    };
    (0..FRAMES).filter_map(read).collect()
}

proptest! {
    #![proptest_config(Config { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn each_page_is_read_and_every_other_is_absent(ram in any_ram()) {
        let expected = Vec::from_iter(ram.iter().map(|(&frame, &first)| (frame, page(first))));
        for (name, write) in FORMATS {
            let source = open_bytes(write(&ram)).expect(name);
            prop_assert!(pages(&source) == expected, "{}", name);
            prop_assert_eq!(source.account.cut_off, None, "{}", name);
        }
    }

    #[test]
    fn what_is_cut_off_is_told_and_never_made_up(ram in any_ram(), cut in any::<Index>()) {
        for (name, write) in FORMATS {
            let mut file = write(&ram);
            file.truncate(cut.index(file.len()));
            // Where one of these ranges ends, nothing says that another would follow.
            let may_seem_whole = name == "lime" && file.len() % (4096 + 32) == 0 || name == "avml";
            let Ok(source) = open_bytes(file) else { continue };
            let held = pages(&source);
            prop_assert!(held.iter().all(|(frame, bytes)| ram.get(frame).is_some_and(|&first| page(first) == *bytes)), "{}", name);
            prop_assert!(held.len() == ram.len() || may_seem_whole || source.account.cut_off.is_some(), "{}", name);
        }
    }

    /// Headers lie at the starts of pages and at the end of the file.
    #[test]
    fn forged_words_cause_no_panic(
        ram in any_ram(),
        edits in prop::collection::vec((0..6_usize, 0..460_usize, any::<bool>(), 0..64_u32, -2..3_i64), 1..5),
    ) {
        for (name, write) in FORMATS {
            let whole = write(&ram);
            for &(page, within, is_big, shift, near) in &edits {
                let (mut file, word) = (whole.clone(), (1_u64 << shift).wrapping_add_signed(near));
                let at = if page == 5 { file.len().saturating_sub(within) } else { page * 4096 + within };
                let at = at % (file.len() - 8);
                file[at..at + 8].copy_from_slice(&if is_big { word.to_be_bytes() } else { word.to_le_bytes() });
                match open_bytes(file) {
                    Ok(source) => prop_assert!(pages(&source).len() as u64 * 4096 <= source.layouts[0].size(), "{}", name),
                    Err(error) => prop_assert!(!error.to_string().is_empty()),
                }
            }
        }
    }
}

/// The writes of a flattened file may leave gaps, in which any table could claim to lie.
#[test]
fn a_table_in_a_gap_is_refused() {
    let mut file = FORMATS[2].1(&Ram::from([(1, 1)]));
    // The size of the bitmaps, in the first piece, and the count of frames, in the second.
    file[4096 + 16 + 436..][..4].copy_from_slice(&(1_u32 << 22).to_le_bytes());
    file[4096 + 32 + 4096 + 96..][..8].copy_from_slice(&(1_u64 << 36).to_le_bytes());
    file.truncate(file.len() - 16);
    file.extend([1 << 40, 8, 0].map(u64::to_be_bytes).concat());
    assert!(open_bytes(file).err().unwrap().to_string().contains("its map of pages"));
}

#[test]
fn absurd_sizes_are_refused() {
    let huge = (1_u64 << 60).to_le_bytes();
    let forgeries: [(&str, usize, &[u8]); 9] = [
        ("elf", 64 + 32, &huge),
        ("kdump", 4096 + 96, &huge),
        ("flattened", 4096, &[0x10]),
        ("lime", 16, &huge),
        ("avml", 16, &huge),
        ("xen-core", 64 + 4 * 64 + 32, &huge),
        ("xen-save", 116, &[0xff; 4]),
        ("migration", 36, &[0x10]),
        ("qcow2", 60, &[0xff; 4]),
    ];
    for (name, at, bytes) in forgeries {
        let write = FORMATS.iter().find(|format| format.0 == name).unwrap().1;
        let mut file = write(&Ram::from([(1, 1)]));
        file[at..][..bytes.len()].copy_from_slice(bytes);
        let refusal = open_bytes(file).err().expect(name).to_string();
        assert!(
            refusal.contains("it claims ") && refusal.contains("the limit is"),
            "{name}: {refusal}"
        );
    }
}
