//! The guest's shell, on which every other test leans.

use anyhow::Result;
use exoscope_lab::{Kernel, Machine};

/// Process 1 gets SIGCHLD whenever a child or an orphan stops or ends, which can be at any moment.
#[test]
fn each_command_runs_once_and_is_answered_amid_signals() -> Result<()> {
    // This kernel lets a sender whose nap is over in, even in the middle of a write.
    let guest = Machine::new(Kernel::V6_12_RT).boot()?;
    guest.run("count=0; rounds=$(seq 30); mkfifo /silence")?;
    guest
        .run("burst() { for _ in $rounds; do read -t 0.001 _ <>/silence; kill -CHLD 1; done; }")?;
    for count in 1..=100 {
        let answer = guest.run("burst & count=$((count + 1)); usleep 3000; echo $count")?;
        assert_eq!(answer, count.to_string());
    }
    Ok(())
}
