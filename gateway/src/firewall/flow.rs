//! One flow: its verdict, its counters and its record.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::Arc;
use std::time::{Duration, Instant};

use postern_os::clock;
use postern_policy::{
    Destination, Hello, HostName, OffLimits, Reason, Rule, Timestamp, Transport, Verdict,
};
use postern_proto::v1::Flow as Record;
use postern_tunnel::Injected;

use super::connection::Connection;
use super::origin::Origin;
use super::packet::reset;
use crate::lock;
use crate::log::{self, FlowLog};
use crate::roster::{Cluster, Member};

const HELLO_TIMEOUT: Duration = Duration::from_secs(10);
/// How often the record of a long flow is brought up to date.
const UPDATE_INTERVAL: Duration = Duration::from_secs(60);
/// The update interval for a flow that carries only keepalives. The hub takes a record that is never renewed for a lost
/// one.
const RENEWAL_INTERVAL: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    pub node_port: u16,
    pub to: Destination,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Decision {
    AwaitingHello,
    Allowed(Arc<Rule>),
    /// Denied, and let through by `mode: observe`.
    Observed(Reason),
    Denied(Reason),
}

/// Why the gateway has ended a flow that its two ends had not.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EndReason {
    Policy,
    NodeRemoved,
    Idle,
    Limit,
    GatewayStop,
}

pub struct Flow {
    id: u64,
    started_at: Timestamp,
    pub last_seen: Instant,
    pub decision: Decision,
    /// The last decision under which the flow was let through. Its record keeps that, even if the flow is denied in the
    /// end.
    pub passed_as: Option<Decision>,
    ended_by: Option<EndReason>,
    /// A name that was granted for the address when the flow was judged.
    granted: Option<HostName>,
    pub origin: Origin,
    pub tcp: Option<Connection>,
    pub bytes_sent: u64,
    pub bytes_received: u64,
    /// When the flow's record was last written, with how many bytes, and whether as open.
    written: Option<(Instant, u64, bool)>,
}

impl EndReason {
    fn code(self) -> &'static str {
        match self {
            Self::Policy => "policy",
            Self::NodeRemoved => "node-removed",
            Self::Idle => "idle",
            Self::Limit => "limit",
            Self::GatewayStop => "gateway-stop",
        }
    }
}

impl Flow {
    pub fn new(id: u64, origin: Origin, tcp: Option<Connection>, now: Instant) -> Self {
        Self {
            id,
            started_at: clock::now(),
            last_seen: now,
            decision: Decision::AwaitingHello,
            passed_as: None,
            ended_by: None,
            granted: None,
            origin,
            tcp,
            bytes_sent: 0,
            bytes_received: 0,
            written: None,
        }
    }

    /// Judges the flow by all that is known of it, and returns how many granted names that took.
    ///
    /// The grant that let the flow in still counts after that grant has ended: only a policy ends a flow.
    pub fn judge(
        &mut self,
        to: Destination,
        member: &Member,
        cluster: &Cluster,
        off_limits: &OffLimits,
    ) -> usize {
        let policy = &cluster.policy;
        let mut grants = lock(&cluster.grants);
        let now = clock::now();
        let is_granted = |name: &&HostName| {
            self.granted.as_ref() == Some(name) || grants.holds(to.address, name, now)
        };
        let verdict_under = |names: &[&HostName]| {
            policy.decide(
                (self.origin.source(member), to),
                off_limits,
                self.hello(),
                names,
                |name| is_granted(&name),
            )
        };
        // The name that the flow is known by nearly always settles it, however many others the address has.
        let mut names: Vec<&HostName> = self
            .server_name()
            .filter(is_granted)
            .into_iter()
            .chain(&self.granted)
            .collect();
        let mut verdict = verdict_under(&names);
        if let Verdict::Deny(_) = verdict {
            names.extend(grants.names(to.address, now));
            verdict = verdict_under(&names);
        }

        let weighed = names.len();
        let likeliest = names.first().copied().cloned();
        let (decision, name) = match verdict {
            Verdict::Allow(rule, name) => (Decision::Allowed(rule), name),
            Verdict::NeedHello => (Decision::AwaitingHello, None),
            Verdict::Deny(Reason::OtherSource)
                if self.origin.is_false() && !policy.overlooks(Reason::NotItsPod) =>
            {
                (Decision::Denied(Reason::NotItsPod), None)
            }
            Verdict::Deny(reason) if policy.overlooks(reason) => (Decision::Observed(reason), None),
            Verdict::Deny(reason) => (Decision::Denied(reason), None),
        };
        if let Some(name) = &name {
            grants.renew(to.address, name, now);
        }
        self.granted = name.or(likeliest);
        self.set_decision(decision);
        weighed
    }

    pub fn set_decision(&mut self, decision: Decision) {
        if matches!(decision, Decision::Allowed(_) | Decision::Observed(_)) {
            self.passed_as = Some(decision.clone());
        }
        if self.decision != decision {
            self.decision = decision;
            self.written = None;
        }
    }

    /// Has the next sweep write the record again.
    pub fn note_news(&mut self) {
        self.written = None;
    }

    /// Whether the flow passes only because of the pod that it comes from.
    pub fn rests_on_its_pod(&self) -> bool {
        matches!(&self.decision, Decision::Allowed(rule) if rule.from.name_pods())
    }

    /// Records why the gateway ends the flow. This changes nothing for a flow that is closed, or that never passed.
    pub fn note_ending(&mut self, ending: EndReason) {
        let was_refused = matches!(self.decision, Decision::Denied(_)) && self.passed_as.is_none();
        self.ended_by = Some(ending).filter(|_| !self.is_closed() && !was_refused);
    }

    pub fn is_late_with_hello(&self, now: Instant) -> bool {
        let answered = self.tcp.as_ref().and_then(|tcp| tcp.answered);
        self.decision == Decision::AwaitingHello
            && answered.is_some_and(|answered| now - answered > HELLO_TIMEOUT)
    }

    /// Whether the flow has been idle too long. The kernel is told to keep its conntrack entry longer, except for an
    /// echo.
    pub fn has_expired(&self, transport: Transport, now: Instant) -> bool {
        let seconds = match &self.tcp {
            // This is as long as a server's TIME_WAIT, so that no other connection is masqueraded to its port
            // meanwhile.
            Some(tcp) if tcp.is_closed() => 60,
            Some(tcp) if tcp.answered.is_none() => 60,
            Some(tcp) if tcp.is_half_closed() => 600,
            // This is longer than the two hours after which TCP's own keepalive starts.
            Some(_) => 4 * 3600,
            None if transport == Transport::Icmp => 30,
            None => 120,
        };
        now - self.last_seen > Duration::from_secs(seconds)
    }

    pub fn is_closed(&self) -> bool {
        self.tcp.as_ref().is_some_and(Connection::is_closed)
    }

    pub fn is_over(&self) -> bool {
        self.tcp.as_ref().is_some_and(Connection::is_over)
    }

    /// Resets both ends of a TCP connection, so that neither waits.
    pub fn cut(&self, key: Key, node: Ipv4Addr, injected: &mut Injected) {
        let Some(tcp) = self.tcp.as_ref().filter(|tcp| !tcp.is_closed_at_server()) else {
            return;
        };
        let node = SocketAddrV4::new(node, key.node_port);
        let server = SocketAddrV4::new(key.to.address, key.to.port);
        injected.to_peers.extend(
            tcp.node
                .resets(&tcp.server)
                .map(|(seq, ack)| reset(server, node, seq, ack)),
        );
        injected.to_host.extend(
            tcp.server
                .resets(&tcp.node)
                .map(|(seq, ack)| reset(node, server, seq, ack)),
        );
    }

    /// Writes the flow's record if that would tell a reader anything new.
    pub fn log(
        &mut self,
        to: Destination,
        member: &Member,
        ended: bool,
        now: Instant,
        log: &FlowLog,
    ) {
        let bytes = self.bytes_sent + self.bytes_received;
        let open = !ended && !self.is_closed();
        let is_news = match self.written {
            None => !open || self.decision != Decision::AwaitingHello,
            Some((_, _, was_open)) if was_open != open => true,
            Some((at, then, _)) if then != bytes => ended || now - at >= UPDATE_INTERVAL,
            Some((at, ..)) => self.last_seen >= at + RENEWAL_INTERVAL,
        };
        if is_news {
            self.written = Some((now, bytes, open));
            let mut record = log::record(self.id, member);
            self.describe(to, &mut record);
            record.last_at -= (now - self.last_seen).as_secs() as Timestamp;
            record.bytes_sent = self.bytes_sent;
            record.bytes_received = self.bytes_received;
            record.started_at = self.started_at;
            record.open = open;
            log.write(member, &record);
        }
    }

    pub fn describe(&self, to: Destination, record: &mut Record) {
        self.origin.describe(to.transport, record);
        record.host = self.host().map(HostName::to_string);
        record.resolved = self.granted.is_some() && self.host() == self.granted.as_ref();
        record.address = Some(to.address.to_string());
        record.port = (to.transport != Transport::Icmp).then_some(to.port.into());
        record.protocol = match to.transport {
            Transport::Tcp if self.server_name().is_some() => "tls",
            Transport::Tcp => "tcp",
            Transport::Udp => "udp",
            Transport::Icmp => "icmp",
        }
        .into();
        record.ended_by = self.ended_by.map(|ending| ending.code().into());
        let is_cut = matches!(self.decision, Decision::Denied(_));
        let decision = self
            .passed_as
            .as_ref()
            .filter(|_| is_cut)
            .unwrap_or(&self.decision);
        let (verdict, reason) = match decision {
            Decision::AwaitingHello => ("allowed", "it ended before its ClientHello".into()),
            Decision::Allowed(rule) => {
                record.rule = Some(rule.to_string().chars().take(log::LONGEST_RULE).collect());
                ("allowed", "a rule allows it".into())
            }
            Decision::Observed(reason) | Decision::Denied(reason) => {
                record.code = Some(reason.code().into());
                ("denied", reason.to_string())
            }
        };
        record.verdict = verdict.into();
        record.reason = reason;
        record.observed = matches!(decision, Decision::Observed(_));
    }

    pub fn host(&self) -> Option<&HostName> {
        self.server_name().or(self.granted.as_ref())
    }

    fn hello(&self) -> Option<&Hello> {
        self.tcp.as_ref()?.hello.as_ref()
    }

    fn server_name(&self) -> Option<&HostName> {
        match self.hello()? {
            Hello::Name(name) => Some(name),
            _ => None,
        }
    }
}
