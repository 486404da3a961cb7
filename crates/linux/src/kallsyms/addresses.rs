//! `kallsyms_offsets` and `kallsyms_relative_base`, or `kallsyms_addresses`.

use exoscope_memory::{Buffer, VirtAddr};

use super::{Reader, align_up, read_array};

/// A kernel's image is smaller than this, and holds its own symbol table.
const MAX_IMAGE: u64 = 1 << 30;

pub(super) struct Addresses {
    pub offsets: Buffer,
    encoding: Encoding,
    count: usize,
    table: VirtAddr,
}

#[derive(Clone, Copy)]
enum Encoding {
    /// Before 6.15, on kernels for several CPUs: per-CPU symbols are absolute, and the rest count
    /// down from -1 at the base.
    AbsolutePerCpu { base: VirtAddr },
    /// Offsets count up from the base.
    Relative { base: VirtAddr },
    /// From 7.0, each is measured from its own slot.
    FromSlot { table: VirtAddr },
    /// Before 4.6, each is a whole address. With 32 bits, that is an offset from zero.
    Wide,
}

impl Addresses {
    /// Tries each place and encoding, and takes the one that gives a sorted kernel around itself.
    pub fn find(
        read: Reader<'_>,
        count: usize,
        count_address: VirtAddr,
        after_tokens: VirtAddr,
        word: u64,
    ) -> Option<Self> {
        let len = 4 * count as u64;
        let with_base = |table: VirtAddr, alignment| {
            let base = u64::from_le_bytes(read_array(read, align_up(table + len, alignment)));
            let base = VirtAddr(base & u64::MAX >> (64 - 8 * word));
            let counts_down = i32::from_le_bytes(read_array(read, table + (len - 4))) < 0;
            let encoding = if counts_down {
                Encoding::AbsolutePerCpu { base }
            } else {
                Encoding::Relative { base }
            };
            (count_address - base < MAX_IMAGE).then_some((table, encoding))
        };
        let before_base = |alignment| {
            with_base(count_address - alignment - len.next_multiple_of(alignment), alignment)
        };
        let whole =
            if word == 8 { Encoding::Wide } else { Encoding::Relative { base: VirtAddr(0) } };
        let without_base =
            |alignment| (count_address - (word * count as u64).next_multiple_of(alignment), whole);
        let places = [
            // Linux 6.4 moved them from before the count to behind the tokens.
            before_base(word),
            with_base(align_up(after_tokens, word), word),
            Some((after_tokens, Encoding::FromSlot { table: after_tokens })),
            before_base(256),
            Some(without_base(word)),
            Some(without_base(256)),
        ];
        places.into_iter().flatten().find_map(|(table, encoding)| {
            let mut offsets =
                Buffer::new(if let Encoding::Wide = encoding { 8 * count } else { 4 * count });
            read(table, &mut offsets);
            let found = Self { offsets, encoding, count, table };
            let surrounds_table = found.get(0) < count_address
                && found.get(count - 1).0.abs_diff(count_address.0) < MAX_IMAGE;
            (surrounds_table && found.is_sorted()).then_some(found)
        })
    }

    pub fn tables(&self, word: u64) -> Vec<(&'static str, VirtAddr)> {
        let (offsets, base) =
            (("kallsyms_offsets", self.table), align_up(self.table + 4 * self.count as u64, word));
        match self.encoding {
            Encoding::Wide | Encoding::Relative { base: VirtAddr(0) } => {
                vec![("kallsyms_addresses", self.table)]
            }
            Encoding::FromSlot { .. } => vec![offsets],
            _ => vec![offsets, ("kallsyms_relative_base", base)],
        }
    }

    /// In a plain loop, the compiler asks for the encoding once.
    fn is_sorted(&self) -> bool {
        let mut last = VirtAddr(0);
        for index in 0..self.count {
            let next = self.get(index);
            if next < last {
                return false;
            }
            last = next;
        }
        true
    }

    #[inline(always)]
    pub fn get(&self, index: usize) -> VirtAddr {
        let offset = || i32::from_le_bytes(self.offsets.as_chunks().0[index]);
        match self.encoding {
            Encoding::AbsolutePerCpu { .. } if offset() >= 0 => VirtAddr(offset() as u64),
            Encoding::AbsolutePerCpu { base } => base + !offset() as u64,
            Encoding::Relative { base } => base + u64::from(offset() as u32),
            Encoding::FromSlot { table } => table + 4 * index as u64 + i64::from(offset()) as u64,
            Encoding::Wide => VirtAddr(u64::from_le_bytes(self.offsets.as_chunks().0[index])),
        }
    }

    /// How many symbols lie below an address.
    pub fn count_below(&self, address: VirtAddr) -> usize {
        let (mut low, mut high) = (0, self.count);
        while low < high {
            let middle = low.midpoint(high);
            if self.get(middle) < address { low = middle + 1 } else { high = middle }
        }
        low
    }
}
