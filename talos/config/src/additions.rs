//! What Postern adds to a config must outlive the user's patches, and must fit the documents that those bring.

use crate::Version;
use serde_json::json;

use crate::patch::{Patch, canonical};
use crate::yaml::{Error, Node, Value};

pub const ISSUER_FIELD: &str = "cluster.apiServer.extraArgs.service-account-issuer";
const FIELDS: [&str; 12] = [
    ISSUER_FIELD,
    "cluster.apiServer.extraArgs.service_account_issuer",
    "cluster.etcd.advertisedSubnets",
    "machine.certSANs",
    "machine.kubelet.extraConfig.providerID",
    "machine.kubelet.nodeIP.validSubnets",
    "machine.network.extraHostEntries",
    "machine.network.hostname",
    "machine.network.interfaces",
    "machine.network.nameservers",
    "machine.time.bootTimeout",
    "cluster.inlineManifests",
];
/// Maps in which each key is an addition of its own.
const MAPS: [&str; 2] = ["machine.nodeLabels", "machine.nodeTaints"];
/// Lists that need Postern's items beside whatever a patch puts there.
const SHARED_LISTS: [&str; 2] = ["certSANs", "extraHostEntries"];

/// Newer Talos has a document for these fields of `v1alpha1`, and refuses a config that has both.
/// Each row is a kind, the old field, and its name in the document. A field with no name there is dropped.
#[rustfmt::skip]
const MOVES: [(&str, &str, Option<&str>); 19] = [
    ("DiscoveryServiceConfig", "cluster.discovery", None),
    ("KubeControllerManagerConfig", "cluster.controllerManager.image", Some("image")),
    ("KubeNodeConfig", "machine.kubelet.nodeIP", Some("nodeIP")),
    ("KubeNodeConfig", "machine.nodeAnnotations", Some("annotations")),
    ("KubeNodeConfig", "machine.nodeLabels", Some("labels")),
    ("KubeNodeConfig", "machine.nodeTaints", Some("taints")),
    ("KubePrismConfig", "machine.features.kubePrism.enabled", None),
    ("KubePrismConfig", "machine.features.kubePrism.port", Some("port")),
    ("KubeProxyConfig", "cluster.proxy.image", Some("image")),
    ("KubeSchedulerConfig", "cluster.scheduler.image", Some("image")),
    ("KubeletConfig", "machine.kubelet.defaultRuntimeSeccompProfileEnabled", Some("defaultRuntimeSeccompProfileEnabled")),
    ("KubeletConfig", "machine.kubelet.disableManifestsDirectory", None),
    ("KubeletConfig", "machine.kubelet.extraArgs", Some("extraArgs")),
    ("KubeletConfig", "machine.kubelet.extraConfig", Some("config")),
    ("KubeletConfig", "machine.kubelet.image", Some("image")),
    ("ResolverConfig", "machine.network.disableSearchDomain", Some("searchDomains.disableDefault")),
    ("ResolverConfig", "machine.network.searchDomains", Some("searchDomains.domains")),
    ("TimeSyncConfig", "machine.time.bootTimeout", Some("bootTimeout")),
    ("TimeSyncConfig", "machine.time.servers", Some("ntp.servers")),
];

/// Documents that only a control plane acts on. A patch for the whole cluster brings them to workers too.
const FOR_CONTROL_PLANES: [&str; 6] = [
    "KubeAuthenticationConfig",
    "KubeControllerManagerConfig",
    "KubeCoreDNSConfig",
    "KubeProxyConfig",
    "KubeSchedulerConfig",
    "KubeTalosAPIAccessConfig",
];
const CONTROL_PLANE_ROLE: &str = "node-role.kubernetes.io/control-plane";
/// talosctl writes this label, so it is no addition of Postern's.
const STOCK_LABEL: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
/// Talos's own default, which the `talos` preset allows.
const TIME_SERVER: &str = "time.cloudflare.com";

/// A config while it is being patched.
pub struct Patched {
    pub documents: Vec<Node>,
    /// The path and the first value of each addition that no patch has deleted by name.
    additions: Vec<(Vec<String>, Node)>,
    /// The gateway's address inside the tunnel, unless the node has no tunnel.
    pub(crate) gateway: Option<String>,
}

impl Patched {
    pub fn new(base: Vec<Node>) -> Self {
        let main = find(&base, None);
        let keys = |path: &str| path.split('.').map(str::to_owned).collect::<Vec<_>>();
        let mut additions: Vec<_> = FIELDS
            .iter()
            .filter_map(|path| Some((keys(path), main?.at(path)?.clone())))
            .collect();
        for path in MAPS {
            let entries = main.and_then(|main| main.at(path)?.entries().ok());
            let entries = entries.unwrap_or_default().iter();
            for entry in entries.filter(|entry| entry.key != STOCK_LABEL) {
                let path = [keys(path), vec![entry.key.clone()]].concat();
                additions.push((path, entry.node.clone()));
            }
        }
        let resolver = main.and_then(|main| {
            main.at("machine.network.nameservers")?
                .items()
                .first()?
                .text()
                .ok()
        });
        Self {
            gateway: resolver.map(Into::into),
            documents: base,
            additions,
        }
    }

    /// Lets a patch that replaces `machine.network` take the host name away.
    pub fn let_the_name_go(&mut self) {
        self.additions
            .retain(|(path, _)| path[..] != ["machine", "network", "hostname"]);
    }

    /// Applies a patch. An addition that goes only because the patch replaces its parent is put back.
    pub fn apply(&mut self, patch: Patch<'_>) -> Result<(), Error> {
        patch.apply_guarded(&mut self.documents)?;
        self.additions.retain(|(path, _)| !patch.deletes(path));
        let Some(main) = find_mut(&mut self.documents, None) else {
            return Ok(());
        };
        for (path, ours) in &self.additions {
            let is_shared = path
                .last()
                .is_some_and(|key| SHARED_LISTS.contains(&&**key));
            let Some(place) = main.place_mut(path) else {
                continue;
            };
            if place.is_null() {
                *place = ours.clone();
            } else if is_shared && let Value::List(items) = &mut place.value {
                let present: Vec<String> = items.iter().map(canonical).collect();
                let is_missing = |item: &&Node| !present.contains(&canonical(item));
                items.extend(ours.items().iter().filter(is_missing).cloned());
            }
        }
        Ok(())
    }

    /// Names a time server, unless a patch has. Talos would otherwise take one that no rule allows.
    ///
    /// `platforms` is a source that the machine's cloud offers with no way out.
    pub fn pin_time_server(&mut self, talos: &Version, platforms: Option<&str>) {
        let chooses = |document: &Node| {
            let keys: &[&str] = match document.text_at("kind") {
                None => &["machine.time.servers", "machine.time.disabled"],
                Some("TimeSyncConfig") => &["ntp.servers", "ptp", "enabled"],
                Some(_) => &[],
            };
            keys.iter().any(|path| document.at(path).is_some())
        };
        if self.documents.iter().any(chooses) {
            return;
        }
        if let Some(main) = find_mut(&mut self.documents, None) {
            main.fill(
                "machine.time.servers",
                json!([platforms.unwrap_or(TIME_SERVER)]).into(),
            );
        }
        // From 1.14 Talos authenticates its default server, but one that a config names only if that says so.
        if talos.minor >= 14 && platforms.is_none() {
            ensure(&mut self.documents, "TimeSyncConfig").fill("ntp.useNTS", json!(true).into());
        }
    }

    /// Moves each field of `v1alpha1` that one of the other documents has taken over into that document.
    pub fn move_into_documents(&mut self) {
        let config = &mut self.documents;
        let is_control_plane = find(config, None).and_then(|main| main.text_at("machine.type"))
            == Some("controlplane");
        if !is_control_plane {
            config
                .retain(|it| !FOR_CONTROL_PLANES.contains(&it.text_at("kind").unwrap_or_default()));
        }
        // With either of these, `machine.kubelet` must go whole, and its `nodeIP` belongs in a `KubeNodeConfig`.
        if ["KubeletConfig", "KubeCredentialProviderConfig"]
            .iter()
            .any(|kind| find(config, Some(kind)).is_some())
        {
            ensure(config, "KubeletConfig");
            ensure(config, "KubeNodeConfig");
        }
        if find(config, Some("KubeNodeConfig")).is_some() {
            spell_out_the_role(config, is_control_plane);
        }
        for (kind, from, to) in MOVES {
            move_field(config, kind, from, to);
        }
        if find(config, Some("ResolverConfig")).is_some_and(|it| it.get("hostDNS").is_some()) {
            move_field(
                config,
                "ResolverConfig",
                "machine.features.hostDNS",
                Some("hostDNS"),
            );
        }
        move_nameservers(config);
    }
}

/// The document of this kind, or with no kind the `v1alpha1` document.
pub fn find<'a>(config: &'a [Node], kind: Option<&str>) -> Option<&'a Node> {
    config.iter().find(|it| it.text_at("kind") == kind)
}

pub(crate) fn find_mut<'a>(config: &'a mut [Node], kind: Option<&str>) -> Option<&'a mut Node> {
    config.iter_mut().find(|it| it.text_at("kind") == kind)
}

/// The document of this kind, which is added if there is none.
fn ensure<'a>(config: &'a mut Vec<Node>, kind: &str) -> &'a mut Node {
    let place = config
        .iter()
        .position(|it| it.text_at("kind") == Some(kind));
    let place = place.unwrap_or_else(|| {
        config.push(json!({"apiVersion": "v1alpha1", "kind": kind}).into());
        config.len() - 1
    });
    &mut config[place]
}

/// What the document already says wins.
fn move_field(config: &mut [Node], kind: &str, from: &str, to: Option<&str>) -> Option<()> {
    find(config, Some(kind))?;
    let value = find_mut(config, None)?.take(from)?;
    find_mut(config, Some(kind))?.fill(to?, value);
    Some(())
}

/// The gateway's resolver stays first, as it does when a patch adds to the old field.
fn move_nameservers(config: &mut [Node]) -> Option<()> {
    find(config, Some("ResolverConfig"))?;
    let old = find_mut(config, None)?.take("machine.network.nameservers")?;
    let as_item = |address: &Node| Some(Node::from(json!({"address": address.text().ok()?})));
    let mut items: Vec<Node> = old.items().iter().filter_map(as_item).collect();
    let resolver = find_mut(config, Some("ResolverConfig"))?;
    items.extend(
        resolver
            .take("nameservers")
            .iter()
            .flat_map(Node::items)
            .cloned(),
    );
    let value = Value::List(items);
    resolver.fill("nameservers", Node { value, line: 0 });
    Some(())
}

/// `v1alpha1` implies a control plane's label and taint. A `KubeNodeConfig` must name them.
fn spell_out_the_role(config: &mut [Node], is_control_plane: bool) -> Option<()> {
    let main = find_mut(config, None)?;
    let switches = [
        "cluster.allowSchedulingOnControlPlanes",
        "cluster.allowSchedulingOnMasters",
    ];
    let allows_pods = switches
        .map(|path| main.take(path))
        .iter()
        .flatten()
        .any(|switch| switch.boolean() == Ok(true));
    if !is_control_plane {
        return None;
    }
    main.fill("machine.nodeLabels", json!({CONTROL_PLANE_ROLE: ""}).into());
    if !allows_pods {
        main.fill(
            "machine.nodeTaints",
            json!({CONTROL_PLANE_ROLE: "NoSchedule"}).into(),
        );
    }
    Some(())
}
