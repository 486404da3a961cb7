//! Measures exoscope on real guests, against a baseline in the same run wherever there is one.
//!
//! Arguments choose among the groups `list`, `watch`, `cold` and `attach`.

mod attach;
mod cold;
mod list;
mod measure;
mod watch;

use anyhow::Result;

const PROGRAM: &str = env!("CARGO_BIN_EXE_exoscope");

type Group = fn() -> Result<()>;

fn main() -> Result<()> {
    let wanted: Vec<String> =
        std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let how = if exoscope_lab::has_kvm() { "run under KVM" } else { "are emulated" };
    println!("Guests {how}. Times are medians, taken on the host.");
    let groups: [(&str, Group); 4] =
        [("list", list::run), ("watch", watch::run), ("cold", cold::run), ("attach", attach::run)];
    for (name, run) in groups {
        if wanted.is_empty() || wanted.iter().any(|word| word == name) {
            println!("\n[{name}]");
            run()?;
        }
    }
    Ok(())
}
