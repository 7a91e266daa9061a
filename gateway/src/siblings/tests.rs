//! Each side of the sharing of grants, with the test playing the other.

use std::net::Ipv4Addr;
use std::pin::pin;

use futures_util::FutureExt;
use postern_os::StateDir;
use postern_os::clock::now;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, DuplexStream};
use tokio::net::TcpStream;
use tokio::sync::oneshot;
use tokio_rustls::server::TlsStream;

use super::*;
use crate::grant_file::GrantFile;
use crate::grant_store::GrantStore;

const SERVER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);

/// A feed that the hub has told of no cluster.
pub fn feed() -> (Arc<Feed>, tempfile::TempDir) {
    let root = tempfile::tempdir().unwrap();
    let store = Arc::new(GrantStore::new(99));
    let file = GrantFile::open(StateDir::open(root.path()).unwrap().into(), store.clone()).unwrap();
    (Feed::new(store, file).into(), root)
}

/// Reads a batch, and leaves it unconfirmed.
async fn read_batch(follower: &mut BufReader<DuplexStream>) {
    while follower.read_line(&mut String::new()).await.unwrap() > 1 {}
}

/// A follower that has caught up. It has read the next batch, which shows that the feed knows so.
async fn synced_follower(feed: &Arc<Feed>) -> BufReader<DuplexStream> {
    let (near, far) = tokio::io::duplex(1 << 16);
    let feed = feed.clone();
    tokio::spawn(async move { feed.serve(far).await });
    let mut follower = BufReader::new(near);
    read_batch(&mut follower).await;
    follower.write_u8(0).await.unwrap();
    read_batch(&mut follower).await;
    follower
}

#[tokio::test]
async fn an_answer_waits_250_ms_for_all_silent_siblings_together_and_the_next_does_not_wait() {
    let (feed, _root) = feed();
    let _silent = tokio::join!(
        synced_follower(&feed),
        synced_follower(&feed),
        synced_follower(&feed)
    );
    let [first, second] = ["a.good.example", "b.good.example"].map(|name| name.parse().unwrap());
    let (ring, alarm) = oneshot::channel();
    let timer = |wait| {
        assert_eq!(wait, Duration::from_millis(250));
        alarm
    };
    let mut answer = pin!(feed.grant_by(timer, "c", &first, &[SERVER], 30));
    assert_eq!(answer.as_mut().now_or_never(), None);
    ring.send(()).unwrap();
    assert_eq!(answer.now_or_never(), Some(()));
    assert_eq!(
        feed.grant_by(
            |_| std::future::pending::<()>(),
            "c",
            &second,
            &[SERVER],
            30
        )
        .now_or_never(),
        Some(())
    );
}

#[tokio::test]
async fn an_answer_goes_as_soon_as_a_sibling_has_confirmed_or_has_gone() {
    let (feed, _root) = feed();
    for (name, confirms) in [("a.good.example", true), ("b.good.example", false)] {
        let mut follower = synced_follower(&feed).await;
        let name = name.parse().unwrap();
        let mut answer =
            pin!(feed.grant_by(|_| std::future::pending::<()>(), "c", &name, &[SERVER], 30));
        follower.write_u8(0).await.unwrap();
        assert_eq!(answer.as_mut().now_or_never(), None);
        read_batch(&mut follower).await;
        assert_eq!(answer.as_mut().now_or_never(), None);
        if confirms {
            follower.write_u8(0).await
        } else {
            follower.shutdown().await
        }
        .unwrap();
        answer.await;
    }
}

/// The hub has not told the gateway of cluster `c`, and it must keep those grants all the same.
#[tokio::test]
async fn a_gateway_is_unready_while_it_catches_up_at_its_start_or_after_a_silence_and_at_no_other_reconnection()
 {
    let (feed, _root) = feed();
    let pending_syncs = PendingSyncs::default();
    let store = feed.store.clone();
    let [ours, theirs] = [1, 2].map(|seed| Key::from_seed(&[seed; 32]).unwrap());
    let bind = async || TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
    let sibling = bind().await;
    let tls = theirs.acceptor(vec![ours.public()]).unwrap();
    let entry = Sibling {
        endpoint: sibling.local_addr().unwrap().to_string(),
        key: theirs.public(),
    };
    let list = watch::Sender::new(vec![entry]);
    let siblings = Siblings {
        key: ours,
        listener: bind().await,
        feed,
        pending_syncs: pending_syncs.clone(),
    };
    tokio::spawn(siblings.keep_up(list.subscribe()));

    // Takes the next connection, and says whether the gateway is ready in the middle of its first batch.
    let catch_up = async |name: &str| -> (bool, TlsStream<TcpStream>) {
        let mut stream = tls.accept(sibling.accept().await.unwrap().0).await.unwrap();
        stream
            .write_all(format!("c {SERVER} {name} {}\n", now() + 600).as_bytes())
            .await
            .unwrap();
        stream.flush().await.unwrap();
        while !store.lines().contains(name) {
            sleep(Duration::from_millis(1)).await;
        }
        let was_ready = pending_syncs.is_empty();
        stream.write_all(b"\n").await.unwrap();
        stream.flush().await.unwrap();
        stream.read_u8().await.unwrap();
        assert!(pending_syncs.is_empty());
        (was_ready, stream)
    };
    let story = async {
        let (at_the_start, stream) = catch_up("a.good.example").await;
        drop(stream);
        let (after_its_restart, _open) = catch_up("b.good.example").await;
        list.send_modify(|_| {});
        let (after_a_new_list, _silent) = catch_up("c.good.example").await;
        let (after_a_silence, _) = catch_up("d.good.example").await;
        [
            at_the_start,
            after_its_restart,
            after_a_new_list,
            after_a_silence,
        ]
    };
    assert_eq!(
        timeout(Duration::from_secs(60), story).await.unwrap(),
        [false, true, true, false]
    );
}
