//! `maps`, `files` and `sockets`, against the guest's `/proc`.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use exoscope_lab::Shell;
use serde_json::{Value, json};

use super::{Exoscope, hex, start};
use crate::support::Result;

/// The kernel's states of TCP, from 1.
const STATES: [&str; 11] = [
    "ESTABLISHED",
    "SYN_SENT",
    "SYN_RECV",
    "FIN_WAIT1",
    "FIN_WAIT2",
    "TIME_WAIT",
    "UNCONNECTED",
    "CLOSE_WAIT",
    "LAST_ACK",
    "LISTEN",
    "CLOSING",
];

/// Returns the pid of a process that holds something of every sort.
pub fn equal_the_guests_own(guest: &Shell, exoscope: Exoscope<'_>) -> Result<u32> {
    let id = "0123456789abcdef".repeat(4);
    guest.run(&format!(
        "ip link set lo up && mkdir -p /outer /bound /private /cgroup && mount -t tmpfs outer /outer && \
        mkdir /outer/inner && mount -t tmpfs inner /outer/inner && mkdir -p /outer/inner/a/b && \
        mount --bind /outer/inner/a /bound && mount -t cgroup2 none /cgroup && \
        mkdir /cgroup/docker-{id}.scope && mkfifo /ready"
    ))?;
    let outside = start(guest, "holder /bound/b 300")?.pid;
    // These settings give the new namespace tables of its own, where the kernel can.
    guest.run("for p in tcp_child_ehash udp_child_hash; do sysctl -w net.ipv4.${p}_entries=128; done; true")?;
    let inside: u32 = guest
        .run("unshare -mnpf sh -c 'ip link set lo up; mount -t tmpfs own /private; exec holder /private 2' \
            >/ready & read x </ready; awk -v parent=$! '$4 == parent {print $1}' /proc/[0-9]*/stat")?
        .parse()?;

    for pid in [outside, inside] {
        assert_maps(guest, exoscope, pid)?;
        assert_files(guest, exoscope, pid)?;
    }
    assert_sockets(guest, exoscope, [outside, inside])?;
    for listing in ["maps", "files"] {
        let all = exoscope(&format!("{listing} --json")).clean_rows();
        let one = exoscope(&format!("{listing} --json --pid {inside}")).clean_rows();
        assert_eq!(Vec::from_iter(all.iter().filter(|row| row["pid"] == inside).cloned()), one);
        assert_eq!(all[0]["pid"], 1);
        assert_eq!(exoscope(&format!("{listing} --json --pid 2")).clean_rows().len(), 0);
    }

    let containers = || {
        let rows = exoscope("ps --json").clean_rows();
        let contained = rows.iter().filter(|row| !row["container"].is_null());
        Value::from_iter(
            contained.map(|row| json!([row["pid"], row["container"], row["container_pid"]])),
        )
    };
    assert_eq!(
        containers(),
        json!([[inside, guest.run(&format!("readlink /proc/{inside}/ns/pid"))?, 1]])
    );
    guest.run(&format!("echo {inside} >/cgroup/docker-{id}.scope/cgroup.procs"))?;
    assert_eq!(containers(), json!([[inside, id, 1]]));
    Ok(outside)
}

pub fn assert_maps(guest: &Shell, exoscope: Exoscope<'_>, pid: u32) -> Result {
    let as_line = |row: &Value| {
        let text = |field: &str| row[field].as_str().unwrap();
        let [start, end] = ["start", "end"].map(|field| hex(text(field)).unwrap());
        let (offset, inode) = (row["offset"].as_u64().unwrap(), &row["inode"]);
        let line = format!(
            "{start:08x}-{end:08x} {} {offset:08x} {} {inode} {}",
            text("permissions"),
            text("device"),
            text("path")
        );
        line.trim_end().to_owned()
    };
    let ours = exoscope(&format!("maps --json --pid {pid}")).clean_rows();
    let theirs = guest.run(&format!("tr -s ' ' </proc/{pid}/maps"))?;
    assert!(theirs.contains("[stack]"), "{theirs}");
    assert_eq!(
        Vec::from_iter(ours.iter().map(as_line)),
        Vec::from_iter(theirs.lines().map(str::trim_end))
    );
    Ok(())
}

pub fn assert_files(guest: &Shell, exoscope: Exoscope<'_>, pid: u32) -> Result {
    let theirs = guest.run(&format!(
        "(cd /proc/{pid}/fd; ls -l | sed -E 's/.* ([0-9]+) -> /\\1 path /'; stat -Lc '%n inode %i' *; \
        cd ../fdinfo; grep -E '^(pos|flags):' * | tr -s ':\\t' '  ')"
    ))?;
    let as_lines = |row: &Value| {
        let (fd, flags) = (&row["fd"], row["flags"].as_u64().unwrap());
        [
            format!("{fd} path {}", row["path"].as_str().unwrap()),
            format!("{fd} inode {}", row["inode"]),
            format!("{fd} pos {}", row["position"]),
            format!("{fd} flags 0{flags:o}"),
        ]
    };
    let ours = exoscope(&format!("files --json --pid {pid}")).clean_rows();
    assert!(ours.len() >= 3, "{ours:?}");
    assert_same(
        ours.iter().flat_map(as_lines),
        theirs.lines().filter(|line| !line.starts_with("total")).map(Into::into),
    );
    Ok(())
}

fn assert_sockets(guest: &Shell, exoscope: Exoscope<'_>, pids: [u32; 2]) -> Result {
    let ask = || -> Result<Vec<String>> {
        let mut sockets = Vec::new();
        for pid in pids {
            let text = guest.run(&format!(
                "(cd /proc/{pid}; stat -Lc %i ns/net; cd net; grep '' tcp tcp6 udp udp6 raw raw6 unix packet | tr -s ': ' '  ')"
            ))?;
            let (namespace, lines) = text.split_once('\n').unwrap();
            sockets.extend(
                lines
                    .lines()
                    .filter_map(parse_socket)
                    .map(|socket| format!("{namespace} {socket}")),
            );
        }
        Ok(sockets)
    };
    // A connection that has closed goes away by itself.
    let mut theirs = ask()?;
    let rows = loop {
        let rows = exoscope("sockets --json").clean_rows();
        if rows.len() == theirs.len() || std::mem::replace(&mut theirs, ask()?) == theirs {
            break rows;
        }
    };
    let as_line = |row: &Value| {
        let text = |field: &str| row[field].as_str().unwrap();
        let (protocol, inode) = (text("protocol"), row["inode"].as_u64().unwrap_or(0));
        let details = match protocol {
            "unix" => format!("{} {} {}", text("type"), text("state") == "LISTEN", text("local")),
            "packet" => format!("{} {}", text("type"), text("local")),
            _ => format!("{} {} {}", text("local"), text("remote"), text("state")),
        };
        format!("{} {protocol} {inode} {details}", row["namespace"])
    };
    assert_same(rows.iter().map(as_line), theirs);
    let seen =
        |field: &str| BTreeSet::from_iter(rows.iter().map(|row| row[field].to_string())).len();
    assert_eq!([seen("protocol"), seen("namespace")], [8, 2]);
    assert!(seen("state") >= 5, "{rows:?}");

    let files = exoscope("files --json").clean_rows();
    for row in &rows {
        let holder =
            files.iter().find(|file| file["type"] == "socket" && file["inode"] == row["inode"]);
        assert_eq!(
            json!([row["pid"], row["fd"]]),
            holder.map_or(json!([null, null]), |file| json!([file["pid"], file["fd"]]))
        );
    }
    let clients = rows.iter().filter(|row| row["remote"] == "door");
    assert_eq!(
        Vec::from_iter(clients.map(|row| row["peer_inode"].is_null())),
        [false, true, false, true]
    );
    Ok(())
}

/// A line of a file in `/proc/net`, after that file's name and with spaces for its colons.
fn parse_socket(line: &str) -> Option<String> {
    let words: Vec<&str> = line.split_whitespace().collect();
    let (protocol, number) = (words[0], |index: usize| hex(words[index]));
    // Until the kernel has random numbers, it hides the address that starts some lines.
    number(1).or(words[1].contains("ptrval").then_some(0))?;
    let kind =
        |index| Some(["", "stream", "dgram", "raw", "", "seqpacket"][number(index)? as usize]);
    let end = |index: usize| {
        let bytes: Vec<u8> = (words[index].as_bytes().chunks(8))
            .flat_map(|word| (hex(str::from_utf8(word).unwrap()).unwrap() as u32).to_le_bytes())
            .collect();
        let v6 = || IpAddr::from(<[u8; 16]>::try_from(&bytes[..]).unwrap());
        let address = <[u8; 4]>::try_from(&bytes[..]).map_or_else(|_| v6(), IpAddr::from);
        Some(SocketAddr::new(address, number(index + 1)? as u16))
    };
    Some(match protocol {
        "unix" => format!(
            "unix {} {} {} {}",
            words[7],
            kind(5)?,
            number(4)? != 0,
            words.get(8).unwrap_or(&"")
        ),
        "packet" => format!(
            "packet {} {} {}:0x{}",
            words[9],
            kind(3)?,
            ["*", "lo"][number(5)? as usize],
            words[4]
        ),
        _ => format!(
            "{protocol} {} {} {} {}",
            words[14],
            end(2)?,
            end(4)?,
            STATES[number(6)? as usize - 1]
        ),
    })
}

#[track_caller]
fn assert_same(ours: impl IntoIterator<Item = String>, theirs: impl IntoIterator<Item = String>) {
    let (mut missed, mut invented) = (Vec::from_iter(theirs), Vec::new());
    for line in ours {
        match missed.iter().position(|other| *other == line) {
            Some(index) => drop(missed.remove(index)),
            None => invented.push(line),
        }
    }
    assert!(
        missed.is_empty() && invented.is_empty(),
        "missed {missed:#?}, and invented {invented:#?}"
    );
}

pub fn tables_show_what_json_does(exoscope: Exoscope<'_>, holder: u32) {
    for (words, cells) in [
        (format!("maps --pid {holder}"), &["r--s", "0x2000", "/bound/b/plain"][..]),
        (format!("files --pid {holder}"), &["holder", "700", "rw", "file", "/bound/b/plain"]),
        ("sockets".into(), &["packet", "holder", "lo:0x88b5", "-"]),
        ("ps".into(), &["0123456789ab", "holder"]),
    ] {
        let table = exoscope(&words).stdout;
        let has_cells =
            |line: &str| cells.iter().all(|cell| line.split_whitespace().any(|word| word == *cell));
        assert!(table.lines().any(has_cells), "{table}");
    }
    exoscope("maps --pid 4000000").assert_error("no process 4000000");
}
