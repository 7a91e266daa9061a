//! Fetches a snapshot of etcd.

use std::io::Write;
use std::time::Duration;

use anyhow::ensure;
use postern_model::{ClusterRecord, NodeRecord};
use postern_planner::NodeError;
use postern_talos_api::client::Error as TalosError;
use postern_talos_api::messages::Data;
use ring::digest::{self, SHA256_OUTPUT_LEN};
use tokio::task::block_in_place;
use tokio::time::timeout;

use super::{NodeClient, NodeRef, first_to_answer, in_time};

/// For each piece of a snapshot.
const PIECE_TIMEOUT: Duration = Duration::from_secs(60);

impl NodeClient {
    pub(super) async fn fetch_snapshot(
        &self,
        cluster: &ClusterRecord,
        control_planes: &[NodeRecord],
        into: &mut (dyn Write + Send),
    ) -> anyhow::Result<()> {
        // A member that is cut off from its leader would give an old state.
        let with_leader = |node| async move {
            let (talos, _) = self.talos(NodeRef::new(cluster, node)).await?;
            let status = in_time(talos.etcd_status(None)).await?;
            let has_leader = status.leader != 0 && !status.is_learner;
            has_leader
                .then_some(talos)
                .ok_or_else(|| NodeError::Failed("its etcd has no leader".into()))
        };
        let talos = first_to_answer(
            control_planes
                .iter()
                .map(|node| (node, with_leader(node)))
                .collect(),
        )
        .await?;

        // etcd ends a snapshot with the hash of all that comes before it.
        let mut pieces = timeout(PIECE_TIMEOUT, talos.etcd_snapshot()).await??;
        let mut hash = digest::Context::new(&digest::SHA256);
        let mut tail = Vec::new();
        while let Some(Data { bytes }) = timeout(PIECE_TIMEOUT, pieces.message())
            .await?
            .map_err(TalosError::from)?
        {
            block_in_place(|| into.write_all(&bytes))?;
            tail.extend(bytes);
            hash.update(
                tail.drain(..tail.len().saturating_sub(SHA256_OUTPUT_LEN))
                    .as_slice(),
            );
        }
        ensure!(hash.finish().as_ref() == tail, "the snapshot is not whole");
        Ok(())
    }
}
