//! Holds a guest still through libvirt, which keeps its only QMP socket.

use std::process::{Command, Stdio};

use exoscope_memory::{Paused, Refusal};

use crate::Opened;
use crate::guardian::Guardian;

const BY_HAND: &str = "`virsh resume` resumes it";

impl Opened {
    /// What the system's libvirt knows it by, if it is a guest of that libvirt's.
    pub fn libvirt_domain(&self) -> Option<&str> {
        // Any user can give a QEMU another's name, but cannot write libvirt's record of which process that is.
        let name = Some(&self.source.name).filter(|name| !name.contains('/'))?;
        let record = std::fs::read_to_string(format!("/run/libvirt/qemu/{name}.pid")).ok()?;
        (record.trim().parse() == Ok(self.pid()?))
            .then(|| &**self.source.uuid.as_ref().unwrap_or(name))
    }
}

/// A domain that does not run is left as it is, and gives nothing.
pub(crate) fn pause(domain: &str) -> Result<Option<Box<dyn Paused>>, Refusal> {
    if virsh("domstate", domain)? != "running" {
        return Ok(None);
    }
    let own = domain.to_owned();
    let resume = move || virsh("resume", &own).is_ok();
    let in_child = resume.clone();
    #[allow(unsafe_code)]
    // SAFETY: the child only starts a program, and takes no lock of ours.
    let guardian = unsafe { Guardian::start_prepared(|| Some(in_child), resume, &[], BY_HAND) }?;

    virsh("suspend", domain)?;
    Ok(Some(Box::new(guardian)))
}

fn virsh(order: &str, domain: &str) -> Result<String, Refusal> {
    let mut virsh = Command::new("virsh");
    virsh.args(["--connect", "qemu:///system", order, "--domain", domain]).env("LC_ALL", "C");
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim().to_owned();
    let cause = match virsh.stdin(Stdio::null()).output() {
        Ok(output) if output.status.success() => return Ok(text(&output.stdout)),
        Ok(output) => text(&output.stderr),
        Err(error) => error.to_string(),
    };
    Err(Refusal::new(
        format!("`virsh {order}` fails: {cause}"),
        "check that this user may manage the guest",
    ))
}
