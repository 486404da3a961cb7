//! `virsh save`, and the memory files of libvirt's snapshots: the domain's XML, then QEMU's stream.

use exoscope_packing::Packing;

use super::store::Bytes;
use super::{Image, Progress, damaged, migration, packed};
use crate::OpenError;

/// It goes on with `Save`, or with `Part` until the last byte has been written.
pub(super) const MAGIC: &[u8] = b"LibvirtQemud";
const HEADER: usize = 92;

pub(super) fn parse(store: Bytes, progress: Progress<'_>) -> Result<Image, OpenError> {
    let lost = || damaged("its header");
    let start = HEADER as u64 + store.fields::<HEADER>(0).ok_or_else(lost)?.little(20, 4);
    // In the sparse format, the stream starts at the next multiple of the disk's block.
    let head = |start| Some((start, store.fields::<16>(start).filter(|head| head.0 != [0; 16])?));
    let (start, head) =
        head(start).or_else(|| head(start.next_multiple_of(4096))).ok_or_else(lost)?;
    let image = match Packing::of(&head.0) {
        Some(packing) => {
            let (stream, _) = packed::unpack(packing, &*store, start, progress)?;
            migration::parse(stream, 0, progress)?.within(packing.name())
        }
        None if head.0.starts_with(b"\x89LZO") => {
            return Err(OpenError::unusable(
                "its memory is packed with lzop",
                format!(
                    "unpack it with `tail -c +{} FILE | lzop -d >STREAM`, and give that",
                    start + 1
                ),
            ));
        }
        None => migration::parse(store.clone(), start, progress)?,
    };
    Ok(image.within("saved by libvirt"))
}
