use exoscope_service::Query;
use jiff::civil::{DateTime, Time};
use jiff::{SignedDuration, Timestamp, ZonedDateTime};

use super::config::ConfigArg;
use crate::args;
use crate::failure::{Failure, Status};
use crate::output::{self, Format, diagnostics, record};

/// Lines are written in pieces of this size.
const BATCH: usize = 64 << 10;

#[derive(clap::Args)]
pub struct Args {
    /// A guest's name or UUID [default: every guest, and the service itself]
    name: Option<String>,

    /// From this time: an age such as 12h, "yesterday", 22:00, 2026-12-24, "2026-12-24 22:00" or RFC 3339
    #[arg(long, value_name = "TIME", value_parser = time)]
    since: Option<Timestamp>,

    /// Up to this time; a time of day is the first after --since
    #[arg(long, value_name = "TIME", value_parser = |text: &str| time(text).map(|_| text.to_owned()))]
    until: Option<String>,

    /// Only findings, and their ends
    #[arg(long)]
    findings: bool,

    #[command(flatten)]
    config: ConfigArg,
}

pub fn run(args: &Args, format: Format) -> Result<Status, Failure> {
    let now = ZonedDateTime::now();
    let until = args.until.as_deref().and_then(|text| end_of_span(&now, args.since, text));
    if args.since.zip(until).is_some_and(|(since, until)| since > until) {
        return Err(Failure::new("--since is later than --until", "give each its date"));
    }
    let state = args.config.load_or_default()?.state.unwrap_or_default();
    let query =
        Query { guest: args.name.clone(), since: args.since, until, findings_only: args.findings };
    let (mut lines, mut written, mut is_empty) = (String::new(), Ok(()), true);
    exoscope_service::history(&state, &query, |record| {
        is_empty = false;
        lines += &record::of_service(&record, format);
        if lines.len() >= BATCH {
            written = output::print(&std::mem::take(&mut lines));
        }
        written.is_ok()
    })?;
    written.and_then(|()| output::print(&lines))?;
    if is_empty {
        diagnostics::note("The history has no such records. Names are case-sensitive.");
    }
    Ok(Status::Success)
}

fn time(text: &str) -> Result<Timestamp, &'static str> {
    time_before(&ZonedDateTime::now(), text).ok_or(
        r#"give an age such as 12h or 7d, "yesterday", 22:00, 2026-12-24, "2026-12-24 22:00" or RFC 3339"#,
    )
}

fn end_of_span(now: &ZonedDateTime, since: Option<Timestamp>, text: &str) -> Option<Timestamp> {
    let is_clock = text.trim().bytes().all(|byte| byte.is_ascii_digit() || byte == b':');
    let day_after = since
        .filter(|_| is_clock)
        .and_then(|since| since.checked_add(SignedDuration::from_hours(24)).ok());
    time_before(
        &day_after.map_or(now.clone(), |time| time.to_zoned_datetime(now.time_zone().clone())),
        text,
    )
}

/// A time with no zone is local, and one with no date is the last that was so.
fn time_before(now: &ZonedDateTime, text: &str) -> Option<Timestamp> {
    let text = text.trim().to_ascii_lowercase();
    let (today, local) = (now.date(), |time: DateTime| now.time_zone().to_timestamp(time).ok());
    let on_day = |day: jiff::civil::Date, clock: &str| match clock.trim() {
        "" => local(day.into()),
        clock => local(day.to_datetime(clock.parse().ok()?)),
    };
    if let Some(clock) = text.strip_prefix("yesterday") {
        on_day(today.yesterday().ok()?, clock)
    } else if let Some(clock) = text.strip_prefix("today") {
        on_day(today, clock)
    } else if let Ok(exact) = text.parse() {
        Some(exact)
    } else if let Ok(time) = text.parse() {
        local(time)
    } else if let Some(clock) = text.parse::<Time>().ok().filter(|_| text.contains(':')) {
        on_day(if clock <= now.time() { today } else { today.yesterday().ok()? }, &text)
    } else {
        now.timestamp().checked_sub(args::duration(text.trim_end_matches(" ago")).ok()?).ok()
    }
}

#[cfg(test)]
mod tests {
    use jiff::tz::{TimeZone, offset};

    use super::*;

    #[test]
    fn each_way_to_say_last_night_is_understood() {
        let now = "2026-12-25T07:00:00Z"
            .parse::<Timestamp>()
            .unwrap()
            .to_zoned_datetime(TimeZone::fixed(offset(2)));
        for text in [
            "11h",
            "11 hours ago",
            "22:00",
            "Yesterday 22:00",
            "2026-12-24 22:00",
            "2026-12-24T20:00:00Z",
        ] {
            assert_eq!(time_before(&now, text), "2026-12-24T20:00:00Z".parse().ok(), "{text}");
        }
        for text in ["today", "2026-12-25", "00:00", "9h"] {
            assert_eq!(time_before(&now, text), "2026-12-24T22:00:00Z".parse().ok(), "{text}");
        }
        assert_eq!(
            end_of_span(&now, time_before(&now, "22:00"), "10:00"),
            "2026-12-25T08:00:00Z".parse().ok()
        );
        assert_eq!(time_before(&now, "2d"), "2026-12-23T07:00:00Z".parse().ok());
        assert_eq!(
            ["12", "", "last night", "25:00"].map(|text| time_before(&now, text)),
            [None; 4]
        );
    }
}
