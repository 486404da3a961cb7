use exoscope::Module;

use crate::args::Target;
use crate::failure::{Failure, Status};
use crate::output::table::Column::{Left, Right};
use crate::output::{Format, diagnostics, json, table};

pub fn run(target: &Target, format: Format) -> Result<Status, Failure> {
    super::on_guest(target, |guest| {
        let listing = guest.modules()?;
        if format == Format::Json {
            json::print(listing.rows.iter().map(json::module))?;
        } else {
            let cells = |module: &Module| {
                vec![
                    module.name.to_string(),
                    module.size.to_string(),
                    module.state.to_string(),
                    format!("{:#x}", module.base),
                ]
            };
            table::print(
                &[Left("NAME"), Right("SIZE"), Left("STATE"), Left("BASE")],
                &listing.rows.iter().map(cells).collect::<Vec<_>>(),
            )?;
        }
        diagnostics::warnings(&listing.warnings);
        Ok(Status::Success)
    })
}
