//! Where on its node a flow comes from. The node says so in a label, which counts once Kubernetes bears it out.

use std::collections::VecDeque;
use std::net::SocketAddrV4;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ahash::AHashMap;
use postern_policy::{Destination, Source, Transport};
use postern_proto::v1::Flow as Record;
use postern_tunnel::{Label, Opening};

use super::flow::Key;
use crate::placements::{Placements, Pod};
use crate::roster::Member;

/// How long a first packet waits for its label, or for the hub to tell of its pod. That covers two lost SYNs.
const LONGEST_WAIT: Duration = Duration::from_millis(3500);
/// A label outlasts the wait of its packet, and is far younger than a port that conntrack has freed.
const LABEL_LIFE: Duration = Duration::from_secs(5);
/// A node labels a flow without a SYN about once a second. After this long, another pod may have its ports.
const LONGEST_UNLABELLED: Duration = Duration::from_secs(3);
/// How many labels, and how many packets, may wait for each node. Further ones are lost.
const WAITING: usize = 512;

#[derive(Clone)]
pub struct Origin {
    source: SocketAddrV4,
    claim: Claim,
    labelled_at: Instant,
    /// Whether the flow's first packet has waited in vain.
    is_overdue: bool,
}

#[derive(Clone)]
enum Claim {
    Unlabelled,
    NoPod,
    Unconfirmed(u128),
    Confirmed(u128, Arc<Pod>),
    /// The flow's record still names the pod.
    Deleted(u128, Arc<Pod>),
    OnAnotherNode(u128),
}

/// A flow, and for TCP the sequence number of its SYN.
pub type Start = (Key, u32);

/// The labels that have no flow yet, and the first packets that have no confirmed label yet.
#[derive(Default)]
pub struct Lobby {
    labels: AHashMap<Start, Origin>,
    packets: VecDeque<(Instant, Start, Vec<u8>)>,
}

impl Origin {
    pub fn unlabelled(source: SocketAddrV4, now: Instant) -> Self {
        Self {
            source,
            claim: Claim::Unlabelled,
            labelled_at: now,
            is_overdue: false,
        }
    }

    pub fn of(label: &Label, now: Instant) -> Self {
        Self {
            claim: label.pod.map_or(Claim::NoPod, Claim::Unconfirmed),
            ..Self::unlabelled(label.source, now)
        }
    }

    /// Checks the claim against what Kubernetes says now, and returns whether that changes anything.
    pub fn check(&mut self, member: &Member, placements: &Placements) -> bool {
        self.claim = match &self.claim {
            Claim::Unconfirmed(uid) => match placements.find(&member.cluster, *uid) {
                Some(pod) if pod.placed.node == member.name => Claim::Confirmed(*uid, pod),
                Some(_) => Claim::OnAnotherNode(*uid),
                None => return false,
            },
            Claim::Confirmed(uid, pod) if pod.is_deleted() => Claim::Deleted(*uid, pod.clone()),
            _ => return false,
        };
        true
    }

    /// Takes a further label of the same flow, unless that names another pod.
    pub fn renew(&mut self, newer: Self) -> Result<(), Self> {
        match self.claim {
            Claim::Unlabelled => *self = newer,
            _ if self.uid() == newer.uid() => self.labelled_at = newer.labelled_at,
            _ => return Err(newer),
        }
        Ok(())
    }

    pub fn source<'a>(&'a self, member: &'a Member) -> Source<'a> {
        match &self.claim {
            Claim::Confirmed(_, pod) => pod.on(member.source()),
            _ => member.source(),
        }
    }

    /// Whether it is worth waiting to learn the pod.
    pub fn is_open(&self) -> bool {
        !self.is_overdue && matches!(self.claim, Claim::Unlabelled | Claim::Unconfirmed(_))
    }

    pub fn is_false(&self) -> bool {
        matches!(self.claim, Claim::OnAnotherNode(_))
    }

    /// For a flow without a SYN: whether its packets may be another pod's by now.
    pub fn is_stale(&self, now: Instant) -> bool {
        now - self.labelled_at > LONGEST_UNLABELLED
    }

    pub fn uid(&self) -> Option<u128> {
        match self.claim {
            Claim::Unlabelled | Claim::NoPod => None,
            Claim::Unconfirmed(uid)
            | Claim::Confirmed(uid, _)
            | Claim::Deleted(uid, _)
            | Claim::OnAnotherNode(uid) => Some(uid),
        }
    }

    pub fn describe(&self, transport: Transport, record: &mut Record) {
        record.source_address = Some(self.source.ip().to_string());
        record.source_port = (transport != Transport::Icmp).then_some(self.source.port().into());
        if let Claim::Confirmed(_, pod) | Claim::Deleted(_, pod) = &self.claim {
            record.namespace = Some(pod.placed.namespace.clone());
            record.pod = Some(pod.placed.name.clone());
            record.service_account = Some(pod.placed.service_account.clone());
        }
    }
}

pub fn start_of(opening: &Opening) -> Start {
    let transport = match opening {
        _ if opening.is_tcp() => Transport::Tcp,
        _ if opening.is_udp() => Transport::Udp,
        _ => Transport::Icmp,
    };
    let to = Destination {
        address: *opening.to.ip(),
        port: opening.to.port(),
        transport,
    };
    (
        Key {
            node_port: opening.node_port,
            to,
        },
        opening.first_seq,
    )
}

impl Lobby {
    pub fn add_label(&mut self, start: Start, origin: Origin) {
        if self.labels.len() < WAITING {
            self.labels.insert(start, origin);
        }
    }

    /// Keeps the label of a denied flow. Those get half of the room, so that one pod's denials cannot shut the others out.
    pub fn keep_label(&mut self, start: Start, origin: Origin) {
        if self.labels.len() < WAITING / 2 {
            self.labels.insert(start, origin);
        }
    }

    pub fn take_label(&mut self, start: &Start) -> Option<Origin> {
        self.labels.remove(start)
    }

    /// Keeps a first packet, and what is known of it. A SYN that is sent again is not kept twice.
    pub fn add_packet(&mut self, start: Start, origin: Origin, packet: &[u8], now: Instant) {
        let is_repeated = start.0.to.transport == Transport::Tcp
            && self.packets.iter().any(|(_, other, _)| *other == start);
        if !is_repeated && self.packets.len() < WAITING {
            self.packets.push_back((now, start, packet.to_vec()));
        }
        self.add_label(start, origin);
    }

    /// The packets whose wait is over, one way or the other.
    pub fn release(
        &mut self,
        member: &Member,
        placements: &Placements,
        now: Instant,
    ) -> Vec<Vec<u8>> {
        let mut released = Vec::new();
        self.packets.retain_mut(|(since, start, packet)| {
            // With no room for its label, the packet is lost.
            let Some(origin) = self.labels.get_mut(start) else {
                return false;
            };
            origin.check(member, placements);
            origin.is_overdue |= now - *since >= LONGEST_WAIT;
            if !origin.is_open() {
                released.push(std::mem::take(packet));
            }
            origin.is_open()
        });
        released
    }

    pub fn sweep(&mut self, now: Instant) {
        self.labels
            .retain(|_, origin| now - origin.labelled_at < LABEL_LIFE);
        if self.labels.is_empty() {
            self.labels.shrink_to_fit();
            self.packets.shrink_to_fit();
        }
    }
}
