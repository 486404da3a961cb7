use std::{env, fs};

use exoscope::{BreakpointOptions, Breakpoints, ErrorKind};
use procfs::process::Process;
use serde_json::json;

use crate::failure::{Failure, Status};
use crate::output::diagnostics::{BOLD, YELLOW};
use crate::output::{self, Format, escaped, json};

const CAP_DAC_READ_SEARCH: u64 = 1 << 2;
const CAP_SYS_PTRACE: u64 = 1 << 19;
/// Yama's setting for "no process may read another", which lasts until the host reboots.
const NO_ATTACH: u32 = 3;

/// One thing that was examined, with the way to mend it if it is wrong.
struct Item {
    subject: String,
    detail: String,
    fix: Option<String>,
    /// Why a guest can have no breakpoints, and what would allow them. Watching needs none.
    untraceable: Option<(String, Option<String>)>,
}

pub fn run(format: Format) -> Result<Status, Failure> {
    let xen = exoscope::xen();
    // In dom0, what matters is the right to Xen's devices, not to other processes.
    let is_dom0 = xen.as_ref().is_some_and(|xen| xen.is_dom0);
    let mut items = Vec::from_iter((!is_dom0).then(rights));
    items.extend(xen.map(hypervisor));
    items.extend(guests());
    if format == Format::Json {
        let row = |item: &Item| {
            let row = json!({"subject": item.subject, "ok": item.fix.is_none(), "detail": item.detail, "fix": item.fix});
            let tracing =
                |(detail, fix): &(_, _)| json!({"trace_detail": detail, "trace_fix": fix});
            json::merge(row, item.untraceable.as_ref().map(tracing).unwrap_or_default())
        };
        json::print(items.iter().map(row))?;
    } else {
        let lines = |item: &Item| match &item.fix {
            None => {
                let mut lines = format!("ok       {}: {}\n", escaped(&item.subject), item.detail);
                if let Some((detail, Some(fix))) = &item.untraceable {
                    lines += &format!(
                        "         it cannot be traced: {detail}\n         {BOLD}for that:{BOLD:#} {fix}\n"
                    );
                }
                lines
            }
            Some(fix) => format!(
                "{YELLOW}problem{YELLOW:#}  {}: {}\n         {BOLD}fix:{BOLD:#} {fix}\n",
                escaped(&item.subject),
                item.detail
            ),
        };
        output::print(&items.iter().map(lines).collect::<String>())?;
    }
    Ok(Status::Success)
}

fn rights() -> Item {
    let capabilities =
        Process::myself().and_then(|process| process.status()).map_or(0, |status| status.capeff);
    let yama = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope")
        .ok()
        .and_then(|text| text.trim().parse().ok());
    let (detail, fix) = match yama.unwrap_or(0) {
        NO_ATTACH => (
            "Yama lets no process read another's memory, so only shared RAM and images can be read",
            Some("set kernel.yama.ptrace_scope=2 in /etc/sysctl.d, and reboot the host".into()),
        ),
        _ if capabilities & CAP_SYS_PTRACE == 0 && yama.unwrap_or(0) == 0 => {
            ("only this user's own guests can be read", Some(with_sudo()))
        }
        _ if capabilities & CAP_SYS_PTRACE == 0 => {
            ("Yama lets this user read only its own guests that have shared RAM", Some(with_sudo()))
        }
        _ if capabilities & CAP_DAC_READ_SEARCH == 0 => {
            ("every guest can be read, but other users' shared RAM is not mapped", None)
        }
        _ => ("every guest can be read", None),
    };
    Item { subject: "rights".into(), detail: detail.into(), fix, untraceable: None }
}

fn hypervisor(xen: exoscope::Xen) -> Item {
    let (detail, fix) = match xen.problem {
        None => (format!("Xen {}, whose domains can be read from this dom0", xen.version), None),
        Some(error) if xen.is_dom0 => explain(&error),
        Some(error) => (error.cause().into(), Some(error.hint().into())),
    };
    Item { subject: "xen".into(), detail, fix, untraceable: None }
}

fn explain(error: &exoscope::Error) -> (String, Option<String>) {
    let fix =
        if error.kind() == ErrorKind::PermissionDenied { with_sudo() } else { error.hint().into() };
    (error.cause().into(), Some(fix))
}

/// sudo's PATH does not have cargo's folder.
fn with_sudo() -> String {
    let program = env::current_exe().map_or("exoscope".into(), |path| path.display().to_string());
    format!("sudo '{}' vms", escaped(&program).replace('\'', r"'\''"))
}

fn guests() -> Vec<Item> {
    let item = |(vm, outcome): (exoscope::Vm, exoscope::Result<exoscope::Info>)| {
        let tracing =
            || Breakpoints::ensure_possible(&vm.target, &BreakpointOptions::default()).err();
        let ((detail, fix), untraceable) = match outcome.map(|info| (info, tracing())) {
            // Breakpoints that were left in it stall it.
            Ok((_, Some(error))) if error.kind() == ErrorKind::BadTarget => (explain(&error), None),
            Ok((info, error)) => {
                ((format!("readable: {}", info.source), None), error.as_ref().map(explain))
            }
            Err(error) => (explain(&error), None),
        };
        Item { subject: format!("guest {}", vm.name), detail, fix, untraceable }
    };
    let items: Vec<Item> = super::vms::survey(exoscope::vms()).into_iter().map(item).collect();
    if !items.is_empty() {
        return items;
    }
    let fix = "start one, or run exoscope on the host itself, outside any container; images need no guest";
    vec![Item {
        subject: "guests".into(),
        detail: "no running guest is visible".into(),
        fix: Some(fix.into()),
        untraceable: None,
    }]
}
