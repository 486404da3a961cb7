//! A tracker that outlives the program that asks it. Each tracked process has a keeper of its own,
//! behind a socket in a folder that only its user can enter.

mod client;
mod mark;
mod server;

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use self::client::forget;
pub(crate) use self::client::{checkpoint, prepare};
use self::mark::Mark;
pub use self::server::keep;
use crate::{Failure, Report};

/// It is part of the socket's name, so that a keeper of another release is never asked.
const PROTOCOL: u32 = 1;

#[derive(Serialize, Deserialize)]
enum Request {
    Prepare,
    Checkpoint { since: Option<Mark> },
    Forget,
}

/// Only a checkpoint has a report. It has no mark if nothing tracks the process.
type Answer = Result<Option<(Report, Option<Mark>)>, Failure>;

/// A connection carries one message each way.
fn send(mut stream: &UnixStream, message: &impl Serialize) -> anyhow::Result<()> {
    stream.write_all(&postcard::to_stdvec(message)?)?;
    Ok(stream.shutdown(Shutdown::Write)?)
}

fn receive<T: DeserializeOwned>(mut stream: &UnixStream) -> anyhow::Result<T> {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes)?;
    anyhow::ensure!(!bytes.is_empty(), "it has ended");
    Ok(postcard::from_bytes(&bytes)?)
}
