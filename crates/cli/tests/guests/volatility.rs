//! Volatility 3 opens a dump, and lists what exoscope lists.

use std::collections::BTreeSet;
use std::path::Path;

use exoscope_lab::volatility::Volatility;
use exoscope_lab::xen::{Config, GuestType, Host, Release};
use exoscope_lab::{Kernel, MODULES, Machine, Shell};
use serde_json::{Value, json};

use crate::oracle::populate;
use crate::support::{PROGRAM, Result, run};

fn set(rows: &[Value], key: impl Fn(&Value) -> Value) -> BTreeSet<String> {
    rows.iter().map(|row| key(row).to_string()).collect()
}

fn prepare(guest: &Shell) -> Result {
    populate(guest)?;
    guest.run("ip link set lo up; mkfifo /quiet; httpd -p 127.0.0.1:80; httpd -p [::1]:81; syslogd")?;
    guest.run("nc -l -p 2000 <>/quiet >/dev/null & until netstat -ltn | grep -q :2000; do :; done")?;
    guest.run("nc 127.0.0.1 2000 <>/quiet >/dev/null & until netstat -tn | grep -q ESTABLISHED; do :; done")?;
    guest.run("ping -i 1000 127.0.0.1 >/dev/null & arping -w 1000 -I lo 127.0.0.1 >/dev/null & true")?;
    Ok(())
}

fn assert_agreement(volatility: &Volatility, image: &Path) -> Result {
    // The kernel keeps 15 bytes of a name, and `/proc` and exoscope know more of a kernel thread's.
    let name = |name: &Value| match name.as_str().unwrap() {
        name if name.starts_with("kworker/") => "kworker".to_owned(),
        name => name.chars().take(15).collect(),
    };
    let mut ours = run("ps --json", image).clean_rows();
    // Volatility takes a task with no namespaces for damaged, and a zombie has none.
    ours.retain(|row| row["state"] != "Z");
    assert!(ours.len() > 30);
    assert_eq!(
        set(&ours, |row| json!([
            row["pid"],
            row["ppid"],
            row["uid"],
            row["euid"],
            row["gid"],
            name(&row["name"])
        ])),
        set(&volatility.run("linux.pslist", image)?, |row| json!([
            row["PID"],
            row["PPID"],
            row["UID"],
            row["EUID"],
            row["GID"],
            name(&row["COMM"])
        ]))
    );

    let ours = run("modules --json", image).clean_rows();
    assert_eq!(ours.len(), MODULES.len());
    // Volatility drops the bits of an address that only repeat its sign.
    let address = |text: &Value| u64::from_str_radix(&text.as_str().unwrap()[6..], 16).unwrap();
    assert_eq!(
        set(&ours, |row| json!([row["name"], address(&row["address"]), row["size"]])),
        set(&volatility.run("linux.lsmod", image)?, |row| json!([
            row["Module Name"],
            row["Offset"],
            row["Code Size"]
        ]))
    );
    Ok(())
}

fn on_qemu(machine: &Machine, words: &str) -> Result {
    let guest = machine.boot()?;
    let volatility = Volatility::for_guest(&guest, guest.kernel()?)?;
    prepare(&guest)?;
    let image = guest.folder().join("image");
    run(&format!("{words} --json {}", guest.name()), &image).clean_rows();
    assert_agreement(&volatility, &image)
}

#[test]
#[ignore = "slow"]
fn a_paused_dump_of_linux_6_1_around_a_hole() -> Result {
    let machine_type = "q35,max-ram-below-4g=256M";
    on_qemu(&Machine { machine_type, mib: 768, ..Machine::new(Kernel::V6_1) }, "dump --pause")
}

#[test]
#[ignore = "slow"]
fn a_live_dump_of_linux_6_12() -> Result {
    on_qemu(&Machine::new(Kernel::V6_12), "dump")
}

#[test]
#[ignore = "slow"]
fn dumps_of_pv_and_pvh_guests_of_xen() -> Result {
    let kernel = Kernel::V6_1;
    let (dom0, folder) = (Host::new(Release::V4_17, kernel, PROGRAM).boot()?, tempfile::tempdir()?);
    for (guest_type, option) in [(GuestType::Pv, ""), (GuestType::Pvh, "--pause")] {
        let domain = dom0.create(&Config::new(guest_type, kernel))?;
        let volatility = Volatility::for_guest(&domain, &kernel.files()?)?;
        prepare(&domain)?;
        let said = dom0.run(&format!("exoscope dump {option} xen:{} /tmp/image", domain.name()))?;
        assert!(said.starts_with("Saved "), "{said}");
        let image = folder.path().join(domain.name());
        dom0.fetch("/tmp/image", &image)?;
        dom0.run("rm /tmp/image*")?;
        assert_agreement(&volatility, &image)?;
    }
    Ok(())
}
