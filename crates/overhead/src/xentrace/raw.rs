//! A file that `xentrace` wrote. `xenalyze` sums it up, but passes over a cut and does not count
//! lost records, and before Xen 4.19 it must be told whose processors ran. So the records are
//! skimmed first. Their layout is that of Xen's public `trace.h`.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::path::Path;
use std::process::{Command, Stdio};

use super::{HINT, Summary, parse};
use crate::error::quoted;
use crate::{Error, Result};

/// `TRC_TRACE_CPU_CHANGE` with its two data: a processor, and how many bytes of its records follow.
const WINDOW: u32 = 0x2001_f003;
const LOST_RECORDS: u32 = 0x0001_f001;
/// `TRC_HVM_VMEXIT`, whose first datum is the reason, and its flag for a 64-bit guest.
const EXIT: u32 = 0x0008_1002;
const WIDE: u32 = 0x100;
/// Intel has no reasons here, and AMD has those for interrupts, hypercalls and page faults.
const AMD_REASONS: std::ops::RangeInclusive<u32> = 0x60..=0x403;

#[derive(Debug, Default, PartialEq)]
struct Skimmed {
    lost: u64,
    has_amd_exits: bool,
}

pub(super) fn starts_trace(front: &[u8]) -> bool {
    front.starts_with(&WINDOW.to_le_bytes())
}

/// Has `xenalyze` write its summary into `text`, and reads that.
pub(crate) fn summarise(path: &Path, text: &mut File) -> Result<Summary> {
    let failed = |error: io::Error| Error::reading(path, error, HINT);
    if !path.is_file() {
        return Err(Error::reading(
            path,
            "a raw trace cannot come through a pipe",
            "save it in a file",
        ));
    }
    let skimmed = skim(BufReader::with_capacity(1 << 16, File::open(path).map_err(failed)?))
        .map_err(|cause| {
            Error::reading(
                path,
                cause,
                "stop `xentrace` with Ctrl-C or -T, and copy all of its file",
            )
        })?;

    let mut xenalyze = Command::new("xenalyze");
    xenalyze.arg("--summary").args(skimmed.has_amd_exits.then_some("--svm-mode"));
    xenalyze.arg(std::path::absolute(path).map_err(failed)?);
    xenalyze.stdin(Stdio::null()).stdout(text.try_clone().map_err(failed)?).stderr(Stdio::piped());
    let mut xenalyze = xenalyze.spawn().map_err(|error| {
        let hint =
            "install it (xen-utils-common on Debian), or give the output of `xenalyze --summary`";
        Error::reading(
            path,
            format!("it is a raw trace, and xenalyze cannot be run: {error}"),
            hint,
        )
    })?;
    let remarks =
        xenalyze.stderr.take().into_iter().flat_map(|pipe| BufReader::new(pipe).split(b'\n'));
    let last_remarks = remarks
        .map_while(io::Result::ok)
        .fold([Vec::new(), Vec::new()], |[_, last], next| [last, next]);
    let status = xenalyze.wait().map_err(failed)?;
    if !status.success() {
        let remarks = quoted(String::from_utf8_lossy(&last_remarks.join(&b' ')).trim());
        let hint = "use the xenalyze of the Xen release that was traced";
        return Err(Error::reading(path, format!("xenalyze failed ({status}): {remarks}"), hint));
    }

    text.rewind().map_err(failed)?;
    let mut summary = parse::summary(text).map_err(|cause| {
        let hint = "trace the scheduler too, as `xentrace` does unless -e leaves it out";
        Error::reading(path, format!("in xenalyze's summary of it, {cause}"), hint)
    })?;
    if skimmed.lost > 0 {
        summary
            .warnings
            .insert(0, format!("Xen lost {} records, since its buffers were full", skimmed.lost));
    }
    Ok(summary)
}

fn skim(mut input: impl BufRead) -> Result<Skimmed, String> {
    let (mut skimmed, mut offset, mut window_end) = (Skimmed::default(), 0_u64, 0);
    let cut_off = |offset, error: io::Error| match error.kind() {
        io::ErrorKind::UnexpectedEof => format!("byte {offset}: the trace is cut off"),
        _ => error.to_string(),
    };
    while offset < window_end || !input.fill_buf().map_err(|error| error.to_string())?.is_empty() {
        let (header, [first, second], len) =
            record(&mut input).map_err(|error| cut_off(offset, error))?;
        if offset >= window_end {
            if header != WINDOW {
                return Err(format!("byte {offset}: the trace is damaged"));
            }
            window_end = offset + len + u64::from(second);
        }
        offset += len;
        if offset > window_end {
            return Err(format!("byte {}: the trace is damaged", offset - len));
        }
        match header & 0x0fff_ffff {
            LOST_RECORDS => skimmed.lost += u64::from(first),
            event if event & !WIDE == EXIT => skimmed.has_amd_exits |= AMD_REASONS.contains(&first),
            _ => {}
        }
    }
    Ok(skimmed)
}

/// A record is a header, a time if its top bit says so, and up to seven data. This returns the
/// header, the first two data and the length.
fn record(input: &mut impl Read) -> io::Result<(u32, [u32; 2], u64)> {
    let mut words = [[0; 4]; 10];
    input.read_exact(&mut words[0])?;
    let header = u32::from_le_bytes(words[0]);
    let data = 1 + 2 * (header >> 31) as usize;
    let len = data + (header >> 28 & 7) as usize;
    input.read_exact(words[1..len].as_flattened_mut())?;
    Ok((header, [data, data + 1].map(|word| u32::from_le_bytes(words[word])), 4 * len as u64))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn skim_words(words: &[u32]) -> Result<Skimmed, String> {
        skim(&words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>()[..])
    }

    #[rustfmt::skip]
    const TRACE: [u32; 16] = [
        WINDOW, 0, 28,                   // 28 bytes of processor 0
        0xc001_f001, 1, 0, 17, 0, 0, 0,  // a time, and 17 lost records
        WINDOW, 1, 12,                   // 12 bytes of processor 1
        0x2008_1102, 0x81, 0,            // AMD's exit for a hypercall
    ];

    #[test]
    fn lost_records_and_the_processors_maker_are_found() {
        assert_eq!(skim_words(&TRACE), Ok(Skimmed { lost: 17, has_amd_exits: true }));
        let mut intel = TRACE;
        intel[14] = 18;
        assert_eq!(skim_words(&intel), Ok(Skimmed { lost: 17, has_amd_exits: false }));
    }

    #[test]
    fn a_cut_within_a_window_is_an_error() {
        for len in (1..TRACE.len()).filter(|&len| len != 10) {
            assert!(skim_words(&TRACE[..len]).unwrap_err().contains("cut off"), "{len}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_window_of_the_wrong_size_is_an_error(size in 0..200_u32) {
            prop_assume!(size != 12);
            let mut trace = TRACE;
            trace[12] = size;
            prop_assert!(skim_words(&trace).is_err());
        }
    }
}
