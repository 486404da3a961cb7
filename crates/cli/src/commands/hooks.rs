use exoscope::Hook;

use crate::args::Target;
use crate::failure::{Failure, Status};
use crate::output::table::Column::Left;
use crate::output::{Format, diagnostics, json, table};

pub fn run(target: &Target, format: Format) -> Result<Status, Failure> {
    super::on_guest(target, |guest| {
        let listing = guest.hooks()?;
        if format == Format::Json {
            json::print(listing.rows.iter().map(json::hook))?;
        } else {
            let cells = |hook: &Hook| {
                let effect = if hook.redirects { "redirects" } else { "observes" };
                vec![
                    hook.mechanism.to_string(),
                    hook.site.to_string(),
                    effect.into(),
                    hook.owner.to_string(),
                    hook.handler.to_string(),
                ]
            };
            table::print(
                &["MECHANISM", "SITE", "EFFECT", "OWNER", "HANDLER"].map(Left),
                &listing.rows.iter().map(cells).collect::<Vec<_>>(),
            )?;
        }
        diagnostics::warnings(&listing.warnings);
        Ok(Status::Success)
    })
}
