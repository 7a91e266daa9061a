//! Machine configs: what `talosctl gen config` writes, and what Postern adds to it.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::boot::Link;
use crate::yaml::{self, Node};
use crate::{Secrets, Version};

/// The port of the Talos API.
const API_PORT: u16 = 50_000;
pub const POD_SUBNET: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(10, 244, 0, 0), 16);
pub const SERVICE_SUBNET: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(10, 96, 0, 0), 12);
/// The agent's name as an extension service.
pub const SERVICE: &str = "postern";

/// Which documents and fields a config has. A cluster keeps its shape across upgrades, so that its patches still apply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Shape {
    #[serde(rename = "v1.11")]
    V1_11,
    /// This shape is also for 1.13, which writes the same, and for 1.14, which writes some 28 documents and still takes
    /// this.
    #[serde(rename = "v1.12")]
    V1_12,
}

/// All that one machine's config is made from.
pub struct Machine<'a> {
    pub secrets: &'a Secrets,
    pub shape: Shape,
    pub cluster_name: &'a str,
    pub talos: &'a Version,
    pub kubernetes: &'a Version,
    /// The version of the kubelet and of kube-proxy. In an upgrade it stays behind until every API server has moved.
    pub kubelet: &'a Version,
    pub endpoint_url: &'a str,
    pub endpoint_host: &'a str,
    pub endpoint_addresses: &'a [Ipv4Addr],
    /// Control planes that the node tries for the endpoint's name before the endpoint's own addresses.
    pub detour: &'a [Ipv4Addr],
    pub node_subnets: &'a [Ipv4Net],
    pub control_plane: bool,
    pub hostname: &'a str,
    pub link: Option<Link<'a>>,
    pub labels: &'a BTreeMap<String, String>,
    pub taints: &'a BTreeMap<String, String>,
    pub install_image: Option<&'a str>,
    pub install_disk: Option<&'a str>,
    /// The name and the text of each manifest. Only a control plane gets them.
    pub manifests: &'a [(&'a str, &'a str)],
    /// The gateway's resolver, unless the node has no tunnel.
    pub resolver: Option<Ipv4Addr>,
    pub instance: Option<Instance<'a>>,
    /// The issuer of service accounts' tokens, if that is not the endpoint.
    pub issuer: Option<&'a str>,
    /// `KEY=value` settings for the agent.
    pub agent_environment: &'a [String],
}

#[derive(Clone, Copy)]
pub struct Instance<'a> {
    /// What the cloud's controller finds the instance by.
    pub provider_id: &'a str,
    pub region: &'a str,
    pub zone: &'a str,
    /// Unknown for an instance that an earlier release enrolled.
    pub machine_type: Option<&'a str>,
}

impl Shape {
    pub fn of(talos: &Version) -> Self {
        if talos.minor <= 11 {
            Self::V1_11
        } else {
            Self::V1_12
        }
    }
}

/// A partial config. Talos stays in maintenance, starts the agent, and lets only loopback reach its open API.
pub fn user_data(agent_environment: &[String]) -> String {
    let firewall = json!({
        "apiVersion": "v1alpha1",
        "kind": "NetworkRuleConfig",
        "name": "postern-maintenance",
        "portSelector": {"ports": [API_PORT], "protocol": "tcp"},
        "ingress": [],
    });
    yaml::emit(&[agent_document(agent_environment), firewall].map(Node::from))
}

fn agent_document(environment: &[String]) -> Value {
    json!({"apiVersion": "v1alpha1", "kind": "ExtensionServiceConfig", "name": SERVICE, "environment": environment})
}

impl Machine<'_> {
    /// The base config, which patches apply to.
    pub fn documents(&self) -> Vec<Node> {
        let mut config = self.as_talosctl_writes_it();
        self.add_to(&mut config);
        let mut documents = vec![config];
        if self.shape == Shape::V1_12 {
            let kind = "HostnameConfig";
            let hostname = self.hostname;
            documents.push(json!({"apiVersion": "v1alpha1", "kind": kind, "auto": "off", "hostname": hostname}));
        }
        documents.push(agent_document(self.agent_environment));
        documents.into_iter().map(Node::from).collect()
    }

    fn as_talosctl_writes_it(&self) -> Value {
        let secrets = self.secrets;
        let mut config = json!({
            "version": "v1alpha1",
            "debug": false,
            "persist": true,
            "machine": {
                "type": "worker",
                "token": secrets.trustd_token,
                "ca": {"crt": secrets.os.crt, "key": ""},
                "certSANs": [],
                "kubelet": {
                    "image": format!("ghcr.io/siderolabs/kubelet:{}", self.kubelet),
                    "defaultRuntimeSeccompProfileEnabled": true,
                    "disableManifestsDirectory": true,
                },
                "network": {},
                "install": {"disk": self.install_disk.unwrap_or("/dev/sda"), "wipe": false},
                "features": {
                    "diskQuotaSupport": true,
                    "kubePrism": {"enabled": true, "port": 7445},
                    "hostDNS": {"enabled": true, "forwardKubeDNSToHost": true},
                },
            },
            "cluster": {
                "id": secrets.cluster_id,
                "secret": secrets.cluster_secret,
                "controlPlane": {"endpoint": self.endpoint_url},
                "clusterName": self.cluster_name,
                "network": {
                    "dnsDomain": "cluster.local",
                    "podSubnets": [POD_SUBNET],
                    "serviceSubnets": [SERVICE_SUBNET],
                },
                "token": secrets.bootstrap_token,
                "ca": {"crt": secrets.kubernetes.crt, "key": ""},
                "discovery": {"enabled": true, "registries": {"kubernetes": {"disabled": true}, "service": {}}},
            },
        });
        // From 1.14 there is no stock installer to name.
        let stock =
            (self.talos.minor < 14).then(|| format!("ghcr.io/siderolabs/installer:{}", self.talos));
        if let Some(image) = self.install_image.or(stock.as_deref()) {
            config["machine"]["install"]["image"] = json!(image);
        }
        if self.control_plane {
            self.make_control_plane(&mut config);
        }
        match self.shape {
            Shape::V1_11 => {
                for feature in ["rbac", "stableHostname", "apidCheckExtKeyUsage"] {
                    config["machine"]["features"][feature] = json!(true);
                }
                if self.control_plane {
                    config["cluster"]["apiServer"]["certSANs"] = json!([self.endpoint_host]);
                    config["cluster"]["apiServer"]["disablePodSecurityPolicy"] = json!(true);
                }
            }
            Shape::V1_12 => config["machine"]["install"]["grubUseUKICmdline"] = json!(true),
        }
        config
    }

    fn make_control_plane(&self, config: &mut Value) {
        let secrets = self.secrets;
        let machine = &mut config["machine"];
        machine["type"] = json!("controlplane");
        machine["ca"] = json!(secrets.os);
        machine["nodeLabels"] =
            json!({"node.kubernetes.io/exclude-from-external-load-balancers": ""});

        let image =
            |component: &str| format!("registry.k8s.io/kube-{component}:{}", self.kubernetes);
        let pod_security = json!({
            "apiVersion": "pod-security.admission.config.k8s.io/v1alpha1",
            "kind": "PodSecurityConfiguration",
            "defaults": {
                "audit": "restricted", "audit-version": "latest",
                "enforce": "baseline", "enforce-version": "latest",
                "warn": "restricted", "warn-version": "latest",
            },
            "exemptions": {"namespaces": ["kube-system"], "runtimeClasses": [], "usernames": []},
        });
        let cluster = &mut config["cluster"];
        cluster["ca"] = json!(secrets.kubernetes);
        for (field, key) in [
            ("aescbcEncryptionSecret", &secrets.aescbc_key),
            ("secretboxEncryptionSecret", &secrets.secretbox_key),
        ] {
            if let Some(key) = key {
                cluster[field] = json!(key);
            }
        }
        cluster["aggregatorCA"] = json!(secrets.aggregator);
        cluster["serviceAccount"] = json!({"key": secrets.service_account_key});
        cluster["apiServer"] = json!({
            "image": image("apiserver"),
            "admissionControl": [{"name": "PodSecurity", "configuration": pod_security}],
            "auditPolicy": {"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": [{"level": "Metadata"}]},
        });
        cluster["controllerManager"] = json!({"image": image("controller-manager")});
        cluster["proxy"] = json!({"image": format!("registry.k8s.io/kube-proxy:{}", self.kubelet)});
        cluster["scheduler"] = json!({"image": image("scheduler")});
        cluster["etcd"] = json!({"ca": secrets.etcd});
    }

    fn add_to(&self, config: &mut Value) {
        // Otherwise the kubelet and etcd may take the tunnel's address for the node's.
        config["machine"]["kubelet"]["nodeIP"] = json!({"validSubnets": self.node_subnets});
        if self.control_plane {
            config["cluster"]["etcd"]["advertisedSubnets"] = json!(self.node_subnets);
        }
        if self.control_plane && !self.manifests.is_empty() {
            let manifests = self
                .manifests
                .iter()
                .map(|(name, contents)| json!({"name": name, "contents": contents}));
            config["cluster"]["inlineManifests"] = manifests.collect();
        }
        if let Some(issuer) = self.issuer.filter(|_| self.control_plane) {
            // The API server signs as the first issuer and accepts them all, so running pods keep their tokens. Talos before
            // 1.13 gives a flag only once, but it sorts the flags, and the API server takes `_` for `-` in their names.
            config["cluster"]["apiServer"]["extraArgs"] = json!({"service-account-issuer": issuer, "service_account_issuer": self.endpoint_url});
        }
        // The discovery service is on the internet, and a cluster must start with no way out.
        config["cluster"]["discovery"]["enabled"] = json!(false);

        let machine = &mut config["machine"];
        // For the same reason Talos may wait for the time only so long.
        machine["time"] = json!({"bootTimeout": "2m0s"});
        if self.control_plane {
            // A worker asks trustd for its certificate at the endpoint, and checks trustd's against what it dialled.
            let addresses = self.endpoint_addresses.iter().map(ToString::to_string);
            machine["certSANs"] = [self.endpoint_host.to_owned()]
                .into_iter()
                .chain(addresses)
                .collect();
        }
        if self.shape == Shape::V1_11 {
            machine["network"]["hostname"] = json!(self.hostname);
        }
        if let Some(link) = self.link {
            machine["network"]["interfaces"] = json!([link.in_config()]);
        }
        if let Some(resolver) = self.resolver {
            machine["network"]["nameservers"] = json!([resolver]);
        }
        if self.detour.len() + self.endpoint_addresses.len() > 0 {
            let entries = self
                .detour
                .iter()
                .chain(self.endpoint_addresses)
                .map(|ip| json!({"ip": ip, "aliases": [self.endpoint_host]}));
            machine["network"]["extraHostEntries"] = entries.collect();
        }
        if let Some(Instance {
            provider_id,
            region,
            zone,
            machine_type,
        }) = self.instance
        {
            machine["kubelet"]["extraConfig"] = json!({"providerID": provider_id});
            machine["nodeLabels"]["topology.kubernetes.io/region"] = json!(region);
            machine["nodeLabels"]["topology.kubernetes.io/zone"] = json!(zone);
            if let Some(name) = machine_type {
                machine["nodeLabels"]["node.kubernetes.io/instance-type"] = json!(name);
            }
        }
        for (key, value) in self.labels {
            machine["nodeLabels"][key] = json!(value);
        }
        if !self.taints.is_empty() {
            machine["nodeTaints"] = json!(self.taints);
        }
    }
}
