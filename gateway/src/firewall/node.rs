//! One node's flows, and its share of the gateway. A node that exceeds its share harms only itself.

use std::collections::VecDeque;
use std::net::SocketAddrV4;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use hashlink::LinkedHashMap;
use postern_policy::{Destination, HostName, MIRROR_PORT, Mode, Reason, Transport};
use postern_tunnel::Label;

use super::Context;
use super::capacity::Evictable;
use super::connection::{Connection, Screened};
use super::flow::{Decision, EndReason, Flow, Key};
use super::fragments::Fragments;
use super::origin::{Lobby, Origin, start_of};
use super::packet::{Body, Packet, bare_syn};
use crate::lock;
use crate::log::{Outcome, Tallies};
use crate::roster::{Cluster, Member};

/// The bytes of unfinished ClientHellos that are kept for a node.
const HELD_LIMIT: usize = 4 << 20;
/// A flow that has been silent this long may be evicted when the table is nearly full.
const IDLE: Duration = Duration::from_secs(30);
/// The work that a node may cause in a second. A verdict costs one, and one for every four names weighed for it.
const EFFORT_PER_SECOND: i64 = 200_000;
const EFFORT_PER_REFUSAL: i64 = 40;
/// Every node's queries share one socket, so each may have only so many in it.
const UNANSWERED_QUERIES: u16 = 256;
const LONGEST_ICMP_ERROR: usize = 576;

pub struct Node {
    pub member: Arc<Member>,
    pub cluster: Arc<Cluster>,
    /// The node's flows, the longest idle first.
    flows: LinkedHashMap<Key, Flow, ahash::RandomState>,
    /// The flows that have closed, oldest first. Some may have ended or been opened anew since the last sweep.
    closed: VecDeque<Key>,
    /// By destination, name, reason and pod.
    denials: Tallies<(Destination, Option<HostName>, Reason, Option<u128>)>,
    lobby: Lobby,
    fragments: Fragments,
    held: usize,
    effort_left: i64,
    unanswered_queries: u16,
}

impl Node {
    pub fn new(member: Arc<Member>, cluster: Arc<Cluster>) -> Self {
        Self {
            member,
            cluster,
            flows: LinkedHashMap::default(),
            closed: VecDeque::new(),
            denials: Tallies::default(),
            lobby: Lobby::default(),
            fragments: Fragments::default(),
            held: 0,
            effort_left: EFFORT_PER_SECOND,
            unanswered_queries: 0,
        }
    }

    pub fn admit_outbound(&mut self, packet: &Packet<'_>, context: &mut Context<'_>) -> bool {
        let admitted = match transport(packet) {
            Some(Transport::Udp) if packet.destination == context.shared.resolver => {
                let has_room = self.unanswered_queries < UNANSWERED_QUERIES;
                self.unanswered_queries += u16::from(has_room);
                has_room
            }
            Some(Transport::Tcp) if is_a_service(packet.destination, context) => true,
            Some(transport) => self.outbound(
                key(transport, packet.source, packet.destination),
                packet,
                context,
            ),
            None => match packet.body {
                // An error goes only to whoever sent the packet that it is about.
                Body::Error {
                    transport,
                    source,
                    destination,
                } => {
                    source.ip() == packet.destination.ip()
                        && packet.bytes.len() <= LONGEST_ICMP_ERROR
                        && self.sent_with(key(transport, destination, source), packet)
                }
                _ => {
                    return self
                        .fragments
                        .flow_of(packet)
                        .is_some_and(|key| self.sent_with(key, packet));
                }
            },
        };
        if admitted && let Some(transport) = transport(packet) {
            self.fragments
                .note(packet, key(transport, packet.source, packet.destination));
        }
        admitted
    }

    pub fn admit_inbound(&mut self, packet: &Packet<'_>, context: &mut Context<'_>) -> bool {
        let admitted = match transport(packet) {
            Some(Transport::Tcp) if is_a_service(packet.source, context) => true,
            Some(Transport::Udp) if packet.source == context.shared.resolver => {
                self.unanswered_queries = self.unanswered_queries.saturating_sub(1);
                true
            }
            Some(transport) => self.inbound(
                key(transport, packet.destination, packet.source),
                packet,
                context,
            ),
            None => match packet.body {
                Body::Error {
                    transport,
                    source,
                    destination,
                } => self
                    .flows
                    .contains_key(&key(transport, source, destination)),
                _ => {
                    let Some(key) = self.fragments.flow_of(packet) else {
                        return false;
                    };
                    if let Some(flow) = self.flows.get_mut(&key) {
                        flow.bytes_received += packet.payload.len() as u64;
                    }
                    return true;
                }
            },
        };
        if admitted && let Some(transport) = transport(packet) {
            self.fragments
                .note(packet, key(transport, packet.destination, packet.source));
        }
        admitted
    }

    pub fn take_label(&mut self, label: &Label, context: &mut Context<'_>) {
        let start @ (key, first_seq) = start_of(&label.opening);
        let origin = Origin::of(label, context.now);
        let is_its_flow = |flow: &&mut Flow| {
            flow.tcp
                .as_ref()
                .is_none_or(|tcp| tcp.first_seq == first_seq && !tcp.is_closed())
        };
        match self
            .flows
            .get_mut(&key)
            .filter(is_its_flow)
            .map(|flow| flow.origin.renew(origin.clone()))
        {
            Some(Ok(())) => return,
            // Another pod has come to have the flow's ports.
            Some(Err(_)) => self.end(key, EndReason::Idle, context),
            None => {}
        }
        self.lobby.add_label(start, origin);
        self.release(context);
    }

    /// Judges the first packets that have waited long enough to learn their pods.
    pub fn release(&mut self, context: &mut Context<'_>) {
        for bytes in self
            .lobby
            .release(&self.member, &context.shared.placements, context.now)
        {
            if Packet::parse(&bytes).is_some_and(|packet| self.admit_outbound(&packet, context)) {
                context.injected.to_host.push(bytes);
            }
        }
    }

    /// Ends the flows that may no longer pass, and only those.
    pub fn judge_again(&mut self, context: &mut Context<'_>) {
        let (member, cluster) = (self.member.clone(), self.cluster.clone());
        self.end_flows(context, |key, flow, context| {
            let before = flow.decision.clone();
            judge(flow, key.to, &member, &cluster, context);
            let denied = matches!(flow.decision, Decision::Denied(_));
            // A denied flow that looks closed is ended too, since a node can fake that. Its record stays what it was.
            if flow.is_closed() {
                flow.set_decision(before);
            }
            denied.then_some(EndReason::Policy)
        });
    }

    /// Expires flows, writes records and resets the node's rate limits. It is called once a second.
    pub fn sweep(&mut self, context: &mut Context<'_>) {
        self.member.recent_records.store(0, Ordering::Relaxed);
        self.release(context);
        self.lobby.sweep(context.now);
        let (member, cluster) = (self.member.clone(), self.cluster.clone());
        let overlooked = self.cluster.policy.overlooks(Reason::HelloTooSlow);
        self.end_flows(context, |key, flow, context| {
            if flow.origin.check(&member, &context.shared.placements) {
                flow.note_news();
                if !flow.is_closed() {
                    judge(flow, key.to, &member, &cluster, context);
                }
            }
            let is_late = flow.is_late_with_hello(context.now);
            if is_late && !flow.is_closed() {
                let decision = if overlooked {
                    Decision::Observed
                } else {
                    Decision::Denied
                };
                flow.set_decision(decision(Reason::HelloTooSlow));
            }
            if matches!(flow.decision, Decision::Denied(_)) {
                return Some(EndReason::Policy);
            }
            if flow.has_expired(key.to.transport, context.now) || (is_late && flow.is_closed()) {
                return Some(EndReason::Idle);
            }
            flow.log(key.to, &member, false, context.now, &context.shared.log);
            None
        });
        self.closed
            .retain(|key| self.flows.get(key).is_some_and(Flow::is_over));
        if self.flows.is_empty() {
            self.flows.shrink_to_fit();
            self.closed.shrink_to_fit();
        }
        self.denials
            .flush(&self.member, context.now, &context.shared.log);
        self.effort_left = EFFORT_PER_SECOND.min(self.effort_left + EFFORT_PER_SECOND);
        self.unanswered_queries = 0;
        self.fragments.sweep();
    }

    pub fn flow_count(&self) -> usize {
        self.flows.len()
    }

    pub fn open_flows(&self) -> usize {
        self.flows.len().saturating_sub(self.closed.len())
    }

    pub fn has_flow(&self, key: &Key) -> bool {
        self.flows.contains_key(key)
    }

    /// Ends one flow of this kind to make room, and returns whether the node had one.
    pub fn evict(&mut self, evictable: Evictable, context: &mut Context<'_>) -> bool {
        let idlest = self.flows.front();
        let key = match evictable {
            Evictable::Closed => std::iter::from_fn(|| self.closed.pop_front())
                .find(|key| self.flows.get(key).is_some_and(Flow::is_over)),
            Evictable::Idle => idlest
                .filter(|(_, flow)| context.now - flow.last_seen >= IDLE)
                .map(|(key, _)| *key),
            Evictable::Any => idlest.map(|(key, _)| *key),
        };
        let Some(key) = key else { return false };
        self.end(key, EndReason::Limit, context);
        true
    }

    pub fn close(mut self, ending: EndReason, context: &mut Context<'_>) {
        self.end_flows(context, |_, _, _| Some(ending));
        self.denials
            .flush(&self.member, context.now, &context.shared.log);
    }

    fn outbound(&mut self, key: Key, packet: &Packet<'_>, context: &mut Context<'_>) -> bool {
        let syn = match &packet.body {
            // An urgent SYN would be dropped in screening, and leave a flow that no packet had opened.
            Body::Tcp(tcp) if tcp.syn() && tcp.urg() => return false,
            Body::Tcp(tcp) if tcp.syn() && !tcp.ack() && !tcp.rst() => Some(tcp.sequence_number()),
            _ => None,
        };
        let is_new =
            |tcp: &Connection| syn.is_some_and(|seq| seq != tcp.first_seq || tcp.is_closed());
        let Some(flow) = self
            .flows
            .to_back(&key)
            .filter(|flow| !flow.tcp.as_ref().is_some_and(is_new))
        else {
            if let Some(old) = self.flows.remove(&key) {
                self.retire(key, old, context);
            }
            return self.open(key, syn, packet, context) && self.outbound(key, packet, context);
        };

        if let (Body::Tcp(tcp), Some(connection)) = (&packet.body, &mut flow.tcp) {
            self.held -= connection.held();
            let screened = connection.screen(tcp, packet.payload);
            let overflows = connection.held() > 0 && self.held + connection.held() > HELD_LIMIT;
            if overflows {
                connection.give_up_reading();
            }
            self.held += connection.held();
            match screened {
                _ if overflows && flow.decision == Decision::AwaitingHello => {
                    flow.set_decision(Decision::Denied(Reason::TooManyHellos));
                }
                Screened::Drop => return false,
                Screened::HelloRead => {
                    self.effort_left -= judge(flow, key.to, &self.member, &self.cluster, context)
                }
                Screened::Pass => {}
            }
        }
        if let Decision::Denied(_) = flow.decision {
            self.end(key, EndReason::Policy, context);
            return false;
        }
        if flow.tcp.is_none() && flow.rests_on_its_pod() && flow.origin.is_stale(context.now) {
            return false;
        }
        flow.last_seen = context.now;
        if let (Body::Tcp(tcp), Some(connection)) = (&packet.body, &mut flow.tcp) {
            if tcp.syn() && !packet.payload.is_empty() {
                connection.passed_from_node(tcp, &[]);
                context.injected.to_host.extend(bare_syn(packet, tcp));
                return false;
            }
            let was_over = connection.is_over();
            connection.passed_from_node(tcp, packet.payload);
            if connection.is_over() && !was_over {
                self.closed.push_back(key);
            }
        }
        flow.bytes_sent += packet.payload.len() as u64;
        true
    }

    fn inbound(&mut self, key: Key, packet: &Packet<'_>, context: &mut Context<'_>) -> bool {
        let Some(flow) = self.flows.to_back(&key) else {
            if key.to.transport == Transport::Tcp {
                self.refuse(
                    packet,
                    context.shared.resolver,
                    &mut context.injected.to_host,
                );
            }
            return false;
        };
        context.shared.uplink.note_answer();
        if let (Body::Tcp(tcp), Some(connection)) = (&packet.body, &mut flow.tcp) {
            if tcp.syn() {
                context.shared.uplink.note_accepted(packet.source);
            }
            let was_over = connection.is_over();
            self.held -= connection.held();
            connection.passed_from_server(tcp, packet.payload, context.now);
            self.held += connection.held();
            if connection.is_over() && !was_over {
                self.closed.push_back(key);
            }
        }
        flow.last_seen = context.now;
        flow.bytes_received += packet.payload.len() as u64;
        true
    }

    /// Makes a flow for a first packet, or refuses it.
    fn open(
        &mut self,
        key: Key,
        syn: Option<u32>,
        packet: &Packet<'_>,
        context: &mut Context<'_>,
    ) -> bool {
        if self.effort_left <= 0 {
            return false;
        }
        // A connection that began before this gateway did was never judged. The reset makes its client retry at once.
        if key.to.transport != Transport::Tcp || syn.is_some() {
            let start = (key, syn.unwrap_or(0));
            let label = self.lobby.take_label(&start);
            let mut origin =
                label.unwrap_or_else(|| Origin::unlabelled(packet.source, context.now));
            origin.check(&self.member, &context.shared.placements);
            if origin.is_open() && self.depends_on_pod(key.to) {
                self.effort_left -= EFFORT_PER_REFUSAL;
                self.lobby
                    .add_packet(start, origin, packet.bytes, context.now);
                return false;
            }
            let mut flow = Flow::new(
                context.shared.log.new_id(),
                origin,
                syn.map(Connection::new),
                context.now,
            );
            self.effort_left -= judge(&mut flow, key.to, &self.member, &self.cluster, context);
            if !matches!(flow.decision, Decision::Denied(_)) && !self.make_room(context) {
                flow.decision = Decision::Denied(Reason::TooManyFlows);
                flow.passed_as = None;
            }
            if !matches!(flow.decision, Decision::Denied(_)) {
                self.flows.insert(key, flow);
                context
                    .shared
                    .uplink
                    .note_call(syn.map(|_| packet.destination));
                context
                    .shared
                    .capacity
                    .flows
                    .fetch_add(1, Ordering::Relaxed);
                return true;
            }
            self.log_last(key, &mut flow, context);
            // The next packets of a flow without a SYN come with no label of their own.
            if syn.is_none() && flow.origin.uid().is_some() {
                self.lobby.keep_label(start, flow.origin);
            }
        }
        self.refuse(
            packet,
            context.shared.resolver,
            &mut context.injected.to_peers,
        );
        false
    }

    fn depends_on_pod(&self, to: Destination) -> bool {
        let policy = &self.cluster.policy;
        policy.has_pod_rules()
            && policy.mode == Mode::Enforce
            && policy.depends_on_pod(
                self.member.source(),
                to,
                lock(&self.cluster.grants).names(to.address, postern_os::clock::now()),
            )
    }

    fn make_room(&mut self, context: &mut Context<'_>) -> bool {
        context.shared.capacity.admits(self.flows.len())
            || self.evict(Evictable::Closed, context)
            || self.evict(Evictable::Idle, context)
    }

    fn refuse(&mut self, packet: &Packet<'_>, resolver: SocketAddrV4, to: &mut Vec<Vec<u8>>) {
        if self.effort_left > 0 {
            self.effort_left -= EFFORT_PER_REFUSAL;
            to.extend(packet.refusal(*resolver.ip()));
        }
    }

    fn end_flows(
        &mut self,
        context: &mut Context<'_>,
        mut ending: impl FnMut(Key, &mut Flow, &Context<'_>) -> Option<EndReason>,
    ) {
        let ends = self
            .flows
            .iter_mut()
            .filter_map(|(key, flow)| Some((*key, ending(*key, flow, context)?)));
        for (key, ending) in ends.collect::<Vec<_>>() {
            self.end(key, ending, context);
        }
    }

    fn end(&mut self, key: Key, ending: EndReason, context: &mut Context<'_>) {
        if let Some(mut flow) = self.flows.remove(&key) {
            flow.note_ending(ending);
            flow.cut(key, self.member.address, context.injected);
            self.retire(key, flow, context);
        }
    }

    fn retire(&mut self, key: Key, mut flow: Flow, context: &mut Context<'_>) {
        context
            .shared
            .capacity
            .flows
            .fetch_sub(1, Ordering::Relaxed);
        context.shared.ended.push_back((self.member.address, key));
        self.held -= flow.tcp.as_ref().map_or(0, Connection::held);
        self.log_last(key, &mut flow, context);
    }

    fn log_last(&mut self, key: Key, flow: &mut Flow, context: &Context<'_>) {
        let member = &self.member;
        let log = &context.shared.log;
        match flow.decision {
            Decision::Denied(reason) if flow.passed_as.is_none() => {
                let kind = (
                    Outcome::Denied,
                    (key.to, flow.host().cloned(), reason, flow.origin.uid()),
                );
                self.denials
                    .count(kind, member, context.now, log, |record| {
                        flow.describe(key.to, record)
                    });
            }
            _ => flow.log(key.to, member, true, context.now, log),
        }
    }

    /// Lets out an ICMP error or a later fragment that belongs to a flow, and counts its bytes in that flow.
    fn sent_with(&mut self, key: Key, packet: &Packet<'_>) -> bool {
        let flow = self
            .flows
            .get_mut(&key)
            .filter(|flow| flow.decision != Decision::AwaitingHello);
        let Some(flow) = flow else { return false };
        flow.bytes_sent += packet.payload.len() as u64;
        true
    }
}

/// Judges a flow, and returns the effort that took.
fn judge(
    flow: &mut Flow,
    to: Destination,
    member: &Member,
    cluster: &Cluster,
    context: &Context<'_>,
) -> i64 {
    1 + flow.judge(to, member, cluster, &context.shared.off_limits) as i64 / 4
}

/// Whether a TCP end is the gateway's own resolver or its mirror, which judge each request themselves.
fn is_a_service(end: SocketAddrV4, context: &Context<'_>) -> bool {
    let resolver = context.shared.resolver;
    end == resolver || end == SocketAddrV4::new(*resolver.ip(), MIRROR_PORT)
}

fn transport(packet: &Packet<'_>) -> Option<Transport> {
    match packet.body {
        Body::Tcp(_) => Some(Transport::Tcp),
        Body::Udp => Some(Transport::Udp),
        Body::Echo => Some(Transport::Icmp),
        Body::Error { .. } | Body::LaterFragment | Body::Other => None,
    }
}

fn key(transport: Transport, node: SocketAddrV4, remote: SocketAddrV4) -> Key {
    Key {
        node_port: node.port(),
        to: Destination {
            address: *remote.ip(),
            port: remote.port(),
            transport,
        },
    }
}
