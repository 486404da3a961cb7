//! What the guest can tell, and that its own tools work as before.

use serde_json::json;

use crate::bed::Bed;
use crate::support::Result;

const FUNCTION: &str = "__x64_sys_getpriority";

/// A process with one small function, which it calls, reads, patches and debugs on request.
pub struct Function<'a> {
    bed: &'a Bed<'a>,
    pub pid: String,
    pub address: u64,
}

impl<'a> Function<'a> {
    pub fn start(bed: &'a Bed<'a>) -> Result<Self> {
        let line = bed.guest.run("echo $(calls function)")?;
        let (pid, address) = line.split_once(" 0x").unwrap();
        Ok(Self { bed, pid: pid.into(), address: u64::from_str_radix(address, 16)? })
    }

    pub fn ask(&self, line: &str) -> Result<String> {
        self.bed.guest.run(&format!("echo {line} >/tmp/function.in; head -n 1 /tmp/function.out"))
    }
}

impl Drop for Function<'_> {
    fn drop(&mut self) {
        let _ = self.bed.guest.run(&format!("kill {}", self.pid));
    }
}

pub fn kernel_page(bed: &Bed<'_>) -> Result<impl Fn() -> Result<String>> {
    let line = format!("calls kcore {:x}", bed.symbol(FUNCTION)?);
    Ok(move || bed.guest.run(&line))
}

pub fn the_kernels_checksum_holds(bed: &Bed<'_>, options: &str, is_hidden: bool) -> Result {
    let checksum = kernel_page(bed)?;
    let before = checksum()?;
    let mut trace = bed.attach(&format!("trace --syscall getpriority {options}"))?;
    assert_eq!(checksum()? == before, is_hidden);
    bed.guest.run("calls count 4")?;
    trace.stop()?;
    assert_eq!((trace.of_kind("call").len(), checksum()?), (4, before));
    Ok(())
}

/// Each instruction has a breakpoint: a push, a move, an address, a pop and a return.
pub fn a_process_reads_patches_and_debugs_its_code(
    bed: &Bed<'_>,
    options: &str,
    reads: bool,
) -> Result {
    let function = Function::start(bed)?;
    let (before, sites) = (
        function.ask("sum")?,
        [0, 1, 4, 8, 9].map(|offset| format!("{:#x}", function.address + offset)),
    );
    let mut trace = bed.attach(&format!(
        "trace --pid {} --address {} {options}",
        function.pid,
        sites.join(",")
    ))?;
    assert_eq!(function.ask("call 3")?, "ok");
    assert!(!reads || function.ask("sum")? == before);
    // After the debugger's fork, a write could move the page, which a trap follows only at a tick.
    for step in ["patch", "debug", "call 3", "debug"] {
        assert_eq!(function.ask(step)?, "ok", "{step}");
    }
    trace.stop()?;
    assert_eq!(function.ask("call 3")?, "ok");
    let (calls, pid) = (trace.of_kind("call"), function.pid.parse::<u32>()?);
    let seen = calls.iter().map(|call| (call["call"].clone(), call["args"][0].clone()));
    let expected = [0, 1, 2, 0, 1, 2]
        .map(|number| sites.iter().map(move |site| (json!(site), json!(format!("{number:#x}")))));
    assert_eq!(Vec::from_iter(seen), Vec::from_iter(expected.into_iter().flatten()));
    assert!(calls.iter().all(|call| call["name"] == "calls" && call["pid"] == pid));
    Ok(())
}

/// Each of these makes Linux patch the very instruction that has our breakpoint, or its page.
pub fn the_kernel_patches_itself(bed: &Bed<'_>, options: &str) -> Result {
    const CALLS: usize = 10;
    let shell = |line: &str| bed.guest.run(&format!("(cd /sys/kernel/tracing && {line})"));
    bed.guest
        .run("[ -e /sys/kernel/tracing/trace ] || mount -t tracefs tracefs /sys/kernel/tracing")?;
    let checksum = kernel_page(bed)?;
    let before = checksum()?;
    let mut trace =
        bed.attach(&format!("trace --syscall getpriority --function schedule_tail {options}"))?;
    let uses = [
        (format!("echo p:entry {FUNCTION} >kprobe_events && echo 1 >events/kprobes/enable"), "entry:", "echo 0 >events/kprobes/enable && echo >kprobe_events"),
        (
            format!("echo 0 >/proc/sys/debug/kprobes-optimization && {{ echo p:inside {FUNCTION}+5 || true; }} >kprobe_events 2>/dev/null; grep -q . kprobe_events || echo p:inside {FUNCTION}+9 >kprobe_events && echo 1 >events/kprobes/enable"),
            "inside:",
            "echo 0 >events/kprobes/enable && echo >kprobe_events",
        ),
        (
            "echo 1 >events/syscalls/sys_enter_getpriority/enable && echo 1 >/proc/sys/kernel/sched_schedstats".into(),
            "sys_getpriority(",
            "echo 0 >events/syscalls/enable && echo 0 >/proc/sys/kernel/sched_schedstats",
        ),
    ];
    for (on, mark, off) in &uses {
        let own = shell(&format!(
            "echo >trace && {on} && calls count {CALLS} && grep -c '{mark}' trace && {off}"
        ))?;
        assert_eq!(own, CALLS.to_string(), "{on}");
    }
    bed.guest.run(&format!("calls count {CALLS}"))?;
    trace.stop()?;
    let seen = trace.of_kind("call").iter().filter(|call| call["call"] == "getpriority").count();
    assert_eq!((seen, checksum()?), (CALLS * (uses.len() + 1), before));
    assert_eq!(
        bed.guest
            .run("cat /proc/sys/kernel/ftrace_enabled; dmesg | grep -cE 'WARNING|BUG'; true")?,
        "1\n0"
    );
    Ok(())
}
