//! The demo, the lab itself and the agent's binary.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use postern_lab::{Output, sandbox, wait_until};

use crate::assert_has;

#[test]
fn the_demo_tells_its_story_in_a_screen() {
    let story = Output::of(Command::new(sandbox::lab_program()).arg("demo")).ok();
    assert_has(&story, "SHA-256 intact");
    if ["etcd", "kube-apiserver", "kubectl"]
        .into_iter()
        .all(sandbox::has_program)
    {
        assert_eq!(
            story
                .split_once("kubectl get nodes\n")
                .unwrap()
                .1
                .matches(" Ready ")
                .count(),
            3,
            "{story}"
        );
    }
    assert!(
        story.lines().count() <= 40 && story.lines().all(|line| line.len() <= 100),
        "{story}"
    );
}

#[test]
fn the_demo_can_stay_and_be_entered_and_a_kill_leaves_nothing_of_it() {
    let mut demo = Command::new(sandbox::lab_program())
        .args(["demo", "--stay"])
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(demo.stdout.take().unwrap()).lines();
    let link = lines
        .find(|line| line.as_ref().unwrap().contains("http://127.0.0.1:"))
        .unwrap()
        .unwrap();
    assert!(lines.any(|line| line.unwrap().contains("a shell on")));
    let options = [
        "--silent",
        "--noproxy",
        "*",
        "--max-time",
        "30",
        "--location",
        "--cookie",
        "",
        link.trim(),
    ];
    assert_has(
        &Output::of(Command::new("curl").args(options)).ok(),
        "<h1>Overview</h1>",
    );
    let doors = sandbox::profile_dir().with_file_name("demo");
    let door =
        |name: &str, arguments: &[&str]| Output::of(Command::new(doors.join(name)).args(arguments));
    assert_eq!(
        door("postern", &["nodes", "list"])
            .ok()
            .matches("configured")
            .count(),
        3
    );
    assert_eq!(
        door("node", &["-c", "curl -s https://files.example.com"]).ok(),
        "203.0.113.1"
    );

    let namespace = door("node", &["-c", "readlink /proc/self/ns/pid"]).ok();
    let inhabitants = || {
        let links = std::fs::read_dir("/proc")
            .unwrap()
            .flatten()
            .flat_map(|entry| entry.path().join("ns/pid").read_link());
        links
            .filter(|link| link.as_os_str() == namespace.trim())
            .count()
    };
    assert!(inhabitants() >= 3);
    demo.kill().unwrap();
    demo.wait().unwrap();
    wait_until("every process of the lab is gone", || inhabitants() == 0);
    wait_until("the doors say so", || {
        door("postern", &["nodes", "list"])
            .stderr
            .contains("The lab is gone")
    });
}

#[test]
fn an_agent_with_bad_settings_names_the_variable_and_exits() {
    let pin = format!("sha256:{}", "0".repeat(64));
    for (settings, message) in [
        (&[][..], "POSTERN_HUB is not set"),
        (
            &[("POSTERN_HUB", "hub.example:7443")],
            "POSTERN_HUB: \"hub.example:7443\" is not IP:PORT",
        ),
        (
            &[("POSTERN_HUB", "127.0.0.1:1\r"), ("POSTERN_HUB_PIN", "abc")],
            "POSTERN_HUB_PIN: a pin is `sha256:`",
        ),
        (
            &[
                ("POSTERN_HUB", "127.0.0.1:1"),
                ("POSTERN_HUB_PIN", &pin),
                ("POSTERN_PLATFORM", "ec2"),
            ],
            "\"ec2\" is unknown",
        ),
    ] {
        let mut unshare = Command::new("unshare");
        unshare
            .args(sandbox::needs_user_namespace().then_some("--map-root-user"))
            .args(["--net", "env", "-i"]);
        let output = Output::of(
            unshare
                .args(
                    settings
                        .iter()
                        .map(|(name, value)| format!("{name}={value}")),
                )
                .arg(sandbox::agent()),
        );
        assert_eq!(output.code, Some(2));
        assert_has(&output.stderr, message);
    }
}
