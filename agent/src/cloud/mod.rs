//! What the machine's cloud says: which instance this is, and whether it is about to be taken away.

mod aws;
mod azure;
mod gcp;
mod metadata;

use std::convert::Infallible;
use std::net::IpAddr;

pub use metadata::Metadata;
use postern_proto::v1::ChallengeReply;
use postern_proto::v1::enrol_request::Proof;

use crate::state::Shared;

#[derive(Clone, Copy, PartialEq)]
pub enum Platform {
    Aws,
    Gcp,
    Azure,
}

#[derive(Clone, Copy)]
pub struct Cloud {
    pub platform: Platform,
    pub metadata: Metadata,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Notice {
    Spot,
    /// Someone has asked for the instance to be deleted.
    Terminate,
}

impl Cloud {
    /// `challenge` gets one from the hub, for an AWS region or for none. `bind` makes the binding for its nonce.
    pub async fn prove(
        self,
        challenge: impl AsyncFn(&str) -> anyhow::Result<ChallengeReply>,
        bind: impl Fn(&ChallengeReply) -> String,
    ) -> anyhow::Result<(ChallengeReply, Proof)> {
        if self.platform == Platform::Aws {
            let identity = aws::Identity::fetch(self.metadata).await?;
            let challenge = challenge(&identity.region).await?;
            let proof = identity.sign(&challenge, &bind(&challenge))?;
            return Ok((challenge, Proof::Aws(proof)));
        }
        let challenge = challenge("").await?;
        let proof = match self.platform {
            Platform::Gcp => Proof::Gcp(gcp::prove(self.metadata, &bind(&challenge)).await?),
            _ => Proof::Azure(azure::prove(self.metadata, &bind(&challenge)).await?),
        };
        Ok((challenge, proof))
    }

    /// The platform's own servers, which the machine reaches with no tunnel.
    pub fn servers(self) -> impl Iterator<Item = IpAddr> {
        let wire_server = (self.platform == Platform::Azure).then_some(azure::WIRE_SERVER.into());
        [self.metadata.address.ip()].into_iter().chain(wire_server)
    }

    /// The servers that only the agent can keep pods from, and with that from proving to be the node. EC2 has a hop
    /// limit for it.
    pub fn closed_to_pods(self) -> Vec<IpAddr> {
        self.servers()
            .filter(|_| self.platform != Platform::Aws)
            .collect()
    }
}

/// Puts the cloud's notice into the state, for the hub to hear.
pub async fn watch_for_notice(cloud: Option<Cloud>, state: &Shared) -> Infallible {
    let announce = |notice| {
        tracing::warn!("the cloud is about to take this instance away");
        state.send_modify(|state| state.notice = Some(notice));
    };
    match cloud.map(|cloud| (cloud.platform, cloud.metadata)) {
        None => {}
        Some((Platform::Aws, service)) => {
            aws::spot_notice(service).await;
            announce(Notice::Spot);
        }
        Some((Platform::Gcp, service)) => {
            gcp::spot_notice(service).await;
            announce(Notice::Spot);
        }
        Some((Platform::Azure, service)) => {
            let (notice, event) = azure::notice(service).await;
            announce(notice);
            // Azure need not wait out its time once the hub has seen the node off.
            let _ = state
                .subscribe()
                .wait_for(|state| state.hub.as_ref().is_ok_and(|node| !node.is_admitted()))
                .await;
            azure::release(service, &event).await;
        }
    }
    std::future::pending().await
}
