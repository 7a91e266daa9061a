//! Reads a machine config as Talos would, as far as the stand-in acts on it.

use std::net::Ipv4Addr;
use std::sync::Arc;

use postern_talos::yaml::{self, Error, Node};

// The stand-in's own copy, so that a mistake in the product's is not repeated here.
const MACHINE: &str = "type token ca acceptedCAs certSANs controlPlane kubelet pods network disks install files env \
    time sysctls sysfs registries systemDiskEncryption features udev logging kernel seccompProfiles \
    baseRuntimeSpecOverrides nodeLabels nodeAnnotations nodeTaints";
const CLUSTER: &str = "id secret controlPlane clusterName network token aescbcEncryptionSecret \
    secretboxEncryptionSecret ca acceptedCAs aggregatorCA serviceAccount apiServer controllerManager proxy scheduler \
    discovery etcd coreDNS externalCloudProvider extraManifests extraManifestHeaders inlineManifests adminKubeconfig \
    allowSchedulingOnMasters allowSchedulingOnControlPlanes";
/// Accepted, and not acted on.
const OTHER_KINDS: &str = "NetworkDefaultActionConfig ExtensionServiceConfig ExistingVolumeConfig RawVolumeConfig \
    SwapVolumeConfig UserVolumeConfig VolumeConfig ZswapConfig BondConfig BridgeConfig DHCPv4Config DHCPv6Config \
    DummyLinkConfig EthernetConfig KubeSpanEndpointsConfig Layer2VIPConfig LinkConfig LinkAliasConfig ResolverConfig \
    StaticHostConfig TimeSyncConfig VLANConfig WireguardConfig EventSinkConfig KmsgLogConfig OOMConfig \
    WatchdogTimerConfig TrustedRootsConfig RegistryAuthConfig RegistryMirrorConfig RegistryTLSConfig";
/// The fields that Talos up to 1.13 changes only by a reboot.
const READ_AT_BOOT: &str = "type token disks files env systemDiskEncryption udev baseRuntimeSpecOverrides \
    features.rbac features.stableHostname features.apidCheckExtKeyUsage features.diskQuotaSupport";

#[derive(Clone, Debug, Default)]
pub struct Config {
    pub text: String,
    /// Whether the config has the `v1alpha1` document. Without it the machine stays in maintenance mode.
    pub is_full: bool,
    pub nameserver: Option<Ipv4Addr>,
    /// The agent's environment. The agent's service waits until there is one.
    pub agent_environment: Option<Vec<String>>,
    /// A firewall rule lets only loopback reach the API.
    pub api_is_closed: bool,
    pub hostname: Option<String>,
    v1alpha1: Option<Arc<Node>>,
}

impl Config {
    pub fn parse(text: &str) -> Result<Self, Error> {
        let mut config = Self {
            text: text.into(),
            ..Self::default()
        };
        for document in yaml::parse(text)? {
            match document.get("kind").map(Node::text).transpose()? {
                None => {
                    let keys = |section: &str, known: &str| {
                        document
                            .required(section)?
                            .only_keys(&known.split_whitespace().collect::<Vec<_>>())
                    };
                    keys("cluster", CLUSTER)?;
                    let nameservers = keys("machine", MACHINE)?
                        .get("network")
                        .and_then(|network| network.get("nameservers"));
                    let first = nameservers.and_then(|list| list.items().first());
                    config.nameserver = first
                        .map(|address| address.parse("an address"))
                        .transpose()?;
                    config.hostname = config
                        .hostname
                        .or(document.text_at("machine.network.hostname").map(Into::into));
                    (config.is_full, config.v1alpha1) = (true, Some(Arc::new(document)));
                }
                Some("ExtensionServiceConfig")
                    if document.required("name")?.text()? == "postern" =>
                {
                    let lines = document
                        .required("environment")?
                        .items()
                        .iter()
                        .map(|line| line.text().map(str::to_owned));
                    config.agent_environment = Some(lines.collect::<Result<_, _>>()?);
                }
                Some("NetworkRuleConfig") => {
                    let ports = document
                        .required("portSelector")?
                        .required("ports")?
                        .items();
                    config.api_is_closed |= ports
                        .iter()
                        .any(|port| port.parse("a port") == Ok(postern_talos_api::API_PORT))
                        && document.required("ingress")?.items().is_empty();
                }
                Some("HostnameConfig") => {
                    config.hostname = document
                        .text_at("hostname")
                        .map(Into::into)
                        .or(config.hostname);
                }
                Some(kind) if OTHER_KINDS.split_whitespace().any(|known| known == kind) => {}
                Some(other) => {
                    return Err(document.error(format!("{other:?} is not a registered kind")));
                }
            }
        }
        Ok(config)
    }

    pub fn agent_variable(&self, name: &str) -> Option<&str> {
        self.agent_environment
            .iter()
            .flatten()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix('='))
    }

    /// A field of the `v1alpha1` document, like `machine.kubelet.image`.
    pub fn at(&self, path: &str) -> Option<&Node> {
        self.v1alpha1.as_ref()?.at(path)
    }

    /// The text at `path`, or an empty string if the field is absent.
    pub fn text_at(&self, path: &str) -> &str {
        self.at(path)
            .and_then(|node| node.text().ok())
            .unwrap_or_default()
    }

    pub(super) fn items_at(&self, path: &str) -> &[Node] {
        self.at(path).map(Node::items).unwrap_or_default()
    }

    pub(super) fn texts_at(&self, path: &str) -> Vec<String> {
        self.items_at(path)
            .iter()
            .filter_map(|item| item.text().ok().map(Into::into))
            .collect()
    }

    pub(super) fn is_control_plane(&self) -> bool {
        self.text_at("machine.type") == "controlplane"
    }

    /// The host and the port.
    pub(super) fn endpoint(&self) -> (String, u16) {
        let url: http::Uri = self
            .text_at("cluster.controlPlane.endpoint")
            .parse()
            .unwrap_or_default();
        (
            url.host().unwrap_or_default().into(),
            url.port_u16().unwrap_or(443),
        )
    }

    /// Resolves `host` by `extraHostEntries` alone.
    pub(super) fn resolve(&self, host: &str) -> Vec<Ipv4Addr> {
        let has_alias = |entry: &&Node| {
            entry
                .get("aliases")
                .is_some_and(|aliases| aliases.items().iter().any(|alias| alias.text() == Ok(host)))
        };
        let entries = self
            .items_at("machine.network.extraHostEntries")
            .iter()
            .filter(has_alias);
        entries
            .filter_map(|entry| entry.text_at("ip"))
            .chain([host])
            .filter_map(|ip| ip.parse().ok())
            .collect()
    }

    pub(super) fn vip(&self) -> Option<Ipv4Addr> {
        self.items_at("machine.network.interfaces")
            .iter()
            .find_map(|link| link.text_at("vip.ip")?.parse().ok())
    }

    pub(super) fn needs_reboot_for(&self, next: &Self) -> bool {
        READ_AT_BOOT.split_whitespace().any(|field| {
            let written = |config: &Self| {
                config
                    .at(&format!("machine.{field}"))
                    .cloned()
                    .map(|node| yaml::emit(&[node]))
            };
            written(self) != written(next)
        })
    }
}
