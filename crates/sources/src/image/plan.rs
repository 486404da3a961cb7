//! Lays out the ELF dumps that exoscope writes.

use std::ops::Range;

use exoscope_memory::{Architecture, PAGE_SIZE, PhysAddr};

use super::{Context, notes};

const FILE_HEADER: u64 = 64;
const PROGRAM_HEADER: u64 = 56;
const LOAD: u64 = 1;
const NOTE: u64 = 4;
const READABLE: u64 = 4;

/// Where everything lies in a dump.
pub struct Plan {
    /// The bytes that the file starts with.
    pub headers: Vec<u8>,
    /// The size of the file.
    pub size: u64,
    /// Each segment's addresses, and its offset in the file.
    segments: Vec<(Range<PhysAddr>, u64)>,
}

impl Plan {
    /// Volatility 3 reads no more segments than `e_phnum` can count. The note and an alias take two.
    pub const MAX_SEGMENTS: usize = 0xfffe - 2;

    /// A dump of these ranges, which are in order.
    ///
    /// An `alias` shows the page at its second address at its first too, unless that has RAM.
    pub fn new(
        ram: &[Range<PhysAddr>],
        architecture: Architecture,
        context: &Context,
        alias: Option<(PhysAddr, PhysAddr)>,
    ) -> Self {
        let (ranges, note) = (bridge(ram, Self::MAX_SEGMENTS), note(context));
        let note_offset = FILE_HEADER + PROGRAM_HEADER * (ranges.len() as u64 + 2);
        let mut plan = Self {
            headers: Vec::new(),
            size: note_offset + note.len() as u64,
            segments: Vec::new(),
        };
        for range in ranges {
            let offset = plan.size.next_multiple_of(PAGE_SIZE);
            plan.size = offset + (range.end - range.start);
            plan.segments.push((range, offset));
        }
        let mut loads = plan.segments.clone();
        if let Some((second, real)) = alias
            && plan.offset_of(second).is_none()
            && let Some(offset) = plan.offset_of(real)
        {
            let place = loads.partition_point(|(range, _)| range.start < second);
            loads.insert(place, (second..second + PAGE_SIZE, offset));
        }

        let machine = match architecture {
            Architecture::X86 => 3,
            Architecture::Arm64 => 183,
            _ => 62,
        };
        #[rustfmt::skip]
        let mut words = vec![
            0x0001_0102_464c_457f, 0,                 // magic, 64-bit, little-endian, version 1
            1 << 32 | machine << 16 | 4,              // version 1, a core file
            0, FILE_HEADER, 0,                        // no entry, program headers, no sections
            PROGRAM_HEADER << 48 | FILE_HEADER << 32, // no flags, and the headers' sizes
            loads.len() as u64 + 1,
        ];
        words.extend([NOTE, note_offset, 0, 0, note.len() as u64, 0, 4]);
        for (range, offset) in loads {
            let len = range.end - range.start;
            words.extend([READABLE << 32 | LOAD, offset, 0, range.start.0, len, len, 0]);
        }
        plan.headers = words.into_iter().flat_map(u64::to_le_bytes).collect();
        plan.headers.resize(note_offset as usize, 0);
        plan.headers.extend(note);
        plan
    }

    /// Where in the file the byte of this address belongs.
    pub fn offset_of(&self, at: PhysAddr) -> Option<u64> {
        let index = self.segments.partition_point(|(range, _)| range.end <= at);
        let (range, offset) = self.segments.get(index).filter(|(range, _)| range.start <= at)?;
        Some(offset + (at - range.start))
    }
}

fn note(context: &Context) -> Vec<u8> {
    let (name, text) = ([notes::OWN, b"\0"].concat(), context.encode());
    let mut note =
        [name.len() as u32, text.len() as u32, notes::CONTEXT.0].map(u32::to_le_bytes).concat();
    for part in [name, text] {
        note.extend(part);
        note.resize(note.len().next_multiple_of(4), 0);
    }
    note
}

/// Joins ranges that touch, and then others across the smallest gaps until `limit` are left.
fn bridge(ram: &[Range<PhysAddr>], limit: usize) -> Vec<Range<PhysAddr>> {
    let gap = |after: usize| ram[after + 1].start - ram[after].end;
    let mut cuts: Vec<usize> = (0..ram.len().saturating_sub(1)).filter(|&at| gap(at) > 0).collect();
    cuts.sort_by_key(|&at| std::cmp::Reverse(gap(at)));
    cuts.truncate(limit - 1);
    cuts.sort_unstable();
    cuts.extend(ram.len().checked_sub(1));
    let firsts = [0].into_iter().chain(cuts.iter().map(|last| last + 1));
    firsts.zip(&cuts).map(|(first, &last)| ram[first].start..ram[last].end).collect()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use exoscope_memory::VirtAddr;
    use exoscope_memory::x86_64::Vcpu;

    use super::super::{Image, Plain, elf};
    use super::*;

    fn pages(frames: Range<u64>) -> Range<PhysAddr> {
        PhysAddr(frames.start * PAGE_SIZE)..PhysAddr(frames.end * PAGE_SIZE)
    }

    fn read_back(plan: &Plan) -> Image {
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(&plan.headers, 0).unwrap();
        file.set_len(plan.size).unwrap();
        elf::parse(Plain::open(file).unwrap(), &mut |_, _| {}).unwrap()
    }

    #[test]
    fn ranges_an_alias_and_the_context_are_read_back() {
        let vcpu = Vcpu {
            index: 3,
            cr3: 0x5000,
            syscall_entry: Some(VirtAddr(u64::MAX)),
            is_halted: Some(false),
            ..Vcpu::default()
        };
        let context = Context {
            vcpus: vec![vcpu],
            is_paravirtualized: true,
            page_table: Some(PhysAddr(0x9000)),
            is_selective: true,
        };
        let ram = [pages(4..6), pages(6..7), pages(9..10)];
        let plan = Plan::new(
            &ram,
            Architecture::X86_64,
            &context,
            Some((PhysAddr(0x1000), PhysAddr(0x9000))),
        );
        let dump = read_back(&plan);
        let regions = dump.layouts[0]
            .regions()
            .iter()
            .map(|region| (region.start.0, region.len, region.offset));
        assert_eq!(
            Vec::from_iter(regions),
            [(0x1000, 0x1000, 0x4000), (0x4000, 0x3000, 0x1000), (0x9000, 0x1000, 0x4000)]
        );
        assert_eq!(dump.context, context);
        assert_eq!(dump.context.lasting_vcpus(), [Vcpu { cr3: 0x9000, ..vcpu }]);

        let shadowing = Plan::new(
            &ram,
            Architecture::X86_64,
            &context,
            Some((PhysAddr(0x5000), PhysAddr(0x9000))),
        );
        assert_eq!(read_back(&shadowing).layouts[0].ranges(), [pages(4..7), pages(9..10)]);
    }

    #[test]
    fn too_many_ranges_are_joined_across_the_smallest_gaps() {
        let mut ram: Vec<_> = (0..70_000).map(|index| pages(2 * index..2 * index + 1)).collect();
        ram.push(pages(1 << 30..(1 << 30) + 1));
        let plan = Plan::new(&ram, Architecture::X86_64, &Context::default(), None);
        let layout = read_back(&plan).layouts.remove(0);
        assert_eq!(layout.regions().len(), Plan::MAX_SEGMENTS);
        assert!(plan.size < 80_000 * PAGE_SIZE);
        for range in ram {
            let (_, region) = layout.find(range.start).unwrap();
            assert_eq!(Some(region.offset_of(range.start)), plan.offset_of(range.start));
        }
    }
}
