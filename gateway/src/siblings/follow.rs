//! The side that follows: it takes another gateway's grants as its own.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::time::error::Elapsed;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;

use super::{Arrears, Debt, Feed, PATIENCE};
use crate::grant_store;

const TO_CONNECT: Duration = Duration::from_secs(1);
const BETWEEN_TRIES: Duration = Duration::from_millis(250);
/// Two names, an address and a time.
const LONGEST_LINE: u64 = 512;

/// `debt` stands until the first try has caught up or failed: a gateway that is down must not hold up the rest.
pub(super) async fn follow(
    endpoint: SocketAddr,
    tls: TlsConnector,
    feed: Arc<Feed>,
    arrears: Arrears,
    mut debt: Option<Debt>,
) {
    let (mut was_cut_off, mut is_reported) = (false, false);
    loop {
        let (arrears, mut was_level) = (was_cut_off.then_some(&arrears), false);
        let Err(cause) = follow_once(endpoint, &tls, &feed, (arrears, &mut debt), &mut was_level).await;
        debt = None;
        // One that has only restarted made no grants meanwhile, and is no reason for this gateway to be unready.
        was_cut_off = (was_cut_off && !was_level) || cause.is::<Elapsed>();
        if !std::mem::replace(&mut is_reported, true) || was_level {
            tracing::warn!("no grants come from the gateway at TCP {endpoint}: {cause:#}");
        }
        sleep(BETWEEN_TRIES).await;
    }
}

async fn follow_once(
    endpoint: SocketAddr,
    tls: &TlsConnector,
    feed: &Feed,
    (arrears, debt): (Option<&Arrears>, &mut Option<Debt>),
    is_level: &mut bool,
) -> anyhow::Result<std::convert::Infallible> {
    let connect = async {
        let stream = TcpStream::connect(endpoint).await?;
        stream.set_nodelay(true)?;
        tls.connect(endpoint.ip().into(), stream).await
    };
    let mut stream = BufReader::new(timeout(TO_CONNECT, connect).await.context("it does not answer")??);
    let mut line = String::new();
    loop {
        line.clear();
        timeout(PATIENCE, (&mut stream).take(LONGEST_LINE).read_line(&mut line))
            .await
            .context("it has gone silent")??;
        ensure!(line.pop() == Some('\n'), "it closed the connection");
        if line.is_empty() {
            stream.write_u8(0).await?;
            stream.flush().await?;
            *debt = None;
            if !std::mem::replace(is_level, true) {
                tracing::info!("level with the gateway at {endpoint}");
            }
        } else if let Some((cluster, address, name, end)) = grant_store::parse(&line) {
            if let (Some(arrears), false) = (arrears, *is_level) {
                debt.get_or_insert_with(|| arrears.incur());
            }
            feed.grant_here(cluster, &name, &[address], end);
        }
    }
}
