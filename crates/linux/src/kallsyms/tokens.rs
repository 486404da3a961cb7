//! `kallsyms_token_table` and `kallsyms_token_index`: the text that each byte of a name stands for.

use std::ops::Range;

use exoscope_memory::VirtAddr;
use memchr::memmem;

use super::{Reader, align_up};

/// Every kernel uses each digit in some name, so each stands for itself.
const DIGITS: &[u8] = b"0\x001\x002\x003\x004\x005\x006\x007\x008\x009\x00";
/// Small enough to stay in the processor's cache.
const SEARCH_STEP: usize = 64 << 10;
/// A real table has about a kilobyte.
const MAX_TABLE: usize = 4096;
pub(super) const INDEX_BYTES: usize = 2 * 256;
/// Other tables of digits occur a few times in a kernel.
const MAX_HITS_PER_STEP: usize = 16;

pub(super) struct Tokens {
    /// From the start of the table to the end of its index.
    pub place: Range<VirtAddr>,
    texts: Vec<Vec<u8>>,
}

impl Tokens {
    pub fn search(read: Reader<'_>, range: Range<VirtAddr>) -> impl Iterator<Item = Self> {
        let finder = memmem::Finder::new(DIGITS);
        let mut window = vec![0; SEARCH_STEP + DIGITS.len() - 1];
        (range.start.0..range.end.0).step_by(SEARCH_STEP).map(VirtAddr).flat_map(move |start| {
            let len = window.len().min((range.end - start) as usize);
            read(start, &mut window[..len]);
            let hits = finder.find_iter(&window[..len]).take(MAX_HITS_PER_STEP);
            hits.filter_map(|hit| Self::around(read, start + hit as u64)).collect::<Vec<_>>()
        })
    }

    /// Takes `digits` for the token `0`, and accepts the table if its index agrees throughout.
    fn around(read: Reader<'_>, digits: VirtAddr) -> Option<Self> {
        let origin = digits - MAX_TABLE as u64;
        let mut window = [0; 2 * MAX_TABLE + 256 + INDEX_BYTES];
        read(origin, &mut window);
        let last_nul = memchr::memchr_iter(0, &window[MAX_TABLE..]).nth(255 - usize::from(b'0'))?;
        let table_end = digits + (last_nul as u64 + 1);
        // The tables are aligned as `names` says.
        [8, 4, 256].into_iter().find_map(|alignment| {
            let index_start = align_up(table_end, alignment);
            let index =
                window.get((index_start - origin) as usize..)?.get(..INDEX_BYTES)?.as_chunks().0;
            let offset = |token: usize| usize::from(u16::from_le_bytes(index[token]));
            let start = MAX_TABLE.checked_sub(offset(b'0'.into()))?;
            let mut texts = Vec::new();
            let mut expected = 0;
            for (token, text) in window[start..].split(|&byte| byte == 0).take(256).enumerate() {
                if offset(token) != expected {
                    return None;
                }
                expected += text.len() + 1;
                texts.push(text.to_vec());
            }
            (texts.len() == 256).then(|| Self {
                place: origin + start as u64..index_start + INDEX_BYTES as u64,
                texts,
            })
        })
    }

    pub fn text(&self, token: u8) -> &[u8] {
        &self.texts[usize::from(token)]
    }
}
