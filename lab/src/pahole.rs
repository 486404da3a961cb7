//! Structure layouts, as `pahole` reads them from the kernel's file.

use std::collections::BTreeMap;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use regex_lite::Regex;

use crate::KernelFiles;
use crate::host::output;

/// The members of one structure, those of its anonymous parts included.
#[derive(Debug)]
pub struct Layout {
    /// The offset and size of each member that is no bit field.
    pub members: BTreeMap<String, (u64, u64)>,
}

impl Layout {
    /// The offset of a member.
    pub fn offset(&self, member: &str) -> Result<u64> {
        Ok(self.members.get(member).with_context(|| format!("pahole shows no {member}"))?.0)
    }
}

impl KernelFiles {
    /// Asks `pahole` for a structure.
    pub fn layout(&self, structure: &str) -> Result<Layout> {
        let text = self.pahole(structure)?;
        let member = Regex::new(
            r"(\w+)(?:\[\d*\]|\)\(.*\))*(?: __attribute__\S+)*; +/\* +(\d+) +(\d+) \*/",
        )?;
        // The members of a nested structure count only if it turns out to have no name.
        let mut scopes = vec![BTreeMap::new()];
        for line in text.lines().skip(1).map(str::trim) {
            if line.ends_with('{') {
                scopes.push(BTreeMap::new());
                continue;
            }
            let mut inner = BTreeMap::new();
            if line.starts_with('}') && scopes.len() > 1 {
                inner = scopes.pop().unwrap_or_default();
            }
            if let Some(found) = member.captures(line) {
                inner =
                    BTreeMap::from([(found[1].to_owned(), (found[2].parse()?, found[3].parse()?))]);
            }
            scopes.last_mut().context("unbalanced braces")?.extend(inner);
        }
        let members = scopes.swap_remove(0);
        ensure!(!members.is_empty(), "pahole knows no struct {structure}");
        Ok(Layout { members })
    }

    /// How many bits of a structure come before a member that is one bit.
    pub fn bit(&self, structure: &str, member: &str) -> Result<u64> {
        let text = self.pahole(structure)?;
        let found = Regex::new(&format!(r" {member}:1; +/\* +(\d+): *(\d+) "))?.captures(&text);
        let found = found.with_context(|| format!("pahole shows no bit {member}"))?;
        Ok(8 * found[1].parse::<u64>()? + found[2].parse::<u64>()?)
    }

    fn pahole(&self, structure: &str) -> Result<String> {
        output(Command::new("pahole").args(["-F", "btf", "-C", structure]).arg(&self.vmlinux))
    }
}
