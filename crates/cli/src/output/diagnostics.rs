//! Messages on standard error. A failure to write one has nowhere to be reported.

use std::io::Write;

use anstyle::{AnsiColor, Style};
use indicatif::{ProgressBar, ProgressStyle};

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

/// A bar of bytes. It draws only on a terminal, and only once it is moved.
pub fn progress_bar() -> ProgressBar {
    const BAR: &str = "{msg:8}{wide_bar} {binary_bytes} of {binary_total_bytes}, {eta} left";
    ProgressBar::no_length()
        .with_style(ProgressStyle::with_template(BAR).expect("the template is valid"))
}

pub fn note(message: &str) {
    let _ = writeln!(anstream::stderr().lock(), "{message}");
}
