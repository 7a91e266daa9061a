//! Several hubs on one database. Each serves for a [`Term`] that it keeps renewing, and one of them leads.
//!
//! A hub that cannot renew in time drops all that it was doing, its connections too, and joins again for a new term.
//! So no hub serves from news that it may have missed, and none acts on a lease that another has taken.

mod fellows;
mod term;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Context;
pub use fellows::PURPOSE;
use postern_os::clock::now;
pub use term::Term;
use tokio::time::{sleep, timeout};

use crate::error::{Error, Result};
use crate::keys::Keys;
use crate::store::{Actor, Database, HubRecord, News, Tether, TetherError, Topic, Tx};
use crate::{Core, lock};

const BETWEEN_RENEWALS: Duration = Duration::from_secs(1);
/// After a renewal, how long the hub itself goes on, and how long others wait before they throw it out.
const OWN_LIFE: Duration = Duration::from_secs(5);
const STORED_LIFE: Duration = Duration::from_secs(6);
const PATIENCE_TO_JOIN: Duration = Duration::from_secs(40);

pub struct Hubs {
    /// This one, with no term.
    own: HubRecord,
    term: Mutex<Arc<Term>>,
    /// The term in which it took the lease.
    led: Mutex<Option<Arc<Term>>>,
    fellows: fellows::Fellows,
    watched_since: AtomicI64,
}

/// Why a hub could not join.
enum Failure {
    ForNow(anyhow::Error),
    ForGood(anyhow::Error),
}

impl Hubs {
    pub fn new(address: SocketAddr, operator_address: String, is_alone: bool) -> Self {
        let own = HubRecord { address, operator_address, version: env!("CARGO_PKG_VERSION").into(), term: None };
        let term = if is_alone { Term::endless() } else { Term::of(Duration::ZERO) };
        Self { own, term: term.into(), led: Mutex::default(), fellows: Default::default(), watched_since: now().into() }
    }

    pub fn own(&self) -> &HubRecord {
        &self.own
    }

    /// The latest, which may be over.
    pub fn term(&self) -> Arc<Term> {
        lock(&self.term).clone()
    }

    pub fn leads(&self) -> bool {
        lock(&self.led).as_ref().is_some_and(|term| term.lasts())
    }

    /// Since when this hub would have heard of every agent that is connected.
    pub fn watched_since(&self) -> i64 {
        let since = self.watched_since.load(Ordering::Relaxed).min(now());
        if self.fellows.are_all_heard() { since } else { now() }
    }

    fn watch_from(&self, time: i64) {
        self.watched_since.fetch_max(time, Ordering::Relaxed);
    }
}

impl From<TetherError> for Failure {
    fn from(cause: TetherError) -> Self {
        if matches!(cause, TetherError::Newer) { Self::ForGood(cause.into()) } else { Self::ForNow(cause.into()) }
    }
}

impl From<Error> for Failure {
    fn from(cause: Error) -> Self {
        Self::ForNow(cause.into())
    }
}

impl Core {
    /// Begins the first term. A hub that is alone has no tether.
    pub async fn join(&self) -> anyhow::Result<Option<Tether>> {
        let Some(database) = self.store.database() else {
            let mut tx = self.store.write().await?;
            tx.note_start().await?;
            tx.delete_passes().await?;
            return Ok(tx.commit().await.map(|()| None)?);
        };
        let joined = self.begin_term(database, true).await;
        joined.map(Some).map_err(|(Failure::ForNow(cause) | Failure::ForGood(cause))| cause)
    }

    /// Runs `work` anew in each term. It ends only if this hub can never use the store again.
    pub async fn serve_terms(
        self: &Arc<Self>,
        tether: Option<Tether>,
        work: impl AsyncFn() -> Infallible,
    ) -> anyhow::Result<Infallible> {
        let Some((mut tether, database)) = tether.zip(self.store.database()) else { return Ok(work().await) };
        loop {
            let (core, term) = (self.clone(), self.hubs.term());
            // On a task of its own, so that no chore can hold up a renewal.
            let mut renewals = tokio::task::JoinSet::new();
            renewals.spawn(async move {
                let why = tokio::select! {
                    Err(cause) = core.keep_renewing(&mut tether, &term) => cause.to_string(),
                    () = term.run_out() => format!("it was not renewed within {} s", OWN_LIFE.as_secs()),
                };
                term.end();
                tracing::warn!("this hub's term is over, and it serves nobody until it has another: {why}");
            });
            let both = async {
                tokio::select! { never = work() => never, never = self.follow_fellows() => never }
            };
            self.hubs.term().run(both).await;
            renewals.join_next().await;
            tether = self.rejoin(database).await?;
            tracing::info!("this hub serves again");
        }
    }

    /// So that another can take the lease at once.
    pub async fn leave(&self) {
        let (Some(database), term) = (self.store.database(), self.hubs.term()) else { return };
        term.end();
        let leave = async {
            Tether::open(database).await?.change_term(self.hubs.own.address, (&term.id, None), Duration::ZERO).await
        };
        let _ = timeout(OWN_LIFE, leave).await;
    }

    /// Ready once this hub holds the lease, which it then does for the rest of its term.
    pub async fn take_the_lead(&self) {
        let (term, mut changes) = (self.hubs.term(), self.store.subscribe(Topic::Hubs));
        let take = async || {
            if self.store.read().await?.leader().await?.is_some_and(|leader| leader.term.as_ref() != Some(&term.id)) {
                return Ok(false);
            }
            let mut tx = self.store.write().await?;
            let is_taken = tx.take_lease(&term.id).await?;
            tx.commit().await.map(|()| is_taken)
        };
        if self.store.database().is_some() {
            while !take().await.unwrap_or(false) {
                let _ = timeout(OWN_LIFE, changes.changed()).await;
            }
            tracing::info!("this hub leads");
        }
        self.hubs.watch_from(now());
        *lock(&self.hubs.led) = Some(term);
    }

    /// For what only the leader may store. The database has the last word, whatever this hub's clock says.
    pub async fn write_as_leader(&self) -> Result<Tx> {
        let mut tx = self.store.write().await?;
        match self.store.database().is_none() || tx.holds_lease(&self.hubs.term().id).await? {
            true => Ok(tx),
            false => Err(Error::TryAgain("this hub has lost the lease".into())),
        }
    }

    async fn keep_renewing(&self, tether: &mut Tether, term: &Term) -> Result<Infallible, TetherError> {
        let mut beat = tokio::time::interval(BETWEEN_RENEWALS);
        loop {
            tokio::select! {
                biased;
                _ = beat.tick() => {
                    term.extend(OWN_LIFE, tether.renew(&term.id, STORED_LIFE)).await?;
                    throw_out_overdue(tether).await?;
                    beat.reset();
                }
                news = tether.next_news() => news?.into_iter().for_each(|news| match news {
                    News::Touched(topic) => self.store.announce(&topic),
                    News::Flows(number) => self.flows.note_latest(number),
                }),
            }
        }
    }

    async fn rejoin(&self, database: &Database) -> anyhow::Result<Tether> {
        let mut last_complaint = String::new();
        loop {
            self.store.reconnect();
            self.flows.reconnect();
            let complaint = match self.begin_term(database, false).await {
                Ok(tether) => return Ok(tether),
                Err(Failure::ForGood(cause)) => return Err(cause),
                Err(Failure::ForNow(cause)) => format!("{cause:#}"),
            };
            if complaint != last_complaint {
                tracing::error!("waiting for the database: {complaint}");
                last_complaint = complaint;
            }
            sleep(BETWEEN_RENEWALS).await;
        }
    }

    async fn begin_term(&self, database: &Database, is_first: bool) -> Result<Tether, Failure> {
        let join = async {
            let (mut tether, own, began) = (Tether::open(database).await?, &self.hubs.own, Instant::now());
            throw_out_overdue(&mut tether).await?;
            self.register(is_first).await?;
            // An earlier process at this address may have died with time left.
            let term = loop {
                let (old, new) = (self.hubs.term(), Term::of(OWN_LIFE));
                if tether.change_term(own.address, (&old.id, Some(&new.id)), STORED_LIFE).await? {
                    break new;
                }
                if began.elapsed() > STORED_LIFE * 2 {
                    let address = own.address;
                    return Err(Error::Conflict(format!("another hub runs as {address}; check --advertise")).into());
                }
                sleep(BETWEEN_RENEWALS / 4).await;
                throw_out_overdue(&mut tether).await?;
            };
            // With the write lock, so that a rotation either has seen this term or is seen here.
            let mut tx = self.store.write().await?;
            if let Err(cause) = Keys::read(&mut tx, self.keys.sealer.clone()).await {
                return Err(if cause.is::<Error>() { Failure::ForNow(cause) } else { Failure::ForGood(cause) });
            }
            self.hubs.fellows.note(tx.hubs().await?, own.address);
            self.hubs.watch_from(now());
            *lock(&self.hubs.term) = term;
            Ok(tether)
        };
        timeout(PATIENCE_TO_JOIN, join).await.context("the database does not answer").map_err(Failure::ForNow)?
    }

    async fn register(&self, is_first: bool) -> Result<()> {
        let (mut tx, own) = (self.store.write().await?, &self.hubs.own);
        if tx.hubs().await?.iter().all(|hub| hub.term.is_none() || hub.address == own.address) {
            tx.note_start().await?;
            if is_first {
                tx.delete_passes().await?;
            }
        }
        if tx.save_hub(own).await? {
            tx.audit(&Actor::new("hub", None), "hub added", &own.address.to_string(), "").await?;
        }
        tx.commit().await
    }
}

async fn throw_out_overdue(tether: &mut Tether) -> Result<(), TetherError> {
    for address in tether.throw_out_overdue().await? {
        tracing::warn!("the hub at {address} is overdue, and its term is ended");
    }
    Ok(())
}
