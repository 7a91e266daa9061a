//! The nodes' resolver. It checks a name before it asks upstream, and stores the grant before it answers.

mod cache;
mod exchange;
mod probe;
mod server;
mod share;
#[cfg(test)]
mod tests;
mod upstream;

use std::net::Ipv4Addr;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ahash::AHashMap;
use hickory_proto::op::{Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::rdata::SOA;
use hickory_proto::rr::{DNSClass, Name, RData, Record, RecordType};
use postern_policy::{HostName, Reason, Scope, scope};
use postern_proto::v1::Flow;
use tokio::time::timeout;

use self::cache::{Answer, Cache};
pub use self::server::Server;
use self::share::Share;
pub use self::upstream::Upstream;
use crate::lock;
use crate::log::{FlowLog, Outcome};
use crate::roster::{Cluster, Roster};
use crate::siblings::Feed;
use crate::uplink::Uplink;

/// The longest TTL in an answer. It is short, so that clients ask again, which renews a grant or applies a new policy.
const LONGEST_TTL: u32 = 30;
/// The largest answer over UDP that fits the tunnel and any path with no fragments.
const LARGEST_DATAGRAM: u16 = 1232;
/// A look-up takes seconds to fail, and if the uplink is lost, nodes should leave sooner than that.
const SLOW_LOOK_UP: Duration = Duration::from_millis(300);
const LOOK_UP_FAILED: &str = "look-up-failed";

pub struct Resolver {
    roster: Arc<Mutex<Roster>>,
    cache: Cache,
    grants: Arc<Feed>,
    uplink: Arc<Uplink>,
    log: FlowLog,
    /// The shares of the nodes that have asked lately, by node id.
    shares: Mutex<AHashMap<String, Arc<Share>>>,
}

struct Caller {
    cluster: Arc<Cluster>,
    share: Arc<Share>,
}

/// Why a query gets no more than an error code.
enum Unanswered {
    Denied,
    Failed,
    Unsupported(ResponseCode),
}

impl Resolver {
    pub fn new(
        roster: Arc<Mutex<Roster>>,
        upstream: Arc<Upstream>,
        grants: Arc<Feed>,
        uplink: Arc<Uplink>,
        log: FlowLog,
    ) -> Self {
        Self {
            roster,
            cache: Cache::new(upstream),
            grants,
            uplink,
            log,
            shares: Mutex::default(),
        }
    }

    /// The addresses of a name that the gateway itself wants. Nothing is granted.
    pub async fn addresses(&self, name: &HostName) -> Result<Vec<Ipv4Addr>, String> {
        Ok(self
            .cache
            .look_up(name, RecordType::A, async {})
            .await?
            .addresses())
    }

    /// The tunnel holds each node to its own address, so the address says who asks.
    fn caller(&self, address: Ipv4Addr) -> Option<Caller> {
        let (member, cluster) = lock(&self.roster).at(address)?;
        let share = lock(&self.shares)
            .entry(member.id.clone())
            .or_insert_with(|| Share::new(member))
            .clone();
        Some(Caller { cluster, share })
    }

    /// The reply to a message, unless the message is not a valid query.
    async fn reply(&self, caller: &Caller, request: &[u8], over_udp: bool) -> Option<Vec<u8>> {
        let request = Message::from_vec(request)
            .ok()
            .filter(|m| m.metadata.message_type == MessageType::Query)?;
        let mut reply = Message::response(request.metadata.id, request.metadata.op_code);
        reply.metadata.recursion_desired = request.metadata.recursion_desired;
        reply.metadata.recursion_available = true;
        reply.queries = request.queries.iter().take(1).cloned().collect();
        if request.edns.is_some() {
            reply
                .edns
                .get_or_insert_default()
                .set_max_payload(LARGEST_DATAGRAM);
        }

        let outcome = match &request.queries[..] {
            _ if request.metadata.op_code != OpCode::Query => {
                Err(Unanswered::Unsupported(ResponseCode::NotImp))
            }
            [query] if query.query_class == DNSClass::IN => {
                self.answer(caller, query, &mut reply).await
            }
            [_] => Err(Unanswered::Unsupported(ResponseCode::NotImp)),
            _ => Err(Unanswered::Unsupported(ResponseCode::FormErr)),
        };
        let (label, code) = match outcome {
            Ok(()) => ("answered", reply.metadata.response_code),
            // REFUSED would end musl's walk through its search domains before it came to the real name.
            Err(Unanswered::Denied) => ("denied", ResponseCode::NXDomain),
            Err(Unanswered::Failed) => ("failed", ResponseCode::ServFail),
            Err(Unanswered::Unsupported(code)) => ("unsupported", code),
        };
        self.count_query(label);
        reply.metadata.response_code = code;
        let room = if over_udp {
            request.max_payload().min(LARGEST_DATAGRAM)
        } else {
            u16::MAX
        };
        reply
            .to_vec()
            .ok()
            .filter(|bytes| bytes.len() <= room.into())
            .or_else(|| reply.truncate().to_vec().ok())
    }

    async fn answer(
        &self,
        caller: &Caller,
        query: &Query,
        reply: &mut Message,
    ) -> Result<(), Unanswered> {
        let name = self.admit(caller, query)?;
        let endpoint = caller
            .cluster
            .policy
            .endpoint
            .as_ref()
            .filter(|endpoint| endpoint.name == name);
        let folded = |data: RData, ttl: u32| {
            Record::from_rdata(query.name.clone(), ttl.min(LONGEST_TTL), data)
        };
        match (query.query_type, endpoint) {
            (RecordType::A, Some(endpoint)) if !endpoint.addresses.is_empty() => {
                let addresses = self
                    .grant(caller, &name, endpoint.addresses.clone(), LONGEST_TTL)
                    .await;
                reply.add_answers(
                    addresses
                        .into_iter()
                        .map(|address| folded(RData::A(address.into()), LONGEST_TTL)),
                );
            }
            // There is no IPv6 path; and HTTPS records carry addresses of their own, and keys that hide the name.
            (RecordType::AAAA | RecordType::HTTPS | RecordType::SVCB, _) => {
                reply.add_authority(root_soa());
            }
            (RecordType::ANY | RecordType::AXFR | RecordType::IXFR, _) => {
                return Err(Unanswered::Unsupported(ResponseCode::NotImp));
            }
            (kind, _) => {
                let answer = self.look_up(caller, &name, kind).await?;
                let ttl = answer.ttl();
                let shortened = |record: &Record| {
                    Record::from_rdata(
                        record.name.clone(),
                        ttl.min(LONGEST_TTL),
                        record.data.clone(),
                    )
                };
                // A chain of CNAMEs is folded into the asked name, so that no client comes back to ask for a link of it.
                reply.answers = match kind {
                    RecordType::A => {
                        let addresses = self.grant(caller, &name, answer.addresses(), ttl).await;
                        addresses
                            .into_iter()
                            .map(|address| folded(RData::A(address.into()), ttl))
                            .collect()
                    }
                    // If folded, these records would make an alias pass for a zone.
                    RecordType::SOA | RecordType::NS => answer
                        .chain
                        .iter()
                        .chain(&answer.records)
                        .map(shortened)
                        .collect(),
                    _ => answer
                        .records
                        .iter()
                        .map(|record| folded(record.data.clone(), ttl))
                        .collect(),
                };
                reply.add_authorities(answer.soa.iter().map(shortened));
                if !answer.name_exists {
                    reply.metadata.response_code = ResponseCode::NXDomain;
                }
            }
        }
        Ok(())
    }

    /// The name, if the node may look it up.
    fn admit(&self, caller: &Caller, query: &Query) -> Result<HostName, Unanswered> {
        let asked = &query.name;
        let policy = &caller.cluster.policy;
        let name = host_name(asked);
        if name.as_ref().is_some_and(|name| policy.knows(name)) {
            return name.ok_or(Unanswered::Denied);
        }
        let shown = name
            .as_ref()
            .map_or_else(|| asked.to_ascii(), HostName::to_string);
        let observed = name.filter(|_| policy.overlooks(Reason::NoRule));
        let outcome = if observed.is_some() {
            Outcome::Observed
        } else {
            Outcome::Denied
        };
        let code = Reason::NoRule.code();
        self.tally(caller, outcome, (shown, query.query_type), code, |record| {
            record.reason = Reason::NoRule.to_string()
        });
        observed.ok_or(Unanswered::Denied)
    }

    async fn look_up(
        &self,
        caller: &Caller,
        name: &HostName,
        kind: RecordType,
    ) -> Result<Arc<Answer>, Unanswered> {
        let mut look_up = pin!(self.cache.look_up(name, kind, caller.share.turn_upstream()));
        let outcome = match timeout(SLOW_LOOK_UP, &mut look_up).await {
            Ok(outcome) => outcome,
            Err(_) => {
                self.uplink.note_call(None);
                look_up.await
            }
        };
        outcome.map_err(|why| {
            self.uplink.note_call(None);
            let outcome = if caller.cluster.policy.knows(name) {
                Outcome::Failed
            } else {
                Outcome::Observed
            };
            self.tally(
                caller,
                outcome,
                (name.to_string(), kind),
                LOOK_UP_FAILED,
                |record| {
                    record.reason = format!("the look-up failed: {why}");
                },
            );
            Unanswered::Failed
        })
    }

    /// Grants and returns those of `found` that may stand in an answer.
    async fn grant(
        &self,
        caller: &Caller,
        name: &HostName,
        found: Vec<Ipv4Addr>,
        ttl: u32,
    ) -> Vec<Ipv4Addr> {
        let policy = &caller.cluster.policy;
        let is_endpoint = policy
            .endpoint
            .as_ref()
            .is_some_and(|endpoint| endpoint.name == *name);
        let (addresses, removed): (Vec<_>, Vec<_>) = found.into_iter().partition(|address| {
            policy.may_answer_with(name, *address)
                || (is_endpoint && scope(*address) != Scope::Forbidden)
        });
        if let Some(&address) = removed.first() {
            let reason = if scope(address) == Scope::Forbidden {
                Reason::Forbidden
            } else {
                Reason::Private
            };
            self.tally(
                caller,
                Outcome::Denied,
                (name.to_string(), RecordType::A),
                reason.code(),
                |record| {
                    record.reason = reason.to_string();
                    record.address = Some(address.to_string());
                },
            );
        }
        self.grants
            .grant(&caller.cluster.name, name, &addresses, ttl)
            .await;
        addresses
    }

    fn tally(
        &self,
        caller: &Caller,
        outcome: Outcome,
        (name, asked_for): (String, RecordType),
        code: &'static str,
        add: impl FnOnce(&mut Flow),
    ) {
        // For one request, a client asks for these two beside the address.
        let lane = match asked_for {
            RecordType::AAAA => 1,
            RecordType::HTTPS => 2,
            _ => 0,
        };
        let kind = (outcome, (name.clone(), code));
        lock(&caller.share.tallies).count_in_lane(
            lane,
            kind,
            &caller.share.member,
            Instant::now(),
            &self.log,
            |record| {
                record.host = Some(name);
                record.protocol = "dns".into();
                record.code = Some(code.into());
                add(record);
            },
        );
    }

    fn count_query(&self, outcome: &str) {
        self.cache
            .upstream
            .metrics
            .queries
            .with_label_values(&[outcome])
            .inc();
    }

    /// Writes the tallies, and forgets the nodes that are not asking.
    fn flush(&self) {
        lock(&self.shares).retain(|_, share| {
            let mut tallies = lock(&share.tallies);
            tallies.flush(&share.member, Instant::now(), &self.log);
            !tallies.is_empty() || Arc::strong_count(share) > 1
        });
    }
}

/// The SOA for the gateway's own empty answers, which a client may cache only if they have one. The root is above any
/// name.
fn root_soa() -> Record {
    let soa = SOA::new(
        Name::root(),
        Name::root(),
        1,
        1800,
        900,
        604_800,
        LONGEST_TTL,
    );
    Record::from_rdata(Name::root(), LONGEST_TTL, RData::SOA(soa))
}

/// A message as it goes over TCP.
fn framed(message: &[u8]) -> Vec<u8> {
    [&(message.len() as u16).to_be_bytes()[..], message].concat()
}

fn host_name(name: &Name) -> Option<HostName> {
    let labels: Vec<&[u8]> = name.iter().collect();
    // On the wire a label may hold a dot, and would then pass for two.
    let is_plain = !labels.iter().any(|label| label.contains(&b'.'));
    HostName::from_wire(&labels.join(&b'.'))
        .ok()
        .filter(|_| is_plain)
}
