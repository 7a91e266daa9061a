//! Lets several hubs share one database. Each serves under a [`Lease`] that it keeps renewing, and one of them leads.
//!
//! A hub that cannot renew in time drops all that it was doing, its connections too, and joins again for a new lease.
//! So no hub serves from memory that may have missed a change, and none goes on leading after another has taken over.
//! A hub with SQLite is alone: its lease never ends, and it always leads.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use parking_lot::Mutex;
use postern_model::{Actor, AuditAction};
use postern_store::{
    Change, Database, FlowStore, LeaderTx, LeaseConnection, LeaseError, News, Store, Topic,
};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::base::error::Result;
use crate::base::hub_directory::HubDirectory;
use crate::base::lease::Lease;

const BETWEEN_RENEWALS: Duration = Duration::from_secs(1);
/// How long a hub goes on after a renewal.
const OWN_LIFE: Duration = Duration::from_secs(5);
/// How long the other hubs wait after a renewal before they end the lease.
const STORED_LIFE: Duration = Duration::from_secs(6);
const JOIN_TIMEOUT: Duration = Duration::from_secs(40);

pub struct Coordination {
    store: Store,
    flows: Arc<FlowStore>,
    hubs: Arc<HubDirectory>,
    lease: Mutex<Arc<Lease>>,
    /// The lease under which this hub took the lead.
    led_under: Mutex<Option<Arc<Lease>>>,
}

/// Why a hub could not join.
enum JoinError {
    ForNow(anyhow::Error),
    ForGood(anyhow::Error),
}

impl From<LeaseError> for JoinError {
    fn from(cause: LeaseError) -> Self {
        if matches!(cause, LeaseError::Newer) {
            Self::ForGood(cause.into())
        } else {
            Self::ForNow(cause.into())
        }
    }
}

impl From<postern_store::Error> for JoinError {
    fn from(cause: postern_store::Error) -> Self {
        Self::ForNow(cause.into())
    }
}

impl Coordination {
    pub fn new(store: Store, flows: Arc<FlowStore>, hubs: Arc<HubDirectory>) -> Self {
        let lease = if store.database().is_none() {
            Lease::endless()
        } else {
            Lease::of(Duration::ZERO)
        };
        Self {
            store,
            flows,
            hubs,
            lease: lease.into(),
            led_under: Mutex::default(),
        }
    }

    /// The latest lease, which may be over.
    pub fn lease(&self) -> Arc<Lease> {
        self.lease.lock().clone()
    }

    pub fn leads(&self) -> bool {
        self.led_under
            .lock()
            .as_ref()
            .is_some_and(|lease| lease.lasts())
    }

    pub async fn write_as_leader(&self) -> Result<LeaderTx> {
        Ok(self.store.write_as_leader(&self.lease().id).await?)
    }

    /// Takes the first lease. A hub that is alone needs no connection for that.
    pub async fn join(&self) -> anyhow::Result<Option<LeaseConnection>> {
        let Some(database) = self.store.database() else {
            let mut tx = self.store.write().await?;
            tx.note_start().await?;
            tx.delete_all_sign_ins().await?;
            tx.commit().await?;
            return Ok(None);
        };
        match self.take_lease(database, true).await {
            Ok(connection) => Ok(Some(connection)),
            Err(JoinError::ForNow(cause) | JoinError::ForGood(cause)) => Err(cause),
        }
    }

    /// Runs `work` anew under each lease. It ends only if this hub can never use the store again.
    pub async fn run_under_leases<F: Future<Output = Infallible>>(
        self: &Arc<Self>,
        connection: Option<LeaseConnection>,
        work: impl Fn() -> F,
    ) -> anyhow::Result<Infallible> {
        let Some((mut connection, database)) = connection.zip(self.store.database()) else {
            return Ok(work().await);
        };
        loop {
            // On a task of its own, so that no other work can hold up a renewal.
            let mut renewals = JoinSet::new();
            renewals.spawn(self.clone().hold_lease(connection));
            self.lease().run(work()).await;
            renewals.join_next().await;
            connection = self.rejoin(database).await?;
            tracing::info!("this hub serves again");
        }
    }

    /// Gives up the lease, so that another hub can lead at once.
    pub async fn leave(&self) {
        let Some(database) = self.store.database() else {
            return;
        };
        let lease = self.lease();
        lease.end();
        let leave = async {
            let mut connection = LeaseConnection::open(database).await?;
            connection
                .replace_lease(self.hubs.own.address, &lease.id, None, Duration::ZERO)
                .await
        };
        let _ = timeout(OWN_LIFE, leave).await;
    }

    /// Ready once this hub leads, which it then does until its lease ends.
    pub async fn take_the_lead(&self) {
        let lease = self.lease();
        let mut changes = self.store.changes().subscribe(Topic::Hubs);
        if self.store.database().is_some() {
            // It plans from the fleet, which must hold the last leader's last step.
            while !self.try_to_lead(&lease).await.unwrap_or(false)
                || self.store.catch_up().await.is_err()
            {
                let _ = timeout(OWN_LIFE, changes.changed()).await;
            }
            tracing::info!("this hub leads");
        }
        self.hubs.restart_watch(0);
        *self.led_under.lock() = Some(lease);
    }

    async fn try_to_lead(&self, lease: &Lease) -> Result<bool> {
        if self
            .store
            .read()
            .await?
            .leader()
            .await?
            .is_some_and(|leader| leader.lease.as_ref() != Some(&lease.id))
        {
            return Ok(false);
        }
        let mut tx = self.store.write().await?;
        let leads = tx.take_the_lead(&lease.id).await?;
        tx.commit().await?;
        Ok(leads)
    }

    /// Renews the lease for as long as it can, and then ends it.
    async fn hold_lease(self: Arc<Self>, mut connection: LeaseConnection) {
        let lease = self.lease();
        let why = tokio::select! {
            Err(cause) = self.keep_renewing(&mut connection, &lease) => cause.to_string(),
            () = lease.run_out() => format!("it was not renewed within {} s", OWN_LIFE.as_secs()),
        };
        lease.end();
        tracing::warn!(
            "this hub's lease is over, and it serves nobody until it has another: {why}"
        );
    }

    async fn keep_renewing(
        &self,
        connection: &mut LeaseConnection,
        lease: &Lease,
    ) -> Result<Infallible, LeaseError> {
        let mut beat = tokio::time::interval(BETWEEN_RENEWALS);
        loop {
            tokio::select! {
                biased;
                _ = beat.tick() => {
                    lease.extend(OWN_LIFE, connection.renew(&lease.id, STORED_LIFE)).await?;
                    end_overdue_leases(connection).await?;
                    beat.reset();
                }
                news = connection.next_news() => self.pass_on(news?),
            }
        }
    }

    fn pass_on(&self, news: Vec<News>) {
        let mut changes = Vec::new();
        for news in news {
            match news {
                News::Changed(change) => changes.push(change),
                News::Flows(number) => self.flows.note_latest(number),
                News::Echo(id) => self.store.changes().wake(&Topic::Echo(id)),
            }
        }
        if !changes.is_empty() {
            self.store.changes().announce(&changes);
        }
    }

    async fn rejoin(&self, database: &Database) -> anyhow::Result<LeaseConnection> {
        let mut last_complaint = String::new();
        loop {
            self.store.reconnect();
            self.flows.reconnect();
            let complaint = match self.take_lease(database, false).await {
                Ok(connection) => return Ok(connection),
                Err(JoinError::ForGood(cause)) => return Err(cause),
                Err(JoinError::ForNow(cause)) => format!("{cause:#}"),
            };
            if complaint != last_complaint {
                tracing::error!("waiting for the database: {complaint}");
                last_complaint = complaint;
            }
            sleep(BETWEEN_RENEWALS).await;
        }
    }

    async fn take_lease(
        &self,
        database: &Database,
        is_first: bool,
    ) -> Result<LeaseConnection, JoinError> {
        let join = async {
            let mut connection = LeaseConnection::open(database).await?;
            end_overdue_leases(&mut connection).await?;
            self.register(is_first).await?;
            let lease = self.replace_earlier_lease(&mut connection).await?;
            // With the write lock, so that a rotation of the key either has seen this lease or is seen here.
            let mut tx = self.store.write().await?;
            match tx.check_secrets_key().await {
                Err(postern_store::Error::Internal(cause)) => {
                    return Err(JoinError::ForGood(cause));
                }
                outcome => outcome?,
            }
            self.hubs.set_hubs(tx.hubs().await?);
            self.hubs.restart_watch(0);
            self.store.changes().announce(&[Change::Everything]);
            *self.lease.lock() = lease;
            Ok(connection)
        };
        timeout(JOIN_TIMEOUT, join)
            .await
            .context("the database does not answer")
            .map_err(JoinError::ForNow)?
    }

    /// An earlier process at this address may have died with time left on its lease.
    async fn replace_earlier_lease(
        &self,
        connection: &mut LeaseConnection,
    ) -> Result<Arc<Lease>, JoinError> {
        let address = self.hubs.own.address;
        let began = Instant::now();
        while began.elapsed() <= STORED_LIFE * 2 {
            let new = Lease::of(OWN_LIFE);
            if connection
                .replace_lease(address, &self.lease().id, Some(&new.id), STORED_LIFE)
                .await?
            {
                return Ok(new);
            }
            sleep(BETWEEN_RENEWALS / 4).await;
            end_overdue_leases(connection).await?;
        }
        Err(JoinError::ForNow(anyhow!(
            "another hub runs as {address}; check --advertise"
        )))
    }

    async fn register(&self, is_first: bool) -> postern_store::Result<()> {
        let own = &self.hubs.own;
        let mut tx = self.store.write().await?;
        if tx
            .hubs()
            .await?
            .iter()
            .all(|hub| hub.lease.is_none() || hub.address == own.address)
        {
            tx.note_start().await?;
            if is_first {
                tx.delete_all_sign_ins().await?;
            }
        }
        if tx.save_hub(own).await? {
            tx.audit(
                &Actor::Hub,
                AuditAction::HubAdded,
                &own.address.to_string(),
                "",
            );
        }
        tx.commit().await
    }
}

async fn end_overdue_leases(connection: &mut LeaseConnection) -> Result<(), LeaseError> {
    for address in connection.end_overdue_leases().await? {
        tracing::warn!("the hub at {address} is overdue, and its lease is ended");
    }
    Ok(())
}
