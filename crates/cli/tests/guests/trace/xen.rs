//! Breakpoints on Xen. Only Bochs has Intel's single steps and views, and it is slow.

use exoscope_lab::Kernel;
use exoscope_lab::xen::{Config, Dom0, Domain, GuestType, Host, Processor, Release};
use serde_json::json;

use super::refusals::refuse;
use super::{calls, hiding, refusals, survival};
use crate::bed::{Bed, Place, example};
use crate::support::{PROGRAM, Result, perform};

const KERNEL: Kernel = Kernel::V6_1;
/// Between them, each safe method and each way of hiding.
const CHOICES: [&str; 4] = [
    "--method skip",
    "--method altp2m-fast",
    "--method emulation",
    "--method altp2m --hiding answer",
];

fn boot(processor: Processor) -> Result<Dom0> {
    let mut host = Host { processor, guest_mib: 640, ..Host::new(Release::V4_17, KERNEL, PROGRAM) };
    host.programs.push((example("hold"), "hold"));
    host.boot()
}

fn create<'a>(dom0: &'a Dom0, settings: &str) -> Result<Domain<'a>> {
    dom0.create(&Config { settings: settings.into(), ..Config::new(GuestType::Pvh, KERNEL) })
}

fn bed<'a>(dom0: &'a Dom0, domain: &'a Domain<'a>) -> Bed<'a> {
    Bed { guest: domain, host: Place::Xen(dom0), target: format!("xen:{}", domain.name()) }
}

fn on_two_vcpus(scenes: impl FnOnce(&Bed<'_>, &Domain<'_>) -> Result) -> Result {
    let dom0 = boot(Processor::Intel)?;
    let domain = create(&dom0, r#"vcpus=2; altp2m="external";"#)?;
    let outcome = scenes(&bed(&dom0, &domain), &domain);
    outcome.map_err(|error| {
        error.context(dom0.run("xl list; xl dmesg | tail -n 40").unwrap_or_default())
    })
}

#[test]
#[ignore = "slow"]
fn calls_are_traced_and_hidden() -> Result {
    on_two_vcpus(|bed, domain| {
        perform(&[
            ("arguments", &|| calls::arguments_are_decoded(bed)),
            ("checksum off", &|| hiding::the_kernels_checksum_holds(bed, "--hiding off", false)),
            ("checksum answer", &|| hiding::the_kernels_checksum_holds(bed, "", true)),
            ("checksum view", &|| hiding::the_kernels_checksum_holds(bed, "--hiding view", true)),
            ("process answer", &|| {
                hiding::a_process_reads_patches_and_debugs_its_code(bed, "", true)
            }),
            ("process view", &|| {
                hiding::a_process_reads_patches_and_debugs_its_code(
                    bed,
                    "--method altp2m-fast",
                    true,
                )
            }),
            ("process repair", &|| {
                hiding::a_process_reads_patches_and_debugs_its_code(
                    bed,
                    "--method repair --force",
                    false,
                )
            }),
            ("patches answer", &|| hiding::the_kernel_patches_itself(bed, "")),
            ("patches view", &|| hiding::the_kernel_patches_itself(bed, "--method altp2m")),
            ("shadow", &|| a_shadow_reads_like_no_memory(bed)),
            ("functions", &|| calls::functions_have_their_types_and_filters_hold(bed)),
            ("module", &|| calls::a_modules_function_is_traced_until_it_goes(bed)),
            ("exact", &|| calls::brief_lives_are_all_reported(bed, 20)),
            ("kernel-text", &|| our_traps_are_no_finding_and_mask_none(bed, domain)),
            ("refusals", &|| refusals::bad_sites_and_a_second_tracer(bed)),
        ])
    })
}

#[test]
#[ignore = "slow"]
fn ten_thousand_calls_are_each_seen_once() -> Result {
    const COUNT: usize = 10_000;
    on_two_vcpus(|bed, _| {
        let by = |method| move || calls::each_is_seen_once(bed, method, "", COUNT);
        let repair = || {
            refuse(bed, "--syscall sync --method repair", &["it has 2 vCPUs", "--force"])?;
            let (seen, _) = calls::sightings(bed, "--method repair --force", COUNT)?;
            let missed = seen.iter().filter(|&&times| times == 0).count();
            println!("repair missed {missed} of {COUNT}");
            assert!(missed > 0 && seen.iter().all(|&times| times <= 1));
            Ok(())
        };
        perform(&[
            ("skip", &by("skip")),
            ("emulation", &by("emulation")),
            ("altp2m-fast", &by("altp2m-fast")),
            ("altp2m", &by("altp2m")),
            ("repair", &repair),
        ])
    })
}

#[test]
#[ignore = "slow"]
fn every_end_leaves_no_trap() -> Result {
    let rounds = std::env::var("EXOSCOPE_ROUNDS").map_or(Ok(4), |rounds| rounds.parse())?;
    on_two_vcpus(|bed, _| {
        let size = || {
            bed.shell("xl list pvh | tail -n 1 | awk '{print $3}'; xl debug-keys q; xl dmesg | grep -o 'nr_pages=[0-9]*' | tail -n 1")
        };
        // The guest never rests, and would take half of the one processor.
        bed.shell("xl sched-credit2 -d pvh -w 16")?;
        let before = size()?;
        let methods =
            ["skip answer", "altp2m-fast view", "emulation answer", "altp2m view", "repair answer"];
        perform(&[
            ("two kills answer", &|| {
                survival::the_next_start_removes_what_two_kills_leave(bed, "")
            }),
            ("two kills view", &|| {
                survival::the_next_start_removes_what_two_kills_leave(bed, "--method altp2m")
            }),
            ("library", &|| {
                survival::the_library_removes_a_hook_on_drop_and_on_a_panic(bed, &methods, rounds)
            }),
            ("ends", &|| survival::every_end_leaves_no_trap(bed, &CHOICES, rounds)),
            ("hundred", &|| survival::a_hundred_kills_leave_no_trap(bed, &methods)),
        ])?;
        assert_eq!(size()?, before);
        Ok(())
    })
}

#[test]
#[ignore = "slow"]
fn a_save_a_migration_and_a_reboot_are_followed() -> Result {
    let dom0 = boot(Processor::Intel)?;
    let mut domain = create(&dom0, "")?;
    let host = Bed { guest: &dom0, host: Place::Xen(&dom0), target: "xen:pvh".into() };
    refuse(
        &host,
        "--syscall sync --method altp2m",
        &["may not have altp2m views", r#"altp2m="external""#],
    )?;
    let mut trace = host.attach("trace --syscall getpriority --method repair")?;
    let mut is_traced = |domain: &Domain<'_>, after: &str| {
        trace.next(after)?;
        let records = dom0.run("grep -H . /run/exoscope/*.json")?;
        assert_eq!(records.lines().count(), 1, "{after}: {records}\n{:?}", trace.warnings);
        domain.run("calls count 3")?;
        trace.next_where("call", |call| call["args"][1] == 1_000_002).map(drop)
    };
    dom0.run_long("xl save pvh /tmp/saved")?;
    domain.restore("/tmp/saved")?;
    is_traced(&domain, "restored")?;
    migrate_to_same_host(&dom0, &mut domain)?;
    is_traced(&domain, "restored")?;
    domain.send("reboot -f")?;
    domain.wait_for_restart()?;
    is_traced(&domain, "attached")?;
    domain.xl("destroy")?;
    assert_eq!((trace.wait()?, trace.of_kind("call").len()), (0, 9));
    host.wait_for_guardian()
}

/// QEMU's emulation of AMD-V never reports an `int3`, so no hit can be tested here.
#[test]
#[ignore = "slow"]
fn amd_and_pv_say_what_they_lack() -> Result {
    let dom0 = boot(Processor::Amd)?;
    let domain = dom0.create(&Config::new(GuestType::Pv, KERNEL))?;
    refuse(&bed(&dom0, &domain), "--syscall sync", &["it is a PV guest", r#"type="pvh""#])?;
    let domain = create(&dom0, "")?;
    let bed = &bed(&dom0, &domain);
    refuse(bed, "--syscall sync --method repair", &["cannot single-step", "skip and emulation"])?;
    refuse(bed, "--syscall sync --hiding answer", &["cannot trap reads", "Intel"])?;
    refuse(bed, "--syscall sync --method altp2m", &["cannot trap reads", "Intel"])?;
    let checksum = hiding::kernel_page(bed)?;
    let before = checksum()?;
    let mut trace = bed.attach("trace --syscall getpriority")?;
    assert_eq!(
        (&trace.records[0]["methods"], &trace.records[0]["hiding"]),
        (&json!(["skip"]), &json!("off"))
    );
    trace.lines.until(|line| line.contains("the guest can read its breakpoints"))?;
    assert_ne!(checksum()?, before);
    trace.stop()?;
    assert_eq!(checksum()?, before);
    domain.run("calls count 3").map(drop)
}

fn a_shadow_reads_like_no_memory(bed: &Bed<'_>) -> Result {
    let mut trace = bed.attach("trace --syscall getpriority --hiding view")?;
    let record: serde_json::Value = serde_json::from_str(&bed.shell("cat /run/exoscope/*.json")?)?;
    let shadows: Vec<u64> = serde_json::from_value(record["shadows"].clone())?;
    assert!(!shadows.is_empty());
    for frame in [shadows[0] - 1].iter().chain(&shadows) {
        let at = format!("{:#x}", frame * 4096 + 16);
        assert_eq!(
            bed.guest.run(&format!("devmem {at} 32 0 && devmem {at} 32"))?,
            "0xFFFFFFFF",
            "{at}"
        );
    }
    bed.guest.run("calls count 4")?;
    trace.stop()?;
    assert_eq!(trace.of_kind("call").len(), 4);
    Ok(())
}

/// The function is one that never runs.
fn our_traps_are_no_finding_and_mask_none(bed: &Bed<'_>, domain: &Domain<'_>) -> Result {
    let (memory, at) = (domain.memory()?, bed.symbol("__x64_sys_swapoff")?);
    let mut trace = bed.attach("trace --syscall swapoff getpriority")?;
    assert_eq!(memory.read_unaligned(at)? as u8, 0xcc);
    let check = || bed.run("exoscope --json check $GUEST --only kernel-text");
    assert_eq!(check()?.clean_rows(), [json!(null); 0]);
    for (place, bytes) in [(at + 1, &[0xcc; 4][..]), (at, &[0xe9, 0, 0, 0, 0])] {
        let edit = memory.write_bytes(place, bytes)?;
        assert_eq!(
            Vec::from_iter(check()?.rows().iter().map(|row| &row["check"])),
            ["kernel-text"]
        );
        memory.undo(edit)?;
    }
    trace.stop()?;
    assert_eq!(check()?.clean_rows(), [json!(null); 0]);
    Ok(())
}

#[test]
#[ignore = "slow"]
fn no_trap_or_view_goes_along_in_a_live_migration() -> Result {
    let dom0 = boot(Processor::Intel)?;
    let mut domain = create(&dom0, r#"altp2m="external";"#)?;
    let host = Bed { guest: &dom0, host: Place::Xen(&dom0), target: "xen:pvh".into() };
    for method in ["altp2m-fast", "skip"] {
        let mut trace = host.attach(&format!("trace --syscall getpriority --method {method}"))?;
        migrate_to_same_host(&dom0, &mut domain)?;
        trace.next("restored")?;
        domain.run("calls count 3")?;
        trace.signal("TERM")?;
        assert_eq!((trace.wait()?, trace.of_kind("call").len()), (0, 3));
    }
    Ok(())
}

fn migrate_to_same_host(dom0: &Dom0, domain: &mut Domain<'_>) -> Result {
    // The wait stands for a connection to another host.
    dom0.run_long("xl migrate -s '' pvh 'sleep 0.5; xl migrate-receive'").map_err(|error| {
        let state = "xl list; cat /run/exoscope/*.json; xl debug-keys qv; xl dmesg | tail -n 150";
        error.context(dom0.run(state).unwrap_or_default())
    })?;
    domain.reconnect()
}
