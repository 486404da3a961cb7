//! Writes a few pages in each format, for property tests and as a fuzzer's seeds.

use std::collections::BTreeMap;
use std::io::Write;

const PAGE: u64 = 4096;

/// For each frame, the byte from which its page counts up.
pub type Ram = BTreeMap<u64, u8>;
pub type Writer = fn(&Ram) -> Vec<u8>;

/// No frame is higher.
pub const FRAMES: u64 = 64;

pub const FORMATS: [(&str, Writer); 11] = [
    ("elf", elf),
    ("kdump", kdump),
    ("flattened", flattened),
    ("lime", lime),
    ("avml", avml),
    ("xen-core", xen_core),
    ("xen-save", xen_save),
    ("migration", migration),
    ("libvirt", libvirt),
    ("qcow2", qcow2),
    ("packed", |ram| {
        fed(&lime(ram), flate2::write::GzEncoder::new(Vec::new(), FAST)).finish().unwrap()
    }),
];

const FAST: flate2::Compression = flate2::Compression::fast();

pub fn page(first: u8) -> Vec<u8> {
    (0..PAGE).map(|index| first.wrapping_add((index / 64) as u8)).collect()
}

fn fed<W: Write>(bytes: &[u8], mut encoder: W) -> W {
    encoder.write_all(bytes).unwrap();
    encoder
}

#[derive(Default)]
struct File(Vec<u8>);

impl File {
    fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend(bytes);
        self
    }

    fn little(&mut self, size: usize, values: &[u64]) -> &mut Self {
        values.iter().fold(self, |file, value| file.bytes(&value.to_le_bytes()[..size]))
    }

    fn big(&mut self, size: usize, values: &[u64]) -> &mut Self {
        values.iter().fold(self, |file, value| file.bytes(&value.to_be_bytes()[8 - size..]))
    }

    fn pad_to(&mut self, len: u64) -> &mut Self {
        assert!(self.0.len() as u64 <= len);
        self.0.resize(len as usize, 0);
        self
    }

    fn pages(&mut self, ram: &Ram) -> &mut Self {
        ram.values().fold(self, |file, &first| file.bytes(&page(first)))
    }

    fn elf_header(&mut self, segments: u64, sections: u64) -> &mut Self {
        self.bytes(b"\x7fELF\x02\x01\x01").pad_to(16).little(2, &[4, 62, 1, 0]);
        self.little(8, &[0, 64 * segments.min(1), 64 * sections.min(1)]);
        self.little(2, &[0, 0, 64, 56, segments, 64, sections, 0])
    }

    fn done(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.0)
    }
}

fn elf(ram: &Ram) -> Vec<u8> {
    let mut file = File::default();
    file.elf_header(ram.len() as u64, 0);
    for (index, frame) in (1..).zip(ram.keys()) {
        file.little(8, &[1, index * PAGE, 0, frame * PAGE, PAGE, PAGE, 0]);
    }
    file.pad_to(PAGE).pages(ram).done()
}

/// The pages take turns: plain, with zlib, with snappy.
fn kdump(ram: &Ram) -> Vec<u8> {
    let (mut file, mut pages) = (File::default(), vec![0; PAGE as usize]);
    file.bytes(b"KDUMP   ").little(4, &[6]).pad_to(424).little(4, &[1, PAGE, 1, 2, FRAMES]);
    file.pad_to(PAGE + 96).little(8, &[FRAMES]);
    let bitmap = ram.keys().fold(0, |bits, frame| bits | 1 << frame);
    file.pad_to(2 * PAGE)
        .little(8, &[bitmap])
        .pad_to(3 * PAGE)
        .little(8, &[bitmap])
        .pad_to(4 * PAGE);
    for (frame, &first) in ram {
        let (plain, encoder) = (page(first), flate2::write::ZlibEncoder::new(Vec::new(), FAST));
        let (codec, packed) = match frame % 3 {
            0 => (0, plain),
            1 => (1, fed(&plain, encoder).finish().unwrap()),
            _ => (4, snap::raw::Encoder::new().compress_vec(&plain).unwrap()),
        };
        file.little(8, &[4 * PAGE + (24 * ram.len() + pages.len()) as u64]);
        file.little(4, &[packed.len() as u64, codec, 0, 0]);
        pages.extend(packed);
    }
    file.bytes(&pages).done()
}

fn flattened(ram: &Ram) -> Vec<u8> {
    let mut file = File::default();
    file.bytes(b"makedumpfile").pad_to(16).big(8, &[1, 1]).pad_to(PAGE);
    for (start, piece) in (0..).step_by(3000).zip(kdump(ram).chunks(3000)) {
        file.big(8, &[start, piece.len() as u64]).bytes(piece);
    }
    file.big(8, &[u64::MAX; 2]).done()
}

fn ranges(ram: &Ram, magic: &[u8], body: impl Fn(Vec<u8>) -> Vec<u8>) -> Vec<u8> {
    let mut file = File::default();
    for (frame, &first) in ram {
        file.bytes(magic).little(8, &[frame * PAGE, frame * PAGE + PAGE - 1, 0]);
        file.bytes(&body(page(first)));
    }
    file.done()
}

fn lime(ram: &Ram) -> Vec<u8> {
    ranges(ram, b"EMiL\x01\0\0\0", |page| page)
}

fn avml(ram: &Ram) -> Vec<u8> {
    ranges(ram, b"AVML\x02\0\0\0", |page| {
        let stream = fed(&page, snap::write::FrameEncoder::new(Vec::new())).into_inner().unwrap();
        File::default().bytes(&stream).little(8, &[stream.len() as u64]).done()
    })
}

fn xen_core(ram: &Ram) -> Vec<u8> {
    let (mut file, count) = (File::default(), ram.len() as u64);
    file.elf_header(0, 6);
    let (pages, frames) = ((PAGE, count * PAGE, PAGE), (PAGE + count * PAGE, 8 * count, 8));
    for (offset, size, entry) in [(0, 0, 0), (0, 0, 0), (1024, 16, 0), (0, 0, 0), pages, frames] {
        file.little(8, &[0, 0, 0, offset, size, 0, 0, entry]);
    }
    file.pad_to(1024).little(4, &[4, 0, 0x200_0000]).bytes(b"Xen\0").pad_to(PAGE).pages(ram);
    file.little(8, &Vec::from_iter(ram.keys().copied())).done()
}

fn xen_save(ram: &Ram) -> Vec<u8> {
    let (mut file, count) = (File::default(), ram.len() as u64);
    file.bytes(b"Xen saved domain, xl format\n \0 \r").little(4, &[0x0102_0304, 3, 0, 0]);
    file.bytes(b"LibxlFmt").big(4, &[2, 0]).little(4, &[1, 0]);
    file.big(8, &[u64::MAX]).bytes(b"XENF").big(4, &[3, 0, 0]).little(4, &[2, 12, 4, 17]);
    file.little(4, &[1, 8 + count * (8 + PAGE), count, 0]);
    file.little(8, &Vec::from_iter(ram.keys().copied())).pages(ram).little(4, &[0, 0]).done()
}

/// Each page is sent whole, and then as a change that leaves it as it is.
fn migration(ram: &Ram) -> Vec<u8> {
    let mut file = File::default();
    file.bytes(b"QEVM\0\0\0\x03\x07").big(4, &[6]).bytes(b"pc-q35");
    file.bytes(b"\x01\0\0\0\x02\x03ram").big(4, &[0, 4]);
    file.big(8, &[(FRAMES * PAGE) | 4]).bytes(b"\x06pc.ram").big(8, &[FRAMES * PAGE]);
    for (frame, &first) in ram {
        file.big(8, &[(frame * PAGE) | 8]).bytes(b"\x06pc.ram").bytes(&page(first));
    }
    file.big(8, &[0x10]).bytes(b"\x7e\0\0\0\x02\x03\0\0\0\x02");
    for (frame, &first) in ram {
        file.big(8, &[(frame * PAGE) | 0x60]).bytes(&[1, 0, 3, 5, 1, first]);
    }
    file.big(8, &[0x10]).bytes(b"\x7e\0\0\0\x02\0").done()
}

fn libvirt(ram: &Ram) -> Vec<u8> {
    let mut file = File::default();
    file.bytes(b"LibvirtQemudSave").little(4, &[2, 10, 1]).pad_to(92).bytes(b"<domain/>\0");
    file.bytes(&migration(ram)).done()
}

/// A disk of no size, in clusters of a page: the header, the snapshot, two tables, and the state.
fn qcow2(ram: &Ram) -> Vec<u8> {
    let (mut file, state) = (File::default(), migration(ram));
    file.bytes(b"QFI\xfb").big(4, &[3, 0, 0, 0, 12]).pad_to(60).big(4, &[1]).big(8, &[PAGE]);
    file.pad_to(PAGE)
        .big(8, &[2 * PAGE])
        .big(4, &[1, 1, 0, 0, 0, 0, state.len() as u64, 0])
        .bytes(b"s");
    file.pad_to(2 * PAGE).big(8, &[3 * PAGE]).pad_to(3 * PAGE);
    file.big(8, &Vec::from_iter((0..=state.len() as u64 / PAGE).map(|index| (4 + index) * PAGE)));
    file.pad_to(4 * PAGE).bytes(&state).done()
}
