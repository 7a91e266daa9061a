//! What is valid in a cluster file, and yet will probably not work.

use std::collections::BTreeSet;

use postern_cloud::Provider;
use postern_os::clock::now;
use postern_policy::{Fact, MIRROR_PORT, Mode, Policy, PullVerdict, Registry, Repository, Source};
use postern_talos::Secrets;
use postern_talos::yaml::{self, Node, Value};

use crate::machine::EXAMPLE_RESOLVER;
use crate::{Cluster, Role, Talos};

impl Cluster {
    pub fn warnings(&self) -> Vec<String> {
        let Some(talos) = &self.talos else {
            return Vec::new();
        };
        let mut warnings = Vec::new();
        for pool in self.pools.iter().filter(|_| !talos.has_own_installer()) {
            if pool.install_disk.is_some()
                || pool.nodes.iter().any(|node| node.install_disk.is_some())
            {
                let name = &pool.name;
                warnings.push(format!(
                    "pool {name} installs to disk with no `installImage` of its own; a stock image has no agent"
                ));
            }
        }
        let control_planes = || {
            self.pools
                .iter()
                .filter(|pool| pool.role == Role::ControlPlane)
        };
        let count: usize = control_planes().map(|pool| pool.nodes.len()).sum();
        if count == 2 && control_planes().all(|pool| pool.group.is_none()) {
            warnings.push(
                "with two control planes etcd stops whenever either does; have one or three".into(),
            );
        }
        let has_tunnel = self.egress.mode != Mode::Bypass;
        let guards_metadata = self.provider() != Provider::Aws;
        if has_tunnel || guards_metadata {
            // The manifests are read from the config, since a patch can add manifests and mirrors too.
            let pool = control_planes()
                .next()
                .or(self.machines().next().map(|(pool, _)| pool));
            let config = pool.and_then(|pool| {
                self.example_documents(pool, None, &Secrets::stand_in(), None)
                    .ok()
            });
            let config = config.unwrap_or_default();
            let manifests = config
                .iter()
                .filter_map(|document| document.at("cluster.inlineManifests"));
            let texts = manifests
                .flat_map(Node::items)
                .filter_map(|manifest| manifest.text_at("contents"));
            let objects: Vec<Node> = texts.flat_map(yaml::parse_manifest).flatten().collect();
            if has_tunnel {
                warnings.extend(self.denied_images(talos, &config, &objects));
            }
            warnings.extend(
                objects
                    .iter()
                    .flat_map(|object| cilium(object, has_tunnel, guards_metadata)),
            );
        }
        warnings
    }

    fn denied_images(&self, talos: &Talos, config: &[Node], objects: &[Node]) -> Vec<String> {
        let mut images: Vec<&str> = talos.install_image.as_deref().into_iter().collect();
        objects
            .iter()
            .for_each(|object| find_images(object, &mut images));
        let policy = Policy::new(self.policy(), now());
        let from_some_node = Source {
            pool: Fact::Any,
            ..Source::default()
        };
        let unreachable = own_endpoints(config).filter(|registry| {
            Repository::of_image(&format!("{registry}/any"))
                .is_ok_and(|any| !policy.has_way_to_registry(&any, from_some_node))
        });
        let unreachable = unreachable.map(|registry| {
            format!("a patch has nodes pull from {registry} themselves, and no rule allows that; add a host rule or its preset, or move its login to `egress.images`")
        });
        let warning = |image: &str| {
            let repository = Repository::of_image(image)
                .ok()
                .filter(|it| !has_own_mirror(&it.registry, config))?;
            (policy.judge_pull(&repository, from_some_node) == PullVerdict::Denied).then(|| {
                format!("no rule covers the image {image}; add {repository} to `egress.images`")
            })
        };
        BTreeSet::from_iter(images)
            .into_iter()
            .filter_map(warning)
            .chain(unreachable)
            .collect()
    }
}

impl Talos {
    /// Whether `installImage` can hold the agent. Neither Talos's own image nor its Image Factory's does.
    pub fn has_own_installer(&self) -> bool {
        self.install_image
            .as_deref()
            .is_some_and(|image| !is_stock_installer(image))
    }
}

pub(crate) fn is_stock_installer(image: &str) -> bool {
    ["ghcr.io/siderolabs/", "factory.talos.dev/"]
        .iter()
        .any(|prefix| image.starts_with(prefix))
}

fn find_images<'a>(node: &'a Node, images: &mut Vec<&'a str>) {
    match &node.value {
        Value::Map(entries) => {
            for entry in entries {
                match entry.key.as_str() {
                    "containers" | "initContainers" => images.extend(
                        entry
                            .node
                            .items()
                            .iter()
                            .filter_map(|container| container.text_at("image")),
                    ),
                    _ => find_images(&entry.node, images),
                }
            }
        }
        Value::List(items) => items.iter().for_each(|item| find_images(item, images)),
        Value::Scalar { .. } => {}
    }
}

/// The registries whose mirror is the registry itself, as it is for one with a login or TLS settings.
fn own_endpoints(config: &[Node]) -> impl Iterator<Item = &str> {
    let mirrors = config
        .iter()
        .filter_map(|document| document.at("machine.registries.mirrors")?.entries().ok());
    mirrors.flatten().filter_map(|entry| {
        let endpoint = entry.node.get("endpoints")?.items().first()?.text().ok()?;
        let server: Registry = endpoint.strip_prefix("https://")?.parse().ok()?;
        (server == entry.key.parse().ok()?).then_some(entry.key.as_str())
    })
}

/// Whether the config sends pulls from `registry` anywhere but to the gateway.
fn has_own_mirror(registry: &Registry, config: &[Node]) -> bool {
    let name = registry.to_string();
    let gateways = format!("http://{EXAMPLE_RESOLVER}:{MIRROR_PORT}");
    let is_own = |mirror: &Node| {
        mirror
            .get("endpoints")
            .is_some_and(|all| all.items().iter().any(|it| it.text() != Ok(&gateways)))
    };
    config.iter().any(|document| {
        [&name, "*"]
            .into_iter()
            .any(|name| match document.text_at("kind") {
                Some(kind) => {
                    kind == "RegistryMirrorConfig" && document.text_at("name") == Some(name)
                }
                None => document
                    .at("machine.registries.mirrors")
                    .and_then(|mirrors| mirrors.get(name))
                    .is_some_and(is_own),
            })
    })
}

/// What is wrong with Cilium's settings, if `object` is Cilium's ConfigMap.
fn cilium(object: &Node, has_tunnel: bool, guards_metadata: bool) -> Vec<String> {
    if (object.text_at("kind"), object.text_at("metadata.name"))
        != (Some("ConfigMap"), Some("cilium-config"))
    {
        return Vec::new();
    }
    let setting = |key: &str| {
        object
            .get("data")
            .and_then(|data| data.text_at(key))
            .unwrap_or_default()
    };
    let bypasses = setting("enable-bpf-masquerade") == "true"
        && setting("enable-host-legacy-routing") != "true";
    let takes_mtu = setting("devices").is_empty() && ["", "0"].contains(&setting("mtu"));
    let faults = [
        (
            bypasses && guards_metadata,
            "let pods reach the metadata service, and prove themselves as the node; set `bpf.hostLegacyRouting: true`",
        ),
        (
            bypasses && has_tunnel,
            "route pods past netfilter, and so past the tunnel's masquerade; set `bpf.hostLegacyRouting: true`",
        ),
        (
            takes_mtu && has_tunnel,
            "take the tunnel for one of the node's links, and its MTU for all pods; set `devices`",
        ),
    ];
    faults
        .iter()
        .filter(|(is_so, _)| *is_so)
        .map(|(_, what)| format!("Cilium may {what} in its Helm values"))
        .collect()
}

#[cfg(test)]
mod tests {
    use crate::{Included, read_with};

    fn warnings(settings: &str, manifest: &str) -> String {
        let file = format!(
            "{{name: c, talos: v1.12.6, kubernetes: v1.34.3, endpoint: 'https://10.0.0.1', manifests: [m.yaml],
              network: {{nodes: [10.0.0.0/16]}}, pools: [{{name: p, role: controlplane}}], {settings}}}"
        );
        let cluster = read_with(&file, &mut |name| {
            Ok(vec![Included {
                name: name.into(),
                text: manifest.into(),
            }])
        });
        cluster.unwrap().warnings().join("\n")
    }

    #[test]
    fn an_image_is_warned_of_unless_its_registry_is_allowed_mirrored_or_near() {
        let pod = |image: &str| {
            format!(
                "{{apiVersion: v1, kind: Pod, spec: {{initContainers: [{{image: '{image}'}}]}}}}"
            )
        };
        let mirror = "patches: [{machine: {registries: {mirrors: {quay.io: {endpoints: ['http://10.0.0.9']}}}}}]";
        let login = "patches: [{machine: {registries: {config: {ghcr.io: {auth: {username: a, password: b}}}}}}]";
        for (settings, image, expected) in [
            (
                "",
                "quay.io/a/b:1",
                "no rule covers the image quay.io/a/b:1; add quay.io/a/b to `egress.images`",
            ),
            (
                "",
                "busybox",
                "no rule covers the image busybox; add docker.io/library/busybox to `egress.images`",
            ),
            (
                "installImage: 'r.example.com:5000/i'",
                "ghcr.io/a",
                "no rule covers the image ghcr.io/a; add ghcr.io/a to `egress.images`",
            ),
            ("egress: {images: [quay.io/a/*]}", "quay.io/a/b:1", ""),
            ("egress: {presets: [docker.io]}", "library/busybox", ""),
            ("egress: {mode: observe}", "quay.io/a", ""),
            (mirror, "quay.io/a", ""),
            ("", "10.0.0.9:5000/a", ""),
            ("", "10.96.0.9:5000/a", ""),
            ("", "localhost:5000/a", ""),
            (
                login,
                "ghcr.io/a",
                "a patch has nodes pull from ghcr.io themselves, and no rule allows that; add a host rule or its preset, or move its login to `egress.images`",
            ),
            (
                &format!("{login}, egress: {{presets: ghcr.io}}"),
                "ghcr.io/a",
                "",
            ),
        ] {
            assert_eq!(warnings(settings, &pod(image)), expected);
        }
    }

    #[test]
    fn cilium_is_warned_of_where_it_would_pass_the_metadata_guard_even_with_no_tunnel() {
        let manifest = "{apiVersion: v1, kind: ConfigMap, metadata: {name: cilium-config}, data: {enable-bpf-masquerade: 'true'}}";
        let on = |cloud: &str| warnings(&format!("{cloud}, egress: {{mode: bypass}}"), manifest);
        assert!(
            on("gcp: {project: acme-prod, region: europe-west1}")
                .contains("reach the metadata service")
        );
        assert_eq!(on("aws: {account: '123456789012', region: eu-west-1}"), "");
    }

    #[test]
    fn cilium_is_warned_of_where_it_would_skip_the_masquerade_or_take_the_tunnels_mtu() {
        let with = |data: &str| {
            warnings(
                "",
                &format!(
                    "{{apiVersion: v1, kind: ConfigMap, metadata: {{name: cilium-config}}, data: {{{data}}}}}"
                ),
            )
        };
        assert!(with("").contains("set `devices`"));
        assert!(
            with("devices: eth+, enable-bpf-masquerade: 'true'").contains("bpf.hostLegacyRouting")
        );
        assert_eq!(
            with("mtu: '9001', enable-bpf-masquerade: 'true', enable-host-legacy-routing: 'true'"),
            ""
        );
    }
}
