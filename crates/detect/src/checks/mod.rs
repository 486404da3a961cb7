//! A file for each check. A check says what one look shows; confirming that is the ledger's job.

mod cpu_state;
mod credentials;
mod function_pointer;
mod guest_hang;
mod guest_panic;
mod helper_path;
mod hidden_module;
mod hidden_process;
mod idt;
mod kernel_rodata;
mod kernel_text;
mod patrol;
mod places;
mod runner;
mod syscall_table;
mod tracing_hook;
mod unowned_code;
mod user;

use std::fmt::Display;
use std::time::{Duration, Instant};

use exoscope_linux::{
    Damage, Kernel, Look, LookError, Missing, Reference, Unreadable, WrongKernel,
};
use exoscope_memory::{ReadPlan, Source};

pub(crate) use self::runner::Runner;
pub use self::tracing_hook::hooks;
use crate::archive::Notebook;
use crate::{CheckName, CheckOptions, Event, Finding};

pub(crate) fn all(setup: &Setup) -> Vec<Runner> {
    let mut all = vec![
        Runner::new::<hidden_process::HiddenProcess>(CheckName::HiddenProcess),
        Runner::new::<hidden_module::HiddenModule>(CheckName::HiddenModule),
        Runner::new::<syscall_table::SyscallTables>(CheckName::SyscallTable),
        Runner::new::<idt::IdtGates>(CheckName::Idt),
        Runner::of(CheckName::KernelText, kernel_text::KernelText::new(setup)),
        Runner::of(CheckName::KernelRodata, kernel_rodata::KernelRodata::new(setup)),
        Runner::of(CheckName::CpuState, cpu_state::CpuState::new(setup)),
        Runner::new::<function_pointer::FunctionPointers>(CheckName::FunctionPointer),
        Runner::new::<tracing_hook::TracingHooks>(CheckName::TracingHook),
        Runner::of(CheckName::UnownedCode, unowned_code::UnownedCode::new(setup)),
        Runner::new::<credentials::TaskCredentials>(CheckName::Credentials),
        Runner::new::<helper_path::HelperPaths>(CheckName::HelperPath),
    ];
    all.extend(user::all());
    all.push(Runner::new::<guest_hang::GuestHang>(CheckName::GuestHang));
    all.push(Runner::new::<guest_panic::GuestPanic>(CheckName::GuestPanic));
    all
}

/// What a check is told before its first look.
pub(crate) struct Setup {
    pub purpose: Purpose,
    pub reference: Option<Reference>,
    /// Whether it may read registers where that pauses a vCPU.
    pub may_pause: bool,
    pub notebook: Option<Notebook>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// Only to learn whether it can run.
    Probe,
    /// To cover all its ground at once.
    Once,
    /// To cover it once in this period, from a baseline.
    Watch(Duration),
}

/// When a check wants its next look.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pace {
    Periodic,
    /// It spreads its work by itself, or has next to none.
    EverySweep,
    /// It cannot yet say what it has seen.
    Undecided,
}

/// A check, which may remember what it saw in earlier looks at the same boot.
trait Check: Send {
    fn run(&mut self, look: &Look<'_>) -> Result<Observation, Unreadable>;

    /// Notes how things stand, before a watch says that it has attached.
    fn take_baseline(&mut self, _: &Look<'_>) {}

    /// Writes down what a fresh look could not tell it again.
    fn save(&self, _: &Notebook) {}

    /// Takes that up, before its baseline.
    fn restore(&mut self, _: &Look<'_>, _: &Notebook) {}

    /// Changes the time in which it covers its ground, if it spreads its work by itself.
    fn set_period(&mut self, _: Duration) {}

    /// When it saw the part that it has left alone for longest, if that was before its last look.
    fn oldest_sight(&self) -> Option<Instant> {
        None
    }

    /// Asks the hypervisor for what the next look needs.
    fn ask(&mut self, _: &Source, _: &Kernel) -> Result<(), Missing> {
        Ok(())
    }

    fn pace(&self) -> Pace {
        Pace::Periodic
    }

    /// What it has seen happen that is no finding.
    fn take_events(&mut self) -> Vec<Event> {
        Vec::new()
    }
}

/// What one look showed.
#[derive(Debug, Default)]
pub(crate) struct Observation {
    /// What seemed wrong, perhaps only because the guest was changing it.
    pub suspects: Vec<Finding>,
    /// What could not be read, and so may hide more.
    pub gaps: Vec<String>,
    /// Whether the only gap is work that the kernel has in hand, which may take it seconds.
    pub is_delayed: bool,
    /// What this kernel does not offer to be read.
    pub limits: Vec<String>,
}

/// Each check, with what this kernel lacks for it.
pub fn availability(
    source: &Source,
    kernel: &Kernel,
) -> Result<Vec<(CheckName, Option<Missing>)>, LookError> {
    all(&Setup { purpose: Purpose::Probe, reference: None, may_pause: false, notebook: None })
        .into_iter()
        .map(|mut runner| Ok((runner.name, runner.observe(source, kernel)?.err())))
        .collect()
}

/// The kernel's file, if there is one, moved to where this kernel lies.
pub(crate) fn fit_file(
    source: &Source,
    kernel: &Kernel,
    options: &CheckOptions,
) -> Result<Result<Option<Reference>, WrongKernel>, LookError> {
    let fit = |look: &Look<'_>| options.kernel.as_ref().map(|file| file.fit(look)).transpose();
    kernel.look(source, &mut ReadPlan::default(), fit)
}

/// A moment that is about one period after another, and that a guest cannot predict. It moves with
/// the period.
#[derive(Clone, Copy)]
pub(crate) struct Turn {
    pub after: Instant,
    periods: f64,
}

impl Turn {
    pub fn next(now: Instant) -> Self {
        Self { after: now, periods: 0.93 + 0.14 * fastrand::f64() }
    }

    /// One at any time in the coming period.
    pub fn scattered(now: Instant) -> Self {
        Self { after: now, periods: fastrand::f64() }
    }

    pub fn at_once(self) -> Self {
        Self { periods: 0.0, ..self }
    }

    pub fn due(self, period: Duration) -> Instant {
        self.after + Duration::from_nanos((period.as_nanos() as u64 as f64 * self.periods) as u64)
    }
}

fn left_out(missing: &[(impl Display, Missing)]) -> Vec<String> {
    missing.iter().map(|(record, missing)| format!("{record} is left out: {missing}")).collect()
}

fn gaps(damage: &[(impl Display, Damage)]) -> Vec<String> {
    damage.iter().map(|(table, damage)| damage.in_table(table)).collect()
}

/// "a", "a and b", "a, b and c", or "none".
fn series(items: impl IntoIterator<Item = impl Display>) -> String {
    let items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    match items.split_last() {
        None => "none".into(),
        Some((only, [])) => only.clone(),
        Some((last, rest)) => format!("{} and {last}", rest.join(", ")),
    }
}
