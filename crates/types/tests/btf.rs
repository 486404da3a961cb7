//! BTF that is spelled out here, whole and forged.

use exoscope_types::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;

//                      1    6     12   17   22   27    33
const NAMES: &[u8] = b"\0task\0flags\0comm\0next\0busy\0state\0DEAD\0";

const fn info(kind: u32, count: u32) -> u32 {
    kind << 24 | count
}

#[rustfmt::skip]
const RECORDS: &[u32] = &[
    0, info(1, 0), 4, 32,            // 1: a 4-byte integer
    0, info(10, 0), 1,               // 2: const 1
    0, info(3, 0), 0, 2, 1, 5,       // 3: five of 2
    0, info(2, 0), 6,                // 4: pointer to 6
    0, info(5, 2), 8,                // 5: an anonymous union
        17, 4, 0,                    //    next
        27, 1, 0,                    //    state
    1, 1 << 31 | info(4, 4), 40,     // 6: struct task, with bit fields
        6, 2, 0,                     //    flags
        22, 1, 1 << 24 | 43,         //    busy:1, at bit 43
        0, 5, 64,                    //    the union, at byte 8
        12, 3, 128,                  //    comm, at byte 16
    27, info(6, 1), 4, 33, 7,        // 7: enum state { DEAD = 7 }
];

/// `kinds` is the layout section of the longer header, if any.
fn blob(records: &[u32], kinds: &[u32]) -> Vec<u8> {
    let (types, layout) = (records.len() as u32 * 4, kinds.len() as u32 * 4);
    let mut header = vec![0x01_eb9f, 24, 0, types, types + layout, NAMES.len() as u32];
    if !kinds.is_empty() {
        header[1] = 32;
        header.extend([types, layout]);
    }
    let words = header.iter().chain(records).chain(kinds);
    words.flat_map(|word| word.to_le_bytes()).chain(NAMES.iter().copied()).collect()
}

fn question(types: &Types) -> Result<(u64, u64, u64), MissingType> {
    let task = types.structure("task")?;
    let comm = task.require("comm")?.array()?;
    let far = task.require("next")?.pointee()?.integer("state")?;
    Ok((comm.element(4)?.offset(), far.offset, task.require("busy")?.flag()?.offset))
}

#[test]
fn members_are_found_through_qualifiers_unions_and_pointers() {
    let types = Types::from_btf(blob(RECORDS, &[])).unwrap();
    let task = types.structure("task").unwrap();
    assert_eq!(task.integer("flags"), Ok(Integer { offset: 0, size: 4 }));
    assert_eq!(task.integer("next"), Ok(Integer { offset: 8, size: 8 }));
    assert_eq!(task.require("busy").unwrap().flag(), Ok(Flag { offset: 5, mask: 8 }));
    assert_eq!(question(&types), Ok((32, 8, 5)));
    assert_eq!(types.enumerator("state", "DEAD"), Ok(7));
}

/// Each member of a task with its type, and a symbol table that has one.
fn explore(types: &Types) -> Option<(String, serde_json::Value)> {
    let task = types.lookup("task")?;
    let describe = |name: &[u8]| {
        let name = String::from_utf8_lossy(name);
        let Field { bit_offset, of_type, .. } = types.field(task, &name)?;
        Some(format!("{name}@{bit_offset} {}; ", String::from_utf8_lossy(&types.spell(of_type))))
    };
    let symbol = TableSymbol {
        name: "all".into(),
        address: 9,
        of_type: types.lookup("struct task *[3]"),
        contents: None,
    };
    let table = serde_json::from_str(&types.symbol_table(&[symbol])?).expect("it is JSON");
    Some((types.field_names(task).into_iter().filter_map(describe).collect(), table))
}

#[test]
fn any_type_is_spelled_and_written_for_volatility() {
    let (members, table) = explore(&Types::from_btf(blob(RECORDS, &[])).unwrap()).unwrap();
    assert_eq!(members, "flags@0 ; busy@43 ; next@64 struct task *; state@64 ; comm@128 [5]; ");
    let (fields, task) =
        (&table["user_types"]["task"]["fields"], json!({"kind": "struct", "name": "task"}));
    let bit = &fields["busy"];
    assert_eq!(
        json!([bit["offset"], bit["type"]["bit_position"], bit["type"]["bit_length"]]),
        json!([4, 11, 1])
    );
    assert_eq!(fields["unnamed_field_2"]["anonymous"], true);
    assert_eq!(table["enums"]["state"]["constants"], json!({"DEAD": 7}));
    assert_eq!(
        table["symbols"]["all"]["type"],
        json!({"kind": "array", "count": 3, "subtype": {"kind": "pointer", "subtype": task}})
    );
}

#[test]
fn what_is_missing_is_named() {
    let types = Types::from_btf(blob(RECORDS, &[])).unwrap();
    let task = types.structure("task").unwrap();
    let text = |missing: Option<MissingType>| missing.unwrap().to_string();
    assert_eq!(text(types.structure("tas").err()), "the kernel's types have no struct tas");
    assert_eq!(text(task.require("flag").err()), "the kernel's types have no member task.flag");
    assert_eq!(text(task.integer("comm").err()), "the kernel's types have no integer task.comm");
    assert!(task.require("comm").unwrap().array().unwrap().element(5).is_err());
}

#[test]
fn a_longer_header_gives_the_length_of_a_future_kind() {
    let records = [RECORDS, &[0, info(20, 2), 0, 9, 9, 9], &[0, info(2, 0), 1]].concat();
    let mut kinds = [0; 21];
    kinds[20] = 0x04_04;
    assert_eq!(Types::from_btf(blob(&records, &kinds)).unwrap().count(), 9);
    assert_eq!(
        Types::from_btf(blob(&records, &[])).err(),
        Some(BtfError::UnknownKind { id: 8, kind: 20 })
    );
}

#[test]
fn each_kind_of_damage_has_its_error() {
    let whole = blob(RECORDS, &[]);
    let error = |bytes: &[u8]| Types::from_btf(bytes.to_vec()).err();
    assert_eq!(error(&whole[1..]), Some(BtfError::NoHeader));
    assert_eq!(error(&whole[..whole.len() - 1]), Some(BtfError::SectionOutside("string")));
    assert_eq!(error(&blob(&[1, info(4, 0xff_ffff), 8], &[])), Some(BtfError::CutOff(1)));
}

#[test]
fn types_that_contain_themselves_end_the_search() {
    let mut records = vec![1, info(4, 1002), 8, 12, 2, 0, 17, 3, 0];
    records.extend([0, 1, 0].repeat(1000)); // a thousand anonymous copies of itself
    records.extend([0, info(8, 0), 2]); // 2: a typedef of itself
    records.extend([0, info(3, 0), 0, 3, 1, 1]); // 3: an array of itself
    let types = Types::from_btf(blob(&records, &[])).unwrap();
    let task = types.structure("task").unwrap();
    assert!(task.member("flags").is_none());
    assert!(task.require("comm").unwrap().size().is_err());
    assert!(task.require("next").unwrap().size().is_err());
    assert!(explore(&types).is_some());
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 5000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn forged_bytes_cause_no_panic(edits in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 1..6)) {
        let mut bytes = blob(RECORDS, &[]);
        for (place, byte) in edits {
            *place.get_mut(&mut bytes) = byte;
        }
        let len = bytes.len();
        if let Ok(types) = Types::from_btf(bytes) {
            prop_assert!(types.count() <= len / 12);
            let _ = (question(&types), explore(&types));
        }
    }

    #[test]
    fn any_spelling_is_a_type_or_none(spelling in r"(struct |const |task|void|[ *\[\]0-9é]){0,8}") {
        let types = Types::from_btf(blob(RECORDS, &[])).unwrap();
        if let Some(found) = types.lookup(&spelling) {
            prop_assert_eq!(types.lookup(str::from_utf8(&types.spell(found)).unwrap()), Some(found));
        }
    }
}
