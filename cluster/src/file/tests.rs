use super::*;

const CLEAN: &str = r#"name: prod
talos: v1.12.6
kubernetes: v1.34.3
endpoint: https://api.prod.internal:6443
network:
  nodes: [10.20.0.0/16]
aws:
  account: "011122223333"
  region: eu-west-1
pools:
  - name: control
    role: controlplane
    asg: prod-control
    labels: {release: "1.10"}
egress:
  presets: [quay.io]
  allow:
    - host: "*.xn--bcher-kva.example"
    - {cidr: 203.0.113.0/24, ports: [5432, 8000-8100]}
"#;

fn with(from: &str, to: &str) -> Result<Cluster, Error> {
    assert!(CLEAN.contains(from), "{from}");
    read(&CLEAN.replace(from, to))
}

#[test]
fn a_file_means_the_same_however_people_write_it() {
    for (from, to) in [
        ("v1.12.6", "1.12.6"),
        ("\"011122223333\"", "011122223333"),
        ("\"011122223333\"", "0111-2222-3333"),
        ("\"1.10\"", "1.10"),
        ("[10.20.0.0/16]", "10.20.0.0/16"),
        ("[quay.io]", "quay.io"),
        ("xn--bcher-kva.example", "BÜCHER.Example."),
        ("api.prod.internal:6443", "API.Prod.Internal.:6443/"),
        ("name: prod", "---\n\"name\": \"prod\""),
        ("[5432, 8000-8100]", "[\"8000-8100\", 8050, \"5432\"]"),
        (
            "role: controlplane",
            "role: controlplane\n    patches: []\n    approval: null",
        ),
    ] {
        assert_eq!(with(from, to), read(CLEAN), "{to}");
    }
}

#[test]
fn json_is_read_like_yaml() {
    let json = "{\n\t\"name\":\"a\",\n\t\"pools\":[{\"name\":\"b\",\"role\":\"host\"}],\n\t\"egress\":\t{\"allow\":[{\"cidr\":\"10.0.0.0\\/8\",\"ports\":[22]}]}\n}";
    let yaml =
        "name: a\npools: {name: b, role: host}\negress: {allow: {cidr: 10.0.0.0/8, ports: 22}}";
    assert_eq!(read(json).unwrap(), read(yaml).unwrap());
}

#[test]
fn a_mistake_is_refused_with_its_line_and_its_fix() {
    for (from, to, expected) in [
        (
            "kubernetes:",
            "kubernets:",
            "line 3: unknown key \"kubernets\"; did you mean `kubernetes`?",
        ),
        (
            "role: controlplane",
            "role: control-plane",
            "line 12: unknown value \"control-plane\"; did you mean `controlplane`?",
        ),
        (
            "[quay.io]",
            "[quay.oi]",
            "line 16: unknown value \"quay.oi\"; did you mean `quay.io`?",
        ),
        (
            "v1.12.6",
            "v1.10.0",
            "line 2: Postern supports Talos 1.11 to 1.14, not v1.10.0",
        ),
        (
            "v1.12.6",
            "1.12",
            "line 2: \"1.12\" is not a Talos version: a version has three parts",
        ),
        (
            "v1.34.3",
            "v1.36.0",
            "line 3: Talos 1.12 runs Kubernetes 1.30 to 1.35, not v1.36.0",
        ),
        (
            "https://api",
            "http://api",
            "line 4: \"http://api.prod.internal:6443\" is not an endpoint",
        ),
        (
            "10.20.0.0/16",
            "10.20.0.5/16",
            "line 6: 10.20.0.5/16 is ambiguous; write 10.20.0.0/16 or 10.20.0.5/32",
        ),
        (
            "\"011122223333\"",
            "11122223333",
            "line 8: \"11122223333\" is not an AWS account",
        ),
        (
            "10.20.0.0/16",
            "10.100.0.0/16",
            "line 6: nodes cannot live in 10.100.0.0/16, since 10.96.0.0/12 is for",
        ),
        (
            "eu-west-1",
            "eu-west-1a",
            "line 9: \"eu-west-1a\" is not an AWS region",
        ),
        ("\"1.10\"", "a b", "line 14: \"a b\" is not a label value"),
        (
            "asg: prod-control",
            "vip: 10.20.0.9",
            "line 13: a `vip` needs the pool's `interface`",
        ),
        (
            "labels:",
            "vip: 10.20.0.9\n    labels:",
            "line 14: `vip` is for machines of your own",
        ),
        (
            "asg: prod-control",
            "vip: 10.9.0.9\n    interface: eth0",
            "line 13: 10.9.0.9 is not in `network.nodes`",
        ),
        (
            "asg: prod-control",
            "interface: 'eth0:off x'",
            "line 13: \"eth0:off x\" is not the name of a link",
        ),
        (
            "asg: prod-control",
            "nodes: [{name: a}, {name: A}]",
            "line 13: there is already a node named a",
        ),
        (
            "asg: prod-control",
            "nodes: [{name: i-0a}]",
            "line 13: names that start with `i-`",
        ),
        (
            "asg: prod-control",
            "nodes: [{name: a, adress: x}]",
            "line 13: unknown key \"adress\"; did you mean `address`?",
        ),
        (
            "asg: prod-control",
            "nodes: [{name: a, address: 10.20.0.5}]",
            "line 13: \"10.20.0.5\" is not a machine's",
        ),
        (
            "asg: prod-control",
            "nodes: [{name: a, address: 10.20.0.5/24}]",
            "line 13: an `address` needs",
        ),
        (
            "asg: prod-control",
            "nodes: [{name: a, interface: e, address: 10.20.0.5/24, gateway: 10.20.1.1}]",
            "line 13: 10.20.1.1 is not a neighbour of 10.20.0.5/24",
        ),
        (
            "asg: prod-control",
            "vip: 10.20.0.5\n    interface: e\n    nodes: [{name: a, address: 10.20.0.5/24}]",
            "line 15: 10.20.0.5 is already the `vip`",
        ),
        (
            "asg: prod-control",
            "nodes: [{name: a, patches: [{machine: {type: worker}}]}]",
            "line 13: a patch may not change machine.type, which comes from the cluster file and the hub (for node a)",
        ),
        (
            "pools:",
            "rollout: {settle: 5}\npools:",
            "line 10: `settle` is a time from 1s to 24h",
        ),
        (
            "pools:",
            "rollout: {workers: 0}\npools:",
            "line 10: \"0\" is not a number of workers",
        ),
        (
            "pools:",
            "rollout: {timeout: 30s}\npools:",
            "line 10: `timeout` (30s) must be longer than `settle` (90s)",
        ),
        (
            "8000-8100",
            "8100-8000",
            "line 19: \"8100-8000\" is not a port",
        ),
        ("[5432, 8000-8100]", "[]", "line 19: `ports` is empty"),
        (
            "203.0.113.0/24",
            "169.254.169.254",
            "line 19: 169.254.169.254/32 is loopback, link-local",
        ),
        (
            "*.xn--bcher-kva.example",
            "*.s3.amazonaws.com",
            "line 18: anyone can get a name under \"s3.amazonaws.com\"",
        ),
        (
            "name: prod",
            "name: \"a\\e[2J\"",
            "line 1: \"a\\u{1b}[2J\" is not a name",
        ),
    ] {
        let error = with(from, to).unwrap_err().to_string();
        assert!(error.starts_with(expected), "{error}");
    }
}

#[test]
fn a_url_pasted_as_a_host_is_answered_with_the_right_rule() {
    for (pasted, rule) in [
        ("https://Example.com/a/b?c", "{host: example.com}"),
        (
            "https://example.com:8443",
            "{host: example.com, ports: [8443], protocol: tls}",
        ),
        ("http://example.com/", "{host: example.com, ports: [80]}"),
        (
            "ssh://git@example.com/x.git",
            "{host: example.com, ports: [22]}",
        ),
        ("example.com:5432", "{host: example.com, ports: [5432]}"),
        ("192.0.2.7", "{cidr: 192.0.2.7/32}"),
        ("192.0.2.0/24", "{cidr: 192.0.2.0/24}"),
    ] {
        let error = with("*.xn--bcher-kva.example", pasted).unwrap_err();
        assert!(
            error.message.ends_with(&format!("; write {rule}")),
            "{error}"
        );
        with("host: \"*.xn--bcher-kva.example\"", rule).unwrap();
    }
}

#[test]
fn a_wildcard_over_a_public_suffix_passes_when_the_rule_says_that_it_means_it() {
    let cluster = with(
        "host: \"*.xn--bcher-kva.example\"",
        "{host: \"*.com\", publicSuffix: true}",
    )
    .unwrap();
    assert_eq!(cluster.egress.allow[0].to_yaml(), "{host: \"*.com\"}");
}

#[test]
fn the_rule_after_the_limit_is_refused() {
    let file = |rules: usize| format!("{CLEAN}{}", "    - {host: a.example}\n".repeat(rules - 2));
    assert!(read(&file(50_000)).is_ok());
    assert!(
        read(&file(50_001))
            .unwrap_err()
            .message
            .contains("limit of 50,000")
    );
}

#[test]
fn the_talos_preset_is_what_this_version_and_platform_need() {
    let hosts = |cluster: Cluster| -> Vec<String> {
        let rules = cluster
            .policy()
            .rules
            .into_iter()
            .filter(|rule| rule.preset.as_deref() == Some("talos"));
        rules.map(|rule| rule.to_yaml()).collect()
    };
    let usual = hosts(read(CLEAN).unwrap());
    let extra = |cluster: Result<Cluster, Error>| -> Vec<String> {
        hosts(cluster.unwrap())
            .into_iter()
            .filter(|host| !usual.contains(host))
            .collect()
    };
    assert!(usual.is_empty(), "a node on AWS needs no host: {usual:?}");
    let images = read(CLEAN).unwrap().policy().images;
    let images = Vec::from_iter(images.iter().map(ToString::to_string));
    assert!(
        images.contains(&"registry.k8s.io/kube-apiserver of preset talos".into())
            && images.iter().all(|rule| !rule.contains('*')),
        "{images:?}"
    );
    assert_eq!(
        extra(with("asg: prod-control", "")),
        ["{host: time.cloudflare.com, ports: [123], protocol: udp}"]
    );
    let newest = read(
        &CLEAN
            .replace("asg: prod-control", "")
            .replace("v1.12.6", "v1.14.0"),
    );
    assert_eq!(
        extra(newest)[1],
        "{host: time.cloudflare.com, ports: [4460], protocol: tls}"
    );
    assert!(hosts(with("presets: [quay.io]", "talosPreset: false").unwrap()).is_empty());
}

#[test]
fn every_preset_can_be_used_and_those_for_a_cloud_say_what_they_need() {
    for preset in postern_policy::presets::all() {
        let file = match preset.cloud.as_deref() {
            Some("gcp") => include_str!("../../../examples/gcp-infra.yaml")
                .replace("egress:", "egress:\n  presets: [quay.io]"),
            Some("azure") => include_str!("../../../examples/azure-infra.yaml")
                .replace("egress:", "egress:\n  presets: [quay.io]"),
            _ => CLEAN.into(),
        };
        let policy = read(&file.replace("[quay.io]", &preset.name))
            .unwrap()
            .policy();
        let of_hosts = policy.rules.into_iter().map(|rule| rule.preset);
        let of_images = policy.images.into_iter().map(|rule| rule.preset);
        let mut origins = of_hosts.chain(of_images).flatten();
        assert!(origins.any(|name| name == preset.name) && !preset.risk.is_empty());
    }
    let error = read("name: a\npools: {name: b, role: host}\negress: {presets: ecr}").unwrap_err();
    assert!(error.message.ends_with("add the `aws` section"), "{error}");
}

#[test]
fn changes_are_listed_setting_by_setting() {
    let before = read(CLEAN).unwrap();
    let after = with("[quay.io]", "[docker.io]").unwrap();
    assert_eq!(
        after.changes_from(Some(&before)),
        ["- egress.presets: quay.io", "+ egress.presets: docker.io"]
    );
}

#[test]
fn a_patch_may_not_change_identity_keys_the_endpoint_or_the_agent() {
    for (patch, part) in [
        ("{machine: {type: worker}}", "machine.type"),
        ("{machine: {ca: {key: abc}}}", "machine.ca"),
        (
            "{cluster: {acceptedCAs: [{crt: abc}]}}",
            "cluster.acceptedCAs",
        ),
        (
            "{cluster: {controlPlane: {endpoint: 'https://a.example'}}}",
            "cluster.controlPlane.endpoint",
        ),
        ("{cluster: {etcd: {$patch: delete}}}", "cluster.etcd.ca"),
        (
            "[{op: copy, from: /cluster/token, path: /cluster/aescbcEncryptionSecret}]",
            "cluster.aescbcEncryptionSecret",
        ),
        ("[{op: remove, path: /machine/token}]", "machine.token"),
        (
            "{apiVersion: v1alpha1, kind: ExtensionServiceConfig, name: postern, environment: [A=b]}",
            "the agent's",
        ),
        (
            "{apiVersion: v1alpha1, kind: ExtensionServiceConfig, name: postern, $patch: delete}",
            "the agent's",
        ),
    ] {
        let error = read(&format!("{CLEAN}patches:\n  - {patch}"))
            .unwrap_err()
            .to_string();
        assert!(
            error.starts_with(&format!("line 21: a patch may not change {part}")),
            "{error}"
        );
    }
    read(&format!(
        "{CLEAN}patches: {{machine: {{type: controlplane}}, cluster: {{clusterName: ''}}}}"
    ))
    .unwrap();
}

#[test]
fn a_patch_is_the_same_in_place_as_text_and_in_a_file_and_a_json_patch_works_beside_other_documents()
 {
    let patch = "[{op: replace, path: /machine/install/disk, value: /dev/vdb}, {op: move, from: /machine/time, path: /machine/env}]";
    let config = |item: &str| {
        let mut load = |path: &str| {
            Ok(vec![crate::Included {
                name: path.into(),
                text: patch.into(),
            }])
        };
        let cluster = read_with(&format!("{CLEAN}patches:\n  - {item}"), &mut load).unwrap();
        let config = cluster
            .example_config(&cluster.pools[0], &postern_talos::Secrets::stand_in(), None)
            .unwrap();
        secrecy::ExposeSecret::expose_secret(&config).to_owned()
    };
    let in_place = config(patch);
    assert!(
        in_place.contains("disk: /dev/vdb")
            && in_place.contains("  env:\n    bootTimeout")
            && in_place.contains("HostnameConfig")
    );
    assert_eq!(
        [config("a.yaml"), config(&format!("|\n    {patch}\n"))],
        [in_place.clone(), in_place]
    );
}

#[test]
fn a_patch_can_move_the_service_range_away_from_the_nodes() {
    let file = CLEAN.replace("10.20.0.0/16", "10.100.0.0/16")
        + "patches: {cluster: {network: {serviceSubnets: [172.30.0.0/16]}}}";
    let direct = read(&file).unwrap().direct_ranges(Role::Worker);
    assert_eq!(
        format!("{direct:?}"),
        "[10.100.0.0/16, 10.244.0.0/16, 172.30.0.0/16]"
    );
}

#[test]
fn a_rule_inside_the_service_range_is_refused_unless_a_patch_has_moved_that() {
    let file = CLEAN.replace("203.0.113.0/24", "10.100.5.0/24");
    let fault = read(&file).unwrap_err();
    assert!(
        fault.line == 19 && fault.message.contains("10.100.5.0/24 lies in 10.96.0.0/12"),
        "{fault:?}"
    );
    read(&(file + "patches: {cluster: {network: {serviceSubnets: [172.30.0.0/16]}}}")).unwrap();
    with("203.0.113.0/24", "10.0.0.0/8").unwrap();
}

#[test]
fn what_a_file_takes_in_is_held_to_the_limits_and_a_fault_there_names_that_file() {
    let fault = |keys: &str, text: String| {
        let mut load = |path: &str| {
            Ok(vec![crate::Included {
                name: path.into(),
                text: text.clone(),
            }])
        };
        read_with(&format!("{CLEAN}{keys}"), &mut load)
            .unwrap_err()
            .in_file("cluster.yaml")
    };
    let manifest = |mib: usize| format!("{{apiVersion: v1, kind: A}} # {}", "x".repeat(mib << 20));
    assert!(fault("manifests: a.yaml", manifest(4)).contains("over the limit of 4 MiB"));
    assert!(fault("manifests: [a.yaml, b.yaml]", manifest(8)).contains("over the limit of 16 MiB"));
    assert!(
        fault("manifests: [a/x.yaml, b/x.yml]", manifest(0))
            .contains("two manifests are named \"x\"")
    );
    assert_eq!(
        fault("manifests: values.yaml", "\nreplicas: 1".into()),
        "values.yaml:2: `apiVersion` is missing"
    );
    assert_eq!(
        fault("manifests: a.yaml", "# nothing".into()),
        "a.yaml:1: the file is empty"
    );
    for keys in [
        "patches:\n  -\n",
        "patches: [null]",
        "manifests: [~]",
        "manifests: ''",
        "patches: '@'",
    ] {
        assert!(
            fault(keys, manifest(0)).contains("this item is empty"),
            "{keys}"
        );
    }
    let aliases = format!(
        "machine: {{certSANs: [&a {}, {}]}}",
        "x".repeat(100_000),
        "*a, ".repeat(30)
    );
    assert!(
        fault(&format!("patches: [{}]", "a.yaml, ".repeat(6)), aliases)
            .contains("over the limit of 16 MiB")
    );
    let slip = "machine: {features: {kubePrizm: {$patch: delete}}}";
    assert!(fault("patches: a.yaml", slip.into()).contains("did you mean `kubePrism`?"));
    for op in ["copy", "move"] {
        let said = fault(
            "patches: a.yaml",
            format!("\n- {{op: {op}, from: /machine/kubelet, path: /machine}}"),
        );
        assert!(said.starts_with("a.yaml:2: unknown key"), "{said}");
    }
    let doubling = "- {op: copy, from: /machine, path: /machine/env}\n".repeat(100);
    assert!(fault("patches: a.yaml", doubling).contains("limit of 64"));
}

#[test]
fn an_endpoint_has_a_port_only_if_one_was_written() {
    for url in ["https://api.prod.internal", "https://api.prod.internal:443"] {
        assert_eq!(
            with("https://api.prod.internal:6443", url)
                .unwrap()
                .talos
                .unwrap()
                .endpoint_url(),
            url
        );
    }
}
