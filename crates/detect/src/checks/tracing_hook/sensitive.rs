//! The functions and tracepoints through which a kernel lists things, or authorises them.

const SYSCALL_PREFIXES: [&str; 7] = [
    "__x64_sys_",
    "__ia32_sys_",
    "__ia32_compat_sys_",
    "__do_sys_",
    "__se_sys_",
    "sys_enter_",
    "sys_exit_",
];

const SYSCALLS: &str = "\
    getdents getdents64 old_readdir read pread64 readv write open openat openat2 stat newstat lstat \
    newlstat newfstatat statx access chdir readlink readlinkat recvmsg recvfrom syslog sysinfo kill \
    tkill tgkill getpriority getpgid getsid sched_getaffinity sched_getparam sched_getscheduler \
    execve execveat setuid setreuid setresuid setgid setregid setresgid getuid geteuid capset capget \
    ptrace bpf init_module finit_module delete_module mkdir unlink unlinkat";

const FUNCTIONS: &str = "\
    sys_enter sys_exit x64_sys_call ia32_sys_call do_syscall_64 iterate_dir filldir filldir64 \
    fillonedir compat_filldir next_tgid find_ge_pid has_pid_permissions proc_fill_cache \
    proc_pid_lookup proc_root_lookup proc_pid_permission proc_pid_cmdline_read proc_pid_status \
    do_task_stat show_map show_mountinfo show_vfsmnt m_show s_show seq_read seq_read_iter vfs_read \
    ksys_read vfs_statx vfs_getattr do_filp_open devkmsg_read do_syslog inet_sk_diag_fill \
    inet_diag_dump packet_rcv tpacket_rcv commit_creds prepare_creds capable ns_capable \
    inode_permission generic_permission may_open ptrace_may_access check_kill_permission \
    module_sig_check mod_verify_sig audit_log_start";

const PREFIXES: [&str; 6] = ["security_", "cap_", "selinux_", "apparmor_", "bpf_lsm_", "__sys_set"];
const SUFFIXES: [&str; 2] = ["_seq_show", "_readdir"];

pub(super) fn is_sensitive(name: &str) -> bool {
    // The compiler adds suffixes such as `.isra.0`, and a site within a function has its offset.
    let name = name.split(['.', '+']).next().unwrap_or(name);
    let is_among = |words: &str, name| words.split(' ').any(|word| word == name);
    match SYSCALL_PREFIXES.iter().find_map(|prefix| name.strip_prefix(prefix)) {
        Some(call) => is_among(SYSCALLS, call),
        None => {
            is_among(FUNCTIONS, name)
                || PREFIXES.iter().any(|prefix| name.starts_with(prefix))
                || SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
        }
    }
}
