//! A file for each check. A check says what one look shows; confirming that is the ledger's job.

mod hidden_module;
mod hidden_process;
mod idt;
mod places;
mod syscall_table;
mod user;

use std::fmt::Display;

use exoscope_linux::{Damage, Kernel, Look, LookError, Missing, Unreadable};
use exoscope_memory::{ReadPlan, Source};

use crate::{CheckName, Finding};

pub(crate) fn all() -> Vec<Runner> {
    let mut all = vec![
        Runner::new::<hidden_process::HiddenProcess>(CheckName::HiddenProcess),
        Runner::new::<hidden_module::HiddenModule>(CheckName::HiddenModule),
        Runner::new::<syscall_table::SyscallTables>(CheckName::SyscallTable),
        Runner::new::<idt::IdtGates>(CheckName::Idt),
    ];
    all.extend(user::all());
    all
}

/// A check, which may remember what it saw in earlier looks at the same boot.
trait Check: Send {
    fn run(&mut self, look: &Look<'_>) -> Result<Observation, Unreadable>;
}

/// What one look showed.
#[derive(Debug, Default)]
pub(crate) struct Observation {
    /// What seemed wrong, perhaps only because the guest was changing it.
    pub suspects: Vec<Finding>,
    /// What could not be read, and so may hide more.
    pub gaps: Vec<String>,
    /// What this kernel does not offer to be read.
    pub limits: Vec<String>,
}

/// A check, with the plan of its reads.
pub(crate) struct Runner {
    pub name: CheckName,
    check: Box<dyn Check>,
    plan: ReadPlan,
}

impl Runner {
    fn new<C: Check + Default + 'static>(name: CheckName) -> Self {
        Self { name, check: Box::new(C::default()), plan: ReadPlan::default() }
    }

    /// Takes a fresh look. The inner error is what this kernel lacks for the check.
    pub fn observe(
        &mut self,
        source: &Source,
        kernel: &Kernel,
    ) -> Result<Result<Observation, Missing>, LookError> {
        Ok(match kernel.look(source, &mut self.plan, |look| self.check.run(look))? {
            Ok(observation) => Ok(observation),
            Err(Unreadable::Memory(error)) => {
                Ok(Observation { gaps: vec![error.to_string()], ..Observation::default() })
            }
            Err(Unreadable::Missing(missing)) => Err(missing),
        })
    }
}

/// Each check, with what this kernel lacks for it.
pub fn availability(
    source: &Source,
    kernel: &Kernel,
) -> Result<Vec<(CheckName, Option<Missing>)>, LookError> {
    all()
        .into_iter()
        .map(|mut runner| Ok((runner.name, runner.observe(source, kernel)?.err())))
        .collect()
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
