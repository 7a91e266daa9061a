//! Snapshots, from a control plane and back to one.

use std::io::{Read, Write};

use anyhow::{anyhow, ensure};
use postern_talos_api::client::Client;
use postern_talos_api::messages::Data;
use ring::digest::{self, SHA256_OUTPUT_LEN};
use tokio::sync::mpsc;
use tokio::task::{block_in_place, spawn_blocking};
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;

use crate::Core;
use crate::reach::{PATIENCE, first_to_answer, in_time};
use crate::store::ClusterRecord;

const PIECE: u64 = 1 << 20;

impl Core {
    pub(super) async fn snapshot_etcd(&self, cluster: &ClusterRecord, into: &mut impl Write) -> anyhow::Result<()> {
        let nodes = self.store.read().await?.control_planes(&cluster.spec.name).await?;
        // A member that is cut off from its leader would give an old state.
        let with_leader = |node| async move {
            let (talos, _) = self.reach(cluster, node).talos().await?;
            let status = in_time(talos.etcd_status(None)).await?;
            if status.leader != 0 && !status.is_learner { Ok(talos) } else { Err("its etcd has no leader".to_owned()) }
        };
        let talos = first_to_answer(nodes.iter().map(|node| (node, with_leader(node))).collect())
            .await
            .map_err(|why| anyhow!(why))?;

        // etcd ends a snapshot with the hash of all before it.
        let (mut pieces, mut hash, mut tail) =
            (talos.etcd_snapshot().await?, digest::Context::new(&digest::SHA256), Vec::new());
        while let Some(Data { bytes }) =
            timeout(PATIENCE * 12, pieces.message()).await?.map_err(postern_talos_api::client::Error::from)?
        {
            block_in_place(|| into.write_all(&bytes))?;
            tail.extend(bytes);
            hash.update(tail.drain(..tail.len().saturating_sub(SHA256_OUTPUT_LEN)).as_slice());
        }
        ensure!(hash.finish().as_ref() == tail, "the snapshot is not whole");
        Ok(())
    }

    pub async fn send_backup(&self, cluster: &ClusterRecord, id: &str, talos: &Client) -> anyhow::Result<()> {
        let mut snapshot = self.open_backup(&self.series_of(cluster)?, id).await?;
        let (sender, pieces) = mpsc::channel(1);
        let reader = spawn_blocking(move || {
            loop {
                let mut bytes = Vec::new();
                if snapshot.by_ref().take(PIECE).read_to_end(&mut bytes)? == 0
                    || sender.blocking_send(Data { bytes }).is_err()
                {
                    return std::io::Result::Ok(());
                }
            }
        });
        talos.send_snapshot(ReceiverStream::new(pieces)).await?;
        Ok(reader.await??)
    }
}
