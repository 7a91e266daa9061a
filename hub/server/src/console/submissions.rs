//! Carries a form out once, however often a double click or a reload sends it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::{Bytes, to_bytes};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::{PageRequest, html};
use crate::base::error::{Error, Result};

/// The field that tells one showing of a form from the next.
pub const ONCE: &str = "once";
/// An answer may hold a secret, so it is not repeated for long.
const ANSWER_REPEATED_FOR: Duration = Duration::from_secs(10 * 60);
/// Longer than anyone stays signed in.
const FORM_REMEMBERED_FOR: Duration = Duration::from_secs(24 * 60 * 60);

/// The user's credential, the path and the fields.
type Form = (String, &'static str, Vec<(String, String)>);
type Answer = (StatusCode, HeaderMap, Bytes);

#[derive(Default)]
pub struct Submissions(Mutex<HashMap<Form, Arc<Submission>>>);

struct Submission {
    sent_at: Instant,
    answer: OnceCell<Answer>,
}

impl Submissions {
    /// Runs `handler`, or repeats what it answered to the same form. A form that failed, or only led to a question,
    /// may be sent again.
    pub async fn answer<F>(
        self: Arc<Self>,
        request: PageRequest,
        handler: fn(PageRequest) -> F,
    ) -> Result<Response>
    where
        F: Future<Output = Result<Response>> + Send + 'static,
    {
        if request.given(ONCE).is_none() {
            return handler(request).await;
        }
        let form = (
            request
                .actor
                .principal()
                .map(|user| user.credential.clone())
                .unwrap_or_default(),
            request.path,
            request.fields.clone(),
        );
        let submission = self.find_or_add(form.clone());
        if submission.sent_at.elapsed() > ANSWER_REPEATED_FOR {
            return Err(Error::Conflict(
                "this form was carried out earlier, and is not carried out again".into(),
            ));
        }
        let carry_out = async move {
            let (head, body) = handler(request).await?.into_parts();
            Ok((
                head.status,
                head.headers,
                to_bytes(body, usize::MAX)
                    .await
                    .map_err(anyhow::Error::from)?,
            ))
        };
        // The second click of a double click ends the first request, whose work must go on.
        let task = tokio::spawn(async move {
            let answer: Result<Answer> = submission
                .answer
                .get_or_try_init(|| carry_out)
                .await
                .cloned();
            if !answer
                .as_ref()
                .is_ok_and(|(status, ..)| *status != html::QUESTION)
            {
                self.0.lock().remove(&form);
            }
            answer
        });
        Ok(task.await??.into_response())
    }

    fn find_or_add(&self, form: Form) -> Arc<Submission> {
        let mut all = self.0.lock();
        all.retain(|_, submission| submission.sent_at.elapsed() < FORM_REMEMBERED_FOR);
        let new = || {
            Arc::new(Submission {
                sent_at: Instant::now(),
                answer: OnceCell::new(),
            })
        };
        all.entry(form).or_insert_with(new).clone()
    }
}
