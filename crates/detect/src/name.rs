//! The names of the checks, and what their findings mean unless they say otherwise.

use std::fmt;

use crate::Severity;

macro_rules! checks {
    ($($(#[$doc:meta])* $variant:ident $name:literal $severity:ident $technique:literal)*) => {
        /// One of the checks. It displays as the name that findings carry.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum CheckName {
            $($(#[$doc])* $variant,)*
            /// A file or a process that an engine knows. Only a guard and a scan report it.
            Malware,
        }

        impl CheckName {
            /// Every check of this release that needs no rules from the user.
            pub const ALL: &'static [Self] = &[$(Self::$variant),*];

            /// The name that findings carry.
            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                    Self::Malware => "malware",
                }
            }

            /// Its usual severity, and its usual technique in MITRE ATT&CK.
            pub(crate) fn meaning(self) -> (Severity, &'static str) {
                match self {
                    $(Self::$variant => (Severity::$severity, $technique),)*
                    Self::Malware => (Severity::High, "T1204.002"),
                }
            }
        }
    };
}

checks! {
    /// A process that is missing from one of the kernel's records of processes.
    HiddenProcess "hidden-process" Critical "T1014"
    /// A module that is missing from one of the kernel's records of modules.
    HiddenModule "hidden-module" Critical "T1014"
    /// A system call that leads to the wrong code.
    SyscallTable "syscall-table" Critical "T1014"
    /// An interrupt that leads to the wrong code.
    Idt "idt" Critical "T1014"
    /// Kernel or module code that the kernel's own patching does not explain.
    KernelText "kernel-text" Critical "T1014"
    /// Read-only data that has changed, or read-only pages that are writable or remapped.
    KernelRodata "kernel-rodata" Critical "T1014"
    /// A processor's protection that is off, or its way into the kernel moved.
    CpuState "cpu-state" Critical "T1562.001"
    /// A table of operations, or a list of callbacks, that leads to the wrong code.
    FunctionPointer "function-pointer" Critical "T1014"
    /// A tracing hook whose owner is hidden or unknown, or that redirects a sensitive function.
    TracingHook "tracing-hook" Critical "T1014"
    /// Executable kernel memory that nothing owns.
    UnownedCode "unowned-code" Critical "T1014"
    /// A task with credentials that it borrowed, or had no legitimate way to.
    Credentials "credentials" Critical "T1068"
    /// A program that the kernel runs as root, at a suspect path.
    HelperPath "helper-path" High "T1546"
    /// A process whose program is a memfd, or was deleted.
    FilelessExec "fileless-exec" High "T1620"
    /// Anonymous executable memory that holds an ELF image, or that another process planted.
    InjectedCode "injected-code" High "T1055"
    /// A library that is forced into processes.
    Preload "preload" High "T1574.006"
    /// A process that poses as a kernel thread.
    Masquerade "masquerade" High "T1036.004"
    /// A shell whose standard streams are a network socket.
    RemoteShell "remote-shell" High "T1059.004"
    /// A mount that covers a process's part of `/proc`.
    ProcOvermount "proc-overmount" High "T1564.013"
    /// A running guest whose kernel makes no progress.
    GuestHang "guest-hang" High "T1499"
    /// A kernel that has panicked.
    GuestPanic "guest-panic" High "T1499"
}

impl CheckName {
    /// Whether a healthy guest may have what it finds, so that an allow-list can name that.
    pub(crate) fn has_identities(self) -> bool {
        use CheckName::*;
        matches!(
            self,
            FunctionPointer
                | TracingHook
                | HelperPath
                | FilelessExec
                | InjectedCode
                | Preload
                | Masquerade
                | RemoteShell
                | ProcOvermount
        )
    }

    /// Whether it reports a kernel that gives no sign of life, and confirms that by itself.
    pub(crate) fn is_of_a_stopped_kernel(self) -> bool {
        matches!(self, Self::GuestHang | Self::GuestPanic)
    }

    /// The check of this name, in any letter case.
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|check| check.as_str().eq_ignore_ascii_case(name))
    }
}

impl fmt::Display for CheckName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}
