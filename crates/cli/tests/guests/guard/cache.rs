//! A verdict is kept for as long as it is true, and no longer.

use super::REFUSED;
use crate::bed::{Bed, Place};
use crate::support::Result;

/// Each leaves `$F` marked, and as long as it was.
const CHANGES: [(&str, &str); 6] = [
    ("write", "printf $MARKER | dd of=$F conv=notrunc"),
    ("truncation", "printf $MARKER >$F; truncate -s 100 $F"),
    ("shared mapping", "uses poke $F 0 $MARKER"),
    (
        "reset timestamp",
        "touch -r $F /mem/time; printf $MARKER | dd of=$F conv=notrunc; touch -r /mem/time $F",
    ),
    ("reused inode", "rm $F; printf $MARKER >$F; truncate -s 100 $F"),
    ("replaced", "printf $MARKER >$F.new; truncate -s 100 $F.new; mv $F.new $F"),
];
/// A file is remembered once it is older than a tick of the clock that stamps it.
const AGE: &str = "usleep 60000";

pub fn no_change_leaves_a_stale_verdict(bed: &Bed<'_>, options: &str, way: &str) -> Result {
    let mut guard = bed.guard(&format!("--deny {options}"))?;
    for (folder, (name, change)) in
        ["/mem", "/disk"].into_iter().flat_map(|folder| CHANGES.map(|change| (folder, change)))
    {
        let said = bed.guest.run(&format!(
            "F={folder}/changing; rm -f $F; truncate -s 100 $F; {AGE}; uses {way} $F $F; {{ {change}; }} 2>/dev/null; {AGE}; uses {way} $F"
        ))?;
        assert_eq!(said, format!("ok\nok\n{REFUSED}"), "{name} in {folder}");
    }
    guard.finish().map(drop)
}

pub fn nor_does_a_write_to_a_pinned_page(bed: &Bed<'_>) -> Result {
    let mut guard = bed.guard("--deny")?;
    bed.guest.run("mkdir /huge; mount -t tmpfs -o huge=always tmpfs /huge || grep -q PREEMPT_RT /proc/version")?;
    for file in ["/mem/pinned", "/huge/pinned"] {
        let said = bed.guest.run(&format!("truncate -s 2M {file}; uses pin {file} $MARKER"))?;
        assert_eq!(said, format!("ok\n{REFUSED}"), "{file}");
    }
    guard.finish().map(drop)
}

/// The file comes back with the same number, size and times.
pub fn nor_does_a_change_to_its_disk(bed: &Bed<'_>, device: &str) -> Result {
    let run = |line: &str| bed.guest.run(line);
    run(&format!("echo $MARKER | tr A-Z a-z >/disk/offline; {AGE}"))?;
    let mut guard = bed.guard("--deny")?;
    bed.expect("ok", "map map", "/disk/offline");
    run(&format!(
        "umount /disk; at=$(strings -t d {device} | grep -m1 exoscope-lab-marker); set -- $at"
    ))?;
    run(&format!(
        "printf $MARKER | dd of={device} bs=1 seek=$1 conv=notrunc,fsync; mount -t ext4 {device} /disk"
    ))?;
    bed.expect(REFUSED, "map", "/disk/offline");
    guard.finish().map(drop)
}

pub fn a_known_file_costs_one_hit_and_known_content_no_scan(bed: &Bed<'_>) -> Result {
    bed.guest.run(&format!("cp /bin/busybox /mem/twin; {AGE}"))?;
    let mut all = Vec::new();
    for count in [1, 21] {
        let mut guard = bed.guard("--deny --every-open")?;
        bed.expect("ok", "open", "/bin/busybox /mem/twin");
        let stops = || match bed.host {
            Place::Qemu(guest) => {
                guest.events().unwrap().iter().filter(|name| *name == "STOP").count()
            }
            Place::Xen(_) => 0,
        };
        let before = stops();
        bed.guest.run(&format!("uses repeat {count} open /mem/twin"))?;
        all.push((stops() - before, guard.finish()?));
    }
    let more = |name: &str| all[1].1[name].as_i64().unwrap() - all[0].1[name].as_i64().unwrap();
    assert_eq!((more("uses"), more("reads"), more("scans")), (20, 0, 0));
    // These are `uses`, and busybox under two names.
    assert_eq!((all[1].1["reads"].as_u64(), all[1].1["scans"].as_u64()), (Some(3), Some(2)));
    assert!(matches!(bed.host, Place::Xen(_)) || all[1].0 - all[0].0 == 20, "{all:?}");
    Ok(())
}
