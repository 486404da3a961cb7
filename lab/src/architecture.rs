//! The processors that the lab's guests have.

/// A family of processors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Architecture {
    /// 64-bit x86.
    Amd64,
    /// 32-bit x86.
    I386,
    /// 64-bit Arm.
    Arm64,
}

impl Architecture {
    /// Debian's name for it.
    pub(crate) fn name(self) -> &'static str {
        ["amd64", "i386", "arm64"][self as usize]
    }

    /// What the names of its compiler and its binutils start with.
    pub(crate) fn tool_prefix(self) -> &'static str {
        ["", "i686-linux-gnu-", "aarch64-linux-gnu-"][self as usize]
    }

    /// The size of a pointer in bytes.
    pub fn word(self) -> u64 {
        if self == Self::I386 { 4 } else { 8 }
    }
}
