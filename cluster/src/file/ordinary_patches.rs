//! Patches of the kinds that people publish for their own clusters, beside what Postern adds to a config.

use postern_talos::Secrets;
use postern_talos::additions::find;
use postern_talos::yaml::{self, Node};

use crate::{Cluster, Included, read_with};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/ordinary-patches");

fn cluster(talos: &str, rest: &str) -> Result<Cluster, String> {
    let file = format!(
        "name: c\ntalos: {talos}\nkubernetes: v1.34.3\nendpoint: https://api.c.internal:6443\n\
         endpointAddresses: [10.0.0.10]\nnetwork: {{nodes: [10.0.0.0/16]}}\npools:\n\
         - {{name: control, role: controlplane}}\n\
         - {{name: workers, role: worker, labels: {{tier: a, node-role.kubernetes.io/worker: ''}}, taints: {{gpu: 'true:NoSchedule'}}}}\n\
         {rest}"
    );
    let mut load = |name: &str| {
        let text = std::fs::read_to_string(format!("{FOLDER}/{name}.yaml")).unwrap();
        Ok(vec![Included {
            name: name.into(),
            text,
        }])
    };
    read_with(&file, &mut load).map_err(|fault| fault.message)
}

/// The value at `path` in the document of `kind`, as YAML.
fn value(cluster: &Cluster, pool: usize, kind: Option<&str>, path: &str) -> Option<String> {
    let config = cluster
        .example_documents(&cluster.pools[pool], None, &Secrets::stand_in(), None)
        .unwrap();
    let node: &Node = find(&config, kind)?.at(path)?;
    Some(
        yaml::emit(std::slice::from_ref(node))
            .trim_end()
            .replace('"', ""),
    )
}

#[test]
fn what_postern_adds_stays_or_moves_into_the_document_that_a_patch_brings() {
    let [time, resolver, proxy] = ["TimeSyncConfig", "ResolverConfig", "KubeProxyConfig"].map(Some);
    for (talos, patches, kind, path, expected) in [
        (
            "v1.12.6",
            "time-sync-document",
            time,
            "bootTimeout",
            Some("2m0s"),
        ),
        (
            "v1.12.6",
            "time-sync-document",
            time,
            "ntp.servers",
            Some("- 10.20.0.123"),
        ),
        ("v1.12.6", "time-sync-document", None, "machine.time", None),
        (
            "v1.12.6",
            "resolver-search-domains",
            resolver,
            "nameservers",
            Some("- address: 198.18.0.1"),
        ),
        (
            "v1.12.6",
            "resolver-search-domains",
            None,
            "machine.network.nameservers",
            None,
        ),
        (
            "v1.11.6",
            "json-add-whole-network",
            None,
            "machine.network.nameservers",
            Some("- 198.18.0.1"),
        ),
        (
            "v1.11.6",
            "json-add-whole-network",
            None,
            "machine.network.hostname",
            Some("control-000000000000"),
        ),
        (
            "v1.12.6",
            "comments-only",
            None,
            "machine.time.servers",
            Some("- time.cloudflare.com"),
        ),
        (
            "v1.11.6",
            "json-replace-unset-field",
            None,
            "cluster.network.cni.name",
            Some("none"),
        ),
        (
            "v1.12.6",
            "flow-list-at-key-indent",
            None,
            "machine.certSANs",
            Some("- api.c.internal\n- 10.0.0.10\n- alpha.example.com\n- beta.example.com"),
        ),
        (
            "v1.12.6",
            "delete-unset-fields",
            None,
            "machine.registries.config",
            None,
        ),
        (
            "v1.12.6",
            "zero-duration",
            None,
            "machine.time.bootTimeout",
            Some("2m0s"),
        ),
        (
            "v1.13.0",
            "extra-args-scalar, extra-args-list",
            None,
            "cluster.apiServer.extraArgs.service-account-issuer",
            Some("- https://b.example.com\n- https://c.example.com"),
        ),
        (
            "v1.14.0",
            "kube-proxy-document",
            None,
            "cluster.proxy",
            None,
        ),
        (
            "v1.14.0",
            "kube-proxy-document",
            proxy,
            "enabled",
            Some("false"),
        ),
    ] {
        let cluster = cluster(talos, &format!("patches: [{patches}]")).unwrap();
        assert_eq!(
            value(&cluster, 0, kind, path).as_deref(),
            expected,
            "{patches}: {path}"
        );
    }
    cluster("v1.12.6", "manifests: [manifest-key-twice]").unwrap();
}

#[test]
fn a_patch_that_clashes_with_postern_is_refused_with_the_reason() {
    for (patch, reason) in [
        ("hostname-auto", "Postern names each node, so that"),
        ("kubespan", "discovery, which Postern turns off so that"),
        (
            "stock-installer",
            "has no agent, so a node that installs it is cut off; set `installImage`",
        ),
        (
            "{apiVersion: v1alpha1, kind: KubeNetworkConfig}",
            "patch `cluster.network` instead",
        ),
    ] {
        let refusal = cluster("v1.14.0", &format!("patches: [{patch}]")).unwrap_err();
        assert!(refusal.contains(reason), "{refusal}");
    }
}

#[test]
fn an_addition_goes_only_if_a_patch_deletes_it_by_name() {
    for (patch, path, expected) in [
        (
            "{machine: {network: {nameservers: {$patch: delete}}}}",
            "machine.network.nameservers",
            None,
        ),
        (
            "[{op: remove, path: /machine/network/nameservers}]",
            "machine.network.nameservers",
            None,
        ),
        (
            "{machine: {network: {$patch: delete}}}",
            "machine.network.nameservers",
            Some("- 198.18.0.1"),
        ),
        (
            "[{op: add, path: /machine/nodeLabels, value: {b: c}}]",
            "machine.nodeLabels",
            Some("b: c\ntier: a"),
        ),
    ] {
        let cluster = cluster("v1.11.6", &format!("patches: [{patch}]")).unwrap();
        assert_eq!(
            value(&cluster, 1, None, path).as_deref(),
            expected,
            "{patch}"
        );
    }
}

#[test]
fn a_kubelets_own_document_takes_over_the_whole_section_and_a_control_plane_keeps_its_role() {
    let cluster = cluster(
        "v1.14.0",
        "patches: [{apiVersion: v1alpha1, kind: KubeletConfig}]",
    )
    .unwrap();
    let [kubelet, node] = ["KubeletConfig", "KubeNodeConfig"].map(Some);
    for pool in [0, 1] {
        assert_eq!(value(&cluster, pool, None, "machine.kubelet"), None);
        assert_eq!(value(&cluster, pool, None, "machine.nodeLabels"), None);
        assert_eq!(
            value(&cluster, pool, node, "nodeIP.validSubnets").unwrap(),
            "- 10.0.0.0/16"
        );
        assert_eq!(
            value(&cluster, pool, kubelet, "image").unwrap(),
            "ghcr.io/siderolabs/kubelet:v1.34.3"
        );
    }
    assert_eq!(
        value(&cluster, 0, node, "taints").unwrap(),
        "node-role.kubernetes.io/control-plane: NoSchedule"
    );
    assert!(
        value(&cluster, 1, kubelet, "config.registerWithTaints")
            .unwrap()
            .contains("key: gpu")
    );
}

#[test]
fn a_workers_config_holds_nothing_that_its_kubelet_may_not_set() {
    let cluster = cluster(
        "v1.12.6",
        "patches: [{machine: {nodeTaints: {b: NoExecute}}}]",
    )
    .unwrap();
    assert_eq!(
        value(&cluster, 1, None, "machine.nodeLabels").unwrap(),
        "tier: a"
    );
    assert_eq!(
        value(&cluster, 1, None, "machine.nodeTaints").unwrap(),
        "{}"
    );
    let marks = cluster.marks(&cluster.pools[1], None, None).unwrap();
    assert_eq!(
        Vec::from_iter(marks.labels.keys()),
        ["node-role.kubernetes.io/worker"]
    );
    assert_eq!(
        Vec::from_iter(marks.taints.values()),
        ["NoExecute", "true:NoSchedule"]
    );
    assert_eq!(
        value(&cluster, 0, None, "machine.nodeTaints").unwrap(),
        "b: NoExecute"
    );
}

#[test]
fn no_pod_has_an_address_in_the_ranges_of_nodes() {
    let mut cluster = cluster("v1.12.6", "").unwrap();
    cluster.network.nodes = vec!["10.244.0.0/14".parse().unwrap()];
    assert_eq!(
        format!("{:?}", cluster.node_ranges()),
        "[10.245.0.0/16, 10.246.0.0/15]"
    );
}

#[test]
fn talosctls_own_label_goes_with_its_parent_and_a_new_talos_keeps_its_authenticated_time() {
    let cluster = cluster(
        "v1.14.0",
        "patches: [[{op: remove, path: /machine/nodeLabels}]]",
    )
    .unwrap();
    assert_eq!(value(&cluster, 0, None, "machine.nodeLabels"), None);
    assert_eq!(value(&cluster, 0, None, "machine.time"), None);
    assert_eq!(
        value(&cluster, 0, Some("TimeSyncConfig"), "ntp").unwrap(),
        "useNTS: true\nservers:\n  - time.cloudflare.com"
    );
}

#[test]
fn a_worker_gets_nothing_that_talos_takes_only_from_a_control_plane() {
    let patches = "patches: [{cluster: {allowSchedulingOnControlPlanes: true}}, \
                   {apiVersion: v1alpha1, kind: KubeCredentialProviderConfig}, {apiVersion: v1alpha1, kind: KubeCoreDNSConfig}]";
    let cluster = cluster("v1.14.0", patches).unwrap();
    for (kind, path) in [
        (None, "cluster.allowSchedulingOnControlPlanes"),
        (None, "machine.kubelet"),
        (Some("KubeCoreDNSConfig"), "kind"),
    ] {
        assert_eq!(value(&cluster, 1, kind, path), None, "{path}");
    }
}

#[test]
fn every_registry_is_pulled_through_the_gateway_unless_a_patch_says_how_to_reach_it() {
    let mirrors = |rest: &str| {
        let found = value(
            &cluster("v1.12.6", rest).unwrap(),
            1,
            None,
            "machine.registries.mirrors",
        );
        found.map(|text| Vec::from_iter(text.split_whitespace()).join(" "))
    };
    let gateways = "*: endpoints: - http://198.18.0.1:5000 skipFallback: true";
    assert_eq!(mirrors("").unwrap(), gateways);
    assert_eq!(
        mirrors("patches: [{apiVersion: v1alpha1, kind: RegistryTLSConfig, name: r.internal}]")
            .unwrap(),
        format!("{gateways} r.internal: endpoints: - https://r.internal skipFallback: true")
    );
    assert_eq!(
        mirrors("patches: [{apiVersion: v1alpha1, kind: RegistryMirrorConfig, name: '*'}]"),
        None
    );
    assert_eq!(mirrors("egress: {mode: bypass}"), None);
}
