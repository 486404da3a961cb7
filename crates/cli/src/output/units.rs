//! Sizes and times for people.

use std::fmt::Display;
use std::time::{Duration, SystemTime};

use jiff::{SignedDuration, Timestamp};

/// A value, or `?` if it could not be read.
pub fn known(value: Option<impl Display>) -> String {
    value.map_or("?".into(), |value| value.to_string())
}

/// Nothing if a guest's clock is beyond the year 9999.
pub fn timestamp(time: SystemTime) -> Option<Timestamp> {
    time.try_into().ok()
}

pub fn to_the_second(time: Option<SystemTime>) -> String {
    known(time.and_then(timestamp).map(|time| format!("{time:.0}")))
}

pub fn duration(duration: Duration) -> String {
    format!("{:#}", SignedDuration::from_secs(duration.as_secs() as i64))
}

pub fn bytes(bytes: u64) -> String {
    match bytes.checked_ilog(1024).unwrap_or(0).min(4) {
        0 => bytes.to_string(),
        power => format!(
            "{:.1}{}",
            bytes as f64 / 1024_f64.powi(power as i32),
            ["K", "M", "G", "T"][power as usize - 1]
        ),
    }
}

/// A device's major and minor number, as `/proc/PID/maps` has them.
pub fn device((major, minor): (u32, u32)) -> String {
    format!("{major:02x}:{minor:02x}")
}
