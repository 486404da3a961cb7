//! How long QEMU's vCPUs have run, from the host's `/proc`.

use std::time::Duration;

use exoscope_memory::{CpuClocks, CpuTime};
use procfs::process::Process;

use super::QemuProcess;

/// QEMU makes its vCPUs' threads at once, and those that migrate or dump a guest only on request.
const STARTUP: Duration = Duration::from_secs(2);

struct Threads(Process);

/// One thread. The times in user mode include those in a guest.
struct Thread {
    name: String,
    started_after: Duration,
    user: Duration,
    system: Duration,
    guest: Duration,
}

pub(crate) fn cpu_clocks(qemu: &QemuProcess) -> Option<Box<dyn CpuClocks>> {
    Some(Box::new(Threads(Process::new(qemu.pid()).ok()?)))
}

impl CpuClocks for Threads {
    fn times(&self) -> Option<Vec<CpuTime>> {
        let time = |ticks: u64| Duration::from_secs(ticks) / procfs::ticks_per_second() as u32;
        let started = self.0.stat().ok()?.starttime;
        let stats = self.0.tasks().ok()?.filter_map(|task| task.ok()?.stat().ok());
        let threads = stats.filter(|stat| stat.pid != self.0.pid).map(|stat| Thread {
            started_after: time(stat.starttime.saturating_sub(started)),
            user: time(stat.utime),
            system: time(stat.stime),
            guest: time(stat.guest_time.unwrap_or(0)),
            name: stat.comm,
        });
        Some(vcpu_times(&threads.collect::<Vec<_>>()))
    }
}

fn vcpu_times(threads: &[Thread]) -> Vec<CpuTime> {
    // With `-name debug-threads=on`, as from libvirt and Proxmox: `CPU 0/KVM`, or `ALL CPUs/TCG`.
    let by_name = |thread: &Thread| {
        let vcpu = match thread.name.split_once('/')?.0 {
            "ALL CPUs" => None,
            name => Some(name.strip_prefix("CPU ")?.parse().ok()?),
        };
        Some(CpuTime { vcpu, used: thread.user + thread.system })
    };
    let named: Vec<CpuTime> = threads.iter().filter_map(by_name).collect();
    if !named.is_empty() {
        return named;
    }
    let mut used: Duration = threads.iter().map(|thread| thread.guest).sum();
    // An emulated vCPU never enters a guest. QEMU's other early threads mostly wait on the host.
    if used.is_zero() {
        let early = threads.iter().filter(|thread| thread.started_after < STARTUP);
        used = early.map(|thread| thread.user).sum();
    }
    vec![CpuTime { vcpu: None, used }]
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each thread has a name, and the seconds of its start, in user mode and in a guest.
    fn seconds(threads: &[(&str, [u64; 3])]) -> Vec<(Option<u32>, u64)> {
        let thread = |&(name, times): &(&str, [u64; 3])| {
            let [started_after, user, guest] = times.map(Duration::from_secs);
            let system = Duration::from_secs(1);
            Thread { name: name.into(), started_after, user, system, guest }
        };
        let times = vcpu_times(&threads.iter().map(thread).collect::<Vec<_>>());
        times.iter().map(|time| (time.vcpu, time.used.as_secs())).collect()
    }

    #[test]
    fn only_the_threads_of_vcpus_count() {
        let named = [("CPU 0/KVM", [0, 7, 5]), ("CPU 12/KVM", [90, 3, 2]), ("mig/src", [1, 9, 0])];
        assert_eq!(seconds(&named), [(Some(0), 8), (Some(12), 4)]);
        assert_eq!(seconds(&[("ALL CPUs/TCG", [0, 7, 0]), ("worker", [0, 9, 0])]), [(None, 8)]);
        assert_eq!(
            seconds(&[("kvm", [0, 7, 5]), ("kvm", [90, 3, 2]), ("kvm", [1, 9, 0])]),
            [(None, 7)]
        );
        assert_eq!(seconds(&[("qemu", [0, 7, 0]), ("qemu", [60, 9, 0])]), [(None, 7)]);
    }
}
