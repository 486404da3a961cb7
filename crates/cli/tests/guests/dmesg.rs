use exoscope_lab::{Kernel, Machine, Ram, Shell};
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::support::{Result, on_each_kernel, run};

/// Lifts the limit on how often programs may write to the log.
const UNLIMITED: &str = "printk.devkmsg=on";

on_each_kernel!(
    #[ignore = "slow"]
    equals_the_guests_own
);

fn equals_the_guests_own(kernel: Kernel) -> Result {
    let guest = Machine { kernel_arguments: UNLIMITED, ..Machine::new(kernel) }.boot()?;
    assert_eq!(assert_log(&guest, guest.name())?[0]["sequence"], 0);
    flood(&guest, 400)?;
    assert_ne!(assert_log(&guest, guest.name())?[0]["sequence"], 0);
    Ok(())
}

#[test]
fn a_larger_log_is_followed_as_it_wraps_and_its_text_is_escaped() -> Result {
    let kernel_arguments = "printk.devkmsg=on log_buf_len=256K";
    let machine = Machine { kernel_arguments, ram: Ram::Private, ..Machine::new(Kernel::V7) };
    let guest = machine.boot()?;
    guest.run(r"printf '<27>one\n\033[2Jtwo\n' >/dev/kmsg; printf '<15>\n' >/dev/kmsg")?;
    let rows = assert_log(&guest, guest.name())?;
    let written = rows.iter().find(|row| row["message"] == "one\n\x1b[2Jtwo").unwrap();
    assert_eq!((&written["facility"], &written["level"]), (&3.into(), &3.into()));
    let logged: jiff::Timestamp = written["time"].as_str().unwrap().parse()?;
    assert!(logged.duration_until(jiff::Timestamp::now()).abs().as_secs() < 120, "{written}");
    let (text, stamp) = (run("dmesg", guest.name()).stdout, stamp(written));
    assert!(text.contains(&format!("\n{stamp} one\n{stamp} \\u{{1b}}[2Jtwo\n")), "{text}");

    flood(&guest, 400)?;
    let rows = assert_log(&guest, guest.name())?;
    assert_ne!(rows[0]["sequence"], 0);
    assert!(rows.len() > 250, "only {} messages, as in a log of the usual size", rows.len());

    guest.run("while :; do printf '<15>%0900d\\n' 7 >/dev/kmsg; done &")?;
    let mut last = Value::Null;
    for _ in 0..10 {
        guest.run("usleep 20000")?;
        let rows = run("dmesg --json", guest.name()).clean_rows();
        let mut written = rows.iter().filter(|row| row["facility"] == 1);
        assert!(written.all(|row| row["message"] == format!("{:0900}", 7)));
        assert_ne!(std::mem::replace(&mut last, rows.last().unwrap().clone()), last);
    }
    Ok(())
}

/// Writes messages of 900 bytes, of which the usual log holds 143.
fn flood(guest: &Shell, count: u32) -> Result {
    guest.run(&format!("for n in $(seq {count}); do printf '<15>%0900d\\n' 7 >/dev/kmsg; done"))?;
    Ok(())
}

fn stamp(row: &Value) -> String {
    let micros = (row["seconds"].as_f64().unwrap() * 1e9).round() as u64 / 1000;
    format!("[{:5}.{:06}]", micros / 1_000_000, micros % 1_000_000)
}

/// Compares `dmesg --json` with the guest's `dmesg`, and returns its rows.
pub fn assert_log(guest: &Shell, target: &str) -> Result<Vec<Value>> {
    let as_raw = |row: &Value| {
        let priority = row["facility"].as_u64().unwrap() * 8 + row["level"].as_u64().unwrap();
        let lines = row["message"].as_str().unwrap().split('\n');
        lines.map(|line| format!("<{priority}>{} {line}\n", stamp(row))).collect::<String>()
    };
    // The serial port is slow, so only a hash comes back. The kernel may log at any moment.
    loop {
        let last = || run("dmesg --json", target).clean_rows();
        let (rows, theirs) = (last(), guest.run("dmesg -r -s 1000000 | sha256sum")?);
        if rows.last().map(|row| &row["sequence"]) == last().last().map(|row| &row["sequence"]) {
            let ours: String = rows.iter().map(as_raw).collect();
            if theirs != format!("{:x}  -", Sha256::digest(&ours)) {
                assert_eq!(ours, guest.run("dmesg -r -s 1000000")?, "the hashes differ");
            }
            return Ok(rows);
        }
    }
}
