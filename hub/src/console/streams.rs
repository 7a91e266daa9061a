//! Server-sent events.

use std::convert::Infallible;
use std::time::Duration;

use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use postern_os::text::printable;
use postern_proto::v1::InfraRunId;
use tokio::sync::mpsc;
use tokio::time::sleep;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;

use super::Visit;
use crate::error::Result;
use crate::store::Topic;

const SHORTEST_PAUSE: Duration = Duration::from_millis(700);
/// Who is connected is not stored, and so not announced.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// Says only that something may have changed.
pub async fn changes(Visit { core, .. }: Visit) -> Result<Response> {
    Ok(events(async move |sender| {
        let (mut store, mut flows) = (core.store.subscribe(Topic::Anything), core.flows.subscribe());
        while sender.send(Event::default().data("changed")).await.is_ok() {
            sleep(SHORTEST_PAUSE).await;
            tokio::select! { _ = store.changed() => {}, _ = flows.changed() => {}, () = sleep(LONGEST_PAUSE) => {} }
        }
    }))
}

/// A run's output from its start, and then `end`.
pub async fn output(visit: Visit) -> Result<Response> {
    let id = InfraRunId { cluster: visit.field("cluster").into(), number: visit.number("run")?.unwrap_or(0) };
    Ok(events(async move |sender| {
        let mut follower = visit.core.follow_infra_run(id);
        while let Ok(page) = follower.next().await {
            let text: String = page.lines.iter().map(|line| printable(line) + "\n").collect();
            let _ = sender.send(Event::default().data(serde_json::Value::from(text).to_string())).await;
            if page.ended.is_some() {
                break;
            }
        }
        let _ = sender.send(Event::default().event("end").data("end")).await;
    }))
}

/// Runs `feed` until it ends or the browser leaves.
fn events<F: Future<Output = ()> + Send + 'static>(feed: impl FnOnce(mpsc::Sender<Event>) -> F) -> Response {
    let (sender, events) = mpsc::channel(1);
    let feed = feed(sender.clone());
    tokio::spawn(async move {
        tokio::select! { () = feed => {}, () = sender.closed() => {} }
    });
    Sse::new(ReceiverStream::new(events).map(Ok::<_, Infallible>)).keep_alive(KeepAlive::default()).into_response()
}
