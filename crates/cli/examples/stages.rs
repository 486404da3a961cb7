//! A guard with some of its stages left out, or with an engine that only takes time. The benchmark and
//! the tests use it.
//!
//! `stages TARGET STAGE [every-open] [filtered] [pause]` prints `ready`, and then obeys lines. A number
//! sets the milliseconds that `sleep` takes, and forgets all verdicts; it prints `ready` again.
//!
//! | stage | what is done at a use |
//! |---|---|
//! | `hooks` | nothing but the hit |
//! | `answers` | the file is found, and let pass |
//! | `reading` | it is read and hashed |
//! | `engine` | it is scanned with the file `$RULES`, or `/rules.yar` |
//! | `sleep` | an engine sleeps over it, and says `scanning` first |
//! | `inside` | as in `engine`, but through fanotify. This one runs in the guest |

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Result, bail};
use exoscope::{
    Breakpoints, Guard, GuardOptions, Hold, Judge, OpenFilter, Scanner, ScannerOptions, Site,
};
use nix::fcntl::AT_FDCWD;
use nix::sys::fanotify::{
    EventFFlags, Fanotify, FanotifyResponse, InitFlags, MarkFlags, MaskFlags, Response,
};

/// Linux's counterparts of the programs and libraries to which EagleEye's filter kept.
const EXTENSIONS: [&str; 4] = ["so", "ko", "sh", "py"];

static DELAY: AtomicU64 = AtomicU64::new(0);

fn rules() -> PathBuf {
    env::var_os("RULES").unwrap_or("/rules.yar".into()).into()
}

fn main() -> Result<()> {
    let words: Vec<String> = env::args().skip(1).collect();
    let [target, stage, choices @ ..] = &words[..] else {
        bail!("usage: stages TARGET STAGE [every-open] [filtered] [pause]");
    };
    let has = |choice: &str| choices.iter().any(|word| word == choice);
    let (mut engines, mut options) = (ScannerOptions::default(), GuardOptions::default());
    let mut filter = OpenFilter::default();
    filter
        .extensions
        .extend(EXTENSIONS.iter().filter(|_| has("filtered")).map(|&text| text.into()));
    options.policy.deny = true;
    options.policy.opens = has("every-open").then_some(filter);
    options.policy.hold = if has("pause") { Hold::Guest } else { Hold::Thread };
    engines.judge = Some(Judge::new(|_| Ok(Vec::new())));
    match stage.as_str() {
        "hooks" => return hooks(target),
        "inside" => return inside(target),
        "answers" => options.policy.size_limit = 0,
        "reading" => {}
        "engine" => (engines.judge, engines.yara) = (None, vec![rules()]),
        "sleep" => (engines.judge, engines.threads) = (Some(Judge::new(sleep)), 8),
        _ => bail!("there is no stage {stage}"),
    }
    let scanner = Scanner::new(&engines)?;
    obey(Guard::open(target, &scanner, &options)?, &scanner)
}

/// Only files that start with `#` take time, so that the shell does not.
fn sleep(bytes: &[u8]) -> Result<Vec<String>, String> {
    let delay = Duration::from_millis(DELAY.load(Relaxed));
    if bytes.starts_with(b"#") {
        if delay >= Duration::from_secs(1) {
            println!("scanning");
        }
        thread::sleep(delay);
    }
    Ok(Vec::new())
}

fn obey(mut guard: Guard, scanner: &Scanner) -> Result<()> {
    let (sender, lines) = mpsc::channel();
    thread::spawn(move || {
        io::stdin().lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
    });
    let mut is_ready = false;
    while let Some(wait) = guard.until_next_poll() {
        match lines.recv_timeout(wait).map(|line| line.trim().parse()) {
            Ok(Ok(delay)) => {
                DELAY.store(delay, Relaxed);
                scanner.reload()?;
                println!("ready");
            }
            Err(RecvTimeoutError::Timeout) => _ = guard.poll()?,
            _ => break,
        }
        if guard.setup().is_some() && !std::mem::replace(&mut is_ready, true) {
            println!("ready");
        }
    }
    Ok(guard.stop().map(drop)?)
}

/// These are the functions of Linux 6.1 that the workloads pass.
fn hooks(target: &str) -> Result<()> {
    let guest = Breakpoints::attach(target, &Default::default())?;
    let names =
        ["ima_file_check", "security_bprm_check", "security_mmap_file", "security_file_mprotect"];
    let set = |name: &str| guest.set(Site::Function(name.into()), |_| {});
    let _all: Vec<_> = names.into_iter().map(set).collect::<Result<_, _>>()?;
    println!("ready");
    io::stdin().read_line(&mut String::new())?;
    Ok(())
}

/// It has the guard's filter, and likewise remembers what has not changed.
fn inside(mount: &str) -> Result<()> {
    let rules = yara_x::compile(fs::read_to_string(rules())?.as_str())?;
    let mut scanner = yara_x::Scanner::new(&rules);
    let group = Fanotify::init(InitFlags::FAN_CLASS_CONTENT, EventFFlags::O_RDONLY)?;
    let uses = MaskFlags::FAN_OPEN_PERM | MaskFlags::FAN_OPEN_EXEC_PERM;
    group.mark(MarkFlags::FAN_MARK_ADD | MarkFlags::FAN_MARK_MOUNT, uses, AT_FDCWD, Some(mount))?;
    println!("ready");
    let mut bytes = Vec::new();
    loop {
        for event in group.read_events()? {
            let Some(file) = event.fd() else { continue };
            let path = fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
            let is_covered = event.mask().contains(MaskFlags::FAN_OPEN_EXEC_PERM)
                || path.extension().is_some_and(|own| EXTENSIONS.iter().any(|known| own == *known));
            let mut response = Response::FAN_ALLOW;
            if is_covered {
                bytes.clear();
                File::from(file.try_clone_to_owned()?).read_to_end(&mut bytes)?;
                if scanner.scan(&bytes)?.matching_rules().len() > 0 {
                    response = Response::FAN_DENY;
                } else {
                    let until_changed = MarkFlags::FAN_MARK_ADD | MarkFlags::FAN_MARK_IGNORED_MASK;
                    group.mark(until_changed, uses, file, None::<&str>)?;
                }
            }
            group.write_response(FanotifyResponse::new(file, response))?;
        }
    }
}
