//! Signed calls to EC2, Auto Scaling, IAM, Secrets Manager and Service Quotas.
//!
//! Postern makes some twenty calls to these, and their generated SDKs take longer to compile than all the rest of it.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use aws_config::SdkConfig;
use aws_credential_types::Credentials;
use aws_credential_types::provider::ProvideCredentials;
use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningSettings, sign};
use aws_sigv4::sign::v4::SigningParams;
use http::{Request, StatusCode};
use postern_proto::Backoff;
use serde_json::Value;
use tokio::sync::Mutex;

use crate::endpoint::{Endpoint, Service};
use crate::transport::Transport;
use crate::xml::Xml;
use crate::{Error, root_cause};

const FORM: &str = "application/x-www-form-urlencoded";
const JSON: &str = "application/x-amz-json-1.1";
/// Room for a listing of several groups of ten thousand instances.
const REPLY_LIMIT: usize = 64 << 20;
/// For all attempts together, unless the config has a limit of its own.
const CALL_TIMEOUT: Duration = Duration::from_secs(120);
/// Credentials are fetched again this often, and this long before they expire.
const CREDENTIALS_KEPT: Duration = Duration::from_secs(5 * 60);
const THROTTLING_CODES: [&str; 4] = [
    "RequestLimitExceeded",
    "RequestThrottled",
    "Throttling",
    "ThrottlingException",
];

#[derive(Clone)]
pub struct Client {
    config: SdkConfig,
    transport: Transport,
    /// With the time until which they are used.
    credentials: Arc<Mutex<Option<(Credentials, SystemTime)>>>,
}

/// A call in the Query protocol: a form is sent, and XML comes back.
#[derive(Clone)]
pub struct Query {
    service: Service,
    action: &'static str,
    fields: Vec<(String, String)>,
}

#[derive(Debug)]
pub struct CallError {
    /// As IAM names it, such as `ec2:DescribeImages`.
    call: String,
    /// Empty if AWS did not answer with an error of its own.
    pub code: String,
    pub message: String,
    is_transient: bool,
}

impl Query {
    pub fn new(service: Service, action: &'static str) -> Self {
        Self {
            service,
            action,
            fields: Vec::new(),
        }
    }

    pub fn with(mut self, name: &str, value: impl ToString) -> Self {
        self.fields.push((name.into(), value.to_string()));
        self
    }

    /// Adds `NAME.1`, `NAME.2` and so on.
    pub fn with_list(self, name: &str, values: impl IntoIterator<Item = impl ToString>) -> Self {
        (1..).zip(values).fold(self, |query, (number, value)| {
            query.with(&format!("{name}.{number}"), value)
        })
    }

    /// Adds the call's only EC2 filter.
    pub fn filter(self, name: &str, values: impl IntoIterator<Item = impl ToString>) -> Self {
        self.with("Filter.1.Name", name)
            .with_list("Filter.1.Value", values)
    }

    fn encode(&self) -> String {
        form_urlencoded::Serializer::new(String::new())
            .append_pair("Action", self.action)
            .append_pair("Version", self.service.api_version())
            .extend_pairs(&self.fields)
            .finish()
    }
}

impl Client {
    pub fn new(config: &SdkConfig) -> Result<Self, Error> {
        Ok(Self {
            config: config.clone(),
            transport: Transport::new()?,
            credentials: Arc::default(),
        })
    }

    /// Makes a call, and gives its result to `read`.
    pub async fn query<T>(
        &self,
        query: &Query,
        read: impl FnOnce(Xml<'_>) -> T,
    ) -> Result<T, CallError> {
        let Query {
            service, action, ..
        } = *query;
        let body = self
            .call(service, action, &[("content-type", FORM)], &query.encode())
            .await?;
        let document = roxmltree::Document::parse(&body).ok();
        let reply = document
            .as_ref()
            .and_then(|document| Xml::reply_to(action, document));
        let reply = reply.ok_or_else(|| {
            CallError::new(
                service,
                action,
                "its reply is not the XML that was asked for",
            )
        })?;
        Ok(read(reply))
    }

    /// What `read` finds on every page of a listing, or an error: never only some pages.
    pub async fn list<T>(
        &self,
        query: &Query,
        read: impl Fn(Xml<'_>) -> Vec<T>,
    ) -> Result<Vec<T>, CallError> {
        let mut items = Vec::new();
        let mut page = query.clone();
        loop {
            let read_page = |reply: Xml<'_>| {
                items.extend(read(reply));
                reply
                    .text("nextToken")
                    .or(reply.text("NextToken"))
                    .map(str::to_owned)
            };
            match self.query(&page, read_page).await? {
                Some(token) => page = query.clone().with("NextToken", token),
                None => return Ok(items),
            }
        }
    }

    /// Makes a call in the JSON protocol.
    pub async fn json(
        &self,
        service: Service,
        action: &'static str,
        input: &Value,
    ) -> Result<Value, CallError> {
        let target = format!("{}.{action}", service.target_prefix());
        let headers = [("content-type", JSON), ("x-amz-target", &target)];
        let body = self
            .call(service, action, &headers, &input.to_string())
            .await?;
        serde_json::from_str(&body)
            .map_err(|_| CallError::new(service, action, "its reply is not JSON"))
    }

    async fn call(
        &self,
        service: Service,
        action: &str,
        headers: &[(&str, &str)],
        body: &str,
    ) -> Result<String, CallError> {
        let failed = |why: String| CallError::new(service, action, why);
        let attempt = async || {
            let request = self.sign(service, headers, body).await.map_err(failed)?;
            match self.transport.send(request, REPLY_LIMIT).await {
                Ok((StatusCode::OK, reply)) => Ok(reply),
                Ok((status, reply)) => Err(failed(status.to_string()).with_reply(status, &reply)),
                Err(why) => Err(CallError {
                    is_transient: true,
                    ..failed(why)
                }),
            }
        };
        let attempts = async {
            let mut backoff = Backoff::default();
            for _ in 1..self
                .config
                .retry_config()
                .map_or(1, |retries| retries.max_attempts())
            {
                match attempt().await {
                    Err(error) if error.is_transient => backoff.wait().await,
                    outcome => return outcome,
                }
            }
            attempt().await
        };
        let limit = self
            .config
            .timeout_config()
            .and_then(|limits| limits.operation_timeout())
            .unwrap_or(CALL_TIMEOUT);
        let outcome = tokio::time::timeout(limit, attempts).await;
        outcome.unwrap_or_else(|_| Err(failed(format!("no answer in {} s", limit.as_secs()))))
    }

    async fn sign(
        &self,
        service: Service,
        headers: &[(&str, &str)],
        body: &str,
    ) -> Result<Request<String>, String> {
        let Endpoint {
            url,
            signing_region,
        } = Endpoint::of(service, &self.config)?;
        let identity = self.credentials().await?.into();
        let in_words = |cause: &dyn std::error::Error| root_cause(cause);
        let parameters = SigningParams::builder()
            .identity(&identity)
            .region(&signing_region)
            .name(service.name())
            .time(SystemTime::now())
            .settings(SigningSettings::default())
            .build()
            .map_err(|cause| in_words(&cause))?;
        let payload = SignableBody::Bytes(body.as_bytes());
        let signable =
            SignableRequest::new("POST", url.to_string(), headers.iter().copied(), payload);
        let signed = signable
            .and_then(|it| sign(it, &parameters.into()))
            .map_err(|cause| in_words(&cause))?;
        let request = headers
            .iter()
            .fold(Request::post(url), |request, (name, value)| {
                request.header(*name, *value)
            });
        let mut request = request
            .body(body.to_owned())
            .map_err(|cause| in_words(&cause))?;
        signed.into_parts().0.apply_to_request_http1x(&mut request);
        Ok(request)
    }

    async fn credentials(&self) -> Result<Credentials, String> {
        let mut kept = self.credentials.lock().await;
        let now = SystemTime::now();
        if let Some((credentials, _)) = kept.as_ref().filter(|(_, until)| now < *until) {
            return Ok(credentials.clone());
        }
        let provider = self
            .config
            .credentials_provider()
            .ok_or("there are no credentials")?;
        let credentials = provider
            .provide_credentials()
            .await
            .map_err(|cause| root_cause(&cause))?;
        let until = credentials
            .expiry()
            .map_or(now + CREDENTIALS_KEPT, |expiry| expiry - CREDENTIALS_KEPT);
        *kept = Some((credentials.clone(), until));
        Ok(credentials)
    }
}

impl CallError {
    fn new(service: Service, action: &str, message: impl Into<String>) -> Self {
        let call = format!("{}:{action}", service.name());
        Self {
            call,
            code: String::new(),
            message: message.into(),
            is_transient: false,
        }
    }

    /// Takes AWS's code and message from an error's body, in either protocol.
    fn with_reply(mut self, status: StatusCode, body: &str) -> Self {
        let xml = roxmltree::Document::parse(body).ok();
        let json: Value = serde_json::from_str(body).unwrap_or_default();
        let in_xml = |name: &str| {
            xml.as_ref()?
                .descendants()
                .find(|node| node.has_tag_name(name))?
                .text()
        };
        let in_json = |name: &str| json[name].as_str();
        // A JSON error's type may start with a namespace.
        if let Some(code) =
            in_xml("Code").or(in_json("__type").and_then(|name| name.rsplit('#').next()))
        {
            self.code = code.into();
            self.message = in_xml("Message")
                .or(in_json("Message"))
                .or(in_json("message"))
                .unwrap_or_default()
                .into();
        }
        self.is_transient = status.is_server_error()
            || status == StatusCode::TOO_MANY_REQUESTS
            || THROTTLING_CODES.contains(&self.code.as_str());
        self
    }

    /// For an error that a stranger may read: AWS's message can name the hub's own role.
    pub fn without_message(mut self) -> Self {
        if !self.code.is_empty() {
            self.message.clear();
        }
        self
    }
}

impl From<CallError> for Error {
    fn from(
        CallError {
            call,
            code,
            message,
            ..
        }: CallError,
    ) -> Self {
        let words: Vec<String> = [code, message]
            .into_iter()
            .filter(|words| !words.is_empty())
            .collect();
        Self::Unavailable(format!("{call} failed: {}", words.join(": ")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_is_read_in_each_protocol_and_only_throttling_and_outages_are_tried_again() {
        let xml = |code: &str| {
            format!(
                "<Response><Errors><Error><Code>{code}</Code><Message>m</Message></Error></Errors></Response>"
            )
        };
        for (status, body, code, is_transient) in [
            (400, xml("Throttling"), "Throttling", true),
            (
                403,
                xml("UnauthorizedOperation"),
                "UnauthorizedOperation",
                false,
            ),
            (
                400,
                r#"{"__type": "a.b#ResourceNotFoundException", "Message": "m"}"#.into(),
                "ResourceNotFoundException",
                false,
            ),
            (502, "<html>".into(), "", true),
        ] {
            let error = CallError::new(Service::Ec2, "A", "m")
                .with_reply(status.try_into().unwrap(), &body);
            assert_eq!(
                (&*error.code, &*error.message, error.is_transient),
                (code, "m", is_transient)
            );
        }
    }
}
