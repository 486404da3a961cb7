//! The checks of user space. They share one list of the processes, and read only those that ran.

mod fileless_exec;
mod groups;
mod injected_code;
mod masquerade;
mod preload;
mod proc_overmount;
mod remote_shell;
mod roster;
mod rounds;
mod slumber;
mod subject;

use exoscope_memory::ReadPlan;

use self::roster::Roster;
use super::{Check, Runner};
use crate::CheckName;

pub(super) fn all() -> Vec<Runner> {
    let roster = Roster::default();
    vec![
        runner(CheckName::FilelessExec, fileless_exec::FilelessExec::new(&roster)),
        runner(CheckName::InjectedCode, injected_code::InjectedCode::new(&roster)),
        runner(CheckName::Preload, preload::Preload::new(&roster)),
        runner(CheckName::Masquerade, masquerade::Masquerade::new(&roster)),
        runner(CheckName::RemoteShell, remote_shell::RemoteShell::new(&roster)),
        runner(CheckName::ProcOvermount, proc_overmount::ProcOvermount::new(&roster)),
    ]
}

fn runner(name: CheckName, check: impl Check + 'static) -> Runner {
    Runner { name, check: Box::new(check), plan: ReadPlan::default() }
}

/// What follows the last slash.
fn file_name(path: &[u8]) -> &[u8] {
    path.rsplit(|&byte| byte == b'/').next().unwrap_or(path)
}

/// Whether a path leads into one of these folders, and not out of it again.
fn is_under(path: &[u8], folders: &[&str]) -> bool {
    let is_in = |folder: &&str| {
        path.strip_prefix(folder.as_bytes()).is_some_and(|rest| rest.starts_with(b"/"))
    };
    folders.iter().any(is_in) && path.split(|&byte| byte == b'/').all(|name| name != b"..")
}
