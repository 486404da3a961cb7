use exoscope::Mapping;
use serde_json::{Value, json};

use crate::args::Holders;
use crate::failure::{Failure, Status};
use crate::output::table::Column::{Left, Right};
use crate::output::{Format, json, units};

pub fn run(args: &Holders, format: Format) -> Result<Status, Failure> {
    let columns = [
        Right("PID"),
        Left("NAME"),
        Right("START"),
        Right("END"),
        Left("PERM"),
        Right("OFFSET"),
        Right("INODE"),
        Left("PATH"),
    ];
    super::on_guest(&args.target, |guest| {
        super::print_listing(&guest.maps(args.pid)?, format, as_json, &columns, cells)
    })
}

fn as_json(row: &Mapping) -> Value {
    json!({
        "pid": row.pid,
        "name": json::text(&row.name),
        "start": json::address(row.start),
        "end": json::address(row.end),
        "permissions": permissions(row),
        "offset": row.offset,
        "device": units::device(row.device),
        "inode": row.inode,
        "path": row.path.as_ref().map(json::text),
    })
}

fn cells(row: &Mapping) -> Vec<String> {
    vec![
        row.pid.to_string(),
        row.name.to_string(),
        format!("{:#x}", row.start),
        format!("{:#x}", row.end),
        permissions(row),
        format!("{:#x}", row.offset),
        row.inode.to_string(),
        units::known(row.path.as_ref()),
    ]
}

fn permissions(row: &Mapping) -> String {
    let letters =
        [(row.readable, "-r"), (row.writable, "-w"), (row.executable, "-x"), (row.shared, "ps")];
    letters.iter().map(|&(is_set, pair)| char::from(pair.as_bytes()[usize::from(is_set)])).collect()
}
