//! Patches on a control plane's config: the stored form does the same, and none changes whose machine it is.
#![no_main]

use std::sync::LazyLock;

use postern_fuzz::nodes::{self, MEMORY, all, as_json, is_same};
use postern_fuzz::{seeds, within_memory};
use postern_talos::Secrets;
use postern_talos::patch::Patch;
use postern_talos::yaml::{self, Node, Value};
use secrecy::ExposeSecret;

const IDENTITY: &str = "machine.type machine.token machine.ca cluster.id cluster.secret cluster.clusterName \
    cluster.controlPlane.endpoint cluster.token cluster.ca cluster.aggregatorCA cluster.serviceAccount \
    cluster.secretboxEncryptionSecret cluster.etcd.ca";

/// The base configs: one in Talos 1.11's shape, and one in 1.12's, which has more documents.
static BASES: LazyLock<[Vec<Node>; 2]> = LazyLock::new(|| ["v1.11.6", "v1.12.6"].map(base));

libfuzzer_sys::fuzz_target!(init: seeds::write("patch", seeds::patches()), |bytes: &[u8]| {
    if let Ok(text) = yaml::decode(bytes)
        && let Ok(patch) = yaml::parse(&text)
    {
        check(&BASES[text.len() % 2], &patch, &text);
    }
});

fn check(base: &[Node], patch: &[Node], text: &str) {
    let apply = |patch: &[Node]| {
        let mut config = base.to_vec();
        within_memory(MEMORY, || Patch(patch).apply_guarded(&mut config)).map(|()| config)
    };
    match (apply(patch), apply(&nodes::written_and_read(patch))) {
        (Ok(config), Ok(by_the_stored)) => {
            assert!(all(&config, &by_the_stored, is_same));
            assert_eq!(identity(&nodes::written_and_read(&config)), identity(base));
        }
        (Err(fault), Err(_)) => nodes::assert_names_a_line(&fault, text),
        (first, stored) => panic!(
            "the patch gives {:?}, and its stored form {:?}",
            first.err(),
            stored.err()
        ),
    }
}

fn identity(config: &[Node]) -> Vec<serde_json::Value> {
    let agents = config
        .iter()
        .filter(|it| it.text_at("kind") == Some("ExtensionServiceConfig"));
    let parts = config.iter().filter(|it| it.get("kind").is_none());
    let parts = parts.flat_map(|main| IDENTITY.split(' ').filter_map(|path| main.at(path)));
    parts
        .chain(agents.filter(|it| it.text_at("name") == Some("postern")))
        .map(as_json)
        .collect()
}

fn base(version: &str) -> Vec<Node> {
    let cluster =
        postern_cluster::read(&seeds::file("examples/aws.yaml").replace("v1.12.6", version))
            .unwrap();
    let text = cluster
        .example_config(&cluster.pools[0], &Secrets::stand_in(), None)
        .unwrap();
    let mut config = yaml::parse(text.expose_secret()).unwrap();
    config.iter_mut().for_each(shorten_secrets);
    assert_eq!(identity(&config).len(), IDENTITY.split(' ').count() + 1);
    config
}

/// Shortens each secret and makes it unique, so that a swap shows. Line numbers are cleared, since a real base has
/// none.
fn shorten_secrets(node: &mut Node) {
    let line = std::mem::take(&mut node.line);
    match &mut node.value {
        Value::Scalar { text, .. } if text.starts_with("xxxx") => *text = format!("secret{line}"),
        Value::Scalar { .. } => {}
        Value::List(items) => items.iter_mut().for_each(shorten_secrets),
        Value::Map(entries) => entries.iter_mut().for_each(|entry| {
            entry.line = 0;
            shorten_secrets(&mut entry.node);
        }),
    }
}
