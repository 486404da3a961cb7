//! What the user can choose about the checks.

use exoscope_linux::KernelFile;

use crate::{AllowList, CheckName};

/// Which checks run, and what they accept. Start from the default and change fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CheckOptions {
    /// The checks to run. With none named, all do.
    pub only: Vec<CheckName>,
    /// The checks to leave out.
    pub skip: Vec<CheckName>,
    /// The hooks and programs that are known, and so are no findings.
    pub allow: AllowList,
    /// The file that the guest booted, against which its code and constants are compared.
    pub kernel: Option<KernelFile>,
    /// How many findings one check may give in a minute, before the rest are folded into one with a
    /// count: 20 by default. At zero, none is folded.
    pub max_findings: usize,
    /// Whether a watch reads registers even where that pauses each vCPU for a moment, as on Xen.
    pub may_pause: bool,
}

impl Default for CheckOptions {
    fn default() -> Self {
        Self {
            only: Vec::new(),
            skip: Vec::new(),
            allow: AllowList::default(),
            kernel: None,
            max_findings: 20,
            may_pause: false,
        }
    }
}

impl CheckOptions {
    /// Whether a check is among those chosen.
    pub fn includes(&self, check: CheckName) -> bool {
        (self.only.is_empty() || self.only.contains(&check)) && !self.skip.contains(&check)
    }
}
