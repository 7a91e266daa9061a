//! Bytes to a relay's frames and back, for both of its ends.
//!
//! The protocols in a relay have their own goodbyes, so there is no half-close: the first side to end ends it.

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tonic::Streaming;

use crate::v1::RelayFrame;

/// Well under what a hub takes in one message from a node.
const FRAME_SIZE: usize = 32 << 10;

/// `None` at the end, however it came.
pub async fn next_frame(reader: &mut (impl AsyncRead + Unpin)) -> Option<RelayFrame> {
    let mut data = Vec::with_capacity(FRAME_SIZE);
    let len = reader.read_buf(&mut data).await.ok()?;
    (len > 0).then(|| RelayFrame { data, error: String::new() })
}

/// Until the frames end, or the writer takes no more.
pub async fn write_frames(frames: &mut Streaming<RelayFrame>, writer: &mut (impl AsyncWrite + Unpin)) {
    while let Ok(Some(frame)) = frames.message().await {
        if writer.write_all(&frame.data).await.is_err() {
            return;
        }
    }
}
