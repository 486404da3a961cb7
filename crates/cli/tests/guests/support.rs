//! Runs the command as a user would.

use std::ffi::OsStr;
use std::ops::{Deref, DerefMut};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use exoscope_lab::{Guest, Lines, Scenes, Shell};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

pub type Result<T = (), E = anyhow::Error> = std::result::Result<T, E>;

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_exoscope");

/// A module with one test for each lab kernel, which calls the function of the module's name.
/// Some of them may be left to the slow tests.
macro_rules! on_each_kernel {
    ($(#[$attribute:meta])* $test:ident) => {
        mod $test {
            $crate::support::on_each_kernel!(@ $test [$(#[$attribute])*] linux_5_10 V5_10);
            $crate::support::on_each_kernel!(@ $test [$(#[$attribute])*] linux_6_1 V6_1);
            $crate::support::on_each_kernel!(@ $test [$(#[$attribute])*] linux_6_12 V6_12);
            $crate::support::on_each_kernel!(@ $test [$(#[$attribute])*] linux_6_12_rt V6_12_RT);
            $crate::support::on_each_kernel!(@ $test [$(#[$attribute])*] linux_7 V7);
        }
    };
    ($test:ident, quick: $($quick:ident $first:ident),*; slow: $($slow:ident $second:ident),*) => {
        mod $test {
            $($crate::support::on_each_kernel!(@ $test [] $quick $first);)*
            $($crate::support::on_each_kernel!(@ $test [#[ignore = "slow"]] $slow $second);)*
        }
    };
    (@ $test:ident [$(#[$attribute:meta])*] $name:ident $kernel:ident) => {
        #[test]
        $(#[$attribute])*
        fn $name() -> $crate::support::Result {
            super::$test(exoscope_lab::Kernel::$kernel)
        }
    };
}
pub(crate) use on_each_kernel;

#[derive(Debug)]
pub struct Outcome {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let text = |bytes| String::from_utf8(bytes).expect("the output is UTF-8");
        Self {
            status: output.status.code(),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }

    pub fn rows(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).expect(line)).collect()
    }

    /// The rows of a run that had nothing to warn of.
    #[track_caller]
    pub fn clean_rows(&self) -> Vec<Value> {
        assert_eq!((self.status, self.warnings()), (Some(0), Vec::new()), "{}", self.stdout);
        self.rows()
    }

    pub fn warnings(&self) -> Vec<&str> {
        self.stderr.lines().filter(|line| !is_limit_of_source(line)).collect()
    }

    #[track_caller]
    pub fn assert_error(&self, cause: &str) {
        assert_eq!(self.status, Some(2), "{self:?}");
        let error =
            self.stderr.lines().find(|line| line.starts_with("error: ")).unwrap_or_default();
        assert!(error.contains(cause), "no {cause:?} in {self:?}");
        assert!(self.stderr.contains("\nhint: "), "{self:?}");
    }
}

/// What `check` and `watch` say of each image, of each guest that has no monitor, and of a kernel that
/// was built with no tree of modules or array of pages.
fn is_limit_of_source(line: &str) -> bool {
    line.ends_with(": it needs a running guest")
        || line.ends_with("so only the kernel's copies are checked")
        || line.ends_with("types have no member mod_tree_root.root")
        || line.ends_with("(CONFIG_SPARSEMEM_VMEMMAP)")
}

/// Runs `exoscope WORDS TARGET`.
pub fn run(words: &str, target: impl AsRef<OsStr>) -> Outcome {
    Outcome::of(Command::new(PROGRAM).args(words.split(' ')).arg(target))
}

pub fn qmp(guest: &Guest) -> String {
    format!("qmp:{}", guest.qmp_socket().display())
}

/// What `exoscope watch --json` prints.
pub struct Records {
    pub lines: Lines,
    /// Every record that has been waited for or passed over.
    pub seen: Vec<Value>,
}

impl Records {
    pub fn new(lines: Lines) -> Self {
        Self { lines, seen: Vec::new() }
    }

    /// Waits for the next record of this kind.
    pub fn next(&mut self, kind: &str) -> Result<Value> {
        self.next_where(kind, |_| true)
    }

    pub fn next_where(&mut self, kind: &str, wanted: impl Fn(&Value) -> bool) -> Result<Value> {
        self.lines.until(|line| {
            // In dom0, warnings come among the records, and an HVM guest takes minutes to boot.
            if line.starts_with("warning: hvm: waiting for the guest to boot") {
                return false;
            }
            let record: Value = serde_json::from_str(line).expect(line);
            let is_wanted = record["kind"] == kind && wanted(&record);
            self.seen.push(record);
            is_wanted
        })?;
        Ok(self.seen.last().unwrap().clone())
    }

    /// Starts a process and waits for its report, which shows that sweeps go on and have caught up.
    pub fn sync(&mut self, guest: &Shell) -> Result {
        let pid = guest.start_idle("marker")?;
        self.next_where("process-start", |record| record["pid"] == pid).map(drop)
    }

    pub fn of_kind(&self, kind: &str) -> Vec<&Value> {
        self.seen.iter().filter(|record| record["kind"] == kind).collect()
    }
}

/// `exoscope watch --json`, running on this host.
pub struct Watching {
    child: Child,
    records: Records,
    pub stderr: Lines,
}

impl Deref for Watching {
    type Target = Records;

    fn deref(&self) -> &Records {
        &self.records
    }
}

impl DerefMut for Watching {
    fn deref_mut(&mut self) -> &mut Records {
        &mut self.records
    }
}

impl Watching {
    pub fn start(options: &[&str], target: impl AsRef<OsStr>) -> Result<Self> {
        let mut command = Command::new(PROGRAM);
        command.args(["watch", "--json"]).args(options).arg(target);
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let (stdout, stderr) = (child.stdout.take().unwrap(), child.stderr.take().unwrap());
        Ok(Self { child, records: Records::new(Lines::new(stdout)), stderr: Lines::new(stderr) })
    }

    pub fn attached(target: impl AsRef<OsStr>) -> Result<Self> {
        let mut watching = Self::start(&[], target)?;
        watching.next("attached")?;
        Ok(watching)
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) -> Result {
        Ok(kill_process(Pid::from_child(&self.child), signal)?)
    }

    /// Waits for the command to end, and returns its status and its warnings.
    pub fn end(&mut self) -> Result<(Option<i32>, Vec<String>)> {
        let rest = self.lines.rest()?;
        self.seen.extend(rest.iter().map(|line| serde_json::from_str::<Value>(line).expect(line)));
        let warnings = self.stderr.rest()?.into_iter().filter(|line| !is_limit_of_source(line));
        Ok((self.child.wait()?.code(), warnings.collect()))
    }

    /// Presses Ctrl-C, and expects a quiet end.
    pub fn stop(&mut self) -> Result {
        self.signal(Signal::INT)?;
        assert_eq!(self.end()?, (Some(0), Vec::new()));
        assert_eq!(self.seen.last().unwrap()["kind"], "detached");
        Ok(())
    }
}

impl Drop for Watching {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Whether a record has all these fields.
pub fn has(record: &Value, fields: &Value) -> bool {
    fields.as_object().unwrap().iter().all(|(name, value)| &record[name] == value)
}

/// For a state that no event announces.
pub fn eventually<T>(what: &str, mut look: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let deadline = Instant::now() + Duration::from_secs(90);
    while Instant::now() < deadline {
        if let Some(found) = look()? {
            return Ok(found);
        }
        std::thread::sleep(Duration::from_millis(100));
    }
    anyhow::bail!("never: {what}")
}

/// A scene that fails may have stalled the guest, so it is the last.
pub fn perform(scenes: &[(&str, &dyn Fn() -> Result)]) -> Result {
    let mut played = Scenes::default();
    scenes.iter().try_for_each(|(name, scene)| {
        played.play(name, scene);
        played.verdict()
    })
}
