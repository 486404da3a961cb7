//! RFC 5424, with a record's JSON as the message. That is printable ASCII, so no text can end a line.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpStream, ToSocketAddrs, UdpSocket};
use std::os::unix::net::UnixDatagram;

use super::{Outlet, PATIENCE};
use crate::config::{Syslog, SyslogAddress};
use crate::{Level, Record};

/// rsyslog takes 8,096 bytes, and reads what lies beyond them as the next message.
const USUAL_SIZE: u64 = 8000;
const LEAST_SIZE: u64 = 1024;
const MAX_DATAGRAM: u64 = 65_000;
const WARNINGS: [&str; 5] = ["uncovered", "behind", "dropped", "warning", "crashed"];

pub(super) struct Sender {
    address: SyslogAddress,
    facility: u8,
    max_size: usize,
}

impl Sender {
    pub fn new(settings: &Syslog) -> Result<Self, String> {
        let max_size = settings.max_size.map_or(USUAL_SIZE, |size| size.0);
        let is_stream = matches!(settings.address, SyslogAddress::Tcp(_));
        if max_size < LEAST_SIZE || max_size > MAX_DATAGRAM && !is_stream {
            return Err(format!(
                "`max_size` must be 1K or more, and but for TCP at most {MAX_DATAGRAM}"
            ));
        }
        Ok(Self {
            address: settings.address.clone(),
            facility: settings.facility.0,
            max_size: max_size as usize,
        })
    }

    fn message(&self, record: &Record) -> String {
        let severity = match record.level().filter(|_| record.kind() == "finding") {
            Some(Level::Critical) => 2,
            Some(Level::High) => 3,
            Some(Level::Medium) => 4,
            Some(Level::Low) => 5,
            None if WARNINGS.contains(&record.kind()) => 4,
            None => 6,
        };
        let host: String =
            record.text("host").chars().filter(char::is_ascii_graphic).take(255).collect();
        let host = if host.is_empty() { "-" } else { &host };
        let (priority, time, kind) =
            (self.facility * 8 + severity, record.text("time"), record.kind());
        let (header, mut record) =
            (format!("<{priority}>1 {time} {host} exoscope - {kind} - "), record.clone());
        record.shorten(self.max_size - header.len());
        header + &record.json()
    }

    fn send(&self, messages: &[String]) -> io::Result<()> {
        match &self.address {
            SyslogAddress::Tcp(place) => send_counted(
                each_address(place, |to| TcpStream::connect_timeout(&to, PATIENCE))?,
                messages,
            ),
            SyslogAddress::Udp(place) => {
                let socket = each_address(place, |to| {
                    let any = if to.is_ipv4() {
                        Ipv4Addr::UNSPECIFIED.into()
                    } else {
                        Ipv6Addr::UNSPECIFIED.into()
                    };
                    let socket = UdpSocket::bind(SocketAddr::new(any, 0))?;
                    socket.connect(to).map(|()| socket)
                })?;
                messages
                    .iter()
                    .try_for_each(|message| socket.send(message.as_bytes()).map(drop))?;
                socket.take_error()?.map_or(Ok(()), Err)
            }
            SyslogAddress::Unix(path) => {
                let socket = UnixDatagram::unbound()?;
                socket.set_write_timeout(Some(PATIENCE))?;
                messages
                    .iter()
                    .try_for_each(|message| socket.send_to(message.as_bytes(), path).map(drop))
            }
        }
    }
}

fn each_address<T>(place: &str, open: impl Fn(SocketAddr) -> io::Result<T>) -> io::Result<T> {
    let none = Err(io::Error::other("its name has no address"));
    place.to_socket_addrs()?.fold(none, |outcome, address| outcome.or_else(|_| open(address)))
}

/// Syslog has no receipts. But a server closes its side only when it has read to our end, and one that ends
/// with bytes unread resets the connection.
fn send_counted(mut stream: TcpStream, messages: &[String]) -> io::Result<()> {
    stream.set_write_timeout(Some(PATIENCE))?;
    stream.set_read_timeout(Some(PATIENCE))?;
    let frames: String =
        messages.iter().map(|message| format!("{} {message}", message.len())).collect();
    stream.write_all(frames.as_bytes())?;
    stream.shutdown(Shutdown::Write)?;
    match stream.read(&mut [0]) {
        Ok(0) => stream.take_error()?.map_or(Ok(()), Err),
        Ok(_) => Err(io::Error::other("the server answers, which no syslog server does")),
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
            Err(io::ErrorKind::TimedOut.into())
        }
        Err(error) => Err(error),
    }
}

impl Outlet for Sender {
    fn deliver(&mut self, records: &[Record]) -> Result<u64, String> {
        let messages = Vec::from_iter(records.iter().map(|record| self.message(record)));
        self.send(&messages).map(|()| 0).map_err(|error| error.to_string())
    }
}
