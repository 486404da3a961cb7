//! The guest's shell, on which every other test leans.

use anyhow::Result;
use exoscope_lab::{Kernel, Machine};

/// Process 1 gets SIGCHLD whenever a child or an orphan stops or ends, which can be at any moment.
#[test]
fn each_command_runs_once_and_is_answered_amid_signals() -> Result<()> {
    let guest = Machine { cpus: 2, ..Machine::new(Kernel::V6_12) }.boot()?;
    guest
        .run("count=0; rounds=$(seq 100); burst() { for _ in $rounds; do kill -CHLD 1; done; }")?;
    for count in 1..=60 {
        let answer = guest.run("burst & count=$((count + 1)); usleep 1000; echo $count")?;
        assert_eq!(answer, count.to_string());
    }
    Ok(())
}
