//! The programs that the tests of breakpoints run in a guest, with no breakpoint set.

use anyhow::Result;
use exoscope_lab::{Kernel, Machine};

#[test]
#[ignore = "only a change to these programs needs it"]
fn calls_and_bpbench_pass_their_own_checks() -> Result<()> {
    let guest = Machine { cpus: 2, ..Machine::new(Kernel::V6_1) }.boot()?;
    assert_eq!(guest.run("calls count 1001 && calls brief 3")?, "");
    guest.run("calls show && test -f /tmp/shown")?;
    let pid = guest.run("echo $(calls forever)")?;
    guest.run(&format!("calls advance && kill {pid}"))?;
    assert!(guest.run("sleep 1; calls advance").is_err());
    let hash = guest.run("calls kcore $(awk '/ _stext$/ { print $1 }' /proc/kallsyms)")?;
    assert_eq!(hash.len(), 16);

    guest.run("echo $(calls function)")?;
    let ask =
        |line| guest.run(&format!("echo {line} >/tmp/function.in; head -n1 /tmp/function.out"));
    let sum = || -> Result<String> {
        let mut hashes: Vec<String> = ask("sum")?.split(' ').map(Into::into).collect();
        hashes.dedup();
        assert_eq!(hashes.len(), 1);
        Ok(hashes.concat())
    };
    let before = sum()?;
    for line in ["call 9", "debug", "patch", "call 9", "debug"] {
        assert_eq!(ask(line)?, "ok", "{line}");
    }
    assert_ne!(sum()?, before);

    let workloads = "timer execute-breakpoint execute-page read-breakpoint read-page";
    let answers = guest.run(&format!("printf '%s 3\\n' {workloads} | bpbench"))?;
    let words = answers.lines().skip(1).map(|line| line.split(' ').collect::<Vec<_>>());
    let read: Vec<_> = words.map(|words| (words[1], words.len())).collect();
    assert_eq!(read, ["0", "0", "0", "195", "589875"].map(|value| (value, 5)));
    Ok(())
}
