//! One structure, as Volatility's table and as the compiler's DWARF.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;
use std::sync::LazyLock;

use exoscope_types::{SymbolTable, Types, btf_of_dwarf};
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

const TABLE: &[u8] = include_bytes!("table.json");
const SOURCE: &str = "struct task_struct { enum state { LIVE, GONE = -1 } state; int :2, flag:1; \
    union { struct task_struct *next; int counts[4]; }; int pid; } init_task;";

type Sections = BTreeMap<&'static str, Vec<u8>>;

static DWARF: LazyLock<Sections> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("a.c"), SOURCE).unwrap();
    let section = |name| {
        let script =
            format!("gcc -g -shared -nostdlib a.c && objcopy --dump-section {name}=part a.out");
        assert!(
            Command::new("sh")
                .args(["-c", &script])
                .current_dir(&folder)
                .status()
                .unwrap()
                .success()
        );
        (name, fs::read(folder.path().join("part")).unwrap())
    };
    [".debug_info", ".debug_abbrev", ".debug_str", ".debug_line", ".debug_line_str"]
        .map(section)
        .into()
});

fn of_dwarf(sections: &Sections) -> Option<Vec<u8>> {
    btf_of_dwarf(|name| sections.get(name).map_or(&[], Vec::as_slice), 8).ok()
}

fn places(btf: Vec<u8>) -> Option<Vec<(u64, u64)>> {
    let types = Types::from_btf(btf).ok()?;
    let task = types.structure("task_struct").ok()?;
    let place = |name| {
        task.require(name).ok().and_then(|member| Some((member.offset(), member.size().ok()?)))
    };
    ["state", "next", "counts", "pid"].into_iter().map(place).collect()
}

#[test]
fn both_give_the_layout_that_c_does() {
    let table = SymbolTable::parse(TABLE).unwrap();
    assert_eq!(table.symbols, [("init_task".into(), 4096)]);
    for btf in [table.btf, of_dwarf(&DWARF).unwrap()] {
        assert_eq!(places(btf), Some(vec![(0, 4), (8, 8), (8, 16), (24, 4)]));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 3000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn forged_dwarf_causes_no_panic(edits in prop::collection::vec((any::<bool>(), any::<Index>(), any::<u8>()), 1..4)) {
        let mut sections = DWARF.clone();
        for (is_info, place, byte) in edits {
            *place.get_mut(sections.get_mut(if is_info { ".debug_info" } else { ".debug_abbrev" }).unwrap()) = byte;
        }
        if let Some(btf) = of_dwarf(&sections) {
            prop_assert!(btf.len() < 4096);
            places(btf);
        }
    }

    #[test]
    fn forged_numbers_in_a_table_cause_no_panic(place in any::<Index>(), shift in 0..64_u32, less in 0..2_u64) {
        let digits = Vec::from_iter((0..TABLE.len()).filter(|&at| TABLE[at].is_ascii_digit()));
        let (at, number) = (*place.get(&digits), ((1 << shift) - less).to_string());
        if let Ok(table) = SymbolTable::parse(&[&TABLE[..at], number.as_bytes(), &TABLE[at + 1..]].concat()) {
            prop_assert!(table.btf.len() < 4096);
            places(table.btf);
        }
    }
}
