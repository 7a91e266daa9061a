//! The real resolvers: which of them is asked when, and whether any of them works.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, ensure};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use hickory_proto::op::Query;
use hickory_proto::rr::Name;
use postern_policy::{Rule, Target};
use resolv_conf::ScopedIp;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::exchange::{Failure, Reply};
use super::probe::Server;
use crate::lock;
use crate::monitor::DnsMetrics;

const RESOLV_CONF: &str = "/etc/resolv.conf";
/// The deadline for a look-up, which is as long as glibc's two tries.
const DEADLINE: Duration = Duration::from_secs(10);
/// When a resolver has not answered by then, the next is asked as well.
const HEDGE_AFTER: Duration = Duration::from_millis(500);
/// An earlier resolver may know private names, so it has this long to overrule a later one's negative answer.
const OVERRULE_WITHIN: Duration = Duration::from_secs(4);
/// The TTL of a later resolver's answer while an earlier resolver, which may know better, has yet to answer.
const HEDGED_TTL: u32 = 30;
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// After this many probes, each resolver must show that it does more than answer from its cache.
const PROBES_BETWEEN_DOUBTS: u32 = 60;
const ALLOWED_ZONES_PROBED: usize = 4;

pub struct Upstream {
    /// The resolvers, in the order in which they were named.
    servers: Mutex<Vec<Arc<Server>>>,
    follows_the_host: bool,
    /// The names that each cluster's policy allows. A resolver that knows only private names is probed with these.
    allowed_zones: Mutex<HashMap<String, Vec<Name>>>,
    pub metrics: DnsMetrics,
}

impl Upstream {
    /// With no `addresses`, uses the host's resolvers and follows changes to them.
    pub fn new(addresses: &[SocketAddr], metrics: DnsMetrics) -> anyhow::Result<Self> {
        let follows_the_host = addresses.is_empty();
        let upstream = Self {
            servers: Mutex::default(),
            follows_the_host,
            allowed_zones: Mutex::default(),
            metrics,
        };
        upstream.set_servers(&if follows_the_host {
            of_the_host()?
        } else {
            addresses.into()
        });
        Ok(upstream)
    }

    /// Asks the resolvers in order, with those that have gone silent last. An error says what each resolver did.
    pub async fn ask(&self, question: &Query) -> Result<Reply, String> {
        let mut servers = self.servers();
        servers.sort_by_cached_key(|server| server.is_silent());
        let _timer = self.metrics.upstream_seconds.start_timer();
        let began = Instant::now();
        let mut asking = FuturesUnordered::new();
        // The failure of each resolver that has been asked. It is `Silent` until something else is known.
        let mut failures: Vec<Failure> = Vec::new();
        let mut next_at = began;
        let mut negative: Option<(usize, Reply)> = None;
        loop {
            let may_overrule = |earlier: usize| {
                failures[earlier] == Failure::Silent && !servers[earlier].is_silent()
            };
            let has_next = negative.is_none() && failures.len() < servers.len();
            let is_over = match &negative {
                Some((index, _)) => !(0..*index).any(may_overrule),
                None => !has_next && asking.is_empty(),
            };
            if is_over {
                break;
            }
            tokio::select! {
                biased;
                Some((index, outcome)) = asking.next() => match outcome {
                    Ok(Reply { ref answers, name_exists, .. }) if answers.is_empty() || !name_exists => {
                        if negative.as_ref().is_none_or(|(other, _)| index < *other) {
                            negative = outcome.ok().map(|reply| (index, reply));
                        }
                    }
                    Ok(mut reply) => {
                        if (0..index).any(may_overrule) {
                            reply.answers.iter_mut().for_each(|record| record.ttl = record.ttl.min(HEDGED_TTL));
                        }
                        return Ok(reply);
                    }
                    Err(failure) => {
                        failures[index] = failure;
                        next_at = Instant::now();
                    }
                },
                () = wait_until(next_at), if has_next => {
                    let (index, server) = (failures.len(), &servers[failures.len()]);
                    asking.push(async move { (index, server.ask(question).await) });
                    failures.push(Failure::Silent);
                    next_at = Instant::now() + HEDGE_AFTER;
                }
                () = sleep_until(began + if negative.is_some() { OVERRULE_WITHIN } else { DEADLINE }) => break,
            }
        }
        negative
            .map(|(_, reply)| reply)
            .ok_or_else(|| in_words(servers.iter().zip(failures)))
    }

    /// Probes each resolver, so that the gateway notices a failure and a recovery while no node is asking.
    pub async fn watch(self: Arc<Self>) {
        let mut probes = JoinSet::new();
        for round in (1..=PROBES_BETWEEN_DOUBTS).cycle() {
            if let Some(Ok(addresses)) = self.follows_the_host.then(of_the_host) {
                self.set_servers(&addresses);
            }
            for server in self.servers() {
                server.note_probe();
                if round == PROBES_BETWEEN_DOUBTS {
                    server.doubt();
                }
                let gauge = self
                    .metrics
                    .upstream_up
                    .with_label_values(&[server.address.to_string()]);
                gauge.set((!server.is_down()).into());
                let zones = if server.is_suspect() {
                    self.some_allowed_zones()
                } else {
                    Vec::new()
                };
                probes.spawn(timeout(DEADLINE, async move { server.probe(zones).await }));
            }
            sleep(PROBE_INTERVAL).await;
            while probes.try_join_next().is_some() {}
        }
    }

    /// Takes a cluster's rules, or none when the cluster is gone.
    pub fn note_rules(&self, cluster: &str, rules: &[Rule]) {
        const KEPT: usize = 64;
        let zone = |rule: &Rule| match &rule.target {
            Target::Host(pattern) => Name::from_ascii(pattern.as_str().rsplit("*.").next()?).ok(),
            _ => None,
        };
        let zones = fastrand::choose_multiple(rules.iter().filter_map(zone), KEPT);
        lock(&self.allowed_zones).insert(cluster.into(), zones);
    }

    fn some_allowed_zones(&self) -> Vec<Name> {
        fastrand::choose_multiple(
            lock(&self.allowed_zones).values().flatten().cloned(),
            ALLOWED_ZONES_PROBED,
        )
    }

    /// Whether any resolver has answered, or all have timed out.
    pub fn is_tested(&self) -> bool {
        self.servers().iter().any(|server| server.has_answered()) || self.fault().is_some()
    }

    /// Describes the fault while no resolver works.
    pub fn fault(&self) -> Option<String> {
        let servers = self.servers();
        let failures = servers.iter().map(|it| (it, it.last_failure()));
        servers
            .iter()
            .all(|server| server.is_down())
            .then(|| format!("no name resolves: {}", in_words(failures)))
    }

    fn servers(&self) -> Vec<Arc<Server>> {
        lock(&self.servers).clone()
    }

    fn set_servers(&self, addresses: &[SocketAddr]) {
        let mut servers = lock(&self.servers);
        if !servers.iter().map(|server| &server.address).eq(addresses) {
            self.metrics.upstream_up.reset();
            *servers = addresses
                .iter()
                .map(|&address| Server::new(address).into())
                .collect();
        }
    }
}

/// A timer that is due already would still take a millisecond.
async fn wait_until(time: Instant) {
    if time > Instant::now() {
        sleep_until(time).await;
    }
}

fn in_words<'a>(failures: impl Iterator<Item = (&'a Arc<Server>, Failure)>) -> String {
    let each = failures
        .map(|(server, failure)| format!("the upstream resolver {} {failure}", server.address));
    each.collect::<Vec<_>>().join(", and ")
}

fn of_the_host() -> anyhow::Result<Vec<SocketAddr>> {
    const ADVICE: &str = "cannot read the host's resolvers; name one with --dns-upstream";
    let text = std::fs::read(RESOLV_CONF)
        .context(RESOLV_CONF)
        .context(ADVICE)?;
    let address = |server: &ScopedIp| match server {
        ScopedIp::V6(address, Some(link)) => {
            let link = link
                .parse()
                .or_else(|_| nix::net::if_::if_nametoindex(link.as_str()))
                .unwrap_or(0);
            SocketAddrV6::new(*address, 53, 0, link).into()
        }
        other => SocketAddr::new(IpAddr::from(other), 53),
    };
    let addresses: Vec<_> = resolv_conf::Config::parse_with_errors(&text)
        .0
        .nameservers
        .iter()
        .map(address)
        .collect();
    ensure!(!addresses.is_empty(), "{ADVICE}: {RESOLV_CONF} names none");
    Ok(addresses)
}
