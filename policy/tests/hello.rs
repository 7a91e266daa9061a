//! The ClientHello reader, on hellos that rustls writes and on ones that no honest client does.
#![allow(clippy::unwrap_used)]

use std::sync::Arc;

use postern_policy::{Hello, HelloReader};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rustls::crypto::aws_lc_rs;
use rustls::{ClientConfig, ClientConnection, RootCertStore};

/// The handshake message, out of its record. With an address for a name it has no SNI.
fn from_rustls(name: &str) -> Vec<u8> {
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
    record.split_off(5)
}

fn vector(width: usize, bytes: &[u8]) -> Vec<u8> {
    [&bytes.len().to_be_bytes()[8 - width..], bytes].concat()
}

fn server_names(names: &[&str]) -> Vec<u8> {
    let list: Vec<u8> = names
        .iter()
        .flat_map(|name| [vec![0], vector(2, name.as_bytes())].concat())
        .collect();
    [vec![0, 0], vector(2, &vector(2, &list))].concat()
}

fn with_extensions(extensions: &[Vec<u8>]) -> Vec<u8> {
    let body = [
        vec![3, 3],
        vec![7; 32],
        vec![0, 0, 2, 0x13, 1, 1, 0],
        vector(2, &extensions.concat()),
    ]
    .concat();
    [vec![1], vector(3, &body)].concat()
}

fn cases() -> Vec<(Vec<u8>, Hello)> {
    let name = |text: &str| Hello::Name(text.parse().unwrap());
    let good = server_names(&["a.example"]);
    let other = |kind: [u8; 2], len| [kind.to_vec(), vector(2, &vec![9; len])].concat();
    let padding_to = |len: usize| {
        other(
            [0, 21],
            len + 4 - with_extensions(&[good.clone(), other([0, 21], 0)]).len(),
        )
    };
    vec![
        (from_rustls("Files.Example.com"), name("files.example.com")),
        (from_rustls("192.0.2.1"), Hello::NoName),
        // Encrypted ClientHello, real or a browser's dummy: the outer name is judged.
        (
            with_extensions(&[other([0xfe, 0x0d], 200), good.clone()]),
            name("a.example"),
        ),
        (
            with_extensions(&[padding_to(16 << 10), good.clone()]),
            name("a.example"),
        ),
        (
            with_extensions(&[padding_to((16 << 10) + 1), good.clone()]),
            Hello::TooLong,
        ),
        (
            with_extensions(&[good.clone(), server_names(&["b.example"])]),
            Hello::NotTls,
        ),
        (
            with_extensions(&[server_names(&["a.example", "b.example"])]),
            Hello::NotTls,
        ),
        (
            with_extensions(&[server_names(&["a.example\0.b.example"]), good.clone()]),
            Hello::NoName,
        ),
        (
            with_extensions(&[server_names(&["a.example:443"])]),
            name("a.example"),
        ),
        (
            with_extensions(&[server_names(&["a.example:443.b.example"])]),
            Hello::NoName,
        ),
        (with_extensions(&[good, vec![0, 5, 0, 9]]), Hello::NotTls),
        (vec![2, 0, 0, 0], Hello::NotTls),
    ]
}

/// Cuts `bytes` into pieces of these sizes, over and over.
fn cut<'a>(mut bytes: &'a [u8], sizes: &'a [usize]) -> impl Iterator<Item = &'a [u8]> {
    sizes.iter().cycle().map_while(move |size| {
        bytes
            .split_off(..bytes.len().min(*size))
            .filter(|piece| !piece.is_empty())
    })
}

fn in_records(message: &[u8], sizes: &[usize]) -> Vec<u8> {
    cut(message, sizes)
        .flat_map(|piece| [vec![22, 3, 1], vector(2, piece)].concat())
        .collect()
}

#[test]
fn every_prefix_of_a_hello_needs_more_and_every_single_cut_gives_the_same_name() {
    let message = from_rustls("a.example");
    let stream = in_records(&message, &[16_384]);
    let expected = Some(Hello::Name("a.example".parse().unwrap()));
    for at in 0..stream.len() {
        let mut reader = HelloReader::default();
        assert_eq!(
            (reader.read(&stream[..at]), reader.read(&stream[at..])),
            (None, expected.clone())
        );
    }
    for at in 1..message.len() {
        assert_eq!(
            HelloReader::default().read(&in_records(&message, &[at, 16_384])),
            expected
        );
    }
}

#[test]
fn what_is_not_tls_is_known_at_once() {
    for start in [
        &b"G"[..],
        b"SSH-2.0",
        &[22, 2],
        &[23, 3, 3],
        &[22, 3, 1, 0, 0],
        &[22, 3, 1, 0, 1, 1, 21],
    ] {
        assert_eq!(
            HelloReader::default().read(start),
            Some(Hello::NotTls),
            "{start:?}"
        );
    }
}

fn sizes() -> impl Strategy<Value = Vec<usize>> {
    vec(prop_oneof![1..8usize, 1..2000usize], 1..6)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 128, ..Default::default() })]

    #[test]
    fn the_verdict_is_the_same_however_a_hello_is_cut_into_records_and_segments(records in sizes(), segments in sizes()) {
        for (message, expected) in cases() {
            let stream = in_records(&message, &records);
            let mut reader = HelloReader::default();
            prop_assert_eq!(cut(&stream, &segments).find_map(|segment| reader.read(segment)), Some(expected));
        }
    }

    #[test]
    fn so_it_is_for_a_damaged_one(records in sizes(), segments in sizes(), damage in vec((0..70usize, any::<u8>()), 1..4)) {
        let mut message = with_extensions(&[server_names(&["a.example"]), vec![0, 21, 0, 2, 0, 0]]);
        damage.into_iter().for_each(|(at, byte)| message[at] = byte);
        let stream = in_records(&message, &records);
        let mut reader = HelloReader::default();
        let whole = HelloReader::default().read(&in_records(&message, &[16_384]));
        prop_assert_eq!(cut(&stream, &segments).find_map(|segment| reader.read(segment)), whole);
    }
}
