//! `--profile`, in place of BTF that is withheld. DWARF serves the kernels that have none.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::Command;

use exoscope_lab::volatility::Volatility;
use exoscope_lab::{Guest, Kernel, Machine};
use serde_json::json;

use crate::inference::withhold_btf;
use crate::oracle::{assert_modules, assert_tasks, populate};
use crate::service::Served;
use crate::support::{Outcome, PROGRAM, Result, run};
use crate::user::{listings, start};

/// Its one function is in its place, wherever the kernel lies.
const TOY: &str = r#"{"base_types": {"pointer": {"size": 8, "signed": false}}, "enums": {},
    "user_types": {"task_struct": {"kind": "struct", "size": 16, "fields": {"mm": {"offset": 8, "type": {"kind": "pointer"}}}}},
    "symbols": {"_stext": {"address": 4096}, "_etext": {"address": 8192}}}"#;

fn with(profile: &Path, words: &str, guest: &Guest) -> Outcome {
    run(&format!("{words} --profile {}", profile.display()), guest.name())
}

fn assert_serves(profile: &Path, guest: &Guest) -> Result {
    assert_tasks(guest, true, || Ok(with(profile, "ps --threads --json", guest).clean_rows()))?;
    assert_modules(guest, &with(profile, "modules --json", guest).clean_rows())?;
    assert_eq!(with(profile, "info --json", guest).clean_rows()[0]["types_from"], "profile");
    assert_eq!(with(profile, "check --json", guest).clean_rows().len(), 0);
    Ok(())
}

/// A check that needs every type finds its mark, with a profile that is packed.
fn assert_serves_a_service(profile: &Path, guest: &Guest) -> Result {
    let folder = tempfile::tempdir()?;
    let packed = File::create(folder.path().join("btf.zst"))?;
    assert!(Command::new("zstd").arg("-c").arg(profile).stdout(packed).status()?.success());
    let settings = format!(
        "budget = '50%'\n[[guests]]\nwatch = false\n[[guests]]\nmatch = '{}'\nwatch = true\n\
         profile = 'btf.zst'\nonly = ['fileless-exec']\ndelay = {{ default = '1s' }}",
        guest.name()
    );
    let mut served = Served::start_in(folder, &settings)?;
    served.expect(json!({"kind": "attached"}))?;
    let pid = start(guest, "marks memfd payload")?.pid;
    served.expect(json!({"kind": "finding", "pid": pid}))?;
    assert!(!json!(served.seen).to_string().contains("BTF"), "{:?}", served.seen);
    Ok(())
}

fn btf_of(kernel: Kernel, into: &Path) -> Result {
    let mut copy = Command::new("objcopy");
    copy.args(["-O", "binary", "--only-section=.BTF"]).arg(kernel.files()?.vmlinux).arg(into);
    assert!(copy.status()?.success());
    Ok(())
}

#[test]
fn btf_serves_its_own_kernel_and_no_other() -> Result {
    let guest = Machine::new(Kernel::V6_12).boot()?;
    populate(&guest)?;
    withhold_btf(&guest)?;
    let refused = run("sockets", guest.name());
    assert!(refused.status == Some(2) && refused.stderr.contains("--profile"), "{refused:?}");

    let file = guest.folder().join("profile");
    btf_of(Kernel::V6_12, &file)?;
    assert_serves(&file, &guest)?;
    assert_serves_a_service(&file, &guest)?;
    let whole = fs::read(&file)?;
    let frames = whole.chunks(whole.len() / 2).map(|part| {
        let mut frame = lz4_flex::frame::FrameEncoder::new(Vec::new());
        frame.write_all(part).unwrap();
        frame.finish().unwrap()
    });
    fs::write(&file, Vec::from_iter(frames).concat())?;
    assert_eq!(with(&file, "info --json", &guest).clean_rows()[0]["types_from"], "profile");
    for other in [Kernel::V6_1, Kernel::V6_12_RT] {
        btf_of(other, &file)?;
        let outcome = with(&file, "ps", &guest);
        outcome.assert_error(&format!("the profile \"{}\" is not of its kernel", file.display()));
        outcome.assert_error(&guest.run("uname -r")?);
    }
    for (bytes, cause) in [
        (&whole[..whole.len() / 2], "cut off"),
        (b"", "empty"),
        (TOY.as_bytes(), "is not of its kernel"),
        (b"linux_tasks = 0x8f0;\n", "neither BTF"),
        (&fs::read(&guest.kernel()?.vmlinuz)?, "packed for booting"),
    ] {
        fs::write(&file, bytes)?;
        with(&file, "ps", &guest).assert_error(cause);
    }
    with(PROGRAM.as_ref(), "ps", &guest).assert_error("");
    Ok(())
}

#[test]
#[ignore = "slow"]
fn a_symbol_table_of_volatilitys_serves_however_it_is_saved() -> Result {
    let (guest, other) = (Machine::new(Kernel::V6_1).boot()?, Machine::new(Kernel::V6_12).boot()?);
    let volatility = Volatility::for_guest(&guest, guest.kernel()?)?;
    populate(&guest)?;
    withhold_btf(&guest)?;
    let table = volatility.table();
    with(&table, "ps", &other)
        .assert_error(&format!("it describes \"Linux version {}", guest.run("uname -r")?));

    let saved = guest.folder().join("saved");
    let text = fs::read_to_string(&table)?.replace("},", "},\r\n");
    fs::write(&saved, format!("\u{feff}\r\n{text}\r\n"))?;
    assert_serves(&saved, &guest)?;
    assert!(Command::new("xz").arg("-0").arg(&saved).status()?.success());
    assert_serves(&saved.with_extension("xz"), &guest)?;
    listings::equal_the_guests_own(&guest, &|words| with(&table, words, &guest)).map(drop)
}
