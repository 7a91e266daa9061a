//! The gateway's mirror, between real clients and a real registry that has token auth and redirects.

use std::fs;

use postern_lab::internet::guarded_registry::{GuardedRegistry, LOGIN, NAME};
use postern_lab::internet::{PRIVATE, REGISTRIES, layer_fetches};
use postern_lab::vm::registry::{self, Registry};
use postern_lab::{Host, Lab, Output, eventually, internet, lab_test, wait_until};
use serde_json::Value;

use crate::clusters::{wait_for_output, write};
use crate::{HOSTS, assert_has};

const MIRROR: &str = "198.18.0.1:5000";
const PROGRAMS: [&str; 5] = ["crane", "docker-registry", "nft", "skopeo", "umoci"];

fn with_images(name: &str, images: &str) -> String {
    HOSTS
        .replace("name: site", &format!("name: {name}"))
        .replace("egress:", &format!("egress:\n  images: [{images}]"))
}

fn set_secret(lab: &Lab, arguments: &str, value: &str) -> String {
    write("value", format!("{value}\r\n"));
    let value = fs::File::open(format!("{}/value", postern_lab::DIR)).unwrap();
    let output = lab
        .cli_command(&format!("secrets set {arguments}"))
        .stdin(value)
        .output()
        .unwrap();
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

/// Pushes `public/app`, `public/other` and `private/app`, and `public/app:both` as an index of the first two.
fn push_images(lab: &Lab) -> (Registry, GuardedRegistry) {
    let (plain, host) = (Registry::start(lab), &lab.internet.host);
    for name in ["public/app", "public/other", "private/app"] {
        host.sh("head -c 3000000 /dev/urandom > layer").ok();
        plain.build(name, &[(&host.path("layer"), "/layer")], &["/layer"]);
    }
    let at = format!("{REGISTRIES}:5000/public");
    host.sh(&format!(
        "crane --insecure index append -m {at}/app -m {at}/other -t {at}/app:both"
    ))
    .ok();
    let guarded = GuardedRegistry::in_front_of(&plain, lab);
    (plain, guarded)
}

fn get(host: &Host, path: &str, options: &str) -> Output {
    host.sh(&format!("curl --silent --show-error --fail-with-body --max-time 60 {options} 'http://{MIRROR}/v2/{path}'"))
}

fn layer_of(host: &Host, repository: &str) -> String {
    let manifest: Value = get(host, &format!("{repository}/manifests/latest"), "")
        .ok()
        .parse()
        .unwrap();
    manifest["layers"][0]["digest"].as_str().unwrap().into()
}

#[track_caller]
fn assert_serves(host: &Host, repository: &str, digest: &str) {
    get(
        host,
        &format!("{repository}/blobs/{digest}"),
        "--output blob",
    )
    .ok();
    assert_has(&host.sh("sha256sum blob").ok(), &digest[7..]);
}

#[track_caller]
fn record_with(lab: &Lab, fields: &[(&str, &str)]) -> Value {
    let has_all = |flow: &Value| {
        fields
            .iter()
            .all(|(key, part)| flow[key].as_str().is_some_and(|text| text.contains(part)))
    };
    eventually(&format!("a record has {fields:?}"), || {
        lab.list("flows").into_iter().find(has_all)
    })
}

fn cached_files(lab: &Lab) -> usize {
    fs::read_dir(lab.gateway_host.path("data/mirror"))
        .unwrap()
        .count()
}

#[test]
fn skopeo_and_crane_pull_an_index_by_tag_and_by_digest_and_go_on_while_the_registry_is_down() {
    lab_test(&PROGRAMS, |lab| {
        lab.start(&with_images("site", &format!("{NAME}/public/*")));
        let (plain, mut guarded) = push_images(lab);
        let (host, _agent) = lab.join_host("site", "hosts");
        let app = format!("{MIRROR}/{NAME}/public/app");
        let pull = || {
            let script = format!(
                "rm -rf by-tag by-digest
                 skopeo --insecure-policy copy --quiet --all --src-tls-verify=false docker://{app}:both dir:by-tag
                 crane --insecure pull --format oci {app}@$(crane --insecure digest {app}:both) by-digest
                 crane --insecure digest {app}:both"
            );
            host.sh(&script).ok()
        };

        let digest = pull();
        assert_eq!(
            digest,
            lab.internet
                .host
                .sh(&format!(
                    "crane --insecure digest {REGISTRIES}:5000/public/app:both"
                ))
                .ok()
        );
        let paths: Vec<String> = guarded
            .cdn()
            .requests
            .iter()
            .map(|(path, _)| path.clone())
            .collect();
        assert_eq!(
            paths.len(),
            4,
            "two layers and two configs, once each: {paths:?}"
        );
        wait_until("one record has both pulls of both layers", || {
            record_with(lab, &[("image", &format!("{NAME}/public/app:both"))])["bytes_received"]
                .as_u64()
                > Some(12_000_000)
        });

        let repository = format!("{NAME}/public/other");
        let layer = layer_of(&host, &repository);
        let blob = format!("{repository}/blobs/{layer}");
        let secrets = "--header 'Authorization: Bearer smuggled' --header 'X-Note: smuggled' --user-agent smuggled";
        get(
            &host,
            &format!("{blob}?note=smuggled"),
            &format!("--range 1000-1999 --output part {secrets}"),
        )
        .ok();
        assert_serves(&host, &repository, &layer);
        host.sh("tail -c +1001 blob | head -c 1000 | cmp - part")
            .ok();
        let heard = format!("{:?} {}", guarded.cdn().requests, guarded.server.log());
        assert!(
            heard.contains(&layer) && !heard.contains("smuggled"),
            "{heard}"
        );
        assert!(
            guarded
                .cdn()
                .requests
                .iter()
                .all(|(_, headers)| !headers.contains_key("authorization"))
        );

        plain.push("oci:built:public/app", "public/other:latest");
        assert_ne!(
            layer_of(&host, &repository),
            layer,
            "a tag is never stale while its registry answers"
        );

        guarded.server.kill();
        lab.gateway.take().unwrap().terminate();
        lab.start_gateway(&[]);
        wait_until("the tunnel is back", || {
            get(&host, "", "--connect-timeout 2").succeeded()
        });
        assert_eq!(pull(), digest);
        assert_has(
            &get(&host, &format!("{NAME}/public/app/manifests/new"), "").stdout,
            "the registry cannot be used",
        );
    });
}

#[test]
fn all_but_an_allowed_pull_fails_with_a_record_and_nothing_corrupt_is_kept() {
    lab_test(&PROGRAMS, |lab| {
        lab.start(
            &with_images("other", &format!("{NAME}/**")).replace("10.20.0.0/16", "10.21.0.0/16"),
        );
        let site = with_images(
            "site",
            &format!("{NAME}/public/app, {{repository: {NAME}/private/*, login: robot}}"),
        );
        assert_has(&lab.apply(&site).stderr, "postern secrets set site robot");
        assert_has(&set_secret(lab, "site robot", LOGIN), "secret robot is set");
        lab.apply(&site).ok();
        let (_plain, guarded) = push_images(lab);
        let [(host, _agent), (stranger, _strangers)] =
            ["site", "other"].map(|cluster| lab.join_host(cluster, "hosts"));
        let [app, private] = ["public", "private"].map(|folder| format!("{NAME}/{folder}/app"));

        let push = format!("crane --insecure copy {MIRROR}/{private} {MIRROR}/{app}:pushed");
        assert_has(&host.sh(&push).stderr, "the mirror takes no push");
        record_with(lab, &[("verdict", "denied"), ("code", "push")]);

        let other = host.sh(&format!(
            "crane --insecure manifest {MIRROR}/{NAME}/public/other:1"
        ));
        assert_has(
            &other.stderr,
            &format!("add {NAME}/public/other to `egress.images`"),
        );
        record_with(lab, &[("image", "public/other:1"), ("code", "no-rule")]);
        assert_has(
            &lab.cli("egress suggest --cluster site").ok(),
            &format!("  images:\n    - {NAME}/public/other\n"),
        );
        assert_eq!(
            lab.cli(&format!(
                "egress explain --cluster site image://{NAME}/public/other"
            ))
            .code,
            Some(1)
        );
        assert_has(
            &lab.cli(&format!(
                "egress explain --cluster site image://{private}:1"
            ))
            .ok(),
            "with the login robot",
        );

        let trick = get(
            &host,
            &format!("{app}/../other/manifests/latest"),
            "--path-as-is",
        );
        assert_has(&trick.stderr, "400");
        record_with(lab, &[("verdict", "denied"), ("code", "bad-request")]);

        let secret_layer = layer_of(&host, &private);
        assert_serves(&host, &private, &secret_layer);
        assert_has(
            &get(&stranger, &format!("{private}/blobs/{secret_layer}"), "").stdout,
            "may need a `login`",
        );
        record_with(
            lab,
            &[
                ("cluster", "other"),
                ("image", &secret_layer),
                ("code", "unauthorized"),
            ],
        );
        assert_has(
            &get(&host, &format!("{app}/blobs/{secret_layer}"), "").stdout,
            "BLOB_UNKNOWN",
        );

        let layer = layer_of(&host, &app);
        let blob = format!("{app}/blobs/{layer}");
        for (address, code) in [(PRIVATE, "private"), (stranger.address, "forbidden")] {
            guarded.cdn().redirects_to = Some(format!("https://{address}/"));
            assert_has(
                &get(&host, &blob, "").stdout,
                &format!("the registry leads to {address}"),
            );
            record_with(
                lab,
                &[("verdict", "denied"), ("image", &layer), ("code", code)],
            );
        }
        guarded.cdn().redirects_to = None;

        let files = cached_files(lab);
        guarded.cdn().corrupts = true;
        for options in ["", "--range 0-9"] {
            assert!(!get(&host, &blob, &format!("--output blob {options}")).succeeded());
        }
        record_with(lab, &[("image", &layer), ("code", "corrupt")]);
        assert_eq!(cached_files(lab), files);
        guarded.cdn().corrupts = false;
        assert_serves(&host, &app, &layer);

        write("without.yaml", HOSTS);
        wait_for_output(&format!("{private}:latest"), || {
            lab.cli("apply -f without.yaml --dry-run")
        });
        assert_has(
            &lab.cli("secrets delete site robot --yes").stderr,
            "the file of cluster site names robot",
        );
        assert_has(&lab.cli("secrets list site").ok(), "robot");
        let shown = ["flows -o json", "audit", "clusters show site"]
            .map(|command| lab.cli(command).ok())
            .concat();
        assert!(!(shown + &lab.gateway.as_ref().unwrap().log()).contains("hunter2"));
    });
}

#[test]
fn a_crowd_causes_one_fetch_and_a_blob_with_no_room_in_the_cache_is_still_served() {
    lab_test(&[], |lab| {
        lab.start_hub();
        lab.apply(&with_images("site", "quay.io/a/*")).ok();
        lab.start_gateway(&["--mirror-cache", "30MB"]);
        let (host, _agent) = lab.join_host("site", "hosts");
        for (len, fetches) in [(20_000_000, 1..=1), (40_000_000, 8..=16)] {
            get(&host, &format!("quay.io/a/b/manifests/bytes-{len}"), "").ok();
            let digest = internet::digest(len);
            let url = format!("http://{MIRROR}/v2/quay.io/a/b/blobs/sha256:{digest}");
            let hashes = host
                .sh(&format!(
                    "for _ in 1 2 3 4 5 6 7 8; do curl --silent {url} | sha256sum & done; wait"
                ))
                .ok();
            assert_eq!(hashes.matches(&digest).count(), 8);
            assert!(fetches.contains(&layer_fetches(&format!("sha256:{digest}"))));
            let part = |url: &str, cut: &str| {
                host.sh(&format!("curl --silent {url} {cut} | sha256sum"))
                    .ok()
            };
            let whole = format!("https://files.example.com/bytes/{len}");
            assert_eq!(
                part(&url, "--range 300000-899999"),
                part(&whole, "| tail -c +300001 | head -c 600000")
            );
        }
        let used = lab
            .gateway_host
            .sh("du --bytes --summarize data/mirror | cut -f 1")
            .ok();
        assert!((20_000_000..30_000_000).contains(&used.trim().parse::<u64>().unwrap()));
    });
}

#[test]
fn a_registry_that_a_host_rule_allows_is_pulled_from_directly() {
    lab_test(&[], |lab| {
        let (host, _agent) = crate::one_host(lab, &[registry::RULE, "host: quay.io"]);
        let answer = get(
            &host,
            "a/b/manifests/1?ns=quay.io",
            "--location --output /dev/null --write-out %{url_effective}",
        );
        assert_eq!(answer.ok(), "https://quay.io/v2/a/b/manifests/1");
        record_with(
            lab,
            &[("image", "quay.io/a/b:1"), ("rule", "{host: quay.io}")],
        );
    });
}
