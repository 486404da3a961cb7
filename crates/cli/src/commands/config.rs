//! The commands that try the service's configuration.

use std::path::{Path, PathBuf};

use exoscope_service::Line;
use exoscope_service::config::{Config, DEFAULT_PATH};
use serde_json::json;

use crate::failure::{Failure, Status};
use crate::output::table::Column::Left;
use crate::output::{self, Format, diagnostics, escaped, json, table};

#[derive(clap::Args)]
pub struct ConfigArg {
    /// The service's configuration [default: /etc/exoscope/exoscope.toml]
    #[arg(long, value_name = "FILE", value_hint = clap::ValueHint::FilePath)]
    config: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct TestArgs {
    #[command(flatten)]
    config: ConfigArg,

    /// Have the running service put this many through its spool, and do not wait for the sinks
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=1_000_000))]
    spool: Option<u64>,
}

impl ConfigArg {
    fn path(&self) -> &Path {
        self.config.as_deref().unwrap_or(Path::new(DEFAULT_PATH))
    }

    /// With no file given and none installed, every default holds. A service runs on after a bad
    /// reload, so a fault in the file must not keep it from being looked at.
    pub fn load_or_default(&self) -> Result<Config, Failure> {
        let is_absent =
            self.config.is_none() && self.path().try_exists().is_ok_and(|exists| !exists);
        if is_absent {
            return Ok(Config::default());
        }
        Config::load(self.path()).or_else(|error| {
            let config = Config::salvage(self.path()).ok_or(error.clone())?;
            diagnostics::warning(&error.message);
            Ok(config)
        })
    }
}

pub fn check(args: &ConfigArg, format: Format) -> Result<Status, Failure> {
    let (config, file) = (Config::load(args.path())?, args.path().to_string_lossy());
    let sinks = Vec::from_iter(config.sinks.iter().map(|sink| sink.name.as_str())).join(", ");
    let (budget, responses) = (config.budget.0, config.response_count());
    match format {
        Format::Json => json::print([
            json!({"file": file, "budget": budget, "sinks": sinks, "responses": responses}),
        ])?,
        Format::Table => output::print(&format!(
            "{} is valid. Budget: {}. Sinks: {}. Responses: {responses}.\n",
            escaped(&file),
            budget.map_or("none".into(), |share| format!("{:.1}% of a core", share * 100.0)),
            if sinks.is_empty() { "standard output" } else { &sinks },
        ))?,
    }
    Ok(Status::Success)
}

pub fn test_sinks(args: &TestArgs, format: Format) -> Result<Status, Failure> {
    let config = Config::load(args.config.path())?;
    if config.sinks.is_empty() {
        return Err(Failure::new(
            "the configuration has no sink",
            "add one, such as [[sink.jsonl]] with a `path`",
        ));
    }
    if let Some(count) = args.spool {
        let absent = || {
            Failure::new(
                "no service runs with this configuration",
                "start it, or leave --spool out",
            )
        };
        Line::local(&config)?.ok_or_else(absent)?.drill(count)?;
        match format {
            Format::Json => json::print([json!({"spooled": count})])?,
            Format::Table => {
                output::print(&format!("The service has spooled {count} test findings.\n"))?
            }
        }
        return Ok(Status::Success);
    }
    let outcomes = exoscope_service::test_sinks(&config);
    match format {
        Format::Json => json::print(outcomes.iter().map(
            |(sink, failure)| json!({"sink": sink, "ok": failure.is_none(), "reason": failure}),
        ))?,
        Format::Table => {
            let cells = |(sink, failure): &(String, Option<String>)| {
                vec![
                    sink.clone(),
                    failure.as_ref().map_or("yes".into(), |cause| format!("no: {cause}")),
                ]
            };
            table::print(
                &[Left("SINK"), Left("DELIVERED")],
                &Vec::from_iter(outcomes.iter().map(cells)),
            )?;
        }
    }
    match outcomes.iter().filter(|(_, failure)| failure.is_some()).count() {
        0 => Ok(Status::Success),
        failed => Err(Failure::new(
            format!("{failed} of {} sinks did not take the test finding", outcomes.len()),
            "check each one's address and credentials, and that its server runs",
        )),
    }
}
