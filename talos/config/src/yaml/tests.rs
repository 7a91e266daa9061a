use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;

use super::*;

fn again(text: &str) -> String {
    emit(&parse(text).unwrap())
}

fn fault(text: &str) -> String {
    parse_one(text).unwrap_err().to_string()
}

#[test]
fn scalars_stay_as_they_were_typed() {
    let text = "a: 1.10\nb: 007\nc: no\nd: \"no\"\ne: 0644\nf: \"1.10\"\n";
    assert_eq!(again(text), text);
}

#[test]
fn what_another_parser_takes_for_a_line_break_stays_inside_its_value() {
    assert_eq!(
        again("a: x\u{2028}b:\u{85}c"),
        "a: \"x\\U00002028b:\\U00000085c\"\n"
    );
}

#[test]
fn what_is_bare_only_between_brackets_gets_quotes() {
    assert_eq!(
        again("{a: >b, c: --- d, e: -1}"),
        "a: \">b\"\nc: \"--- d\"\ne: -1\n"
    );
}

#[test]
fn a_long_key_is_marked_as_one() {
    let key = "k".repeat(1100);
    let text = format!("a:\n  - ? {key}\n    :\n      b: 1\n    ? {key}2\n    : c\n");
    assert_eq!(again(&text), text);
}

#[test]
fn anchors_and_merges_are_expanded_and_own_keys_win() {
    assert_eq!(
        again("- &a {x: 1, z: 2}\n- {<<: *a, z: 3}"),
        "- x: 1\n  z: 2\n- z: 3\n  x: 1\n"
    );
}

#[test]
fn what_would_lose_data_is_refused_with_its_line() {
    assert_eq!(fault("a: 1\na: 2"), "line 2: the key \"a\" is given twice");
    assert!(fault("a: 1\n\0b: 2").starts_with("line 2: this line holds a NUL"));
    assert!(fault("a: 1\n---\nb: 2").starts_with("line 3: a second document"));
    assert!(fault("a:\u{a0}1\nb: 2").starts_with("line 1: this line has a no-break space"));
    assert!(
        ["a: !Ref b", "a: !!binary YQ=="]
            .iter()
            .all(|text| fault(text).starts_with("line 1: unsupported tag"))
    );
}

#[test]
fn indentation_between_brackets_and_quotes_means_nothing_as_in_go() {
    for (loose, strict) in [
        (
            "a:\n  b: [\n  x,\n\"y\"\n  ]\n  c: 1\n",
            "a: {b: [x, \"y\"], c: 1}",
        ),
        ("a:\n  b: {\nk: v\n}\n", "a: {b: {k: v}}"),
        (
            "a:\n  b: \"one\n\ntwo\nthree\"\n  c: |\n    kept\n",
            "a: {b: \"one\\ntwo three\", c: \"kept\\n\"}",
        ),
    ] {
        assert_eq!(again(loose), again(strict));
    }
    assert!(fault("a:\n  b: [x,\nc: 1\nd: 2\n").starts_with("line 3: not valid YAML"));
}

#[test]
fn in_a_manifest_the_last_of_two_keys_counts() {
    assert_eq!(
        emit(&parse_manifest("{a: 1, b: 2, a: 3}").unwrap()),
        "a: 3\nb: 2\n"
    );
}

#[test]
fn a_wildcard_with_no_quotes_is_told_to_get_them() {
    for text in [
        "a:\n  - host: *.example.com",
        "a:\n  - {host: *.example.com}",
        "a:\n  - *",
    ] {
        assert!(
            fault(text).starts_with("line 2: text that starts with `*` needs quotes"),
            "{}",
            fault(text)
        );
    }
}

#[test]
fn size_and_depth_are_bounded_also_through_aliases() {
    let laughs: String = (0..40)
        .map(|n| format!("a{}: &a{0} [*a{n}, *a{n}, *a{n}, *a{n}]\n", n + 1))
        .collect();
    assert!(fault(&format!("a0: &a0 []\n{laughs}")).contains("limit of 16 MiB"));

    let nested =
        |depth: usize, inner: &str| format!("{}{inner}{}", "[".repeat(depth), "]".repeat(depth));
    assert!(parse(&nested(64, "")).is_ok());
    assert!(fault(&nested(65, "")).contains("limit of 64"));
    assert!(
        fault(&format!("- &a {}\n- {}", nested(40, ""), nested(40, "*a"))).contains("limit of 64")
    );
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_text_comes_back_as_the_same_text(text in prop_oneof![any::<String>(), "[a-z:#\\- \n\"'\\\\]{0,8}"]) {
        let parsed = parse_one(&emit(&[json!({&text: [text]}).into()])).unwrap();
        let [entry] = parsed.entries().unwrap() else { panic!("one key went in") };
        prop_assert_eq!(&entry.key, &text);
        let same = matches!(&entry.node.items()[0].value, Value::Scalar { text: found, .. } if *found == text);
        prop_assert!(same);
    }
}
