use std::fmt;
use std::str::FromStr;

use crate::error::{Error, ErrorKind};

/// A way to learn of writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Method {
    /// The soft-dirty bits of `/proc`. Each collection stops the process.
    SoftDirty,
    /// Write protection by userfaultfd, with a thread that answers each fault. Linux 5.13.
    Userfaultfd,
    /// Write protection that the kernel lifts by itself, read with `PAGEMAP_SCAN`. Linux 6.7.
    PagemapScan,
    /// Xen's log of dirty frames, through the module `ooh` and a service in dom0.
    Spml,
    /// The log of a processor with the extension EPML, through the module `epml` and a patched Xen.
    Epml,
}

impl Method {
    /// Every method of this release.
    pub const ALL: &[Self] =
        &[Self::SoftDirty, Self::Userfaultfd, Self::PagemapScan, Self::Spml, Self::Epml];

    /// The name that is printed and parsed.
    pub fn name(self) -> &'static str {
        match self {
            Self::SoftDirty => "soft-dirty",
            Self::Userfaultfd => "userfaultfd",
            Self::PagemapScan => "pagemap-scan",
            Self::Spml => "spml",
            Self::Epml => "epml",
        }
    }
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Letter case does not matter, and `_` stands for `-`.
impl FromStr for Method {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let plain = name.trim().to_ascii_lowercase().replace('_', "-");
        Self::ALL.iter().copied().find(|method| method.name() == plain).ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|method| method.name()).collect();
            let message = format!("{name:?} is no method; there are {}", names.join(", "));
            Error::new(ErrorKind::Invalid, message)
        })
    }
}
