//! Turns a task that sends items into a stream of them, for a caller that keeps its call open.

use futures_util::{Stream, StreamExt};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use crate::base::error::Result;

/// The items are boxed, since a channel keeps room for 32 of them however few it may hold.
pub struct Outbox<T>(mpsc::Sender<Box<Result<T>>>);

impl<T> Outbox<T> {
    /// Waits until the caller has taken the item before.
    pub async fn send(&self, item: T) {
        let _ = self.0.send(Box::new(Ok(item))).await;
    }
}

/// Runs `feed` on a task of its own, until it ends or the stream is dropped. Its error is the stream's last item.
pub fn stream<T, F, Feed>(feed: Feed) -> impl Stream<Item = Result<T>> + use<T, F, Feed>
where
    T: Send + 'static,
    F: Future<Output = Result<()>> + Send + 'static,
    Feed: FnOnce(Outbox<T>) -> F,
{
    let (sender, items) = mpsc::channel(1);
    let feed = Box::pin(feed(Outbox(sender.clone())));
    tokio::spawn(async move {
        let outcome = tokio::select! { outcome = feed => outcome, () = sender.closed() => return };
        if let Err(error) = outcome {
            let _ = sender.send(Box::new(Err(error))).await;
        }
    });
    ReceiverStream::new(items).map(|item| *item)
}
