//! Carries a relay's bytes in the frames of a call.

use postern_proto::relay::{next_frame, write_frames};
use postern_proto::v1;
use tokio::io::DuplexStream;
use tonic::Streaming;

use crate::shared::peer_hubs::RelayTarget;

/// Runs until either side ends.
pub async fn carry<F: Future>(
    bytes: DuplexStream,
    mut inbox: Streaming<v1::RelayFrame>,
    send: impl Fn(v1::RelayFrame) -> F,
) {
    let (mut reader, mut writer) = tokio::io::split(bytes);
    let outward = async {
        while let Some(frame) = next_frame(&mut reader).await {
            send(frame).await;
        }
    };
    tokio::select! { () = outward => {}, () = write_frames(&mut inbox, &mut writer) => {} }
}

pub fn target_of(target: v1::RelayTarget) -> Option<RelayTarget> {
    match target {
        v1::RelayTarget::Talos => Some(RelayTarget::Talos),
        v1::RelayTarget::Kubernetes => Some(RelayTarget::Kubernetes),
        v1::RelayTarget::Log => Some(RelayTarget::Log),
        v1::RelayTarget::Unspecified => None,
    }
}

impl From<RelayTarget> for v1::RelayTarget {
    fn from(target: RelayTarget) -> Self {
        match target {
            RelayTarget::Talos => Self::Talos,
            RelayTarget::Kubernetes => Self::Kubernetes,
            RelayTarget::Log => Self::Log,
        }
    }
}
