//! The resolver, with upstreams on the loopback that do as each test says.

mod answers;
mod upstreams;

use std::net::SocketAddr;
use std::time::Duration;

use hickory_proto::rr::rdata::CNAME;
use postern_policy::{Egress, Mode, Policy, Rule};
use tokio::net::UdpSocket;

use super::*;
use crate::log::Reader;
use crate::roster::Member;
use crate::{Monitor, siblings};

const NODE: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 2);
const SERVER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const NEVER: Duration = Duration::from_secs(3600);

/// A resolver whose cluster allows the names under `good.example`.
struct Bench {
    resolver: Arc<Resolver>,
    log: Reader,
    _root: tempfile::TempDir,
}

/// `behave` fills in a reply that so far says that there is no data, and returns how long it is held back.
async fn upstream(behave: impl Fn(&str, &mut Message) -> Duration + Send + 'static) -> SocketAddr {
    let socket = Arc::new(UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap());
    let address = socket.local_addr().unwrap();
    tokio::spawn(async move {
        let mut buffer = [0; 1500];
        while let Ok((len, from)) = socket.recv_from(&mut buffer).await {
            let mut reply = Message::from_vec(&buffer[..len]).unwrap().into_response();
            reply.metadata.recursion_available = true;
            let delay = behave(&reply.queries[0].name.to_ascii(), &mut reply);
            let socket = socket.clone();
            tokio::spawn(async move {
                tokio::time::sleep(delay).await;
                socket.send_to(&reply.to_vec().unwrap(), from).await
            });
        }
    });
    address
}

async fn sound(delay: Duration) -> SocketAddr {
    upstream(move |name, reply| {
        reply.add_answer(record(name, RData::A(SERVER.into())));
        delay
    })
    .await
}

async fn saying(code: ResponseCode) -> SocketAddr {
    upstream(move |_, reply| {
        reply.metadata.response_code = code;
        Duration::ZERO
    })
    .await
}

fn record(name: &str, data: RData) -> Record {
    Record::from_rdata(Name::from_ascii(name).unwrap(), 300, data)
}

fn cname(name: &str, target: &str) -> Record {
    record(name, RData::CNAME(CNAME(Name::from_ascii(target).unwrap())))
}

fn soa(zone: &str) -> Record {
    record(
        zone,
        RData::SOA(SOA::new(Name::root(), Name::root(), 7, 1, 1, 1, 300)),
    )
}

fn query(name: &str, kind: RecordType) -> Vec<u8> {
    let mut query = Message::query();
    query.add_query(Query::query(Name::from_ascii(name).unwrap(), kind));
    query.to_vec().unwrap()
}

/// The name and type of each record.
fn outline(records: &[Record]) -> Vec<String> {
    records
        .iter()
        .map(|record| format!("{} {}", record.name, record.record_type()))
        .collect()
}

impl Bench {
    fn new(upstreams: &[SocketAddr]) -> Self {
        let (feed, _root) = siblings::tests::feed();
        let mut log = FlowLog::default();
        let upstream = Upstream::new(upstreams, Monitor::new().unwrap().dns).unwrap();
        let reader = log.add_reader();
        let resolver = Resolver::new(Arc::default(), upstream.into(), feed, Arc::default(), log);
        lock(&resolver.roster)
            .members
            .insert(NODE, Member::new("id", "node", "c", NODE).into());
        let bench = Self {
            resolver: resolver.into(),
            log: reader,
            _root,
        };
        bench.set_mode(Mode::Enforce);
        bench
    }

    fn set_mode(&self, mode: Mode) {
        let rules = vec![Rule::for_destination("*.good.example", None).unwrap()];
        let policy = Policy::new(
            Egress {
                mode,
                rules,
                ..Egress::default()
            },
            0,
        );
        let cluster = Cluster {
            name: "c".into(),
            policy,
            grants: self.resolver.grants.store.of("c"),
        };
        lock(&self.resolver.roster)
            .clusters
            .insert("c".into(), cluster.into());
    }

    async fn ask(&self, name: &str, kind: RecordType) -> Message {
        let reply = self
            .resolver
            .reply(
                &self.resolver.caller(NODE).unwrap(),
                &query(name, kind),
                false,
            )
            .await;
        Message::from_vec(&reply.unwrap()).unwrap()
    }

    /// The response code and the number of addresses.
    async fn resolve(&self, name: &str) -> (ResponseCode, usize) {
        let reply = self.ask(name, RecordType::A).await;
        (reply.metadata.response_code, reply.answers.len())
    }

    fn records(&mut self) -> Vec<Flow> {
        self.resolver.flush();
        std::iter::from_fn(|| self.log.records.try_recv().ok()).collect()
    }
}
