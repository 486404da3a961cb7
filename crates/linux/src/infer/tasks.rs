//! `struct task_struct`.

use exoscope_memory::{PAGE_SIZE, VirtAddr};
use exoscope_types::Shape;
use memchr::memmem;

use super::findings::Findings;
use super::specimen::{Specimen, best, most, only};

/// What is wanted lies in the first 4 KiB, unless the kernel is built for debugging.
const WINDOW: u64 = 8 << 10;

/// In nanoseconds. The first task has started by then.
const LONGEST_BOOT: u64 = 3_600_000_000_000;
const MAX_PID: u64 = 4 << 20;
const PF_KTHREAD: u64 = 0x20_0000;
const SIGCHLD: u64 = 17;
const INT: Shape = Shape::Integer(4);
const TASK: Shape = Shape::Pointer("task_struct");

/// How many tasks are copied from each end of their list.
#[derive(Clone, Copy)]
pub(super) struct Sample {
    oldest: usize,
    newest: usize,
}

impl Sample {
    pub const BROAD: Self = Self { oldest: 48, newest: 48 };
    /// Any user can fill the broad one with odd tasks. These are init and the kernel's first threads.
    pub const ELDERS: Self = Self { oldest: 16, newest: 0 };
}

/// Copies of tasks, in the order of their list.
pub(super) struct Tasks {
    pub idle: Specimen,
    pub all: Vec<Specimen>,
    pub kernel: Vec<Specimen>,
    /// Those that run a program.
    pub user: Vec<Specimen>,
    pub name: u64,
    pub pid: u64,
    pub flags: u64,
    pub mm: u64,
}

pub(super) fn infer(found: &mut Findings<'_, '_>, sample: Sample) -> Option<Tasks> {
    let mut tasks = list(found, sample)?;
    let parent = family(found, &mut tasks)?;
    kinds(found, &mut tasks, parent)?;
    state(found, &tasks);
    start_time(found, &tasks);
    execs(found, &tasks);
    credentials(found, &tasks);
    threads(found, &tasks);
    Some(tasks)
}

fn list(found: &mut Findings<'_, '_>, sample: Sample) -> Option<Tasks> {
    let evidence = found.evidence;
    let idle = evidence.copy(evidence.symbols.address("init_task")?, WINDOW);
    let name = memmem::find(&idle.bytes, b"swapper")? as u64;
    let (link, nodes) = only(idle.places(evidence.word).filter_map(|link| {
        let mut nodes =
            Vec::from_iter(evidence.nodes(idle.address + link, false).take(sample.oldest));
        let newest = evidence
            .nodes(idle.address + link, true)
            .take(sample.newest)
            .take_while(|node| !nodes.contains(node));
        let newest = Vec::from_iter(newest);
        nodes.extend(newest.into_iter().rev());
        let names = Vec::from_iter(nodes.iter().map(|&node| evidence.copy(node - link + name, 16)));
        let is_first_thread =
            |name: &Specimen| matches!(name.text(0, 16), Some(b"kthreadd" | b"ksoftirqd/0"));
        (nodes.len() >= 4
            && names.iter().any(is_first_thread)
            && most(&names, |name| name.text(0, 16).is_some()))
        .then_some((link, nodes))
    }))?;
    found.accept(
        "task_struct.comm",
        name,
        Shape::Integer(1).times(16),
        "swapper has it; the kernel's first threads have their names there",
    );
    found.accept(
        "task_struct.tasks",
        link,
        Shape::Structure("list_head"),
        "a list runs through it; its members have names",
    );
    // A copy must not reach into the next task of its slab.
    let mut sorted = nodes.clone();
    sorted.sort_unstable();
    let size =
        sorted.windows(2).map(|pair| pair[1] - pair[0]).fold(WINDOW, u64::min).max(name + 16);
    let all = nodes.into_iter().map(|node| evidence.copy(node - link, size)).collect();
    let idle = evidence.copy(idle.address, size);
    Some(Tasks { idle, all, kernel: Vec::new(), user: Vec::new(), name, pid: 0, flags: 0, mm: 0 })
}

/// Returns the offset of the parent.
fn family(found: &mut Findings<'_, '_>, tasks: &mut Tasks) -> Option<u64> {
    let (evidence, word, Tasks { idle, all, .. }) = (found.evidence, found.evidence.word, &*tasks);
    let pid = only(idle.places(4).filter(|&pid| {
        idle.integer(pid, 8) == 0
            && most(all, |task| {
                (1..=MAX_PID).contains(&task.int(pid)) && task.int(pid) == task.int(pid + 4)
            })
            && most(&Vec::from_iter(all.windows(2)), |pair| pair[0].int(pid) != pair[1].int(pid))
            && all[0].int(pid) <= 2
    }))?;
    for (path, offset) in [("task_struct.pid", pid), ("task_struct.tgid", pid + 4)] {
        found.accept(
            path,
            offset,
            INT,
            "two numbers that agree in each process; they count up from swapper's zero",
        );
    }
    let is_task = |at: VirtAddr| {
        at == idle.address || evidence.copy(at + tasks.name, 16).text(0, 16).is_some()
    };
    let parent = only(idle.pointers_to(idle.address).filter(|&parent| {
        all[0].pointer(parent) == idle.address
            && most(all, |task| {
                task.pointer(parent) == task.pointer(parent + word) && is_task(task.pointer(parent))
            })
    }))?;
    found.accept(
        "task_struct.real_parent",
        parent,
        TASK,
        "two pointers that agree and lead to a task; the first task's lead to swapper",
    );
    let leader = only(idle.places(word).filter(|&leader| {
        leader > parent
            && leader < parent + 8 * word
            && most(all, |task| task.pointer(leader) == task.address)
    }))?;
    found.accept(
        "task_struct.group_leader",
        leader,
        TASK,
        "it leads each process to itself; it follows the parents",
    );

    let children =
        only((parent + 2 * word..=leader - 4 * word).step_by(word as usize).filter(|&children| {
            most(all, |task| {
                let (next, mother) = (task.pointer(children + 2 * word), task.pointer(parent));
                next == mother + children
                    || evidence.follow(next - (children + 2 * word) + parent) == Some(mother)
            })
        }))?;
    for (path, offset) in
        [("task_struct.children", children), ("task_struct.sibling", children + 2 * word)]
    {
        found.accept(
            path,
            offset,
            Shape::Structure("list_head"),
            "a list runs through it; its members have its head for their parent",
        );
    }
    // Nothing else has ever come between them.
    let canary = parent - word;
    if canary >= pid + 8
        && most(&Vec::from_iter(all.windows(2)), |pair| {
            pair[0].long(canary) != pair[1].long(canary)
        })
    {
        found.accept(
            "task_struct.stack_canary",
            canary,
            found.long(),
            "it differs in each task; it lies between the ids and the parents",
        );
    }
    tasks.pid = pid;
    Some(parent)
}

/// What tells the kernel's threads from programs.
fn kinds(found: &mut Findings<'_, '_>, tasks: &mut Tasks, parent: u64) -> Option<()> {
    let (evidence, word) = (found.evidence, found.evidence.word);
    let is_kernels = |task: &Specimen| {
        task.int(tasks.pid) == 2 || evidence.int(task.pointer(parent) + tasks.pid) == Some(2)
    };
    let (kernel, others): (Vec<_>, Vec<_>) = tasks.all.iter().cloned().partition(is_kernels);
    let in_code = evidence.offsets(&["get_task_mm"]);
    // Zombies have none, and may be most of them.
    let has_memory = |task: &Specimen, mm| {
        task.long(mm) == task.long(mm + word) && evidence.is_pointer(task.pointer(mm))
    };
    let mm = only(in_code.iter().copied().filter(|&mm| {
        most(&kernel, |task| task.long(mm) == 0)
            && others.iter().any(|task| has_memory(task, mm))
            && most(&others, |task| task.long(mm) == 0 || has_memory(task, mm))
    }))?;
    tasks.user = others.into_iter().filter(|task| has_memory(task, mm)).collect();
    tasks.mm = found.accept(
        "task_struct.mm",
        mm,
        Shape::Pointer("mm_struct"),
        "the code of get_task_mm; only programs have it, twice over",
    );
    // The code may test one byte of it.
    let words = std::collections::BTreeSet::from_iter(in_code.iter().map(|offset| offset & !3));
    let flags = only(words.into_iter().filter(|&flags| {
        most(&kernel, |task| task.int(flags) & PF_KTHREAD != 0)
            && most(&tasks.user, |task| task.int(flags) & PF_KTHREAD == 0)
    }))?;
    tasks.flags = found.accept(
        "task_struct.flags",
        flags,
        INT,
        "the code of get_task_mm; only the kernel's threads have PF_KTHREAD",
    );
    tasks.kernel = kernel;
    Some(())
}

fn state(found: &mut Findings<'_, '_>, tasks: &Tasks) -> Option<()> {
    let (evidence, Tasks { idle, all, kernel, .. }) = (found.evidence, tasks);
    let is_stack = |&stack: &u64| {
        most(kernel, |task| {
            task.long(stack) % PAGE_SIZE == 0 && evidence.is_pointer(task.pointer(stack))
        })
    };
    let stack = idle.places(evidence.word).find(is_stack)?;
    let in_code = evidence.offsets(&["try_to_wake_up", "sched_fork"]);
    let asleep =
        |state| kernel.iter().filter(|task| matches!(task.int(state) & !0x2400, 1 | 2)).count();
    // It is the last before the stack, which may start a line of the cache.
    let mut candidates = in_code.range(stack.saturating_sub(64)..stack);
    let &state = candidates.rfind(|&&state| 2 * asleep(state) > kernel.len())?;
    let path = if found.version < (5, 14) { "task_struct.state" } else { "task_struct.__state" };
    found.accept(
        path,
        state,
        INT,
        "the code of try_to_wake_up; most of the kernel's threads sleep by it",
    );

    // The code and the signal of an exit follow it.
    let exit_state = only(evidence.offsets(&["wait_consider_task"]).into_iter().filter(|&exit| {
        most(all, |task| task.int(exit + 8) == SIGCHLD && [0, 0x10, 0x20].contains(&task.int(exit)))
    }))?;
    found.accept(
        "task_struct.exit_state",
        exit_state,
        INT,
        "the code of wait_consider_task; SIGCHLD follows it",
    );

    let setters = evidence
        .clues(&["bprm_execve", "__do_execve_file", "do_execveat_common", "do_execve_common"])
        .bits;
    let is_clear = |&&(offset, bit): &&(u64, u32)| {
        (exit_state..tasks.pid).contains(&offset)
            && most(all, |task| task.integer(offset, 1) >> bit & 1 == 0)
    };
    let &(offset, bit) = only(setters.iter().filter(is_clear))?;
    found.accept(
        "task_struct.in_execve",
        offset,
        Shape::Bit(bit),
        "the code of execve sets it; most tasks have it clear",
    );
    Some(())
}

/// It is the second of two times, and counts any time that the machine has slept.
fn start_time(found: &mut Findings<'_, '_>, tasks: &Tasks) -> Option<()> {
    let (word, is_timespec) = (found.evidence.word, found.version < (3, 17));
    let size = if is_timespec { 2 * word } else { 8 };
    let time = |task: &Specimen, at: u64| match is_timespec {
        true => task.long(at).saturating_mul(1_000_000_000).saturating_add(task.long(at + word)),
        false => task.integer(at, 8),
    };
    let (pairs, newest) = (Vec::from_iter(tasks.all.windows(2)), tasks.all.last()?);
    let is_twin = |task: &&Specimen, start: u64| {
        time(task, start) > 0
            && time(task, start).wrapping_sub(time(task, start - size)) < 10_000_000
    };
    let score = |start| {
        (
            start,
            tasks.all.iter().filter(|task| is_twin(task, start)).count()
                + pairs
                    .iter()
                    .filter(|pair| time(&pair[0], start) <= time(&pair[1], start))
                    .count(),
        )
    };
    let start = best(
        found
            .evidence
            .offsets(&["do_task_stat"])
            .into_iter()
            .filter(|&start| {
                let first = start.wrapping_sub(size);
                time(&tasks.idle, start) == 0
                    && time(&tasks.all[0], start) < LONGEST_BOOT
                    && time(newest, first) > time(&tasks.all[0], first).saturating_add(1_000_000)
                    && time(&tasks.all[0], start).abs_diff(time(&tasks.all[0], first)) < 10_000_000
                    && most(&pairs, |pair| {
                        [first, start].iter().all(|&at| {
                            time(&pair[0], at) <= time(&pair[1], at) && time(&pair[1], at) < 1 << 60
                        })
                    })
                    && most(&pairs, |pair| time(&pair[1], start) >= time(&pair[1], first))
            })
            .map(score),
    )?;
    let why = "the code of do_task_stat; it rises along the list, as its twin does";
    if is_timespec {
        found.accept("task_struct.real_start_time.tv_sec", start, found.long(), why);
        found.fixed("task_struct.real_start_time.tv_nsec", start + word, found.long());
    } else {
        let path = if found.version < (5, 5) {
            "task_struct.real_start_time"
        } else {
            "task_struct.start_boottime"
        };
        found.accept(path, start, Shape::Integer(8), why);
    }
    Some(())
}

fn execs(found: &mut Findings<'_, '_>, tasks: &Tasks) -> Option<()> {
    let raised = found.evidence.offsets(&["begin_new_exec", "setup_new_exec"]);
    let compared = found.evidence.offsets(&["do_notify_parent"]);
    let execs = only(raised.intersection(&compared).copied().filter(|&own| {
        let is_parents = |parents: u64| {
            compared.contains(&parents)
                && most(&tasks.user, |task| task.int(parents) <= task.int(own))
        };
        most(&tasks.kernel, |task| task.int(own) == 0)
            && most(&tasks.user, |task| (1..1 << 24).contains(&task.int(own)))
            && (is_parents(own.wrapping_sub(4)) || is_parents(own.wrapping_sub(8)))
    }))?;
    found.accept(
        "task_struct.self_exec_id",
        execs,
        INT,
        "the code of exec and of do_notify_parent; only programs have counted any",
    );
    Some(())
}

fn credentials(found: &mut Findings<'_, '_>, tasks: &Tasks) -> Option<()> {
    let (evidence, word) = (found.evidence, found.evidence.word);
    let in_code = evidence.offsets(&["commit_creds"]);
    let own = only(in_code.iter().copied().filter(|&own| {
        in_code.contains(&(own + word))
            && most(&tasks.all, |task| {
                task.long(own) == task.long(own + word) && evidence.is_pointer(task.pointer(own))
            })
    }))?;
    let [uid, gid, euid] = ["getuid", "getgid", "geteuid"].map(|call| {
        let names = ["__do_sys_", "__x64_sys_", "__ia32_sys_", "__arm64_sys_", "sys_"]
            .map(|prefix| format!("{prefix}{call}"));
        evidence.offsets(&names.each_ref().map(String::as_str))
    });
    // The kernel's own have eight ids of zero, and soon after them every capability.
    let kernels = evidence.copy(tasks.idle.pointer(own), 128);
    let uid = only(uid.into_iter().filter(|&uid| {
        gid.contains(&(uid + 4))
            && euid.contains(&(uid + 16))
            && (0..8).all(|id| kernels.int(uid + 4 * id) == 0)
            && [44, 48].iter().any(|distance| kernels.int(uid + distance) == u64::from(u32::MAX))
    }))?;
    found.accept(
        "task_struct.real_cred",
        own,
        Shape::Pointer("cred"),
        "the code of commit_creds; two pointers that agree in each task",
    );
    for (path, offset) in [("cred.uid", uid), ("cred.gid", uid + 4), ("cred.euid", uid + 16)] {
        found.accept(
            path,
            offset,
            INT,
            "the code of getuid, getgid and geteuid; the kernel's own are zero",
        );
    }
    Some(())
}

/// `signal_struct` starts with three counts, of which the last is that of the threads.
fn threads(found: &mut Findings<'_, '_>, tasks: &Tasks) -> Option<()> {
    const COUNT: u64 = 8;
    let (evidence, word, Tasks { idle, kernel, .. }) = (found.evidence, found.evidence.word, tasks);
    let is_only_node = |task: &Specimen, node| {
        task.pointer(node) - task.address >= task.bytes.len() as u64
            && task.long(node) == task.long(node + word)
            && evidence.is_listed(task.address + node)
    };
    let nodes = idle.places(word).filter(|&node| most(kernel, |task| is_only_node(task, node)));
    let (node, signal, head) = only(nodes.flat_map(|node| {
        idle.places(word).filter_map(move |signal| {
            let head = kernel[0].pointer(node) - kernel[0].pointer(signal);
            let fits = |task: &Specimen| {
                task.pointer(node) == task.pointer(signal) + head
                    && evidence.int(task.pointer(signal) + COUNT) == Some(1)
            };
            ((COUNT + 4..=32).contains(&head) && most(kernel, fits)).then_some((node, signal, head))
        })
    }))?;
    let why = "a list joins each task to what it points at; a count there agrees with that list";
    found.accept("task_struct.signal", signal, Shape::Pointer("signal_struct"), why);
    found.accept("task_struct.thread_node", node, Shape::Structure("list_head"), why);
    found.accept("signal_struct.thread_head", head, Shape::Structure("list_head"), why);
    found.accept("signal_struct.nr_threads", COUNT, INT, why);
    Some(())
}
