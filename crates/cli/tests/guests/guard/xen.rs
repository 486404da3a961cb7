//! A guard on Xen, where the guest's disk is a loop device.

use exoscope_lab::xen::{Config, GuestType, Host, Processor, Release};
use exoscope_lab::{Kernel, make_ext4};

use super::{cache, engines, uses};
use crate::bed::{Bed, Place, example};
use crate::support::{PROGRAM, Result, perform};

const KERNEL: Kernel = Kernel::V6_1;

#[test]
#[ignore = "slow"]
fn files_are_guarded() -> Result {
    let folder = tempfile::tempdir()?;
    let image = folder.path().join("image");
    make_ext4(&image, 8)?;
    let mut host = Host {
        processor: Processor::Intel,
        guest_mib: 384,
        ..Host::new(Release::V4_17, KERNEL, PROGRAM)
    };
    host.programs.push((example("stages"), "stages"));
    host.guest_files = vec![KERNEL.drivers()?, image];
    let dom0 = host.boot()?;
    let domain = dom0
        .create(&Config { settings: "vcpus=2;".into(), ..Config::new(GuestType::Pvh, KERNEL) })?;
    let bed = &Bed { guest: &domain, host: Place::Xen(&dom0), target: "xen:pvh".into() };
    bed.furnish("/image")?;
    perform(&[
        ("code", &|| uses::marked_code_is_refused_and_clean_code_runs(bed)),
        ("opens", &|| uses::every_way_to_open_meets_the_true_content(bed, "")),
        ("paused opens", &|| uses::every_way_to_open_meets_the_true_content(bed, "--hold guest")),
        ("crowd", &|| uses::two_hundred_threads_get_their_own_verdicts(bed)),
        ("stale code", &|| cache::no_change_leaves_a_stale_verdict(bed, "", "map")),
        ("kill", &|| uses::the_guest_outlives_a_kill_with_a_thread_held(bed, "", 2)),
        ("paused kill", &|| uses::the_guest_outlives_a_kill_with_a_thread_held(bed, "pause", 1)),
        ("reload", &|| engines::rules_reload_without_detaching(bed)),
        ("kernel", &|| bed.ensure_quiet_kernel()),
    ])
}
