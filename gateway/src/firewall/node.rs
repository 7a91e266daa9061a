//! One node's flows, and its share of the gateway. What it does past that share harms only itself.

use std::collections::VecDeque;
use std::net::SocketAddrV4;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use hashlink::LinkedHashMap;
use postern_policy::{Destination, HostName, Reason, Scope, Transport, scope};

use super::Context;
use super::connection::{Connection, Screened};
use super::flow::{Flow, Key, Standing};
use super::packet::{Body, Datagram, Packet, bare_syn};
use crate::log::Denials;
use crate::roster::{Cluster, Member};

/// The bytes of unfinished ClientHellos that are kept for a node.
const HELD_LIMIT: usize = 4 << 20;
/// At its limit on flows, a node's idlest makes room if it has been silent this long.
const IDLE: Duration = Duration::from_secs(30);
/// The work that a node may cause in a second. A verdict costs one, and one for every four names weighed for it.
const EFFORT_A_SECOND: i64 = 200_000;
const EFFORT_OF_A_REFUSAL: i64 = 40;
/// Every node's queries share one socket, so each may have only so many in it.
const UNANSWERED_QUERIES: u16 = 256;
const FRAGMENTED_DATAGRAMS: usize = 64;
const LONGEST_ICMP_ERROR: usize = 576;

pub struct Node {
    pub member: Arc<Member>,
    pub cluster: Arc<Cluster>,
    /// Idlest first.
    flows: LinkedHashMap<Key, Flow, ahash::RandomState>,
    denials: Denials<(Destination, Option<HostName>, Reason)>,
    /// The first fragments that passed lately.
    fragments: VecDeque<(Datagram, Key)>,
    /// How many of them came since the last sweep.
    new_fragments: usize,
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
            denials: Denials::default(),
            fragments: VecDeque::new(),
            new_fragments: 0,
            held: 0,
            effort_left: EFFORT_A_SECOND,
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
            Some(Transport::Tcp) if packet.destination == context.shared.resolver => true,
            Some(transport) => self.outbound(key(transport, packet.source, packet.destination), packet, context),
            None => match packet.body {
                // An error goes only to whoever sent the packet that it is about.
                Body::Error { transport, source, destination } => {
                    source.ip() == packet.destination.ip()
                        && packet.bytes.len() <= LONGEST_ICMP_ERROR
                        && self.sent_with(key(transport, destination, source), packet)
                }
                _ => return self.first_fragment(packet).is_some_and(|key| self.sent_with(key, packet)),
            },
        };
        if admitted {
            self.note_first_fragment(packet, key(Transport::Udp, packet.source, packet.destination));
        }
        admitted
    }

    pub fn admit_inbound(&mut self, packet: &Packet<'_>, context: &mut Context<'_>) -> bool {
        let admitted = match transport(packet) {
            Some(transport) if packet.source == context.shared.resolver => {
                self.unanswered_queries = self.unanswered_queries.saturating_sub((transport == Transport::Udp).into());
                true
            }
            Some(transport) => self.inbound(key(transport, packet.destination, packet.source), packet, context),
            None => match packet.body {
                Body::Error { transport, source, destination } => {
                    self.flows.contains_key(&key(transport, source, destination))
                }
                _ => {
                    let Some(key) = self.first_fragment(packet) else { return false };
                    self.flows
                        .get_mut(&key)
                        .into_iter()
                        .for_each(|flow| flow.bytes_received += packet.payload.len() as u64);
                    return true;
                }
            },
        };
        if admitted {
            self.note_first_fragment(packet, key(Transport::Udp, packet.destination, packet.source));
        }
        admitted
    }

    /// Ends the flows that may no longer pass, and only those.
    pub fn judge_again(&mut self, context: &mut Context<'_>) {
        let cluster = self.cluster.clone();
        self.end_flows(context, |key, flow, context| {
            let before = flow.standing.clone();
            judge(flow, key.to, &cluster, context);
            let denied = matches!(flow.standing, Standing::Denied(_));
            // One that looks closed goes too, since a node can fake that. Its record stays what it was.
            if flow.is_closed() {
                flow.set_standing(before);
            }
            denied
        });
    }

    /// Called once a second.
    pub fn sweep(&mut self, context: &mut Context<'_>) {
        self.member.recent_records.store(0, Ordering::Relaxed);
        let (member, overlooked) = (self.member.clone(), self.cluster.policy.overlooks(Reason::HelloTooSlow));
        self.end_flows(context, |key, flow, context| {
            let is_late = flow.is_late_with_hello(context.now);
            if is_late && !flow.is_closed() {
                let standing = if overlooked { Standing::Observed } else { Standing::Denied };
                flow.set_standing(standing(Reason::HelloTooSlow));
            }
            let ends = flow.has_expired(context.now)
                || (is_late && flow.is_closed())
                || matches!(flow.standing, Standing::Denied(_));
            if !ends {
                flow.log(key.to, &member, false, context.now, &context.shared.log);
            }
            ends
        });
        if self.flows.is_empty() {
            self.flows.shrink_to_fit();
        }
        self.denials.flush(&self.member, context.now, &context.shared.log);
        self.effort_left = EFFORT_A_SECOND.min(self.effort_left + EFFORT_A_SECOND);
        self.unanswered_queries = 0;
        // A datagram's fragments come within microseconds, and an old id must not stay a way out.
        self.fragments.truncate(std::mem::take(&mut self.new_fragments));
    }

    pub fn close(mut self, context: &mut Context<'_>) {
        self.end_flows(context, |_, _, _| true);
        self.denials.flush(&self.member, context.now, &context.shared.log);
    }

    fn outbound(&mut self, key: Key, packet: &Packet<'_>, context: &mut Context<'_>) -> bool {
        let syn = match &packet.body {
            // It would be dropped in screening, and leave a flow that no packet had opened.
            Body::Tcp(tcp) if tcp.syn() && tcp.urg() => return false,
            Body::Tcp(tcp) if tcp.syn() && !tcp.ack() && !tcp.rst() => Some(tcp.sequence_number()),
            _ => None,
        };
        let is_new = |tcp: &Connection| syn.is_some_and(|seq| seq != tcp.first_seq || tcp.is_closed());
        let Some(flow) = self.flows.to_back(&key).filter(|flow| !flow.tcp.as_ref().is_some_and(is_new)) else {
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
                _ if overflows && flow.standing == Standing::AwaitingHello => {
                    flow.set_standing(Standing::Denied(Reason::TooManyHellos));
                }
                Screened::Drop => return false,
                Screened::HelloRead => self.effort_left -= judge(flow, key.to, &self.cluster, context),
                Screened::Pass => {}
            }
        }
        if let Standing::Denied(_) = flow.standing {
            self.end(key, context);
            return false;
        }
        flow.last_seen = context.now;
        if let (Body::Tcp(tcp), Some(connection)) = (&packet.body, &mut flow.tcp) {
            if tcp.syn() && !packet.payload.is_empty() {
                connection.passed_from_node(tcp, &[]);
                context.injected.to_host.extend(bare_syn(packet, tcp));
                return false;
            }
            connection.passed_from_node(tcp, packet.payload);
        }
        flow.bytes_sent += packet.payload.len() as u64;
        true
    }

    fn inbound(&mut self, key: Key, packet: &Packet<'_>, context: &mut Context<'_>) -> bool {
        let Some(flow) = self.flows.to_back(&key) else {
            if key.to.transport == Transport::Tcp {
                self.refuse(packet, context.shared.resolver, &mut context.injected.to_host);
            }
            return false;
        };
        context.shared.uplink.note_answer();
        if let (Body::Tcp(tcp), Some(connection)) = (&packet.body, &mut flow.tcp) {
            if tcp.syn() && scope(key.to.address) == Scope::Public {
                context.shared.uplink.note_witness(packet.source);
            }
            self.held -= connection.held();
            connection.passed_from_server(tcp, packet.payload, context.now);
            self.held += connection.held();
        }
        flow.last_seen = context.now;
        flow.bytes_received += packet.payload.len() as u64;
        true
    }

    /// Makes a flow for a first packet, or refuses it.
    fn open(&mut self, key: Key, syn: Option<u32>, packet: &Packet<'_>, context: &mut Context<'_>) -> bool {
        if self.effort_left <= 0 {
            return false;
        }
        // A connection that began before this gateway did was never judged. The reset makes its client retry at once.
        if key.to.transport != Transport::Tcp || syn.is_some() {
            let mut flow = Flow::new(context.shared.log.new_id(), syn.map(Connection::new), context.now);
            self.effort_left -= judge(&mut flow, key.to, &self.cluster, context);
            if !matches!(flow.standing, Standing::Denied(_)) && !self.make_room(context) {
                (flow.standing, flow.got_through) = (Standing::Denied(Reason::TooManyFlows), false);
            }
            if !matches!(flow.standing, Standing::Denied(_)) {
                self.flows.insert(key, flow);
                context.shared.uplink.note_call();
                context.shared.flows.fetch_add(1, Ordering::Relaxed);
                return true;
            }
            self.log_last(key, &mut flow, context);
        }
        self.refuse(packet, context.shared.resolver, &mut context.injected.to_peers);
        false
    }

    fn make_room(&mut self, context: &mut Context<'_>) -> bool {
        let (limits, in_all) = (context.shared.limits, context.shared.flows.load(Ordering::Relaxed));
        if self.flows.len() < limits.per_node && in_all < limits.in_all {
            return true;
        }
        let idlest = self.flows.front().filter(|(_, flow)| flow.is_closed() || context.now - flow.last_seen >= IDLE);
        idlest.map(|(key, _)| *key).map(|key| self.end(key, context)).is_some()
    }

    fn refuse(&mut self, packet: &Packet<'_>, resolver: SocketAddrV4, to: &mut Vec<Vec<u8>>) {
        if self.effort_left > 0 {
            self.effort_left -= EFFORT_OF_A_REFUSAL;
            to.extend(packet.refusal(*resolver.ip()));
        }
    }

    fn end_flows(&mut self, context: &mut Context<'_>, mut ends: impl FnMut(Key, &mut Flow, &Context<'_>) -> bool) {
        let ending = self.flows.iter_mut().filter_map(|(key, flow)| ends(*key, flow, context).then_some(*key));
        for key in ending.collect::<Vec<_>>() {
            self.end(key, context);
        }
    }

    fn end(&mut self, key: Key, context: &mut Context<'_>) {
        if let Some(flow) = self.flows.remove(&key) {
            flow.cut(key, self.member.address, context.injected);
            self.retire(key, flow, context);
        }
    }

    fn retire(&mut self, key: Key, mut flow: Flow, context: &mut Context<'_>) {
        context.shared.flows.fetch_sub(1, Ordering::Relaxed);
        self.held -= flow.tcp.as_ref().map_or(0, Connection::held);
        self.log_last(key, &mut flow, context);
    }

    fn log_last(&mut self, key: Key, flow: &mut Flow, context: &Context<'_>) {
        let (member, log) = (&self.member, &context.shared.log);
        match flow.standing {
            Standing::Denied(reason) if !flow.got_through => {
                let kind = (key.to, flow.host().cloned(), reason);
                self.denials.count(kind, member, context.now, log, |record| flow.describe(key.to, record));
            }
            _ => flow.log(key.to, member, true, context.now, log),
        }
    }

    /// Lets a packet out that is no part of a flow and goes with one, and counts it there.
    fn sent_with(&mut self, key: Key, packet: &Packet<'_>) -> bool {
        let flow = self.flows.get_mut(&key).filter(|flow| flow.standing != Standing::AwaitingHello);
        flow.map(|flow| flow.bytes_sent += packet.payload.len() as u64).is_some()
    }

    fn note_first_fragment(&mut self, packet: &Packet<'_>, key: Key) {
        if let Some(datagram) = packet.datagram() {
            self.fragments.truncate(FRAGMENTED_DATAGRAMS - 1);
            self.fragments.push_front((datagram, key));
            self.new_fragments += 1;
        }
    }

    /// The flow of the first fragment that this one follows.
    fn first_fragment(&self, packet: &Packet<'_>) -> Option<Key> {
        self.fragments.iter().find(|(datagram, _)| Some(*datagram) == packet.datagram()).map(|(_, key)| *key)
    }
}

/// Judges a flow, and returns the effort that took.
fn judge(flow: &mut Flow, to: Destination, cluster: &Cluster, context: &Context<'_>) -> i64 {
    if context.shared.is_off_limits(to.address) {
        flow.set_standing(Standing::Denied(Reason::Forbidden));
        return 1;
    }
    1 + flow.judge(to, cluster) as i64 / 4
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
    Key { node_port: node.port(), to: Destination { address: *remote.ip(), port: remote.port(), transport } }
}
