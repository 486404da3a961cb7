//! `struct kthread` and `struct worker`, which give kernel threads their long names.

use exoscope_types::Shape;

use super::findings::Findings;
use super::specimen::{Specimen, most, only};
use super::tasks::Tasks;

const PF_WQ_WORKER: u64 = 0x20;
const SIZE: u64 = 256;
/// `kthread_data` has a handful, and each pair of them is tried.
const MAX_OFFSETS: usize = 32;

pub(super) fn infer(found: &mut Findings<'_, '_>, tasks: &Tasks) -> Option<()> {
    let (evidence, word) = (found.evidence, found.evidence.word);
    let described = evidence.offsets(&["wq_worker_comm"]);
    let workers = Vec::from_iter(
        tasks.kernel.iter().filter(|task| task.int(tasks.flags) & PF_WQ_WORKER != 0),
    );
    let in_code = Some(Vec::from_iter(evidence.offsets(&["kthread_data"])))
        .filter(|all| all.len() <= MAX_OFFSETS)?;
    let worker_of = |task: &Specimen, (own, data): (u64, u64)| {
        evidence.copy(evidence.follow(task.pointer(own) + data).unwrap_or_default(), SIZE)
    };
    let pairs = in_code.iter().flat_map(|&own| in_code.iter().map(move |&data| (own, data)));
    let (way @ (own, data), back) = only(pairs.filter_map(|way| {
        let back = worker_of(workers.first()?, way).pointers_to(workers[0].address).next()?;
        most(&workers, |task| worker_of(task, way).pointer(back) == task.address)
            .then_some((way, back))
    }))?;
    let copies = Vec::from_iter(workers.iter().map(|task| worker_of(task, way)));
    let is_description = |&&at: &&u64| {
        at > back + word
            && copies.iter().any(|worker| worker.text(at, 32).is_some_and(|text| text.len() > 4))
            && most(&copies, |worker| worker.integer(at, 1) == 0 || worker.text(at, 32).is_some())
    };
    let description = *only(described.iter().filter(is_description))?;
    let (pool, current) = (back + word, 2 * word);
    (described.contains(&pool) && described.contains(&current)).then_some(())?;

    let why = "the code of kthread_data; a worker's leads back to its task";
    let path = if found.version < (5, 17) {
        "task_struct.set_child_tid"
    } else {
        "task_struct.worker_private"
    };
    found.accept(path, own, Shape::Pointer("kthread"), why);
    found.accept("kthread.data", data, Shape::Pointer(""), why);
    found.accept(
        "worker.desc",
        description,
        Shape::Integer(1).times(24),
        "the code of wq_worker_comm; workers have text there",
    );
    for (path, offset) in [("worker.pool", pool), ("worker.current_work", current)] {
        found.accept(
            path,
            offset,
            Shape::Pointer(""),
            "the code of wq_worker_comm; its place beside the worker's task and list",
        );
    }

    let has_longer_name = |task: &Specimen, at: u64| {
        let long = evidence.follow(task.pointer(own) + at).and_then(|name| evidence.text(name));
        long.zip(task.text(tasks.name, 16))
            .is_some_and(|(long, short)| long.len() > short.len() && long.starts_with(short))
    };
    let names = evidence.offsets(&["get_kthread_comm"]).into_iter();
    let full_name = only(
        names.filter(|&at| at < SIZE && tasks.kernel.iter().any(|task| has_longer_name(task, at))),
    )?;
    found.accept(
        "kthread.full_name",
        full_name,
        Shape::Pointer(""),
        "the code of get_kthread_comm; it continues a name that was cut",
    );
    Some(())
}
