use exoscope::Module;

use crate::args::Target;
use crate::failure::{Failure, Status};
use crate::output::table::Column::{Left, Right};
use crate::output::{Format, json};

pub fn run(target: &Target, format: Format) -> Result<Status, Failure> {
    let columns = [Left("NAME"), Right("SIZE"), Left("STATE"), Left("BASE")];
    super::on_guest(target, |guest| {
        super::print_listing(&guest.modules()?, format, json::module, &columns, cells)
    })
}

fn cells(module: &Module) -> Vec<String> {
    vec![
        module.name.to_string(),
        module.size.to_string(),
        module.state.to_string(),
        format!("{:#x}", module.base),
    ]
}
