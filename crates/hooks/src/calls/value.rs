//! The decoded arguments of a call.

use std::fmt;

use exoscope_linux::GuestText;

/// One argument of a system call or a function.
///
/// It displays as one line that is safe for a terminal, such as `path="/etc/passwd"`, followed by
/// `...` if it is cut.
///
/// What an argument points to is copied apart from the kernel's own copy. A process that changes
/// the memory in between can make the two differ.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Argument {
    /// Its name, such as `dirfd`, `path` or `flags`. No two arguments of a call share one.
    pub name: String,
    /// What the process passed.
    pub value: Value,
    /// Whether the value is only the start of a text or a list.
    ///
    /// Either the rest was not in memory, or it is over a limit: 4096 bytes for a text, and 1024
    /// texts or 128 KiB in all for a list.
    pub is_cut: bool,
}

/// The value of an [`Argument`].
///
/// The variant can differ between two calls: a `dirfd` is the symbol `AT_FDCWD` or a number, and a
/// path is the address 0 if the process passed a null pointer.
///
/// It displays as one line that is safe for a terminal, much as strace would print it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Value {
    /// An integer, read in the width that the kernel reads, or a constant with no known name. A
    /// size of 2⁶³ or more is negative.
    Number(i64),
    /// A pointer that is not followed, such as a data buffer, or a word whose meaning depends on
    /// another argument. It displays in hexadecimal, or as `NULL`.
    Address(u64),
    /// Printable ASCII that holds no text of the guest's: flags (`O_WRONLY|O_CREAT|0x8000000`), a
    /// constant (`SIGKILL`), a mode (`0640`), an IP address with its port (`[::1]:80`), or the
    /// main fields of a structure (`{flags=CLONE_VM, exit_signal=SIGCHLD}`).
    Symbol(String),
    /// A path or another string. The name of an abstract Unix socket starts with `@`. It displays
    /// in double quotes, with escapes.
    Text(GuestText),
    /// The arguments of a new program. It displays as `["ls", "-l"]`.
    List(Vec<GuestText>),
    /// A pointer that could not be followed, because it is invalid or its page was not in memory.
    Unreadable(u64),
}

impl fmt::Display for Argument {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}{}", self.name, self.value, if self.is_cut { "..." } else { "" })
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let quoted = |text: &GuestText| format!("\"{}\"", text.to_string().replace('"', "\\\""));
        match self {
            Self::Number(number) => write!(f, "{number}"),
            Self::Address(0) => f.write_str("NULL"),
            Self::Address(address) => write!(f, "{address:#x}"),
            Self::Symbol(symbol) => f.write_str(symbol),
            Self::Text(text) => f.write_str(&quoted(text)),
            Self::List(texts) => {
                write!(f, "[{}]", texts.iter().map(quoted).collect::<Vec<_>>().join(", "))
            }
            Self::Unreadable(address) => write!(f, "<unreadable {address:#x}>"),
        }
    }
}
