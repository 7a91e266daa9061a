//! Decides which packets pass. Each of the tunnel's threads has a firewall for its own nodes. A firewall does no I/O.

mod capacity;
mod connection;
mod flow;
mod fragments;
mod node;
mod origin;
mod packet;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use ahash::AHashMap;
use postern_policy::{OffLimits, Transport};
use postern_tunnel::net::conntrack::Entry;
use postern_tunnel::{Filter, Injected, Label};

pub use self::capacity::FlowLimits;
use self::capacity::{Capacity, STAGES};
use self::flow::{EndReason, Key};
use self::node::Node;
pub use self::packet::{Body, Packet};
use crate::log::FlowLog;
use crate::placements::Placements;
use crate::roster::{Cluster, Member};
use crate::uplink::Uplink;

const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

pub struct Firewall {
    nodes: AHashMap<Ipv4Addr, Node>,
    shared: Shared,
    changes: Vec<Change>,
    swept: Option<Instant>,
}

#[derive(Clone)]
pub enum Change {
    Policy(Arc<Cluster>),
    Join(Arc<Member>, Arc<Cluster>),
    Leave(Ipv4Addr),
    OffLimits(OffLimits),
    /// The placements have changed.
    Pods,
    /// The gateway is stopping, and every node leaves.
    Stop,
}

#[derive(Clone)]
struct Shared {
    resolver: SocketAddrV4,
    off_limits: OffLimits,
    capacity: Arc<Capacity>,
    /// The flows that have ended on this thread, by their node's address, until they are taken.
    ended: VecDeque<(Ipv4Addr, Key)>,
    log: FlowLog,
    uplink: Arc<Uplink>,
    placements: Arc<Placements>,
}

/// All that a node's flows need from outside themselves.
struct Context<'a> {
    shared: &'a mut Shared,
    now: Instant,
    injected: &'a mut Injected,
}

impl Firewall {
    pub fn new(resolver: Ipv4Addr, limits: FlowLimits, log: FlowLog) -> Self {
        let shared = Shared {
            resolver: SocketAddrV4::new(resolver, 53),
            off_limits: OffLimits::default(),
            capacity: Capacity::new(limits).into(),
            ended: VecDeque::new(),
            uplink: Arc::default(),
            placements: Arc::default(),
            log,
        };
        Self {
            nodes: AHashMap::new(),
            shared,
            changes: Vec::new(),
            swept: None,
        }
    }

    /// A firewall for another thread, with no nodes yet, under the same limits.
    pub fn fork(&self) -> Self {
        Self {
            nodes: AHashMap::new(),
            shared: self.shared.clone(),
            changes: Vec::new(),
            swept: None,
        }
    }

    pub fn uplink(&self) -> Arc<Uplink> {
        self.shared.uplink.clone()
    }

    pub fn placements(&self) -> Arc<Placements> {
        self.shared.placements.clone()
    }

    /// How many flows are open on this thread. Closed flows that are only remembered do not count.
    pub fn open_flows(&self) -> usize {
        self.nodes.values().map(Node::open_flows).sum()
    }

    /// How many ended flows wait to be taken.
    pub fn ended(&self) -> usize {
        self.shared.ended.len()
    }

    /// The conntrack entries of up to `most` flows that have ended, except where a new flow has the same ends.
    pub fn take_ended(&mut self, most: usize) -> Vec<Entry> {
        let entry = |(node, key): (Ipv4Addr, Key)| {
            let from = SocketAddrV4::new(node, key.node_port);
            let to = SocketAddrV4::new(key.to.address, key.to.port);
            match key.to.transport {
                Transport::Tcp => Entry::Tcp(from, to),
                Transport::Udp => Entry::Udp(from, to),
                Transport::Icmp => Entry::Echo(from, to),
            }
        };
        let count = most.min(self.ended());
        let ended = self.shared.ended.drain(..count);
        ended
            .filter(|(node, key)| !self.nodes.get(node).is_some_and(|node| node.has_flow(key)))
            .map(entry)
            .collect()
    }

    /// Queues changes. They take effect at the next tick, which is when the resets that they cause can be sent.
    pub fn change(&mut self, changes: Vec<Change>) {
        self.changes.extend(changes);
    }
}

impl Filter for Firewall {
    fn admit_from_peer(&mut self, packet: &[u8], now: Instant, injected: &mut Injected) -> bool {
        let Some(packet) = Packet::parse(packet) else {
            return false;
        };
        let context = &mut Context {
            shared: &mut self.shared,
            now,
            injected,
        };
        self.nodes
            .get_mut(packet.source.ip())
            .is_some_and(|node| node.admit_outbound(&packet, context))
    }

    fn admit_to_peer(&mut self, packet: &[u8], now: Instant, injected: &mut Injected) -> bool {
        let Some(packet) = Packet::parse(packet) else {
            return false;
        };
        let context = &mut Context {
            shared: &mut self.shared,
            now,
            injected,
        };
        self.nodes
            .get_mut(packet.destination.ip())
            .is_some_and(|node| node.admit_inbound(&packet, context))
    }

    fn take_label(&mut self, node: Ipv4Addr, label: Label, now: Instant, injected: &mut Injected) {
        if let Some(node) = self.nodes.get_mut(&node) {
            node.take_label(
                &label,
                &mut Context {
                    shared: &mut self.shared,
                    now,
                    injected,
                },
            );
        }
    }

    fn tick(&mut self, now: Instant, injected: &mut Injected) {
        let context = &mut Context {
            shared: &mut self.shared,
            now,
            injected,
        };
        for change in self.changes.drain(..) {
            match change {
                Change::Policy(cluster) => {
                    for node in self
                        .nodes
                        .values_mut()
                        .filter(|node| node.cluster.name == cluster.name)
                    {
                        node.cluster = cluster.clone();
                        node.judge_again(context);
                    }
                }
                Change::Join(member, cluster) => {
                    context
                        .shared
                        .capacity
                        .nodes
                        .fetch_add(1, Ordering::Relaxed);
                    close_nodes(
                        self.nodes
                            .insert(member.address, Node::new(member, cluster)),
                        EndReason::NodeRemoved,
                        context,
                    );
                }
                Change::Leave(address) => {
                    close_nodes(self.nodes.remove(&address), EndReason::NodeRemoved, context)
                }
                Change::OffLimits(off_limits) => {
                    context.shared.off_limits = off_limits;
                    self.nodes
                        .values_mut()
                        .for_each(|node| node.judge_again(context));
                }
                Change::Pods => self
                    .nodes
                    .values_mut()
                    .for_each(|node| node.release(context)),
                Change::Stop => close_nodes(
                    self.nodes.drain().map(|(_, node)| node),
                    EndReason::GatewayStop,
                    context,
                ),
            }
        }
        if self.swept.is_none_or(|swept| now - swept >= SWEEP_INTERVAL) {
            self.swept = Some(now);
            self.nodes.values_mut().for_each(|node| node.sweep(context));
        }
        make_room(&mut self.nodes, context);
    }
}

fn close_nodes(
    nodes: impl IntoIterator<Item = Node>,
    ending: EndReason,
    context: &mut Context<'_>,
) {
    for node in nodes {
        context
            .shared
            .capacity
            .nodes
            .fetch_sub(1, Ordering::Relaxed);
        node.close(ending, context);
    }
}

/// At each stage, the nodes that hold the most lose flows first.
fn make_room(nodes: &mut AHashMap<Ipv4Addr, Node>, context: &mut Context<'_>) {
    for stage in &STAGES {
        if !context.shared.capacity.has_reached(stage) {
            return;
        }
        let mut nodes: Vec<&mut Node> = nodes.values_mut().collect();
        nodes.sort_unstable_by_key(|node| Reverse(node.flow_count()));
        for node in nodes {
            while context.shared.capacity.takes_from(node.flow_count(), stage)
                && node.evict(stage.evictable, context)
            {}
        }
    }
}
