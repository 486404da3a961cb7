use crate::args::Target;
use crate::failure::{Failure, Status};
use crate::output::Format;

pub fn run(_: &Target, _: Format) -> Result<Status, Failure> {
    Err(Failure::new("not written yet", "use a later build"))
}
