//! `extract`.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use exoscope_lab::{Guest, ModuleTable};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{Started, has, hex, start};
use crate::support::{Outcome, PROGRAM, Result, run};

pub fn extract(target: &OsStr, file: &Path, words: &str) -> Outcome {
    Outcome::of(
        Command::new(PROGRAM)
            .args(["extract", "--json"])
            .arg(target)
            .arg(file)
            .args(words.split(' ')),
    )
}

/// The record and the bytes of an exhibit that was all in memory.
fn save(target: &OsStr, words: &str) -> Result<(Value, Vec<u8>)> {
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("exhibit");
    let row = extract(target, &file, words).clean_rows().remove(0);
    let bytes = fs::read(&file)?;
    let sha256 = format!("{:x}", Sha256::digest(&bytes));
    assert!(
        has(&row, &json!({"sha256": sha256, "size": bytes.len(), "missing": [], "file": file})),
        "{row}"
    );
    assert_eq!(fs::metadata(&file)?.permissions().mode() & 0o777, 0o600);
    assert_eq!(fs::read_dir(&folder)?.count(), 1);
    Ok((row, bytes))
}

/// Every fixture is a copy of one program, or of a part of it.
pub fn is_saved(guest: &Guest, target: &OsStr, findings: &[Value]) -> Result {
    let find = |fields: Value| findings.iter().find(|finding| has(finding, &fields)).unwrap();
    let by_id =
        |fields| save(target, &format!("--finding {}", find(fields)["id"].as_str().unwrap()));
    let (row, program) = by_id(json!({"origin": "deleted"}))?;
    assert_eq!(
        guest.run("sha256sum </bin/marks")?,
        format!("{}  -", row["sha256"].as_str().unwrap())
    );
    assert!(by_id(json!({"sign": "memfd-library"}))?.1 == program);
    for finding in findings.iter().filter(|finding| finding["origin"] == "memfd") {
        assert!(save(target, &format!("--pid {}", finding["pid"]))?.1 == program);
    }
    let by_address = |fields, more| {
        let finding = find(fields);
        let address = hex(finding["address"].as_str().unwrap()).unwrap() + 99;
        save(target, &format!("--pid {} --address {address:#x}{more}", finding["pid"]))
    };
    assert!(
        by_address(json!({"sign": "elf-image", "size": 16384}), "")?.1
            == [&program[..12288], &[0; 4096]].concat()
    );
    // The process has touched neither page, so they are read from the file.
    assert!(by_address(json!({"sign": "memfd-library"}), "")?.1 == program[..8192]);
    assert!(by_address(json!({"library": "liba.so"}), " --mapped-file")?.1 == program);
    Ok(())
}

pub fn pages_that_their_process_may_not_read_are_saved(guest: &Guest) -> Result {
    let Started { pid, address } = start(guest, "marks locked-image")?;
    let (_, bytes) = save(guest.name().as_ref(), &format!("--pid {pid} --address {address:#x}"))?;
    assert_eq!(
        format!("{:x}  -", Sha256::digest(&bytes[..12288])),
        guest.run("head -c 12288 /bin/marks | sha256sum")?
    );
    Ok(())
}

pub fn bad_requests_are_refused(guest: &Guest) -> Result {
    let (target, folder) = (guest.name().as_ref(), tempfile::tempdir()?);
    let file = folder.path().join("exhibit");
    for (words, cause) in [
        ("--pid 4000000", "no process 4000000"),
        ("--pid 2", "part of the kernel"),
        ("--pid 1 --address 0x10", "no region at 0x10"),
        ("--module absent", "no such module"),
        ("--finding 0123", "no finding 0123"),
    ] {
        extract(target, &file, words).assert_error(cause);
    }
    assert_eq!(extract(target, &file, "--module a --pid 1").status, Some(2));
    assert_eq!(fs::read_dir(&folder)?.count(), 0);
    extract(target, &file.join("below"), "--pid 1").assert_error("cannot write");
    fs::write(&file, "earlier evidence")?;
    extract(target, &file, "--pid 1").assert_error("it exists");
    assert_eq!(fs::read_to_string(&file)?, "earlier evidence");
    Ok(())
}

pub fn a_hidden_module_is_saved(guest: &Guest) -> Result {
    guest.run("insmod /modules/dummy.ko")?;
    let (memory, base) = (guest.memory()?, hex(&guest.modules()?[0].address).unwrap());
    let edit = memory.hide_module("dummy", &[ModuleTable::List, ModuleTable::Sysfs])?;
    let findings = run("check --json", guest.name()).rows();
    let finding = findings.iter().find(|finding| finding["check"] == "hidden-module").unwrap();
    let (row, bytes) =
        save(guest.name().as_ref(), &format!("--finding {}", finding["id"].as_str().unwrap()))?;
    let text = row["parts"][0].as_str().unwrap();
    assert!(text.starts_with("text 0x0-") && text.ends_with(&format!(" {base:#x}")), "{row}");
    assert_eq!(bytes[64..72], memory.read(base + 64)?.to_le_bytes());
    assert!(bytes.windows(6).any(|name| name == b"dummy\0"));
    assert!(save(guest.name().as_ref(), "--module dummy")?.1[..4096] == bytes[..4096]);
    memory.undo(edit)
}
