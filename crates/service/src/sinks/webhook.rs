//! A POST of each record's JSON. The address may itself be a secret, so no message has it.

use std::sync::Arc;

use ureq::Agent;
use ureq::http::header::CONTENT_TYPE;
use ureq::http::{HeaderMap, HeaderValue, Uri};
use ureq::tls::{Certificate, RootCerts, TlsConfig};

use super::{Outlet, PATIENCE, authorities};
use crate::Record;
use crate::config::Webhook;

/// These say that the server will never take this record, which must not hold up the next.
const REFUSALS: [u16; 3] = [400, 413, 422];

pub(super) struct Poster {
    agent: Agent,
    url: Uri,
    headers: HeaderMap,
}

impl Poster {
    pub fn new(settings: &Webhook) -> Result<Self, String> {
        let is_web =
            |url: &Uri| matches!(url.scheme_str(), Some("http" | "https")) && url.host().is_some();
        let url = settings
            .url
            .0
            .parse()
            .ok()
            .filter(is_web)
            .ok_or("`url` must be an address that starts with https:// or http://")?;
        let headers = settings
            .headers
            .iter()
            .map(|(name, value)| Some((name.parse().ok()?, value.0.parse().ok()?)));
        let mut headers: HeaderMap = headers
            .collect::<Option<_>>()
            .ok_or("a name or a value in `headers` has a character that HTTP forbids")?;
        headers.entry(CONTENT_TYPE).or_insert(HeaderValue::from_static("application/json"));
        let roots = if url.scheme_str() == Some("https") {
            authorities(settings.ca.as_deref())?
        } else if settings.ca.is_some() {
            return Err("`ca` needs a `url` that starts with https://".into());
        } else {
            Vec::new()
        };
        #[allow(
            deprecated,
            reason = "ring has no post-quantum key exchange, but is small and needs no CMake"
        )]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::from(
                roots.iter().map(|der| Certificate::from_der(der).to_owned()),
            ))
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        // A redirection would hand the secrets to whoever it names.
        let agent = Agent::config_builder()
            .tls_config(tls.build())
            .timeout_global(Some(PATIENCE))
            .max_redirects(0)
            .http_status_as_error(false)
            .user_agent(concat!("exoscope/", env!("CARGO_PKG_VERSION")));
        Ok(Self { agent: agent.build().into(), url, headers })
    }
}

impl Outlet for Poster {
    fn deliver(&mut self, records: &[Record]) -> Result<u64, String> {
        let mut refused = 0;
        for record in records {
            let request = self.agent.post(&self.url);
            let request = self
                .headers
                .iter()
                .fold(request, |request, (name, value)| request.header(name, value));
            let sent =
                request.header("Idempotency-Key", record.text("record_id")).send(record.json());
            let mut response = sent.map_err(|error| match error {
                ureq::Error::BadUri(_) | ureq::Error::RequireHttpsOnly(_) => {
                    "its address cannot be used".into()
                }
                error => error.to_string(),
            })?;
            // Only a connection whose answer has been read is used again.
            let _ = response.body_mut().with_config().limit(64 << 10).read_to_vec();
            match response.status() {
                status if status.is_success() => {}
                status if REFUSALS.contains(&status.as_u16()) => refused += 1,
                status => return Err(format!("the server answers {status}")),
            }
        }
        Ok(refused)
    }

    fn batch_size(&self) -> usize {
        1
    }
}
