use exoscope::Descriptor;
use serde_json::{Value, json};

use crate::args::Holders;
use crate::failure::{Failure, Status};
use crate::output::table::Column::{Left, Right};
use crate::output::units::{self, known};
use crate::output::{Format, json};

const O_PATH: u32 = 0o10000000;

pub fn run(args: &Holders, format: Format) -> Result<Status, Failure> {
    let columns = [
        Right("PID"),
        Left("NAME"),
        Right("FD"),
        Left("MODE"),
        Left("TYPE"),
        Right("INODE"),
        Left("PATH"),
    ];
    super::on_guest(&args.target, |guest| {
        super::print_listing(&guest.files(args.pid)?, format, as_json, &columns, cells)
    })
}

fn as_json(row: &Descriptor) -> Value {
    json!({
        "pid": row.pid,
        "name": json::text(&row.name),
        "fd": row.fd,
        "path": row.path.as_ref().map(json::text),
        "type": row.kind.map(|kind| kind.to_string()),
        "mode": mode(row),
        "flags": row.flags,
        "position": row.position,
        "device": row.device.map(units::device),
        "inode": row.inode,
    })
}

fn cells(row: &Descriptor) -> Vec<String> {
    vec![
        row.pid.to_string(),
        row.name.to_string(),
        row.fd.to_string(),
        mode(row).into(),
        known(row.kind),
        known(row.inode),
        known(row.path.as_ref()),
    ]
}

fn mode(row: &Descriptor) -> &'static str {
    if row.flags & O_PATH != 0 { "-" } else { ["r", "w", "rw", "-"][row.flags as usize % 4] }
}
