//! A machine that speaks the agent's protocol by hand.

use std::thread::sleep;
use std::time::Duration;

use postern_lab::{HUB, Host, Lab, aws};
use postern_os::random::random;
use postern_proto::enrolment::{EnrolmentKey, binding};
use postern_proto::v1::node_service_client::NodeServiceClient;
use postern_proto::v1::*;
use postern_proto::{Pin, connect};
use tonic::Status;
use tonic::transport::Channel;

use crate::assert_has;

pub struct Caller {
    pub host: Host,
    pub pin: Pin,
    /// Empty on another cloud.
    pub aws_region: &'static str,
}

impl Caller {
    pub fn on(host: &Host, lab: &Lab) -> Self {
        Self {
            host: host.clone(),
            pin: lab.pin().parse().unwrap(),
            aws_region: aws::REGION,
        }
    }

    pub fn call<T: Send, F>(
        &self,
        port: u16,
        call: impl FnOnce(Channel) -> F + Send,
    ) -> Result<T, Status>
    where
        F: Future<Output = Result<tonic::Response<T>, Status>> + Send,
    {
        self.host.block_on(async {
            Ok(
                call(connect(&format!("{HUB}:{port}"), self.pin).await.unwrap())
                    .await?
                    .into_inner(),
            )
        })
    }

    pub fn challenge(&self) -> ChallengeReply {
        let request = ChallengeRequest {
            aws_region: self.aws_region.into(),
        };
        self.call(7443, async |hub| {
            NodeServiceClient::new(hub).challenge(request).await
        })
        .unwrap()
    }

    /// A request from `key`, with an AWS proof that is signed over what `bind` makes of the challenge.
    pub fn request(
        &self,
        instance: &str,
        key: &EnrolmentKey,
        bind: impl FnOnce(&[u8]) -> String,
    ) -> EnrolRequest {
        let challenge = self.challenge();
        let proof = aws::proof(instance, &bind(&challenge.nonce));
        self.answer(&challenge, key, enrol_request::Proof::Aws(proof))
    }

    pub fn answer(
        &self,
        challenge: &ChallengeReply,
        key: &EnrolmentKey,
        proof: enrol_request::Proof,
    ) -> EnrolRequest {
        EnrolRequest {
            key: Some(key.prove(&self.pin, &challenge.nonce)),
            proof: Some(proof),
            hostname: "".into(),
        }
    }

    pub fn honest_request(&self, instance: &str, key: &EnrolmentKey) -> EnrolRequest {
        self.request(instance, key, |nonce| {
            binding(&self.pin, nonce, key.public())
        })
    }

    /// Keeps under the hub's ten attempts a second, so that a refusal is always for the request itself.
    pub fn enrol(&self, request: EnrolRequest) -> Result<EnrolReply, Status> {
        sleep(Duration::from_millis(125));
        self.call(7443, async |hub| {
            NodeServiceClient::new(hub).enrol(request).await
        })
    }

    pub fn by_key(&self, key: &EnrolmentKey) -> Option<Identity> {
        Some(Identity {
            kind: Some(identity::Kind::Key(
                key.prove(&self.pin, &self.challenge().nonce),
            )),
        })
    }

    pub fn config(&self, identity: Option<Identity>) -> Result<MachineConfig, Status> {
        self.call(7443, async |hub| {
            NodeServiceClient::new(hub)
                .get_config(GetConfigRequest { identity })
                .await
        })
    }

    pub fn attend(&self, identity: Option<Identity>) -> Result<(), Status> {
        let hello = Hello {
            identity,
            wireguard_public_key: random().into(),
            agent_version: "".into(),
            ..Hello::default()
        };
        let messages = tokio_stream::once(AgentMessage {
            kind: Some(agent_message::Kind::Hello(hello)),
        });
        self.call(7443, async |hub| {
            NodeServiceClient::new(hub).attend(messages).await
        })
        .map(drop)
    }
}

pub fn new_key() -> EnrolmentKey {
    EnrolmentKey::from_seed(&random())
}

/// The caller and the operator are both told why.
#[track_caller]
pub fn assert_refused<T: std::fmt::Debug>(lab: &Lab, outcome: Result<T, Status>, reason: &str) {
    assert_has(outcome.unwrap_err().message(), reason);
    lab.wait_for_refusal(reason);
}
