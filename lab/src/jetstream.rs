//! Reads a stream of NATS by its plain protocol, so as to share no client with the product.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::lines::PATIENCE;
use crate::servers::Server;

/// Gives a stream's messages in order, and waits for more.
pub struct Consumer {
    stream: BufReader<TcpStream>,
    name: String,
    /// How many messages it has asked for and not had.
    owed: usize,
}

impl Consumer {
    /// Starts at the first message.
    pub fn new(server: &Server, token: &str, name: &str) -> Result<Self> {
        let socket = TcpStream::connect(server.address)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        let mut consumer = Self {
            stream: BufReader::new(socket),
            name: format!("{name}.lab{}", std::process::id()),
            owed: 0,
        };
        let hello = json!({"verbose": false, "auth_token": token});
        write!(consumer.stream.get_ref(), "CONNECT {hello}\r\nSUB lab 1\r\n")?;
        let name_alone = consumer.name[name.len() + 1..].to_owned();
        let settings = json!({"stream_name": name, "config": {"durable_name": name_alone, "ack_policy": "none"}});
        for (order, body) in [("DELETE", String::new()), ("DURABLE.CREATE", settings.to_string())] {
            consumer.ask(order, &body)?;
            let (_, answer) = consumer.receive()?;
            ensure!(order == "DELETE" || answer["error"].is_null(), "NATS says {answer}");
        }
        Ok(consumer)
    }

    /// The next message, with its subject.
    pub fn take(&mut self) -> Result<(String, Value)> {
        if self.owed == 0 {
            self.owed = 1000;
            self.ask("MSG.NEXT", "1000")?;
        }
        self.owed -= 1;
        self.receive()
    }

    fn ask(&self, order: &str, body: &str) -> Result<()> {
        let line =
            format!("PUB $JS.API.CONSUMER.{order}.{} lab {}\r\n{body}\r\n", self.name, body.len());
        Ok(self.stream.get_ref().write_all(line.as_bytes())?)
    }

    fn receive(&mut self) -> Result<(String, Value)> {
        loop {
            let mut line = String::new();
            ensure!(
                self.stream.read_line(&mut line).context("NATS gives no more")? > 0,
                "NATS has gone"
            );
            match Vec::from_iter(line.split_whitespace())[..] {
                ["MSG", subject, .., len] => {
                    let mut body = vec![0; len.parse::<usize>()? + 2];
                    self.stream.read_exact(&mut body)?;
                    return Ok((subject.into(), serde_json::from_slice(&body)?));
                }
                ["PING"] => self.stream.get_ref().write_all(b"PONG\r\n")?,
                _ => ensure!(!line.starts_with("-ERR"), "NATS says {line}"),
            }
        }
    }
}
