//! Reads a cluster from the store, and asks its nodes how they are.

use std::collections::{HashMap, HashSet};

use futures_util::{StreamExt, future, stream};
use postern_cluster::Role;
use postern_os::clock::now;
use postern_policy::Mode;
use postern_talos_api::client::Client;
use postern_talos_api::messages::{EtcdMember, EtcdMemberStatus, Service};
use tokio::time::timeout;

use super::world::{Member, Node, Seen, Trouble, World};
use crate::Core;
use crate::enrol::claim;
use crate::error::Result;
use crate::kube::{Kube, KubeNode};
use crate::reach::{PATIENCE, Reached, in_time};
use crate::store::{NodeRecord, State};

const NODES_AT_ONCE: usize = 64;
const NOT_ASKED: &str = "it was not asked";
const NO_API_YET: &str = " (a worker's API starts once a control plane answers on TCP 50001 of the endpoint)";

/// What a control plane answered on.
struct Clients {
    talos: Client,
    kube: Option<Kube>,
}

impl Core {
    /// With no node asked yet.
    pub(super) async fn recall(&self, cluster: &str, busy: &HashSet<String>) -> Result<World> {
        let mut tx = self.store.read().await?;
        let (record, progress) = (tx.cluster(cluster).await?, tx.progress(cluster).await?);
        let (nodes, gone) = (tx.nodes(Some(cluster)).await?, tx.gone_nodes(Some(cluster)).await?);
        drop(tx);
        let cloud = self.look_at_cloud(&record.spec, &nodes.iter().collect::<Vec<_>>()).await;
        let node = |node: NodeRecord| Node {
            is_busy: busy.contains(&node.id),
            is_connected: self.presence.agents.get(&node.id).is_some(),
            seen: Err(NOT_ASKED.into()),
            in_kubernetes: None,
            has_way_out: record.spec.egress.mode == Mode::Bypass || self.presence.has_tunnel(&node.id),
            denied: Vec::new(),
            record: node,
        };
        Ok(World {
            now: now(),
            watched_since: self.hubs.watched_since(),
            nodes: nodes.into_iter().map(node).collect(),
            cluster: record,
            progress,
            etcd: Err("no control plane runs it".into()),
            cloud,
            gone,
            kubernetes: None,
        })
    }

    /// Asks every node; or unless `everyone`, only the control planes and the nodes that are new or leaving.
    pub(super) async fn observe(&self, world: &mut World, everyone: bool) -> Result<()> {
        let is_leaving = |node: &Node| node.record.progress.departure.is_some();
        let is_asked =
            |node: &Node| everyone || node.is_control_plane() || !node.record.progress.was_healthy || is_leaving(node);
        let asked = world.nodes.iter().enumerate().filter(|(_, node)| node.record.role != Role::Host && is_asked(node));
        let (view, indices): (&World, Vec<usize>) = (world, asked.map(|(index, _)| index).collect());
        let ask = |index: usize| async move { (index, self.ask(view, &view.nodes[index].record).await) };
        let answers: Vec<_> = stream::iter(indices).map(ask).buffer_unordered(NODES_AT_ONCE).collect().await;

        let mut control_planes = Vec::new();
        for (index, answer) in answers {
            world.nodes[index].seen = answer.map(|(seen, clients)| {
                control_planes.extend(seen.etcd_runs.then_some((index, clients)));
                seen
            });
        }
        control_planes.sort_by_key(|(index, _)| world.nodes[*index].ailment().is_some());
        for (_, clients) in &control_planes {
            world.etcd = members(&clients.talos, &world.nodes).await;
            if world.etcd.is_ok() {
                break;
            }
        }
        control_planes.sort_by_key(|(index, _)| is_leaving(&world.nodes[*index]));
        let api = control_planes.iter().find_map(|(index, clients)| Some((*index, clients.kube.as_ref()?)));
        if let Some((index, kube)) = api.filter(|_| everyone || world.nodes.iter().any(is_leaving))
            && let Ok(known) = in_time(kube.nodes()).await
        {
            world.kubernetes = Some(world.nodes[index].record.id.clone());
            self.add_kubernetes(world, kube, &known).await;
        }
        self.add_denials(world).await?;
        (world.now, world.watched_since) = (now(), self.hubs.watched_since());
        Ok(())
    }

    async fn ask(&self, world: &World, node: &NodeRecord) -> Reached<(Seen, Clients)> {
        if node.state != State::Configured {
            return Err(format!("it is {}", node.state));
        }
        if node.instance_id().is_some_and(|id| world.cloud.terminated.contains(id)) {
            return Err("its instance is terminated".into());
        }
        let (reach, boot_id) = (self.reach(&world.cluster, node), self.presence.boot_id(&node.id));
        let awaits_certificate = node.role == Role::Worker && boot_id.is_some() && !node.progress.was_healthy;
        let hint = if awaits_certificate { NO_API_YET } else { "" };
        let (talos, version) = reach.talos().await.map_err(|why| format!("{why}{hint}"))?;
        let services = in_time(talos.services()).await?;
        let service = |id: &str| services.iter().find(|service| service.id == id);
        let own = if node.role == Role::ControlPlane { &["etcd", "kubelet"][..] } else { &["kubelet"] };
        let troubles = own.iter().filter_map(|id| trouble(id, service(id)));
        let etcd_state = service("etcd").filter(|_| node.role == Role::ControlPlane).map_or("", |etcd| &etcd.state);

        let (mut has_etcd_data, mut member_id, mut kube) = (None, None, Err("it runs no etcd".into()));
        if !etcd_state.is_empty() && !world.progress.formation.is_done() {
            let is_mounted = ["Preparing", "Failed"].contains(&etcd_state);
            has_etcd_data = in_time(talos.has_etcd_data()).await.ok().filter(|has| *has || is_mounted);
        }
        if etcd_state == "Running" {
            member_id = in_time(talos.etcd_status(None)).await.ok().filter(is_healthy).map(|status| status.member_id);
            kube = async {
                let kube = reach.kubernetes().await?;
                in_time(kube.check_ready()).await.map(|()| kube)
            }
            .await;
        }
        let seen = Seen {
            // Answers from two boots must not pass for one.
            boot_id: boot_id
                .filter(|id| self.presence.boot_id(&node.id).as_ref() == Some(id))
                .ok_or("it has just restarted")?,
            talos: claim(&version).unwrap_or_default(),
            trouble: troubles.min_by_key(|trouble| (!trouble.has_given_up(), trouble.service == "etcd")),
            // While Talos restarts it, it is still a member that counts.
            etcd_runs: !["", "Waiting", "Preparing", "Failed", "Finished"].contains(&etcd_state) || member_id.is_some(),
            has_etcd_data,
            member_id,
            api_server: kube.as_ref().map(|_| String::new()).map_err(String::clone),
            failing_controller: None,
        };
        Ok((seen, Clients { talos, kube: kube.ok() }))
    }

    async fn add_kubernetes(&self, world: &mut World, kube: &Kube, known: &HashMap<String, KubeNode>) {
        for node in &mut world.nodes {
            // A patch may have given it another host name. But an address may be another machine's by now, or have been.
            let (record, reach) = (&node.record, self.reach(&world.cluster, &node.record));
            let is_still_its_own = record.instance.is_none() && (reach.fixed_address().is_some() || node.is_connected);
            let address = reach.addresses().next().filter(|_| is_still_its_own);
            let found = known.get(&record.name).or_else(|| known.get(&address?)).cloned();
            if let (Some(found), Ok(Seen { api_server: Ok(image), failing_controller, .. })) = (&found, &mut node.seen)
            {
                *image = in_time(kube.api_server_image(&found.name)).await.unwrap_or_default();
                *failing_controller = timeout(PATIENCE, kube.failing_controller(&found.name)).await.unwrap_or_default();
            }
            node.in_kubernetes = found;
        }
    }

    async fn add_denials(&self, world: &mut World) -> Result<()> {
        let is_ailing = |Node { seen, record, is_connected, has_way_out, .. }: &Node| match seen {
            Ok(seen) => seen.trouble.is_some(),
            // A machine has no API while it pulls its installer.
            Err(_) => {
                !record.progress.was_healthy && record.progress.setup.is_some() && (*is_connected || *has_way_out)
            }
        };
        let ailing: Vec<&mut Node> = world.nodes.iter_mut().filter(|node| is_ailing(node)).collect();
        let ids: Vec<&str> = ailing.iter().map(|node| node.record.id.as_str()).collect();
        let denied = self.still_denied(&world.cluster, &ids).await?;
        ailing.into_iter().zip(denied).for_each(|(node, hosts)| node.denied = hosts);
        Ok(())
    }
}

fn trouble(id: &str, service: Option<&Service>) -> Option<Trouble> {
    let (state, event) = match service {
        Some(service) if service.is_healthy() => return None,
        Some(service) => (claim(&service.state)?, claim(service.last_event())),
        None => ("Not started".into(), None),
    };
    Some(Trouble { service: id.into(), state, event: event.unwrap_or_default() })
}

fn is_healthy(status: &EtcdMemberStatus) -> bool {
    status.leader != 0 && status.errors.is_empty()
}

/// A member that the hub has not heard from itself, such as one that it never admitted, is asked through `talos`.
async fn members(talos: &Client, nodes: &[Node]) -> Reached<Vec<Member>> {
    let heard: Vec<u64> = nodes.iter().filter_map(|node| node.seen.as_ref().ok()?.member_id).collect();
    let heard = &heard;
    let check = |EtcdMember { id, hostname, peer_urls, is_learner, .. }: EtcdMember| async move {
        let url = peer_urls.first().and_then(|url| url.parse::<hyper::Uri>().ok()).unwrap_or_default();
        let address = url.host().unwrap_or_default();
        let is_it = |status: EtcdMemberStatus| status.member_id == id && is_healthy(&status);
        let is_healthy = heard.contains(&id) || in_time(talos.etcd_status(Some(address))).await.is_ok_and(is_it);
        Member {
            id,
            name: claim(&hostname).or_else(|| claim(address)).unwrap_or_default(),
            address: address.into(),
            is_learner,
            is_healthy,
        }
    };
    Ok(future::join_all(in_time(talos.etcd_members()).await?.into_iter().map(check)).await)
}
