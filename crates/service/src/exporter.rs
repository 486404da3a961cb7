//! Serves the metrics. Any user of the host can connect, and this process is privileged, so it reads
//! only the head of one request, within a size and a time.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use prometheus::TEXT_FORMAT;
use rustix::net::{Shutdown, shutdown};

use crate::hub::Hub;
use crate::{Error, metrics};

const MAX_CLIENTS: usize = 8;
const MAX_HEAD: usize = 8 << 10;
const PATIENCE: Duration = Duration::from_secs(5);
/// A page takes time that comes out of the guests' budget.
const BETWEEN_CLIENTS: Duration = Duration::from_millis(50);

/// Serves until it is dropped.
pub(crate) struct Exporter {
    pub bound: SocketAddr,
    listener: Arc<TcpListener>,
}

impl Exporter {
    pub fn start(wanted: SocketAddr, hub: Arc<Hub>) -> Result<Self, Error> {
        let listener = Arc::new(TcpListener::bind(wanted).map_err(|error| {
            Error::new(
                format!("cannot serve metrics at {wanted}: {error}"),
                r#"set `metrics` to another address, or to "off""#,
            )
        })?);
        let exporter =
            Self { bound: listener.local_addr().unwrap_or(wanted), listener: listener.clone() };
        crate::spawn("metrics", move || {
            let seats = Arc::new(());
            for client in listener.incoming() {
                let (hub, seat) = (hub.clone(), seats.clone());
                match client {
                    Err(error) if error.kind() == io::ErrorKind::InvalidInput => return,
                    Ok(client) if Arc::strong_count(&seats) <= MAX_CLIENTS + 1 => {
                        let _ = crate::spawn("scrape", move || drop((serve(client, &hub), seat)));
                    }
                    _ => {}
                }
                std::thread::sleep(BETWEEN_CLIENTS);
            }
        })?;
        Ok(exporter)
    }
}

impl Drop for Exporter {
    fn drop(&mut self) {
        // This frees the port at once, and ends the wait for a client.
        let _ = shutdown(&self.listener, Shutdown::Both);
    }
}

fn serve(mut client: TcpStream, hub: &Hub) -> io::Result<()> {
    let deadline = Instant::now() + PATIENCE;
    // A timeout of zero is an error.
    let left = || Some(deadline.saturating_duration_since(Instant::now()));
    let (mut head, mut len) = ([0; MAX_HEAD], 0);
    while !head[..len].windows(4).any(|end| end == b"\r\n\r\n") {
        client.set_read_timeout(left())?;
        match client.read(&mut head[len..])? {
            0 => return Ok(()),
            more => len += more,
        }
    }
    let (status, body) = match head.strip_prefix(b"GET /metrics") {
        Some([b' ' | b'?', ..]) => ("200 OK", metrics::page(hub)),
        _ => ("404 Not Found", "See /metrics\n".into()),
    };
    let answer = format!(
        "HTTP/1.1 {status}\r\nContent-Type: {TEXT_FORMAT}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{body}",
        body.len()
    );
    let mut rest = answer.as_bytes();
    while !rest.is_empty() {
        client.set_write_timeout(left())?;
        rest = &rest[client.write(rest)?..];
    }
    Ok(())
}
