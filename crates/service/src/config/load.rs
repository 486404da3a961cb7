//! Reads the file, and says what is wrong with it. No message quotes a line, which may hold a secret.

use std::fs::{self, File};
use std::io::{self, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};

use exoscope::{AllowList, GuestText, KernelFile};
use rustix::fs::{Access, access};

use super::values::suggestion;
use super::{Config, Destination, GuestSection, Response, Sink, VERSION};
use crate::{Error, sinks, tame};

const MAX_CONFIG: u64 = 4 << 20;
/// Room for some 100,000 lines.
const MAX_ALLOW_LIST: u64 = 16 << 20;

/// What is wrong, and in which bytes of the file.
type Fault = (Option<Range<usize>>, String);

impl Config {
    /// Reads a file, and every file that it names. Relative paths start at its folder.
    pub fn load(path: &Path) -> Result<Self, Error> {
        let failure = |cause: &str, hint: &str| {
            let path = GuestText::from(path.as_os_str().as_encoded_bytes());
            Error::new(format!("cannot use the configuration \"{path}\": {}", tame(cause)), hint)
        };
        let unreadable = |error: io::Error| {
            let is_denied = error.kind() == io::ErrorKind::PermissionDenied;
            failure(
                &error.to_string(),
                if is_denied { "run as root" } else { "give a TOML file, in UTF-8" },
            )
        };
        let text = read_text(path, MAX_CONFIG).map_err(unreadable)?;
        let whole = std::path::absolute(path).map_err(unreadable)?;
        Self::parse(&text, whole.parent().unwrap_or(&whole)).map_err(|cause| {
            failure(&cause, "mend that; `exoscope check-config` tries a file without running it")
        })
    }

    /// The defaults, with the `state` of a file that has some other fault, if that much can be read.
    pub fn salvage(path: &Path) -> Option<Self> {
        let text = read_text(path, MAX_CONFIG).ok()?;
        let (table, _) = toml::de::DeTable::parse_recoverable(&text);
        let state = table.get_ref().get("state").and_then(|state| state.get_ref().as_str());
        let (usual, folder) = (Self::default(), path.parent()?);
        Some(Self { state: state.map(|state| folder.join(state)).or(usual.state.clone()), ..usual })
    }

    pub(super) fn parse(text: &str, folder: &Path) -> Result<Self, String> {
        let parsed = toml::from_str(text)
            .map_err(|error: toml::de::Error| (error.span(), reword(error.message())));
        parsed.and_then(|config: Self| config.complete(folder)).map_err(|(span, cause)| {
            let before = span.and_then(|span| text.as_bytes().get(..span.start));
            let line =
                before.map(|before| before.iter().filter(|&&byte| byte == b'\n').count() + 1);
            line.map_or(cause.clone(), |line| format!("line {line}: {cause}"))
        })
    }

    fn complete(mut self, folder: &Path) -> Result<Self, Fault> {
        if self.version != VERSION {
            return Err((
                None,
                format!("it is of version {}, but only {VERSION} is known", self.version),
            ));
        }
        anchor(folder, [self.state.as_mut(), self.dumps.folder.as_mut()]);
        let mut room = MAX_ALLOW_LIST;
        for section in &mut self.guests {
            complete_guests(section.get_mut(), folder, &mut room)
                .map_err(|cause| (Some(section.span()), cause))?;
        }
        for section in &self.response {
            check_response(section.get_ref()).map_err(|cause| (Some(section.span()), cause))?;
        }
        for (span, mut sink) in self.sink.all() {
            if self.sinks.iter().any(|other| other.name == sink.name) {
                return Err((
                    Some(span),
                    format!("two sinks are called `{}`; give this one another `name`", sink.name),
                ));
            }
            complete_sink(&mut sink, folder).map_err(|cause| (Some(span), cause))?;
            self.sinks.push(sink);
        }
        Ok(self)
    }
}

/// An allow-list, and its text.
pub fn read_allow_list(path: &Path) -> Result<(String, AllowList), String> {
    let text = read_text(path, MAX_ALLOW_LIST).map_err(|error| error.to_string())?;
    let list = text.parse::<AllowList>().map_err(|error| error.to_string())?;
    Ok((text, list))
}

fn read_text(path: &Path, limit: u64) -> io::Result<String> {
    let mut text = String::new();
    if File::open(path)?.take(limit + 1).read_to_string(&mut text)? as u64 > limit {
        return Err(io::Error::other(format!("it exceeds the limit of {} MiB", limit >> 20)));
    }
    Ok(text)
}

/// Adds a suggestion to what serde says, and takes out any value that it quotes.
fn reword(message: &str) -> String {
    let unknown = |prefix, thing| {
        let (word, rest) = message.strip_prefix(prefix)?.rsplit_once("`, expected ")?;
        let known = Vec::from_iter(rest.split('`').skip(1).step_by(2));
        Some(format!("unknown {thing} `{word}`{}", suggestion(word, &known)))
    };
    let mistyped = || {
        let (found, expected) = message.strip_prefix("invalid ")?.rsplit_once(", expected ")?;
        Some(match expected {
            "a string" => "expected text, in quotes".into(),
            "a sequence" if found.ends_with("map") => {
                "this section takes two brackets on each side".into()
            }
            "a sequence" => "expected a list, in brackets".into(),
            "usize" | "u32" => "expected a whole number from 0 up, with no quotes".into(),
            _ if expected.starts_with("struct ") => {
                "expected a section, with one bracket on each side".into()
            }
            _ => format!("expected {expected}"),
        })
    };
    (unknown("unknown field `", "key")
        .or_else(|| unknown("unknown variant `", "value"))
        .or_else(mistyped))
    .unwrap_or_else(|| message.trim().replace("missing field", "this section lacks"))
}

fn anchor<'a>(folder: &Path, paths: impl IntoIterator<Item = Option<&'a mut PathBuf>>) {
    paths.into_iter().flatten().for_each(|path| *path = folder.join(&path));
}

/// `room` is what is left for allow-lists, which all go to a worker in one message.
fn complete_guests(
    section: &mut GuestSection,
    folder: &Path,
    room: &mut u64,
) -> Result<(), String> {
    if let (Some(only @ [_, ..]), Some(skip)) = (section.only.as_deref(), &section.skip)
        && only.iter().all(|check| skip.contains(check))
    {
        return Err("`skip` leaves none of the checks in `only`".into());
    }
    for (line, number) in section.allow.iter().zip(1..) {
        let cause = |error: exoscope::AllowListError| error.to_string().replacen("line 1: ", "", 1);
        line.parse::<AllowList>()
            .map_err(|error| format!("entry {number} of `allow`: {}", cause(error)))?;
    }
    anchor(
        folder,
        section
            .allow_files
            .iter_mut()
            .map(Some)
            .chain([section.kernel.as_mut(), section.profile.as_mut()]),
    );
    for path in &section.allow_files {
        section
            .allow
            .push(read_allow_list(path).map_err(|cause| format!("{}: {cause}", path.display()))?.0);
    }
    let size = section.allow.iter().map(|text| text.len() as u64).sum();
    *room = room.checked_sub(size).ok_or_else(|| {
        format!("the allow-lists together exceed the limit of {} MiB", MAX_ALLOW_LIST >> 20)
    })?;
    if let Some(path) = &section.profile {
        exoscope::Profile::open(path).map_err(|error| format!("{}: {error}", path.display()))?;
    }
    if let Some(path) = &section.kernel {
        KernelFile::open(path).map_err(|error| format!("{}: {error}", path.display()))?;
    }
    Ok(())
}

fn check_response(response: &Response) -> Result<(), String> {
    let Some(program) = response.run.first().map(Path::new) else {
        let acts = response.pause || response.dump;
        return if acts {
            Ok(())
        } else {
            Err("this response does nothing; give it `pause`, `dump` or `run`".into())
        };
    };
    let is_file = fs::metadata(program).is_ok_and(|found| found.is_file());
    if program.is_absolute() && is_file && access(program, Access::EXEC_OK).is_ok() {
        return Ok(());
    }
    Err("`run` must start with the whole path of a program, and have each argument as an entry of its own".into())
}

fn complete_sink(sink: &mut Sink, folder: &Path) -> Result<(), String> {
    match &mut sink.destination {
        Destination::JsonLines(file) => anchor(folder, [Some(&mut file.path)]),
        Destination::Syslog(_) => {}
        Destination::Webhook(hook) => anchor(folder, [hook.ca.as_mut()]),
        Destination::Nats(nats) => {
            anchor(
                folder,
                [&mut nats.credentials, &mut nats.ca, &mut nats.certificate, &mut nats.key]
                    .map(Option::as_mut),
            );
        }
    }
    sinks::open(sink, "", None).map(drop)
}
