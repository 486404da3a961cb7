//! Memory with no header. Where its bytes lay is guessed, and the guest's kernel settles it.

use exoscope_memory::{PAGE_SIZE, PhysAddr, Refusal};

use super::store::Bytes;
use super::{FORMATS, Image};
use crate::OpenError;
use crate::ram::{Board, GIB, Layout, MIB, Region, pci_hole_starts};

/// All signatures lie within this.
const HEAD: u64 = 0x1_0048;
const DISK: &str = "give the guest's memory: its name while it runs, or what `exoscope dump` or `virsh dump` wrote";
pub(super) const ARCHIVE: &str = "unpack it, and give the memory image that is in it";
const WINDOWS: &str = "only Linux guests can be read";

/// Each kind of file that is taken for memory, with its signature's offset and the next step.
const OTHER_FILES: [(usize, &[u8], &str, &str); 29] = [
    (0, b"KDMV", "a VMDK disk image", DISK),
    (0, b"# Disk DescriptorFile", "a VMDK disk image", DISK),
    (0, b"vhdxfile", "a VHDX disk image", DISK),
    (0, b"conectix", "a VHD disk image", DISK),
    (0x40, b"\x7f\x10\xda\xbe", "a VDI disk image", DISK),
    (0, b"QED\0", "a QED disk image", DISK),
    (0, b"EVF\x09\r\n\xff", "a disk image in EnCase's format", DISK),
    (0, b"LUKS\xba\xbe", "a disk image, encrypted with LUKS", DISK),
    (0, b"XFSB", "a disk image with an XFS file system", DISK),
    (0, b"hsqs", "a disk image with a SquashFS file system", DISK),
    (0x200, b"LABELONE", "a disk image with an LVM volume", DISK),
    (0x8001, b"CD001", "a disk image of a CD", DISK),
    (0x1_0040, b"_BHRfS_M", "a disk image with a Btrfs file system", DISK),
    (0x202, b"HdrS", "a kernel that has yet to boot", FORMATS),
    (0x101, b"ustar", "a tar archive", ARCHIVE),
    (0, b"PK\x03\x04", "a ZIP archive", ARCHIVE),
    (0, b"7z\xbc\xaf\x27\x1c", "a 7-Zip archive", ARCHIVE),
    (0, b"Rar!\x1a\x07", "a RAR archive", ARCHIVE),
    (0, b"\x89LZO", "an lzop archive", ARCHIVE),
    (0, b"VMA\0", "a Proxmox archive of disks", DISK),
    (0, b"PAGEDU64", "a crash dump of Windows", WINDOWS),
    (0, b"PAGEDUMP", "a crash dump of Windows", WINDOWS),
    (0, b"MDMP", "a dump of a Windows process", WINDOWS),
    (0, b"HIBR", "a hibernation file of Windows", WINDOWS),
    (0, b"hibr", "a hibernation file of Windows", WINDOWS),
    (0, b"\xd2\xbe\xd2\xbe", "the state of a VMware snapshot", "give the `.vmem` file beside it"),
    (0xff6, b"SWAPSPACE2", "a disk image of swap space", DISK),
    (0x438, b"\x53\xef", "a disk image with an ext4 file system", DISK),
    (0x1fe, b"\x55\xaa", "a disk image with partitions", DISK),
];

/// What a file that starts so is, unless it is memory.
fn likeness(head: &[u8]) -> Option<Refusal> {
    let has = |at: usize, signature| head.get(at..).is_some_and(|rest| rest.starts_with(signature));
    let &(.., what, hint) = OTHER_FILES.iter().find(|file| has(file.0, file.1))?;
    Some(Refusal::new(format!("it is {what}"), hint))
}

pub(super) fn parse(store: Bytes) -> Result<Image, OpenError> {
    let likeness = likeness(&store.head(HEAD));
    parse_like(store, likeness)
}

/// A guest can put any signature at the start of its RAM, so a likeness counts only if no kernel is found.
pub(super) fn parse_like(store: Bytes, likeness: Option<Refusal>) -> Result<Image, OpenError> {
    let size = store.len();
    if size <= MIB {
        let cause =
            format!("the file has only {size} bytes, so it is cut off or is no memory image");
        let Refusal { cause, hint } = likeness.unwrap_or(Refusal::new(cause, FORMATS));
        return Err(OpenError::unusable(cause, hint));
    }
    // An image has the PCI hole in it, and a RAM file does not.
    let boards = [Board::Pc { hole: size }].into_iter().chain(Board::any(size));
    let mut layouts: Vec<Layout> =
        boards.map(|board| Layout::new(board.place(&[size], []).0)).collect();
    if !size.is_multiple_of(MIB) {
        layouts.extend(without_gaps(size));
    }
    let mut image = Image::guessed("raw memory", store, layouts);
    image.account.likeness = likeness;
    Ok(image)
}

/// LiME's raw format has a PC's ranges of RAM end to end. Under a BIOS there are three: most of the
/// first 640 KiB, then from 1 MiB to a little below the hole, and whole mebibytes from 4 GiB.
fn without_gaps(size: u64) -> Vec<Layout> {
    let mut layouts = Vec::new();
    for low in [0x9e000, 0x9f000, 0x9d000, 0x9c000, 0x9b000].map(|pages| pages + size % PAGE_SIZE) {
        let rest = size - low;
        let below_holes =
            pci_hole_starts(rest + MIB).take(2).map(|hole| hole - 2 * MIB + rest % MIB);
        for middle in [rest].into_iter().chain(below_holes.filter(|&middle| middle < rest)) {
            let region =
                |start, len, offset| Region { start: PhysAddr(start), len, block: 0, offset };
            layouts.push(Layout::new(vec![
                region(PAGE_SIZE, low, 0),
                region(MIB, middle, low),
                region(4 * GIB, rest - middle, low + middle),
            ]));
        }
    }
    layouts
}
