//! NATS JetStream, which gathers the records of many hosts. The same connection answers `top`.

use std::fmt::Write;
use std::sync::Arc;
use std::time::Duration;

use async_nats::jetstream::context::PublishErrorKind;
use async_nats::jetstream::{self, stream};
use async_nats::{Client, ConnectOptions, HeaderMap, ServerAddr};
use futures_util::{StreamExt, future, stream::select};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::runtime::{Builder, Runtime};
use tokio::task::AbortHandle;
use tokio::time::timeout;

use super::{Answerer, Outlet, PATIENCE};
use crate::Record;
use crate::config::Nats;

const LONGEST_TOKEN: usize = 192;
/// The settings of a stream that has to be made. An operator may make it beforehand, with any others.
const STREAM_KEEPS: Duration = Duration::from_secs(30 * 24 * 60 * 60);
const DUPLICATE_WINDOW: Duration = Duration::from_secs(10 * 60);

/// A connection, whose work is done by whichever thread waits on its runtime.
pub(crate) struct Connection {
    pub runtime: Arc<Runtime>,
    pub client: Client,
    subject: String,
}

pub(super) struct Publisher {
    settings: Nats,
    host: String,
    answerer: Option<Answerer>,
    /// With the task that answers, whose thread also keeps the connection alive.
    connected: Option<(Connection, AbortHandle)>,
}

/// One part of a subject, whatever the text holds.
fn token(text: &str) -> String {
    let mut token = String::new();
    for byte in text.bytes() {
        if byte.is_ascii_alphanumeric() || b"-_".contains(&byte) {
            token.push(byte.into());
        } else {
            let _ = write!(token, "%{byte:02X}");
        }
    }
    token.truncate(LONGEST_TOKEN);
    if token.is_empty() { "%".into() } else { token }
}

fn servers(settings: &Nats) -> Result<Vec<ServerAddr>, String> {
    let parsed: Option<Vec<ServerAddr>> =
        settings.servers.iter().map(|server| server.0.parse().ok()).collect();
    let servers = parsed.filter(|servers| !servers.is_empty());
    let servers = servers
        .ok_or("`servers` must list addresses such as nats://HOST:4222 or tls://HOST:4222")?;
    if servers.iter().any(ServerAddr::has_user_pass) {
        return Err(
            "give `user` and `password`, or `token`, as keys of their own and not in an address"
                .into(),
        );
    }
    Ok(servers)
}

fn options(settings: &Nats) -> Result<ConnectOptions, String> {
    let mut options = ConnectOptions::new().name("exoscope").connection_timeout(PATIENCE);
    if let Some(token) = &settings.token {
        options = options.token(token.0.clone());
    }
    match (&settings.user, &settings.password) {
        (Some(user), Some(password)) => {
            options = options.user_and_password(user.clone(), password.0.clone())
        }
        (None, None) => {}
        _ => return Err("`user` and `password` go together".into()),
    }
    // What should be a path may be the secret itself.
    for (key, path) in [
        ("credentials", &settings.credentials),
        ("certificate", &settings.certificate),
        ("key", &settings.key),
    ] {
        path.as_ref()
            .map(std::fs::File::open)
            .transpose()
            .map_err(|error| format!("the file that `{key}` names: {error}"))?;
    }
    if let Some(path) = &settings.credentials {
        let parsed = std::fs::read_to_string(path).and_then(|text| options.credentials(&text));
        options = parsed.map_err(|_| "the file that `credentials` names holds none of NATS's")?;
    }
    if let Some(ca) = &settings.ca {
        super::authorities(Some(ca))?;
        options = options.add_root_certificates(ca.clone()).require_tls(true);
    }
    match (&settings.certificate, &settings.key) {
        (Some(certificate), Some(key)) => {
            CertificateDer::from_pem_file(certificate)
                .map_err(|_| "the file that `certificate` names holds no certificate in PEM")?;
            PrivateKeyDer::from_pem_file(key)
                .map_err(|_| "the file that `key` names holds no private key in PEM")?;
            Ok(options.add_client_certificate(certificate.clone(), key.clone()).require_tls(true))
        }
        (None, None) => Ok(options),
        _ => Err("`certificate` and `key` go together".into()),
    }
}

impl Connection {
    pub fn open(settings: &Nats) -> Result<Self, String> {
        let runtime = Builder::new_current_thread().enable_all().max_blocking_threads(2).build();
        let runtime = Arc::new(runtime.map_err(|error| error.to_string())?);
        let (options, servers) = (options(settings)?, servers(settings)?);
        let client = runtime.block_on(within_patience(async {
            options.connect(servers).await.map_err(|error| error.to_string())
        }))?;
        let subject = settings.subject.as_ref().map_or("exoscope", |name| &name.0).to_owned();
        Ok(Self { runtime, client, subject })
    }

    /// Where one host takes questions, or all.
    pub fn question_subject(&self, host: Option<&str>) -> String {
        format!(
            "{}.ask{}",
            self.subject,
            host.map(|host| format!(".{}", token(host))).unwrap_or_default()
        )
    }

    async fn publish(&self, records: &[Record], stream: &str) -> Result<u64, String> {
        let context = jetstream::ContextBuilder::new().timeout(PATIENCE).build(self.client.clone());
        let send = async |record: &Record| {
            let parts = ["host", "vm", "kind"].map(|name| token(record.text(name))).join(".");
            let mut headers = HeaderMap::new();
            headers.insert(async_nats::header::NATS_MESSAGE_ID, record.text("record_id"));
            let subject = format!("{}.records.{parts}", self.subject);
            context.publish_with_headers(subject, headers, record.json().into()).await?.await
        };
        let (mut refused, mut has_made_stream) = (0, false);
        loop {
            let receipts = future::join_all(records.iter().map(send)).await;
            let mut errors = Vec::from_iter(receipts.into_iter().filter_map(Result::err));
            refused = errors
                .extract_if(.., |error| error.kind() == PublishErrorKind::MaxPayloadExceeded)
                .count()
                .max(refused);
            match errors.first() {
                None => return Ok(refused as u64),
                Some(error)
                    if error.kind() != PublishErrorKind::StreamNotFound || has_made_stream =>
                {
                    return Err(error.to_string());
                }
                Some(_) => has_made_stream = true,
            }
            let config = stream::Config {
                name: stream.into(),
                subjects: vec![format!("{}.records.>", self.subject)],
                max_age: STREAM_KEEPS,
                duplicate_window: DUPLICATE_WINDOW,
                ..Default::default()
            };
            let made = context.get_or_create_stream(config).await;
            made.map_err(|error| {
                format!("no stream takes its records, and {stream} cannot be made: {error}")
            })?;
        }
    }
}

async fn within_patience<T>(job: impl Future<Output = Result<T, String>>) -> Result<T, String> {
    timeout(PATIENCE, job).await.unwrap_or(Err("the server does not answer".into()))
}

async fn answer(client: Client, subjects: [String; 2], answerer: Option<Answerer>) -> Option<()> {
    let Some(answerer) = answerer else { return std::future::pending().await };
    let [all, own] = subjects.map(|subject| client.subscribe(subject));
    let mut questions = select(all.await.ok()?, own.await.ok()?);
    while let Some(question) = questions.next().await {
        let (answerer, Some(reply)) = (answerer.clone(), question.reply) else { continue };
        // An asker could otherwise have this host write to the stream, or give JetStream an order.
        if reply.starts_with("_INBOX.") {
            let answer =
                tokio::task::spawn_blocking(move || answerer(&question.payload)).await.ok()?;
            let _ = client.publish(reply, answer.into()).await;
        }
    }
    None
}

impl Publisher {
    pub fn new(settings: &Nats, host: &str, answerer: Option<Answerer>) -> Result<Self, String> {
        servers(settings).and_then(|_| options(settings))?;
        if settings.stream.as_ref().is_some_and(|name| name.0.contains('.')) {
            return Err("a stream's name cannot have a dot".into());
        }
        let answerer = answerer.filter(|_| settings.top != Some(false));
        Ok(Self { settings: settings.clone(), host: host.into(), answerer, connected: None })
    }

    fn disconnect(&mut self) {
        self.connected.take().inspect(|(_, answering)| answering.abort());
    }
}

impl Drop for Publisher {
    fn drop(&mut self) {
        self.disconnect();
    }
}

impl Outlet for Publisher {
    fn tend(&mut self) -> Result<(), String> {
        let is_up =
            |client: &Client| client.connection_state() == async_nats::connection::State::Connected;
        if self.connected.as_ref().is_some_and(|(connection, _)| is_up(&connection.client)) {
            return Ok(());
        }
        self.disconnect();
        let connection = Connection::open(&self.settings)?;
        let subjects =
            [None, Some(self.host.as_str())].map(|host| connection.question_subject(host));
        let runtime = connection.runtime.clone();
        let task =
            runtime.spawn(answer(connection.client.clone(), subjects, self.answerer.clone()));
        self.connected = Some((connection, task.abort_handle()));
        crate::spawn("nats", move || drop(runtime.block_on(task))).map_err(|error| error.message)
    }

    fn deliver(&mut self, records: &[Record]) -> Result<u64, String> {
        self.tend()?;
        let (connection, _) = self.connected.as_ref().ok_or("it is not connected")?;
        let stream = self.settings.stream.as_ref().map_or("EXOSCOPE", |name| &name.0);
        let outcome =
            connection.runtime.block_on(within_patience(connection.publish(records, stream)));
        // What the client still holds would otherwise go out whenever the server is back.
        outcome.inspect_err(|_| self.disconnect())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_name_is_one_token_and_no_other_short_name_is_the_same(a in "(?s)[.*> %a]{0,3}.{0,8}", b in "[.%2E]{0,3}") {
            let token = super::token(&a);
            prop_assert!(!token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic() && !b".*>".contains(&byte)));
            prop_assert_eq!(token == super::token(&b), a == b);
        }
    }
}
