//! `kallsyms_num_syms`, `kallsyms_names` and `kallsyms_markers`, which precede the token table.

use exoscope_memory::{Buffer, VirtAddr};

use super::tokens::{INDEX_BYTES, Tokens};
use super::{Reader, align_up, read_array};

/// A marker gives the offset of every 256th name.
const NAMES_PER_MARKER: usize = 256;
/// Distributions' kernels have up to 400,000 symbols, whose names take 5 MiB.
const MAX_SYMBOLS: usize = 2 << 20;
const MAX_DISTANCE: u64 = 32 << 20;
/// `KSYM_NAME_LEN`, and the type.
const MAX_NAME: usize = 513;
const MAX_BLOCK: usize = NAMES_PER_MARKER * (MAX_NAME + 2);
/// Bounds what forged markers can make us read and decode.
const MAX_PROBES: usize = 20_000;
const MAX_DECODINGS: usize = 4;
const MAX_COLLISIONS: usize = 256;
const SEARCH_STEP: usize = 64 << 10;

pub(super) struct Names {
    /// Where `kallsyms_num_syms` is.
    pub count_address: VirtAddr,
    /// The same of `kallsyms_names` and `kallsyms_markers`.
    places: [VirtAddr; 2],
    tokens: Tokens,
    pub bytes: Buffer,
    markers: Vec<usize>,
    fingerprints: Vec<u16>,
}

/// One way in which kernels have arranged the tables between the count and the tokens.
#[derive(Clone, Copy)]
struct Arrangement {
    alignment: u64,
    marker_size: u64,
    /// Bytes for each symbol between the markers and the tokens.
    sequence_size: u64,
}

const ARRANGEMENTS: [Arrangement; 7] = [
    // From 4.20 to 6.1, and from 6.4 to 6.19.
    Arrangement { alignment: 8, marker_size: 4, sequence_size: 0 },
    // 6.2, 6.3 and stable 6.1 have `kallsyms_seqs_of_names` here.
    Arrangement { alignment: 8, marker_size: 4, sequence_size: 3 },
    // From 7.0, and with 32 bits.
    Arrangement { alignment: 4, marker_size: 4, sequence_size: 0 },
    // Before 4.20.
    Arrangement { alignment: 8, marker_size: 8, sequence_size: 0 },
    // With 32 bits, where the sequence is.
    Arrangement { alignment: 4, marker_size: 4, sequence_size: 3 },
    // Old kernels ask for `.align 8`, which on arm64 counts bits.
    Arrangement { alignment: 256, marker_size: 4, sequence_size: 0 },
    Arrangement { alignment: 256, marker_size: 8, sequence_size: 0 },
];

/// Where the tables would be if some word were the count.
struct Guess {
    count_address: VirtAddr,
    count: usize,
    names: VirtAddr,
    markers: VirtAddr,
    arrangement: Arrangement,
}

impl Names {
    /// Tries each word before the tokens as the count, which fixes where everything else must be.
    pub fn before(read: Reader<'_>, tokens: Tokens) -> Option<Self> {
        let end = tokens.place.start;
        let mut window = vec![0; SEARCH_STEP];
        let guesses = (1..=MAX_DISTANCE / SEARCH_STEP as u64).flat_map(|step| {
            let start = end - step * SEARCH_STEP as u64;
            read(start, &mut window);
            let mut guesses = Vec::new();
            // A name takes two bytes at least.
            let most = MAX_SYMBOLS.min(step as usize * SEARCH_STEP / 2);
            for (index, count) in counts(&window, most).rev() {
                let at = start + 4 * index as u64;
                guesses
                    .extend(ARRANGEMENTS.iter().filter_map(|&way| Guess::new(at, count, end, way)));
            }
            guesses
        });
        let likely = guesses.take(MAX_PROBES).filter(|guess| guess.markers_fit(read));
        let (
            Guess { count_address, names, markers: markers_address, .. },
            (bytes, markers, fingerprints),
        ) = likely
            .take(MAX_DECODINGS)
            .find_map(|guess| guess.decode(read, &tokens).map(|decoded| (guess, decoded)))?;
        Some(Self {
            count_address,
            places: [names, markers_address],
            tokens,
            bytes,
            markers,
            fingerprints,
        })
    }

    pub fn tables(&self) -> [(&'static str, VirtAddr); 5] {
        [
            ("kallsyms_num_syms", self.count_address),
            ("kallsyms_names", self.places[0]),
            ("kallsyms_markers", self.places[1]),
            ("kallsyms_token_table", self.tokens.place.start),
            ("kallsyms_token_index", self.tokens.place.end - INDEX_BYTES as u64),
        ]
    }

    pub fn len(&self) -> usize {
        self.fingerprints.len()
    }

    pub fn position(&self, name: &str) -> Option<usize> {
        const BLOCK: usize = 64;
        let wanted = fingerprint(name.as_bytes());
        // Asking of a whole block, with no early exit, lets the compiler use vector instructions.
        let has_match =
            |block: &[u16]| block.iter().fold(false, |found, &other| found | (other == wanted));
        let blocks =
            self.fingerprints.chunks(BLOCK).enumerate().filter(|(_, block)| has_match(block));
        let matches = blocks
            .flat_map(|(number, block)| (number * BLOCK..).zip(block))
            .filter(|&(_, &other)| other == wanted);
        let mut indices = matches.map(|(index, _)| index).take(MAX_COLLISIONS);
        indices.find(|&index| self.expand(index).get(1..) == Some(name.as_bytes()))
    }

    /// The symbols that may have one of these names, in one pass.
    pub fn candidates<'n>(
        &self,
        names: impl Iterator<Item = &'n [u8]>,
    ) -> impl Iterator<Item = usize> {
        let mut is_wanted = vec![false; 1 << u16::BITS];
        names.for_each(|name| is_wanted[usize::from(fingerprint(name))] = true);
        (0..self.len()).filter(move |&index| is_wanted[usize::from(self.fingerprints[index])])
    }

    /// A symbol's type and name.
    pub fn expand(&self, index: usize) -> Vec<u8> {
        let mut rest = &self.bytes[self.markers[index / NAMES_PER_MARKER]..];
        let name = std::iter::from_fn(|| next_name(&mut rest))
            .nth(index % NAMES_PER_MARKER)
            .unwrap_or_default();
        name.iter().flat_map(|&token| self.tokens.text(token)).take(MAX_NAME).copied().collect()
    }
}

impl Guess {
    fn new(
        count_address: VirtAddr,
        count: usize,
        tokens: VirtAddr,
        arrangement: Arrangement,
    ) -> Option<Self> {
        let Arrangement { alignment, marker_size, sequence_size } = arrangement;
        let markers_len =
            (count.div_ceil(NAMES_PER_MARKER) as u64 * marker_size).next_multiple_of(alignment);
        let trailer = markers_len + (count as u64 * sequence_size).next_multiple_of(alignment);
        let names = count_address + alignment;
        (count_address.0.is_multiple_of(alignment)
            && tokens - count_address >= alignment + 2 * count as u64 + trailer)
            .then_some(Self { count_address, count, names, markers: tokens - trailer, arrangement })
    }

    fn marker(&self, read: Reader<'_>, number: usize) -> u64 {
        u32::from_le_bytes(read_array(
            read,
            self.markers + number as u64 * self.arrangement.marker_size,
        ))
        .into()
    }

    fn markers_fit(&self, read: Reader<'_>) -> bool {
        let last = (self.count - 1) / NAMES_PER_MARKER;
        let last_names = (self.count - last * NAMES_PER_MARKER) as u64;
        self.marker(read, 0) == 0
            && (self.markers - self.names).checked_sub(self.marker(read, last)).is_some_and(
                |left| (2 * last_names..=last_names * (MAX_NAME as u64 + 2) + 256).contains(&left),
            )
            && self.first_names_fit(read)
    }

    /// Spares reading all the names for a guess that is off by a word.
    fn first_names_fit(&self, read: Reader<'_>) -> bool {
        let mut bytes = vec![0; (self.marker(read, 1) as usize).min(MAX_BLOCK)];
        read(self.names, &mut bytes);
        let mut rest = &bytes[..];
        std::iter::from_fn(|| next_name(&mut rest)).count() == NAMES_PER_MARKER
    }

    /// The names' bytes, markers and fingerprints, if they agree with the markers and end in place.
    fn decode(&self, read: Reader<'_>, tokens: &Tokens) -> Option<(Buffer, Vec<usize>, Vec<u16>)> {
        let mut bytes = Buffer::new((self.markers - self.names) as usize);
        read(self.names, &mut bytes);
        let marker_size = self.arrangement.marker_size as usize;
        let mut stored = vec![0; self.count.div_ceil(NAMES_PER_MARKER) * marker_size];
        read(self.markers, &mut stored);
        let marker = |bytes: &[u8]| u32::from_le_bytes(bytes.as_chunks().0[0]) as usize;
        let markers: Vec<usize> = stored.chunks_exact(marker_size).map(marker).collect();

        let whole: [u16; 256] = std::array::from_fn(|token| fingerprint(tokens.text(token as u8)));
        // A name's first character is its type.
        let first: [u16; 256] = std::array::from_fn(|token| {
            fingerprint(tokens.text(token as u8).get(..1).unwrap_or_default())
        });
        let mut fingerprints = Vec::with_capacity(self.count);
        let mut sums = vec![0_u16; MAX_BLOCK + 1];
        let mut rest = &bytes[..];
        for (number, &marker) in markers.iter().enumerate() {
            let block =
                bytes.get(marker..markers.get(number + 1).copied().unwrap_or(bytes.len()))?;
            if marker != bytes.len() - rest.len() || block.len() > MAX_BLOCK {
                return None;
            }
            // With running sums, a name needs no loop of its own, whose end could not be predicted.
            let mut sum = 0_u16;
            let sums = &mut sums[..=block.len()];
            for (&token, slot) in block.iter().zip(&mut sums[1..]) {
                sum = sum.wrapping_add(whole[usize::from(token)]);
                *slot = sum;
            }
            for _ in 0..NAMES_PER_MARKER.min(self.count - fingerprints.len()) {
                let name = next_name(&mut rest)?;
                let end = bytes.len() - rest.len() - marker;
                let sum = sums.get(end)?.wrapping_sub(sums[end - name.len()]);
                fingerprints.push(sum.wrapping_sub(first[usize::from(*name.first()?)]));
            }
        }
        let end = align_up(self.markers - rest.len() as u64, self.arrangement.alignment);
        (end == self.markers).then_some((bytes, markers, fingerprints))
    }
}

/// The words of a window that may count up to `most` symbols, each with its index.
fn counts(window: &[u8], most: usize) -> impl DoubleEndedIterator<Item = (usize, usize)> {
    const BLOCK: usize = 32;
    const LEAST: u32 = NAMES_PER_MARKER as u32 + 1;
    let span = most as u32 - LEAST;
    let is_count = move |word: &[u8; 4]| u32::from_le_bytes(*word).wrapping_sub(LEAST) <= span;
    // As in `position`, a whole block is asked at once.
    let blocks = window.as_chunks::<4>().0.as_chunks::<BLOCK>().0.iter().enumerate();
    blocks
        .filter(move |(_, block)| block.iter().fold(false, |found, word| found | is_count(word)))
        .flat_map(|(number, block)| (number * BLOCK..(number + 1) * BLOCK).zip(block))
        .filter(move |(_, word)| is_count(word))
        .map(|(index, word)| (index, u32::from_le_bytes(*word) as usize))
}

/// Takes one name's tokens off the front.
#[inline]
fn next_name<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let mut len = usize::from(*rest.split_off_first()?);
    // From 6.1 a length may take two bytes. Before, no name was long enough to set the top bit.
    if len >= 0x80 {
        len = len & 0x7f | usize::from(*rest.split_off_first()?) << 7;
    }
    rest.split_off(..len)
}

/// A sum, so that a name's is the sum of its tokens'.
fn fingerprint(text: &[u8]) -> u16 {
    let scatter = |byte: u8| (u32::from(byte).pow(3).wrapping_mul(0x9e37_79b1) >> 16) as u16;
    text.iter().fold(0, |sum, &byte| sum.wrapping_add(scatter(byte)))
}
