use exoscope::{Guest, Info, Origin};
use serde_json::{Value, json};

use crate::args::Target;
use crate::failure::{Failure, Status};
use crate::output::diagnostics::{self, BOLD};
use crate::output::units::{self, known};
use crate::output::{self, Format, escaped, json};

pub fn run(target: &Target, format: Format) -> Result<Status, Failure> {
    super::on_guest(target, |guest| {
        let info = guest.info()?;
        let checks: Vec<String> = info.checks.iter().map(ToString::to_string).collect();
        match format {
            Format::Json => json::print([as_json(guest, &info, &checks)])?,
            Format::Table => output::print(&as_lines(guest, &info, &checks))?,
        }
        for (check, reason) in &info.unavailable_checks {
            diagnostics::warning(&format!("{check} is not available: {reason}"));
        }
        Ok(Status::Success)
    })
}

fn as_json(guest: &Guest, info: &Info, checks: &[String]) -> Value {
    json!({
        "vm": guest.name(),
        "uuid": guest.uuid(),
        "source": info.source,
        "memory_bytes": info.memory_bytes,
        "kernel": info.release.as_ref().map(json::text),
        "banner": info.banner.as_ref().map(json::text),
        "hostname": info.hostname.as_ref().map(json::text),
        "found_by": info.found_by,
        "architecture": info.architecture.to_string(),
        "page_size": info.page_size,
        "paging_levels": info.paging_levels,
        "page_table": json::address(info.page_table),
        "kaslr_offset": info.kaslr_offset.map(json::address),
        "uptime_seconds": info.uptime.map(|uptime| uptime.as_secs_f64()),
        "boot_time": info.boot_time.map(json::time),
        "symbols": info.symbols,
        "types": info.types,
        "types_from": info.types_from.to_string(),
        "origins": Vec::from_iter(info.origins.iter().map(|origin| {
            json!({ "fact": origin.fact, "value": json::address(origin.value), "from": origin.from })
        })),
        "checks": checks,
    })
}

fn as_lines(guest: &Guest, info: &Info, checks: &[String]) -> String {
    let uuid = guest.uuid().map(|uuid| format!(" ({})", escaped(uuid))).unwrap_or_default();
    let totals = |fact| {
        let parts = info.origins.iter().filter(|origin| origin.fact == fact);
        Vec::from_iter(parts.map(|origin| format!("{} from {}", origin.value, origin.from)))
            .join(", ")
    };
    let lines = [
        ("Guest", format!("{}{uuid}", escaped(guest.name()))),
        ("Source", format!("{}, {}", info.source, units::bytes(info.memory_bytes))),
        ("Kernel", format!("{} (found by {})", known(info.release.as_ref()), info.found_by)),
        ("Banner", known(info.banner.as_ref())),
        ("Hostname", known(info.hostname.as_ref())),
        (
            "Paging",
            format!(
                "{}, {} levels, pages of {} KiB, tables at {:#x}",
                info.architecture,
                info.paging_levels,
                info.page_size >> 10,
                info.page_table
            ),
        ),
        ("KASLR offset", known(info.kaslr_offset.map(|offset| format!("{offset:#x}")))),
        (
            "Uptime",
            format!(
                "{}, since {}",
                known(info.uptime.map(units::duration)),
                units::to_the_second(info.boot_time)
            ),
        ),
        ("Symbols", totals("symbols")),
        ("Types", info.types.map_or("inferred".into(), |_| totals("types"))),
        ("Checks", checks.join(", ")),
    ];
    let worked_out =
        info.origins.iter().filter(|origin| !["symbols", "types"].contains(&&*origin.fact));
    let worked_out = worked_out.enumerate().map(|(index, Origin { fact, value, from, .. })| {
        (if index == 0 { "Worked out" } else { "" }, format!("{fact} at {value:#x}: {from}"))
    });
    lines
        .into_iter()
        .chain(worked_out)
        .map(|(label, value)| format!("{BOLD}{label:<12}{BOLD:#}  {value}\n"))
        .collect()
}
