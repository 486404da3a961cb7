use std::time::SystemTime;

use exoscope::{GuestText, LogRecord};
use serde_json::{Value, json};

use crate::args::Target;
use crate::failure::{Failure, Status};
use crate::output::{self, Format, json};

/// A log may have millions of messages, which need not all be formatted at once.
const BATCH: usize = 1024;

pub fn run(target: &Target, format: Format) -> Result<Status, Failure> {
    super::on_guest(target, |guest| {
        let listing = guest.log()?;
        let booted = if format == Format::Json { guest.boot_time()? } else { None };
        for records in listing.rows.chunks(BATCH) {
            match format {
                Format::Json => json::print(records.iter().map(|record| as_json(record, booted)))?,
                Format::Table => output::print(&records.iter().map(as_lines).collect::<String>())?,
            }
        }
        Ok(super::warn_of_gaps(&listing.warnings))
    })
}

fn as_json(record: &LogRecord, booted: Option<SystemTime>) -> Value {
    json!({
        "sequence": record.sequence,
        "seconds": record.logged_after.as_secs_f64(),
        "time": booted.and_then(|booted| booted.checked_add(record.logged_after)).map(json::time),
        "level": record.level,
        "facility": record.facility,
        "message": json::text(&record.text),
    })
}

/// Each line has the time, as from the kernel, so that no message can pose as a later one.
fn as_lines(record: &LogRecord) -> String {
    let (seconds, micros) = (record.logged_after.as_secs(), record.logged_after.subsec_micros());
    let lines = record.text.as_bytes().split(|&byte| byte == b'\n');
    lines.map(|line| format!("[{seconds:5}.{micros:06}] {}\n", GuestText::from(line))).collect()
}
