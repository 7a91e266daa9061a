//! The nodes' resolver. It checks a name before it asks upstream, and stores the grant before it answers.

mod server;
#[cfg(test)]
mod tests;
mod upstream;

use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use ahash::AHashMap;
use hickory_proto::op::{Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::{DNSClass, Name, RData, Record, RecordType};
use postern_policy::{HostName, Reason, Scope, scope};
pub use server::Server;
use tokio::sync::Semaphore;
pub use upstream::Upstream;

use crate::lock;
use crate::log::{Denials, FlowLog};
use crate::roster::{Cluster, Member, Roster};
use crate::siblings::Feed;
use crate::uplink::Uplink;

/// Short, so that clients come back and a grant is renewed or a policy felt.
const LONGEST_TTL: u32 = 30;
/// The largest answer over UDP that fits the tunnel and any path with no fragments.
const LARGEST_DATAGRAM: u16 = 1232;
/// For one node: queries being answered, and TCP connections.
const QUERIES: usize = 512;
const CONNECTIONS: usize = 32;

pub struct Resolver {
    roster: Arc<Mutex<Roster>>,
    upstream: Upstream,
    grants: Arc<Feed>,
    uplink: Arc<Uplink>,
    log: FlowLog,
    /// By node id, for the nodes that have asked lately.
    shares: Mutex<AHashMap<String, Arc<Share>>>,
}

/// One node's share of the resolver.
struct Share {
    member: Arc<Member>,
    queries: Arc<Semaphore>,
    connections: Arc<Semaphore>,
    denials: Mutex<Denials<(String, Reason)>>,
}

struct Caller {
    cluster: Arc<Cluster>,
    share: Arc<Share>,
}

impl Resolver {
    pub fn new(
        roster: Arc<Mutex<Roster>>,
        upstream: Upstream,
        grants: Arc<Feed>,
        uplink: Arc<Uplink>,
        log: FlowLog,
    ) -> Self {
        Self { roster, upstream, grants, uplink, log, shares: Mutex::default() }
    }

    /// The tunnel holds each node to its own address, so the address says who asks.
    fn caller(&self, address: Ipv4Addr) -> Option<Caller> {
        let (member, cluster) = lock(&self.roster).at(address)?;
        let share = lock(&self.shares).entry(member.id.clone()).or_insert_with(|| Share::new(member)).clone();
        Some(Caller { cluster, share })
    }

    /// The reply to a message, unless it is not worth one.
    async fn reply(&self, caller: &Caller, request: &[u8], over_udp: bool) -> Option<Vec<u8>> {
        let request = Message::from_vec(request).ok().filter(|m| m.metadata.message_type == MessageType::Query)?;
        let outcome = match &request.queries[..] {
            _ if request.metadata.op_code != OpCode::Query => Err(ResponseCode::NotImp),
            [query] if query.query_class == DNSClass::IN => self.answer(caller, query).await,
            [_] => Err(ResponseCode::NotImp),
            _ => Err(ResponseCode::FormErr),
        };

        if outcome == Err(ResponseCode::ServFail) {
            self.uplink.note_call();
        }
        let mut reply = Message::response(request.metadata.id, request.metadata.op_code);
        reply.metadata.recursion_desired = request.metadata.recursion_desired;
        reply.metadata.recursion_available = true;
        reply.queries = request.queries.iter().take(1).cloned().collect();
        if request.edns.is_some() {
            reply.edns.get_or_insert_default().set_max_payload(LARGEST_DATAGRAM);
        }
        match outcome {
            Ok(records) => reply.answers = records,
            Err(code) => reply.metadata.response_code = code,
        }
        let room = if over_udp { request.max_payload().min(LARGEST_DATAGRAM) } else { u16::MAX };
        reply.to_vec().ok().filter(|bytes| bytes.len() <= room.into()).or_else(|| reply.truncate().to_vec().ok())
    }

    async fn answer(&self, caller: &Caller, query: &Query) -> Result<Vec<Record>, ResponseCode> {
        let policy = &caller.cluster.policy;
        let name = host_name(&query.name);
        if !name.as_ref().is_some_and(|name| policy.knows(name)) {
            let observed = name.is_some() && policy.overlooks(Reason::NoRule);
            let shown = name.as_ref().map_or_else(|| query.name.to_ascii(), HostName::to_string);
            self.deny(caller, shown, Reason::NoRule, observed);
            if !observed {
                // REFUSED would end musl's walk through its search domains before it came to the real name.
                return Err(ResponseCode::NXDomain);
            }
        }
        let name = name.ok_or(ResponseCode::NXDomain)?;

        let (data, ttl) = match query.query_type {
            RecordType::A => self.addresses(caller, &name).await?,
            // There is no IPv6 path; and HTTPS records carry addresses of their own, and keys that hide the name.
            RecordType::AAAA | RecordType::HTTPS | RecordType::SVCB => return Ok(Vec::new()),
            RecordType::ANY | RecordType::AXFR | RecordType::IXFR => return Err(ResponseCode::NotImp),
            other => self.upstream.look_up(&name, other).await?,
        };
        // A chain of CNAMEs is folded into the asked name, so that no client comes back to ask for a link of it.
        Ok(data.into_iter().map(|data| Record::from_rdata(query.name.clone(), ttl.min(LONGEST_TTL), data)).collect())
    }

    async fn addresses(&self, caller: &Caller, name: &HostName) -> Result<(Vec<RData>, u32), ResponseCode> {
        let policy = &caller.cluster.policy;
        let endpoint = policy.endpoint.as_ref().filter(|endpoint| endpoint.name == *name);
        let (found, ttl) = match endpoint {
            Some(endpoint) if !endpoint.addresses.is_empty() => (endpoint.addresses.clone(), LONGEST_TTL),
            _ => {
                let (data, ttl) = self.upstream.look_up(name, RecordType::A).await?;
                (data.iter().filter_map(|data| if let RData::A(a) = data { Some(a.0) } else { None }).collect(), ttl)
            }
        };
        let (addresses, removed): (Vec<_>, Vec<_>) = found.into_iter().partition(|address| {
            policy.may_answer_with(*address) || (endpoint.is_some() && scope(*address) != Scope::Forbidden)
        });
        if let Some(&address) = removed.first() {
            self.deny_address(caller, name, address);
        }
        self.grants.grant(&caller.cluster, name, &addresses, ttl).await;
        Ok((addresses.into_iter().map(|address| RData::A(address.into())).collect(), ttl))
    }

    fn deny(&self, caller: &Caller, name: String, reason: Reason, observed: bool) {
        self.count_denial(caller, name, reason, |record| record.observed = observed);
    }

    fn deny_address(&self, caller: &Caller, name: &HostName, address: Ipv4Addr) {
        let reason = if scope(address) == Scope::Forbidden { Reason::Forbidden } else { Reason::Private };
        self.count_denial(caller, name.to_string(), reason, |record| record.address = Some(address.to_string()));
    }

    fn count_denial(
        &self,
        caller: &Caller,
        name: String,
        reason: Reason,
        add: impl FnOnce(&mut postern_proto::v1::Flow),
    ) {
        lock(&caller.share.denials).count(
            (name.clone(), reason),
            &caller.share.member,
            Instant::now(),
            &self.log,
            |record| {
                (record.host, record.protocol, record.reason) = (Some(name), "dns".into(), reason.to_string());
                record.code = Some(reason.code().into());
                add(record);
            },
        );
    }

    /// Writes the denials, and forgets the nodes that are not asking.
    fn flush(&self) {
        lock(&self.shares).retain(|_, share| {
            let mut denials = lock(&share.denials);
            denials.flush(&share.member, Instant::now(), &self.log);
            !denials.is_empty() || Arc::strong_count(share) > 1
        });
    }
}

impl Share {
    fn new(member: Arc<Member>) -> Arc<Self> {
        Arc::new(Self {
            member,
            queries: Semaphore::new(QUERIES).into(),
            connections: Semaphore::new(CONNECTIONS).into(),
            denials: Mutex::default(),
        })
    }
}

fn host_name(name: &Name) -> Option<HostName> {
    let labels: Vec<&[u8]> = name.iter().collect();
    // On the wire a label may hold a dot, and would then pass for two.
    let is_plain = !labels.iter().any(|label| label.contains(&b'.'));
    HostName::from_wire(&labels.join(&b'.')).ok().filter(|_| is_plain)
}
