//! A shell whose standard streams are a network socket.

use exoscope_linux::{Damage, Endpoint, File, Holdings, Look, Socket, Sockets, Unreadable};

use super::file_name;
use super::roster::Roster;
use super::rounds::{Rounds, Verdict};
use super::subject::Subject;
use crate::checks::{Check, Observation, series};
use crate::{CheckName, Finding};

const SHELLS: [&str; 17] = [
    "ash", "bash", "csh", "dash", "fish", "hush", "ksh", "ksh93", "lksh", "mksh", "nu", "pwsh",
    "rbash", "sh", "tcsh", "yash", "zsh",
];
const STREAMS: [&str; 3] = ["input", "output", "error"];
const ARGUMENTS_READ: u64 = 512;

pub(super) struct RemoteShell(Rounds<()>);

impl RemoteShell {
    pub fn new(roster: &Roster) -> Self {
        Self(Rounds::new(roster))
    }
}

impl Check for RemoteShell {
    fn run(&mut self, look: &Look<'_>) -> Result<Observation, Unreadable> {
        let (tasks, files, spaces, sockets) =
            (look.tasks()?, look.files()?, look.spaces()?, look.sockets()?);
        Ok(self.0.make(look, "file table", |held, ()| {
            let [input, output, error] = files.streams(held.descriptors)?;
            let Some(input) = network_socket(&sockets, input)? else {
                return Ok(Verdict::default());
            };
            let replies = [network_socket(&sockets, output)?, network_socket(&sockets, error)?];
            let space = spaces.at(held.memory);
            let program = space.program()?.map(|file| files.name(files.file(file)?.place.dentry));
            let is_remote = is_remote(
                tasks.name(held.task.address)?.name().as_bytes(),
                program.transpose()?.unwrap_or_default().as_bytes(),
                &space.arguments(ARGUMENTS_READ)?.unwrap_or_default(),
                replies.iter().any(Option::is_some),
            );
            Ok(is_remote
                .then(|| finding(look, held, &input, &replies))
                .flatten()
                .into_iter()
                .collect())
        })?)
    }
}

fn network_socket(sockets: &Sockets<'_, '_>, file: Option<File>) -> Result<Option<Socket>, Damage> {
    let socket = file.map_or(Ok(None), |file| sockets.behind(file.inode))?;
    Ok(socket.filter(|socket| matches!(socket.local, Endpoint::Ip(_))))
}

/// Whether a process whose input is from the network is a shell that may take commands from there.
fn is_remote(name: &[u8], program: &[u8], arguments: &[u8], does_reply: bool) -> bool {
    let is_shell = |name: &[u8]| {
        SHELLS.iter().any(|shell| name.strip_prefix(b"-").unwrap_or(name) == shell.as_bytes())
    };
    let mut words = arguments.split(|&byte| byte == 0).filter(|word| !word.is_empty());
    let mut first = file_name(words.next().unwrap_or_default());
    if first == b"busybox" {
        first = words.next().unwrap_or_default();
    }
    let operand = words.find(|word| !word.starts_with(b"-"));
    // A script that is run by its path has that name, and is a service such as inetd starts.
    let is_service = !is_shell(name)
        && !name.is_empty()
        && operand.is_some_and(|script| file_name(script).starts_with(name));
    // A script that only reads from a socket, for a moment, has it as its input too.
    (is_shell(name) || is_shell(program) || is_shell(first))
        && !is_service
        && (does_reply || operand.is_none())
}

fn finding(
    look: &Look<'_>,
    held: &Holdings,
    input: &Socket,
    replies: &[Option<Socket>; 2],
) -> Option<Finding> {
    let subject = Subject::read(look, held)?;
    let on_network = [true, replies[0].is_some(), replies[1].is_some()];
    let streams = series(STREAMS.iter().zip(on_network).filter(|pair| pair.1).map(|pair| pair.0));
    let Socket { protocol, local, remote, state, .. } = input;
    let does = format!("is a shell that takes its input from {remote}");
    let evidence = format!(
        "it has a network socket for standard {streams}: {protocol} from {local} to {remote}, {state}"
    );
    let finding =
        subject.finding(look, CheckName::RemoteShell, input.inode.unwrap_or(0), does, evidence);
    let facts = [
        ("protocol", protocol.to_string()),
        ("local", local.to_string()),
        ("remote", remote.to_string()),
        ("streams", streams),
    ];
    let finding =
        facts.into_iter().fold(finding, |finding, (name, text)| finding.text(name, text.as_str()));
    // The shell's path alone would accept every remote shell.
    Some(finding.identity(subject.process.command_line.as_ref().unwrap_or(&subject.program)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shell_is_known_by_any_of_its_names_and_a_service_is_not_one() {
        for (name, program, arguments, does_reply, expected) in [
            ("bash", "bash", "bash -i", true, true),
            ("sh", "dash", "/bin/sh", false, true),
            ("nginx", "bash", "nginx", true, true),
            ("busybox", "busybox", "busybox sh -i", true, true),
            ("sh", "dash", "sh -c read", true, true),
            ("bash", "bash", "bash fetch.sh", false, false),
            ("check_mk_agent", "bash", "/bin/bash /usr/bin/check_mk_agent", true, false),
            ("cat", "busybox", "cat", true, false),
            ("sshd", "sshd", "sshd -i", true, false),
        ] {
            let words = arguments.replace(' ', "\0");
            let found =
                is_remote(name.as_bytes(), program.as_bytes(), words.as_bytes(), does_reply);
            assert_eq!(found, expected, "{arguments}");
        }
    }
}
