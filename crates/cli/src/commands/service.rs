//! `watch` as the service, and its workers.

use std::sync::{Arc, Mutex, PoisonError};

use exoscope_service::config::{Budget, Config, GuestSection, Time};
use exoscope_service::{Record, Service};

use crate::args;
use crate::failure::{Failure, Status};
use crate::output::{self, Format, diagnostics, escaped, record};
use crate::stop::{self, HangUps, STOP};

pub fn work() -> Result<Status, Failure> {
    exoscope_service::work(record::worded).map(|()| Status::Success).map_err(|error| {
        Failure::new(
            format!("only the service can start a worker: {error}"),
            "try `exoscope watch`",
        )
    })
}

pub fn run(args: &args::Watch, format: Format) -> Result<Status, Failure> {
    let hang_ups = args.config.clone().map(|path| (HangUps::catch(), path));
    let config = match &args.config {
        Some(path) => Config::load(path)?,
        None => passing_config(args)?,
    };
    stop::on_signal()?;
    let output_failure = Arc::new(Mutex::new(None));
    let failure = output_failure.clone();
    let console = move |record: &Record, has_sinks| {
        // With nobody to tell, no guest is worth watching.
        if let Err(error) = show(record, has_sinks, format) {
            failure.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(error);
            STOP.set();
        }
    };
    let service = Service::start(config, args.targets.clone(), Box::new(console))?;
    service
        .metrics_address()
        .inspect(|address| diagnostics::note(&format!("Metrics are at http://{address}/metrics")));
    let service = Arc::new(Mutex::new(service));
    if let Some((hang_ups, path)) = hang_ups {
        let service = service.clone();
        hang_ups.on_each(move || {
            let loaded = Config::load(&path);
            service.lock().unwrap_or_else(PoisonError::into_inner).reload(loaded);
        });
    }
    let service = || service.lock().unwrap_or_else(PoisonError::into_inner);
    stop::after(args.duration);
    service().tick();
    while !STOP.wait(Service::TICK) {
        service().tick();
    }
    // A unit that is stopped has not failed because some guest could not be read.
    let is_success = service().stop() || args.config.is_some();
    let failure = output_failure.lock().unwrap_or_else(PoisonError::into_inner).take();
    failure.map_or(Ok(if is_success { Status::Success } else { Status::Error }), |error| {
        Err(error.into())
    })
}

fn passing_config(args: &args::Watch) -> Result<Config, Failure> {
    args.profile.open()?;
    let section = GuestSection {
        profile: args.profile.profile.clone(),
        interval: args.interval.map(Time),
        boot_timeout: args.boot_timeout.map(Time),
        registers: Some(args.registers),
        ..args.checks.section()?
    };
    if args.targets.is_empty() && super::host_guests()?.0.is_empty() {
        diagnostics::warning("no guest runs on this host yet; waiting for one");
    }
    Ok(Config::passing(section, args.budget.unwrap_or(Budget(None))))
}

/// What goes wrong with the service itself is on standard error, even if every sink is dead.
fn show(record: &Record, has_sinks: bool, format: Format) -> std::io::Result<()> {
    let vm = escaped(record.text("vm"));
    let about = if vm.is_empty() { String::new() } else { format!("{vm}: ") };
    let warn = || diagnostics::warning(&format!("{about}{}", record.words));
    match record.kind() {
        "warning" => warn(),
        "uncovered" => diagnostics::error(
            &format!("cannot read \"{vm}\": {}", record.words),
            record.text("hint"),
        ),
        "behind" | "dropped" if has_sinks => warn(),
        "response" if has_sinks && record.fields["ok"] != true => warn(),
        "caught-up" | "reloaded" if has_sinks => diagnostics::note(&record.words),
        _ => {}
    }
    if has_sinks || record.kind() == "warning" {
        return Ok(());
    }
    output::print(&record::of_service(record, format))
}
