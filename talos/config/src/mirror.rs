//! Points a node's image pulls at the gateway's mirror.

use serde_json::json;

use crate::additions::{Patched, find, find_mut};

/// Every registry that has no entry of its own.
const ANY: &str = "*";

impl Patched {
    /// Gives way to what the patches say of a registry: its own mirror, or its own login or TLS settings.
    pub fn pull_through_mirror(&mut self, port: u16) -> Option<()> {
        let endpoint = format!("http://{}:{port}", self.gateway.as_ref()?);
        let mirrored = self.registries_with("mirrors", "endpoints", "RegistryMirrorConfig");
        if mirrored.iter().any(|name| name == ANY) {
            return None;
        }
        let mut mirrors = json!({ANY: {"endpoints": [endpoint], "skipFallback": true}});
        // Talos applies those settings by the host of the endpoint, so the registry must be its own endpoint.
        let with_tls = self.registries_with("config", "tls", "RegistryTLSConfig");
        let with_login = self.registries_with("config", "auth", "RegistryAuthConfig");
        for host in with_tls.iter().chain(&with_login) {
            let (name, server) = match host.as_str() {
                "docker.io" | "registry-1.docker.io" => ("docker.io", "registry-1.docker.io"),
                host => (host, host),
            };
            if name != ANY && mirrored.iter().all(|it| it != name) {
                mirrors[name] =
                    json!({"endpoints": [format!("https://{server}")], "skipFallback": true});
            }
        }
        find_mut(&mut self.documents, None)?.fill("machine.registries.mirrors", mirrors.into());
        Some(())
    }

    /// The registries that have `key` in this section of `machine.registries`, or a document of this kind.
    fn registries_with(&self, section: &str, key: &str, kind: &str) -> Vec<String> {
        let main = find(&self.documents, None);
        let entries =
            main.and_then(|main| main.at("machine.registries")?.get(section)?.entries().ok());
        let entries = entries.unwrap_or_default().iter();
        let is_set = entries.filter(|entry| entry.node.get(key).is_some());
        let documents = self
            .documents
            .iter()
            .filter(|it| it.text_at("kind") == Some(kind));
        let named = documents.filter_map(|it| Some(it.text_at("name")?.to_owned()));
        is_set.map(|entry| entry.key.clone()).chain(named).collect()
    }
}
