//! The receiving side of grant sharing: it takes another gateway's grants as its own.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::time::error::Elapsed;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;

use super::{Feed, PendingSyncs, SIBLING_IO_TIMEOUT, SyncGuard};
use crate::grant_store;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
const RETRY_INTERVAL: Duration = Duration::from_millis(250);
/// The longest grant line: two names, an address and a time.
const LONGEST_LINE: u64 = 512;

/// `sync_guard` is held until the first try has caught up or failed: a gateway that is down must not hold up the rest.
pub(super) async fn follow(
    endpoint: SocketAddr,
    tls: TlsConnector,
    feed: Arc<Feed>,
    pending_syncs: PendingSyncs,
    mut sync_guard: Option<SyncGuard>,
) {
    let mut was_cut_off = false;
    let mut is_reported = false;
    loop {
        let pending_syncs = was_cut_off.then_some(&pending_syncs);
        let mut was_synced = false;
        let Err(cause) = follow_once(
            endpoint,
            &tls,
            &feed,
            (pending_syncs, &mut sync_guard),
            &mut was_synced,
        )
        .await;
        sync_guard = None;
        // A sibling that has only restarted made no grants meanwhile, and is no reason for this gateway to be unready.
        was_cut_off = (was_cut_off && !was_synced) || cause.is::<Elapsed>();
        if !std::mem::replace(&mut is_reported, true) || was_synced {
            tracing::warn!("no grants come from the gateway at TCP {endpoint}: {cause:#}");
        }
        sleep(RETRY_INTERVAL).await;
    }
}

async fn follow_once(
    endpoint: SocketAddr,
    tls: &TlsConnector,
    feed: &Feed,
    (pending_syncs, sync_guard): (Option<&PendingSyncs>, &mut Option<SyncGuard>),
    is_synced: &mut bool,
) -> anyhow::Result<std::convert::Infallible> {
    let connect = async {
        let stream = TcpStream::connect(endpoint).await?;
        stream.set_nodelay(true)?;
        tls.connect(endpoint.ip().into(), stream).await
    };
    let mut stream = BufReader::new(
        timeout(CONNECT_TIMEOUT, connect)
            .await
            .context("it does not answer")??,
    );
    let mut line = String::new();
    loop {
        line.clear();
        timeout(
            SIBLING_IO_TIMEOUT,
            (&mut stream).take(LONGEST_LINE).read_line(&mut line),
        )
        .await
        .context("it has gone silent")??;
        ensure!(line.pop() == Some('\n'), "it closed the connection");
        if line.is_empty() {
            stream.write_u8(0).await?;
            stream.flush().await?;
            *sync_guard = None;
            if !std::mem::replace(is_synced, true) {
                tracing::info!("level with the gateway at {endpoint}");
            }
        } else if let Some((cluster, address, name, end)) = grant_store::parse(&line) {
            if let Some(pending_syncs) = pending_syncs
                && !*is_synced
            {
                sync_guard.get_or_insert_with(|| pending_syncs.begin());
            }
            feed.grant_here(cluster, &name, &[address], end);
        }
    }
}
