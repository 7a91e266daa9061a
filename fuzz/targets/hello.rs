//! The ClientHello reader: its verdict never depends on how a stream is cut, and rustls finds the same name.
#![no_main]

use postern_fuzz::{KIB, seeds, within_memory};
use postern_policy::{Hello, HelloReader};
use rustls::server::Acceptor;

/// The longest message, with its header.
const LONGEST: usize = 16 * KIB + 4;

libfuzzer_sys::fuzz_target!(init: seeds::write("hello", examples()), |input: &[u8]| {
    if let [segment, record, stream @ ..] = input {
        check(stream, usize::from(*segment) + 1, usize::from(*record) + 1);
    }
});

fn examples() -> Vec<Vec<u8>> {
    let hello = seeds::client_hello("files.example.com");
    let at_the_limit = in_records(&[&[1, 0, 0x40, 0][..], &[0; 16 * KIB]].concat(), 4000);
    let streams = [
        in_records(&hello[5..], 50),
        hello,
        seeds::client_hello("192.0.2.1"),
        at_the_limit,
    ];
    streams.map(|stream| [&[7, 3], &stream[..]].concat()).into()
}

fn check(stream: &[u8], segment_len: usize, record_len: usize) {
    let verdict = HelloReader::default().read(stream);
    for len in [1, segment_len] {
        let mut reader = HelloReader::default();
        let in_pieces = within_memory(4 * LONGEST, || {
            stream.chunks(len).find_map(|segment| reader.read(segment))
        });
        assert_eq!(in_pieces, verdict, "in segments of {len}");
    }

    let message = out_of_records(stream);
    match &verdict {
        None => assert!(message.len() < LONGEST, "it waits for more than the limit"),
        // The fault may lie in a record's header.
        Some(Hello::NotTls) => {}
        Some(hello) => {
            assert_eq!(
                HelloReader::default().read(&in_records(&message, record_len)),
                verdict
            );
            let len = 4 + u32::from_be_bytes([0, message[1], message[2], message[3]]) as usize;
            assert_eq!(*hello == Hello::TooLong, len > LONGEST);
            if len <= LONGEST {
                assert_eq!(
                    HelloReader::default().read(&in_records(&message[..len - 1], record_len)),
                    None
                );
            }
        }
    }

    if let (Some(Hello::Name(ours)), Some(theirs)) = (&verdict, name_for_rustls(stream)) {
        assert_eq!(ours.as_str(), theirs.trim_end_matches('.'));
    }
}

fn name_for_rustls(mut stream: &[u8]) -> Option<String> {
    let mut acceptor = Acceptor::default();
    while acceptor.read_tls(&mut stream).ok()? > 0 {
        if let Some(accepted) = acceptor.accept().ok()? {
            return accepted.client_hello().server_name().map(str::to_owned);
        }
    }
    None
}

fn in_records(message: &[u8], len: usize) -> Vec<u8> {
    message
        .chunks(len)
        .flat_map(|part| [&[22, 3, 1][..], &(part.len() as u16).to_be_bytes(), part].concat())
        .collect()
}

fn out_of_records(mut stream: &[u8]) -> Vec<u8> {
    let mut message = Vec::new();
    while let [22, 3, _, high, low, rest @ ..] = stream {
        let (part, rest) = rest.split_at(rest.len().min(u16::from_be_bytes([*high, *low]).into()));
        message.extend(part);
        stream = rest;
    }
    message
}
