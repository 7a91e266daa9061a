//! Audits what a user tried and did not get done. What is done is audited in the transaction that does it.

use std::time::Duration;

use postern_model::{Actor, AuditAction, AuditOutcome};
use postern_os::text::sanitize;
use postern_store::Store;

use crate::base::error::{Error, Result};

/// The store may be the very thing that has failed.
const WRITE_TIMEOUT: Duration = Duration::from_secs(5);
/// So that a user who may change nothing cannot fill the store.
const LINES_OF_A_DENIAL: usize = 20;

pub struct Attempt<'a> {
    store: &'a Store,
    actor: &'a Actor,
    action: AuditAction,
    subject: String,
    /// What was asked for. Every user may read it, so it holds no secret.
    request: Vec<String>,
    /// Whether an error about the request could quote a secret.
    may_quote_a_secret: bool,
}

impl<'a> Attempt<'a> {
    pub fn new(store: &'a Store, actor: &'a Actor, action: AuditAction, subject: &str) -> Self {
        let subject = sanitize(subject).unwrap_or_default();
        Self {
            store,
            actor,
            action,
            subject,
            request: Vec::new(),
            may_quote_a_secret: false,
        }
    }

    pub fn asking_for(mut self, lines: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.request
            .extend(lines.into_iter().filter_map(|line| sanitize(line.as_ref())));
        self
    }

    pub fn may_quote_a_secret(self, may_quote_a_secret: bool) -> Self {
        Self {
            may_quote_a_secret,
            ..self
        }
    }

    pub async fn run<T>(self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let outcome = work.await;
        if let Err(error) = &outcome {
            self.record(error).await;
        }
        outcome
    }

    pub async fn record(self, error: &Error) {
        let Self {
            store,
            actor,
            action,
            subject,
            mut request,
            may_quote_a_secret,
        } = self;
        if !matches!(actor, Actor::User(_)) {
            return;
        }
        if matches!(error, Error::Denied(_)) && request.len() > LINES_OF_A_DENIAL {
            let left_out = request.split_off(LINES_OF_A_DENIAL).len();
            request.push(format!("and {left_out} more"));
        }
        let why = match error {
            Error::Invalid(_) | Error::NotFound(_) if may_quote_a_secret => {
                "the request is not valid".into()
            }
            _ => in_brief(error),
        };
        let write = async {
            let mut tx = store.write().await?;
            tx.audit_lines(outcome_of(error), actor, action, &subject, &why, &request);
            tx.commit().await
        };
        if !matches!(tokio::time::timeout(WRITE_TIMEOUT, write).await, Ok(Ok(()))) {
            tracing::error!(user = actor.name(), %action, subject, "cannot audit an attempt: {why}");
        }
    }
}

pub fn outcome_of(error: &Error) -> AuditOutcome {
    match error {
        Error::TryAgain(_) | Error::Internal(_) => AuditOutcome::Failed,
        _ => AuditOutcome::Refused,
    }
}

/// The error as any user may read it.
pub fn in_brief(error: &Error) -> String {
    match error {
        Error::Internal(_) => "the hub failed".into(),
        Error::InvalidFile(_) => "the file is not valid".into(),
        other => sanitize(&other.to_string()).unwrap_or_default(),
    }
}
