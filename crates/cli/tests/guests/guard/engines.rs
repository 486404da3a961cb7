//! Rules and daemons that change, and all that keeps a file from a verdict.

use std::fs;

use exoscope_lab::{Clamd, Guest};
use serde_json::json;

use super::{EICAR, MARKER, REFUSED, rules};
use crate::bed::{Bed, Running};
use crate::support::{Result, has};

#[track_caller]
fn expect_unscanned(guard: &mut Running<'_>, path: &str, action: &str, reason: &str) {
    let record = guard.next_where("unscanned", |record| record["path"] == path).unwrap();
    assert!(
        record["action"] == action && record["reason"].as_str().unwrap().contains(reason),
        "{record}"
    );
}

pub fn rules_reload_without_detaching(bed: &Bed<'_>) -> Result {
    bed.guest.run("echo later-rule >/mem/later; usleep 60000")?;
    let mut guard = bed.guard("--deny")?;
    bed.expect("ok", "map", "/mem/later");
    for (text, said) in [
        (r#"rule later { strings: $a = "later-rule" condition: $a }"#, "The rules are reloaded"),
        ("rule broken {", "the old rules stay in force"),
    ] {
        bed.write_rules(text)?;
        guard.signal("HUP")?;
        guard.lines.until(|line| line.contains(said))?;
        bed.expect(REFUSED, "map", "/mem/later");
    }
    bed.write_rules(&rules())?;
    guard.finish()?;
    assert_eq!(guard.of_kind("attached").len(), 1);
    Ok(())
}

pub fn bad_engines_are_refused_before_any_hook(bed: &Bed<'_>, guest: &Guest) -> Result {
    let (before, file) = (guest.events()?.len(), guest.folder().join("bad.yar"));
    let refuse = |options: &str, cause: &str| {
        bed.run(&format!("exoscope guard $GUEST {options}")).unwrap().assert_error(cause);
    };
    let yara = format!("--yara {}", file.display());
    refuse(&yara, "bad.yar\": No such file");
    fs::write(guest.folder().join("part.yar"), "\nrule part { condition: nonsense }")?;
    for (text, cause) in [
        (
            &b"rule a { condition: true }\r\n\r\nrule b { condition: $x }"[..],
            "bad.yar\": line 3: unknown pattern",
        ),
        (b"include \"part.yar\"", "part.yar\": line 2: unknown identifier"),
        (b"// nothing\n", "there is no rule in it"),
        (b"rule a { condition: true }\r// more\rrule b { condition: true }", "CR alone"),
        (b"\xff\xfer\0u\0", "not UTF-8"),
    ] {
        fs::write(&file, text)?;
        refuse(&yara, cause);
    }
    refuse("--clamd /no/such", "clamd cannot be reached");
    assert_eq!(guest.events()?.len(), before);
    Ok(())
}

pub fn clamd_judges_and_its_failures_follow_the_setting(bed: &Bed<'_>) -> Result {
    let run = |line: &str| bed.guest.run(line);
    run(
        "echo $MARKER >/mem/c-marked; printf %s \"$EICAR\" >/mem/c-eicar; truncate -s 5M /mem/c-large; truncate -s 7M /mem/c-huge",
    )?;
    for (fail, outcome, action) in [("open", "ok", "allowed"), ("closed", REFUSED, "denied")] {
        let clamd = Clamd::start(&[("Lab.Marker", MARKER), ("Lab.Eicar", &EICAR.concat())], 4)?;
        let options = format!("--deny --fail {fail} --size-limit 6M --timeout 5s");
        let mut guard =
            bed.attach(&format!("guard --clamd {} {options}", clamd.socket().display()))?;
        bed.expect(REFUSED, "map", "/mem/c-marked /mem/c-eicar");
        let finding = guard.next("finding")?;
        assert!(
            has(&finding, &json!({"rule": "Lab.Marker.UNOFFICIAL", "path": "/mem/c-marked"})),
            "{finding}"
        );
        run("echo one >/mem/c-slow; echo two >/mem/c-dead")?;
        for (signal, path, reason) in [
            ("CONT", "/mem/c-huge", "larger than the limit"),
            ("CONT", "/mem/c-large", "clamd"),
            ("STOP", "/mem/c-slow", "in time"),
            ("STOP", "/mem/c-slow", "stopped answering"),
            ("KILL", "/mem/c-dead", "clamd"),
        ] {
            bed.shell(&format!("kill -{signal} {}", clamd.pid()))?;
            bed.expect(outcome, "map", path);
            expect_unscanned(&mut guard, path, action, reason);
        }
        assert_eq!(guard.totals()?["unscanned"], 5);
    }
    Ok(())
}

/// This ends the disk's life.
pub fn a_disk_that_fails_follows_the_setting(bed: &Bed<'_>, guest: &Guest) -> Result {
    bed.guest
        .run("echo lost >/disk/lost; sync; exec 5</disk/lost; echo 1 >/proc/sys/vm/drop_caches")?;
    guest.qmp("block_resize", json!({"device": "disk", "size": 512}))?;
    bed.guest.run("until [ $(cat /sys/block/vda/size) = 1 ]; do :; done")?;
    for (fail, outcome, action) in [("open", "ok", "allowed"), ("closed", REFUSED, "denied")] {
        let mut guard = bed.guard(&format!("--deny --fail {fail}"))?;
        bed.expect(outcome, "map", "/disk/lost");
        expect_unscanned(&mut guard, "/disk/lost", action, "disk fails");
        guard.stop()?;
    }
    Ok(())
}
