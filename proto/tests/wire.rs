//! Agents live in images for months, so the `.proto` files are only ever added to.

const PROMISED: &str = include_str!("wire.txt");
const CURRENT: &str = include_str!(concat!(env!("OUT_DIR"), "/wire.txt"));

fn missing(these: &'static str, from: &str) -> String {
    these
        .lines()
        .filter(|line| !from.lines().any(|other| other == *line))
        .collect::<Vec<_>>()
        .join("\n")
}

#[test]
fn every_method_and_field_that_was_promised_is_as_it_was() {
    let lost = missing(PROMISED, CURRENT);
    assert!(
        lost.is_empty(),
        "programs in the field rest on these:\n{lost}"
    );
}

#[test]
fn what_is_new_is_promised_too() {
    let new = missing(CURRENT, PROMISED);
    assert!(
        new.is_empty(),
        "add these lines to proto/tests/wire.txt:\n{new}"
    );
}
