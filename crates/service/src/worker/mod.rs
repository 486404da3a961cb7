//! The process that parses one guest's memory. Before it gets any, it gives up every right.

mod confine;
mod watching;

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

use exoscope::Event;
use exoscope::internal::DumpFiles;
use exoscope_detect::Archive;
use exoscope_memory::Buffer;
use exoscope_sources::{Borrower, Wire};
use memmap2::MmapOptions;
use serde::de::DeserializeOwned;
use serde_bytes::ByteBuf;
use serde_json::Value;

pub(crate) use self::confine::{find_user, must_stay_root};
use self::watching::Watching;
use crate::Error;
use crate::board::Board;
use crate::protocol::{Job, Report, Task};

/// The program must call [`work`] if this is its one argument.
pub const WORKER_ARGUMENT: &str = "worker";

/// An event's kind, its fields and its words.
pub type Worded = (&'static str, Value, String);

/// The way to the supervisor.
struct Supervisor {
    wire: Wire,
    open: HashSet<String>,
}

/// Does the job that comes on standard output, which is a socket.
pub fn work(render: fn(&Event) -> Option<Worded>) -> io::Result<()> {
    confine::close_inherited()?;
    rustix::thread::set_name(c"exoscope-worker")?;
    let wire = Wire(io::stdout().as_fd().try_clone_to_owned()?.into());
    let (mut job, descriptors): (Job, _) = wire.receive_with()?;
    let open = if let Task::Watch { open, .. } = &mut job.task {
        std::mem::take(open)
    } else {
        HashSet::new()
    };
    let supervisor = Arc::new(Supervisor { wire, open });
    let in_panic = supervisor.clone();
    std::panic::set_hook(Box::new(move |panic| {
        in_panic.tell(&Report::Failed(Error::new(
            format!("its worker has {panic}"),
            "report this as a bug",
        )));
    }));
    if let Err(error) = do_job(job, descriptors, &supervisor, render) {
        supervisor.tell(&Report::Failed(error));
    }
    Ok(())
}

fn do_job(
    Job { user, task }: Job,
    descriptors: Vec<OwnedFd>,
    supervisor: &Arc<Supervisor>,
    render: fn(&Event) -> Option<Worded>,
) -> Result<(), Error> {
    let mut descriptors = descriptors.into_iter();
    let mut next = || descriptors.next().ok_or_else(|| broken(io::ErrorKind::InvalidData.into()));
    let borrower = Borrower::new(Wire(next()?.into()));
    let confine = |file_limit| {
        confine::confine(user, file_limit).map_err(|error| {
            let hint =
                "the host's kernel needs seccomp filters; or name each guest, with no --config";
            Error::new(format!("its worker cannot give up its rights: {error}"), hint)
        })
    };
    match task {
        Task::Watch { settings, effort, .. } => {
            let board = Board::map(&next()?.into()).map_err(broken)?;
            let options = settings
                .check_options()
                .and_then(|checks| Ok((checks, settings.profile()?)))
                .map_err(|cause| Error::new(cause, "mend the configuration"))?;
            confine(0)?;
            Watching::new(supervisor.clone(), borrower, board, settings, options, effort, render)?
                .run()
        }
        Task::Dump { path, limit } => {
            let files = DumpFiles::adopt([next()?.into(), next()?.into()], Path::new(&path));
            confine(limit)?;
            supervisor.tell(&Report::Dumped(files.fill(&borrower.open().map_err(broken)?)?.sha256));
            Ok(())
        }
    }
}

fn broken(error: io::Error) -> Error {
    Error::new(
        format!("its worker cannot take it over: {error}"),
        "check the limits on files and memory",
    )
}

impl Supervisor {
    /// If the supervisor has gone, the worker's input has ended too.
    fn tell(&self, report: &Report) {
        let _ = self.wire.send(report, &[]);
    }

    fn ask<T: DeserializeOwned>(&self, report: &Report) -> Option<T> {
        self.wire.send(report, &[]).and_then(|()| self.wire.receive()).ok()
    }
}

impl Archive for Supervisor {
    fn get(&self, key: &str) -> Option<Vec<u8>> {
        self.ask::<Option<ByteBuf>>(&Report::Get(key.into()))?.map(ByteBuf::into_vec)
    }

    fn put(&self, key: &str, bytes: &[u8]) -> bool {
        self.ask(&Report::Put(key.into(), ByteBuf::from(bytes))) == Some(true)
    }

    fn remove(&self, prefix: &str) {
        self.tell(&Report::Remove(prefix.into()));
    }

    fn is_open(&self, finding: &str) -> bool {
        self.open.contains(finding)
    }

    #[allow(unsafe_code)]
    fn share(&self, bytes: &[u8]) -> Option<Buffer> {
        self.tell(&Report::Share(bytes.len() as u64));
        (&self.wire.0).write_all(bytes).ok()?;
        let ((), mut descriptors) = self.wire.receive_with().ok()?;
        let file = File::from(descriptors.pop()?);
        // SAFETY: the supervisor has sealed the file against every change.
        Some(unsafe { MmapOptions::new().map_copy(&file) }.ok()?.into())
    }
}
