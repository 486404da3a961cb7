//! EPML, on the patched Bochs and Xen. `make epml` runs the tests whose names start with `suite`.

use exoscope_lab::ooh::{Kit, PREPARE_MEMORY, Switches, serve};
use exoscope_lab::xen::{Config, Dom0, Domain, Epml, GuestType, Host, Processor, Release};
use exoscope_lab::{Kernel, Scenes, Shell};

use crate::ordeal::Ordeal;
use crate::uses::{self, run_long, the_kernel_is_unharmed};
use crate::xen::{is_logging, secondary_controls};
use crate::{COMMAND, Result};

const LOAD: &str = "insmod /fixtures/epml.ko";
const EXACT: &str = "0 missed, 0 in excess, complete";
const PML: u32 = 1 << 17;
const SHADOWING_AND_GUEST_LOG: u32 = 1 << 14 | 1 << 29;

fn boot(kernel: Kernel, epml: Epml) -> Result<Dom0> {
    let kit = Kit::new(COMMAND, kernel)?;
    Host { processor: Processor::Intel, guest_mib: 640, epml, ..kit.host(Release::V4_17)? }.boot()
}

fn pvh(kernel: Kernel, settings: &str) -> Config {
    Config { settings: settings.into(), ..Config::new(GuestType::Pvh, kernel) }
}

fn create<'a>(dom0: &'a Dom0, config: &Config) -> Result<Domain<'a>> {
    let guest = dom0.create(config)?;
    guest.run(&format!("{PREPARE_MEMORY} && dmesg -c >/dev/null && {LOAD}"))?;
    Ok(guest)
}

/// Runs a scene with other values of the module's parameters.
fn with<T>(guest: &Shell, values: &[(&str, u32)], scene: impl FnOnce() -> Result<T>) -> Result<T> {
    let mut undo = String::new();
    for (name, value) in values {
        let path = format!("/sys/module/epml/parameters/{name}");
        undo +=
            &format!("echo {} >{path};", guest.run(&format!("cat {path}; echo {value} >{path}"))?);
    }
    let outcome = scene();
    guest.run(&undo).and(outcome)
}

/// Linux's own count, for each vCPU.
fn full_logs(guest: &Shell) -> Result<Vec<u64>> {
    let lines = guest.run("grep epml /proc/interrupts")?;
    let own =
        |(vcpu, line): (usize, &str)| Ok(line.split_whitespace().nth(1 + vcpu).unwrap().parse()?);
    lines.lines().enumerate().map(own).collect()
}

/// The seeded suite, with an interrupt after every eighth page.
fn no_change_is_missed_across_full_logs(guest: &Shell, options: &str) -> Result<()> {
    let before = full_logs(guest)?;
    with(guest, &[("log_entries", 72), ("most_logs", 4000)], || {
        let output = run_long(guest, &format!("prove -t {options} epml"))?;
        assert!(!output.contains("lapse"), "{output}");
        uses::judge(&output, 1)
    })?;
    let after = full_logs(guest)?;
    assert!(before.iter().zip(&after).all(|(before, after)| after - before > 20), "{after:?}");
    Ok(())
}

fn every_limit_gives_all_dirty(guest: &Shell) -> Result<()> {
    let overflow = "0 missed, 3000 in excess, a log overflowed";
    for (limits, full) in [
        (&[("log_entries", 72), ("most_logs", 4000)][..], EXACT),
        (&[("ring_spans", 2048)], overflow),
        (&[("log_entries", 512), ("most_logs", 4)], overflow),
    ] {
        let answers = with(guest, limits, || guest.run("logs fills 3000"))?;
        assert_eq!(answers, [full, EXACT, full, EXACT].join("\n"), "{limits:?}");
    }
    let answers = with(guest, &[("ring_spans", 1024)], || guest.run("logs wraps 300"))?;
    assert_eq!(answers, [EXACT; 12].join("\n"));
    assert_eq!(guest.run("logs takes_turns")?, EXACT);
    assert_eq!(guest.run("edges overflows epml")?, "named, a log overflowed\nclean, complete");
    Ok(())
}

/// What the fixture that tries the forbidden has to say.
fn tries(guest: &Shell) -> Result<String> {
    let load = "dmesg -c >/dev/null && insmod /fixtures/lab_epml.ko && rmmod lab_epml";
    run_long(guest, &format!("{load} && dmesg -c | sed -n 's/.* lab_epml: //p' | grep -v taint"))
}

fn a_guest_reaches_only_its_own(guest: &Shell) -> Result<()> {
    let fields = ["0x818", "0x2840", "0x4830", "0x4832"];
    let expected = format!(
        "the hypercall gives 0\n{}\
         the address of a hole: refused\n\
         the address of no page at all: refused\n\
         the address of the APIC: refused\n\
         the address of its own page: taken\n\
         it reads back as given\n\
         its own page: written, index 1, logged\n\
         the last entry: written, index 200, logged\n\
         no room: written, index ffffffff, not logged\n\
         an index far past its memory: refused, index 80000000, not logged\n\
         a page that it has given back: refused, index 0, not logged\n\
         the read-only page shows 5eed\n\
         the address of a read-only page: refused\n\
         a log that runs into a read-only page: refused, index 200, not logged",
        fields.map(|field| format!("read {field}\nwrote {field}\n")).concat()
    );
    assert_eq!(tries(guest)?, expected);
    Ok(())
}

/// The module says why not, no field can be reached, and the next method serves.
fn is_declined(dom0: &Dom0, settings: &str, errno: i32, cause: &str) -> Result<()> {
    let guest = dom0.create(&pvh(Kernel::V6_12, settings))?;
    let refusal =
        guest.run(&format!("{PREPARE_MEMORY}; ! {LOAD} 2>/dev/null && dmesg | tail -n 1"))?;
    assert!(refusal.contains(&format!("epml: {cause}")), "{refusal}");
    assert_eq!(tries(&guest)?, format!("the hypercall gives -{errno}"));
    assert_eq!(secondary_controls(dom0)? & SHADOWING_AND_GUEST_LOG, 0);
    let output = run_long(&guest, "prove -r 4 auto")?;
    assert!(output.contains("result pagemap-scan"), "{output}");
    uses::judge(&output, 1)
}

#[test]
#[ignore = "slow"]
fn suite_misses_no_change() -> Result<()> {
    let (dom0, mut scenes) = (&boot(Kernel::V6_12, Epml::WHOLE)?, Scenes::default());
    let guest = &create(dom0, &pvh(Kernel::V6_12, Epml::ALLOW))?;
    scenes.play("it is chosen", || {
        assert!(guest.run("exoscope-ooh methods")?.ends_with("epml          works, and is chosen"));
        Ok(())
    });
    scenes.play("no change is missed", || {
        uses::no_change_is_missed(guest, &[("-s 1", "epml"), ("-o -s 2", "epml epml")])
    });
    scenes.play("full logs", || no_change_is_missed_across_full_logs(guest, "-o -s 7"));
    scenes.play("two tracked processes", || {
        let both = "prove -r 4 -s 3 epml >/tmp/other & prove -r 4 -s 4 epml soft-dirty; wait $!; cat /tmp/other";
        uses::judge(&run_long(guest, both)?, 3)
    });
    scenes.play("Xen's log at once", || {
        guest.run("insmod /fixtures/ooh.ko")?;
        let (_service, spml) = (serve(dom0, guest.name(), 1)?, Ordeal(guest, "spml"));
        spml.begin()?;
        assert!(is_logging(dom0, guest)?);
        let both = PML | SHADOWING_AND_GUEST_LOG;
        assert_eq!(secondary_controls(dom0)? & both, both);
        assert!(!spml.end()?.contains("lapse"));
        with(guest, &[("log_entries", 128)], || {
            uses::judge(&run_long(guest, "prove -o -r 8 -s 8 epml spml")?, 2)
        })
    });
    scenes.play("the kernel's log", || the_kernel_is_unharmed(guest, "epml"));
    scenes.verdict()
}

#[test]
#[ignore = "slow"]
fn suite_serves_programs_and_refuses_the_rest() -> Result<()> {
    let (dom0, mut scenes) = (&boot(Kernel::V6_12, Epml::WHOLE)?, Scenes::default());
    let guest = &create(dom0, &pvh(Kernel::V6_12, Epml::ALLOW))?;
    scenes.play("checkpoints", || uses::a_chain_of_checkpoints_is_restored(guest, "epml"));
    scenes.play("generations", || uses::the_collector_runs_generationally(guest, "epml"));
    scenes.play("odd processes", || {
        uses::odd_processes_get_errors_or_answers(guest, "epml")?;
        assert_eq!(guest.run("edges was_pinned epml")?, "#! named, complete");
        assert_eq!(guest.run("logs is_filled")?, EXACT);
        assert_eq!(guest.run("edges crowds epml")?, "64, then EUSERS");
        assert_eq!(
            guest.run("edges pries_at_the_device epml")?,
            "EBADF\nEBADF\nEBADF\ntracks\nEBADF"
        );
        Ok(())
    });
    scenes.play("limits", || every_limit_gives_all_dirty(guest));
    scenes.play("kills", || {
        let kib: Vec<i64> =
            guest.run("logs is_killed")?.split(' ').map(str::parse).collect::<Result<_, _>>()?;
        // Each process has 512 KiB of logs, and its list of moves has 256 and goes with the tracker. The
        // first forty leave a little in the kernel's caches.
        let [running, ended, stopped, killed] = kib[..] else { anyhow::bail!("{kib:?}") };
        println!("    KiB for each: {kib:?}");
        assert!(
            running - ended >= 512 && ended < 400 && stopped.abs() < 100 && killed - stopped < 16,
            "{kib:?}"
        );
        assert_eq!(guest.run("cat /sys/module/epml/refcnt")?, "0");
        Ok(())
    });
    scenes.play("no exit", || {
        let before = full_logs(guest)?[0];
        let untracked = Switches::measure(dom0, guest, "none")?;
        let tracked =
            with(guest, &[("log_entries", 128)], || Switches::measure(dom0, guest, "epml"))?;
        println!("    {untracked:?}\n    {tracked:?}");
        assert!(full_logs(guest)?[0] - before >= 80);
        assert!((tracked.hypercalls, tracked.others) == (0, 0));
        assert!(untracked.unrelated > 0 && tracked.unrelated <= untracked.unrelated + 40);
        Ok(())
    });
    scenes.play("the kernel's log", || the_kernel_is_unharmed(guest, "epml"));
    scenes.play("isolation", || a_guest_reaches_only_its_own(guest));
    scenes.verdict()
}

#[test]
#[ignore = "slow"]
fn two_vcpus_a_migration_and_the_collectors_own_test() -> Result<()> {
    let (dom0, mut scenes) = (&boot(Kernel::V6_12, Epml::WHOLE)?, Scenes::default());
    {
        let guest = &create(dom0, &pvh(Kernel::V6_12, &format!("{} vcpus=2;", Epml::ALLOW)))?;
        scenes.play("two vCPUs", || {
            assert_eq!(guest.run("logs wanders 2")?, [EXACT; 4].join("\n"));
            no_change_is_missed_across_full_logs(guest, "-o -p -s 9")?;
            uses::no_change_is_missed(
                guest,
                &[("-p -s 10 -r 24", "epml"), ("-o -p -s 11 -r 24", "epml")],
            )
        });
        scenes.play("a vCPU goes and comes", || {
            let ordeal = Ordeal(guest, "epml");
            ordeal.begin()?;
            guest.run(
                "for state in 0 1; do echo $state >/sys/devices/system/cpu/cpu1/online; done",
            )?;
            assert_eq!(guest.run("logs wanders 2")?, [EXACT; 4].join("\n"));
            assert!(!ordeal.end()?.contains("lapse"));
            Ok(())
        });
        scenes.play("the kernel's log", || the_kernel_is_unharmed(guest, "epml"));
    }
    // Xen has outlived the first guest, and has freed its shadow VMCSs.
    let mut guest = create(dom0, &pvh(Kernel::V6_12, Epml::ALLOW))?;
    scenes.play("gctest", || uses::the_collectors_own_test_passes(&guest, "epml"));
    scenes.play("a migration", || {
        Ordeal(&guest, "epml").begin()?;
        // The checker's copy and the log come along, so a page that the migration lost shows as a miss.
        dom0.run_long("xl migrate -s '' pvh 'xl migrate-receive'")?;
        guest.reconnect()?;
        assert_eq!(guest.run("logs fills 3000")?, [EXACT; 4].join("\n"));
        let output = Ordeal(&guest, "epml").end()?;
        // There is one lapse if the writer's tables were loaded at that moment.
        assert!(output.matches("lapse").count() <= 1, "{output}");
        assert_eq!(output.contains("lapse"), output.contains("restarted\nepml: complete again"));
        Ok(())
    });
    scenes.play("the kernel's log", || the_kernel_is_unharmed(&guest, "epml"));
    scenes.verdict()
}

#[test]
#[ignore = "slow"]
fn on_other_kernels() -> Result<()> {
    let mut scenes = Scenes::default();
    for kernel in [Kernel::V6_1, Kernel::V7] {
        let dom0 = &boot(kernel, Epml::WHOLE)?;
        let guest = &create(dom0, &pvh(kernel, Epml::ALLOW))?;
        scenes.play(kernel.name, || {
            uses::no_change_is_missed(guest, &[("-s 5", "epml"), ("-o -s 12", "epml")])?;
            no_change_is_missed_across_full_logs(guest, "-o -s 6")?;
            assert_eq!(guest.run("edges pins epml")?, "#! named, complete");
            the_kernel_is_unharmed(guest, "epml")
        });
    }
    scenes.verdict()
}

#[test]
#[ignore = "slow"]
fn without_a_part_the_module_declines_and_the_guest_runs_as_before() -> Result<()> {
    let mut scenes = Scenes::default();
    let nesting = format!("{} nestedhvm=1;", Epml::ALLOW);
    for (processor, hypervisor, settings, errno, cause) in [
        (true, true, "", 1, "this guest's configuration does not allow EPML"),
        (true, true, &nesting, 1, "this guest's configuration does not allow EPML"),
        (true, false, Epml::ALLOW, 38, "this Xen lacks the patch for EPML"),
        (false, true, Epml::ALLOW, 95, "this host's processor has no EPML"),
    ] {
        scenes.play(cause, || {
            is_declined(
                &boot(Kernel::V6_12, Epml { processor, hypervisor })?,
                settings,
                errno,
                cause,
            )
        });
    }
    scenes.verdict()
}
