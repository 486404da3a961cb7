use std::net::SocketAddr;

use exoscope::{Endpoint, HeldSocket, Socket};
use serde_json::{Value, json};

use crate::args::Target;
use crate::failure::{Failure, Status};
use crate::output::table::Column::{Left, Right};
use crate::output::{Format, json};

pub fn run(target: &Target, format: Format) -> Result<Status, Failure> {
    let columns = [
        Right("NETNS"),
        Left("PROTO"),
        Left("STATE"),
        Right("PID"),
        Left("NAME"),
        Right("FD"),
        Left("LOCAL"),
        Left("REMOTE"),
    ];
    super::on_guest(target, |guest| {
        super::print_listing(&guest.sockets()?, format, as_json, &columns, cells)
    })
}

fn as_json(HeldSocket { socket, pid, name, fd, .. }: &HeldSocket) -> Value {
    let end = |end: &Endpoint| match end {
        Endpoint::Unix(path) => json::text(path),
        _ => end.to_string().into(),
    };
    json!({
        "pid": pid,
        "protocol": protocol(socket),
        "local": end(&socket.local),
        "remote": end(&socket.remote),
        "state": socket.state.to_string(),
        "name": name.as_ref().map(json::text),
        "fd": fd,
        "type": socket.kind,
        "uid": socket.uid,
        "inode": socket.inode,
        "peer_inode": socket.peer_inode,
        "namespace": socket.namespace,
        "address": json::address(socket.address),
    })
}

fn cells(HeldSocket { socket, pid, name, fd, .. }: &HeldSocket) -> Vec<String> {
    let cells = [
        Some(socket.namespace.to_string()),
        Some(protocol(socket)),
        Some(socket.state.to_string()),
        pid.map(|pid| pid.to_string()),
        name.as_ref().map(ToString::to_string),
        fd.map(|fd| fd.to_string()),
        Some(socket.local.to_string()),
        Some(socket.remote.to_string()),
    ];
    cells.map(|cell| cell.filter(|cell| !cell.is_empty()).unwrap_or("-".into())).into()
}

/// The name of its file in `/proc/net`.
fn protocol(socket: &Socket) -> String {
    let is_ipv6 = matches!(socket.local, Endpoint::Ip(SocketAddr::V6(_)));
    format!("{}{}", socket.protocol, if is_ipv6 { "6" } else { "" })
}
