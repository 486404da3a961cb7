//! Volatility 3 opens a dump, and lists what exoscope lists.

use std::collections::BTreeSet;
use std::net::SocketAddr;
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

#[track_caller]
fn assert_same(ours: BTreeSet<String>, theirs: BTreeSet<String>) {
    let [only_ours, only_theirs] = [&ours - &theirs, &theirs - &ours];
    assert!(ours == theirs, "only exoscope: {only_ours:#?}\nonly Volatility: {only_theirs:#?}");
}

/// Volatility drops the bits of an address that only repeat its sign.
fn address(text: &Value) -> u64 {
    u64::from_str_radix(&text.as_str().unwrap()["0xffff".len()..], 16).unwrap()
}

fn prepare(guest: &Shell) -> Result {
    populate(guest)?;
    // Its output ends once it holds everything.
    guest.run(r#"ip link set lo up && [ "$(NO_MPTCP=1 holder /tmp 2)" ]"#).map(drop)
}

/// A row of `sockstat` as `sockets` would give it, if it is of a family that both list.
fn as_our_socket(row: &Value) -> Option<Value> {
    let text = |field: &str| row[field].as_str().unwrap_or_default();
    let end = |side: &str| {
        let (address, port) = (text(&format!("{side} Addr")), text(&format!("{side} Port")));
        match address.parse() {
            Ok(ip) => SocketAddr::new(ip, port.parse().unwrap()).to_string(),
            Err(_) => address.into(),
        }
    };
    let protocol = if text("Type") == "RAW" { "raw".into() } else { text("Proto").to_lowercase() };
    let (protocol, local, remote) = match text("Family") {
        "AF_INET" => (protocol, end("Source"), end("Destination")),
        "AF_INET6" => (protocol + "6", end("Source"), end("Destination")),
        "AF_UNIX" => ("unix".into(), end("Source"), end("Destination")),
        "AF_PACKET" => ("packet".into(), end("Source").replace("ANY", "*"), String::new()),
        _ => return None,
    };
    // As `/proc/net` does, exoscope lists a socket over IP only once it has a port.
    if text("Family") != "AF_UNIX" && text("Source Port") == "0" {
        return None;
    }
    // For all but streams, Volatility has words of its own, and calls no UDP socket connected.
    let has_peer = !["", "0"].contains(&text("Destination Port"));
    let state = if text("Type") != "STREAM" && has_peer { "ESTABLISHED" } else { text("State") };
    Some(json!({
        "pid": row["PID"], "fd": row["FD"], "address": row["Sock Offset"], "namespace": row["NetNS"],
        "protocol": protocol, "type": text("Type").to_lowercase(), "local": local, "remote": remote, "state": state,
    }))
}

fn assert_same_sockets(volatility: &Volatility, image: &Path) -> Result {
    let mut ours = run("sockets --json", image).clean_rows();
    // Volatility finds sockets by their descriptors.
    ours.retain(|row| !row["pid"].is_null());
    assert!(ours.len() > 25, "{ours:?}");
    for row in &mut ours {
        row["address"] = address(&row["address"]).into();
        if row["protocol"] == "packet" {
            row["local"] = row["local"].as_str().unwrap().split(':').next().into();
        }
        // Volatility ends a name at its first NUL, with which an abstract one starts.
        if row["local"].as_str().unwrap().starts_with('@') {
            row["local"] = "".into();
        }
    }
    let theirs: Vec<Value> =
        volatility.run("linux.sockstat", image)?.iter().filter_map(as_our_socket).collect();
    let fields =
        ["pid", "fd", "address", "namespace", "protocol", "type", "local", "remote", "state"];
    let key = |row: &Value| json!(fields.map(|field| &row[field]));
    assert_same(set(&ours, key), set(&theirs, key));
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
    assert_same(
        set(&ours, |row| {
            json!([
                row["pid"],
                row["ppid"],
                row["uid"],
                row["euid"],
                row["gid"],
                name(&row["name"])
            ])
        }),
        set(&volatility.run("linux.pslist", image)?, |row| {
            json!([
                row["PID"],
                row["PPID"],
                row["UID"],
                row["EUID"],
                row["GID"],
                name(&row["COMM"])
            ])
        }),
    );

    let ours = run("modules --json", image).clean_rows();
    assert_eq!(ours.len(), MODULES.len());
    assert_same(
        set(&ours, |row| json!([row["name"], address(&row["address"]), row["size"]])),
        set(&volatility.run("linux.lsmod", image)?, |row| {
            json!([row["Module Name"], row["Offset"], row["Code Size"]])
        }),
    );
    assert_same_sockets(volatility, image)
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
        let said =
            dom0.run_long(&format!("exoscope dump {option} xen:{} /tmp/image", domain.name()))?;
        assert!(said.starts_with("Saved "), "{said}");
        let image = folder.path().join(domain.name());
        dom0.fetch("/tmp/image", &image)?;
        dom0.run("rm /tmp/image*")?;
        assert_agreement(&volatility, &image)?;
    }
    Ok(())
}
