//! A program that the kernel runs as root, in a place where no package puts one.

use exoscope_linux::{GuestText, Helper, Look, Unreadable};

use super::{Check, Observation};
use crate::{CheckName, Finding};

const SYSTEM_FOLDERS: [&str; 11] = [
    "/bin/",
    "/sbin/",
    "/lib/",
    "/lib64/",
    "/usr/",
    "/opt/",
    "/snap/",
    "/nix/store/",
    "/gnu/store/",
    "/run/current-system/",
    "/var/lib/snapd/snap/",
];
/// With or without a version after it.
const INTERPRETERS: [&str; 10] =
    ["sh", "bash", "dash", "ash", "zsh", "python", "perl", "ruby", "php", "node"];
/// These run a program that follows them.
const WRAPPERS: [&str; 8] =
    ["busybox", "env", "nice", "ionice", "nohup", "setsid", "stdbuf", "timeout"];

#[derive(Default)]
pub(super) struct HelperPaths;

impl Check for HelperPaths {
    fn run(&mut self, look: &Look<'_>) -> Result<Observation, Unreadable> {
        let helpers = look.helpers()?;
        let suspects = helpers.items.iter().filter_map(|helper| {
            Some(misplaced(
                look,
                helper,
                &suspect_program(helper.setting, helper.value.as_bytes())?,
            ))
        });
        Ok(Observation {
            suspects: suspects.collect(),
            gaps: Vec::from_iter(
                helpers.damage.map(|damage| damage.in_table("the list of cgroup hierarchies")),
            ),
            ..Observation::default()
        })
    }
}

fn suspect_program(setting: &str, value: &[u8]) -> Option<GuestText> {
    // Any other pattern names a file or a socket.
    let command = if setting == "core_pattern" { value.strip_prefix(b"|")? } else { value };
    let mut words = command.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
    let mut program = words.next()?;
    if !is_installed(program) {
        return Some(program.into());
    }
    while is_among(&WRAPPERS, program) {
        program = wrapped(&mut words)?;
        // A bare name is looked up in the system's folders.
        if program.contains(&b'/') && !is_installed(program) {
            return Some(program.into());
        }
    }
    // What follows an option may be a command or a module, and no file.
    let (options, script) = words.enumerate().find(|(_, word)| !word.starts_with(b"-"))?;
    let is_file = options == 0 || script.contains(&b'/');
    (is_among(&INTERPRETERS, program) && is_file && !is_installed(script)).then(|| script.into())
}

/// The first word that is no option, no value of one, no number and no assignment.
fn wrapped<'v>(words: &mut impl Iterator<Item = &'v [u8]>) -> Option<&'v [u8]> {
    loop {
        let word = words.next()?;
        let is_assignment = word.iter().find(|byte| b"/=".contains(byte)) == Some(&b'=');
        if matches!(word, b"-s" | b"-u" | b"-C") {
            words.next();
        } else if !is_assignment && !matches!(word[0], b'-' | b'0'..=b'9') {
            return Some(word);
        }
    }
}

fn is_among(names: &[&str], program: &[u8]) -> bool {
    let name = program.rsplit(|&byte| byte == b'/').next();
    let stem = name.and_then(|name| name.split(u8::is_ascii_digit).next());
    names.iter().any(|known| stem == Some(known.as_bytes()))
}

fn is_installed(path: &[u8]) -> bool {
    SYSTEM_FOLDERS.iter().any(|folder| path.starts_with(folder.as_bytes()))
        && !path.windows(2).any(|pair| pair == b"/.")
}

fn misplaced(look: &Look<'_>, helper: &Helper, program: &GuestText) -> Finding {
    let Helper { setting, address, value } = helper;
    let summary = format!("{setting} has the kernel run {program} as root");
    let evidence = format!(
        "{setting} at {address} holds \"{value}\"; {program} is hidden, or lies outside the system's folders"
    );
    Finding::new(
        look.kernel,
        CheckName::HelperPath,
        format!("{address} {program}"),
        summary,
        evidence,
    )
    .text("setting", *setting)
    .text("value", value.clone())
    .text("path", program.clone())
    .address("address", *address)
    .identity(format!("{setting}={program}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_program_that_no_package_installs_is_suspect() {
        for (setting, value, expected) in [
            ("core_pattern", "/tmp/core.%p", None),
            ("core_pattern", "|/lib/systemd/systemd-coredump %P %u", None),
            ("core_pattern", "|/usr/bin/tee /tmp/core", None),
            ("core_pattern", "| /proc/%P/fd/9", Some("/proc/%P/fd/9")),
            ("core_pattern", "|/usr/bin/python3.11 -I /dev/shm/a", Some("/dev/shm/a")),
            ("core_pattern", "|/usr/bin/env -i A=/b bash /tmp/x", Some("/tmp/x")),
            ("core_pattern", "|/bin/busybox timeout 5 sh x", Some("x")),
            ("core_pattern", "|/usr/bin/nice -n 5 /tmp/x", Some("/tmp/x")),
            ("core_pattern", "|/usr/bin/env tee /tmp/core", None),
            ("core_pattern", "|/bin/sh -c $@ -- eval exec gzip >/var/core.gz", None),
            ("core_pattern", "|/usr/bin/timeout -s KILL 60 /tmp/a=b", Some("/tmp/a=b")),
            ("poweroff_cmd", "/sbin/poweroff", None),
            ("uevent_helper", "", None),
            ("modprobe_path", "/sbin/../tmp/x", Some("/sbin/../tmp/x")),
            ("modprobe_path", "/usr/lib/.x", Some("/usr/lib/.x")),
            ("modprobe_path", "x", Some("x")),
        ] {
            assert_eq!(
                suspect_program(setting, value.as_bytes()),
                expected.map(GuestText::from),
                "{value}"
            );
        }
    }
}
