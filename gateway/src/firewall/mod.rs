//! Decides which packets pass. Each of the tunnel's threads has one for its own nodes, and it does no I/O.

mod connection;
mod flow;
mod node;
mod packet;
#[cfg(test)]
mod tests;

use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use ahash::AHashMap;
use ipnet::Ipv4Net;
use postern_tunnel::{Filter, Injected};

use self::node::Node;
use self::packet::Packet;
use crate::log::FlowLog;
use crate::roster::{Cluster, Member};
use crate::uplink::Uplink;

const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

pub struct Firewall {
    nodes: AHashMap<Ipv4Addr, Node>,
    shared: Shared,
    changes: Vec<Change>,
    swept: Option<Instant>,
}

#[derive(Clone, Copy, Debug)]
pub struct FlowLimits {
    pub per_node: usize,
    pub in_all: usize,
}

#[derive(Clone)]
pub enum Change {
    Policy(Arc<Cluster>),
    Join(Arc<Member>, Arc<Cluster>),
    Leave(Ipv4Addr),
    /// What no cluster may reach: the tunnel range, this host, and where any cluster's nodes live.
    OffLimits(Vec<Ipv4Net>),
}

#[derive(Clone)]
struct Shared {
    resolver: SocketAddrV4,
    off_limits: Vec<Ipv4Net>,
    limits: FlowLimits,
    /// On every thread together.
    flows: Arc<AtomicUsize>,
    log: FlowLog,
    uplink: Arc<Uplink>,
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
            off_limits: Vec::new(),
            limits,
            flows: Arc::default(),
            uplink: Arc::default(),
            log,
        };
        Self { nodes: AHashMap::new(), shared, changes: Vec::new(), swept: None }
    }

    /// One for another thread, with no nodes yet, under the same limits.
    pub fn fork(&self) -> Self {
        Self { nodes: AHashMap::new(), shared: self.shared.clone(), changes: Vec::new(), swept: None }
    }

    pub fn uplink(&self) -> Arc<Uplink> {
        self.shared.uplink.clone()
    }

    /// On every thread together.
    pub fn open_flows(&self) -> usize {
        self.shared.flows.load(Ordering::Relaxed)
    }

    /// Takes effect at the next tick, which is when the resets that it causes can be sent.
    pub fn change(&mut self, changes: Vec<Change>) {
        self.changes.extend(changes);
    }
}

impl Filter for Firewall {
    fn admit_from_peer(&mut self, packet: &[u8], now: Instant, injected: &mut Injected) -> bool {
        let Some(packet) = Packet::parse(packet) else { return false };
        let context = &mut Context { shared: &mut self.shared, now, injected };
        self.nodes.get_mut(packet.source.ip()).is_some_and(|node| node.admit_outbound(&packet, context))
    }

    fn admit_to_peer(&mut self, packet: &[u8], now: Instant, injected: &mut Injected) -> bool {
        let Some(packet) = Packet::parse(packet) else { return false };
        let context = &mut Context { shared: &mut self.shared, now, injected };
        self.nodes.get_mut(packet.destination.ip()).is_some_and(|node| node.admit_inbound(&packet, context))
    }

    fn tick(&mut self, now: Instant, injected: &mut Injected) {
        let context = &mut Context { shared: &mut self.shared, now, injected };
        for change in self.changes.drain(..) {
            match change {
                Change::Policy(cluster) => {
                    for node in self.nodes.values_mut().filter(|node| node.cluster.name == cluster.name) {
                        node.cluster = cluster.clone();
                        node.judge_again(context);
                    }
                }
                Change::Join(member, cluster) => {
                    self.nodes
                        .insert(member.address, Node::new(member, cluster))
                        .into_iter()
                        .for_each(|n| n.close(context));
                }
                Change::Leave(address) => self.nodes.remove(&address).into_iter().for_each(|node| node.close(context)),
                Change::OffLimits(ranges) => {
                    context.shared.off_limits = Ipv4Net::aggregate(&ranges);
                    self.nodes.values_mut().for_each(|node| node.judge_again(context));
                }
            }
        }
        if self.swept.is_none_or(|swept| now - swept >= SWEEP_INTERVAL) {
            self.swept = Some(now);
            self.nodes.values_mut().for_each(|node| node.sweep(context));
        }
    }
}

impl Shared {
    fn is_off_limits(&self, address: Ipv4Addr) -> bool {
        let at_or_after = self.off_limits.partition_point(|range| range.broadcast() < address);
        self.off_limits.get(at_or_after).is_some_and(|range| range.contains(&address))
    }
}
