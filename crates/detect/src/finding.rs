//! What a check reports.

use std::fmt;

use exoscope_linux::{GuestText, Kernel};
use exoscope_memory::VirtAddr;
use sha2::{Digest, Sha256};

use crate::CheckName;

/// How urgent a finding is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Severity {
    /// Unusual, and often harmless.
    Low,
    /// Worth a look.
    Medium,
    /// Probably an intrusion.
    High,
    /// Something has subverted the kernel.
    Critical,
}

impl fmt::Display for Severity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Low => "low",
            Self::Medium => "medium",
            Self::High => "high",
            Self::Critical => "critical",
        })
    }
}

/// One value of a finding's evidence.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fact {
    /// A count or an id.
    Number(u64),
    /// An address in the guest.
    Address(u64),
    /// Text, which the guest may have chosen.
    Text(GuestText),
}

/// A condition that should not hold in a healthy guest.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finding {
    /// The same for the same condition, for as long as the guest does not reboot.
    pub id: String,
    /// The check that found it.
    pub check: CheckName,
    /// How urgent it is.
    pub severity: Severity,
    /// Its technique in MITRE ATT&CK.
    pub technique: &'static str,
    /// What is wrong with which object. Text from the guest is escaped in it.
    pub summary: String,
    /// What was seen. Text from the guest is escaped in it.
    pub evidence: String,
    /// The same evidence as named values, for programs.
    pub facts: Vec<(&'static str, Fact)>,
}

impl Finding {
    /// A finding of the check's usual severity. `object` tells it from the check's other findings.
    pub(crate) fn new(
        kernel: &Kernel,
        check: CheckName,
        object: impl fmt::Display,
        summary: String,
        evidence: String,
    ) -> Self {
        Self::in_boot(kernel.boot_identity(), check, object, summary, evidence)
    }

    pub(crate) fn in_boot(
        [first, second]: [u64; 2],
        check: CheckName,
        object: impl fmt::Display,
        summary: String,
        evidence: String,
    ) -> Self {
        let id = Self::id_of(format_args!("{first} {second} {check} {object}"));
        let (severity, technique) = check.meaning();
        Self { id, check, severity, technique, summary, evidence, facts: Vec::new() }
    }

    pub(crate) fn id_of(condition: fmt::Arguments<'_>) -> String {
        let digest = Sha256::digest(condition.to_string());
        hex::encode(&digest[..8])
    }

    /// One of its facts, by name.
    pub fn fact(&self, name: &str) -> Option<&Fact> {
        self.facts.iter().find(|fact| fact.0 == name).map(|fact| &fact.1)
    }

    /// How many conditions it stands for. A fold stands for many.
    pub(crate) fn count(&self) -> u64 {
        if let Some(&Fact::Number(count)) = self.fact("count") { count } else { 1 }
    }

    /// The identity by which an [`AllowList`](crate::AllowList) accepts it, if it has one.
    pub fn allow_as(&self) -> Option<String> {
        let Some(Fact::Text(identity)) = self.fact("identity") else { return None };
        Some(identity.to_string_lossy().into())
    }

    pub(crate) fn severity(self, severity: Severity) -> Self {
        Self { severity, ..self }
    }

    /// Lets an allow-list accept it, by one line that is the same in every boot and every guest.
    pub(crate) fn identity(self, identity: impl fmt::Display) -> Self {
        // A list's lines are trimmed, so a space at either end is spelled out.
        const SPACE: &str = r"\u{20}";
        let mut text = identity.to_string();
        if text.ends_with(' ') {
            text.replace_range(text.len() - 1.., SPACE);
        }
        if text.starts_with(' ') {
            text.replace_range(..1, SPACE);
        }
        self.text("identity", text.as_str())
    }

    pub(crate) fn number(mut self, name: &'static str, value: impl Into<u64>) -> Self {
        self.facts.push((name, Fact::Number(value.into())));
        self
    }

    pub(crate) fn address(mut self, name: &'static str, value: VirtAddr) -> Self {
        self.facts.push((name, Fact::Address(value.0)));
        self
    }

    pub(crate) fn text(mut self, name: &'static str, value: impl Into<GuestText>) -> Self {
        self.facts.push((name, Fact::Text(value.into())));
        self
    }
}
