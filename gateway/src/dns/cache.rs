//! Answers from upstream, with their chains of CNAMEs followed. Nodes that ask the same at once share one look-up.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use hashlink::LruCache;
use hickory_proto::op::Query;
use hickory_proto::rr::{Name, RData, Record, RecordType};
use hickory_proto::serialize::binary::BinEncodable;
use postern_policy::HostName;
use tokio::sync::OnceCell;

use super::{LONGEST_TTL, Upstream};
use crate::lock;

const ANSWERS: usize = 16_384;
/// A larger answer is passed on and not kept, so that a count of answers is a limit on memory.
const LARGEST_KEPT: usize = 4096;
const LONGEST_KEPT: u32 = 86_400;
const LONGEST_CHAIN: usize = 16;

pub struct Answer {
    pub name_exists: bool,
    /// The CNAMEs that lead from the name, in order.
    pub chain: Vec<Record>,
    /// The records at the end of the chain, of the type that was asked for.
    pub records: Vec<Record>,
    /// In a negative answer, the SOA record of the zone.
    pub soa: Option<Record>,
    expires: Instant,
}

pub type LookUp = Result<Arc<Answer>, String>;
type Entries = LruCache<(HostName, RecordType), Arc<OnceCell<LookUp>>>;

pub struct Cache {
    pub upstream: Arc<Upstream>,
    entries: Mutex<Entries>,
}

impl Cache {
    pub fn new(upstream: Arc<Upstream>) -> Self {
        Self {
            upstream,
            entries: Mutex::new(LruCache::new(ANSWERS)),
        }
    }

    /// `turn` is waited for only if the answer is neither here nor on its way.
    pub async fn look_up(
        &self,
        name: &HostName,
        kind: RecordType,
        turn: impl Future<Output = ()>,
    ) -> LookUp {
        let key = (name.clone(), kind);
        let usable = |entries: &mut Entries| {
            entries
                .get(&key)
                .filter(|entry| entry.get().is_none_or(is_fresh))
                .cloned()
        };
        let found = usable(&mut lock(&self.entries));
        let entry = match found {
            Some(entry) => entry,
            None => {
                turn.await;
                let mut entries = lock(&self.entries);
                let entry = usable(&mut entries).unwrap_or_default();
                entries.insert(key.clone(), entry.clone());
                entry
            }
        };
        let resolve = async || {
            let look_up = self.resolve(name, kind).await;
            if !is_fresh(&look_up) || !look_up.as_deref().is_ok_and(is_small) {
                lock(&self.entries).remove(&key);
            }
            look_up
        };
        entry.get_or_init(resolve).await.clone()
    }

    async fn resolve(&self, name: &HostName, kind: RecordType) -> LookUp {
        let mut end = Name::from_labels(name.as_str().split('.').map(str::as_bytes))
            .map_err(|it| it.to_string())?;
        let mut chain = Vec::new();
        loop {
            let reply = self.upstream.ask(&Query::query(end.clone(), kind)).await?;
            let known = chain.len();
            while let Some((link, target)) =
                alias(&reply.answers, &end).filter(|_| kind != RecordType::CNAME)
            {
                if chain.len() == LONGEST_CHAIN {
                    return Err(format!(
                        "its chain of CNAMEs is a loop, or is over the limit of {LONGEST_CHAIN}"
                    ));
                }
                chain.push(link.clone());
                end = target.clone();
            }
            let is_wanted = |record: &Record| {
                reply.name_exists && record.name == end && record.record_type() == kind
            };
            let records: Vec<Record> = reply.answers.into_iter().filter(is_wanted).collect();
            let is_soa = |record: &Record| record.record_type() == RecordType::SOA;
            let soa = reply
                .authorities
                .into_iter()
                .find(is_soa)
                .filter(|_| records.is_empty());
            // Some resolvers stop at a CNAME that leads out of their own zones.
            let is_unfinished =
                reply.name_exists && chain.len() > known && records.is_empty() && soa.is_none();
            if !is_unfinished {
                return Ok(Answer::new(reply.name_exists, chain, records, soa).into());
            }
        }
    }
}

impl Answer {
    pub fn addresses(&self) -> Vec<std::net::Ipv4Addr> {
        let address = |record: &Record| match record.data {
            RData::A(a) => Some(a.0),
            _ => None,
        };
        self.records.iter().filter_map(address).collect()
    }

    fn new(
        name_exists: bool,
        chain: Vec<Record>,
        records: Vec<Record>,
        soa: Option<Record>,
    ) -> Self {
        let negative_ttl = match soa.as_ref().map(|soa| (soa.ttl, &soa.data)) {
            Some((ttl, RData::SOA(soa))) => ttl.min(soa.minimum).min(LONGEST_TTL),
            _ => 0,
        };
        let longest = if records.is_empty() {
            negative_ttl
        } else {
            LONGEST_KEPT
        };
        let ttl = chain
            .iter()
            .chain(&records)
            .map(|record| record.ttl)
            .fold(longest, u32::min);
        Self {
            name_exists,
            chain,
            records,
            soa,
            expires: Instant::now() + Duration::from_secs(ttl.into()),
        }
    }

    /// How many more seconds the answer is valid for.
    pub fn ttl(&self) -> u32 {
        self.expires
            .saturating_duration_since(Instant::now())
            .as_secs_f32()
            .ceil() as u32
    }
}

fn is_fresh(look_up: &LookUp) -> bool {
    look_up.as_ref().is_ok_and(|answer| answer.ttl() > 0)
}

fn is_small(answer: &Answer) -> bool {
    let sizes = answer
        .records
        .iter()
        .map(|record| record.to_bytes().map_or(LARGEST_KEPT, |bytes| bytes.len()));
    sizes.sum::<usize>() <= LARGEST_KEPT
}

fn alias<'a>(records: &'a [Record], name: &Name) -> Option<(&'a Record, &'a Name)> {
    records.iter().find_map(|record| match &record.data {
        RData::CNAME(target) if record.name == *name => Some((record, &target.0)),
        _ => None,
    })
}
