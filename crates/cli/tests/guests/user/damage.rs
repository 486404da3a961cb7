//! Trees, paths and tables that lie. Their process only sleeps, so the guest never reads them.

use exoscope_lab::{Guest, Kernel, Machine};

use super::{hex, start};
use crate::support::{Result, run};

const CHECK: &str =
    "check --only fileless-exec,injected-code,preload,masquerade,remote-shell,proc-overmount";

/// Where some of a process's structures are.
struct Places {
    mm: u64,
    table: u64,
    file: u64,
    dentry: u64,
    mount: u64,
}

fn address(words: &str, guest: &Guest, pid: u32) -> u64 {
    let rows = run(words, guest.name()).clean_rows();
    let row = rows.iter().find(|row| row["pid"] == pid && row["protocol"] != "tcp").unwrap();
    hex(row["address"].as_str().unwrap()).unwrap()
}

fn places(guest: &Guest, memory: &exoscope_lab::KernelMemory<'_>, holder: u32) -> Result<Places> {
    let follow =
        |base: u64, structure, member| memory.read(base + memory.offset(structure, member)?);
    let task = address("ps --json", guest, holder);
    let table = follow(follow(task, "task_struct", "files")?, "files_struct", "fdt")?;
    let file = memory.read(follow(table, "fdtable", "fd")? + 8 * 700)?;
    let path = file + memory.offset("file", "f_path")?;
    Ok(Places {
        mm: follow(task, "task_struct", "mm")?,
        table,
        file,
        dentry: memory.read(path + 8)?,
        mount: memory.read(path)?,
    })
}

pub fn costs_a_warning(guest: &Guest, holder: u32) -> Result {
    let memory = guest.memory()?;
    let Places { mm, table, dentry, .. } = places(guest, &memory, holder)?;
    let parent = memory.offset("dentry", "d_parent")?;
    let regions = match memory.offset("mm_struct", "mmap") {
        Ok(first) => {
            let region = memory.read(mm + first)?;
            (region + memory.offset("vm_area_struct", "vm_next")?, region)
        }
        Err(_) => {
            let root = memory.read(
                mm + memory.offset("mm_struct", "mm_mt")?
                    + memory.offset("maple_tree", "ma_root")?,
            )?;
            (root / 256 * 256 + memory.offset("maple_arange_64", "slot")?, root)
        }
    };
    let socket =
        address("sockets --json", guest, holder) + memory.offset("sock_common", "skc_node")?;
    for (word, listing, warning, spoils_check) in [
        (
            regions,
            "maps",
            format!("the memory map of process {holder} cannot be read to the end: it comes round"),
            true,
        ),
        (
            (memory.read(dentry + parent)? + parent, dentry),
            "files",
            format!("the file table of process {holder} cannot be read to the end: it comes round"),
            false,
        ),
        (
            (table + memory.offset("fdtable", "max_fds")?, u32::MAX.into()),
            "files",
            "more than the limit".into(),
            false,
        ),
        ((table + memory.offset("fdtable", "fd")?, 8), "sockets", "a pointer is wild".into(), true),
        ((socket, socket), "sockets", "a table of sockets cannot be read to the end".into(), false),
    ] {
        let edit = memory.write(&[word])?;
        let outcome = run(&format!("{listing} --json"), guest.name());
        assert!(
            outcome.status == Some(0) && outcome.stderr.contains(&warning),
            "{:?}",
            outcome.stderr
        );
        assert!(outcome.rows().iter().any(|row| row["pid"].as_u64() > Some(holder.into())));
        if spoils_check {
            let check = run(CHECK, guest.name());
            assert!(
                check.status != Some(0) && check.stderr.contains(&format!("of process {holder}")),
                "{check:?}"
            );
        }
        memory.undo(edit)?;
    }
    Ok(())
}

/// Seeded damage, in a guest that is held still.
#[test]
#[ignore = "slow"]
fn forged_structures_cause_no_panic_and_no_hang() -> Result {
    let guest = Machine::new(Kernel::V6_12).boot()?;
    guest.run("ip link set lo up")?;
    let (holder, memory) = (start(&guest, "holder /tmp 300")?.pid, guest.memory()?);
    let Places { mm, table, file, dentry, mount } = places(&guest, &memory, holder)?;
    let tree =
        mm + memory.offset("mm_struct", "mm_mt")? + memory.offset("maple_tree", "ma_root")?;
    let inode = memory.read(file + memory.offset("file", "f_inode")?)?;
    let socket = address("sockets --json", &guest, holder);
    let places = [
        (mm, 160),
        (memory.read(tree)? / 256 * 256, 32),
        (table, 5),
        (file, 20),
        (dentry, 16),
        (mount - 32, 30),
        (inode, 60),
        (socket, 100),
    ];
    guest.hmp("stop")?;
    let (mut random, mut noticed) = (fastrand::Rng::with_seed(1), 0);
    for round in 0..600 {
        let (start, words) = places[round % places.len()];
        let mut forge = || -> Result<(u64, u64)> {
            let [to, from] = [(); 2].map(|()| start + 8 * random.u64(..words));
            Ok((
                to,
                [0, u64::MAX, start, to, memory.read(from)?, random.u64(..)][random.usize(..6)],
            ))
        };
        let edit =
            memory.write(&(0..1 + words / 6).map(|_| forge()).collect::<Result<Vec<_>>>()?)?;
        let file = guest.folder().join(format!("exhibit-{round}"));
        let outcome = match ["maps", "files --json", "sockets", CHECK, "extract"][round % 5] {
            "extract" => {
                super::evidence::extract(guest.name().as_ref(), &file, &format!("--pid {holder}"))
            }
            words => run(words, guest.name()),
        };
        assert!(
            matches!(outcome.status, Some(0..=2)) && !outcome.stderr.contains("panicked"),
            "round {round}: {}",
            outcome.stderr
        );
        noticed += usize::from(outcome.stderr.contains("cannot be read"));
        memory.undo(edit)?;
    }
    assert!(noticed > 40, "only {noticed} forgeries hit anything that is read");
    Ok(())
}
