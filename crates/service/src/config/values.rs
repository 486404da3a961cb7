//! The kinds of value that settings have. The command line reads its own in the same way.

use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use exoscope::CheckName;
use jiff::{Span, SpanRelativeTo};
use serde::Deserialize;
use wildmatch::WildMatch;

use crate::worker::find_user;

/// Sums of such times cannot overflow.
const LONGEST_TIME: Duration = Duration::from_secs(100 * 366 * 24 * 60 * 60);

/// A time with its unit.
pub fn duration(text: &str) -> Result<Duration, String> {
    // A bare number could mean seconds or milliseconds, unless it is zero.
    if text.parse() == Ok(0.0) {
        return Ok(Duration::ZERO);
    }
    let text = text.to_ascii_lowercase();
    let with_days = || text.parse::<Span>()?.to_duration(SpanRelativeTo::days_are_24_hours());
    let parsed = text.parse::<jiff::SignedDuration>().or_else(|_| with_days()).ok();
    (parsed.and_then(|signed| signed.try_into().ok()))
        .ok_or_else(|| "give a number and a unit, such as 50ms, 1.5s, 10m, 2h or 30d".into())
}

/// As in most tools for memory and files, each unit is 1024 of the last.
pub fn size(text: &str) -> Result<u64, &'static str> {
    let parsed = parse_size::Config::new().with_binary().parse_size(text.trim());
    parsed.map_err(|_| "give a number of bytes, or one with a unit, such as 64K, 10M or 1G")
}

macro_rules! from_text {
    ($($(#[$attribute:meta])* $name:ident($inner:ty) |$text:ident| $parse:expr;)*) => {$(
        $(#[$attribute])*
        #[derive(Clone, PartialEq, Deserialize)]
        #[serde(try_from = "String")]
        pub struct $name(pub $inner);

        impl TryFrom<String> for $name {
            type Error = String;

            fn try_from($text: String) -> Result<Self, String> {
                $parse.map(Self).map_err(Into::into)
            }
        }
    )*};
}

from_text! {
    /// A length of time.
    #[derive(Copy, Debug)]
    Time(Duration) |text| duration(&text).map(|time| time.min(LONGEST_TIME));

    /// The longest that a check may take to report.
    #[derive(Copy, Debug)]
    Delay(Duration) |text| duration(&text).and_then(|time| {
        let is_sane = (1..=24 * 60 * 60).contains(&time.as_secs());
        if is_sane { Ok(time) } else { Err("give a delay from 1s to 24h".into()) }
    });

    /// How long records stay. They are the sinks' spool too.
    #[derive(Copy, Debug)]
    Keep(Duration) |text| Time::try_from(text).and_then(|Time(time)| {
        if time.as_secs() >= 60 * 60 { Ok(time) } else { Err("give 1h or more, such as 30d".into()) }
    });

    /// How long a program may run.
    #[derive(Copy, Debug)]
    Timeout(Duration) |text| Time::try_from(text).and_then(|Time(time)| {
        if time.is_zero() { Err("give a time above 0, such as 60s".into()) } else { Ok(time) }
    });

    /// How much room records may take.
    #[derive(Copy, Debug)]
    HistorySize(u64) |text| size(&text).and_then(|bytes| {
        if bytes >= 1 << 20 { Ok(bytes) } else { Err("give 1M or more") }
    });

    /// A user whom workers can become.
    #[derive(Debug)]
    User(String) |text| find_user(Some(&text)).map(|_| text);

    /// A number of bytes.
    #[derive(Copy, Debug)]
    Size(u64) |text| size(&text);

    /// A share of one processor core, or no limit.
    #[derive(Copy, Debug)]
    Budget(Option<f64>) |text| {
        let percent = text.trim().strip_suffix('%').and_then(|number| number.trim().parse().ok());
        match percent.filter(|percent| (0.1..=100_000.0).contains(percent)) {
            Some(percent) => Ok(Some(percent / 100.0)),
            None if text.eq_ignore_ascii_case("none") => Ok(None),
            None => Err(r#"give a share of one core from "0.1%" up, such as "5%" or "150%", or "none""#),
        }
    };

    /// Where to listen, if anywhere.
    #[derive(Copy, Debug)]
    Listen(Option<SocketAddr>) |text| match text.parse() {
        Ok(address) => Ok(Some(address)),
        Err(_) if text.eq_ignore_ascii_case("off") => Ok(None),
        Err(_) => Err(r#"give an address and a port, such as "127.0.0.1:9641", or "off""#),
    };

    /// A check's name.
    #[derive(Copy, Debug)]
    Check(CheckName) |text| CheckName::from_name(&text).ok_or_else(|| unknown_check(&text, &[]));

    /// A check's name, or `default`.
    #[derive(Copy, Debug, Eq, Hash)]
    DelayKey(Option<CheckName>) |text| match CheckName::from_name(&text) {
        None if text != "default" => Err(unknown_check(&text, &["default"])),
        check => Ok(check),
    };

    /// A name that is safe in a log line, a subject and a label.
    #[derive(Debug)]
    Name(String) |text| {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
        let is_name = text.len() <= 255 && text.split('.').all(|part| !part.is_empty());
        Some(text).filter(|text| is_name && text.bytes().all(is_plain)).ok_or("give a name of letters, digits, -, _ and .")
    };

    /// Text that no message may quote.
    Secret(String) |text| Ok::<_, String>(text);
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(secret)")
    }
}

/// Patterns with `*` and `?`, of which any may match.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(untagged, expecting = "expected a pattern, or a list of patterns")]
pub enum Patterns {
    /// Just this.
    One(String),
    /// Any of these.
    Many(Vec<String>),
}

impl Default for Patterns {
    fn default() -> Self {
        Self::One("*".into())
    }
}

/// What a pattern may match.
pub(crate) struct Names {
    pub name: String,
    /// Its UUID and its hypervisor's number. These match only whole, or `db*` would take in any guest by chance.
    pub ids: Vec<String>,
}

impl Patterns {
    pub(crate) fn match_any(&self, Names { name, ids }: &Names) -> bool {
        let patterns = match self {
            Self::One(pattern) => std::slice::from_ref(pattern),
            Self::Many(patterns) => patterns,
        };
        patterns.iter().any(|pattern| {
            WildMatch::new(pattern).matches(name)
                || ids.iter().any(|id| id.eq_ignore_ascii_case(pattern))
        })
    }
}

fn unknown_check(word: &str, others: &[&str]) -> String {
    let names = CheckName::ALL.iter().map(|check| check.as_str()).chain(others.iter().copied());
    format!("unknown check `{word}`{}", suggestion(word, &Vec::from_iter(names)))
}

/// What follows the name of something unknown.
pub(super) fn suggestion(word: &str, known: &[&str]) -> String {
    let word = word.to_ascii_lowercase();
    let likeness = known.iter().map(|name| (strsim::jaro(&word, name), name));
    match likeness.max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((likeness, name)) if likeness > 0.75 => format!("; did you mean `{name}`?"),
        _ => format!("; the choices here are {}", known.join(", ")),
    }
}
