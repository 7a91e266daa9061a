//! Sends calls, tries again where that may help, and keeps to a cloud's throttling. It follows no redirect.

use std::collections::HashMap;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use postern_proto::Backoff;
use reqwest::redirect;
use secrecy::{ExposeSecret, SecretString};
use serde_json::Value;

use crate::call::root_cause;
use crate::{Call, CallError, Method, Reply};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// Short enough that an agent hears why before its own call ends.
const BRIEF_TIMEOUT: Duration = Duration::from_secs(8);
/// It has room for the upload of one piece of an object on a slow line.
const LONGEST_SILENCE: Duration = Duration::from_secs(180);
const ATTEMPTS: usize = 5;
/// How long a throttled call is not made again, if the cloud does not say.
const USUAL_PAUSE_SECONDS: u64 = 5;
const LONGEST_PAUSE_SECONDS: u64 = 10 * 60;
const ERROR_LIMIT: usize = 64 << 10;
/// Not a redirect: it is how Cloud Storage asks for the next piece of an upload.
const RESUME_INCOMPLETE: u16 = 308;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Patience {
    /// One short attempt, for a loop that will soon ask again.
    #[default]
    Brief,
    /// Several attempts, for a person or a backup.
    Persistent,
}

#[derive(Default)]
pub struct Http {
    patience: Patience,
    /// Made at the first call, since a hub that calls no cloud needs no CA certificates.
    client: OnceLock<Result<reqwest::Client, String>>,
    /// Until when each kind of call is throttled.
    pauses: Mutex<HashMap<String, Instant>>,
}

impl Http {
    pub fn new(patience: Patience) -> Self {
        Self {
            patience,
            ..Self::default()
        }
    }

    pub async fn send(
        &self,
        call: &Call,
        token: Option<&SecretString>,
    ) -> Result<Reply, CallError> {
        let attempts = if self.patience == Patience::Brief {
            1
        } else {
            ATTEMPTS
        };
        let mut backoff = Backoff::default();
        for _ in 1..attempts {
            match self.attempt(call, token).await {
                Err(error)
                    if error
                        .status
                        .is_none_or(|status| status == 429 || status >= 500) =>
                {
                    tokio::time::sleep(backoff.next_pause().max(self.pause_of(call))).await
                }
                outcome => return outcome,
            }
        }
        self.attempt(call, token).await
    }

    async fn attempt(&self, call: &Call, token: Option<&SecretString>) -> Result<Reply, CallError> {
        let what = &call.what;
        let pause = self.pause_of(call);
        if !pause.is_zero() {
            let message = format!("that is throttled for another {} s", pause.as_secs() + 1);
            return Err(CallError {
                status: Some(429),
                ..CallError::new(what, message)
            });
        }
        let client = self
            .client
            .get_or_init(new_client)
            .as_ref()
            .map_err(|why| CallError::new(what, why))?;
        let mut request = client.request(call.method.clone(), &call.url);
        if ![Method::GET, Method::HEAD].contains(&call.method) {
            // Both clouds refuse a write with no length, even an empty one.
            request = request
                .header("content-length", call.body.len())
                .body(call.body.clone());
        }
        for (name, value) in &call.headers {
            request = request.header(*name, value);
        }
        if let Some(token) = token {
            request = request.bearer_auth(token.expose_secret());
        }
        if self.patience == Patience::Brief {
            request = request.timeout(BRIEF_TIMEOUT);
        }
        // The URL may hold a signature.
        let response = request
            .send()
            .await
            .map_err(|cause| CallError::new(what, root_cause(&cause.without_url())))?;
        let reply = Reply {
            what: what.clone(),
            response,
        };
        match reply.status() {
            200..300 | RESUME_INCOMPLETE => Ok(reply),
            _ => Err(self.refusal(reply).await),
        }
    }

    async fn refusal(&self, reply: Reply) -> CallError {
        let what = reply.what.clone();
        let mut status = reply.status();
        let in_words = reply
            .header("x-ms-error-code")
            .map_or(reply.response.status().to_string(), Into::into);
        let seconds = reply
            .header("retry-after")
            .and_then(|text| text.parse().ok());
        let body = reply.bytes(ERROR_LIMIT).await.unwrap_or_default();
        let body: Value = serde_json::from_slice(&body).unwrap_or_default();
        // Compute Engine throttles with a 403.
        if status == 429 || body["error"]["errors"][0]["reason"] == "rateLimitExceeded" {
            status = 429;
            let pause = Duration::from_secs(
                seconds
                    .unwrap_or(USUAL_PAUSE_SECONDS)
                    .min(LONGEST_PAUSE_SECONDS),
            );
            self.pauses
                .lock()
                .insert(what.clone(), Instant::now() + pause);
        }
        let message = body["error"]["message"]
            .as_str()
            .or(body["error_description"].as_str());
        CallError {
            what,
            status: Some(status),
            message: message.map_or(in_words, postern_os::text::printable),
        }
    }

    fn pause_of(&self, call: &Call) -> Duration {
        let until = self.pauses.lock().get(&call.what).copied();
        until.map_or(Duration::ZERO, |until| {
            until.saturating_duration_since(Instant::now())
        })
    }
}

fn new_client() -> Result<reqwest::Client, String> {
    let _ = postern_proto::crypto().as_ref().clone().install_default();
    reqwest::Client::builder()
        .user_agent(concat!("postern/", env!("CARGO_PKG_VERSION")))
        .no_proxy()
        .redirect(redirect::Policy::none())
        .connect_timeout(CONNECT_TIMEOUT)
        .read_timeout(LONGEST_SILENCE)
        .build()
        .map_err(|cause| root_cause(&cause))
}
