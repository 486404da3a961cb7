//! Has another process make a descriptor that only it can make, and takes that away from it.

use std::ffi::c_long;
use std::os::fd::OwnedFd;
use std::time::Instant;

use libc::user_regs_struct as Registers;
use rustix::fs::OFlags;
use rustix::io::{self, Errno};
use rustix::process::{PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use super::{PATIENCE, Stop, Tracee, while_stopped};
use crate::error::{Error, Result};
use crate::helper::Helper;
use crate::process::Process;

const SYSCALL: [u8; 2] = [0x0f, 0x05];
/// Its answer starts with the mode. If that is not zero, a system call raises a signal.
const GET_SYSCALL_DISPATCH: u32 = 0x4211;
const CODE_SEGMENT_OF_64_BITS: u64 = 0x33;

/// Runs a system call of one argument in the process. The inner error is that call's.
pub(crate) fn descriptor_from(
    process: &Process,
    number: c_long,
    argument: u64,
) -> Result<io::Result<OwnedFd>> {
    if process.status("Seccomp:")?.is_some_and(|mode| mode != 0) {
        return Err(Error::unavailable("the process has a seccomp filter, which might kill it"));
    }
    let instruction = find_instruction(process)?;
    let handle =
        pidfd_open(process.pid, PidfdFlags::empty()).map_err(Error::of("open the process"))?;
    // The id cannot have passed to another process, if its memory is still there.
    process.maps()?;
    let (thread, mut helper) =
        (Tracee(process.pid), Helper::new().map_err(Error::of("map a stack"))?);
    let tasks = process.file("task", OFlags::DIRECTORY)?;
    // No thread may run between the calls, or it could take the descriptor's number or start a program.
    let mut job = || {
        let theirs = call(thread, instruction, number, argument)?;
        if theirs < 0 {
            return Ok(Err(Errno::from_raw_os_error(-theirs)));
        }
        let ours = pidfd_getfd(&handle, theirs, PidfdGetfdFlags::empty());
        call(thread, instruction, libc::SYS_close, theirs as u64)?;
        ours.map(Ok)
    };
    let outcome = while_stopped(&mut helper, (process.pid, false, &tasks), &mut job);
    outcome.flatten().map_err(|errno| match errno {
        Errno::NOEXEC => {
            Error::unavailable("the process runs 32-bit code, or catches its own system calls")
        }
        Errno::PERM if process.status("TracerPid:").is_ok_and(|pid| pid != Some(0)) => {
            Error::unavailable("the process is being traced, as by a debugger")
        }
        _ => Error::of("trace the process")(errno),
    })
}

/// The vDSO has one, for clocks that it cannot read.
fn find_instruction(process: &Process) -> Result<u64> {
    let maps = process.maps()?;
    let maps = String::from_utf8_lossy(&maps);
    let start = maps
        .lines()
        .find(|line| line.ends_with(" [vdso]"))
        .and_then(|line| u64::from_str_radix(line.split_once('-')?.0, 16).ok());
    let lacking = || Error::unavailable("the process has no vDSO");
    let (start, mut code) = (start.ok_or_else(lacking)?, vec![0; 8192]);
    let memory = process.file("mem", OFlags::RDONLY)?;
    let length = io::pread(memory, &mut code[..], start).map_err(Error::of("read the vDSO"))?;
    let offset = code[..length].windows(2).position(|bytes| bytes == SYSCALL);
    Ok(start + offset.ok_or_else(lacking)? as u64)
}

/// Runs one system call in a thread that is stopped, and puts everything back.
fn call(thread: Tracee, instruction: u64, number: c_long, argument: u64) -> io::Result<i32> {
    // It may have started another program since the instruction was found.
    let code = thread.ask::<[u8; 8]>(libc::PTRACE_PEEKTEXT, instruction);
    code.ok().filter(|code| code.starts_with(&SYSCALL)).ok_or(Errno::SRCH)?;
    let own: Registers = thread.ask(libc::PTRACE_GETREGS, 0)?;
    let dispatch = thread.ask::<[u64; 4]>(GET_SYSCALL_DISPATCH, 32).unwrap_or_default();
    if own.cs != CODE_SEGMENT_OF_64_BITS || dispatch[0] != 0 {
        return Err(Errno::NOEXEC);
    }
    let blocked: u64 = thread.ask(libc::PTRACE_GETSIGMASK, 8)?;
    let section = restartable_section(thread);
    // SAFETY: the requests only read the registers and the mask.
    let set = |registers: &Registers, blocked: u64| unsafe {
        thread.request(libc::PTRACE_SETREGS, 0, &raw const *registers as u64)?;
        thread.request(libc::PTRACE_SETSIGMASK, 8, &raw const blocked as u64)
    };
    // With `orig_rax` as it is, the kernel would restart the interrupted call in place of this one.
    let detour = Registers {
        rip: instruction,
        rax: number as u64,
        rdi: argument,
        orig_rax: u64::MAX,
        ..own
    };
    let outcome = set(&detour, u64::MAX).and_then(|()| run_call(thread));
    set(&own, blocked)?;
    if let Some((address, value)) = section {
        // SAFETY: the request writes to the tracee alone.
        unsafe { thread.request(libc::PTRACE_POKEDATA, address, value) }?;
    }
    if outcome == Err(Errno::FAULT) {
        thread.order(libc::PTRACE_DETACH, 0)?;
    }
    outcome
}

/// Every signal is blocked, so one that the thread was about to get goes back in its queue. `FAULT` means
/// that the call itself raised one, which the thread must not get.
fn run_call(thread: Tracee) -> io::Result<i32> {
    let (mut stops, mut signal) = (0, thread.signal());
    while stops < 2 {
        thread.order(libc::PTRACE_SYSCALL, std::mem::take(&mut signal))?;
        // It must not be left with these registers, however long it takes.
        match thread.await_stop(Instant::now() + PATIENCE * 1800)? {
            Stop::SystemCall => stops += 1,
            Stop::Interrupt => {}
            Stop::Signal(libc::SIGSTOP) => signal = libc::SIGSTOP,
            Stop::Signal(_) => return Err(Errno::FAULT),
        }
    }
    Ok(thread.ask::<Registers>(libc::PTRACE_GETREGS, 0)?.rax as i32)
}

/// The place and value of `rseq_cs`, which the kernel clears once the thread runs other code.
fn restartable_section(thread: Tracee) -> Option<(u64, u64)> {
    type Configuration = libc::ptrace_rseq_configuration;
    let size = size_of::<Configuration>() as u64;
    let area: Configuration = thread.ask(libc::PTRACE_GET_RSEQ_CONFIGURATION, size).ok()?;
    let address = area.rseq_abi_pointer + 8;
    Some((address, thread.ask(libc::PTRACE_PEEKDATA, address).ok().filter(|&value| value != 0)?))
}
