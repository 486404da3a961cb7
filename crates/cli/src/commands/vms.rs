use exoscope::{Guest, Info, Vm};
use serde_json::json;

use crate::failure::{Failure, Status};
use crate::output::table::Column::Left;
use crate::output::{Format, diagnostics, escaped, json, table, units};

/// Each guest, with what came of reading it as far as its processes.
pub fn survey(vms: Vec<Vm>) -> Vec<(Vm, exoscope::Result<Info>)> {
    let read = |vm: &Vm| {
        let mut guest = Guest::open(&vm.target)?;
        guest.process_names()?;
        guest.info()
    };
    vms.into_iter().map(|vm| (read(&vm), vm)).map(|(info, vm)| (vm, info)).collect()
}

pub fn run(format: Format) -> Result<Status, Failure> {
    let (vms, left_out) = super::host_guests()?;
    if let Some(problem) = left_out {
        diagnostics::warning(&format!("{problem} ({})", problem.hint()));
    }
    let guests = survey(vms);
    if format == Format::Json {
        json::print(guests.iter().map(|(vm, outcome)| {
            let (info, error) = (outcome.as_ref().ok(), outcome.as_ref().err());
            json!({
                "name": vm.name,
                "target": vm.target,
                "hypervisor": vm.hypervisor,
                "pid": vm.pid,
                "uuid": vm.uuid,
                "id": vm.id,
                "readable": info.is_some(),
                "kernel": info.and_then(|info| info.release.as_ref()).map(json::text),
                "memory_bytes": info.map(|info| info.memory_bytes),
                "reason": error.map(exoscope::Error::cause),
                "hint": error.map(exoscope::Error::hint),
            })
        }))?;
    } else if guests.is_empty() {
        diagnostics::note("No guest runs on this host.");
    } else {
        let cells = |(vm, outcome): &(Vm, exoscope::Result<Info>)| {
            let readable = match outcome {
                Ok(info) => format!(
                    "yes: Linux {}, {}",
                    units::known(info.release.as_ref()),
                    units::bytes(info.memory_bytes)
                ),
                Err(error) => format!("no: {} ({})", error.cause(), error.hint()),
            };
            vec![escaped(&vm.name), vm.hypervisor.into(), vm.target.clone(), readable]
        };
        table::print(
            &[Left("NAME"), Left("HYPERVISOR"), Left("TARGET"), Left("READABLE")],
            &guests.iter().map(cells).collect::<Vec<_>>(),
        )?;
    }
    Ok(Status::Success)
}
