//! Patches that Talos would refuse, or that would cut a node off, because of what Postern itself puts into a config.

use postern_talos::additions::{ISSUER_FIELD, find};
use postern_talos::yaml::Node;

use crate::warnings::is_stock_installer;

/// The documents of Talos 1.14 that cannot stand beside the `v1alpha1` section which Postern writes.
const OLDER_FIELDS: [(&str, &str); 7] = [
    ("KubeAPIServerConfig", "cluster.apiServer"),
    (
        "KubeAdmissionControlConfig",
        "cluster.apiServer.admissionControl",
    ),
    ("KubeAuditPolicyConfig", "cluster.apiServer.auditPolicy"),
    (
        "KubeAuthorizerConfig",
        "cluster.apiServer.authorizationConfig",
    ),
    ("KubeFlannelCNIConfig", "cluster.network.cni"),
    ("KubeNetworkConfig", "cluster.network"),
    ("UnattendedInstallConfig", "machine.install"),
];

/// Says what is wrong with a patched config. `installer` is the image that it had before any patch, and `issuer`
/// that of workload identity.
pub fn check(config: &[Node], installer: Option<&str>, issuer: Option<&str>) -> Result<(), String> {
    let field = |kind: Option<&str>, path: &str| find(config, kind)?.at(path);
    let text = |kind, path| field(kind, path)?.text().ok();
    let is_on = |kind, path| field(kind, path).is_some_and(|it| it.boolean() == Ok(true));

    let naming = Some("HostnameConfig");
    if text(naming, "hostname").is_some() && text(naming, "auto").is_some_and(|it| it != "off") {
        return Err(
            "Postern names each node, so that it can find the node's etcd member and its Node; \
                    take `auto` out of the HostnameConfig"
                .into(),
        );
    }
    let has_kubespan =
        is_on(None, "machine.network.kubespan.enabled") || is_on(Some("KubeSpanConfig"), "enabled");
    let has_discovery = is_on(None, "cluster.discovery.enabled")
        || find(config, Some("DiscoveryServiceConfig")).is_some();
    if has_kubespan && !has_discovery {
        return Err("KubeSpan needs discovery, which Postern turns off so that a cluster starts with no way out; \
                    leave KubeSpan off, or set `cluster.discovery.enabled` and allow the discovery service"
            .into());
    }
    if let Some(image) = text(None, "machine.install.image")
        && Some(image) != installer
        && is_stock_installer(image)
    {
        return Err(format!(
            "the installer {image} has no agent, so a node that installs it is cut off; \
             set `installImage` to one from `postern image build installer`"
        ));
    }
    if issuer.is_some()
        && text(None, "machine.type") == Some("controlplane")
        && text(None, ISSUER_FIELD) != issuer
    {
        return Err("`workloadIdentity` sets the API server's `service-account-issuer`; take one of the two out".into());
    }
    match OLDER_FIELDS
        .iter()
        .find(|(kind, _)| find(config, Some(kind)).is_some())
    {
        Some((kind, field)) => Err(format!(
            "Talos refuses a {kind} beside the `v1alpha1` document that Postern writes; patch `{field}` instead"
        )),
        None => Ok(()),
    }
}
