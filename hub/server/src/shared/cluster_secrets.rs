//! Opens clusters' secrets. That is too slow to do for every config, so each cluster's are kept once opened.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Context;
use parking_lot::Mutex;
use postern_model::{ClusterName, ClusterRecord};
use postern_store::Sealer;
use postern_talos::{Secrets, Signer};
use secrecy::ExposeSecret;

use crate::base::error::{Error, Result};

pub struct ClusterSecrets {
    sealer: Sealer,
    opened: Mutex<HashMap<ClusterName, Arc<OpenSecrets>>>,
}

pub struct OpenSecrets {
    pub secrets: Secrets,
    /// These sign client certificates for the cluster's two APIs.
    pub talos_signer: Signer,
    pub kubernetes_signer: Signer,
    /// A cluster that was deleted and made again has the same name, and other secrets.
    sealed: String,
}

impl ClusterSecrets {
    pub fn new(sealer: Sealer) -> Self {
        Self {
            sealer,
            opened: Mutex::default(),
        }
    }

    pub fn of(&self, cluster: &ClusterRecord) -> Result<Arc<OpenSecrets>> {
        let name = &cluster.name;
        let none = || {
            Error::NotFound(format!(
                "cluster {name} has no Talos pool, and so no secrets"
            ))
        };
        let sealed = cluster.sealed_secrets.as_ref().ok_or_else(none)?;
        if let Some(known) = self
            .opened
            .lock()
            .get(name)
            .filter(|known| known.sealed == *sealed)
        {
            return Ok(known.clone());
        }
        let damaged = || format!("the secrets of cluster {name} are damaged");
        let yaml = self.sealer.open_secrets(name, sealed)?;
        // The parser's error is dropped, since it may quote a key.
        let secrets = Secrets::from_yaml(yaml.expose_secret())
            .ok()
            .with_context(damaged)?;
        let opened = Arc::new(OpenSecrets {
            talos_signer: secrets.talos_signer().with_context(damaged)?,
            kubernetes_signer: secrets.kubernetes_signer().with_context(damaged)?,
            secrets,
            sealed: sealed.clone(),
        });
        self.opened.lock().insert(name.clone(), opened.clone());
        Ok(opened)
    }

    pub fn forget(&self, cluster: &ClusterName) {
        self.opened.lock().remove(cluster);
    }
}
