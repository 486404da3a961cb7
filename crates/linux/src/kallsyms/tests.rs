//! Each layout from 4.15 on, written by an encoder that shares nothing with the decoder.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const TEXT: u64 = 0xffff_ffff_8900_0000;
const RODATA: u64 = TEXT + 0x4000;
const VERSIONS: [(u32, u32); 7] = [(4, 15), (4, 20), (6, 1), (6, 2), (6, 4), (6, 15), (7, 0)];

fn symbols(version: (u32, u32), count: usize) -> Vec<Symbol> {
    let symbol = |index: usize| {
        let per_cpu = index < 3 && version < (6, 15);
        let name = match index {
            9 if version >= (6, 1) => "long".repeat(70),
            _ => format!("__x64_sys_{}_{index}", "read".repeat(index % 4)),
        };
        // Every two symbols are aliases.
        let address = if per_cpu { index as u64 * 8 } else { TEXT + index as u64 / 2 * 256 };
        Symbol {
            address: VirtAddr(address),
            kind: if per_cpu { b'A' } else { b't' },
            name: name.as_str().into(),
        }
    };
    (0..count).map(symbol).collect()
}

fn encode(version: (u32, u32), symbols: &[Symbol]) -> Vec<u8> {
    let tokens: Vec<Vec<u8>> = (0..=255)
        .map(|byte| match byte {
            0 => b"t__x64_sys_".to_vec(),
            1 => b"read".to_vec(),
            2..=32 | 127.. => Vec::new(),
            _ => vec![byte],
        })
        .collect();
    let (mut names, mut markers) = (Vec::new(), Vec::new());
    for (index, symbol) in symbols.iter().enumerate() {
        if index % 256 == 0 {
            markers.extend(
                &(names.len() as u64).to_le_bytes()[..if version < (4, 20) { 8 } else { 4 }],
            );
        }
        let text = format!("{}{}", symbol.kind as char, symbol.name)
            .replace("t__x64_sys_", "\0")
            .replace("read", "\x01");
        match text.len() {
            len @ ..128 => names.push(len as u8),
            len => names.extend([len as u8 | 0x80, (len >> 7) as u8]),
        }
        names.extend(text.bytes());
    }
    let table: Vec<u8> = tokens.iter().flat_map(|text| text.iter().copied().chain([0])).collect();
    let starts = tokens
        .iter()
        .scan(0, |next, text| Some(std::mem::replace(next, *next + text.len() as u16 + 1)));
    let index: Vec<u8> = starts.flat_map(u16::to_le_bytes).collect();
    let sequence: Vec<u8> =
        (0..symbols.len()).flat_map(|index| [0, (index >> 8) as u8, index as u8]).collect();

    let order = match version {
        _ if version < (6, 2) => "offsets base count names markers table index",
        _ if version < (6, 4) => "offsets base count names markers sequence table index",
        _ if version < (7, 0) => "count names markers table index offsets base sequence",
        _ => "count names markers table index offsets sequence",
    };
    // Something else that lists the digits comes first, as in real kernels.
    let mut image = b"0\x001\x002\x003\x004\x005\x006\x007\x008\x009\x00".repeat(3);
    for part in order.split(' ') {
        image.resize(image.len().next_multiple_of(if version < (7, 0) { 8 } else { 4 }), 0);
        let here = RODATA + image.len() as u64;
        let offset = |(slot, symbol): (u64, &Symbol)| match symbol.address.0 {
            address if version >= (7, 0) => address.wrapping_sub(here + 4 * slot) as u32,
            address if version >= (6, 15) => (address - TEXT) as u32,
            address if address < TEXT => address as u32,
            address => (TEXT - 1).wrapping_sub(address) as u32,
        };
        match part {
            "offsets" => image.extend((0..).zip(symbols).map(offset).flat_map(u32::to_le_bytes)),
            "base" => image.extend(TEXT.to_le_bytes()),
            "count" => image.extend((symbols.len() as u32).to_le_bytes()),
            "names" => image.extend(&names),
            "markers" => image.extend(&markers),
            "sequence" => image.extend(&sequence),
            "table" => image.extend(&table),
            _ => image.extend(&index),
        }
    }
    image
}

fn decode(image: &[u8]) -> Option<Symbols> {
    let read = |at: VirtAddr, into: &mut [u8]| {
        into.fill(0);
        let start = at.0.max(RODATA);
        let from = image.get((start - RODATA) as usize..).unwrap_or_default();
        let into = into.get_mut((start - at.0) as usize..).unwrap_or_default();
        let len = from.len().min(into.len());
        into[..len].copy_from_slice(&from[..len]);
    };
    Symbols::find(&read, &[VirtAddr(RODATA)..VirtAddr(RODATA + image.len() as u64)], 8)
}

#[test]
fn addresses_lead_back_to_names() {
    let found = decode(&encode((6, 4), &symbols((6, 4), 600))).unwrap();
    let names: Vec<String> =
        found.at(VirtAddr(TEXT + 512)).map(|symbol| symbol.name.to_string()).collect();
    assert_eq!(names, ["__x64_sys__4", "__x64_sys_read_5"]);
    assert_eq!(found.containing(VirtAddr(TEXT + 767)).unwrap().name, "__x64_sys_read_5");
    assert_eq!(found.after(VirtAddr(TEXT + 512)), Some(VirtAddr(TEXT + 768)));
    assert_eq!(found.containing(VirtAddr(0x7fff_0000)), None);
    assert_eq!(found.containing(VirtAddr(0xffff_ffff_c000_0000)), None);
    // An anagram has the same fingerprint.
    assert_eq!(found.address("__x64_sys_dear_5"), None);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn every_layout_decodes_to_what_was_encoded(version in prop::sample::select(&VERSIONS[..]), count in 300..1100_usize) {
        let symbols = symbols(version, count);
        let found = decode(&encode(version, &symbols)).expect("the tables are found");
        prop_assert_eq!(&found.iter().collect::<Vec<_>>(), &symbols);
        for symbol in symbols.iter().step_by(9) {
            prop_assert_eq!(found.address(&symbol.name.to_string()), Some(symbol.address));
        }
    }

    #[test]
    fn forged_tables_are_refused_or_stay_usable(
        version in prop::sample::select(&VERSIONS[..]),
        edits in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 1..4),
    ) {
        let mut image = encode(version, &symbols(version, 300));
        for (place, byte) in edits {
            *place.get_mut(&mut image) = byte;
        }
        if let Some(found) = decode(&image) {
            prop_assert!(found.count() <= image.len() / 2);
            prop_assert!(found.iter().map(|symbol| symbol.address).is_sorted());
        }
    }
}
