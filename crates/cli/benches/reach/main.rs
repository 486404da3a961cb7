//! Measures exoscope on real guests, against a baseline in the same run wherever there is one.
//!
//! Arguments choose among the groups `list`, `watch`, `checks`, `cold`, `images`, `volatility`, `attach`,
//! `bindings`, `xentrace`, `xen`, `guard-qemu`, `guard-xen`, `service-shared`, `service-private`, `service-images`,
//! `service-fleet` and `service-hour`.

mod attach;
mod bindings;
mod checks;
mod cold;
mod guard;
mod images;
mod list;
mod measure;
mod service;
mod watch;
mod xen;
mod xentrace;

use anyhow::Result;
use exoscope_lab::Ram;

const PROGRAM: &str = env!("CARGO_BIN_EXE_exoscope");

type Group = fn() -> Result<()>;

fn main() -> Result<()> {
    let wanted: Vec<String> =
        std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    if let [word, target] = &wanted[..]
        && word == xen::IN_DOM0
    {
        return xen::in_dom0(target);
    }
    if wanted == [service::IN_NAMESPACE] {
        return service::in_namespace();
    }
    let how = if exoscope_lab::has_kvm() { "run under KVM" } else { "are emulated" };
    println!("Guests {how}. Times are medians, taken on the host.");
    let groups: [(&str, Group); 17] = [
        ("list", list::run),
        ("watch", watch::run),
        ("checks", checks::run),
        ("cold", cold::run),
        ("images", images::run),
        ("volatility", cold::against_volatility),
        ("attach", attach::run),
        ("bindings", bindings::run),
        ("xentrace", xentrace::run),
        ("xen", xen::run),
        ("guard-qemu", guard::on_qemu),
        ("guard-xen", guard::on_xen),
        ("service-shared", || service::twenty_guests(Ram::File, "shared")),
        ("service-private", || service::twenty_guests(Ram::Private, "private")),
        ("service-images", service::two_hundred_images),
        ("service-fleet", service::ten_hosts),
        ("service-hour", service::an_hour),
    ];
    for (name, run) in groups {
        if wanted.is_empty() || wanted.iter().any(|word| word == name) {
            println!("\n[{name}]");
            run()?;
        }
    }
    Ok(())
}
