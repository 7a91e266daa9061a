//! Server-sent events.

use std::time::Duration;

use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt};
use postern_model::Permission;
use postern_os::text::printable;
use postern_store::Topic;
use tokio::time::sleep;

use super::PageRequest;
use crate::base::error::Result;
use crate::shared::outbox;
use crate::shared::peer_hubs::RunId;

const SHORTEST_PAUSE: Duration = Duration::from_millis(700);
/// Who is connected is not stored, and so not announced.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
const STEADY_PAUSE: Duration = Duration::from_secs(2);

/// Says only that something may have changed. To a user of some clusters it says so at a steady pace, since the times
/// would tell of the others.
pub async fn changes(request: PageRequest) -> Result<Response> {
    let sees_all = request.may(Permission::Read, None);
    let mut flows = request.services.egress.flows.subscribe();
    let mut store = request.auth.store.changes().subscribe(Topic::Anything);
    let longest_pause = if sees_all {
        LONGEST_PAUSE
    } else {
        STEADY_PAUSE
    };
    Ok(events(outbox::stream(move |events| async move {
        loop {
            events.send(Event::default().data("changed")).await;
            sleep(SHORTEST_PAUSE).await;
            tokio::select! {
                _ = store.changed(), if sees_all => {}
                _ = flows.changed(), if sees_all => {}
                () = sleep(longest_pause) => {}
            }
        }
    })))
}

/// A run's output from its start, and then `end`.
pub async fn output(request: PageRequest) -> Result<Response> {
    let id = RunId {
        cluster: request.field("cluster").into(),
        number: request.number("run")?.unwrap_or(0),
    };
    let mut pages = request.services.infra.follow(&request.actor, id)?;
    Ok(events(outbox::stream(|events| async move {
        while let Some(Ok(page)) = pages.next().await {
            let text: String = page
                .lines
                .iter()
                .map(|line| printable(line) + "\n")
                .collect();
            events
                .send(Event::default().data(serde_json::Value::from(text).to_string()))
                .await;
        }
        events.send(Event::default().event("end").data("end")).await;
        Ok(())
    })))
}

fn events(events: impl Stream<Item = Result<Event>> + Send + 'static) -> Response {
    Sse::new(events)
        .keep_alive(KeepAlive::default())
        .into_response()
}
