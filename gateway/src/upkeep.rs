//! Looks at the host and tidies the grants' file. Either can take seconds on a busy machine, so both are kept apart
//! from the loop that applies revocations.

use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use anyhow::Context;
use postern_tunnel::net::gateway::{Forwarding, host_addresses};
use tokio::sync::mpsc;

use crate::grant_file::GrantFile;
use crate::lock;
use crate::roster::Roster;

const INTERVAL: Duration = Duration::from_secs(2);

pub struct Findings {
    pub addresses: Option<Vec<Ipv4Addr>>,
    pub problem: Option<String>,
}

#[derive(Clone)]
pub struct Upkeep {
    /// Weak, since dropping it is what removes the nftables table.
    pub forwarding: Weak<Mutex<Forwarding>>,
    pub roster: Arc<Mutex<Roster>>,
    pub grant_file: Arc<GrantFile>,
}

impl Upkeep {
    pub async fn run(self, findings: mpsc::Sender<Findings>) {
        loop {
            let this = self.clone();
            let problem = tokio::task::spawn_blocking(move || this.problem()).await.ok().flatten();
            let _ = findings.send(Findings { addresses: host_addresses().await.ok(), problem }).await;
            tokio::time::sleep(INTERVAL).await;
        }
    }

    pub fn save_grants(&self) -> anyhow::Result<()> {
        let clusters: Vec<_> = lock(&self.roster).clusters.values().cloned().collect();
        self.grant_file.rewrite(&clusters).context("cannot save the grants")
    }

    fn problem(&self) -> Option<String> {
        let forwarding = self.forwarding.upgrade()?;
        let obstacle = lock(&forwarding).obstacle().unwrap_or_else(|cause| Some(cause.to_string()));
        let unsaved = self.grant_file.is_due().then(|| self.save_grants().err()).flatten();
        obstacle.or(unsaved.map(|cause| format!("{cause:#}")))
    }
}
