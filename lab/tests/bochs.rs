//! Xen on Bochs, on which the tests of breakpoints lean.

use std::fs;
use std::time::Instant;

use anyhow::Result;
use exoscope_lab::Kernel;
use exoscope_lab::xen::{Config, GuestType, Host, Processor, Release};

#[test]
#[ignore = "takes minutes"]
fn jobs_files_and_a_guest_with_two_vcpus_work() -> Result<()> {
    let host = Host::new(Release::V4_17, Kernel::V6_1, "/bin/true");
    let start = Instant::now();
    let dom0 = Host { processor: Processor::Intel, ..host }.boot()?;
    println!("dom0's shell after {:.0?}", start.elapsed());

    let (job, output) = dom0.spawn("cat")?;
    let long_line = "0123456789".repeat(100);
    job.send(&long_line)?;
    assert_eq!(output.until(|_| true)?, [long_line]);
    job.signal("KILL")?;
    output.until(|line| line == "@@exit 137")?;

    let copy = tempfile::NamedTempFile::new()?;
    dom0.fetch("/modules/xen-netback.ko", copy.path())?;
    assert!(fs::read(&copy)?.ends_with(b"~Module signature appended~\n"));

    let settings = r#"vcpus=2; altp2m="external";"#.into();
    let start = Instant::now();
    let guest = dom0.create(&Config { settings, ..Config::new(GuestType::Pvh, Kernel::V6_1) })?;
    println!("the guest's shell after {:.0?}", start.elapsed());
    assert_eq!(guest.run("nproc; grep -m1 -o GenuineIntel /proc/cpuinfo")?, "2\nGenuineIntel");
    Ok(())
}
