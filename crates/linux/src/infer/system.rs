//! The host's name, the kernel's state, its clock, its run queues and its log.

use exoscope_types::Shape;
use memchr::memmem;

use super::findings::Findings;
use super::recipes::{WALL_SECONDS, note};
use super::specimen::only;
use crate::locate::vmcoreinfo;

/// `__NEW_UTS_LEN`, and its NUL.
const UTS_NAME: u64 = 65;

pub(super) fn infer(found: &mut Findings<'_, '_>, has_programs: bool) {
    state(found, has_programs);
    host_name(found);
    clock(found);
    run_queue(found);
    log(found);
}

/// Linux 4.13 and 5.16 each added a state before it. A kernel that runs programs has reached it.
fn state(found: &mut Findings<'_, '_>, has_programs: bool) {
    let evidence = found.evidence;
    let by_version = 1 + u32::from(found.version >= (4, 13)) + u32::from(found.version >= (5, 16));
    let now = evidence.symbols.address("system_state").and_then(|state| evidence.int(state));
    let running =
        now.filter(|&now| has_programs && now > 0).map_or(by_version, |now| now.min(by_version));
    found.sketch.enumeration("system_states", running, &["SYSTEM_RUNNING"]);
}

fn host_name(found: &mut Findings<'_, '_>) -> Option<()> {
    let evidence = found.evidence;
    let names = evidence.copy(evidence.symbols.address("init_uts_ns")?, 1024);
    let system = memmem::find(&names.bytes, b"Linux\0")? as u64;
    let banner = evidence.copy(evidence.symbols.address("linux_banner")?, 256);
    memmem::find(&banner.bytes, names.text(system + 2 * UTS_NAME, UTS_NAME as usize)?)?;
    found.accept(
        "uts_namespace.name.nodename",
        system + UTS_NAME,
        Shape::Integer(1).times(UTS_NAME),
        "Linux precedes it; the banner's release follows it",
    );
    Some(())
}

/// The time of the boot is kept twice: in nanoseconds, and negated in a `timespec`.
fn clock(found: &mut Findings<'_, '_>) -> Option<()> {
    const REACH: u64 = 512;
    let (evidence, word) = (found.evidence, found.evidence.word);
    let keeper = evidence.copy(evidence.symbols.address(WALL_SECONDS)? - REACH, 2 * REACH);
    let seconds = if found.version < (3, 17) { word } else { 8 };
    let negated = |at: u64| {
        let whole =
            (keeper.integer(at, seconds) << (64 - 8 * seconds)) as i64 >> (64 - 8 * seconds);
        whole.wrapping_mul(-1_000_000_000).wrapping_sub(keeper.long(at + seconds) as i64) as u64
    };
    let is_boot = |&at: &u64| {
        let booted = keeper.integer(at, 8);
        (1..=keeper.integer(REACH, 8)).contains(&(booted / 1_000_000_000))
            && keeper.places(4).any(|other| negated(other) == booted)
    };
    // A twin of the whole structure may lie before or after it.
    let booted = keeper.places(4).filter(is_boot).min_by_key(|at| at.abs_diff(REACH))?;
    found.fixed("timekeeper.xtime_sec", REACH, Shape::Integer(8));
    found.fixed("timekeeper.offs_real", booted, Shape::Integer(8));
    found.fixed(
        "timekeeper.offs_boot",
        booted + 8 + if found.version < (3, 17) { 2 * word } else { 0 },
        Shape::Integer(8),
    );
    found.note(
        "timekeeper.offs_real",
        (keeper.address + booted).0,
        "it precedes the time now; a timespec beside it says the same",
    );
    Some(())
}

fn run_queue(found: &mut Findings<'_, '_>) -> Option<()> {
    let evidence = found.evidence;
    let [total, idle] = [&["nr_running"][..], &["idle_cpu", "single_task_running", "can_nice"]]
        .map(|functions| evidence.offsets(functions));
    let (queues, offsets) =
        (evidence.symbols.address("runqueues")?, evidence.symbols.address("__per_cpu_offset")?);
    let first = evidence.copy(
        exoscope_memory::VirtAddr(
            (queues + evidence.follow(offsets)?.0).0 & u64::MAX >> (64 - 8 * evidence.word),
        ),
        256,
    );
    // Both may read a list's head or a mask at offset zero.
    let shared = Vec::from_iter(
        total.intersection(&idle).copied().filter(|&at| at < 256 && first.int(at) < 1 << 16),
    );
    let count = only(shared.iter().copied().filter(|&at| at > 0 || shared.len() == 1))?;
    found.accept(
        "rq.nr_running",
        count,
        Shape::Integer(4),
        "the code of nr_running and idle_cpu; it is a small count",
    );
    Some(())
}

/// The kernel describes its log for crash dumps. Only the level is left out, which follows the length.
fn log(found: &mut Findings<'_, '_>) -> Option<()> {
    let evidence = found.evidence;
    let text = note(evidence, evidence.symbols.address("vmcoreinfo_data")?)?;
    let number = |kind: &str, name: &str| {
        vmcoreinfo::value(&text, &format!("{kind}({name})"))?
            .parse::<u64>()
            .ok()
            .filter(|&number| number < 4096)
    };
    let (long, int) = (|| Shape::Integer(evidence.word), |size| Shape::Integer(size));
    let members = [
        ("printk_ringbuffer.desc_ring", Shape::Structure("prb_desc_ring")),
        ("printk_ringbuffer.text_data_ring", Shape::Structure("prb_data_ring")),
        ("prb_desc_ring.count_bits", int(4)),
        ("prb_desc_ring.descs", Shape::Pointer("prb_desc")),
        ("prb_desc_ring.infos", Shape::Pointer("printk_info")),
        ("prb_desc_ring.head_id", long()),
        ("prb_desc_ring.tail_id", long()),
        ("prb_data_ring.size_bits", int(4)),
        ("prb_data_ring.data", long()),
        ("prb_desc.state_var", long()),
        ("prb_desc.text_blk_lpos", Shape::Structure("prb_data_blk_lpos")),
        ("prb_data_blk_lpos.begin", long()),
        ("prb_data_blk_lpos.next", long()),
        ("printk_info.seq", int(8)),
        ("printk_info.ts_nsec", int(8)),
        ("printk_info.text_len", int(2)),
    ];
    let members =
        members.into_iter().map(|(path, shape)| Some((path, number("OFFSET", path)?, shape)));
    for (path, offset, shape) in members.collect::<Option<Vec<_>>>()? {
        found.accept(path, offset, shape, "VMCOREINFO");
    }
    let length = number("OFFSET", "printk_info.text_len")?;
    found.fixed("printk_info.facility", length + 2, int(1));
    found.fixed("printk_info.level", length + 3, int(1));
    for structure in ["prb_desc", "printk_info"] {
        found.sketch.size(structure, number("SIZE", structure)?);
    }
    Some(())
}
