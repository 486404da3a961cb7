//! What the command answers to bad input, which needs no guest.

use std::process::Command;

use crate::{COMMAND, Result};

#[test]
fn bad_input_gets_one_line_that_names_the_cause() -> Result<()> {
    for (method, arguments, cause) in [
        ("", "watch 1073741823", "there is no process 1073741823"),
        ("", "watch 0", "0 is no process id"),
        ("", "watch 1 --interval never", "give a number of seconds"),
        (
            "",
            "watch 1 --method pml\x1b[2J",
            "there are soft-dirty, userfaultfd, pagemap-scan, spml",
        ),
        ("quick\x1b[2J", "watch 1", r#"OOH_METHOD: "quick\u{1b}[2J" is no method"#),
        ("", "serve web-1 --rate 0", "0 is not in 1..=100000"),
    ] {
        let output =
            Command::new(COMMAND).args(arguments.split(' ')).env("OOH_METHOD", method).output()?;
        let complaint = String::from_utf8(output.stderr)?;
        assert_eq!(output.status.code(), Some(2), "{arguments}");
        assert!(complaint.lines().next().is_some_and(|line| line.contains(cause)), "{complaint}");
        assert!(!complaint.contains('\x1b'), "{complaint:?}");
    }
    Ok(())
}
