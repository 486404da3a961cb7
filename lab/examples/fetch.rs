//! Fetches every lab kernel, so that a failure to do so is one clear line and not a failed test.

use std::process::ExitCode;

use exoscope_lab::Kernel;

fn main() -> ExitCode {
    match Kernel::ALL.into_iter().try_for_each(|kernel| kernel.files().map(drop)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
