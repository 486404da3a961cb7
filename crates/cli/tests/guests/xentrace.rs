//! `exoscope xentrace` on traces of the lab's Xen 4.17. The oracle is the raw trace's own records.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use crate::support::{Outcome, PROGRAM, Result, has, run};

/// `quiet` has dom0, a PV guest with two vCPUs and a PVH guest. In `lost`, `xentrace` was stopped for
/// a while. `idle` and `flush` are two conditions of a study.
fn trace(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../overhead/traces").join(name)
}

fn with_xenalyze(words: &str, file: &Path) -> Result<Outcome> {
    let mut command = Command::new(PROGRAM);
    Ok(Outcome::of(
        command.args(words.split(' ')).arg(file).env("PATH", exoscope_lab::study::xenalyze()?),
    ))
}

fn without_file(mut rows: Vec<Value>) -> Vec<Value> {
    rows.iter_mut().for_each(|row| row["file"] = Value::Null);
    rows
}

/// The event and the data of each record, with the vCPU that its processor ran.
fn records(raw: &[u8]) -> Vec<((u32, u32), u32, Vec<u32>)> {
    let words: Vec<u32> = raw.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect();
    let (mut rest, mut cpu, mut running, mut all) = (&words[..], 0, BTreeMap::new(), Vec::new());
    while let [header, ..] = *rest {
        let start = 1 + 2 * (header >> 31) as usize;
        let (event, data) =
            (header & 0x0fff_ffff, &rest[start..start + (header >> 28 & 7) as usize]);
        rest = &rest[start + data.len()..];
        match event {
            0x0001_f003 => cpu = data[0],
            // A change to the state `running`, or a vCPU that goes on running.
            _ if event & 0x0fff_f0ff == 0x0002_1001 || event == 0x0002_1002 => {
                running.insert(cpu, (data[0] >> 16, data[0] & 0xffff));
            }
            _ => all.extend(running.get(&cpu).map(|&vcpu| (vcpu, event, data.to_vec()))),
        }
    }
    all
}

#[test]
fn counts_are_those_of_the_raw_records() -> Result {
    let rows = with_xenalyze("xentrace --json --vcpus", &trace("quiet.bin"))?.clean_rows();
    let records = records(&fs::read(trace("quiet.bin"))?);
    let check = |domain: u32, vcpu: u32, field: &str, is_counted: &dyn Fn(u32, &[u32]) -> bool| {
        let row =
            rows.iter().find(|row| has(row, &json!({"domain": domain, "vcpu": vcpu}))).unwrap();
        let own = records
            .iter()
            .filter(|(on, event, data)| *on == (domain, vcpu) && is_counted(*event, data));
        let count = own.count();
        assert!(count > 0 && row[field] == count, "{count} of {field} against {row}");
    };
    let is_call = |event: u32| [0x0020_100d, 0x0020_200e].contains(&event);
    for (domain, vcpu) in [(0, 0), (1, 0), (1, 1)] {
        check(domain, vcpu, "hypercalls", &|event, _| is_call(event));
        check(domain, vcpu, "hypercall.iret", &|event, data| {
            is_call(event) && data[0] & 0xfffff == 23
        });
    }
    check(1, 0, "pv.emulate privop", &|event, _| event & !0x100 == 0x0020_1006);
    check(2, 0, "hypercalls", &|event, data| event == 0x0008_1102 && data[0] == 0x81);
    check(2, 0, "exit.VMEXIT_MSR", &|event, data| event == 0x0008_1102 && data[0] == 0x7c);
    check(2, 0, "hypercall.vcpu_op", &|event, data| event == 0x0008_2012 && data[0] == 24);

    let domains = run("xentrace --json", trace("quiet.txt")).clean_rows();
    let marks =
        Vec::from_iter(domains.iter().map(|row| json!([row["domain"], row["vcpus"], row["idle"]])));
    assert_eq!(
        json!(marks),
        json!([[0, 1, false], [1, 2, false], [2, 1, false], [32767, 2, true]])
    );
    // At each moment, each of the two processors ran one vCPU.
    let running: f64 = domains.iter().map(|row| row["running_seconds"].as_f64().unwrap()).sum();
    assert!(
        (running / domains[0]["trace_seconds"].as_f64().unwrap() - 2.0).abs() < 0.1,
        "{running}"
    );
    let of_raw = rows.into_iter().filter(|row| row["kind"] == "domain").collect();
    assert_eq!(without_file(of_raw), without_file(domains));
    Ok(())
}

#[test]
fn a_rate_rescales_times_and_no_count() {
    let usual = &run("xentrace --json", trace("flush.txt")).clean_rows()[0];
    for rate in ["1.2GHz", "1200mhz", "1.2G", "1200.0", "1200000000"] {
        let slower =
            &run(&format!("xentrace --json --cpu-hz {rate}"), trace("flush.txt")).clean_rows()[0];
        for time in ["running_seconds", "trace_seconds"] {
            assert_eq!(slower[time], 2.0 * usual[time].as_f64().unwrap());
        }
        assert_eq!(slower["hypercalls"], usual["hypercalls"]);
    }
    let bare = run("xentrace --cpu-hz 2.1", trace("flush.txt"));
    assert!(bare.status == Some(2) && bare.stderr.contains("such as 2.1GHz"), "{bare:?}");
    let table = run("xentrace", trace("flush.txt")).stdout;
    assert!(table.contains("xenalyze assumes") && table.contains("Domain 32767 (idle"), "{table}");
}

#[test]
fn two_traces_are_compared_with_the_largest_change_first() {
    let words = format!("xentrace --json {}", trace("idle.txt").display());
    let rows = run(&words, trace("flush.txt")).clean_rows();
    let counts = rows.iter().filter(|row| row["kind"] == "change" && row["before"].is_u64());
    let sizes = Vec::from_iter(counts.map(|row| row["change_per_second"].as_f64().unwrap().abs()));
    assert!(sizes.len() > 10 && sizes.is_sorted_by(|a, b| a >= b), "{sizes:?}");
    let mapping = rows
        .iter()
        .find(|row| has(row, &json!({"domain": 0, "measure": "hypercall.mmu_update"})))
        .unwrap();
    for (side, file) in [("before", "idle.txt"), ("after", "flush.txt")] {
        let text = fs::read_to_string(trace(file)).unwrap();
        let word = |start: &str, place| {
            text.lines()
                .find(|line| line.trim().starts_with(start))?
                .split_whitespace()
                .nth(place)?
                .parse::<f64>()
                .ok()
        };
        let (count, seconds) = (word("mmu_update", 3).unwrap(), word("Total time", 2).unwrap());
        assert_eq!(mapping[side], count);
        assert!(
            (mapping[format!("{side}_per_second")].as_f64().unwrap() - count / seconds).abs()
                < 1e-6
        );
    }
}

#[test]
fn lost_records_give_a_warning() {
    let lost = run("xentrace --json", trace("lost.txt"));
    assert!(lost.status == Some(0) && lost.stderr.contains("records were lost"), "{lost:?}");
    assert_eq!(lost.rows()[0]["lost_seconds"], 0.71);
}

#[test]
fn a_summary_reads_the_same_however_it_was_saved() -> Result {
    let (text, file) = (fs::read_to_string(trace("quiet.txt"))?, tempfile::NamedTempFile::new()?);
    let expected = without_file(run("xentrace --json", trace("quiet.txt")).clean_rows());
    let pasted = format!(
        "root@host:~# xenalyze --summary t.bin | grep -A999 'Total time: '\nCreating domain 0\nleaving INIT{text}root@host:~# "
    );
    let wide = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let forms =
        [format!("\u{feff}{}", text.replace('\n', "\r\n")), text.replace('\n', " \n\n"), pasted];
    for form in forms.into_iter().map(String::into_bytes).chain([wide]) {
        fs::write(&file, form)?;
        assert_eq!(without_file(run("xentrace --json", file.path()).clean_rows()), expected);
    }
    Ok(())
}

#[test]
fn a_file_that_is_no_whole_trace_is_an_error() -> Result {
    let (text, raw) = (fs::read(trace("quiet.txt"))?, fs::read(trace("quiet.bin"))?);
    let file = tempfile::NamedTempFile::new()?;
    let garbled =
        String::from_utf8(text.clone())?.replacen("  hypercall  ", "  hypercall  \x1b[2J", 1);
    for (bytes, cause) in [
        (&b""[..], "line 1: it is empty"),
        (b"name,value\na,1\n", "line 2: it ends here"),
        (&text[..text.len() / 2], "cut off"),
        (&[&text[..], &text].concat(), "a second summary"),
        (garbled.as_bytes(), r"no whole number: "),
        (&vec![0; 2 << 20], "line 1: it is too long"),
        (&raw[..raw.len() - 100], "the trace is cut off"),
    ] {
        fs::write(&file, bytes)?;
        let outcome = with_xenalyze("xentrace", file.path())?;
        outcome.assert_error(cause);
        assert!(outcome.stdout.is_empty() && !outcome.stderr.contains('\x1b'), "{outcome:?}");
    }
    let mut alone = Command::new(PROGRAM);
    Outcome::of(alone.arg("xentrace").arg(trace("quiet.bin")).env("PATH", "/absent"))
        .assert_error("xenalyze cannot be run");
    Ok(())
}
