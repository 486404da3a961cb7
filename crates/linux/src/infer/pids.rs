//! `struct pid`, and the table of them.

use exoscope_memory::VirtAddr;
use exoscope_types::Shape;

use super::findings::Findings;
use super::specimen::{Specimen, best, most, only};
use super::tasks::Tasks;

const MAX_PID_SIZE: u64 = 256;
/// `PROC_PID_INIT_INO`.
const FIRST_NAMESPACE: u64 = 0xefff_fffc;
const SLOTS: u64 = 64;

pub(super) fn infer(found: &mut Findings<'_, '_>, tasks: &Tasks) -> Option<()> {
    let (evidence, word, kernel) = (found.evidence, found.evidence.word, &tasks.kernel);
    let namespace = evidence.copy(evidence.symbols.address("init_pid_ns")?, 4096);
    let pid_of = |task: &Specimen, own| evidence.copy(task.pointer(own), MAX_PID_SIZE);
    // Links lead into the middle of it, past its two counts, and other pointers to what lies before it.
    let (own, number, first, link) = best(
        tasks
            .idle
            .places(word)
            .filter(|&own| evidence.is_pointer(kernel[0].pointer(own)))
            .filter_map(|own| {
                let pid = pid_of(&kernel[0], own);
                let number = pid.pointers_to(namespace.address).next()?.checked_sub(word)?;
                let first = pid.places(word).find(|&first| {
                    pid.pointer(first) - kernel[0].address < kernel[0].bytes.len() as u64
                })?;
                let link = pid.pointer(first) - kernel[0].address;
                let fits = |task: &Specimen| {
                    pid_of(task, own).int(number) == task.int(tasks.pid)
                        && pid_of(task, own).pointer(first) == task.address + link
                };
                (first >= 8 && most(kernel, fits))
                    .then_some(((own, number, first, link), (MAX_PID_SIZE - first) as usize))
            }),
    )?;
    let why = "it leads to the task's own number; that leads back to the task";
    found.sketch.size("hlist_head", word);
    found.fixed("hlist_head.first", 0, Shape::Pointer(""));
    found.sketch.size("hlist_node", 2 * word);
    found.accept("pid.tasks", first, Shape::Structure("hlist_head").times(4), why);
    // Linux 4.19 split a task's links from its pointer, and gave processes a role of their own.
    if own == link + 2 * word {
        found.sketch.size("pid_link", 3 * word);
        found.fixed("pid_link.node", 0, Shape::Structure("hlist_node"));
        found.fixed("pid_link.pid", 2 * word, Shape::Pointer("pid"));
        found.accept("task_struct.pids", link, Shape::Structure("pid_link").times(3), why);
        found.sketch.enumeration("pid_type", 0, &["PIDTYPE_PID"]);
    } else {
        found.accept("task_struct.thread_pid", own, Shape::Pointer("pid"), why);
        found.accept("task_struct.pid_links", link, Shape::Structure("hlist_node").times(4), why);
        found.sketch.enumeration("pid_type", 0, &["PIDTYPE_PID", "PIDTYPE_TGID"]);
    }
    let is_hashed = evidence.symbols.address("pid_hash").is_some();
    found.sketch.size("upid", if is_hashed { 4 * word } else { 2 * word });
    found.fixed("upid.nr", 0, Shape::Integer(4));
    found.fixed("upid.ns", word, Shape::Pointer("pid_namespace"));
    found.fixed("pid.level", 4, Shape::Integer(4));
    found.accept("pid.numbers", number, Shape::Structure("upid").times(0), why);
    if let Some(inode) =
        only(namespace.places(4).filter(|&inode| namespace.int(inode) == FIRST_NAMESPACE))
    {
        let path = if found.version < (3, 19) {
            "pid_namespace.proc_inum"
        } else {
            "pid_namespace.ns.inum"
        };
        found.accept(
            path,
            inode,
            Shape::Integer(4),
            "the first namespace has its fixed number there, and nowhere else",
        );
    }
    if is_hashed {
        let is_chained = |task: &Specimen| {
            let node = task.pointer(own) + number + 2 * word;
            evidence.follow(node + word).and_then(|back| evidence.follow(back)) == Some(node)
        };
        most(kernel, is_chained).then(|| {
            found.accept(
                "upid.pid_chain",
                2 * word,
                Shape::Structure("hlist_node"),
                "it follows the namespace; its chain links back",
            )
        })?;
        return Some(());
    }
    tree(
        found,
        &namespace,
        &Vec::from_iter(kernel.iter().map(|task| (task.int(tasks.pid), task.pointer(own)))),
    )
}

/// A node starts with four bytes, two pointers and a list, in a radix tree as in an xarray.
fn tree(
    found: &mut Findings<'_, '_>,
    namespace: &Specimen,
    pids: &[(u64, VirtAddr)],
) -> Option<()> {
    let (evidence, word) = (found.evidence, found.evidence.word);
    let slots = 5 * word;
    let look_up = |root: VirtAddr, number: u64| {
        (0..6).try_fold(root, |entry, _| {
            if entry.0 & 3 == 0 {
                return Some(entry);
            }
            let node = VirtAddr(entry.0 & !3);
            let shift = evidence.space.word::<u8>(node).ok()?;
            evidence.follow(node + slots + number.unbounded_shr(shift.into()) % SLOTS * word)
        })
    };
    let is_root = |&root: &u64| {
        namespace.long(root) & 3 != 0
            && most(pids, |&(number, pid)| look_up(namespace.pointer(root), number) == Some(pid))
    };
    let root = namespace.places(word).take(64).find(is_root)?;
    // Their nodes are tagged differently.
    let (path, head, [shift, offset, parent, array]) = if namespace.long(root) & 3 == 2 {
        (
            "pid_namespace.idr.idr_rt.xa_head",
            "xarray.xa_head",
            ["xa_node.shift", "xa_node.offset", "xa_node.parent", "xa_node.slots"],
        )
    } else {
        let node = [
            "radix_tree_node.shift",
            "radix_tree_node.offset",
            "radix_tree_node.parent",
            "radix_tree_node.slots",
        ];
        ("pid_namespace.idr.idr_rt.rnode", "radix_tree_root.rnode", node)
    };
    found.note(
        path,
        root,
        "it is the root of a tree; that has the tasks' own pids under their numbers",
    );
    found.fixed("pid_namespace.idr.idr_rt", root, Shape::Pointer(""));
    found.fixed(head, 0, Shape::Pointer(""));
    found.fixed(shift, 0, Shape::Integer(1));
    found.fixed(offset, 1, Shape::Integer(1));
    found.fixed(parent, word, Shape::Pointer(""));
    found.fixed(array, slots, Shape::Pointer("").times(SLOTS));
    Some(())
}
