//! The options that `trace`, `guard` and `watch --exact` share.

use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use exoscope::{BreakpointOptions, Hiding, Method};

#[derive(clap::Args)]
#[command(next_help_heading = "Breakpoints")]
pub struct BreakpointArgs {
    /// The Unix socket of QEMU's GDB stub [default: found, or started over QMP]
    #[arg(long, value_name = "SOCKET")]
    gdb: Option<PathBuf>,

    /// How the instruction beneath a breakpoint is run [default: the cheapest that is safe]
    #[arg(long, ignore_case = true, value_parser = one_of(Method::ALL, Method::name))]
    method: Option<Method>,

    /// How breakpoints are kept from the guest [default: the best that the host has]
    #[arg(long, ignore_case = true, value_parser = one_of(Hiding::ALL, Hiding::name))]
    hiding: Option<Hiding>,

    /// Accept what is refused as unsafe, such as a method that can miss calls
    #[arg(long)]
    force: bool,
}

impl BreakpointArgs {
    pub fn options(&self) -> BreakpointOptions {
        let mut options = BreakpointOptions::default();
        (options.method, options.hiding, options.force) = (self.method, self.hiding, self.force);
        options.gdb.clone_from(&self.gdb);
        options
    }
}

fn one_of<T: Copy + Send + Sync>(
    all: &'static [T],
    name: fn(T) -> &'static str,
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(all.iter().map(|&value| name(value))).map(move |text| {
        *all.iter()
            .find(|&&value| name(value).eq_ignore_ascii_case(&text))
            .expect("clap has checked it")
    })
}
