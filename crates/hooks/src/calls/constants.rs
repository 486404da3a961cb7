//! The names of flags and other constants, from `constants.txt`.

use std::sync::LazyLock;

use super::Value;

static SETS: LazyLock<Vec<Set>> =
    LazyLock::new(|| include_str!("constants.txt").split("\n\n").skip(1).map(Set::parse).collect());

/// The values that one kind of argument can have.
#[derive(Debug)]
pub(super) struct Set {
    name: &'static str,
    is_long: bool,
    is_flags: bool,
    constants: Vec<Constant>,
}

#[derive(Debug)]
struct Constant {
    name: &'static str,
    value: u64,
    mask: u64,
}

impl Set {
    fn parse(paragraph: &'static str) -> Self {
        let number = |text: &str| match text.strip_prefix("0x") {
            Some(digits) => u64::from_str_radix(digits, 16).expect("a built-in number"),
            None => text.parse().expect("a built-in number"),
        };
        let words: Vec<_> = paragraph.split_whitespace().collect();
        let constants = words[3..].iter().map(|word| {
            let (name, value) = word.split_once('=').expect("a built-in constant");
            let (value, mask) = value.split_once('/').unwrap_or((value, value));
            Constant { name, value: number(value), mask: number(mask) }
        });
        let (is_long, is_flags) = (words[1] == "long", words[2] == "flags");
        Self { name: words[0], is_long, is_flags, constants: constants.collect() }
    }

    /// The set that this program's own code or table names.
    pub fn named(name: &str) -> &'static Self {
        SETS.iter().find(|set| set.name == name).expect("a built-in set")
    }

    pub fn name_of(&self, value: u64) -> Option<&'static str> {
        self.constants.iter().find(|constant| constant.value == value).map(|found| found.name)
    }

    pub fn describe(&self, word: u64) -> Value {
        // The kernel ignores the upper half of an `int`, so it must not hide a name.
        let (bits, number) = if self.is_long {
            (word, word as i64)
        } else {
            (word & 0xffff_ffff, (word as i32).into())
        };
        if !self.is_flags {
            return self
                .name_of(bits)
                .map_or(Value::Number(number), |name| Value::Symbol(name.into()));
        }
        let (mut names, mut named) = (Vec::new(), 0);
        for constant in &self.constants {
            if bits & constant.mask == constant.value && named & constant.mask == 0 {
                names.push(constant.name);
                named |= constant.mask;
            }
        }
        let rest = (bits & !named != 0 || names.is_empty()).then(|| hex(bits & !named));
        names.extend(rest.as_deref());
        Value::Symbol(names.join("|"))
    }
}

/// Flags that have no names.
pub(super) fn hex(bits: u64) -> String {
    if bits == 0 { "0".into() } else { format!("{bits:#x}") }
}

#[cfg(all(test, target_os = "linux", target_env = "gnu", target_arch = "x86_64"))]
mod tests {
    use super::*;

    macro_rules! from_libc {
        ($($name:ident)*) => { [$((stringify!($name), libc::$name as u64)),*] };
    }

    #[test]
    fn constants_are_those_of_the_c_library() {
        let expected = from_libc! {
            O_RDONLY O_WRONLY O_RDWR O_CREAT O_EXCL O_NOCTTY O_TRUNC O_APPEND O_NONBLOCK O_SYNC
            O_DSYNC O_ASYNC O_DIRECT O_TMPFILE O_DIRECTORY O_NOFOLLOW O_NOATIME O_CLOEXEC O_PATH
            RESOLVE_NO_XDEV RESOLVE_NO_MAGICLINKS RESOLVE_NO_SYMLINKS RESOLVE_BENEATH
            RESOLVE_IN_ROOT RESOLVE_CACHED AT_SYMLINK_NOFOLLOW AT_SYMLINK_FOLLOW AT_NO_AUTOMOUNT
            AT_EMPTY_PATH AT_STATX_FORCE_SYNC AT_STATX_DONT_SYNC AT_RECURSIVE AT_EXECVE_CHECK
            AT_REMOVEDIR AT_EACCESS F_OK R_OK W_OK X_OK RENAME_NOREPLACE RENAME_EXCHANGE
            RENAME_WHITEOUT F_DUPFD F_GETFD F_SETFD F_GETFL F_SETFL F_GETLK F_SETLK F_SETLKW
            F_SETOWN F_GETOWN F_OFD_GETLK F_OFD_SETLK F_OFD_SETLKW F_SETLEASE F_GETLEASE F_NOTIFY
            F_DUPFD_CLOEXEC F_SETPIPE_SZ F_GETPIPE_SZ F_ADD_SEALS F_GET_SEALS PROT_NONE PROT_READ
            PROT_WRITE PROT_EXEC PROT_GROWSDOWN PROT_GROWSUP MAP_SHARED MAP_PRIVATE
            MAP_SHARED_VALIDATE MAP_FIXED MAP_ANONYMOUS MAP_32BIT MAP_GROWSDOWN MAP_DENYWRITE
            MAP_EXECUTABLE MAP_LOCKED MAP_NORESERVE MAP_POPULATE MAP_NONBLOCK MAP_STACK MAP_HUGETLB
            MAP_SYNC MAP_FIXED_NOREPLACE MFD_CLOEXEC MFD_ALLOW_SEALING MFD_HUGETLB MFD_NOEXEC_SEAL
            MFD_EXEC CLONE_VM CLONE_FS CLONE_FILES CLONE_SIGHAND CLONE_PIDFD CLONE_PTRACE
            CLONE_VFORK CLONE_PARENT CLONE_THREAD CLONE_NEWNS CLONE_SYSVSEM CLONE_SETTLS
            CLONE_PARENT_SETTID CLONE_CHILD_CLEARTID CLONE_DETACHED CLONE_UNTRACED
            CLONE_CHILD_SETTID CLONE_NEWCGROUP CLONE_NEWUTS CLONE_NEWIPC CLONE_NEWUSER CLONE_NEWPID
            CLONE_NEWNET CLONE_IO SIGCHLD CLONE_NEWTIME CLONE_CLEAR_SIGHAND CLONE_INTO_CGROUP SIGHUP
            SIGINT SIGQUIT SIGILL SIGTRAP SIGABRT SIGBUS SIGFPE SIGKILL SIGUSR1 SIGSEGV SIGUSR2
            SIGPIPE SIGALRM SIGTERM SIGSTKFLT SIGCONT SIGSTOP SIGTSTP SIGTTIN SIGTTOU SIGURG SIGXCPU
            SIGXFSZ SIGVTALRM SIGPROF SIGWINCH SIGIO SIGPWR SIGSYS SIG_BLOCK SIG_UNBLOCK SIG_SETMASK
            AF_UNSPEC AF_UNIX AF_INET AF_AX25 AF_IPX AF_APPLETALK AF_NETROM AF_BRIDGE AF_ATMPVC
            AF_X25 AF_INET6 AF_ROSE AF_DECnet AF_NETBEUI AF_SECURITY AF_KEY AF_NETLINK AF_PACKET
            AF_ASH AF_ECONET AF_ATMSVC AF_RDS AF_SNA AF_IRDA AF_PPPOX AF_WANPIPE AF_LLC AF_IB
            AF_MPLS AF_CAN AF_TIPC AF_BLUETOOTH AF_IUCV AF_RXRPC AF_ISDN AF_PHONET AF_IEEE802154
            AF_CAIF AF_ALG AF_NFC AF_VSOCK AF_XDP SOCK_STREAM SOCK_DGRAM SOCK_RAW SOCK_RDM
            SOCK_SEQPACKET SOCK_DCCP SOCK_NONBLOCK SOCK_CLOEXEC MSG_OOB MSG_PEEK MSG_DONTROUTE
            MSG_CTRUNC MSG_TRUNC MSG_DONTWAIT MSG_EOR MSG_WAITALL MSG_CONFIRM MSG_ERRQUEUE
            MSG_NOSIGNAL MSG_MORE MSG_WAITFORONE MSG_ZEROCOPY MSG_FASTOPEN MSG_CMSG_CLOEXEC
            MS_MGC_VAL MS_RDONLY MS_NOSUID MS_NODEV MS_NOEXEC MS_SYNCHRONOUS MS_REMOUNT MS_MANDLOCK
            MS_DIRSYNC MS_NOSYMFOLLOW MS_NOATIME MS_NODIRATIME MS_BIND MS_MOVE MS_REC MS_SILENT
            MS_POSIXACL MS_UNBINDABLE MS_PRIVATE MS_SLAVE MS_SHARED MS_RELATIME MS_I_VERSION
            MS_STRICTATIME MS_LAZYTIME MNT_FORCE MNT_DETACH MNT_EXPIRE UMOUNT_NOFOLLOW
            OPEN_TREE_CLONE OPEN_TREE_CLOEXEC FSCONFIG_SET_FLAG FSCONFIG_SET_STRING
            FSCONFIG_SET_BINARY FSCONFIG_SET_PATH FSCONFIG_SET_PATH_EMPTY FSCONFIG_SET_FD
            FSCONFIG_CMD_CREATE FSCONFIG_CMD_RECONFIGURE PTRACE_TRACEME PTRACE_PEEKTEXT
            PTRACE_PEEKDATA PTRACE_PEEKUSER PTRACE_POKETEXT PTRACE_POKEDATA PTRACE_POKEUSER
            PTRACE_CONT PTRACE_KILL PTRACE_SINGLESTEP PTRACE_GETREGS PTRACE_SETREGS PTRACE_GETFPREGS
            PTRACE_SETFPREGS PTRACE_ATTACH PTRACE_DETACH PTRACE_GETFPXREGS PTRACE_SETFPXREGS
            PTRACE_SYSCALL PTRACE_SYSEMU PTRACE_SYSEMU_SINGLESTEP PTRACE_SETOPTIONS
            PTRACE_GETEVENTMSG PTRACE_GETSIGINFO PTRACE_SETSIGINFO PTRACE_GETREGSET PTRACE_SETREGSET
            PTRACE_SEIZE PTRACE_INTERRUPT PTRACE_LISTEN PTRACE_PEEKSIGINFO PTRACE_GETSIGMASK
            PTRACE_SETSIGMASK PTRACE_GET_SYSCALL_INFO PTRACE_GET_RSEQ_CONFIGURATION PR_SET_PDEATHSIG
            PR_GET_PDEATHSIG PR_GET_DUMPABLE PR_SET_DUMPABLE PR_GET_KEEPCAPS PR_SET_KEEPCAPS
            PR_GET_TIMING PR_SET_TIMING PR_SET_NAME PR_GET_NAME PR_GET_SECCOMP PR_SET_SECCOMP
            PR_CAPBSET_READ PR_CAPBSET_DROP PR_GET_TSC PR_SET_TSC PR_GET_SECUREBITS
            PR_SET_SECUREBITS PR_SET_TIMERSLACK PR_GET_TIMERSLACK PR_TASK_PERF_EVENTS_DISABLE
            PR_TASK_PERF_EVENTS_ENABLE PR_MCE_KILL PR_MCE_KILL_GET PR_SET_MM PR_SET_CHILD_SUBREAPER
            PR_GET_CHILD_SUBREAPER PR_SET_NO_NEW_PRIVS PR_GET_NO_NEW_PRIVS PR_GET_TID_ADDRESS
            PR_SET_THP_DISABLE PR_GET_THP_DISABLE PR_CAP_AMBIENT PR_GET_SPECULATION_CTRL
            PR_SET_SPECULATION_CTRL PR_SCHED_CORE PR_SET_MDWE PR_GET_MDWE PR_SET_MEMORY_MERGE
            PR_GET_MEMORY_MERGE PR_SET_VMA PR_SET_PTRACER SECCOMP_SET_MODE_STRICT
            SECCOMP_SET_MODE_FILTER SECCOMP_GET_ACTION_AVAIL SECCOMP_GET_NOTIF_SIZES
            MODULE_INIT_IGNORE_MODVERSIONS MODULE_INIT_IGNORE_VERMAGIC EPERM ENOENT ESRCH EINTR EIO
            ENXIO E2BIG ENOEXEC EBADF ECHILD EAGAIN ENOMEM EACCES EFAULT ENOTBLK EBUSY EEXIST EXDEV
            ENODEV ENOTDIR EISDIR EINVAL ENFILE EMFILE ENOTTY ETXTBSY EFBIG ENOSPC ESPIPE EROFS
            EMLINK EPIPE EDOM ERANGE EDEADLK ENAMETOOLONG ENOLCK ENOSYS ENOTEMPTY ELOOP ENOMSG EIDRM
            ECHRNG EL2NSYNC EL3HLT EL3RST ELNRNG EUNATCH ENOCSI EL2HLT EBADE EBADR EXFULL ENOANO
            EBADRQC EBADSLT EBFONT ENOSTR ENODATA ETIME ENOSR ENONET ENOPKG EREMOTE ENOLINK EADV
            ESRMNT ECOMM EPROTO EMULTIHOP EDOTDOT EBADMSG EOVERFLOW ENOTUNIQ EBADFD EREMCHG ELIBACC
            ELIBBAD ELIBSCN ELIBMAX ELIBEXEC EILSEQ ERESTART ESTRPIPE EUSERS ENOTSOCK EDESTADDRREQ
            EMSGSIZE EPROTOTYPE ENOPROTOOPT EPROTONOSUPPORT ESOCKTNOSUPPORT EOPNOTSUPP EPFNOSUPPORT
            EAFNOSUPPORT EADDRINUSE EADDRNOTAVAIL ENETDOWN ENETUNREACH ENETRESET ECONNABORTED
            ECONNRESET ENOBUFS EISCONN ENOTCONN ESHUTDOWN ETOOMANYREFS ETIMEDOUT ECONNREFUSED
            EHOSTDOWN EHOSTUNREACH EALREADY EINPROGRESS ESTALE EUCLEAN ENOTNAM ENAVAIL EISNAM
            EREMOTEIO EDQUOT ENOMEDIUM EMEDIUMTYPE ECANCELED ENOKEY EKEYEXPIRED EKEYREVOKED
            EKEYREJECTED EOWNERDEAD ENOTRECOVERABLE ERFKILL EHWPOISON
        };
        for (name, value) in expected {
            let all = SETS.iter().flat_map(|set| &set.constants);
            let ours: Vec<_> =
                all.filter(|ours| ours.name == name).map(|ours| ours.value).collect();
            // The crate has some of the upper flags as negative numbers.
            let value = if (value as i64) < 0 { value & 0xffff_ffff } else { value };
            assert!(!ours.is_empty() && ours.iter().all(|&ours| ours == value), "{name}");
        }
    }

    #[test]
    fn every_constant_is_shown_by_its_own_name() {
        assert!(SETS.len() > 30);
        for set in SETS.iter() {
            for constant in &set.constants {
                let shown = set.describe(constant.value).to_string();
                assert!(
                    shown.split('|').any(|name| name == constant.name),
                    "{constant:?}: {shown}"
                );
            }
        }
    }
}
