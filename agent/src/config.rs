//! Gives Talos its first config, once there is a tunnel for it to pull its images through.

use std::convert::Infallible;
use std::time::Duration;

use postern_proto::Backoff;
use postern_talos_api::maintenance::{self, ApplyError};

use crate::hub::Session;
use crate::state::{Shared, State};

/// How long to wait for Talos to restart the agent, or to change its mind about a config, before trying again.
const RESTART_TIMEOUT: Duration = Duration::from_secs(60);

pub async fn deliver(session: &Session<'_>, state: &Shared) -> anyhow::Result<Infallible> {
    let mut changes = state.subscribe();
    loop {
        let revision = changes
            .wait_for(|state| due(state).is_some())
            .await
            .map(|state| due(&state).map(str::to_owned))?;
        let config = session.download_config().await?;
        tokio::select! {
            never = keep_applying(config, state) => match never {},
            _ = changes.wait_for(|state| due(state) != revision.as_deref()) => {}
        }
        // This cannot go in the arm above, where what `wait_for` returns still holds the state's lock.
        state.send_modify(|state| state.config = None);
    }
}

/// The revision of the config to apply now, if any.
fn due(state: &State) -> Option<&str> {
    let assignment = state
        .hub
        .as_ref()
        .ok()
        .filter(|assignment| assignment.tunnel.is_none() || state.tunnel_is_up())?;
    Some(assignment.config_revision.as_str()).filter(|revision| !revision.is_empty())
}

/// Applies the config again and again. This never returns: a config that takes effect restarts the agent.
async fn keep_applying(config: Vec<u8>, state: &Shared) -> Infallible {
    let mut backoff = Backoff::default();
    loop {
        let (progress, pause) = match maintenance::apply(config.clone()).await {
            Ok(()) => (
                "waiting for Talos to take the config and restart the agent".into(),
                RESTART_TIMEOUT,
            ),
            Err(cause @ ApplyError::Refused(_)) => (
                format!("waiting for another config: {cause}"),
                RESTART_TIMEOUT,
            ),
            Err(cause) => (
                format!("waiting to apply the config: {cause}"),
                backoff.next_pause(),
            ),
        };
        state.send_modify(|state| state.config = Some(progress));
        tokio::time::sleep(pause).await;
    }
}
