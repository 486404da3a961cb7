//! The snapshots that `savevm` and `virsh snapshot-create` keep inside a qcow2 disk. Each has a table
//! of its own, in which the machine's state lies just beyond the end of the disk.

use std::sync::Arc;

use super::spliced::Spliced;
use super::store::{Bytes, Store};
use super::{Image, MAX_RAM, Progress, absurd, damaged, migration};
use crate::OpenError;

pub(super) const MAGIC: &[u8] = b"QFI\xfb";
/// QEMU's own limit.
const MAX_SNAPSHOTS: u64 = 65536;
const OFFSET: u64 = 0x00ff_ffff_ffff_fe00;
const COMPRESSED: u64 = 1 << 62;
const EXTENDED_ENTRIES: u64 = 1 << 4;

struct Snapshot {
    name: String,
    table: u64,
    taken: u64,
    state_size: u64,
    disk_size: u64,
}

pub(super) fn parse(store: Bytes, progress: Progress<'_>) -> Result<Image, OpenError> {
    let disk = |what| {
        OpenError::unusable(
            format!("it is a qcow2 disk image, {what}"),
            "give the guest's memory: its name while it runs, or what `exoscope dump` or `virsh dump` wrote",
        )
    };
    let header = store.fields::<80>(0).ok_or_else(|| disk("and is cut off"))?;
    let (cluster_bits, count) = (header.big(20, 4), header.big(60, 4));
    if count > MAX_SNAPSHOTS {
        return Err(absurd("snapshots", count, MAX_SNAPSHOTS));
    }
    let mut all = snapshots(&*store, header.big(64, 8), count, header.big(24, 8));
    all.retain(|snapshot| snapshot.state_size > 0);
    let newest = all
        .iter()
        .max_by_key(|snapshot| snapshot.taken)
        .ok_or_else(|| disk("with no snapshot of memory in it"))?;
    if header.big(32, 4) != 0 {
        return Err(disk("and is encrypted"));
    }
    if newest.state_size > MAX_RAM {
        return Err(absurd("bytes of state", newest.state_size, MAX_RAM));
    }
    let is_extended = header.big(4, 4) >= 3 && header.big(72, 8) & EXTENDED_ENTRIES != 0;
    let cluster = Some(cluster_bits)
        .filter(|bits| (9..=21).contains(bits))
        .ok_or_else(|| damaged("its header"))?;
    let mut state = Spliced::new(store.clone());
    // What cannot be found shows as a stream that is cut off.
    let _ = gather(&*store, newest, 1 << cluster, if is_extended { 16 } else { 8 }, &mut state);
    let mut image =
        migration::parse(Arc::new(state), 0, progress)?.within("a snapshot in a qcow2 disk");
    if all.len() > 1 {
        let (count, name) = (all.len(), &newest.name);
        image.account.warnings.push(format!(
            "the disk has {count} snapshots of memory; this is the newest, {name:?}"
        ));
    }
    Ok(image)
}

fn snapshots(store: &dyn Store, mut offset: u64, count: u64, disk_size: u64) -> Vec<Snapshot> {
    let next = |_| {
        let entry = store.fields::<40>(offset)?;
        let (extra_len, id_len, name_len) = (entry.big(36, 4), entry.big(12, 2), entry.big(14, 2));
        let extra = store.fields::<16>(offset + 40).filter(|_| extra_len >= 16);
        let name = store.bytes(offset + 40 + extra_len + id_len, name_len.min(256))?;
        offset += (40 + extra_len + id_len + name_len).next_multiple_of(8);
        Some(Snapshot {
            name: String::from_utf8_lossy(&name).into(),
            table: entry.big(0, 8),
            taken: entry.big(16, 8),
            state_size: extra.map_or(entry.big(32, 4), |extra| extra.big(0, 8)),
            disk_size: extra.map_or(disk_size, |extra| extra.big(8, 8)),
        })
    };
    (0..count).map_while(next).collect()
}

fn gather(
    store: &dyn Store,
    snapshot: &Snapshot,
    cluster: u64,
    entry_size: u64,
    state: &mut Spliced,
) -> Option<()> {
    let span = cluster / entry_size * cluster;
    let first = snapshot.disk_size.div_ceil(span);
    // The state cannot be longer than the file that holds it.
    let size = snapshot.state_size.min(store.len());
    for index in 0..size.div_ceil(span) {
        let table =
            store.fields::<8>(snapshot.table.checked_add(8 * (first + index))?)?.big(0, 8) & OFFSET;
        let table = store.bytes(Some(table).filter(|&table| table != 0)?, cluster)?;
        let starts = (index * span..size).step_by(cluster as usize);
        for (start, entry) in starts.zip(table.chunks(entry_size as usize)) {
            let entry = u64::from_be_bytes(*entry.first_chunk()?);
            let len = cluster.min(size - start).min(store.len().checked_sub(entry & OFFSET)?);
            (entry & COMPRESSED == 0 && entry & OFFSET != 0)
                .then(|| state.lay(start, len, entry & OFFSET))?;
        }
    }
    Some(())
}
