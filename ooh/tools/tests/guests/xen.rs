//! SPML, in guests of Xen.

use anyhow::ensure;
use exoscope_lab::ooh::{Kit, PREPARE_MEMORY, serve};
use exoscope_lab::xen::{Config, Dom0, Domain, GuestType, Host, Processor, Release};
use exoscope_lab::{Kernel, Lines, Scenes};

use crate::ordeal::Ordeal;
use crate::uses::{self, run_long, the_kernel_is_unharmed, wait_until};
use crate::{COMMAND, Result};

const LOAD: &str = "insmod /fixtures/ooh.ko";
const NO_SERVICE: &str = "EOPNOTSUPP: the service in dom0 does not answer";

fn create<'a>(dom0: &'a Dom0, config: &Config) -> Result<Domain<'a>> {
    let guest = dom0.create(config)?;
    guest.run(&format!("{PREPARE_MEMORY} && dmesg -c >/dev/null && {LOAD}"))?;
    Ok(guest)
}

fn boot() -> Result<Dom0> {
    Kit::new(COMMAND, Kernel::V6_12)?.host(Release::V4_17)?.boot()
}

fn boot_with_pml() -> Result<Dom0> {
    let kit = Kit::new(COMMAND, Kernel::V6_12)?;
    let dom0 =
        Host { processor: Processor::Intel, guest_mib: 640, ..kit.host(Release::V4_17)? }.boot()?;
    assert!(dom0.run("xl dmesg")?.contains("Page Modification Logging"));
    Ok(dom0)
}

fn pvh() -> Config {
    Config::new(GuestType::Pvh, Kernel::V6_12)
}

/// Xen's own word on it.
pub fn is_logging(dom0: &Dom0, guest: &Domain<'_>) -> Result<bool> {
    let report = dom0.run("xl dmesg -c >/dev/null; xl debug-keys q; xl dmesg")?;
    let own = report
        .split("General information for domain ")
        .find(|part| part.starts_with(&format!("{}:", guest.id())));
    ensure!(own.is_some_and(|own| own.contains("paging assistance: hap")), "{report}");
    Ok(own.is_some_and(|own| own.contains("log_dirty")))
}

fn expect(service: &Lines, words: &str) -> Result<()> {
    service.until(|line| line.contains(words)).map(drop)
}

/// The secondary controls of the last vCPU that the processor virtualizes.
pub fn secondary_controls(dom0: &Dom0) -> Result<u32> {
    let dump = "xl dmesg -c >/dev/null; xl debug-keys v; xl dmesg";
    let field = dom0.run(&format!("{dump} | grep -o 'SecondaryExec=[0-9a-f]*' | tail -n 1"))?;
    Ok(u32::from_str_radix(field.trim_start_matches("SecondaryExec="), 16)?)
}

/// What every kind of host and guest must do.
fn core(dom0: &Dom0, guest: &Domain<'_>, scenes: &mut Scenes) -> Result<()> {
    let _service = serve(dom0, guest.name(), 1)?;
    scenes.play("no change is missed", || {
        uses::no_change_is_missed(guest, &[("-s 1", "spml"), ("-o -s 2", "spml spml")])
    });
    scenes.play("trackers in two processes", || {
        let both = "prove -r 4 -s 3 spml >/tmp/other & prove -r 4 -s 4 spml soft-dirty; wait $!; cat /tmp/other";
        uses::judge(&run_long(guest, both)?, 3)
    });
    scenes.play("checkpoints", || uses::a_chain_of_checkpoints_is_restored(guest, "spml"));
    scenes.play("generations", || uses::the_collector_runs_generationally(guest, "spml"));
    Ok(())
}

fn a_dead_service_makes_all_dirty(dom0: &Dom0, guest: &Domain<'_>) -> Result<()> {
    let ((service, _), ordeal) = (serve(dom0, guest.name(), 1)?, Ordeal(guest, "spml"));
    assert!(!is_logging(dom0, guest)?);
    ordeal.begin()?;
    service.signal("KILL")?;
    ordeal.hear("lapse: the service in dom0 does not answer")?;
    assert!(is_logging(dom0, guest)?);
    let (service, lines) = serve(dom0, guest.name(), 1)?;
    ordeal.hear("complete again")?;
    service.signal("TERM")?;
    expect(&lines, "@@exit 0")?;
    assert!(!is_logging(dom0, guest)?);
    ordeal.hear("lapse: the service in dom0 does not answer")?;
    ordeal.end().map(drop)
}

fn a_migration_takes_the_log(dom0: &Dom0, guest: &mut Domain<'_>, xl: &str) -> Result<()> {
    let (_service, lines) = serve(dom0, guest.name(), 1)?;
    Ordeal(guest, "spml").begin()?;
    // The checker's copy comes along, so a page that the migration lost shows as a miss.
    dom0.run_long(&format!("{xl} migrate -s '' {} 'xl migrate-receive'", guest.name()))?;
    expect(
        &lines,
        if xl == "xl" { "a migration has begun" } else { "another program has the log" },
    )?;
    guest.reconnect()?;
    expect(&lines, &format!("serving domain {}", guest.id()))?;
    Ordeal(guest, "spml").hear("complete again")?;
    assert!(Ordeal(guest, "spml").end()?.contains("lapse: the host needs its log"));
    // The service has let go of the domain that was left behind.
    wait_until(dom0, "! xl list | grep -q null")
}

fn only_listed_guests_are_served_and_at_their_rate(dom0: &Dom0, guest: &Domain<'_>) -> Result<()> {
    let (_other, lines) = serve(dom0, "another", 0)?;
    expect(&lines, "another: waiting: no guest of this name or UUID runs")?;
    assert_eq!(guest.run("edges competes spml")?, NO_SERVICE);
    let uuid = dom0.run(&format!("basename $(xenstore-read /local/domain/{}/vm)", guest.id()))?;
    let _service = serve(dom0, &format!("--rate 10 {}", uuid.to_uppercase()), 1)?;
    // Up to ten of the fifty are saved up.
    let milliseconds: u64 = guest.run("edges floods")?.parse()?;
    assert!(milliseconds >= 3800, "{milliseconds}");
    Ok(())
}

fn a_guest_that_breaks_the_protocol_harms_nothing(dom0: &Dom0, guest: &Domain<'_>) -> Result<()> {
    guest.run("rmmod ooh && insmod /fixtures/lab_babble.ko")?;
    let say = |word| guest.run(&format!("echo {word} >/sys/module/lab_babble/parameters/say"));
    let (service, lines) = serve(dom0, guest.name(), 1)?;
    for (word, complaint) in [("version", "speaks protocol 99"), ("order", "the unknown order 99")]
    {
        say(word)?;
        expect(&lines, complaint)?;
        expect(&lines, "serving domain")?;
    }
    // Neither an answer that is never read nor a wild index keeps the service from ending.
    say("deaf")?;
    while !is_logging(dom0, guest)? {}
    service.signal("TERM")?;
    expect(&lines, "@@exit 0")?;
    assert!(!is_logging(dom0, guest)?);
    let (service, lines) = serve(dom0, guest.name(), 1)?;
    say("index")?;
    service.signal("TERM")?;
    expect(&lines, "@@exit 0")?;
    guest.run(&format!("rmmod lab_babble && {LOAD}")).map(drop)
}

/// Under QEMU each fault of a guest of Xen's takes half a millisecond, so most scenes are slow tests.
#[test]
fn spml_misses_no_change_and_serves_the_collector() -> Result<()> {
    let (dom0, mut scenes) = (&boot()?, Scenes::default());
    let guest = &create(dom0, &pvh())?;
    scenes
        .play("a broken protocol", || a_guest_that_breaks_the_protocol_harms_nothing(dom0, guest));
    let _service = serve(dom0, guest.name(), 1)?;
    scenes.play("no change is missed", || uses::judge(&run_long(guest, "prove -r 4 spml")?, 1));
    scenes.play("generations", || uses::the_collector_runs_generationally(guest, "spml"));
    scenes.play("the kernel's log", || the_kernel_is_unharmed(guest, "ooh"));
    scenes.verdict()
}

#[test]
#[ignore = "slow"]
fn spml_with_odd_processes_and_a_troubled_service() -> Result<()> {
    let (dom0, mut scenes) = (&boot()?, Scenes::default());
    let mut guest = create(dom0, &pvh())?;
    scenes.play("odd processes", || {
        let _service = serve(dom0, guest.name(), 1)?;
        uses::odd_processes_get_errors_or_answers(&guest, "spml")?;
        assert_eq!(guest.run("edges overflows spml")?, "named, a log overflowed\nclean, complete");
        assert_eq!(guest.run("edges crowds")?, "64, then EUSERS");
        assert_eq!(guest.run("edges pries_at_the_device")?, "EBADF\nEBADF\nEBADF\ntracks\nEBADF");
        Ok(())
    });
    scenes.play("a dead service", || a_dead_service_makes_all_dirty(dom0, &guest));
    scenes.play("the list and the rate", || {
        only_listed_guests_are_served_and_at_their_rate(dom0, &guest)
    });
    scenes.play("an unannounced migration", || {
        dom0.run("ln -s /usr/lib/xen/bin/xl /bin/toolstack")?;
        a_migration_takes_the_log(dom0, &mut guest, "toolstack")
    });
    scenes.play("the kernel's log", || the_kernel_is_unharmed(&guest, "ooh"));
    scenes.verdict()
}

#[test]
#[ignore = "slow"]
fn spml_with_pml_on_bochs() -> Result<()> {
    let dom0 = &boot_with_pml()?;
    let (mut guest, mut scenes) = (create(dom0, &pvh())?, Scenes::default());
    core(dom0, &guest, &mut scenes)?;
    scenes.play("the processor logs", || {
        let _service = serve(dom0, guest.name(), 1)?;
        Ordeal(&guest, "spml").begin()?;
        assert!(secondary_controls(dom0)? & 1 << 17 != 0, "PML is off");
        Ordeal(&guest, "spml").end().map(drop)
    });
    scenes.play("a migration", || a_migration_takes_the_log(dom0, &mut guest, "xl"));
    scenes.play("the kernel's log", || the_kernel_is_unharmed(&guest, "ooh"));
    scenes.verdict()
}

/// Under QEMU, where each logged page is a fault, neither scene ends in ten minutes.
#[test]
#[ignore = "slow"]
fn the_collectors_own_test_and_many_rounds_with_pml() -> Result<()> {
    let (dom0, mut scenes) = (&boot_with_pml()?, Scenes::default());
    let guest = &create(dom0, &Config { mib: 384, ..pvh() })?;
    let _service = serve(dom0, guest.name(), 1)?;
    scenes.play("gctest", || uses::the_collectors_own_test_passes(guest, "spml"));
    scenes.play("many rounds", || {
        uses::no_change_is_missed(guest, &[("-s 5 -r 40", "spml"), ("-o -s 6 -r 40", "spml")])
    });
    scenes.play("the kernel's log", || the_kernel_is_unharmed(guest, "ooh"));
    scenes.verdict()
}

#[test]
#[ignore = "slow"]
fn spml_on_other_kernels_and_guests_of_xen_4_20() -> Result<()> {
    let mut scenes = Scenes::default();
    for (kernel, guest_type) in [(Kernel::V6_1, GuestType::Hvm), (Kernel::V7, GuestType::Pvh)] {
        let kit = Kit::new(COMMAND, kernel)?;
        let dom0 =
            &Host { with_hvm: guest_type == GuestType::Hvm, ..kit.host(Release::V4_20)? }.boot()?;
        let guest = create(dom0, &Config { mib: 384, ..Config::new(guest_type, kernel) })?;
        println!("Linux {} as {guest_type:?}", kernel.name);
        core(dom0, &guest, &mut scenes)?;
        scenes.play("the kernel's log", || the_kernel_is_unharmed(&guest, "ooh"));
    }
    scenes.verdict()
}

#[test]
#[ignore = "slow"]
fn spml_through_migrations_stalls_and_saves() -> Result<()> {
    let (dom0, mut scenes) = (&boot()?, Scenes::default());
    let mut guest = create(dom0, &Config { mib: 384, ..pvh() })?;
    scenes.play("a migration", || a_migration_takes_the_log(dom0, &mut guest, "xl"));
    let (service, lines) = serve(dom0, "pvh pv", 1)?;
    scenes.play("a stalled service", || {
        Ordeal(&guest, "spml").begin()?;
        service.signal("STOP")?;
        Ordeal(&guest, "spml").hear("lapse: the service in dom0 does not answer")?;
        service.signal("CONT")?;
        Ordeal(&guest, "spml").hear("complete again")?;
        Ordeal(&guest, "spml").end().map(drop)
    });
    scenes.play("a save and a restore", || {
        Ordeal(&guest, "spml").begin()?;
        dom0.run_long("xl save pvh /tmp/saved")?;
        guest.restore("/tmp/saved")?;
        Ordeal(&guest, "spml").hear("complete again")?;
        Ordeal(&guest, "spml").end().map(drop)
    });
    scenes.play("a PV guest", || {
        let paravirtualized = dom0.create(&Config::new(GuestType::Pv, Kernel::V6_12))?;
        assert!(paravirtualized.run(LOAD).is_err());
        expect(&lines, "pv: waiting: it is a PV guest; run it as PVH or HVM")
    });
    scenes.play("the kernel's log", || the_kernel_is_unharmed(&guest, "ooh"));
    scenes.verdict()
}
