//! A target's first inputs, made from the repository's own examples each time that it starts.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::crypto::aws_lc_rs;
use rustls::{ClientConfig, ClientConnection, RootCertStore};

/// Writes `seeds` into the folder that cargo-fuzz gives `target` for its corpus.
pub fn write<T: AsRef<[u8]>>(target: &str, seeds: impl IntoIterator<Item = T>) {
    let corpus = in_repository("fuzz/corpus").join(target);
    fs::create_dir_all(&corpus).unwrap();
    for (number, seed) in seeds.into_iter().enumerate() {
        fs::write(corpus.join(format!("seed-{number}")), seed).unwrap();
    }
}

pub fn file(path: &str) -> String {
    fs::read_to_string(in_repository(path)).unwrap()
}

/// Every example, every patch of the tests, and every block of YAML in the manual.
pub fn yaml() -> Vec<String> {
    let pages = files("docs", "md");
    let blocks = pages
        .iter()
        .flat_map(|page| page.split("```yaml\n").skip(1))
        .filter_map(|it| it.split("```").next());
    [
        files("examples", "yaml"),
        patches(),
        blocks.map(str::to_owned).collect(),
    ]
    .concat()
}

/// The patches of the tests, and what none of them has: aliases, and each operation of a JSON patch.
pub fn patches() -> Vec<String> {
    let more = [
        "machine: {nodeLabels: &a {b: !!str 1, ? c : 'd'}, env: {<<: *a, e: \"\\u00e9\"}, certSANs: [&f g, *f]}",
        "- {op: copy, from: /machine/kubelet, path: /machine/env}\n\
         - {op: move, from: /machine/env, path: /machine/kubelet/extraConfig}\n\
         - {op: add, path: /machine/sysfs, value: {a~b/c: [1]}}\n\
         - {op: test, path: /machine/sysfs/a~0b~1c/0, value: 1}\n\
         - {op: replace, path: /machine/sysfs/a~0b~1c, value: []}\n\
         - {op: remove, path: /machine/time}\n",
    ];
    [
        files("tests/patches", "yaml"),
        more.map(str::to_owned).into(),
    ]
    .concat()
}

/// A ClientHello as rustls sends it. With an address for a name it has no SNI.
pub fn client_hello(name: &str) -> Vec<u8> {
    let builder = ClientConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()));
    let config = builder
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(RootCertStore::empty());
    let mut client = ClientConnection::new(
        config.with_no_client_auth().into(),
        name.to_owned().try_into().unwrap(),
    )
    .unwrap();
    let mut record = Vec::new();
    client.write_tls(&mut record).unwrap();
    record
}

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

fn files(folder: &str, extension: &str) -> Vec<String> {
    let mut paths = vec![in_repository(folder)];
    let mut texts = Vec::new();
    while let Some(path) = paths.pop() {
        match path.read_dir() {
            Ok(entries) => paths.extend(entries.map(|entry| entry.unwrap().path())),
            Err(_) if path.extension() == Some(extension.as_ref()) => {
                texts.push(fs::read_to_string(path).unwrap())
            }
            Err(_) => {}
        }
    }
    assert!(
        !texts.is_empty(),
        "{folder} has no .{extension} file to make seeds of"
    );
    texts
}
