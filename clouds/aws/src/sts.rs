//! Sends STS the request that a node signed, to learn who signed it.
//!
//! The hub builds all of the request but the signature and what identifies it. So a node cannot choose where it goes,
//! and a signature over any other binding does not verify.

use aws_config::SdkConfig;
use http::{Request, StatusCode, Uri};
use postern_cloud::{AwsProof, ProvenInstance};
use postern_proto::enrolment::{BINDING_HEADER, STS_BODY, STS_CONTENT_TYPE, STS_SIGNED_HEADERS};
use secrecy::ExposeSecret;
use tokio::sync::Semaphore;

use crate::endpoint::{Endpoint, Service};
use crate::transport::Transport;
use crate::{Error, TIMEOUT};

const REPLY_LIMIT: usize = 64 << 10;
const CALLS_AT_ONCE: usize = 64;

pub struct Sts {
    pub host: String,
    url: Uri,
    transport: Transport,
    calls: Semaphore,
}

impl Sts {
    pub fn new(config: &SdkConfig) -> Result<Self, Error> {
        let Endpoint { url, .. } =
            Endpoint::of(Service::Sts, config).map_err(Error::Unavailable)?;
        let host = url.authority().map(ToString::to_string).unwrap_or_default();
        Ok(Self {
            host,
            url,
            transport: Transport::new()?,
            calls: Semaphore::new(CALLS_AT_ONCE),
        })
    }

    pub async fn identify(&self, proof: &AwsProof, binding: &str) -> Result<ProvenInstance, Error> {
        let request = self
            .request(proof, binding)
            .ok_or_else(|| Error::Refused("the AWS proof is malformed".into()))?;
        let unavailable =
            |cause: String| Error::Unavailable(format!("the hub cannot reach STS: {cause}"));
        let call = async {
            let _turn = self.calls.acquire().await;
            self.transport.send(request, REPLY_LIMIT).await
        };
        let reply = tokio::time::timeout(TIMEOUT, call)
            .await
            .unwrap_or(Err("no answer in time".into()));
        let (status, body) = reply.map_err(unavailable)?;
        read_reply(status, &body)
    }

    fn request(&self, proof: &AwsProof, binding: &str) -> Option<Request<String>> {
        let AwsProof {
            region,
            date,
            access_key_id,
            session_token,
            signature,
        } = proof;
        // Anything else could add a field of its own to the Authorization header.
        let is_word = |text: &&String| {
            !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric())
        };
        let day = date
            .get(..8)
            .filter(|_| [date, access_key_id, signature].iter().all(is_word))?;
        let authorization = format!(
            "AWS4-HMAC-SHA256 Credential={access_key_id}/{day}/{region}/sts/aws4_request, \
             SignedHeaders={STS_SIGNED_HEADERS}, Signature={signature}"
        );
        let request = Request::post(&self.url)
            .header("authorization", authorization)
            .header("content-type", STS_CONTENT_TYPE)
            .header("host", &self.host)
            .header("x-amz-date", date)
            .header("x-amz-security-token", session_token.expose_secret())
            .header(BINDING_HEADER, binding);
        request.body(STS_BODY.into()).ok()
    }
}

fn read_reply(status: StatusCode, body: &str) -> Result<ProvenInstance, Error> {
    let document = roxmltree::Document::parse(body).ok();
    let text_of = |name: &str| {
        document
            .as_ref()?
            .descendants()
            .find(|node| node.has_tag_name(name))?
            .text()
    };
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
fn signer(arn: &str) -> Result<ProvenInstance, Error> {
    let is_id = |id: &str| {
        id.strip_prefix("i-")
            .is_some_and(|hex| hex.len() >= 8 && hex.bytes().all(|b| b.is_ascii_hexdigit()))
    };
    match arn.splitn(6, ':').collect::<Vec<_>>()[..] {
        ["arn", _, "sts" | "iam", "", account, resource] => resource
            .strip_prefix("assumed-role/aws:ec2-instance/")
            .filter(|id| is_id(id))
            .map(|id| ProvenInstance {
                account: account.into(),
                id: id.into(),
            }),
        _ => None,
    }
    .ok_or_else(|| {
        Error::Refused(format!(
            "the proof was signed by {arn}, which is not an instance's own identity"
        ))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_instances_own_identity_is_an_instance() {
        let expected = ProvenInstance {
            account: "111122223333".into(),
            id: "i-0123456789abcdef0".into(),
        };
        for prefix in ["arn:aws:sts", "arn:aws:iam", "arn:aws-us-gov:sts"] {
            let arn =
                format!("{prefix}::111122223333:assumed-role/aws:ec2-instance/i-0123456789abcdef0");
            assert_eq!(signer(&arn), Ok(expected.clone()));
        }
        for resource in [
            "assumed-role/ec2-instance/i-0123456789abcdef0",
            "assumed-role/x/assumed-role/aws:ec2-instance/i-0123456789abcdef0",
            "user/assumed-role/aws:ec2-instance/i-0123456789abcdef0",
            "assumed-role/aws:ec2-instance/i-0123456789abcdef0/x",
            "assumed-role/aws:ec2-instance/",
        ] {
            assert!(matches!(
                signer(&format!("arn:aws:sts::111122223333:{resource}")),
                Err(Error::Refused(_))
            ));
        }
    }

    #[test]
    fn throttling_and_redirects_are_not_refusals_and_no_message_is_passed_on() {
        let error = |code: &str| {
            format!(
                "<ErrorResponse><Error><Code>{code}</Code><Message>secret</Message></Error></ErrorResponse>"
            )
        };
        assert_eq!(
            read_reply(StatusCode::BAD_REQUEST, &error("Throttling")),
            Err(Error::Unavailable("STS answered Throttling".into()))
        );
        assert_eq!(
            read_reply(StatusCode::FOUND, ""),
            Err(Error::Unavailable("STS answered 302".into()))
        );
        assert_eq!(
            read_reply(StatusCode::FORBIDDEN, &error("ExpiredToken")),
            Err(Error::Refused("STS refused the proof: ExpiredToken".into()))
        );
    }
}
