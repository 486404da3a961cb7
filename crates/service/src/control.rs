//! Questions to a running service, and the ways by which they reach it.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use crate::config::{Config, Destination};
use crate::hub::Hub;
use crate::journal::Change;
use crate::sinks::nats::Connection;
use crate::sinks::test_finding;
use crate::status::{GuestDetail, HostStatus, Question};
use crate::{Error, tame};

const MAX_QUESTION: u64 = 4096;
const PATIENCE: Duration = Duration::from_secs(3);
/// A drill waits for the disk, a part at a time.
const DRILL_PART: u64 = 2000;
const DRILL_PATIENCE: Duration = Duration::from_secs(600);
/// All of a fleet's hosts have answered once none has for this long.
const SILENCE: Duration = Duration::from_millis(500);

/// The answer, in JSON. One from afar can only look.
pub(crate) fn answer(hub: &Hub, question: &[u8], is_local: bool) -> Vec<u8> {
    let answer = match (serde_json::from_slice(question), &hub.journal) {
        (Ok(Question::Host), _) => serde_json::to_vec(&hub.host_status()),
        (Ok(Question::Guest { key }), _) => serde_json::to_vec(&hub.detail(&key)),
        (Ok(Question::Drill { count }), Some(journal)) if is_local => {
            let host = hub.config().host();
            for left in (0..count).rev() {
                journal.push(test_finding(&host), Change::None);
                if left % DRILL_PART == 0 {
                    journal.flush();
                }
            }
            serde_json::to_vec(&count)
        }
        _ => Ok(b"null".into()),
    };
    answer.unwrap_or_default()
}

/// A socket's path can have only some 100 bytes, and the folder's own may have more.
fn at_socket<T>(state: &Path, job: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    let folder = File::open(state)?;
    job(Path::new(&format!("/proc/self/fd/{}/control", folder.as_raw_fd())))
}

pub(crate) fn listen(state: &Path, hub: Arc<Hub>) -> Result<(), Error> {
    let listener = at_socket(state, |path| {
        let _ = fs::remove_file(path);
        let listener = UnixListener::bind(path)?;
        fs::set_permissions(path, Permissions::from_mode(0o600)).map(|()| listener)
    });
    let failure = |error| {
        Error::new(
            format!("cannot make a socket in {}: {error}", state.display()),
            "check that folder",
        )
    };
    let listener = listener.map_err(failure)?;
    let serve = move |mut stream: UnixStream| {
        let mut question = Vec::new();
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.set_write_timeout(Some(PATIENCE))?;
        (&stream).take(MAX_QUESTION).read_to_end(&mut question)?;
        stream.write_all(&answer(&hub, &question, true))
    };
    crate::spawn("control", move || {
        for stream in listener.incoming() {
            let serve = serve.clone();
            match stream {
                Ok(stream) => drop(crate::spawn("question", move || drop(serve(stream)))),
                Err(_) => std::thread::sleep(PATIENCE),
            }
        }
    })
}

/// The way to one service, or to all of a fleet's.
pub struct Line(Way);

enum Way {
    Within(Arc<Hub>),
    Socket(Box<Path>),
    Fleet(Connection),
}

impl Line {
    pub(crate) fn within(hub: Arc<Hub>) -> Self {
        Self(Way::Within(hub))
    }

    /// To the service that runs with this configuration, if one does.
    pub fn local(config: &Config) -> Result<Option<Self>, Error> {
        let Some(state) = config.state.as_deref() else { return Ok(None) };
        match at_socket(state, |path| UnixStream::connect(path)) {
            Ok(_) => Ok(Some(Self(Way::Socket(state.into())))),
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) =>
            {
                Ok(None)
            }
            Err(error) => Err(Error::new(
                format!("cannot reach the service through {}: {error}", state.display()),
                "run as root",
            )),
        }
    }

    /// To every host that uses the NATS of this configuration's first such sink.
    pub fn fleet(config: &Config) -> Result<Self, Error> {
        let nats = config.sinks.iter().find_map(|sink| {
            if let Destination::Nats(nats) = &sink.destination { Some(nats) } else { None }
        });
        let nats = nats.ok_or_else(|| {
            Error::new(
                "the configuration has no sink for NATS",
                "give --config a file with a [[sink.nats]]",
            )
        })?;
        let failure = |cause: String| {
            Error::new(
                format!("cannot reach NATS: {}", tame(&cause)),
                "`exoscope test-sinks` tries each sink",
            )
        };
        Connection::open(nats).map(|connection| Self(Way::Fleet(connection))).map_err(failure)
    }

    /// Each host that answers.
    pub fn hosts(&self) -> Result<Vec<HostStatus>, Error> {
        self.ask(None, &Question::Host, PATIENCE)
    }

    /// One guest of one of them.
    pub fn detail(&self, host: &str, key: &str) -> Result<GuestDetail, Error> {
        Ok(self
            .ask(Some(host), &Question::Guest { key: key.into() }, PATIENCE)?
            .pop()
            .unwrap_or_default())
    }

    /// Has test findings put into the spool, and waits until they are on the disk.
    pub fn drill(&self, count: u64) -> Result<(), Error> {
        self.ask::<u64>(None, &Question::Drill { count }, DRILL_PATIENCE).map(drop)
    }

    fn ask<T: DeserializeOwned>(
        &self,
        host: Option<&str>,
        question: &Question,
        patience: Duration,
    ) -> Result<Vec<T>, Error> {
        let question = serde_json::to_vec(question).unwrap_or_default();
        let failure = |error: &dyn std::fmt::Display| {
            Error::new(format!("the service does not answer: {error}"), "check that it runs")
        };
        let answer = match &self.0 {
            Way::Within(hub) => answer(hub, &question, true),
            Way::Socket(state) => {
                ask_socket(state, &question, patience).map_err(|error| failure(&error))?
            }
            Way::Fleet(connection) => {
                let answers = connection
                    .runtime
                    .block_on(ask_fleet(connection, host, question))
                    .map_err(|error| failure(&error))?;
                return Ok(answers
                    .iter()
                    .filter_map(|answer| serde_json::from_slice(&answer.payload).ok())
                    .collect());
            }
        };
        Ok(vec![serde_json::from_slice(&answer).map_err(|error| failure(&error))?])
    }
}

fn ask_socket(state: &Path, question: &[u8], patience: Duration) -> io::Result<Vec<u8>> {
    let (mut stream, mut answer) =
        (at_socket(state, |path| UnixStream::connect(path))?, Vec::new());
    stream.set_read_timeout(Some(patience))?;
    stream.write_all(question)?;
    stream.shutdown(Shutdown::Write)?;
    stream.read_to_end(&mut answer).map(|_| answer)
}

async fn ask_fleet(
    connection: &Connection,
    host: Option<&str>,
    question: Vec<u8>,
) -> Result<Vec<async_nats::Message>, async_nats::Error> {
    let (client, mut answers) = (&connection.client, Vec::new());
    let inbox = client.new_inbox();
    let send = async {
        let replies = client.subscribe(inbox.clone()).await?;
        client
            .publish_with_reply(connection.question_subject(host), inbox, question.into())
            .await?;
        client.flush().await?;
        Ok::<_, async_nats::Error>(replies)
    };
    let mut replies = timeout(PATIENCE, send).await.map_err(|_| "NATS cannot be reached")??;
    while let Ok(Some(reply)) =
        timeout(if answers.is_empty() { PATIENCE } else { SILENCE }, replies.next()).await
    {
        // The server says at once if nobody listens.
        let is_last = host.is_some() || reply.status.is_some();
        answers.push(reply);
        if is_last {
            break;
        }
    }
    Ok(answers)
}
