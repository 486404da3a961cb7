//! Whatever keeps a domain from being read is named, with the next step.

use exoscope_lab::Kernel;
use exoscope_lab::xen::{Config, Dom0, GuestType, XenWords};
use serde_json::json;

use super::Stage;
use super::support::{LIGHT, Watching, outcome, run};
use crate::support::{self, Result};

#[test]
fn a_host_that_is_no_dom0_says_so() {
    let is_xen = std::fs::read_to_string("/sys/hypervisor/type").is_ok_and(|name| name == "xen\n");
    let cause = if is_xen { "Xen" } else { "does not run on Xen" };
    support::run("ps", "xen:exoscope-has-no-such-guest").assert_error(cause);
}

/// The setting that gives a guest a copy of the command.
pub fn ramdisk_with_exoscope(dom0: &Dom0, kernel: Kernel) -> Result<String> {
    let files =
        "bin/exoscope lib64 lib64/* lib lib/* lib/*/libc.so.6 lib/*/libgcc_s.so.1 lib/*/libm.so.6";
    dom0.run(&format!(
        "{{ cat /boot/{}/initramfs; ls -d {files} | cpio -o -H newc; }} >/boot/with-exoscope",
        kernel.name
    ))?;
    Ok(r#"ramdisk="/boot/with-exoscope";"#.into())
}

pub fn each_obstacle_is_named(Stage { dom0, domain, target, config }: &Stage<'_>) -> Result {
    for missing in ["xen:nobody", "xen:999", "xen:", "xen:../0"] {
        run(dom0, &format!("ps {missing}")).assert_error("no such Xen domain");
    }
    run(dom0, "ps nobody.img").assert_error("no such running guest or file");
    run(dom0, "ps xen:0").assert_error("that is dom0");
    run(domain, &format!("ps {target}")).assert_error("a Xen guest, not dom0");
    assert!(run(domain, "doctor").stdout.contains("not dom0"));
    // It takes a fifth of the guest's memory.
    domain.run("rm /bin/exoscope")?;

    let as_nobody = |words: &str| outcome(dom0, &format!("su nobody -c 'exoscope {words}'"));
    for words in [&format!("ps {target}"), &format!("ps {}", domain.name()), "vms", "watch"] {
        as_nobody(words).assert_error("only root may");
    }
    // A sleeping process passes for a QEMU, so that the list of guests is not empty.
    let other = dom0.run("ln -s /bin/workload /tmp/qemu-kvm; /tmp/qemu-kvm idle 1 other")?;
    let partial = ["vms", "watch --duration 10s"].map(as_nobody);
    dom0.run(&format!("kill {other}; while [ -e /proc/{other} ]; do /bin/usleep 1000; done"))?;
    for (outcome, (status, level)) in partial.iter().zip([(0, "warning"), (2, "error")]) {
        assert_eq!(outcome.status, Some(status), "{outcome:?}");
        let line = format!(r#"{level}: cannot read "Xen": permission denied"#);
        assert!(outcome.stderr.contains(&line), "{outcome:?}");
        assert!(format!("{outcome:?}").contains(&format!("pid:{other}")), "{outcome:?}");
    }
    let doctor = as_nobody("doctor --json").clean_rows().remove(0);
    assert_eq!(doctor["fix"], "sudo '/bin/exoscope' vms");

    // Each fault is a file that is covered, for one command.
    let with = |file: &str, text: &str| {
        let cover = format!("echo {text} >/tmp/cover; mount --bind /tmp/cover {file}");
        outcome(dom0, &format!("unshare -m sh -c '{cover}; exoscope ps {target}'"))
    };
    let minor = "/sys/hypervisor/version/minor";
    with(minor, "99").assert_error("interface of Xen 4.99 is not known");
    with(minor, "16").assert_error("refuses that release's control interface");
    let library = with("/lib/x86_64-linux-gnu/libxenforeignmemory.so.1", "");
    library.assert_error("library cannot be loaded");
    assert!(library.stderr.contains("apt-get install libxenforeignmemory1"));
    let daemon = "$(cat /run/xenstored.pid)";
    dom0.run(&format!("kill -STOP {daemon}"))?;
    let silent = run(dom0, &format!("ps {target}"));
    dom0.run(&format!("kill -CONT {daemon}"))?;
    silent.assert_error("XenStore does not answer");

    let unborn = Config { name: "unborn".into(), ..Config::new(GuestType::Pv, config.kernel) };
    dom0.run(&unborn.command("-p"))?;
    let refusal = run(dom0, "ps xen:unborn");
    let mut watching = Watching::start(dom0, "xen:unborn")?;
    let warning = watching.lines.until(|_| true)?.concat();
    dom0.run("xl destroy unborn")?;
    refusal.assert_error("still being built");
    assert!(
        warning.contains("waiting for the guest to boot") && warning.contains("still being built")
    );
    assert_eq!(watching.end()?["reason"], "the domain was destroyed");
    Ok(())
}

pub fn a_shortage_in_dom0_is_outlasted_or_named(Stage { dom0, target, .. }: &Stage<'_>) -> Result {
    let refusing = |calls: &str| {
        let fault = format!("-P /dev/xen/privcmd -e mmap -e inject=mmap:error=ENOMEM:when={calls}");
        outcome(dom0, &format!("strace -o /tmp/calls {fault} exoscope ps --json {target}"))
    };
    assert!(refusing("5..7").clean_rows().iter().any(|row| row["name"] == "family"));
    assert_eq!(dom0.run("grep -c INJECTED /tmp/calls")?, "3");
    refusing("5+").assert_error("dom0 cannot map its memory");
    Ok(())
}

/// Where a PV guest tells the toolstack to find its frames.
pub fn a_forged_frame_list_changes_nothing(stage: &mut Stage<'_>) -> Result {
    let Stage { dom0, domain, target, .. } = stage;
    let memory = domain.memory()?;
    let shared = memory.read(memory.symbol("HYPERVISOR_shared_info")?)?;
    let mut forgery = Vec::new();
    for field in ["max_pfn", "pfn_to_mfn_frame_list_list", "p2m_cr3", "p2m_vaddr"] {
        let offset =
            memory.offset("shared_info", "arch")? + memory.offset("arch_shared_info", field)?;
        forgery.push((shared + offset, u64::MAX - 0xfff));
    }
    let edit = memory.write(&forgery)?;
    let (listing, check) =
        (run(dom0, &format!("ps {target}")), run(dom0, &format!("check {LIGHT} {target}")));
    memory.undo(edit)?;
    assert!(
        listing.stdout.contains("a-very-long-process-name") && listing.stderr.is_empty(),
        "{listing:?}"
    );
    assert_eq!(check.status, Some(0), "{check:?}");
    Ok(())
}

/// A PV guest's page tables can name any frame of the machine.
pub fn a_frame_that_is_not_the_guests_is_absent(stage: &mut Stage<'_>) -> Result {
    let Stage { dom0, domain, target, config } = stage;
    let memory = domain.memory()?;
    memory.look_up(&["init_task", "linux_banner", "__log_buf"])?;
    // A PV kernel is never moved, so a neighbour has the same text at the same address.
    let banner = memory.symbol("linux_banner")?;
    dom0.run(&Config { name: "neighbour".into(), ..config.clone() }.command("-p"))?;
    let neighbours =
        XenWords::open(dom0, dom0.run("xl domid neighbour")?.parse()?)?.frame(banner)?;
    let own = XenWords::open(dom0, domain.id())?;

    // An unused page of the log serves a sleeping process as each of its four tables.
    let pid = domain.start_idle("victim")?;
    let mm = memory.read(memory.task(pid)? + memory.offset("task_struct", "mm")?)?;
    let table = (memory.symbol("__log_buf")? + 0x1_e000) & !0xfff;
    let start = (1 << 39) + (2 << 30) + (3 << 21) + (4 << 12) + banner % 4096;
    let present = |frame: u64| frame << 12 | 1;
    let mut forgery = Vec::new();
    for (member, value) in
        [("pgd", table), ("arg_start", start), ("arg_end", start + 5), ("env_end", start + 5)]
    {
        forgery.push((mm + memory.offset("mm_struct", member)?, value));
    }
    let itself = present(own.frame(table)?);
    forgery.extend((1..=4).map(|index| (table + 8 * index, itself)));
    let edit = memory.write(&forgery)?;
    let mut seen = Vec::new();
    for frame in [own.frame(banner)?, neighbours, 0, (1 << 40) - 1] {
        memory.write(&[(table + 8 * 4, present(frame))])?;
        let rows = run(dom0, &format!("ps --json {target}")).clean_rows();
        seen.extend(rows.iter().filter(|row| row["pid"] == pid).map(|row| row["cmdline"].clone()));
    }
    memory.undo(edit)?;
    dom0.run("xl destroy neighbour")?;
    assert_eq!(json!(seen), json!(["Linux", null, null, null]));
    Ok(())
}
