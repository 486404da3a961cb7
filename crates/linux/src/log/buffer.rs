//! The log from Linux 3.5 to 5.9: records that follow one another round one buffer.

use std::time::Duration;

use super::LogRecord;
use super::ring::MAX_TEXT;
use crate::look::little_endian;
use crate::{Damage, Kernel, Look, Unreadable, Walk};

/// The size of `struct printk_log`. Its time, its two lengths and its two last bytes have never moved.
const HEADER: usize = 16;

pub(super) fn is_used(kernel: &Kernel) -> bool {
    kernel.symbols.address("log_first_idx").is_some()
}

pub(super) fn read(look: &Look<'_>) -> Result<Walk<LogRecord>, Unreadable> {
    let symbols = &look.kernel.symbols;
    let number =
        |name| Ok::<_, Unreadable>(look.space.word::<u32>(symbols.require(name)?)? as usize);
    let (next, start) = (number("log_next_idx")?, look.follow(symbols.require("log_buf")?)?);
    let mut bytes = vec![0; number("log_buf_len")?.min(MAX_TEXT)];
    look.space.read(start, &mut bytes)?;
    // What was written over during the copy lies before the first record of now.
    let (first, sequence) = look.afresh(&mut Default::default(), |look| {
        let sequence = symbols.address("log_first_seq").map_or(Ok(0), |at| look.space.word(at));
        Ok::<_, Unreadable>((look.space.word::<u32>(symbols.require("log_first_idx")?)?, sequence?))
    })?;
    let header = look
        .kernel
        .structure("printk_log")
        .map_or(HEADER, |record| (record.size() as usize).max(HEADER));
    let (items, is_whole) = records(&bytes, first as usize, next, header, sequence);
    Ok(Walk { items, damage: (!is_whole).then_some(Damage::Malformed(start)) })
}

fn records(
    bytes: &[u8],
    mut at: usize,
    end: usize,
    header: usize,
    first_sequence: u64,
) -> (Vec<LogRecord>, bool) {
    let (mut all, mut has_wrapped) = (Vec::new(), false);
    while at != end {
        let Some(head) = bytes.get(at..at + header) else { return (all, false) };
        let [len, text_len] =
            [8, 10].map(|offset| little_endian(&head[offset..offset + 2]) as usize);
        // A record of no length says that the next is at the start.
        if len == 0 && !std::mem::replace(&mut has_wrapped, true) {
            at = 0;
            continue;
        }
        let Some(text) =
            bytes.get(at + header..at + header + text_len).filter(|_| header + text_len <= len)
        else {
            return (all, false);
        };
        all.push(LogRecord {
            sequence: first_sequence.wrapping_add(all.len() as u64),
            logged_after: Duration::from_nanos(little_endian(&head[..8])),
            level: head[15] >> 5,
            facility: head[14],
            text: text.into(),
        });
        at += len;
    }
    (all, true)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn record(text: &[u8]) -> Vec<u8> {
        let len = (HEADER + text.len()).next_multiple_of(4);
        let mut bytes = [
            &[0; 8][..],
            &(len as u16).to_le_bytes(),
            &(text.len() as u16).to_le_bytes(),
            &[0, 0, 1, 6 << 5],
            text,
        ]
        .concat();
        bytes.resize(len, 0);
        bytes
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn records_are_read_round_the_end(older: Vec<Vec<u8>>, newer: Vec<Vec<u8>>) {
            let [old, new] = [&older, &newer].map(|texts| Vec::from_iter(texts.iter().flat_map(|text| record(text))));
            let bytes = [&new[..], &[7; 4], &old, &[0; HEADER]].concat();
            let (found, is_whole) = records(&bytes, new.len() + 4, new.len(), HEADER, 5);
            prop_assert!(is_whole && found.iter().zip(5..).all(|(record, number)| (record.sequence, record.level, record.facility) == (number, 6, 1)));
            prop_assert_eq!(Vec::from_iter(found.iter().map(|record| record.text.as_bytes().to_vec())), [older, newer].concat());
        }

        #[test]
        fn any_bytes_are_passed_at_most_twice(bytes in prop::collection::vec(prop_oneof![Just(0), Just(16), any::<u8>()], 0..400), first in 0..400_usize, end in 0..400_usize) {
            prop_assert!(records(&bytes, first, end, HEADER, 0).0.len() <= 2 * bytes.len() / HEADER);
        }
    }
}
