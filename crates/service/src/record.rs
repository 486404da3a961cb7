//! One thing that has happened, as sinks and the history get it.

use std::fmt::Write;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// What parts the lines of a record that has several.
const NEXT_LINE: &str = "\n    ";
/// The fields that the supervisor makes, and that are short.
const NEVER_CUT: [&str; 4] = ["kind", "time", "record_id", "truncated"];
/// These say what a record is about, and are cut last, unless they are longer than any real one.
const CUT_LAST: [&str; 6] = ["host", "vm", "uuid", "id", "check", "severity"];
const LONGEST_NAME: usize = 255;

/// How much a kind of record matters. A sink takes one class, and those above.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Class {
    /// A process has started or ended.
    All = 0,
    /// Any other event.
    #[default]
    Notices = 1,
    /// A finding, or its end.
    Findings = 2,
}

/// A finding's severity.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum Level {
    #[default]
    Low = 0,
    Medium = 1,
    High = 2,
    Critical = 3,
}

impl Level {
    /// All of them, the least first.
    pub const ALL: [Self; 4] = [Self::Low, Self::Medium, Self::High, Self::Critical];

    /// Its name in records.
    pub fn as_str(self) -> &'static str {
        ["low", "medium", "high", "critical"][self as usize]
    }
}

/// An event in both of its forms.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    /// Its JSON.
    pub fields: Map<String, Value>,
    /// What a table shows after its kind. It is safe for a terminal.
    pub words: String,
}

/// The guest that a record is about.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Subject {
    pub name: String,
    pub uuid: Option<String>,
}

impl Record {
    /// One of now. No field in `more` can replace those that say when and where.
    pub(crate) fn new(
        kind: &str,
        host: &str,
        guest: Option<&Subject>,
        more: Value,
        words: &str,
    ) -> Self {
        let mut fields = Map::new();
        fields.insert("kind".into(), kind.into());
        fields.insert("time".into(), format!("{:.3}", Timestamp::now()).into());
        fields.insert("host".into(), host.into());
        fields.insert("vm".into(), guest.map(|guest| guest.name.as_str()).into());
        fields.extend(guest.and_then(|guest| Some(("uuid".into(), guest.uuid.as_deref()?.into()))));
        if let Value::Object(more) = more {
            for (name, value) in more.into_iter().filter(|(name, _)| name != "uuid") {
                fields.entry(name).or_insert(value);
            }
        }
        fields.insert("record_id".into(), format!("{:032x}", fastrand::u128(..)).into());
        Self { fields, words: Vec::from_iter(words.split(NEXT_LINE).map(tame)).join(NEXT_LINE) }
    }

    /// A field that is text, or else nothing. It is not safe for a terminal.
    pub fn text(&self, name: &str) -> &str {
        self.fields.get(name).and_then(Value::as_str).unwrap_or_default()
    }

    /// What sort of event it is.
    pub fn kind(&self) -> &str {
        self.text("kind")
    }

    /// How much it matters.
    pub fn class(&self) -> Class {
        match self.kind() {
            "process-start" | "process-exit" => Class::All,
            "finding" | "cleared" => Class::Findings,
            _ => Class::Notices,
        }
    }

    /// The severity of a finding, or of the one that has ended.
    pub fn level(&self) -> Option<Level> {
        let level = Level::ALL.into_iter().find(|level| level.as_str() == self.text("severity"));
        level.filter(|_| self.class() == Class::Findings)
    }

    /// Its JSON, on one line with no end.
    pub fn json(&self) -> String {
        json_line(&self.fields)
    }

    /// Cuts its longest texts until its JSON fits, and then says so in a field.
    pub(crate) fn shorten(&mut self, limit: usize) {
        self.words.truncate(self.words.floor_char_boundary(limit));
        while self.json().len() > limit {
            self.fields.insert("truncated".into(), true.into());
            let cuttable =
                self.fields.iter_mut().filter(|(name, _)| !NEVER_CUT.contains(&name.as_str()));
            let rank = |(name, value): &(&String, &mut Value)| {
                let is_name = CUT_LAST.contains(&name.as_str())
                    && value.as_str().is_none_or(|text| text.len() <= LONGEST_NAME);
                (!is_name, name.len() + json_line(value).len())
            };
            let Some((name, longest)) = cuttable.max_by_key(rank) else { return };
            match longest {
                Value::String(text) if text.len() > name.len() => {
                    text.truncate(text.floor_char_boundary(text.len() * 3 / 4));
                }
                _ => {
                    let name = name.clone();
                    self.fields.shift_remove(&name);
                }
            }
        }
    }
}

/// JSON allows C1 controls and bidirectional marks in a string as they are, but a terminal obeys
/// them. So all that is not printable ASCII is escaped.
pub fn json_line(row: &impl Serialize) -> String {
    let mut line = String::new();
    for character in serde_json::to_string(row).unwrap_or_default().chars() {
        if character < '\x7f' {
            line.push(character);
        } else {
            for unit in character.encode_utf16(&mut [0; 2]) {
                let _ = write!(line, "\\u{unit:04x}");
            }
        }
    }
    line
}

/// Text that should be one harmless line already, made certain to be. It escapes nothing twice.
pub fn tame(text: &str) -> String {
    let mut line = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '"' | '\'' | '\\' => line.push(character),
            _ => line.extend(character.escape_debug()),
        }
    }
    line
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    #[test]
    fn a_worker_cannot_say_where_or_when() {
        let forged = json!({"kind": "x", "host": "x", "vm": "x", "uuid": "x", "time": "x", "record_id": "x"});
        let guest = Subject { name: "web".into(), uuid: None };
        let record = Record::new("paused", "hv", Some(&guest), forged, "a\nb\x1b\n    c");
        assert!(!record.json().contains("\"x\""), "{record:?}");
        assert_eq!(record.words, "a\\nb\\u{1b}\n    c");
    }

    #[test]
    fn padding_does_not_get_a_guests_name_cut() {
        let padding = Value::from_iter((0..200).map(|number| (number.to_string(), 0)));
        let guest = Subject { name: "web-1-of-somebody-else".into(), uuid: None };
        let mut record = Record::new("paused", "hv", Some(&guest), padding, "");
        record.shorten(480);
        assert_eq!(
            (record.text("vm"), record.fields.get("truncated")),
            (&*guest.name, Some(&json!(true)))
        );
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_record_is_cut_to_fit_and_stays_one_line_of_json(texts: [String; 3], times in 1..300_usize) {
            let [name, summary, evidence] = texts.map(|text| text.repeat(times));
            let more = json!({"id": "a7203eae2b04b7ff", "summary": summary, "evidence": evidence});
            let whole = Record::new("finding", "hv", Some(&Subject { name, uuid: None }), more, "");
            let mut cut = whole.clone();
            cut.shorten(480);
            let line = cut.json();
            prop_assert!(line.len() <= 480 && line.bytes().all(|byte| (b' '..=b'~').contains(&byte)));
            let read: Value = serde_json::from_str(&line).unwrap();
            prop_assert_eq!(&read["record_id"], &whole.fields["record_id"]);
            prop_assert_eq!(read["truncated"] == true, cut != whole);
        }
    }
}
