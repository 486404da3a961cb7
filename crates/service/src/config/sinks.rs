//! Where records go.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;

use serde::Deserialize;
use toml::Spanned;

use super::values::{Name, Secret, Size, suggestion};
use crate::{Class, Level};

/// A sink, of any kind.
#[derive(Clone, Debug, PartialEq)]
pub struct Sink {
    /// What its place in the spool is kept under.
    pub name: String,
    pub(crate) filter: Filter,
    /// Its kind, and that kind's settings.
    pub destination: Destination,
}

/// Which records a sink takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Filter {
    pub class: Class,
    pub level: Level,
}

impl Filter {
    pub fn takes(self, class: Class, level: Option<Level>) -> bool {
        class >= self.class && level.is_none_or(|level| level >= self.level)
    }
}

macro_rules! kinds {
    ($($key:ident $kind:ident { $($(#[$attribute:meta])* $field:ident: $type:ty,)* })*) => {
        /// The settings of each kind of sink.
        #[derive(Clone, Debug, PartialEq)]
        #[allow(missing_docs)]
        pub enum Destination {
            $($kind($kind),)*
        }

        #[derive(Clone, Debug, Default, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub(super) struct Sinks {
            $($key: Vec<Spanned<$kind>>,)*
        }

        impl Sinks {
            /// Each, with its place in the file.
            pub fn all(&self) -> Vec<(Range<usize>, Sink)> {
                let mut all = Vec::new();
                $(all.extend(self.$key.iter().map(|section| {
                    let own = section.get_ref();
                    let name = own.name.as_ref().map_or(stringify!($key), |name| &name.0).to_owned();
                    let filter = Filter { class: own.records, level: own.severity };
                    (section.span(), Sink { name, filter, destination: Destination::$kind(own.clone()) })
                }));)*
                all
            }
        }

        $(
            #[derive(Clone, Debug, PartialEq, Deserialize)]
            #[serde(deny_unknown_fields)]
            pub struct $kind {
                name: Option<Name>,
                #[serde(default)]
                records: Class,
                #[serde(default)]
                severity: Level,
                $($(#[$attribute])* pub(crate) $field: $type,)*
            }
        )*
    };
}

kinds! {
    jsonl JsonLines {
        path: PathBuf,
    }
    syslog Syslog {
        address: SyslogAddress,
        #[serde(default)]
        facility: Facility,
        max_size: Option<Size>,
    }
    webhook Webhook {
        url: Secret,
        #[serde(default)]
        headers: BTreeMap<String, Secret>,
        ca: Option<PathBuf>,
    }
    nats Nats {
        servers: Vec<Secret>,
        subject: Option<Name>,
        stream: Option<Name>,
        token: Option<Secret>,
        user: Option<String>,
        password: Option<Secret>,
        credentials: Option<PathBuf>,
        ca: Option<PathBuf>,
        certificate: Option<PathBuf>,
        key: Option<PathBuf>,
        top: Option<bool>,
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub(crate) enum SyslogAddress {
    Tcp(String),
    Udp(String),
    Unix(PathBuf),
}

impl TryFrom<String> for SyslogAddress {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let has_port = |place: &str| {
            place.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok())
        };
        match text.split_once("://").map(|(scheme, place)| (scheme.to_ascii_lowercase(), place)) {
            Some((scheme, place)) if scheme == "tcp" && has_port(place) => {
                Ok(Self::Tcp(place.into()))
            }
            Some((scheme, place)) if scheme == "udp" && has_port(place) => {
                Ok(Self::Udp(place.into()))
            }
            None if text.starts_with('/') => Ok(Self::Unix(text.into())),
            _ => Err("give tcp://HOST:PORT, udp://HOST:PORT, or the path of a socket"),
        }
    }
}

/// Its number in RFC 5424.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Facility(pub u8);

const DAEMON: u8 = 3;
const FACILITIES: [(&str, u8); 12] = [
    ("user", 1),
    ("daemon", DAEMON),
    ("auth", 4),
    ("authpriv", 10),
    ("local0", 16),
    ("local1", 17),
    ("local2", 18),
    ("local3", 19),
    ("local4", 20),
    ("local5", 21),
    ("local6", 22),
    ("local7", 23),
];

impl Default for Facility {
    fn default() -> Self {
        Self(DAEMON)
    }
}

impl TryFrom<String> for Facility {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let known = FACILITIES.iter().find(|(name, _)| name.eq_ignore_ascii_case(&text));
        let unknown = || {
            format!("unknown facility `{text}`{}", suggestion(&text, &FACILITIES.map(|it| it.0)))
        };
        known.map(|&(_, number)| Self(number)).ok_or_else(unknown)
    }
}

impl Sink {
    /// Whether it has certificates or credentials in files.
    pub(crate) fn reads_files(&self) -> bool {
        match &self.destination {
            Destination::Webhook(hook) => hook.ca.is_some(),
            Destination::Nats(nats) => {
                nats.credentials.is_some() || nats.ca.is_some() || nats.key.is_some()
            }
            Destination::JsonLines(_) | Destination::Syslog(_) => false,
        }
    }
}
