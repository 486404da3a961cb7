//! Takes from a worker all but the use of the descriptors that it holds.

use std::collections::BTreeMap;
use std::error::Error;
use std::io;

use nix::errno::Errno;
use nix::unistd::{Gid, Uid, User, geteuid, setgroups, setresgid, setresuid};
use rustix::process::{
    DumpableBehavior, Resource, Rlimit, Signal, getrlimit, set_dumpable_behavior,
    set_parent_process_death_signal, setrlimit,
};
use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

/// The package makes this user.
const USUAL_USER: &str = "exoscope";
const NOBODY: u32 = 65_534;
/// A guest at every limit of the checks at once takes about half of this.
const MAX_HEAP: u64 = 2 << 30;

const CALLS: &[i64] = {
    use libc::*;
    &[
        // Its descriptors.
        SYS_read,
        SYS_write,
        SYS_pread64,
        SYS_lseek,
        SYS_close,
        SYS_fstat,
        SYS_fstatfs,
        SYS_ppoll,
        SYS_recvfrom,
        SYS_recvmsg,
        SYS_sendto,
        SYS_sendmsg,
        // Its memory.
        SYS_brk,
        SYS_mremap,
        SYS_munmap,
        SYS_madvise,
        SYS_futex,
        // Itself.
        SYS_clock_gettime,
        SYS_clock_nanosleep,
        SYS_restart_syscall,
        SYS_sched_yield,
        SYS_getrandom,
        SYS_gettid,
        SYS_getcpu,
        SYS_rt_sigaction,
        SYS_rt_sigprocmask,
        SYS_rt_sigreturn,
        SYS_sigaltstack,
        SYS_exit_group,
    ]
};
const CALLS_TO_DUMP: [i64; 4] =
    [libc::SYS_pwrite64, libc::SYS_ftruncate, libc::SYS_fsync, libc::SYS_uname];

/// The ids that workers take if the service runs as root.
pub(crate) fn find_user(name: Option<&str>) -> Result<(u32, u32), String> {
    match (User::from_name(name.unwrap_or(USUAL_USER)).ok().flatten(), name) {
        (Some(user), _) if user.uid.is_root() => {
            Err("workers cannot run as root; name another `user`".into())
        }
        (Some(user), _) => Ok((user.uid.as_raw(), user.gid.as_raw())),
        (None, Some(name)) => Err(format!("this host has no user `{name}`")),
        (None, None) => Ok((NOBODY, NOBODY)),
    }
}

pub(crate) fn must_stay_root() -> bool {
    let needed = CapabilitySet::SETUID | CapabilitySet::SETGID;
    geteuid().is_root() && capabilities(None).is_ok_and(|own| !own.effective.contains(needed))
}

/// A library may have opened a privileged device just as this process was started.
#[allow(unsafe_code)]
pub(super) fn close_inherited() -> io::Result<()> {
    let all = Vec::from_iter(
        std::fs::read_dir("/proc/self/fd")?.flatten().map(|entry| entry.file_name()),
    );
    for number in
        all.iter().filter_map(|name| name.to_str()?.parse().ok()).filter(|&number| number > 2)
    {
        // SAFETY: nothing in this process owns a descriptor yet.
        unsafe { libc::close(number) };
    }
    Ok(())
}

/// `file_limit` is the size to which it may write the files that it holds.
pub(super) fn confine((uid, gid): (u32, u32), file_limit: u64) -> Result<(), Box<dyn Error>> {
    for (resource, limit) in
        [(Resource::Data, MAX_HEAP), (Resource::Fsize, file_limit), (Resource::Core, 0)]
    {
        let limit = Some(getrlimit(resource).current.map_or(limit, |old| old.min(limit)));
        setrlimit(resource, Rlimit { current: limit, maximum: limit })?;
    }
    // If the host runs out of memory, a worker should go before any guest does.
    std::fs::write("/proc/self/oom_score_adj", "1000")?;
    if geteuid().is_root() {
        let (uid, gid) = (Uid::from_raw(uid), Gid::from_raw(gid));
        let changed = setgroups(&[])
            .and_then(|()| setresgid(gid, gid, gid))
            .and_then(|()| setresuid(uid, uid, uid));
        // In a container, root may have no other user to become. The rest still applies.
        changed.or_else(|error| {
            if matches!(error, Errno::EPERM | Errno::EINVAL) { Ok(()) } else { Err(error) }
        })?;
    }
    let none = CapabilitySet::empty();
    set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })?;
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    // A change of user clears this, so it comes after.
    set_parent_process_death_signal(Some(Signal::KILL))?;
    Ok(seccompiler::apply_filter_all_threads(&filter(file_limit > 0)?)?)
}

fn filter(writes: bool) -> Result<BpfProgram, Box<dyn Error>> {
    let free = CALLS.iter().chain(CALLS_TO_DUMP.iter().filter(|_| writes));
    let mut rules: BTreeMap<i64, Vec<SeccompRule>> = free.map(|&call| (call, Vec::new())).collect();
    let empty_path = libc::AT_EMPTY_PATH as u64;
    // The limit on its heap does not count a stack, or memory that is both shared and anonymous.
    let without =
        |flag| SeccompCmpOp::MaskedEq((flag | libc::MAP_GROWSDOWN | libc::MAP_HUGETLB) as u64);
    for (call, argument, test, value) in [
        (libc::SYS_mmap, 3, without(libc::MAP_SHARED), 0),
        (libc::SYS_mmap, 3, without(libc::MAP_ANONYMOUS), 0),
        (libc::SYS_fcntl, 1, SeccompCmpOp::Eq, libc::F_GETFD as u64),
        (libc::SYS_sched_getaffinity, 0, SeccompCmpOp::Eq, 0),
        (libc::SYS_sched_setaffinity, 0, SeccompCmpOp::Eq, 0),
        (libc::SYS_prlimit64, 0, SeccompCmpOp::Eq, 0),
        // These are how C libraries ask about a descriptor.
        (libc::SYS_newfstatat, 3, SeccompCmpOp::MaskedEq(empty_path), empty_path),
        (libc::SYS_statx, 2, SeccompCmpOp::MaskedEq(empty_path), empty_path),
    ] {
        let condition = SeccompCondition::new(argument, SeccompCmpArgLen::Dword, test, value)?;
        rules.entry(call).or_default().push(SeccompRule::new(vec![condition])?);
    }
    let (refusal, machine) =
        (SeccompAction::Errno(libc::EPERM as u32), std::env::consts::ARCH.try_into()?);
    Ok(SeccompFilter::new(rules, refusal, SeccompAction::Allow, machine)?.try_into()?)
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::os::unix::net::UnixDatagram;
    use std::process::Command;

    use rustix::process::{getpid, test_kill_process};

    use super::*;

    #[test]
    fn a_confined_thread_can_open_start_and_signal_nothing() {
        let own = getpid();
        let attempts = move || {
            [
                File::open("/dev/null").is_ok(),
                UnixDatagram::unbound().is_ok(),
                test_kill_process(own).is_ok(),
                Command::new("true").status().is_ok(),
            ]
        };
        assert_eq!(attempts(), [true; 4]);
        let (sender, outcome) = std::sync::mpsc::channel();
        std::thread::spawn(move || {
            seccompiler::apply_filter(&filter(true).unwrap()).unwrap();
            sender.send(attempts()).unwrap();
            // It may end the whole process, but not itself alone.
            loop {
                std::thread::park();
            }
        });
        assert_eq!(outcome.recv().unwrap(), [false; 4]);
    }
}
