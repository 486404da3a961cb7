//! Fetches all that `make test` needs, so that a failure to do so is one clear line and not a failed test.

use std::process::ExitCode;

use exoscope_lab::xen::Release;
use exoscope_lab::{Clamd, Kernel, QemuBuild, ooh, servers, study};

fn fetch() -> anyhow::Result<()> {
    Kernel::ALL.into_iter().try_for_each(|kernel| kernel.fixtures().map(drop))?;
    [Kernel::ARM64_6_12, Kernel::I386_PAE]
        .into_iter()
        .try_for_each(|kernel| kernel.files().map(drop))?;
    Release::V4_17.fetch()?;
    study::xenalyze()?;
    QemuBuild::Newest.files()?;
    Kernel::V6_12.drivers()?;
    servers::files()?;
    ooh::fetch()?;
    Clamd::files().map(drop)
}

fn main() -> ExitCode {
    match fetch() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
