//! The options that `check` and `watch` share.

use std::path::{Path, PathBuf};

use clap::builder::{PossibleValuesParser, TypedValueParser};
use exoscope::{AllowList, CheckName, CheckOptions, KernelFile, Profile};
use exoscope_service::config::{Check, GuestSection, read_allow_list};

use crate::failure::Failure;
use crate::output::escaped;

#[derive(clap::Args)]
pub struct CheckArgs {
    /// Run only these checks
    #[arg(long, value_name = "CHECK,...", value_delimiter = ',', ignore_case = true, value_parser = check_name())]
    only: Vec<CheckName>,

    /// Leave out these checks
    #[arg(long, value_name = "CHECK,...", value_delimiter = ',', ignore_case = true, value_parser = check_name(), hide_possible_values = true)]
    skip: Vec<CheckName>,

    /// Accept the hooks and programs in this file: a check and a finding's identity on each line
    #[arg(long, value_name = "FILE")]
    allow: Vec<PathBuf>,

    /// Compare the kernel's code and constants with the file that the guest booted
    #[arg(long, value_name = "VMLINUZ")]
    kernel: Option<PathBuf>,

    /// Fold a check's findings into one past this many in a minute; 0 folds none [default: 20]
    #[arg(long, value_name = "N")]
    max_findings: Option<usize>,
}

#[derive(clap::Args)]
pub struct ProfileArg {
    /// Describe a kernel that has no BTF: by its vmlinux with DWARF, its BTF, or a Volatility symbol table
    #[arg(long, value_name = "FILE", value_hint = clap::ValueHint::FilePath)]
    pub profile: Option<PathBuf>,
}

impl ProfileArg {
    pub fn open(&self) -> Result<Option<Profile>, Failure> {
        let hint = "give the vmlinux from the kernel's debug package, its BTF, or its Volatility 3 symbol table";
        let open = |path: &PathBuf| {
            Profile::open(path)
                .map_err(|error| unusable("profile", path, escaped(&error.to_string()), hint))
        };
        self.profile.as_ref().map(open).transpose()
    }
}

fn check_name() -> impl TypedValueParser<Value = CheckName> {
    PossibleValuesParser::new(CheckName::ALL.iter().map(|check| check.as_str()))
        .try_map(|name| CheckName::from_name(&name).ok_or("it is no check's name"))
}

impl CheckArgs {
    pub fn options(&self) -> Result<CheckOptions, Failure> {
        let mut options = self.choice()?;
        for path in &self.allow {
            options.allow.merge(allow_list(path)?.1);
        }
        options.kernel = self.kernel.as_deref().map(kernel_file).transpose()?;
        options.max_findings = self.max_findings.unwrap_or(options.max_findings);
        Ok(options)
    }

    /// The same, as the service takes them.
    pub fn section(&self) -> Result<GuestSection, Failure> {
        self.choice()?;
        self.kernel.as_deref().map(kernel_file).transpose()?;
        let checks = |names: &[CheckName]| Some(names.iter().copied().map(Check).collect());
        Ok(GuestSection {
            only: checks(&self.only),
            skip: checks(&self.skip),
            allow: self
                .allow
                .iter()
                .map(|path| Ok(allow_list(path)?.0))
                .collect::<Result<_, Failure>>()?,
            kernel: self.kernel.clone(),
            max_findings: self.max_findings,
            ..GuestSection::default()
        })
    }

    fn choice(&self) -> Result<CheckOptions, Failure> {
        let mut options = CheckOptions::default();
        (options.only, options.skip) = (self.only.clone(), self.skip.clone());
        if !CheckName::ALL.iter().any(|&check| options.includes(check)) {
            return Err(Failure::new("--skip leaves no check to run", "skip fewer"));
        }
        Ok(options)
    }
}

fn unusable(what: &str, path: &Path, cause: impl std::fmt::Display, hint: &str) -> Failure {
    Failure::new(
        format!("cannot use the {what} \"{}\": {cause}", escaped(&path.to_string_lossy())),
        hint,
    )
}

fn allow_list(path: &Path) -> Result<(String, AllowList), Failure> {
    let hint = "give a UTF-8 text file with lines such as `preload /opt/lib/libknown.so`";
    read_allow_list(path).map_err(|cause| unusable("allow-list", path, cause, hint))
}

fn kernel_file(path: &Path) -> Result<KernelFile, Failure> {
    let hint = "give the guest's /boot/vmlinuz-RELEASE, from the distribution's package";
    KernelFile::open(path).map_err(|error| unusable("kernel file", path, error, hint))
}
