//! The commands that need no hub.
#![allow(clippy::unwrap_used)]

use std::process::Command;

const AWS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/aws.yaml");

/// The exit status, and both outputs together.
fn postern(arguments: &[&str]) -> (i32, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_postern"))
        .args(arguments)
        .env_clear()
        .env("HOME", "/nonexistent")
        .output()
        .unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

#[test]
fn explain_names_the_rule_or_the_reason_and_the_rule_that_would_do() {
    for (question, status, answer) in [
        (
            "files.example.com",
            0,
            "allowed: by the rule {host: files.example.com}\n",
        ),
        (
            "https://GHCR.io/v2/",
            1,
            "would allow it:\n  - {host: ghcr.io}\n",
        ),
        (
            "image://GHCR.io/siderolabs/kubelet:v1.34.3",
            0,
            "ghcr.io/siderolabs/kubelet of preset talos\n",
        ),
        (
            "10.20.3.4:22",
            0,
            "allowed: nodes reach it without the tunnel\n",
        ),
        (
            "quay.io",
            1,
            "denied: no rule allows it\nThis under egress.allow would allow it:\n  - {host: quay.io}\n",
        ),
        (
            "files.example.com:22",
            1,
            "but not for this port and protocol\nThis under egress.allow would allow it:\n  - {host: files.example.com, ports: [22]}\n",
        ),
        (
            "files.example.com --protocol udp",
            1,
            "  - {host: files.example.com, protocol: udp}\n",
        ),
        (
            "10.50.0.5:5432",
            1,
            "inside its range\nThis under egress.allow would allow it:\n  - {cidr: 10.50.0.5/32, ports: [5432]}\n",
        ),
        (
            "169.254.169.254:80",
            1,
            "denied: no rule can allow a node, the gateway, loopback or a link-local address\n",
        ),
        ("*.example.com", 2, "with no wildcard or range\n"),
    ] {
        let (code, output) = postern(
            &[
                &["egress", "explain", "-f", AWS],
                &question.split(' ').collect::<Vec<_>>()[..],
            ]
            .concat(),
        );
        let verdict: String = output
            .split_inclusive('\n')
            .filter(|line| !line.starts_with("Judged as "))
            .collect();
        assert!(
            code == status && verdict.ends_with(answer),
            "{question}: {code} {output}"
        );
    }
}

#[test]
fn explain_says_which_host_port_and_protocol_it_judged() {
    for (question, judged) in [
        ("files.example.com", "tls to files.example.com, port 443"),
        (
            "files.example.com:8443",
            "tcp to files.example.com, port 8443",
        ),
        (
            "ftp://files.example.com/pub",
            "tcp to files.example.com, port 21",
        ),
        (
            "postgres://me:secret@db.example.com/app",
            "tcp to db.example.com, port 5432",
        ),
        (
            "a.example/x?next=https://b.example/",
            "tls to a.example, port 443",
        ),
    ] {
        let (_, output) = postern(&["egress", "explain", "-f", AWS, question]);
        assert_eq!(
            output.lines().nth(1),
            Some(&*format!("Judged as {judged}.")),
            "{output}"
        );
    }
}

#[test]
fn a_file_saved_on_windows_means_what_a_clean_one_does() {
    let text = format!(
        "\u{feff}{}",
        std::fs::read_to_string(AWS).unwrap().replace('\n', "\r\n")
    );
    let saved = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(
        &saved,
        text.encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect::<Vec<_>>(),
    )
    .unwrap();
    let validate = |file: &str| postern(&["validate", "-o", "json", "-f", file]);
    assert_eq!(
        validate(saved.path().to_str().unwrap()),
        (0, validate(AWS).1)
    );
}

#[test]
fn a_wrong_call_exits_with_2_and_says_what_to_do() {
    for (arguments, advice) in [
        (
            &["validate", "-f", "missing.yaml"][..],
            "cannot read missing.yaml",
        ),
        (&["validate", "-f", "/dev/zero"], "over the limit of 16 MiB"),
        (
            &["render", "-f", AWS, "--pool", "worker", "--secrets", AWS],
            "did you mean `workers`?",
        ),
        (
            &["render", "-f", AWS, "--pool", "workers", "--secrets", AWS],
            "`cluster` is missing",
        ),
        (&["nodes", "list"], "set POSTERN_CONFIG"),
        (
            &["tokens", "create", "--gateway", "--ttl", "5"],
            "with its unit",
        ),
    ] {
        let (code, output) = postern(arguments);
        assert!(
            code == 2 && output.contains(advice),
            "{arguments:?}: {code} {output}"
        );
    }
}

#[test]
fn with_no_talosctl_a_file_with_patches_is_not_called_valid() {
    let (code, output) = postern(&[
        "validate",
        "-f",
        &AWS.replace("aws.yaml", "proxmox/cluster.yaml"),
    ]);
    assert!(
        code == 1 && output.contains("talosctl is not on PATH") && !output.contains("is valid"),
        "{output}"
    );
}

#[test]
fn every_preset_is_listed_with_its_risk() {
    let (code, output) = postern(&["egress", "presets"]);
    assert_eq!(
        (code, output.matches("  Risk: ").count()),
        (0, postern_policy::presets::all().len())
    );
}
