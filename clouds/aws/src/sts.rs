//! Sends STS the request that a node signed, to learn who signed it.
//!
//! The hub builds all of the request but the signature and what identifies it. So a node cannot choose where it goes,
//! and a signature over any other binding does not verify.

use http::{Request, StatusCode, Uri};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Bytes;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use postern_proto::enrolment::{BINDING_HEADER, STS_BODY, STS_CONTENT_TYPE, STS_SIGNED_HEADERS};
use postern_proto::v1::AwsProof;
use tokio::sync::Semaphore;

use crate::{Error, TIMEOUT, root_cause};

const REPLY_LIMIT: usize = 64 << 10;
const CALLS_AT_ONCE: usize = 64;

#[derive(Clone, Debug, PartialEq)]
pub struct Signer {
    pub account: String,
    pub instance_id: String,
}

pub struct Sts {
    pub host: String,
    url: Uri,
    /// Follows no redirect.
    client: Client<HttpsConnector<HttpConnector>, Full<Bytes>>,
    calls: Semaphore,
}

impl Sts {
    pub fn new(region: &str, endpoint: Option<String>) -> Result<Self, Error> {
        let domain = if region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" };
        let endpoint = endpoint.unwrap_or_else(|| format!("https://sts.{region}.{domain}"));
        let not_a_url = || Error::Unavailable(format!("the hub's endpoint for STS, {endpoint:?}, is not a URL"));
        let url: Uri = format!("{}/", endpoint.trim_end_matches('/')).parse().map_err(|_| not_a_url())?;
        let host = url.authority().ok_or_else(not_a_url)?.to_string();
        let tls =
            HttpsConnectorBuilder::new().with_provider_and_native_roots(postern_proto::crypto()).map_err(|cause| {
                Error::Unavailable(format!("the hub has no CA certificates to check STS with: {cause}"))
            })?;
        let client = Client::builder(TokioExecutor::new()).build(tls.https_or_http().enable_http1().build());
        Ok(Self { host, url, client, calls: Semaphore::new(CALLS_AT_ONCE) })
    }

    pub async fn identify(&self, proof: &AwsProof, binding: &str) -> Result<Signer, Error> {
        let request =
            self.request(proof, binding).ok_or_else(|| Error::Refused("the AWS proof is malformed".into()))?;
        let unavailable = |cause: String| Error::Unavailable(format!("the hub cannot reach STS: {cause}"));
        let call = async {
            let _turn = self.calls.acquire().await;
            let (head, body) = self.client.request(request).await.map_err(|cause| root_cause(&cause))?.into_parts();
            let body = Limited::new(body, REPLY_LIMIT).collect().await.map_err(|cause| cause.to_string())?;
            Ok((head.status, body.to_bytes()))
        };
        let reply = tokio::time::timeout(TIMEOUT, call).await.unwrap_or(Err("no answer in time".into()));
        let (status, body) = reply.map_err(unavailable)?;
        read_reply(status, &String::from_utf8_lossy(&body))
    }

    fn request(&self, proof: &AwsProof, binding: &str) -> Option<Request<Full<Bytes>>> {
        let AwsProof { region, date, access_key_id, session_token, signature } = proof;
        // Anything else could add a field of its own to the Authorization header.
        let is_word = |text: &&String| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric());
        let day = date.get(..8).filter(|_| [date, access_key_id, signature].iter().all(is_word))?;
        let authorization = format!(
            "AWS4-HMAC-SHA256 Credential={access_key_id}/{day}/{region}/sts/aws4_request, \
             SignedHeaders={STS_SIGNED_HEADERS}, Signature={signature}"
        );
        let request = Request::post(&self.url)
            .header("authorization", authorization)
            .header("content-type", STS_CONTENT_TYPE)
            .header("host", &self.host)
            .header("x-amz-date", date)
            .header("x-amz-security-token", session_token)
            .header(BINDING_HEADER, binding);
        request.body(STS_BODY.into()).ok()
    }
}

fn read_reply(status: StatusCode, body: &str) -> Result<Signer, Error> {
    let document = roxmltree::Document::parse(body).ok();
    let text_of = |name: &str| document.as_ref()?.descendants().find(|node| node.has_tag_name(name))?.text();
    // STS's own message can quote the request, session token and all. Only its code is passed on.
    match (status, text_of("Arn"), text_of("Code")) {
        (StatusCode::OK, Some(arn), _) => signer(arn),
        (_, _, Some("SignatureDoesNotMatch")) => Err(Error::Refused(
            "STS refused the proof's signature: it was not made just now for this hub, this challenge and this key"
                .into(),
        )),
        (StatusCode::FORBIDDEN, _, Some(code)) => Err(Error::Refused(format!("STS refused the proof: {code}"))),
        (_, _, code) => Err(Error::Unavailable(format!("STS answered {}", code.unwrap_or(status.as_str())))),
    }
}

/// Under any other role the caller chooses the last part of the ARN. No user can make a role of this name.
fn signer(arn: &str) -> Result<Signer, Error> {
    let is_id = |id: &str| {
        id.strip_prefix("i-").is_some_and(|hex| hex.len() >= 8 && hex.bytes().all(|b| b.is_ascii_hexdigit()))
    };
    match arn.splitn(6, ':').collect::<Vec<_>>()[..] {
        ["arn", _, "sts" | "iam", "", account, resource] => resource
            .strip_prefix("assumed-role/aws:ec2-instance/")
            .filter(|id| is_id(id))
            .map(|id| Signer { account: account.into(), instance_id: id.into() }),
        _ => None,
    }
    .ok_or_else(|| Error::Refused(format!("the proof was signed by {arn}, which is not an instance's own identity")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_instances_own_identity_is_an_instance() {
        let expected = Signer { account: "111122223333".into(), instance_id: "i-0123456789abcdef0".into() };
        for prefix in ["arn:aws:sts", "arn:aws:iam", "arn:aws-us-gov:sts"] {
            let arn = format!("{prefix}::111122223333:assumed-role/aws:ec2-instance/i-0123456789abcdef0");
            assert_eq!(signer(&arn), Ok(expected.clone()));
        }
        for resource in [
            "assumed-role/ec2-instance/i-0123456789abcdef0",
            "assumed-role/x/assumed-role/aws:ec2-instance/i-0123456789abcdef0",
            "user/assumed-role/aws:ec2-instance/i-0123456789abcdef0",
            "assumed-role/aws:ec2-instance/i-0123456789abcdef0/x",
            "assumed-role/aws:ec2-instance/",
        ] {
            assert!(matches!(signer(&format!("arn:aws:sts::111122223333:{resource}")), Err(Error::Refused(_))));
        }
    }

    #[test]
    fn throttling_and_redirects_are_not_refusals_and_no_message_is_passed_on() {
        let error = |code: &str| {
            format!("<ErrorResponse><Error><Code>{code}</Code><Message>secret</Message></Error></ErrorResponse>")
        };
        assert_eq!(
            read_reply(StatusCode::BAD_REQUEST, &error("Throttling")),
            Err(Error::Unavailable("STS answered Throttling".into()))
        );
        assert_eq!(read_reply(StatusCode::FOUND, ""), Err(Error::Unavailable("STS answered 302".into())));
        assert_eq!(
            read_reply(StatusCode::FORBIDDEN, &error("ExpiredToken")),
            Err(Error::Refused("STS refused the proof: ExpiredToken".into()))
        );
    }
}
