//! Messages on standard error. A failure to write one has nowhere to be reported.

use std::io::Write;

use anstyle::{AnsiColor, Style};

pub const RED: Style = AnsiColor::Red.on_default().bold();
pub const YELLOW: Style = AnsiColor::Yellow.on_default().bold();
pub const BOLD: Style = Style::new().bold();

pub fn error(message: &str, hint: &str) {
    note(&format!("{RED}error:{RED:#} {message}\n{BOLD}hint:{BOLD:#} {hint}"));
}

pub fn warning(message: &str) {
    note(&format!("{YELLOW}warning:{YELLOW:#} {message}"));
}

pub fn warnings(messages: &[String]) {
    messages.iter().for_each(|message| warning(message));
}

pub fn note(message: &str) {
    let _ = writeln!(anstream::stderr().lock(), "{message}");
}
