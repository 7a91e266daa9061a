//! The YAML reader and writer: a file means the same written again, saved on Windows, or as JSON.
#![no_main]

use postern_fuzz::nodes::{self, MEMORY, all, as_json, is_same};
use postern_fuzz::{seeds, within_memory};
use postern_talos::yaml::{self, Node, Value};

libfuzzer_sys::fuzz_target!(init: seeds::write("yaml", seeds::yaml()), |bytes: &[u8]| {
    if let Ok(text) = yaml::decode(bytes) {
        check_encodings(&text);
        match within_memory(MEMORY, || yaml::parse(&text)) {
            Ok(documents) => check(&documents),
            Err(fault) => nodes::assert_names_a_line(&fault, &text),
        }
    }
});

fn check_encodings(text: &str) {
    let saved = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    assert_eq!(yaml::decode(saved.as_bytes()).unwrap(), text);
    for unit in [u16::to_le_bytes, u16::to_be_bytes] {
        assert_eq!(
            yaml::decode(&saved.encode_utf16().flat_map(unit).collect::<Vec<_>>()).unwrap(),
            text
        );
    }
}

fn check(documents: &[Node]) {
    assert!(documents.iter().all(|document| depth(document) <= 64));
    let again = nodes::written_and_read(documents);
    assert!(all(&again, &nodes::written_and_read(&again), is_same));

    for json in documents.iter().map(as_json) {
        for text in [format!("{json}"), format!("{json:#}")]
            .iter()
            .filter(|text| text.len() <= yaml::SIZE_LIMIT)
        {
            let read = yaml::parse_one(text)
                .unwrap_or_else(|fault| panic!("{fault}, in this JSON:\n{text}"));
            assert_eq!(as_json(&read), json);
        }
    }
}

fn depth(node: &Node) -> usize {
    match &node.value {
        Value::Scalar { .. } => 0,
        Value::List(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Map(entries) => {
            1 + entries
                .iter()
                .map(|entry| depth(&entry.node))
                .max()
                .unwrap_or(0)
        }
    }
}
