//! Turns bytes into a relay's frames and back, for both ends of the relay.
//!
//! The protocols in a relay signal their own end, so there is no half-close: the first side to end ends it.

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tonic::Streaming;

use crate::v1::RelayFrame;

/// The size of a frame, well under what a hub takes in one message from a node.
const FRAME_SIZE: usize = 32 << 10;

/// Reads the next frame, or returns `None` at the end of the stream or on an error.
pub async fn next_frame(reader: &mut (impl AsyncRead + Unpin)) -> Option<RelayFrame> {
    let mut data = Vec::with_capacity(FRAME_SIZE);
    let len = reader.read_buf(&mut data).await.ok()?;
    (len > 0).then(|| RelayFrame {
        data,
        error: String::new(),
    })
}

/// Writes until the frames end, or the writer takes no more.
pub async fn write_frames(
    frames: &mut Streaming<RelayFrame>,
    writer: &mut (impl AsyncWrite + Unpin),
) {
    while let Ok(Some(frame)) = frames.message().await {
        if writer.write_all(&frame.data).await.is_err() {
            return;
        }
    }
}
