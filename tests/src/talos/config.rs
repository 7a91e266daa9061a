//! Reads a machine config as Talos would, as far as the stand-in acts on it.

use std::net::Ipv4Addr;

use postern_talos::yaml::{self, Error, Node};

// The stand-in's own copy, so that a mistake in the product's is not repeated here.
const MACHINE: &str = "type token ca acceptedCAs certSANs controlPlane kubelet pods network disks install files env \
    time sysctls sysfs registries systemDiskEncryption features udev logging kernel seccompProfiles \
    baseRuntimeSpecOverrides nodeLabels nodeAnnotations nodeTaints";
const CLUSTER: &str = "id secret controlPlane clusterName network token aescbcEncryptionSecret \
    secretboxEncryptionSecret ca acceptedCAs aggregatorCA serviceAccount apiServer controllerManager proxy scheduler \
    discovery etcd coreDNS externalCloudProvider extraManifests extraManifestHeaders inlineManifests adminKubeconfig \
    allowSchedulingOnMasters allowSchedulingOnControlPlanes";

#[derive(Clone, Debug, Default)]
pub struct Config {
    pub text: String,
    /// It has the `v1alpha1` document. Otherwise the machine stays in maintenance.
    pub is_full: bool,
    pub nameserver: Option<Ipv4Addr>,
    /// Without one the agent's service waits.
    pub agent_environment: Option<Vec<String>>,
    /// A firewall rule lets only loopback reach the API.
    pub api_is_closed: bool,
}

impl Config {
    pub fn parse(text: &str) -> Result<Self, Error> {
        let mut config = Self { text: text.into(), ..Self::default() };
        for document in yaml::parse(text)? {
            match document.get("kind").map(Node::text).transpose()? {
                None => {
                    let keys = |section: &str, known: &str| {
                        document.required(section)?.only_keys(&known.split_whitespace().collect::<Vec<_>>())
                    };
                    keys("cluster", CLUSTER)?;
                    let nameservers =
                        keys("machine", MACHINE)?.get("network").and_then(|network| network.get("nameservers"));
                    config.nameserver = nameservers.map(|list| list.items()[0].parse("an address")).transpose()?;
                    config.is_full = true;
                }
                Some("ExtensionServiceConfig") if document.required("name")?.text()? == "postern" => {
                    let lines =
                        document.required("environment")?.items().iter().map(|line| line.text().map(str::to_owned));
                    config.agent_environment = Some(lines.collect::<Result<_, _>>()?);
                }
                Some("NetworkRuleConfig") => {
                    let port: u16 = document.required("portSelector")?.required("ports")?.items()[0].parse("a port")?;
                    config.api_is_closed |=
                        port == postern_talos::API_PORT && document.required("ingress")?.items().is_empty();
                }
                Some("HostnameConfig" | "NetworkDefaultActionConfig") => {}
                Some(other) => return Err(document.error(format!("{other:?} is not a registered kind"))),
            }
        }
        Ok(config)
    }

    pub fn agent_variable(&self, name: &str) -> Option<&str> {
        self.agent_environment.iter().flatten().find_map(|line| line.strip_prefix(name)?.strip_prefix('='))
    }
}
