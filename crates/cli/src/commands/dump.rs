use crate::failure::{Failure, Status};
use crate::output::Format;

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: &Args, _: Format) -> Result<Status, Failure> {
    Err(Failure::new("not written yet", "use a later build"))
}
