//! The lab's own monitor connection.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};

use crate::lines::PATIENCE;

pub(crate) struct Qmp {
    stream: BufReader<UnixStream>,
    pub(crate) events: Vec<String>,
}

impl Qmp {
    pub(crate) fn new(stream: UnixStream) -> Result<Self> {
        stream.set_read_timeout(Some(PATIENCE))?;
        let mut qmp = Self { stream: BufReader::new(stream), events: Vec::new() };
        qmp.execute("qmp_capabilities", json!({}))?;
        Ok(qmp)
    }

    pub(crate) fn execute(&mut self, command: &str, arguments: Value) -> Result<Value> {
        let request = format!("{}\n", json!({"execute": command, "arguments": arguments}));
        self.stream.get_mut().write_all(request.as_bytes())?;
        loop {
            let mut line = String::new();
            ensure!(self.stream.read_line(&mut line)? > 0, "QEMU closed its monitor");
            let mut reply: Value = serde_json::from_str(&line)?;
            if let Some(event) = reply["event"].as_str() {
                self.events.push(event.to_owned());
            } else if let Some(error) = reply.get("error") {
                bail!("QEMU refused {command}: {error}");
            } else if let Some(result) = reply.get_mut("return") {
                return Ok(result.take());
            }
        }
    }
}
