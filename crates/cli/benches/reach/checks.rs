//! How soon the default watch reports each mark, and how fast it reads the kernel.

use std::fs::File;
use std::hint::black_box;
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use exoscope_lab::{Edit, Guest, Kernel, KernelMemory, Lines, Machine, ModuleTable, ProcessTable};

use crate::PROGRAM;
use crate::measure::{fill, note, report};
use crate::watch::cost;

const ROUNDS: usize = 5;
/// What the watch takes to get round, on average.
const PERIOD: Duration = Duration::from_millis(1550);
const SWAPOFF: u64 = 168;

/// What leaves a mark, and what takes it away.
enum Mark<'m> {
    Edit(&'m dyn Fn() -> Result<Edit>),
    Lines(&'m str, &'m str),
}

pub fn run() -> Result<()> {
    let files = vec![Kernel::V6_12.fixtures()?];
    let guest = Machine { mib: 1024, files, ..Machine::new(Kernel::V6_12) }.boot()?;
    guest.run("insmod /modules/dummy.ko && insmod /fixtures/lab_stall.ko && ip link set lo up")?;
    fill(&guest, 500)?;
    let memory = guest.memory()?;
    let sections = ["_stext", "_etext", "__start_rodata", "__end_rodata"];
    let others = [
        "__x64_sys_getpid",
        "__x64_sys_acct",
        "__stop_BTF",
        "tcp_prot",
        "init_cred",
        "lab_stall_mode",
    ];
    memory.prepare_marks(&[&sections[..], &others].concat())?;
    delays(&guest, &memory)?;
    guest.run("rmmod lab_stall")?;
    rate(&guest, &memory)
}

fn delays(guest: &Guest, memory: &KernelMemory<'_>) -> Result<()> {
    let victim = guest.start_idle("victim")?;
    guest.start_idle("neighbour")?;
    let (symbol, credentials) = (
        |name| memory.symbol(name),
        memory.task(victim)? + memory.offset("task_struct", "real_cred")?,
    );
    let (elsewhere, operation) =
        (symbol("__x64_sys_getpid")?, symbol("tcp_prot")? + memory.offset("proto", "recvmsg")?);
    let pages = format!(
        "insmod /fixtures/lab_pages.ko writable={0} remapped={0}",
        symbol("__stop_BTF")? - (2 << 20)
    );
    let kill = "kill -9 $1";
    let marks = [
        ("hidden-process", Mark::Edit(&|| memory.hide_process(victim, &[ProcessTable::PidTable]))),
        ("hidden-module", Mark::Edit(&|| memory.hide_module("dummy", &[ModuleTable::List]))),
        ("syscall-table", Mark::Edit(&|| memory.redirect_syscall(SWAPOFF, elsewhere))),
        ("idt", Mark::Edit(&|| memory.redirect_interrupt(5, elsewhere))),
        ("kernel-text", Mark::Edit(&|| memory.write_bytes(symbol("__x64_sys_acct")? + 9, &[0x90]))),
        ("kernel-rodata", Mark::Edit(&|| memory.write_bytes(symbol("__stop_BTF")? - 12, b"?"))),
        ("cpu-state", Mark::Lines("insmod /fixtures/lab_cpu.ko copy_idt=1", "rmmod lab_cpu")),
        ("function-pointer", Mark::Edit(&|| memory.write(&[(operation, elsewhere)]))),
        (
            "tracing-hook",
            Mark::Lines(
                "insmod /fixtures/lab_hooks.ko function=__x64_sys_getdents redirects=1",
                "rmmod lab_hooks",
            ),
        ),
        ("unowned-code", Mark::Lines(&pages, "rmmod lab_pages")),
        ("credentials", Mark::Edit(&|| memory.write(&[(credentials, symbol("init_cred")?)]))),
        (
            "helper-path",
            Mark::Lines(
                "echo /tmp/x >/proc/sys/kernel/modprobe",
                "echo /sbin/modprobe >/proc/sys/kernel/modprobe",
            ),
        ),
        ("fileless-exec", Mark::Lines("set -- $(marks memfd payload)", kill)),
        ("injected-code", Mark::Lines("set -- $(marks image)", kill)),
        ("preload", Mark::Lines("set -- $(LD_PRELOAD=/tmp/absent.so marks rest)", kill)),
        ("masquerade", Mark::Lines("set -- $(marks name kswapd1)", kill)),
        ("remote-shell", Mark::Lines("set -- $(marks tcp sh)", kill)),
        (
            "proc-overmount",
            Mark::Lines(
                "set -- $(marks rest); mount --bind /tmp /proc/$1",
                "umount /proc/$1; kill -9 $1",
            ),
        ),
        ("guest-hang", Mark::Edit(&|| memory.write(&[(symbol("lab_stall_mode")?, 1)]))),
    ];

    let mut watch = Command::new(PROGRAM)
        .args(["watch", "--json", guest.name()])
        .stdout(Stdio::piped())
        .spawn()?;
    let lines = Lines::new(watch.stdout.take().context("no output")?);
    lines.until(|line| line.contains("attached"))?;
    for (check, mark) in marks {
        let wait_for = |kind: &str| {
            lines.until(|line| {
                [kind, check].iter().all(|word| line.contains(&format!(":\"{word}\"")))
            })
        };
        let mut delays = Vec::new();
        for round in 0..ROUNDS {
            // The last finding was cleared just after a round, so the first mark is the worst timed.
            sleep(PERIOD.mul_f64(round as f64 / ROUNDS as f64));
            let (edit, undo) = match mark {
                Mark::Edit(edit) => (edit()?, "true"),
                Mark::Lines(line, undo) => guest.run(line).map(|_| (Edit::default(), undo))?,
            };
            let start = Instant::now();
            wait_for("finding")?;
            delays.push(start.elapsed().as_secs_f64());
            memory.undo(edit)?;
            guest.run(undo)?;
            wait_for("cleared")?;
        }
        delays.sort_by(f64::total_cmp);
        let figures =
            format!("median {:.2} s, longest {:.2} s", delays[ROUNDS / 2], delays[ROUNDS - 1]);
        report(&format!("delay, {check}"), &figures, "within 2 s", delays[ROUNDS - 1] < 2.0);
    }
    watch.kill()?;
    watch.wait()?;
    Ok(())
}

/// The baseline sums the same bytes, in the same slices and at the same pace, and does no more.
fn rate(guest: &Guest, memory: &KernelMemory<'_>) -> Result<()> {
    let file = File::open(guest.ram_file())?;
    #[allow(unsafe_code)]
    // SAFETY: only the kernel's code and constants are read, which nothing writes meanwhile.
    let ram = unsafe { memmap2::Mmap::map(&file)? };
    let mut slices = Vec::new();
    for (first, last) in [("_stext", "_etext"), ("__start_rodata", "__end_rodata")] {
        let (start, len) =
            (memory.physical(memory.symbol(first)?)?, memory.symbol(last)? - memory.symbol(first)?);
        slices.extend(ram[start as usize..][..len as usize].chunks(64 << 10));
    }
    fastrand::shuffle(&mut slices);
    let (bytes, sweeps) = (slices.iter().map(|slice| slice.len()).sum::<usize>() as f64, 31);
    let round = |_| {
        let sum = |part: &[&[u8]]| {
            sleep(PERIOD / sweeps);
            let start = Instant::now();
            for slice in part {
                black_box(
                    slice
                        .as_chunks()
                        .0
                        .iter()
                        .fold(0_u64, |sum, &word| sum.wrapping_add(u64::from_ne_bytes(word))),
                );
            }
            start.elapsed().as_secs_f64()
        };
        slices.chunks(slices.len().div_ceil(sweeps as usize)).map(sum).sum::<f64>()
    };
    let mut rounds: Vec<f64> = (0..7).map(round).collect();
    rounds.sort_by(f64::total_cmp);
    let bare = 100.0 * rounds[3] / PERIOD.as_secs_f64();
    let (idle, _) = cost(guest, &["--only", "helper-path"])?;
    let (hashing, _) = cost(guest, &["--only", "kernel-text,kernel-rodata"])?;
    note("processor, next to no check", &format!("{idle:.2}% of a core"));
    let share = hashing - idle;
    let figures = format!(
        "{share:.2}% more, for {:.0} MiB; a bare sum {bare:.2}%, ratio {:.1}",
        bytes / f64::from(1 << 20),
        share / bare
    );
    note("processor, code and constants", &figures);
    Ok(())
}
