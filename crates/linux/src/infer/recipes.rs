//! Data that is not exported: the functions that use each, and the shape that it must have.

use exoscope_memory::{Architecture, PAGE_SIZE, VirtAddr};

use super::Evidence;
use super::specimen::best;
use crate::Origin;
use crate::locate::vmcoreinfo;

/// What stands for the timekeeper, which lies in a structure that has no name.
pub(crate) const WALL_SECONDS: &str = "timekeeper.xtime_sec";

struct Recipe {
    name: &'static str,
    /// It is the address that most of these hold, of those that have the shape.
    users: &'static [&'static str],
    /// How many must. A shape that chance cannot produce needs only one.
    quorum: usize,
    shape: (&'static str, fn(&Evidence<'_, '_>, VirtAddr) -> bool),
}

const CLOCK: Recipe = Recipe {
    name: WALL_SECONDS,
    users: &[
        "ktime_get_real_seconds",
        "__ktime_get_real_seconds",
        "get_seconds",
        "ktime_get_coarse_real_ts64",
        "current_kernel_time",
    ],
    quorum: 2,
    shape: ("a time in seconds", |evidence, at| {
        evidence.space.word(at).is_ok_and(|seconds: u64| seconds < 1 << 32)
    }),
};

const IDT_DESCRIPTOR: Recipe = Recipe {
    name: "idt_descr",
    users: &["load_current_idt", "cpu_init", "cpu_init_exception_handling", "debug_stack_reset"],
    quorum: 1,
    shape: ("the bounds of 256 gates", |evidence, at| {
        evidence.space.word(at) == Ok(512 * evidence.word as u16 - 1) && idt(evidence, at).is_some()
    }),
};

const RECIPES: &[Recipe] = &[
    Recipe {
        name: "modules",
        users: &[
            "find_module_all",
            "print_modules",
            "module_get_kallsym",
            "lookup_module_symbol_name",
            "module_kallsyms_lookup_name",
        ],
        quorum: 2,
        shape: ("the head of a list", |evidence, at| evidence.is_listed(at)),
    },
    Recipe {
        name: "module_kset",
        users: &[
            "module_add_driver",
            "mod_sysfs_setup",
            "mod_sysfs_init",
            "load_module",
            "lookup_or_create_module_kobject",
        ],
        quorum: 1,
        shape: ("a set named module", |evidence, at| {
            let set = evidence.copy(evidence.follow(at).unwrap_or_default(), 16 * evidence.word);
            evidence.is_listed(set.address)
                && set.places(evidence.word).any(|name| {
                    evidence.text(set.pointer(name)).is_some_and(|name| name == b"module")
                })
        }),
    },
    Recipe {
        name: "mod_tree",
        users: &[
            "__module_address",
            "mod_find",
            "mod_tree_insert",
            "mod_tree_remove",
            "__mod_tree_insert",
            "__mod_tree_remove",
        ],
        quorum: 2,
        shape: ("twin trees with their bounds", is_module_tree),
    },
    Recipe {
        name: "tasklist_lock",
        users: &[
            "release_task",
            "do_wait",
            "__do_wait",
            "ptrace_attach",
            "kill_pgrp",
            "walk_process_tree",
            "is_current_pgrp_orphaned",
        ],
        quorum: 4,
        shape: ("a lock in a cache line of its own", |evidence, at| {
            at.0.is_multiple_of(32) && evidence.int(at).is_some_and(|lock| lock <= 1 << 31)
        }),
    },
    Recipe {
        name: "pid_hash",
        users: &["find_pid_ns", "alloc_pid"],
        quorum: 2,
        shape: ("a table whose chains link back", |evidence, at| {
            let table = evidence.copy(evidence.follow(at).unwrap_or_default(), PAGE_SIZE);
            let links_back = |&bucket: &u64| {
                evidence.follow(table.pointer(bucket) + evidence.word)
                    == Some(table.address + bucket)
            };
            table.places(evidence.word).filter(links_back).count() >= 2
        }),
    },
    Recipe {
        name: "pidhash_shift",
        users: &["find_pid_ns", "alloc_pid"],
        quorum: 2,
        shape: ("a number of bits", |evidence, at| {
            evidence.int(at).is_some_and(|bits| (4..=20).contains(&bits))
        }),
    },
    Recipe {
        name: "panic_cpu",
        users: &[
            "nmi_panic",
            "crash_kexec",
            "panic",
            "vpanic",
            "panic_try_start",
            "panic_in_progress",
            "this_cpu_in_panic",
        ],
        quorum: 2,
        shape: ("a CPU or none", |evidence, at| {
            evidence.int(at).is_some_and(|cpu| cpu.wrapping_add(1) <= 8192)
        }),
    },
    Recipe {
        name: "vmcoreinfo_data",
        users: &["vmcoreinfo_append_str"],
        quorum: 1,
        shape: ("VMCOREINFO", |evidence, at| note(evidence, at).is_some()),
    },
    Recipe {
        name: "runqueues",
        users: &["nr_running", "nr_iowait", "nr_context_switches", "idle_cpu", "idle_task"],
        quorum: 3,
        shape: ("a per-CPU structure with the first idle task", |evidence, at| {
            let symbol = |name| evidence.symbols.address(name);
            let offset = symbol("__per_cpu_offset")
                .and_then(|offsets| evidence.follow(offsets))
                .unwrap_or_default();
            let queue = evidence.copy(
                VirtAddr((at + offset.0).0 & u64::MAX >> (64 - 8 * evidence.word)),
                2 * PAGE_SIZE,
            );
            symbol("init_task").is_some_and(|idle| queue.pointers_to(idle).next().is_some())
        }),
    },
    Recipe {
        name: "max_pfn",
        users: &[
            "kpagecount_read",
            "kpageflags_read",
            "kpagecgroup_read",
            "kpage_read",
            "proc_read_page_owner",
        ],
        quorum: 2,
        shape: ("a frame above the kernel's", |evidence, at| {
            let first = evidence.tables.root.0 / evidence.tables.paging.page_size();
            evidence.follow(at).is_some_and(|frames| (first..1 << 36).contains(&frames.0))
        }),
    },
    Recipe {
        name: "e820_table",
        users: &["e820__mapped_any", "e820_any_mapped"],
        quorum: 1,
        shape: ("the firmware's map", |evidence, at| {
            [Some(at), evidence.follow(at)].into_iter().flatten().any(|table| {
                let table = evidence.copy(table, 24);
                (2..=4096).contains(&table.int(0))
                    && table.integer(4, 8) == 0
                    && (PAGE_SIZE..1 << 20).contains(&table.integer(12, 8))
            })
        }),
    },
    Recipe {
        name: "special_mapping_vmops",
        users: &["_install_special_mapping", "vma_is_special_mapping"],
        quorum: 1,
        shape: ("a table with special_mapping_fault", |evidence, at| {
            let fault = evidence.symbols.address("special_mapping_fault");
            fault.is_some_and(|fault| {
                evidence.copy(at, 8 * evidence.word).pointers_to(fault).next().is_some()
            })
        }),
    },
    Recipe {
        name: "gate_vma",
        users: &["get_gate_vma"],
        quorum: 1,
        shape: ("the region of the legacy system calls", |evidence, at| {
            evidence.follow(at) == Some(VirtAddr(0xffff_ffff_ff60_0000))
        }),
    },
    Recipe {
        name: "vsyscall_mode",
        users: &["get_gate_vma", "in_gate_area_no_mm", "emulate_vsyscall"],
        quorum: 3,
        shape: ("one of three modes", |evidence, at| {
            evidence.int(at).is_some_and(|mode| mode <= 2)
        }),
    },
    Recipe { name: "modprobe_path", users: &["__request_module"], quorum: 1, shape: SETTING },
    Recipe {
        name: "core_pattern",
        users: &[
            "do_coredump",
            "vfs_coredump",
            "format_corename",
            "coredump_parse",
            "validate_coredump_safety",
            "proc_dostring_coredump",
        ],
        quorum: 1,
        shape: SETTING,
    },
    Recipe {
        name: "poweroff_cmd",
        users: &["poweroff_work_func", "__orderly_poweroff", "orderly_poweroff"],
        quorum: 1,
        shape: SETTING,
    },
];

/// The messages that those functions print have no such room behind them.
const SETTING: (&str, fn(&Evidence<'_, '_>, VirtAddr) -> bool) =
    ("text with room to grow", |evidence, at| {
        let setting = evidence.copy(at, 128);
        setting.text(0, 128).is_some_and(|text| text.len() > 2) && setting.bytes[112..] == [0; 16]
    });

/// What VMCOREINFO names of the log.
const NOTED: [&str; 5] = ["prb", "log_buf", "log_buf_len", "log_first_idx", "log_next_idx"];

impl Recipe {
    fn follow(&self, evidence: &Evidence<'_, '_>) -> Option<Origin> {
        if evidence.symbols.address(self.name).is_some() {
            return None;
        }
        let (shape, has_shape) = self.shape;
        let votes = evidence.votes(self.users);
        let fitting = votes
            .iter()
            .filter(|&(&at, (users, _))| users.len() >= self.quorum && has_shape(evidence, at));
        let (at, users) = best(
            fitting.map(|(at, (users, accesses))| ((at, users), 16 * users.len() + accesses)),
        )?;
        Some(Origin::new(
            self.name,
            at.0,
            format!("the code of {}; it is {shape}", users.join(", ")),
        ))
    }
}

pub(super) fn all(evidence: &Evidence<'_, '_>) -> Vec<Origin> {
    let mut found =
        Vec::from_iter(RECIPES.iter().chain([&CLOCK]).filter_map(|recipe| recipe.follow(evidence)));
    if evidence.architecture() != Architecture::Arm64 {
        let table = IDT_DESCRIPTOR
            .follow(evidence)
            .and_then(|found| Some((idt(evidence, VirtAddr(found.value))?, found.from)));
        found.extend(table.map(|(table, from)| Origin::new("idt_table", table.0, from)));
    }
    let data = found.iter().find(|symbol| symbol.fact == "vmcoreinfo_data");
    let text = data.and_then(|symbol| note(evidence, VirtAddr(symbol.value))).unwrap_or_default();
    let noted = |name| {
        Some(Origin::new(name, vmcoreinfo::hex(&text, &format!("SYMBOL({name})"))?, "VMCOREINFO"))
    };
    found.extend(NOTED.into_iter().filter_map(noted));
    found
}

pub(super) fn wall_seconds(evidence: &Evidence<'_, '_>) -> Option<Origin> {
    CLOCK.follow(evidence)
}

/// The text of `vmcoreinfo_data`, which has been a pointer since Linux 4.13.
pub(super) fn note(evidence: &Evidence<'_, '_>, symbol: VirtAddr) -> Option<String> {
    let mut copies = [Some(symbol), evidence.follow(symbol)]
        .into_iter()
        .flatten()
        .map(|at| evidence.copy(at, PAGE_SIZE).bytes);
    copies
        .find(|text| text.starts_with(vmcoreinfo::FIRST_KEY))
        .map(|text| String::from_utf8_lossy(&text).into())
}

/// The table in the kernel's image. The descriptor that is in use has a read-only alias of it.
fn idt(evidence: &Evidence<'_, '_>, descriptor: VirtAddr) -> Option<VirtAddr> {
    let (alias, image) = (evidence.follow(descriptor + 2)?, evidence.symbols.address("init_task")?);
    let [frame, image_frame] = [alias, image].map(|at| evidence.space.translate(at).ok());
    let table = image + (frame? - image_frame?);
    // Under Xen the image is not in one piece, and elsewhere the alias may have been moved.
    let is_same = evidence.space.translate(table).ok() == frame;
    (table != alias).then_some(if is_same { table } else { alias })
}

pub(super) fn is_module_tree(evidence: &Evidence<'_, '_>, at: VirtAddr) -> bool {
    let (word, root) = (evidence.word, evidence.copy(at, 5 * evidence.word));
    let [first, second, low, high] = [1, 2, 3, 4].map(|index| root.pointer(index * word));
    let is_empty = first.is_null()
        && second.is_null()
        && low.0 == u64::MAX >> (64 - 8 * word)
        && high.is_null();
    let are_twins =
        second == first + 3 * word && evidence.follow(first).is_some_and(|parent| parent.0 <= 1);
    is_empty || low < high && low.0 >= 1 << 30 && (are_twins || first.is_null() && second.is_null())
}
