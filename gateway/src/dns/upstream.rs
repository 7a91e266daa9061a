//! The real resolvers: which of them is asked when, and whether any of them works.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, ensure};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use hickory_proto::op::Query;
use hickory_proto::rr::{Name, RecordType};
use resolv_conf::ScopedIp;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::exchange::{self, Failure, Reply};
use crate::lock;
use crate::monitor::DnsMetrics;

const RESOLV_CONF: &str = "/etc/resolv.conf";
/// As long as glibc's two tries.
const DEADLINE: Duration = Duration::from_secs(10);
/// When one has not answered by then, the next is asked as well.
const HEDGE_AFTER: Duration = Duration::from_millis(500);
/// An earlier one may know private names, so it has this long to overrule a later one that knows nothing.
const OVERRULE_WITHIN: Duration = Duration::from_secs(4);
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// One is down once this many probes have been sent since its last answer.
const PROBES_MISSED: u8 = 4;

pub struct Upstream {
    /// In the order in which they were named.
    servers: Mutex<Vec<Arc<Server>>>,
    follows_the_host: bool,
    /// The last question that had an answer. It is the probe for a resolver that will not speak of the root.
    last_answered: Mutex<Option<Query>>,
    pub metrics: DnsMetrics,
}

struct Server {
    address: SocketAddr,
    pulse: Mutex<Pulse>,
}

#[derive(Default)]
struct Pulse {
    has_answered: bool,
    probes_missed: u8,
    last_failure: Option<Failure>,
}

impl Upstream {
    /// With no `addresses`, those of the host, whenever they change.
    pub fn new(addresses: &[SocketAddr], metrics: DnsMetrics) -> anyhow::Result<Self> {
        let follows_the_host = addresses.is_empty();
        let upstream = Self { servers: Mutex::default(), follows_the_host, last_answered: Mutex::default(), metrics };
        upstream.set_servers(&if follows_the_host { of_the_host()? } else { addresses.into() });
        Ok(upstream)
    }

    /// Asks them in order, those that are down last. An error says what each did.
    pub async fn ask(&self, question: &Query) -> Result<Reply, String> {
        let mut servers = self.servers();
        servers.sort_by_cached_key(|server| server.is_down());
        let _timer = self.metrics.upstream_seconds.start_timer();
        let began = Instant::now();
        let mut asking = FuturesUnordered::new();
        // For each that has been asked. Silence stands until something else is known.
        let mut failures: Vec<Failure> = Vec::new();
        let mut next_at = began;
        let mut negative: Option<(usize, Reply)> = None;
        loop {
            let may_overrule = |earlier: usize| failures[earlier] == Failure::Silent && !servers[earlier].is_down();
            let has_next = negative.is_none() && failures.len() < servers.len();
            let is_over = match &negative {
                Some((place, _)) => !(0..*place).any(may_overrule),
                None => !has_next && asking.is_empty(),
            };
            if is_over {
                break;
            }
            tokio::select! {
                biased;
                Some((place, outcome)) = asking.next() => match outcome {
                    Ok(Reply { ref answers, name_exists, .. }) if answers.is_empty() || !name_exists => {
                        if negative.as_ref().is_none_or(|(other, _)| place < *other) {
                            negative = outcome.ok().map(|reply| (place, reply));
                        }
                    }
                    Ok(reply) => {
                        *lock(&self.last_answered) = Some(question.clone());
                        return Ok(reply);
                    }
                    Err(failure) => {
                        failures[place] = failure;
                        next_at = Instant::now();
                    }
                },
                () = wait_until(next_at), if has_next => {
                    let (place, server) = (failures.len(), &servers[failures.len()]);
                    asking.push(async move { (place, server.ask(question).await) });
                    failures.push(Failure::Silent);
                    next_at = Instant::now() + HEDGE_AFTER;
                }
                () = sleep_until(began + if negative.is_some() { OVERRULE_WITHIN } else { DEADLINE }) => break,
            }
        }
        negative.map(|(_, reply)| reply).ok_or_else(|| in_words(servers.iter().zip(failures)))
    }

    /// Probes each, so that the gateway knows of a failure, and of its end, with no node asking.
    pub async fn watch(self: Arc<Self>) {
        let mut probes = JoinSet::new();
        loop {
            if let Some(Ok(addresses)) = self.follows_the_host.then(of_the_host) {
                self.set_servers(&addresses);
            }
            for server in self.servers() {
                server.note_probe();
                let gauge = self.metrics.upstream_up.with_label_values(&[server.address.to_string()]);
                gauge.set((!server.is_down()).into());
                let known = lock(&self.last_answered).clone();
                probes.spawn(timeout(DEADLINE, async move { server.probe(known).await }));
            }
            sleep(PROBE_INTERVAL).await;
            while probes.try_join_next().is_some() {}
        }
    }

    /// Whether one has answered, or all have had their time.
    pub fn is_tested(&self) -> bool {
        self.servers().iter().any(|server| lock(&server.pulse).has_answered) || self.fault().is_some()
    }

    /// Set while none of them works.
    pub fn fault(&self) -> Option<String> {
        let servers = self.servers();
        let failures = servers.iter().map(|it| (it, lock(&it.pulse).last_failure.clone().unwrap_or(Failure::Silent)));
        servers.iter().all(|server| server.is_down()).then(|| format!("no name resolves: {}", in_words(failures)))
    }

    fn servers(&self) -> Vec<Arc<Server>> {
        lock(&self.servers).clone()
    }

    fn set_servers(&self, addresses: &[SocketAddr]) {
        let mut servers = lock(&self.servers);
        if !servers.iter().map(|server| &server.address).eq(addresses) {
            self.metrics.upstream_up.reset();
            *servers = addresses.iter().map(|&address| Server { address, pulse: Mutex::default() }.into()).collect();
        }
    }
}

impl Server {
    async fn ask(&self, question: &Query) -> Result<Reply, Failure> {
        let outcome = exchange::ask(self.address, question).await;
        let mut pulse = lock(&self.pulse);
        match &outcome {
            Ok(_) => *pulse = Pulse { has_answered: true, probes_missed: 0, last_failure: None },
            // Once it is down the reason stays, or every change of it would be logged.
            Err(failure) if pulse.probes_missed < PROBES_MISSED => pulse.last_failure = Some(failure.clone()),
            Err(_) => {}
        }
        outcome
    }

    async fn probe(&self, known: Option<Query>) {
        let root = Query::query(Name::root(), RecordType::NS);
        let has_missed_one = lock(&self.pulse).probes_missed > 1;
        match known.filter(|_| has_missed_one) {
            Some(known) => drop(tokio::join!(self.ask(&root), self.ask(&known))),
            None => drop(self.ask(&root).await),
        }
    }

    fn note_probe(&self) {
        let mut pulse = lock(&self.pulse);
        pulse.probes_missed = pulse.probes_missed.saturating_add(1);
    }

    fn is_down(&self) -> bool {
        lock(&self.pulse).probes_missed >= PROBES_MISSED
    }
}

/// A timer that is due already would still take a millisecond.
async fn wait_until(time: Instant) {
    if time > Instant::now() {
        sleep_until(time).await;
    }
}

fn in_words<'a>(failures: impl Iterator<Item = (&'a Arc<Server>, Failure)>) -> String {
    let each = failures.map(|(server, failure)| format!("the upstream resolver {} {failure}", server.address));
    each.collect::<Vec<_>>().join(", and ")
}

fn of_the_host() -> anyhow::Result<Vec<SocketAddr>> {
    const ADVICE: &str = "cannot read the host's resolvers; name one with --dns-upstream";
    let text = std::fs::read(RESOLV_CONF).context(RESOLV_CONF).context(ADVICE)?;
    let address = |server: &ScopedIp| match server {
        ScopedIp::V6(address, Some(link)) => {
            let link = link.parse().or_else(|_| nix::net::if_::if_nametoindex(link.as_str())).unwrap_or(0);
            SocketAddrV6::new(*address, 53, 0, link).into()
        }
        other => SocketAddr::new(IpAddr::from(other), 53),
    };
    let addresses: Vec<_> = resolv_conf::Config::parse_with_errors(&text).0.nameservers.iter().map(address).collect();
    ensure!(!addresses.is_empty(), "{ADVICE}: {RESOLV_CONF} names none");
    Ok(addresses)
}
