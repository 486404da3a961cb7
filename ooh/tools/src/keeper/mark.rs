//! The file that ties a checkpoint to one collection of one tracker.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::BorrowedFd;

use rustix::fs::{Mode, OFlags, openat};
use serde::{Deserialize, Serialize};

const TITLE: &str = "exoscope-ooh-mark";
const VERSION: &str = "1";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Mark {
    /// A random number.
    pub tracker: u128,
    pub collection: u64,
}

impl Mark {
    /// A mark that cannot be read only costs a full checkpoint.
    pub fn read(folder: BorrowedFd<'_>, pid: u32) -> Option<Self> {
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK;
        let file = File::from(openat(folder, name(pid), flags, Mode::empty()).ok()?);
        Self::parse(&io::read_to_string(file.take(200)).ok()?)
    }

    /// With none, it leaves an empty file, since the folder may hold the mark of an earlier try.
    pub fn write(mark: Option<Self>, folder: BorrowedFd<'_>, pid: u32) -> io::Result<()> {
        let flags =
            OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let mut file = File::from(openat(folder, name(pid), flags, Mode::RUSR | Mode::WUSR)?);
        file.write_all(mark.map(Self::text).unwrap_or_default().as_bytes())
    }

    fn text(self) -> String {
        format!("{TITLE} {VERSION} {:032x} {}\n", self.tracker, self.collection)
    }

    fn parse(text: &str) -> Option<Self> {
        match text.strip_suffix('\n')?.split_whitespace().collect::<Vec<_>>()[..] {
            [TITLE, VERSION, tracker, collection] => Some(Self {
                tracker: u128::from_str_radix(tracker, 16).ok()?,
                collection: collection.parse().ok()?,
            }),
            _ => None,
        }
    }
}

fn name(pid: u32) -> String {
    format!("ooh-{pid}.mark")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_is_read_and_any_other_text_is_no_mark() {
        let text = "exoscope-ooh-mark 1 000000000000000000000000000000ab 12\n";
        let mark = Mark { tracker: 0xab, collection: 12 };
        assert_eq!((Mark::parse(text), mark.text().as_str()), (Some(mark), text));
        assert_eq!(Mark::parse(&text.replace(" 1 ", " 2 ")), None);
        assert!((0..text.len()).all(|length| Mark::parse(&text[..length]).is_none()));
    }
}
