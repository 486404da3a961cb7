//! Acts on one guest's findings. Each response has a thread, so that a slow one holds up nothing else.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io::{Seek, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::mpsc::{self, SyncSender};
use std::time::{Duration, Instant};

use exoscope::CheckName;
use nix::sys::signal::SigSet;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process_group, pidfd_open};
use serde_json::{Value, json};

use super::dump;
use crate::config::{Check, Response};
use crate::guest::Guest;
use crate::hub::Hub;
use crate::{Level, Record};

const MAX_WAITING: usize = 256;
const VIRSH_PATIENCE: Duration = Duration::from_secs(10);

pub(super) struct Responder {
    hub: Arc<Hub>,
    guest: Arc<Guest>,
    lanes: Vec<Lane>,
}

struct Lane {
    response: Response,
    findings: SyncSender<Record>,
}

impl Responder {
    pub fn new(hub: Arc<Hub>, guest: Arc<Guest>) -> Self {
        Self { hub, guest, lanes: Vec::new() }
    }

    pub fn answer(&mut self, finding: &Record, check: CheckName, level: Level) {
        let config = self.hub.config();
        self.lanes.retain(|lane| config.responses().any(|response| *response == lane.response));
        let names = self.guest.state().names();
        let applies = |response: &&Response| {
            level >= response.severity
                && (response.checks.is_empty() || response.checks.contains(&Check(check)))
                && response.guests.match_any(&names)
        };
        for response in config.responses().filter(applies) {
            let index =
                self.lanes.iter().position(|lane| lane.response == *response).unwrap_or_else(
                    || {
                        let lane = self.open_lane(response.clone());
                        self.lanes.push(lane);
                        self.lanes.len() - 1
                    },
                );
            let lane = &self.lanes[index];
            if lane.findings.try_send(finding.clone()).is_err() {
                report(
                    &self.hub,
                    &self.guest,
                    finding,
                    "skip",
                    Err("too many findings wait for this response".into()),
                );
            }
        }
    }

    fn open_lane(&self, response: Response) -> Lane {
        let (findings, waiting) = mpsc::sync_channel(MAX_WAITING);
        let (hub, guest, own) = (self.hub.clone(), self.guest.clone(), response.clone());
        let mut done = HashMap::new();
        // With no thread, each finding is reported as skipped.
        let _ = crate::spawn("response", move || {
            waiting.iter().for_each(|finding| act(&hub, &guest, &own, &finding, &mut done))
        });
        Lane { response, findings }
    }
}

/// `done` has when each action last worked. One that has failed is tried for the next finding.
fn act(
    hub: &Hub,
    guest: &Guest,
    response: &Response,
    finding: &Record,
    done: &mut HashMap<&str, Instant>,
) {
    // Once its machine has ended, its target may mean another.
    let target = || {
        let state = guest.state();
        (!state.has_ended && !state.is_defunct)
            .then(|| state.target.clone())
            .ok_or("the guest has gone".to_owned())
    };
    let mut attempt = |action, job: &dyn Fn() -> Result<Value, String>| {
        if done.get(action).is_none_or(|then| then.elapsed() >= response.cool_down()) {
            let outcome = job().inspect(|_| _ = done.insert(action, Instant::now()));
            report(hub, guest, finding, action, outcome);
        }
    };
    if response.pause {
        attempt("pause", &|| pause(&target()?).map(|()| json!({})));
    }
    if response.dump {
        attempt("dump", &|| dump::save(hub, target, finding));
    }
    if let [program, arguments @ ..] = &response.run[..] {
        let input = finding.json() + "\n";
        attempt("run", &|| {
            run(Command::new(program).args(arguments), &input, response.timeout())
                .map(|()| json!({}))
        });
    }
}

fn report(
    hub: &Hub,
    guest: &Guest,
    finding: &Record,
    action: &str,
    outcome: Result<Value, String>,
) {
    let id = finding.text("id");
    let mut fields = json!({"action": action, "id": id, "ok": outcome.is_ok()});
    let how = match outcome {
        Ok(more) => {
            let file = more["file"].as_str().map(|file| format!(": {file}")).unwrap_or_default();
            more.as_object()
                .into_iter()
                .flatten()
                .for_each(|(name, value)| fields[name] = value.clone());
            format!("done{file}")
        }
        Err(reason) => {
            fields["reason"] = reason.as_str().into();
            format!("failed: {reason}")
        }
    };
    hub.tell(
        "response",
        Some(&guest.subject()),
        fields,
        &format!("{action} for finding {id} {how}"),
    );
}

fn pause(target: &OsStr) -> Result<(), String> {
    let opened = exoscope::internal::open(target).map_err(|error| error.cause().to_owned())?;
    if let Some(pause) = &opened.source.pause {
        return pause.impose().map_err(|refusal| refusal.cause);
    }
    let domain = opened
        .libvirt_domain()
        .ok_or("pausing it needs the system's libvirt, or a free QMP socket")?;
    let mut virsh = Command::new("virsh");
    run(
        virsh.args(["--connect", "qemu:///system", "suspend", "--domain", domain]),
        "",
        VIRSH_PATIENCE,
    )
}

/// There is no shell, and the finding reaches the program only as its input.
fn run(command: &mut Command, input: &str, patience: Duration) -> Result<(), String> {
    let name = command.get_program().to_string_lossy().into_owned();
    let mut start = || {
        // A pipe would block if the program did not read.
        let mut file = std::fs::File::from(memfd_create("finding", MemfdFlags::CLOEXEC)?);
        file.write_all(input.as_bytes())?;
        file.rewind()?;
        #[allow(unsafe_code)]
        // SAFETY: setting the mask is safe after a fork. The service blocks SIGHUP, and a child would inherit that.
        unsafe {
            command.pre_exec(|| Ok(SigSet::empty().thread_set_mask()?))
        };
        let mut child = command
            .env_remove("NOTIFY_SOCKET")
            .stdin(file)
            .stdout(Stdio::null())
            .process_group(0)
            .spawn()?;
        let (pid, timeout) = (Pid::from_child(&child), patience.try_into().ok());
        let ended = pidfd_open(pid, PidfdFlags::empty()).and_then(|process| {
            rustix::io::retry_on_intr(|| {
                poll(&mut [PollFd::new(&process, PollFlags::IN)], timeout.as_ref())
            })
        });
        if ended != Ok(1) {
            kill_process_group(pid, Signal::KILL)?;
        }
        std::io::Result::Ok(Some(child.wait()?).filter(|_| ended == Ok(1)))
    };
    match start().map_err(|error| format!("{name} cannot be run: {error}"))? {
        Some(status) if status.success() => Ok(()),
        Some(status) => Err(format!("{name} has ended with {status}")),
        None => Err(format!("{name} has been killed after {patience:?}")),
    }
}
