//! The process that a finding is about.

use std::fmt::{self, Display};

use exoscope_linux::{GuestText, Holdings, Look, Process};

use crate::{CheckName, Finding};

const SHOWN_COMMAND_LINE: usize = 256;

pub(super) struct Subject {
    pub process: Process,
    /// The path of its program, or `?`.
    pub program: GuestText,
    start_time: u64,
}

impl Subject {
    /// Reads a process, unless it has gone.
    pub fn read(look: &Look<'_>, held: &Holdings) -> Option<Self> {
        let (_, mut process) = look.tasks().ok()?.describe(held.task).ok()??;
        let shorten = |line: GuestText| {
            line.as_bytes()[..line.as_bytes().len().min(SHOWN_COMMAND_LINE)].into()
        };
        process.command_line = process.command_line.map(shorten);
        let program = || {
            let (files, spaces) = (look.files().ok()?, look.spaces().ok()?);
            files.path(files.file(spaces.at(held.memory).program().ok()??).ok()?.place).ok()
        };
        Some(Self {
            process,
            program: program().unwrap_or("?".into()),
            start_time: held.start_time,
        })
    }

    /// The path of its program, which stays the same when that is deleted or replaced.
    pub fn identity(&self) -> GuestText {
        let path = self.program.as_bytes();
        path.strip_suffix(b" (deleted)").unwrap_or(path).into()
    }

    /// A finding that it `does` something. `object` tells that from its others of this check.
    pub fn finding(
        &self,
        look: &Look<'_>,
        check: CheckName,
        object: impl Display,
        does: impl Display,
        evidence: impl Display,
    ) -> Finding {
        let object = format!("{} {} {object}", self.process.pid, self.start_time);
        let evidence = format!("{evidence}; {}", self.circumstances());
        self.add_facts(Finding::new(look.kernel, check, object, format!("{self} {does}"), evidence))
    }

    pub fn add_facts(&self, finding: Finding) -> Finding {
        let Process { pid, ppid, uid, name, command_line, container, .. } = &self.process;
        let mut finding = finding
            .number("pid", *pid)
            .text("name", name.clone())
            .text("program", self.program.clone());
        for (fact, number) in [("ppid", ppid), ("uid", uid)] {
            finding = number.iter().fold(finding, |finding, &number| finding.number(fact, number));
        }
        for (fact, text) in [("cmdline", command_line), ("container", container)] {
            finding = text.iter().fold(finding, |finding, text| finding.text(fact, text.clone()));
        }
        finding
    }

    fn circumstances(&self) -> String {
        let Process { pid, ppid, uid, command_line, container, .. } = &self.process;
        let mut words = format!("pid {pid} runs {}", self.program);
        words.extend(command_line.as_ref().map(|line| format!(" as \"{line}\"")));
        words.extend(uid.map(|uid| format!(", uid {uid}")));
        words.extend(ppid.map(|ppid| format!(", parent {ppid}")));
        words.extend(container.as_ref().map(|container| format!(", container {container}")));
        words
    }
}

impl Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "process {} ({})", self.process.pid, self.process.name)
    }
}
