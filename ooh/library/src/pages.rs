//! Sets of pages. Every operation takes one pass over its operands.

use std::ops::Range;

/// Ranges of addresses in order, of which none is empty and no two touch.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Pages(Vec<Range<u64>>);

impl Pages {
    pub fn ranges(&self) -> &[Range<u64>] {
        &self.0
    }

    pub fn bytes(&self) -> u64 {
        self.0.iter().map(|range| range.end - range.start).sum()
    }

    /// From the first address to the last.
    pub fn hull(&self) -> Option<Range<u64>> {
        Some(self.0.first()?.start..self.0.last()?.end)
    }

    /// Adds a range that starts no earlier than any other.
    #[inline]
    pub fn push(&mut self, range: Range<u64>) {
        match self.0.last_mut() {
            _ if range.is_empty() => {}
            Some(last) if range.start <= last.end => last.end = last.end.max(range.end),
            _ => self.0.push(range),
        }
    }

    pub fn covers(&self, range: &Range<u64>) -> bool {
        self.within(range).next().as_ref() == Some(range)
    }

    /// The parts of the set that lie in a range.
    pub fn within(&self, range: &Range<u64>) -> impl Iterator<Item = Range<u64>> + use<'_> {
        let (start, end) = (range.start, range.end);
        let rest = &self.0[self.0.partition_point(|own| own.end <= start)..];
        let parts = rest.iter().map(move |own| own.start.max(start)..own.end.min(end));
        parts.take_while(|part| !part.is_empty())
    }

    pub fn union(&self, other: &Self) -> Self {
        let mut union = Self(Vec::with_capacity(self.0.len() + other.0.len()));
        let mut others = other.0.iter().cloned().peekable();
        for range in self.0.iter().cloned() {
            while let Some(earlier) = others.next_if(|other| other.start < range.start) {
                union.push(earlier);
            }
            union.push(range);
        }
        others.for_each(|range| union.push(range));
        union
    }

    pub fn intersection(&self, other: &Self) -> Self {
        let (mut ours, mut theirs, mut common) = (self.ranges(), other.ranges(), Self::default());
        while let ([a, our_rest @ ..], [b, their_rest @ ..]) = (ours, theirs) {
            common.push(a.start.max(b.start)..a.end.min(b.end));
            if a.end < b.end { ours = our_rest } else { theirs = their_rest }
        }
        common
    }

    pub fn without(&self, other: &Self) -> Self {
        let (mut gaps, mut start) = (Self::default(), 0);
        for range in &other.0 {
            gaps.push(start..range.start);
            start = range.end;
        }
        gaps.push(start..u64::MAX);
        self.intersection(&gaps)
    }
}

impl FromIterator<Range<u64>> for Pages {
    fn from_iter<T: IntoIterator<Item = Range<u64>>>(ranges: T) -> Self {
        let mut ranges: Vec<_> = ranges.into_iter().collect();
        ranges.sort_unstable_by_key(|range| range.start);
        let mut pages = Self::default();
        ranges.into_iter().for_each(|range| pages.push(range));
        pages
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn bits(ranges: &[Range<u64>]) -> u64 {
        ranges.iter().cloned().flatten().fold(0, |bits, at| bits | 1 << at)
    }

    fn some_ranges() -> impl Strategy<Value = Vec<Range<u64>>> {
        prop::collection::vec((0..56_u64, 0..8_u64).prop_map(|(at, len)| at..at + len), 0..10)
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn sets_agree_with_bit_masks(a in some_ranges(), b in some_ranges(), at in 0..60_u64) {
            let (x, y) = (bits(&a), bits(&b));
            let (a, b) = (Pages::from_iter(a), Pages::from_iter(b));
            for (set, mask) in [(a.union(&b), x | y), (a.intersection(&b), x & y), (a.without(&b), x & !y)] {
                prop_assert_eq!(bits(set.ranges()), mask);
                prop_assert_eq!(set.bytes(), u64::from(mask.count_ones()));
                prop_assert!(set.0.windows(2).all(|pair| pair[0].end < pair[1].start));
                prop_assert_eq!(set.covers(&(at..at + 3)), mask >> at & 7 == 7);
            }
        }
    }
}
