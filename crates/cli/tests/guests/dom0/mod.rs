//! The command in dom0 of real Xen. A boot is slow, so each serves many scenes, in order.
//!
//! `EXOSCOPE_SCENES` chooses the scenes whose names hold one of its words.

mod bad_input;
mod dump;
mod images;
mod kernel;
mod life;
mod mappings;
mod reading;
mod service;
mod support;
mod unusual;
mod user;
mod vcpus;

use exoscope_lab::xen::GuestType::{Hvm, Pv, Pvh};
use exoscope_lab::xen::{Config, Dom0, Domain, GuestType, Host, Release};
use exoscope_lab::{Kernel, Scenes};

use crate::oracle::populate;
use crate::support::{PROGRAM, Result};

#[test]
fn pv_and_pvh_on_xen_4_17() -> Result {
    life::serve_if_in_dom0();
    vcpus::describe_if_in_dom0();
    perform(Release::V4_17, &[(Pv, Kernel::V6_12), (Pvh, Kernel::V6_1)], Length::Quick)
}

#[test]
#[ignore = "slow"]
fn every_scene_without_hvm_on_xen_4_17() -> Result {
    perform(Release::V4_17, &[(Pv, Kernel::V6_12), (Pvh, Kernel::V6_1)], Length::Whole)
}

#[test]
#[ignore = "slow"]
fn hvm_on_xen_4_17() -> Result {
    perform(Release::V4_17, &[(Hvm, Kernel::V6_1)], Length::Whole)
}

#[test]
#[ignore = "slow"]
fn every_type_on_xen_4_20() -> Result {
    perform(
        Release::V4_20,
        &[(Pv, Kernel::V6_1), (Pvh, Kernel::V6_12), (Hvm, Kernel::V6_12)],
        Length::Whole,
    )
}

#[test]
#[ignore = "slow"]
fn the_other_kernels_are_read() -> Result {
    let kernels = [Kernel::V5_10, Kernel::V6_12_RT, Kernel::V7];
    let dom0 = Host { kernels: kernels.into(), ..Host::new(Release::V4_17, Kernel::V7, PROGRAM) }
        .boot()?;
    let guests = kernels.into_iter().flat_map(|kernel| [(kernel, Pv), (kernel, Pvh)]);
    // As a PV guest here, the real-time kernel hangs by itself.
    for (kernel, guest_type) in guests.filter(|&guest| guest != (Kernel::V6_12_RT, Pv)) {
        println!("{} as {guest_type:?}", kernel.name);
        let mut guest = Stage::new(&dom0, Config::new(guest_type, kernel))?;
        reading::listings_equal_the_guests_own(&mut guest)?;
        reading::marks_are_found_and_cleared(&mut guest)?;
        kernel::the_kernel_matches_its_file(&mut guest)?;
    }
    Ok(())
}

#[test]
#[ignore = "slow"]
fn the_kernel_is_checked() -> Result {
    let dom0 = Host::new(Release::V4_17, Kernel::V6_12, PROGRAM).boot()?;
    let mut played = Scenes::default();
    for guest_type in [Pvh, Pv] {
        let stage = &mut Stage::new(&dom0, Config::new(guest_type, Kernel::V6_12))?;
        let scenes: [(&str, Scene); 3] = [
            ("the_kernel_matches_its_file", kernel::the_kernel_matches_its_file),
            ("marks_are_found_with_no_pause", kernel::marks_are_found_with_no_pause),
            ("registers_are_checked_on_request", kernel::registers_are_checked_on_request),
        ];
        for (name, scene) in &scenes[..if guest_type == Pv { 2 } else { 3 }] {
            let name = format!("{name} ({})", stage.config.name);
            played.play(&name, || scene(stage));
        }
    }
    played.verdict()
}

#[test]
#[ignore = "slow"]
fn user_space_is_read() -> Result {
    let dom0 = Host::new(Release::V4_17, Kernel::V6_12, PROGRAM).boot()?;
    [Pv, Pvh].into_iter().try_for_each(|guest_type| {
        user::listings_checks_and_evidence(&mut Stage::new(
            &dom0,
            Config::new(guest_type, Kernel::V6_12),
        )?)
    })
}

#[test]
#[ignore = "slow"]
fn unusual_lives_are_followed() -> Result {
    let dom0 = Host::new(Release::V4_17, unusual::KERNEL, PROGRAM).boot()?;
    let mut played = Scenes::default();
    for (name, scene) in unusual::SCENES {
        played.play(name, || scene(&dom0));
    }
    played.verdict()
}

#[test]
#[ignore = "slow"]
fn what_xl_writes_is_read() -> Result {
    let kernel = Kernel::V6_1;
    let dom0 = Host { with_hvm: true, ..Host::new(Release::V4_17, kernel, PROGRAM) }.boot()?;
    let mut played = Scenes::default();
    for guest_type in [Pv, Hvm] {
        played.play(&format!("{guest_type:?}"), || {
            images::core_and_save_are_read(&mut Stage::new(&dom0, Config::new(guest_type, kernel))?)
        });
    }
    played.verdict()
}

type Scene = fn(&mut Stage<'_>) -> Result;

/// One guest, and its host.
struct Stage<'a> {
    dom0: &'a Dom0,
    domain: Domain<'a>,
    config: Config,
    target: String,
}

impl<'a> Stage<'a> {
    fn new(dom0: &'a Dom0, config: Config) -> Result<Self> {
        let domain = dom0.create(&config)?;
        populate(&domain)?;
        Ok(Self { dom0, domain, target: format!("xen:{}", config.name), config })
    }
}

#[derive(PartialEq)]
enum Length {
    /// Without the minute of forks, the balloon, the save and the reboot.
    Quick,
    Whole,
}

fn perform(release: Release, guests: &[(GuestType, Kernel)], length: Length) -> Result {
    let mut host = Host::new(release, guests[0].1, PROGRAM);
    host.kernels
        .extend(guests.iter().map(|guest| guest.1).filter(|&kernel| kernel != guests[0].1).take(1));
    host.programs.push((std::env::current_exe()?, "tests"));
    host.with_hvm = guests.iter().any(|guest| guest.0 == Hvm);
    let dom0 = host.boot()?;
    let ramdisk = bad_input::ramdisk_with_exoscope(&dom0, guests[0].1)?;
    let mut stages = Vec::new();
    for &(guest_type, kernel) in guests {
        let mut config = Config::new(guest_type, kernel);
        config.settings = r#"on_crash="preserve";"#.into();
        if guest_type == Pv {
            config.settings += "vcpus=2;";
        }
        if stages.is_empty() {
            config.settings += &ramdisk;
        }
        stages.push(Stage::new(&dom0, config)?);
    }

    let mut played = Scenes::default();
    macro_rules! scene {
        ($scene:path, $stage:expr, $label:expr) => {
            let name = format!("{} ({})", stringify!($scene), $label);
            played.play(&name, || $scene($stage));
        };
    }
    macro_rules! on_each {
        ($($scene:path),*) => {$(
            for stage in &mut stages {
                scene!($scene, stage, stage.config.name.clone());
            }
        )*};
    }
    scene!(reading::guests_are_discovered, &stages, "all");
    scene!(bad_input::each_obstacle_is_named, &stages[0], "any");
    scene!(bad_input::a_shortage_in_dom0_is_outlasted_or_named, &stages[0], "any");
    on_each!(reading::listings_equal_the_guests_own, reading::marks_are_found_and_cleared);
    on_each!(vcpus::registers_and_times_are_xens, kernel::every_check_finds_nothing);
    // Hashing an image under emulation is left to the runs that are slow anyway.
    if host.with_hvm {
        on_each!(dump::a_dump_is_read_and_the_guest_runs_on);
    }
    if length == Length::Whole {
        scene!(mappings::a_minute_of_forks_sees_no_pause, &stages, "all");
        on_each!(mappings::a_balloon_is_neither_held_up_nor_misread);
    }
    for stage in &mut stages {
        let name = stage.config.name.clone();
        // A PV guest's frames are the machine's, so none can be swapped; and only it has a list.
        if stage.config.guest_type == Pv {
            scene!(bad_input::a_forged_frame_list_changes_nothing, stage, name);
            scene!(bad_input::a_frame_that_is_not_the_guests_is_absent, stage, name);
        } else {
            scene!(mappings::a_page_that_is_swapped_unseen_is_found_again, stage, name);
        }
    }
    if length == Length::Whole {
        on_each!(life::pause_save_and_restore_are_reported, life::a_reboot_is_followed);
    }
    on_each!(life::a_crash_is_reported_and_its_remains_are_read, life::no_zombie_stays);
    played.verdict()
}
