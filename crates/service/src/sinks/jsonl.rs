//! A file of JSON Lines. It is opened for each batch, so that it can be rotated with no signal.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;

use super::Outlet;
use crate::Record;

pub(super) struct JsonLines(pub PathBuf);

impl JsonLines {
    fn append(&self, records: &[Record]) -> io::Result<()> {
        let mut options = File::options();
        let mut file = options.read(true).append(true).create(true).mode(0o640).open(&self.0)?;
        let (before, mut last) = (file.metadata()?, [b'\n']);
        if before.len() > 0 {
            file.read_exact_at(&mut last, before.len() - 1)?;
        }
        // A kill may have left half a line.
        let mut lines = String::from(if last == [b'\n'] { "" } else { "\n" });
        lines.extend(records.iter().map(|record| record.json() + "\n"));
        file.write_all(lines.as_bytes()).inspect_err(|_| drop(file.set_len(before.len())))?;
        if before.is_file() { file.sync_data() } else { Ok(()) }
    }
}

impl Outlet for JsonLines {
    fn deliver(&mut self, records: &[Record]) -> Result<u64, String> {
        self.append(records).map(|()| 0).map_err(|error| format!("{}: {error}", self.0.display()))
    }
}
