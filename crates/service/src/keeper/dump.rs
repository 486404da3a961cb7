//! Saves a guest's memory as a response. A worker fills the files, since that too parses the guest.

use std::ffi::OsString;
use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::time::Duration;

use exoscope::internal::DumpFiles;
use serde_json::{Value, json};

use super::child::{Child, News};
use crate::hub::Hub;
use crate::protocol::{Report, Task};
use crate::{Record, lock};

/// For the headers, and a guest that grows meanwhile.
const MARGIN: u64 = 64 << 20;
/// Others wait for their turn, so an image may take a minute, and one more for each of these bytes.
const BYTES_PER_MINUTE: u64 = 512 << 20;

/// Never removes an earlier image to make room, since that is evidence too.
pub(super) fn save(
    hub: &Hub,
    target: impl Fn() -> Result<OsString, String>,
    finding: &Record,
) -> Result<Value, String> {
    let (_turn, config, target) = (lock(&hub.dump_turn), hub.config(), target()?);
    let folder = config.dump_folder().ok_or("there is no folder for images")?;
    let unusable = |error: std::io::Error| format!("{}: {error}", folder.display());
    DirBuilder::new().recursive(true).mode(0o700).create(&folder).map_err(unusable)?;
    let files =
        fs::read_dir(&folder).map_err(unusable)?.filter_map(|entry| entry.ok()?.metadata().ok());
    let (used, quota) = (files.map(|file| file.blocks() * 512).sum::<u64>(), config.dumps.quota.0);
    let opened = exoscope::internal::open(&target).map_err(|error| error.cause().to_owned())?;
    let limit =
        opened.source.layouts.iter().map(|memory| memory.size()).max().unwrap_or(0) + MARGIN;
    if used + limit > quota {
        let [limit, used, quota] = [limit, used, quota].map(|bytes| bytes >> 20);
        return Err(format!(
            "it may need {limit} MiB, and {used} MiB of the quota of {quota} MiB are in use"
        ));
    }
    let plain = |field| -> String {
        finding
            .text(field)
            .chars()
            .filter(|it| it.is_ascii_alphanumeric() || "-_".contains(*it))
            .take(64)
            .collect()
    };
    let path = folder.join(format!("{}-{}-{}.elf", plain("time"), plain("vm"), plain("id")));
    let files = DumpFiles::new(&path).map_err(|error| error.to_string())?;
    let task = Task::Dump { path: path.clone(), limit };
    let mut child = Child::start(&config, (target, opened), task, &files.descriptors())
        .map_err(|error| error.message)?;
    let _watchdog = child.kill_after(Duration::from_secs(60 * (1 + limit / BYTES_PER_MINUTE)))?;
    let sha256 = loop {
        match child.next(None) {
            Ok(News::Report(Report::Dumped(sha256))) => break sha256,
            Ok(News::Report(Report::Failed(error))) => return Err(error.message),
            Ok(_) => {}
            Err(error) => return Err(child.cause_of_end(&error).message),
        }
    };
    // Only then can nothing write to them any more.
    drop(child);
    files.publish().map_err(|error| error.to_string())?;
    Ok(json!({"file": path.to_string_lossy(), "sha256": sha256}))
}
