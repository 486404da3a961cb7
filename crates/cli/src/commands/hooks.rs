use exoscope::Hook;

use crate::args::Target;
use crate::failure::{Failure, Status};
use crate::output::table::Column::Left;
use crate::output::{Format, json};

pub fn run(target: &Target, format: Format) -> Result<Status, Failure> {
    let columns = ["MECHANISM", "SITE", "EFFECT", "OWNER", "HANDLER"].map(Left);
    super::on_guest(target, |guest| {
        super::print_listing(&guest.hooks()?, format, json::hook, &columns, cells)
    })
}

fn cells(hook: &Hook) -> Vec<String> {
    let effect = if hook.redirects { "redirects" } else { "observes" };
    vec![
        hook.mechanism.to_string(),
        hook.site.to_string(),
        effect.into(),
        hook.owner.to_string(),
        hook.handler.to_string(),
    ]
}
