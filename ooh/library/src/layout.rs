//! The areas of a process, as `/proc/PID/maps` lists them.

use std::ops::Range;

use crate::pages::Pages;

pub(crate) const HUGE_PAGE: u64 = 2 << 20;

/// One mapping, or the tracked part of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Area {
    pub range: Range<u64>,
    /// All of the mapping.
    pub whole: Range<u64>,
    pub backing: Backing,
    /// Whether it may be of hugetlbfs, which `maps` does not say.
    pub may_be_huge: bool,
    /// Whether it looks like a thread's stack: it has a guard below, and ends where its mapping does.
    pub is_guarded: bool,
}

/// What an area shows where the process has not written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Backing {
    Zeros,
    /// A file, whose first byte would lie at `origin`.
    File {
        device: (u64, u64),
        inode: u64,
        origin: u64,
    },
    /// Whatever others write.
    Shared,
}

/// The areas that a process can access, in order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Layout(pub Vec<Area>);

impl Layout {
    /// Keeps what lies in `scope`. A file's name may be any bytes, but has no newline.
    pub fn parse(maps: &[u8], scope: &Pages) -> Option<Self> {
        let (mut areas, mut end, mut guard_end) = (Vec::new(), 0, 0);
        for line in maps.split(|&byte| byte == b'\n').filter(|line| !line.is_empty()) {
            let (whole, is_accessible) = parse_line(line)?;
            // A mapping that changes during the read may be listed again.
            let fresh = whole.range.start.max(end)..whole.range.end;
            end = end.max(whole.range.end);
            if !is_accessible {
                guard_end = end;
                continue;
            }
            areas.extend(scope.within(&fresh).map(|range| Area {
                is_guarded: whole.range.start == guard_end && range.end == whole.range.end,
                range,
                ..whole.clone()
            }));
        }
        Some(Self(areas))
    }

    pub fn pages(&self) -> Pages {
        self.pages_of(|_| true)
    }

    pub fn pages_of(&self, is_wanted: impl Fn(&Area) -> bool) -> Pages {
        self.0.iter().filter(|area| is_wanted(area)).map(|area| area.range.clone()).collect()
    }

    /// The private parts that have the same backing in both.
    pub fn common(&self, other: &Self) -> Self {
        let (mut ours, mut theirs, mut common) = (&self.0[..], &other.0[..], Vec::new());
        while let ([a, our_rest @ ..], [b, their_rest @ ..]) = (ours, theirs) {
            let range = a.range.start.max(b.range.start)..a.range.end.min(b.range.end);
            if !range.is_empty() && a.backing == b.backing && a.backing != Backing::Shared {
                common.push(Area { range, ..a.clone() });
            }
            if a.range.end < b.range.end { ours = our_rest } else { theirs = their_rest }
        }
        Self(common)
    }
}

/// `START-END RIGHTS OFFSET MAJOR:MINOR INODE NAME`.
fn parse_line(line: &[u8]) -> Option<(Area, bool)> {
    let number = |word: &[u8], radix| u64::from_str_radix(str::from_utf8(word).ok()?, radix).ok();
    let mut words = line.splitn(7, |byte| matches!(byte, b' ' | b':'));
    let mut ends = words.next()?.split(|&byte| byte == b'-');
    let range = number(ends.next()?, 16)?..number(ends.next()?, 16)?;
    let rights = words.next()?;
    let offset = number(words.next()?, 16)?;
    let device = (number(words.next()?, 16)?, number(words.next()?, 16)?);
    let inode = number(words.next()?, 10)?;
    let name = words.next().unwrap_or_default().trim_ascii_start();
    let backing = match (rights.last()?, device, inode) {
        (b's', ..) => Backing::Shared,
        // The vDSO is the kernel's file.
        (_, (0, 0), 0) if name != b"[vdso]" => Backing::Zeros,
        _ => Backing::File { device, inode, origin: range.start.wrapping_sub(offset) },
    };
    let is_aligned = (range.start | range.end | offset) % HUGE_PAGE == 0;
    let may_be_huge = is_aligned && device.0 == 0 && device.1 != 0;
    // These hold the kernel's clock and code, and nothing of the process.
    let is_kernels = name.starts_with(b"[vvar") || name == b"[vsyscall]";
    let is_accessible = !rights.starts_with(b"---") && !is_kernels;
    Some((
        Area { whole: range.clone(), range, backing, may_be_huge, is_guarded: false },
        is_accessible,
    ))
}

#[cfg(test)]
mod tests {
    use std::iter::once;

    use proptest::prelude::*;

    use super::*;

    fn parse(maps: &[u8]) -> Option<Layout> {
        Layout::parse(maps, &once(0..u64::MAX).collect())
    }

    #[test]
    fn areas_are_told_apart_whatever_their_names() {
        let layout = parse(
            b"1000-3000 r-xp 00001000 fe:01 77     /tmp/\xff [vvar] a:b-c\n\
              3000-4000 ---p 00000000 00:00 0 \n\
              4000-6000 rw-p 00000000 00:00 0\n\
              6000-7000 rw-s 00000000 00:01 9      /dev/zero (deleted)\n\
              7000-8000 r--p 00000000 00:00 0      [vvar]\n\
              200000-400000 rw-p 00000000 00:0f 5  /anon_hugepage (deleted)\n",
        );
        let areas = layout.unwrap().0.into_iter();
        let found: Vec<_> =
            areas.map(|a| (a.range, a.backing, a.may_be_huge, a.is_guarded)).collect();
        let file = |device, inode, origin| Backing::File { device, inode, origin };
        let expected = [
            (0x1000..0x3000, file((0xfe, 1), 77, 0), false, false),
            (0x4000..0x6000, Backing::Zeros, false, true),
            (0x6000..0x7000, Backing::Shared, false, false),
            (0x20_0000..0x40_0000, file((0, 15), 5, 0x20_0000), true, false),
        ];
        assert_eq!(found, expected);
    }

    #[test]
    fn an_area_that_shows_another_part_of_its_file_is_not_the_same() {
        let before = parse(b"1000-5000 rw-p 00000000 08:01 7 /f\n").unwrap();
        let after = b"1000-2000 r--p 00000000 08:01 7 /f\n\
                      2000-3000 rw-p 00009000 08:01 7 /f\n\
                      3000-6000 rw-p 00002000 08:01 7 /f\n";
        let common = before.common(&parse(after).unwrap()).pages();
        assert_eq!(common.ranges(), [0x1000..0x2000, 0x3000..0x5000]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_lines_give_a_refusal_or_areas_in_order(
            maps in r"([0-9a-f]{1,4}-[0-9a-f]{1,4} [r-][w-][x-][ps] 0 00:0[01] [01]( .{0,5})?\n){0,8}(.{0,9})?",
        ) {
            let areas = parse(maps.as_bytes()).unwrap_or_default().0;
            prop_assert!(areas.iter().all(|area| !area.range.is_empty()));
            prop_assert!(areas.windows(2).all(|pair| pair[0].range.end <= pair[1].range.start));
        }
    }
}
