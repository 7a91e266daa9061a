//! A request, its reply, and what can go wrong with either.

use std::io::Write;

use postern_cloud::Error;
pub use reqwest::Method;
use serde::de::DeserializeOwned;
use serde_json::Value;

/// Room for a page of a thousand instances.
const REPLY_LIMIT: usize = 64 << 20;

pub struct Call {
    /// What the call does, in words that follow "cannot". Calls with the same words are throttled together.
    pub(crate) what: String,
    pub(crate) method: Method,
    pub(crate) url: String,
    pub(crate) headers: Vec<(&'static str, String)>,
    pub(crate) body: Vec<u8>,
}

pub struct Reply {
    pub(crate) what: String,
    pub(crate) response: reqwest::Response,
}

#[derive(Debug)]
pub struct CallError {
    pub(crate) what: String,
    /// Unset if no answer came.
    pub status: Option<u16>,
    pub message: String,
}

impl Call {
    pub fn new(what: impl Into<String>, method: Method, url: impl Into<String>) -> Self {
        Self {
            what: what.into(),
            method,
            url: url.into(),
            headers: Vec::new(),
            body: Vec::new(),
        }
    }

    pub fn get(what: impl Into<String>, url: impl Into<String>) -> Self {
        Self::new(what, Method::GET, url)
    }

    pub fn header(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.push((name, value.to_string()));
        self
    }

    pub fn body(self, body: Vec<u8>) -> Self {
        Self { body, ..self }
    }

    pub fn json(self, body: &Value) -> Self {
        self.header("content-type", "application/json")
            .body(body.to_string().into())
    }

    pub fn form(self, fields: &[(&str, &str)]) -> Self {
        let body = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(fields)
            .finish();
        self.header("content-type", "application/x-www-form-urlencoded")
            .body(body.into())
    }
}

impl Reply {
    pub fn status(&self) -> u16 {
        self.response.status().as_u16()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.response.headers().get(name)?.to_str().ok()
    }

    /// The parser's error is dropped, since it may quote a secret.
    pub async fn json<T: DeserializeOwned>(self) -> Result<T, CallError> {
        let what = self.what.clone();
        serde_json::from_slice(&self.bytes(REPLY_LIMIT).await?)
            .map_err(|_| CallError::new(&what, "the reply is not the JSON that was asked for"))
    }

    pub async fn bytes(self, limit: usize) -> Result<Vec<u8>, CallError> {
        let mut bytes = Vec::new();
        self.copy(&mut bytes, limit).await?;
        Ok(bytes)
    }

    pub async fn copy(
        mut self,
        into: &mut (dyn Write + Send),
        mut limit: usize,
    ) -> Result<(), CallError> {
        let failed = |cause: &dyn std::error::Error| CallError::new(&self.what, root_cause(cause));
        while let Some(chunk) = self
            .response
            .chunk()
            .await
            .map_err(|cause| failed(&cause))?
        {
            limit = limit
                .checked_sub(chunk.len())
                .ok_or_else(|| CallError::new(&self.what, "the reply is too long"))?;
            into.write_all(&chunk).map_err(|cause| failed(&cause))?;
        }
        Ok(())
    }
}

impl CallError {
    pub(crate) fn new(what: &str, message: impl Into<String>) -> Self {
        Self {
            what: what.into(),
            status: None,
            message: message.into(),
        }
    }
}

impl From<CallError> for Error {
    fn from(CallError { what, message, .. }: CallError) -> Self {
        Self::Unavailable(format!("cannot {what}: {message}"))
    }
}

/// The innermost cause, which is the one that says something.
pub(crate) fn root_cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}
