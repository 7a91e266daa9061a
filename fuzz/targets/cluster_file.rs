//! The cluster file: an accepted file can be stored, rendered and enforced, and a refusal names a line.
#![no_main]

use postern_cluster::{Cluster, Included, Inputs};
use postern_fuzz::nodes::{self, MEMORY, as_json};
use postern_fuzz::{MIB, seeds, within_memory};
use postern_policy::{Egress, Policy};
use postern_talos::{Secrets, yaml};
use secrecy::ExposeSecret;

// An input is the cluster file, and after a NUL each the text of every patch and of every manifest that it names.
libfuzzer_sys::fuzz_target!(init: seeds::write("cluster_file", examples()), |input: &[u8]| {
    let Ok(input) = yaml::decode(input) else { return };
    let mut parts = input.splitn(3, '\0');
    let [text, patch, manifest] = [(); 3].map(|()| parts.next().unwrap_or_default());
    let included = |path: &str| if path.contains("manifest") { manifest } else { patch };
    let read = |text: &str| {
        let mut load = |path: &str| Ok(vec![Included { name: path.into(), text: included(path).into() }]);
        within_memory(2 * MEMORY, || postern_cluster::read_with(text, &mut load))
    };
    match read(text) {
        Ok(cluster) => {
            check(&cluster);
            // In a patch it matters whether a number has quotes.
            if !format!("{cluster:?}").contains("in place") {
                assert_eq!(read(&as_json(&yaml::parse_one(text).unwrap()).to_string()), Ok(cluster));
            }
        }
        Err(fault) => nodes::assert_names_a_line(&fault, fault.file.as_deref().map_or(text, included)),
    }
});

fn examples() -> Vec<String> {
    let aws = seeds::file("examples/aws.yaml");
    let manifest = seeds::file("examples/aws-cilium/manifests/batch.yaml");
    let yaml = seeds::yaml();
    let patches = seeds::patches();
    let files = yaml
        .iter()
        .filter(|text| text.contains("\npools:") || text.contains("\ninfra:"));
    let sections = yaml.iter().filter(|text| {
        ["rollout:", "backups:"]
            .iter()
            .any(|key| text.starts_with(key))
    });
    let in_place = |patch: &String| {
        format!(
            "{aws}patches:\n  - |\n    {}",
            patch.replace('\n', "\n    ")
        )
    };
    (files.map(|file| format!("{file}\0{}\0{manifest}", patches[0])))
        .chain(sections.map(|section| format!("{aws}{section}")))
        .chain(patches.iter().map(in_place))
        .collect()
}

fn check(cluster: &Cluster) {
    let stored: Cluster = serde_json::from_str(&serde_json::to_string(cluster).unwrap()).unwrap();
    assert_eq!(stored, *cluster);
    assert!(stored.changes_from(Some(cluster)).is_empty());
    cluster.warnings();

    let inputs = Inputs::new(&stored, &Default::default());
    for (pool, node) in stored.machines() {
        let config = stored
            .example_config_of(pool, node, &Secrets::stand_in(), None)
            .unwrap();
        assert!(config.expose_secret().len() <= 4 * MIB);
        let documents = yaml::parse(config.expose_secret()).unwrap();
        assert_eq!(
            documents[0].text_at("cluster.clusterName"),
            Some(&*cluster.name)
        );
        assert!(
            !inputs
                .of(&pool.name, node.map_or("", |node| &node.name))
                .is_empty()
        );
    }

    let egress = cluster.policy();
    assert_eq!(
        serde_json::from_str::<Egress>(&serde_json::to_string(&egress).unwrap()).unwrap(),
        egress
    );
    Policy::new(egress, 0);
}
