//! `scan` finds a mark in the process that holds it, and in no other.

use std::fs;

use exoscope_lab::{Kernel, Machine};
use serde_json::{Value, json};

use crate::support::{Result, has, qmp, run};

/// The shell never has either mark in one piece.
const RULES: &str = "\u{feff}rule in_heap { strings: $a = \"HEAP-MARK-HEAP-MARK\" condition: $a }\r\n\
    rule in_both { strings: $a = \"FILE-MARK-FILE-MARK\" $b = \"one-of-its-arguments\" condition: all of them }\r\n";

#[test]
fn marks_are_found_live_and_in_an_image_with_no_stop() -> Result {
    let guest = Machine::new(Kernel::V6_12).boot()?;
    let rules = guest.folder().join("rules");
    fs::create_dir(&rules)?;
    fs::write(rules.join("lab.YAR"), RULES)?;
    let scan = |options: &str, target: &str| {
        run(&format!("--json scan --yara {}{options}", rules.display()), target)
    };
    assert_eq!(scan("", &qmp(&guest)).clean_rows(), [Value::Null; 0]);

    let start = |line: &str| -> Result<u32> {
        Ok(guest.run(&format!("{line} >/dev/null & echo $!"))?.parse()?)
    };
    let heap = start(
        r#"awk 'BEGIN { a = "HEAP-MARK"; b = a "-" a; system("touch /made; sleep 9999") }'"#,
    )?;
    // This mark is in a page of its program that it never touches.
    guest.run("cp /bin/busybox /tmp/sleep; printf %s-%s FILE-MARK FILE-MARK | dd of=/tmp/sleep bs=1 seek=1300000 conv=notrunc")?;
    let both = start("X=one-of-its-arguments /tmp/sleep 9999")?;
    guest.run(&format!("until [ -e /made ] && grep -q sleep /proc/{both}/comm; do :; done"))?;
    let maps = guest.run(&format!("cat /proc/{heap}/maps"))?;

    let stops = guest.events()?.len();
    let live = scan("", &qmp(&guest));
    assert_eq!(guest.events()?.len(), stops);
    for outcome in [live, scan("", &guest.dump_elf()?.display().to_string())] {
        let rows = outcome.rows();
        assert_eq!((outcome.status, rows.len()), (Some(1), 2), "{outcome:?}");
        assert!(has(
            &rows[0],
            &json!({"check": "malware", "pid": heap, "name": "awk", "rule": "in_heap"})
        ));
        assert!(
            has(&rows[1], &json!({"pid": both, "rule": "in_both", "path": "/tmp/sleep"})),
            "{outcome:?}"
        );
        let number =
            |digits: &str| u64::from_str_radix(digits.trim_start_matches("0x"), 16).unwrap();
        let at = number(rows[0]["address"].as_str().unwrap());
        let line =
            maps.lines().find(|line| number(line.split([' ', '-']).nth(1).unwrap()) > at).unwrap();
        assert_eq!(line.split_whitespace().nth(5).unwrap_or(""), rows[0]["path"]);
        let bytes =
            guest.run(&format!("dd if=/proc/{heap}/mem bs=1 skip={at} count=9 2>/dev/null"))?;
        assert_eq!(bytes, "HEAP-MARK");
    }
    assert_eq!(scan(&format!(" --pid {both}"), &qmp(&guest)).rows().len(), 1);
    scan(" --pid 2", &qmp(&guest)).assert_error("no process with memory");
    Ok(())
}
