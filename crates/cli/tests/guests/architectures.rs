//! arm64 and 32-bit x86 guests, and an x86-64 one that has no BTF and names no data.

use exoscope_lab::ProcessTable::{ChildList, PidTable, TaskList};
use exoscope_lab::{Architecture, Edit, Guest, Kernel, KernelMemory, Machine, ModuleTable, Ram};
use serde_json::{Value, json};

use crate::oracle::{assert_modules, assert_tasks, populate};
use crate::support::{Result, Watching, has, on_each_kernel, perform, qmp, run};
use crate::user::{listings, marks};

/// The checks that need nothing supplied.
pub fn table_checks(architecture: Architecture) -> &'static str {
    match architecture {
        Architecture::Arm64 => "hidden-process,hidden-module,syscall-table",
        _ => "hidden-process,hidden-module,syscall-table,idt",
    }
}

fn describes_itself(kernel: Kernel) -> bool {
    [Kernel::ARM64_6_12, Kernel::ARM64_16K, Kernel::ARM64_64K].contains(&kernel)
}

on_each_kernel!(listings_and_events_equal_the_guests_own,
    quick: arm64_6_12 ARM64_6_12, i386_pae I386_PAE;
    slow: arm64_6_1 ARM64_6_1, arm64_16k ARM64_16K, arm64_64k ARM64_64K, i386 I386,
        i386_5_10 I386_5_10, bare BARE);

/// The watch begins before the first module, from which a module's layout may have to be learnt.
fn listings_and_events_equal_the_guests_own(kernel: Kernel) -> Result {
    let ram =
        if [Kernel::ARM64_6_1, Kernel::I386].contains(&kernel) { Ram::Private } else { Ram::File };
    let five_levels = kernel == Kernel::ARM64_16K;
    let guest = Machine { ram, five_levels, ..Machine::new(kernel) }.boot()?;
    let only = table_checks(kernel.architecture);
    let mut watching = crate::kernel::watch(&guest, &["--only", only])?;
    populate(&guest)?;
    watching.next_where("module-load", |record| record["name"] == "nls_cp852")?;
    let pid = guest.start_idle("brief")?;
    watching.next_where("process-start", |record| record["pid"] == pid)?;
    guest.run(&format!("kill {pid}; while [ -d /proc/{pid} ]; do usleep 1000; done"))?;
    watching.next_where("process-exit", |record| record["pid"] == pid)?;
    watching.stop()?;
    assert_eq!(watching.of_kind("finding"), [&Value::Null; 0]);

    let own = guest.folder().join("own");
    let take_own = || {
        run(&format!("dump --pause --json {}", guest.name()), &own).clean_rows();
        Ok(own.display().to_string())
    };
    let migrate = || {
        let image = guest.migrate(&[], |_| Ok(()))?;
        guest.qmp("cont", json!({})).map(|_| image.display().to_string())
    };
    let dump = |format| guest.dump_as(format).map(|image| image.display().to_string());
    let targets: [&dyn Fn() -> Result<String>; 6] = [
        &|| Ok(qmp(&guest)),
        &|| {
            Ok(if ram == Ram::File {
                guest.ram_file().display().to_string()
            } else {
                guest.name().into()
            })
        },
        &|| dump("elf"),
        &take_own,
        &migrate,
        &|| dump("kdump-zlib"),
    ];
    for make in targets {
        let mut target = String::new();
        assert_tasks(&guest, true, || {
            target = make()?;
            println!("{target}");
            Ok(run("ps --threads --json", &target).clean_rows())
        })?;
        assert_modules(&guest, &run("modules --json", &target).clean_rows())?;
        assert_eq!(
            run(&format!("check --json --only {only}"), &target).clean_rows(),
            [Value::Null; 0]
        );
    }
    let info = run("info --json", guest.name()).rows().remove(0);
    let name = ["x86-64", "x86", "arm64"][kernel.architecture as usize];
    let expected = json!({"kernel": guest.run("uname -r")?, "architecture": name, "page_size": guest.page_size()?});
    assert!(has(&info, &expected), "{info}");
    Ok(())
}

on_each_kernel!(each_mark_is_found_and_cleared,
    quick: ;
    slow: arm64_6_1 ARM64_6_1, arm64_6_12 ARM64_6_12, arm64_16k ARM64_16K, arm64_64k ARM64_64K,
        i386 I386, i386_pae I386_PAE, i386_5_10 I386_5_10, bare BARE);

struct Stage<'a> {
    guest: &'a Guest,
    memory: KernelMemory<'a>,
    architecture: Architecture,
    /// The kernels that the lab builds have no tracing, and no call that writes to another process.
    is_small: bool,
    /// The small x86-64 kernel's files cannot be read.
    lacks_page_array: bool,
    /// The options that make every check work.
    profile: Vec<&'a str>,
}

fn each_mark_is_found_and_cleared(kernel: Kernel) -> Result {
    let debug_info = !describes_itself(kernel);
    let guest = Machine { debug_info, mib: 512, ..Machine::new(kernel) }.boot()?;
    populate(&guest)?;
    let file = guest.kernel()?.debug.as_ref().filter(|_| debug_info);
    let profile = file.map_or(Vec::new(), |file| vec!["--profile", file.to_str().unwrap()]);
    let stage = Stage {
        guest: &guest,
        memory: guest.memory()?,
        architecture: kernel.architecture,
        lacks_page_array: kernel == Kernel::BARE,
        is_small: [Kernel::BARE, Kernel::ARM64_64K].contains(&kernel),
        profile,
    };
    perform(&[
        ("tables", &|| stage.hidden_objects_and_tables_need_nothing_supplied()),
        ("kernel", &|| stage.the_kernel_is_checked()),
        ("user", &|| stage.user_space_is_listed_and_checked()),
    ])
}

impl Stage<'_> {
    fn expect(&self, watching: &mut Watching, edit: Edit, fields: Value) -> Result {
        let finding = watching.next("finding")?;
        assert!(has(&finding, &fields), "{finding} lacks {fields}");
        self.memory.undo(edit)?;
        assert_eq!(watching.next("cleared")?["id"], finding["id"]);
        Ok(())
    }

    fn call(&self, name: &str) -> Result<u64> {
        let prefix = ["__x64_", "__ia32_", "__arm64_"][self.architecture as usize];
        self.memory.symbol(&format!("{prefix}sys_{name}"))
    }

    fn hidden_objects_and_tables_need_nothing_supplied(&self) -> Result {
        let Self { guest, memory, .. } = self;
        memory.prepare_marks(&[])?;
        let mut watching =
            crate::kernel::watch(guest, &["--only", table_checks(self.architecture)])?;
        let pid = guest.start_idle("victim")?;
        watching.sync(guest)?;
        for table in [TaskList, ChildList, PidTable] {
            let fields = json!({"check": "hidden-process", "pid": pid, "name": "victim"});
            self.expect(&mut watching, memory.hide_process(pid, &[table])?, fields)?;
        }
        for table in [ModuleTable::List, ModuleTable::Sysfs] {
            let fields = json!({"check": "hidden-module", "name": "nls_utf8"});
            self.expect(&mut watching, memory.hide_module("nls_utf8", &[table])?, fields)?;
        }
        let (swapoff, target) = ([168, 115, 225][self.architecture as usize], self.call("getpid")?);
        let fields =
            json!({"check": "syscall-table", "call": "swapoff", "target": format!("{target:#x}")});
        self.expect(&mut watching, memory.redirect_syscall(swapoff, target)?, fields)?;
        if self.architecture != Architecture::Arm64 {
            let fields = json!({"check": "idt", "vector": 5});
            self.expect(&mut watching, memory.redirect_interrupt(5, target)?, fields)?;
        }
        watching.stop()
    }

    /// A watch that skips what has no meaning here, and says so.
    fn watch_all(&self) -> Result<Watching> {
        let info =
            run(&[&["info", "--json"], &self.profile[..]].concat().join(" "), self.guest.name());
        let checks: Vec<String> = serde_json::from_value(info.rows()[0]["checks"].clone())?;
        let lacking = Vec::from_iter(
            info.warnings().iter().map(|line| line.split(' ').nth(1).unwrap().to_owned()),
        );
        let meaningless = ["idt", "cpu-state", "unowned-code"];
        assert!(lacking.iter().all(|check| meaningless.contains(&&**check)), "{info:?}");
        crate::kernel::watch(
            self.guest,
            &[&["--only", &checks.join(",")], &self.profile[..]].concat(),
        )
    }

    fn the_kernel_is_checked(&self) -> Result {
        let Self { guest, memory, .. } = self;
        let mut watching = self.watch_all()?;
        if !self.is_small {
            guest.run(
                "mount -t tracefs tracefs /sys/kernel/tracing && cd /sys/kernel/tracing && \
            echo 'vfs_* dummy_*' >set_ftrace_filter && echo function >current_tracer && \
            echo p:entry vfs_statfs >kprobe_events && echo 1 >events/kprobes/enable && \
            echo 1 >events/sched/sched_process_fork/enable",
            )?;
            let hooks = [
                json!({"mechanism": "ftrace"}),
                json!({"mechanism": "kprobe", "site": "vfs_statfs"}),
                json!({"mechanism": "tracepoint", "site": "sched_process_fork"}),
            ];
            crate::kernel::hooks::wait_for(&mut watching, "hook-attach", &hooks)?;
            guest.run(
                "echo 0 >events/enable && echo >kprobe_events && echo nop >current_tracer && cd /",
            )?;
            crate::kernel::hooks::wait_for(&mut watching, "hook-detach", &hooks)?;
        }
        guest.run("rmmod nls_cp850 && insmod /modules/nls_cp850.ko")?;
        watching.sync(guest)?;
        assert_eq!(watching.of_kind("finding"), [&Value::Null; 0]);

        let code = self.call("swapoff")? + 32;
        let edit = memory.write_bytes(code, &(!memory.read_unaligned(code)?).to_le_bytes()[..4])?;
        self.expect(&mut watching, edit, json!({"check": "kernel-text"}))?;
        let module = u64::from_str_radix(&guest.modules()?[0].address[2..], 16)?;
        let show = memory.symbol("tcp4_seq_ops")? + memory.offset("seq_operations", "show")?;
        let fields = json!({"check": "function-pointer", "member": "show"});
        self.expect(&mut watching, memory.write(&[(show, module)])?, fields)?;
        let edit = memory.write(&[(memory.symbol("bad_inode_ops")?, module)])?;
        self.expect(&mut watching, edit, json!({"check": "kernel-rodata"}))?;
        let edit = memory.write_bytes(memory.symbol("modprobe_path")?, b"/tmp/absent\0")?;
        self.expect(&mut watching, edit, json!({"check": "helper-path"}))?;
        let pid = guest.start_idle("sentinel")?;
        watching.sync(guest)?;
        let own = memory.task(pid)? + memory.offset("task_struct", "real_cred")?;
        let edit = memory.write(&[(own, memory.symbol("init_cred")?)])?;
        self.expect(&mut watching, edit, json!({"check": "credentials", "pid": pid}))?;
        watching.stop()
    }

    fn user_space_is_listed_and_checked(&self) -> Result {
        let guest = self.guest;
        let exoscope = |words: &str| {
            let mut outcome = run(&[&[words], &self.profile[..]].concat().join(" "), guest.name());
            let kept = outcome.stderr.lines().filter(|line| !line.contains(" is skipped: "));
            outcome.stderr = kept.map(|line| format!("{line}\n")).collect();
            outcome
        };
        let mut watching = self.watch_all()?;
        marks::start_look_alikes(guest)?;
        listings::equal_the_guests_own(guest, &exoscope)?;
        guest.run("echo a line of the lab >/dev/kmsg")?;
        assert!(exoscope("dmesg").stdout.contains("] a line of the lab\n"));
        if self.lacks_page_array {
            let check = exoscope("check --json");
            assert!(check.status == Some(0) && check.stderr.contains("VMEMMAP"), "{check:?}");
            return Ok(());
        }
        assert_eq!(exoscope("check --json").clean_rows(), [Value::Null; 0]);
        let marks = marks::leave(guest, &mut watching)?;
        if self.is_small {
            marks.assert_in(&exoscope("check --json"));
            return Ok(());
        }
        marks.are_found(&exoscope, &mut watching)?;
        marks.are_cleared(guest, &exoscope, &mut watching)?;
        watching.stop()
    }
}
