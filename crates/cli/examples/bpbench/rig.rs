//! The program in the guest, and the programs on its host that hold the breakpoint.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use exoscope::{BreakpointOptions, Breakpoints, Hiding, Method};
use exoscope_lab::Lines;
use exoscope_lab::xen::{Dom0, Job};
use rustix::process::{Pid, Signal, kill_process};

/// What holds the breakpoint.
pub enum Holder {
    /// The library, with this method and hiding.
    Ours(&'static str),
    /// The lab's loop in C, with this method.
    Bare(&'static str),
    /// GDB, on this socket.
    Gdb(PathBuf),
}

/// Runs a line of shell in the guest.
type Shell<'a> = Box<dyn Fn(&str) -> Result<String> + 'a>;

pub struct Rig<'a> {
    shell: Shell<'a>,
    dom0: Option<&'a Dom0>,
    target: String,
    /// The guest's folder for the program's pipes.
    folder: String,
    pid: String,
    address: String,
}

pub struct Held<'a> {
    holder: &'a Holder,
    process: Process<'a>,
    lines: Lines,
}

enum Process<'a> {
    Here(Child),
    InDom0(Job<'a>),
}

pub fn hold_program() -> Result<PathBuf> {
    Ok(std::env::current_exe()?.with_file_name("hold"))
}

pub fn is_dom0() -> bool {
    exoscope::xen().is_some_and(|xen| xen.is_dom0)
}

fn output(command: &mut Command) -> Result<String> {
    let output =
        command.stderr(Stdio::inherit()).output().with_context(|| format!("{command:?}"))?;
    ensure!(output.status.success(), "{command:?} failed");
    Ok(String::from_utf8_lossy(&output.stdout).trim().into())
}

fn through(ssh: &str, line: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", &format!("{ssh} \"$1\""), "sh", line]);
    command
}

pub fn remote(ssh: &str, line: &str) -> Result<String> {
    output(&mut through(ssh, line))
}

/// Builds the program, copies it to a guest that is not the lab's, and returns its path there.
pub fn install(ssh: &str) -> Result<String> {
    let built = tempfile::NamedTempFile::new()?.into_temp_path();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/../../lab/guest/bpbench.c");
    output(Command::new("gcc").args(["-static", "-O2", "-s", source, "-o"]).arg(&built))?;
    let copy = "file=$(mktemp /tmp/bpbench.XXXXXX) && cat >$file && chmod +x $file && echo $file";
    output(through(ssh, copy).stdin(File::open(&built)?))
}

impl Holder {
    /// Why a guest does not allow it.
    pub fn problem(&self, target: &str) -> Option<String> {
        let Self::Ours(choice) = self else { return None };
        let (method, hiding) = choice.split_once(' ')?;
        let mut options = BreakpointOptions::default();
        options.method = Method::ALL.iter().copied().find(|known| known.name() == method);
        options.hiding = Hiding::ALL.iter().copied().find(|known| known.name() == hiding);
        options.force = true;
        Breakpoints::ensure_possible(target, &options)
            .err()
            .map(|error| format!("{} ({})", error.cause(), error.hint()))
    }
}

impl<'a> Rig<'a> {
    pub fn start(
        shell: Shell<'a>,
        dom0: Option<&'a Dom0>,
        target: String,
        program: &str,
    ) -> Result<Self> {
        let folder = shell("mktemp -d")?;
        // With both ends of each pipe open, it outlasts every line that uses them.
        let first = shell(&format!(
            "(cd {folder} && mkfifo in out && {{ setsid {program} 0<>in 1<>out 2>&1 & }} && head -n 1 out)"
        ))?;
        let (pid, address) = first.split_once(' ').context("the guest's program did not start")?;
        if program.starts_with('/') {
            shell(&format!("rm {program}"))?;
        }
        Ok(Self { shell, dom0, target, folder, pid: pid.into(), address: address.into() })
    }

    pub fn is_xen(&self) -> bool {
        self.dom0.is_some() || is_dom0()
    }

    pub fn ask(&self, line: &str) -> Result<String> {
        (self.shell)(&format!(
            "{{ usleep 50000 2>/dev/null; echo {line} >{0}/in; }} & head -n 1 {0}/out; wait $!",
            self.folder
        ))
    }

    pub fn hold(&self, holder: &'a Holder) -> Result<Held<'a>> {
        let Self { target, pid, address, .. } = self;
        let hold =
            if self.dom0.is_some() { "hold".into() } else { hold_program()?.display().to_string() };
        let words: Vec<String> = match holder {
            Holder::Ours(choice) => [&hold, target, pid, address]
                .into_iter()
                .cloned()
                .chain(choice.split(' ').map(Into::into))
                .collect(),
            Holder::Bare(method) => {
                ["bare", &target.replace("xen:", ""), &self.ask("frame")?, "4095", method]
                    .map(Into::into)
                    .into()
            }
            Holder::Gdb(socket) => {
                let script = socket.with_extension("script");
                std::fs::write(
                    &script,
                    format!(
                        "target remote {}\nhbreak *{address}\ncommands\nsilent\ncontinue\nend\necho ready\\n\ncontinue\n",
                        socket.display()
                    ),
                )?;
                let script = script.display().to_string();
                ["gdb", "-nx", "-batch", "-x", &script, "-ex", "info breakpoints", "-ex", "detach"]
                    .map(Into::into)
                    .into()
            }
        };
        let (process, lines) = match self.dom0 {
            Some(dom0) => {
                dom0.spawn(&words.join(" ")).map(|(job, lines)| (Process::InDom0(job), lines))?
            }
            None => {
                let mut command = Command::new(&words[0]);
                let quiet =
                    if matches!(holder, Holder::Gdb(_)) { Stdio::null() } else { Stdio::inherit() };
                command
                    .args(&words[1..])
                    .stdin(Stdio::piped())
                    .stdout(Stdio::piped())
                    .stderr(quiet);
                let mut child = command.spawn().with_context(|| words[0].clone())?;
                let lines = Lines::new(child.stdout.take().context("no output")?);
                (Process::Here(child), lines)
            }
        };
        let ready = if let Holder::Ours(choice) = holder { choice } else { "ready" };
        let said = lines.until(|line| line == ready || line.starts_with("@@exit"))?;
        ensure!(said.last().is_some_and(|line| line == ready), "{said:?}");
        Ok(Held { holder, process, lines })
    }
}

impl Drop for Rig<'_> {
    fn drop(&mut self) {
        let _ = (self.shell)(&format!("kill {}; rm -r {}", self.pid, self.folder));
    }
}

impl Held<'_> {
    /// Removes the breakpoint, and returns how often it was hit.
    pub fn release(mut self) -> Result<usize> {
        match (self.holder, &mut self.process) {
            (Holder::Ours(_), Process::InDom0(job)) => job.send("count\nend")?,
            (Holder::Ours(_), Process::Here(child)) => {
                child.stdin.take().context("no input")?.write_all(b"count\n")?
            }
            (_, Process::InDom0(job)) => job.signal("TERM")?,
            (_, Process::Here(child)) => kill_process(Pid::from_child(child), Signal::INT)?,
        }
        let lines = match &mut self.process {
            Process::InDom0(_) => self.lines.until(|line| line.starts_with("@@exit"))?,
            Process::Here(child) => {
                self.lines.rest().and_then(|lines| Ok(child.wait().map(|_| lines)?))?
            }
        };
        let count = |line: &String| {
            line.trim()
                .trim_start_matches("breakpoint already hit ")
                .split(' ')
                .next()?
                .parse()
                .ok()
        };
        lines.iter().rev().find_map(count).with_context(|| format!("no count in {lines:?}"))
    }
}
