//! Fetches every lab kernel and Xen, so that a failure to do so is one clear line and not a failed test.

use std::process::ExitCode;

use exoscope_lab::xen::Release;
use exoscope_lab::{Kernel, study};

fn main() -> ExitCode {
    let kernels = Kernel::ALL.into_iter().try_for_each(|kernel| kernel.fixtures().map(drop));
    match kernels.and_then(|()| Release::V4_17.fetch()).and_then(|()| study::xenalyze().map(drop)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
