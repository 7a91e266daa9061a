//! `GatewayService`.

use std::time::{Duration, Instant};

use postern_proto::v1::gateway_report::Kind;
use postern_proto::v1::gateway_service_server::GatewayService;
use postern_proto::v1::{GatewayPresence, GatewayReport, GatewayUpdate, RegisterReply, RegisterRequest};
use tonic::{Request, Streaming};

use super::gate::{GatewayId, found};
use super::peer::Peer;
use super::{Api, Reply, Stream, reply, stream};
use crate::enrol::claim;
use crate::error::Error;
use crate::ops::Told;
use crate::presence::unix_millis;
use crate::store::{Actor, GatewayRun, Topic};

#[tonic::async_trait]
impl GatewayService for Api {
    type SyncStream = Stream<GatewayUpdate>;

    async fn register(&self, request: Request<RegisterRequest>) -> Reply<RegisterReply> {
        let peer: Peer = found(&request)?;
        let id = self.noted(&peer, self.0.register_gateway(request.into_inner(), peer.address).await);
        reply(id.map(|gateway_id| RegisterReply { gateway_id }))
    }

    async fn sync(&self, request: Request<Streaming<GatewayReport>>) -> Reply<Self::SyncStream> {
        let (GatewayId(id), peer, core): (_, Peer, _) = (found(&request)?, found(&request)?, self.0.clone());
        if postern_os::clock::now() < core.gateways_wait_until {
            return Err(Error::TryAgain("the hub was just restored, and lets its nodes come back first".into()).into());
        }
        let mut reports = request.into_inner();
        let Some(Kind::Hello(hello)) = reports.message().await?.and_then(|report| report.kind) else {
            return Err(Error::Invalid("the first report must be a hello".into()).into());
        };
        let run = GatewayRun { gateway: id.clone(), run: claim(&hello.run_id).unwrap_or_default() };
        core.greet_gateway(&Actor::new("gateway", peer.address), &id, hello).await?;
        tracing::info!(gateway = id, address = %peer.address, "a gateway connected");

        stream(|updates| async move {
            let dropped_records = core.presence.note_lost_records(&id, 0);
            let said =
                GatewayPresence { since: unix_millis(), dropped_records, is_ready: Some(false), ..Default::default() };
            let visit = core.presence.gateways.arrive(&id, said);
            let mut changes = core.store.subscribe(Topic::Gateways);
            let send = async {
                let (mut told, mut is_first) = (Told::default(), true);
                loop {
                    let began = Instant::now();
                    let (update, cost) = (core.gateway_update(&id, &mut told).await?, began.elapsed());
                    if std::mem::take(&mut is_first) || !update.changes_nothing() {
                        let _ = updates.send(Ok(update)).await;
                    }
                    // Each reads every node, so in a crowd this would take a core.
                    tokio::time::sleep((cost * 4).min(Duration::from_millis(500))).await;
                    let _ = changes.changed().await;
                }
            };
            let receive = async {
                if let Err(cause) = core.flows.close_all_but(&run).await {
                    tracing::error!("cannot close the flow records that gateway {id} left open: {cause}");
                }
                while let Some(report) = reports.message().await? {
                    match report.kind {
                        Some(Kind::Status(status)) => visit.update(|said| {
                            (said.problem, said.open_flows) = (claim(&status.problem), status.open_flows);
                            said.is_ready = status.is_ready;
                            said.addresses = status.addresses;
                            said.live_nodes = status.live_nodes;
                            said.live_nodes.sort_unstable();
                        }),
                        Some(Kind::Flows(batch)) => {
                            core.note_denied_registries(&batch.flows).await;
                            // The stream must go on, since it also carries revocations.
                            let lost = core.flows.add(&run, &batch.flows).await.unwrap_or_else(|cause| {
                                tracing::error!("{} flow records are lost: {cause}", batch.flows.len());
                                batch.flows.len()
                            });
                            let lost_here = core.presence.note_lost_records(&id, lost as u64);
                            visit.update(|said| said.dropped_records = batch.dropped.saturating_add(lost_here));
                        }
                        _ => {}
                    }
                }
                Ok(())
            };
            tokio::select! { ended = send => ended, ended = receive => ended }
        })
    }
}
