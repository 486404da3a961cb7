//! Debian's builds of the servers that the service talks to. None is installed.

use std::fs;
use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::debian::{BASE_SUITE, Suite, unpacked_program};
use crate::host::output;
use crate::{Lines, cache, launch};

/// Fetches them, unless the cache has them.
pub fn files() -> Result<PathBuf> {
    cache::folder("servers", |into| {
        let suite = Suite::open(BASE_SUITE)?;
        suite.unpack_with_libraries(&["nats-server", "rsyslog"], into)?;
        suite.unpack("prometheus", &["./usr/bin/promtool"], into)
    })
}

/// Prometheus's checker of rules and metrics.
pub fn promtool() -> Result<Command> {
    unpacked_program(&files()?, "usr/bin/promtool")
}

/// A server that can be stopped and started again, at one address and with its files.
pub struct Server {
    /// Where it listens.
    pub address: SocketAddr,
    folder: TempDir,
    command: Command,
    /// What it prints once it listens.
    ready: &'static str,
    running: Option<(Child, Lines)>,
}

impl Server {
    /// NATS with JetStream, on this address of the host's own. It takes clients that have this token.
    pub fn nats(host: &str, token: &str) -> Result<Self> {
        let (address, folder) = (TcpListener::bind((host, 0))?.local_addr()?, launch::folder()?);
        let mut command = unpacked_program(&files()?, "usr/sbin/nats-server")?;
        command.args(["--jetstream", "--addr", host, "--port", &address.port().to_string()]);
        command.args(["--auth", token, "--store_dir"]).arg(folder.path());
        Self::new(address, folder, command, "Server is ready")
    }

    /// rsyslog on loopback, for TCP and UDP. [`Self::log`] gets the parts of each message, as JSON.
    pub fn rsyslog() -> Result<Self> {
        let (address, folder) =
            (TcpListener::bind("127.0.0.1:0")?.local_addr()?, launch::folder()?);
        let (root, dir, port) = (files()?, folder.path().display(), address.port());
        let parts =
            ["protocol-version", "pri", "hostname", "app-name", "msgid", "inputname", "msg"]
                .map(|part| format!(r#"property(outname="{part}" name="{part}" format="jsonf")"#));
        let settings = format!(
            r#"global(workDirectory="{dir}")
            module(load="imtcp") input(type="imtcp" address="127.0.0.1" port="{port}")
            module(load="imudp") input(type="imudp" address="127.0.0.1" port="{port}")
            template(name="parts" type="list" option.jsonf="on") {{ {} }}
            action(type="omfile" file="/dev/stderr" template="parts")"#,
            parts.join(" ")
        );
        fs::write(folder.path().join("settings"), settings)?;
        let mut command = unpacked_program(&root, "usr/sbin/rsyslogd")?;
        command.args(["-n", "-iNONE", "-f"]).arg(folder.path().join("settings"));
        command.arg("-M").arg(root.join("usr/lib/x86_64-linux-gnu/rsyslog/"));
        command.env("RSYSLOG_DFLT_LOG_INTERNAL", "1");
        Self::new(address, folder, command, "] start")
    }

    fn new(
        address: SocketAddr,
        folder: TempDir,
        mut command: Command,
        ready: &'static str,
    ) -> Result<Self> {
        launch::tie_to_thread(&mut command);
        command.stderr(Stdio::piped());
        let mut server = Self { address, folder, command, ready, running: None };
        server.start().map(|()| server)
    }

    /// Waits until it listens.
    pub fn start(&mut self) -> Result<()> {
        let mut process = self.command.spawn()?;
        let log = Lines::new(process.stderr.take().context("the server has no output")?);
        let (_, log) = self.running.insert((process, log));
        log.until(|line| line.contains(self.ready)).map(drop)
    }

    /// What it prints.
    pub fn log(&self) -> Result<&Lines> {
        Ok(&self.running.as_ref().context("the server is stopped")?.1)
    }

    /// Its process id.
    pub fn pid(&self) -> Result<u32> {
        Ok(self.running.as_ref().context("the server is stopped")?.0.id())
    }

    /// The size of its files.
    pub fn stored_bytes(&self) -> Result<u64> {
        let listing = output(Command::new("du").arg("-sb").arg(self.folder.path()))?;
        Ok(listing.split('\t').next().unwrap_or_default().parse()?)
    }

    /// Stops it as its unit would, and returns what it had yet to print.
    pub fn stop(&mut self) -> Result<Vec<String>> {
        let (mut process, log) = self.running.take().context("the server is stopped")?;
        kill_process(Pid::from_child(&process), Signal::TERM)?;
        let rest = log.rest();
        // It has closed its output, or has run out of time.
        process.kill()?;
        process.wait()?;
        rest
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some((process, _)) = &mut self.running {
            let _ = process.kill();
            let _ = process.wait();
        }
    }
}
