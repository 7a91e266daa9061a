//! Tells the gateway which pod each new flow comes from.
//!
//! Conntrack knows a flow's address before masquerading, and the container runtime knows whose address that is. The
//! runtime's answer is kept only until a link changes, which it does before any address passes to another pod.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use postern_cri::Runtime;
use postern_os::uid_as_number;
use postern_tunnel::net::conntrack::Conntrack;
use postern_tunnel::net::links::LinkChanges;
use postern_tunnel::{Error, Filter, Injected, Label, Labelling, Opening, Tunnel};
use tokio::sync::Notify;
use tokio::time::timeout_at;

/// A flow that has no SYN is labelled this often while it sends, since another pod may come to have its ports.
const LABEL_INTERVAL: Duration = Duration::from_secs(1);
/// In case a CNI gives a pod no link on the host.
const ANSWER_LIFE: Duration = Duration::from_secs(10);
/// A busy node's runtime can take seconds. It is better that a new flow waits than that it goes without its pod's rights.
const RUNTIME_TIMEOUT: Duration = Duration::from_secs(10);
/// The frames that may wait for the runtime. Further ones are lost.
const WAITING_BYTES: usize = 1 << 20;
/// The most addresses, and the most flows without a SYN, that are remembered.
const REMEMBERED: usize = 16_384;

/// The pods' UIDs by address, as they were no earlier than `asked_at`.
#[derive(Clone)]
struct Answer {
    asked_at: Instant,
    /// `None` stands for an address that has sent, and is no pod's.
    pods: HashMap<Ipv4Addr, Option<u128>>,
}

/// Runs on the tunnel's thread.
pub struct Labeller {
    /// Look-ups and pulls are judged for the cluster and the node, so they get no label.
    pub resolver: Option<Ipv4Addr>,
    conntrack: Conntrack,
    links: LinkChanges,
    links_changed_at: Instant,
    /// Unset while no runtime answers, as on a plain host. Nothing is labelled then.
    answer: Option<Answer>,
    labelled_at: HashMap<Opening, Instant>,
    waiting: Vec<(Instant, Label, Vec<u8>)>,
    ready: Vec<(Label, Vec<u8>)>,
    wants_answer: Arc<Notify>,
}

/// Runs beside the tunnel, and asks the runtime whenever the [`Labeller`] wants that.
pub struct Asker<'a> {
    socket: &'a Path,
    runtime: Runtime,
    wants_answer: Arc<Notify>,
    /// Set while a question is open, so that one which was cut short is asked again.
    asking_since: Option<Instant>,
    has_answered: bool,
}

impl<'a> Asker<'a> {
    pub fn new(socket: &'a Path) -> Self {
        Self {
            socket,
            runtime: Runtime::at(socket),
            wants_answer: Arc::default(),
            asking_since: None,
            has_answered: false,
        }
    }

    /// For a new tunnel.
    pub fn labeller(&mut self) -> Result<Labeller, Error> {
        self.has_answered = false;
        Ok(Labeller {
            resolver: None,
            conntrack: Conntrack::open()?,
            links: LinkChanges::watch()?,
            links_changed_at: Instant::now(),
            answer: None,
            labelled_at: HashMap::new(),
            waiting: Vec::new(),
            ready: Vec::new(),
            wants_answer: self.wants_answer.clone(),
        })
    }

    /// Asks whenever the labeller wants that, until `end`. A runtime that hangs thus never holds the routes up.
    pub async fn answer_until(&mut self, tunnel: &Tunnel<Labeller>, end: impl Future<Output = ()>) {
        let keep_answering = async {
            loop {
                if self.asking_since.is_none() {
                    match self.has_answered {
                        true => self.wants_answer.notified().await,
                        false if self.socket.exists() => {}
                        false => return std::future::pending().await,
                    }
                }
                self.answer(tunnel).await;
                if !self.has_answered {
                    return std::future::pending().await;
                }
            }
        };
        tokio::select! { () = end => {}, () = keep_answering => {} }
    }

    async fn answer(&mut self, tunnel: &Tunnel<Labeller>) {
        let asked_at = Instant::now();
        let deadline = *self.asking_since.get_or_insert(asked_at) + RUNTIME_TIMEOUT;
        let found = timeout_at(deadline.into(), self.runtime.pods()).await;
        self.asking_since = None;
        let by_number = |(address, uid): (Ipv4Addr, String)| (address, uid_as_number(&uid));
        let answer = found.ok().and_then(Result::ok).map(|pods| Answer {
            asked_at,
            pods: pods.into_iter().map(by_number).collect(),
        });
        match (self.has_answered, &answer) {
            (false, Some(_)) => {
                tracing::info!("the container runtime answers, so flows name their pods")
            }
            (true, None) => tracing::warn!(
                "the container runtime does not answer, so pods get only the rules that are for all"
            ),
            _ => {}
        }
        self.has_answered = answer.is_some();
        let _ = tunnel.with(move |engine| engine.filter.take(answer)).await;
    }
}

impl Labeller {
    fn take(&mut self, mut answer: Option<Answer>) {
        let is_answered = |since: &Instant| {
            answer
                .as_ref()
                .is_none_or(|answer| *since <= answer.asked_at)
        };
        let answered: Vec<_> = self
            .waiting
            .extract_if(.., |(since, ..)| is_answered(since))
            .collect();
        for (_, mut label, frame) in answered {
            label.pod = answer
                .as_mut()
                .and_then(|answer| *answer.pods.entry(*label.source.ip()).or_default());
            self.ready.push((label, frame));
        }
        // Otherwise two addresses that are no pod's would make each other be asked about, again and again.
        let earlier = self
            .answer
            .take()
            .filter(|it| it.asked_at > self.links_changed_at && it.pods.len() < REMEMBERED);
        if let Some((answer, earlier)) = answer.as_mut().zip(earlier) {
            for (address, _) in earlier.pods.into_iter().filter(|(_, pod)| pod.is_none()) {
                answer.pods.entry(address).or_default();
            }
        }
        self.answer = answer;
    }

    /// The pod at `address`, or that there is none. `None` if the runtime must be asked first.
    fn pod_at(&mut self, address: Ipv4Addr, now: Instant) -> Option<Option<u128>> {
        if self.links.take() {
            self.links_changed_at = Instant::now();
            self.labelled_at.clear();
        }
        let is_current = |answer: &&Answer| {
            answer.asked_at > self.links_changed_at
                && now.saturating_duration_since(answer.asked_at) < ANSWER_LIFE
        };
        self.answer
            .as_ref()
            .filter(is_current)?
            .pods
            .get(&address)
            .copied()
    }
}

impl Filter for Labeller {
    fn admit_from_peer(&mut self, _: &[u8], _: Instant, _: &mut Injected) -> bool {
        true
    }

    /// Only the agent may speak for a pod.
    fn admit_to_peer(&mut self, packet: &[u8], _: Instant, _: &mut Injected) -> bool {
        Label::parse(packet).is_none()
    }

    fn label(&mut self, packet: &[u8], frame: &[u8], now: Instant) -> Labelling {
        let opening = self.answer.as_ref().and_then(|_| Opening::of(packet));
        let is_lookup = |it: &Opening| Some(*it.to.ip()) == self.resolver && it.to.port() == 53;
        let Some(opening) =
            opening.filter(|it| !is_lookup(it) && !self.labelled_at.contains_key(it))
        else {
            return Labelling::None;
        };
        let node = Ipv4Addr::new(packet[12], packet[13], packet[14], packet[15]);
        let Some(source) = self.conntrack.original_source(node, &opening) else {
            return Labelling::None;
        };
        // The mirror pulls with the cluster's logins, so it is for the node alone. A pod's packet waits for good.
        if Some(*opening.to.ip()) == self.resolver {
            return if *source.ip() == node {
                Labelling::None
            } else {
                Labelling::Later
            };
        }
        let mut label = Label {
            opening,
            source,
            pod: None,
        };
        if *source.ip() != node {
            let Some(pod) = self.pod_at(*source.ip(), now) else {
                let bytes: usize = self
                    .waiting
                    .iter()
                    .map(|(.., frame)| frame.len().max(1024))
                    .sum();
                if bytes < WAITING_BYTES {
                    self.waiting.push((Instant::now(), label, frame.to_vec()));
                }
                self.wants_answer.notify_one();
                return Labelling::Later;
            };
            label.pod = pod;
        }
        if !opening.is_tcp() && self.labelled_at.len() < REMEMBERED {
            self.labelled_at.insert(opening, now);
        }
        Labelling::Ahead(label)
    }

    fn tick(&mut self, now: Instant, injected: &mut Injected) {
        self.labelled_at
            .retain(|_, at| now.saturating_duration_since(*at) < LABEL_INTERVAL);
        injected.labelled.append(&mut self.ready);
    }
}
