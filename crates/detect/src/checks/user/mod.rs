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

use self::roster::Roster;
use super::Runner;
use crate::CheckName;

pub(super) fn all() -> Vec<Runner> {
    let roster = Roster::default();
    vec![
        Runner::of(CheckName::FilelessExec, fileless_exec::FilelessExec::new(&roster)),
        Runner::of(CheckName::InjectedCode, injected_code::InjectedCode::new(&roster)),
        Runner::of(CheckName::Preload, preload::Preload::new(&roster)),
        Runner::of(CheckName::Masquerade, masquerade::Masquerade::new(&roster)),
        Runner::of(CheckName::RemoteShell, remote_shell::RemoteShell::new(&roster)),
        Runner::of(CheckName::ProcOvermount, proc_overmount::ProcOvermount::new(&roster)),
    ]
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
