//! Who may do what in the console; how one signs in; and the trail that it leaves.

use std::collections::BTreeSet;
use std::process::Command;

use postern_lab::console::Console;
use postern_lab::{DIR, HUB, Lab, Output, lab_test};

use crate::clusters::write;
use crate::{HOSTS, assert_has};

const ROLES: [&str; 4] = ["viewer", "planner", "operator", "admin"];
/// The routes that each role adds to the role before it.
const ROUTES: [&str; 4] = [
    "/ /audit /backups /egress /events /health /infra /infra/output /nodes /nodes/show /tokens /users",
    "/infra/run",
    "/nodes/decide",
    "/backups/create /infra/cancel /tokens/create /tokens/revoke /users/create /users/revoke",
];
const OPEN_ROUTES: &str =
    "/console.css /console.js /icon.svg /sign-in /sign-out /sso/callback /sso/start";

/// Each name with the index of the least role that may use it.
fn with_ranks(lists: [&'static str; 4]) -> impl Iterator<Item = (&'static str, usize)> {
    lists
        .into_iter()
        .enumerate()
        .flat_map(|(rank, names)| names.split(' ').map(move |name| (name, rank)))
}

/// A user for each role, named after it, with a config in `ROLE.yaml`.
fn make_users(lab: &Lab) {
    for role in ROLES {
        let user = lab.json(&format!("users create the-{role} --role {role}"));
        let config =
            serde_json::json!({"hub": user["hub"], "pin": user["pin"], "token": user["token"]});
        write(&format!("{role}.yaml"), config.to_string());
    }
}

#[test]
fn every_route_of_the_console_has_a_rule_and_holds_each_role_to_it() {
    lab_test(&[], |lab| {
        lab.start_hub();
        make_users(lab);
        let source = include_str!("../../../hub/server/src/console/routes.rs");
        let declared: BTreeSet<&str> = source
            .split('"')
            .skip(1)
            .step_by(2)
            .filter(|it| it.starts_with('/'))
            .collect();
        assert_eq!(
            declared,
            with_ranks(ROUTES)
                .map(|(path, _)| path)
                .chain(OPEN_ROUTES.split(' '))
                .collect()
        );

        let stranger = Console::start(lab, "stranger", "");
        let consoles =
            ROLES.map(|role| Console::start(lab, role, &format!("--config {role}.yaml")));
        consoles
            .iter()
            .for_each(|console| assert_eq!(console.sign_in().status, 303));
        for (path, least) in with_ranks(ROUTES) {
            let ask = |console: &Console| match path {
                _ if least > 0 => console.post(path, ""),
                "/events" => console.send(path, &["--max-time", "2"]),
                _ => console.get(path),
            };
            assert_eq!(ask(&stranger).status, 401, "{path}");
            for (rank, console) in consoles.iter().enumerate() {
                let answer = ask(console);
                let expected: &[u16] = if rank < least {
                    &[403]
                } else {
                    &[200, 303, 400, 404]
                };
                assert!(
                    expected.contains(&answer.status),
                    "{} got {} for {path}",
                    ROLES[rank],
                    answer.status
                );
                assert_has(
                    &answer.head,
                    "content-security-policy: default-src 'none'; script-src 'self'; style-src 'self';",
                );
            }
            // Another port of this host is the same site, and would be sent the cookie.
            for origin in ["Origin: http://127.0.0.1:1", "Origin: null", "Origin:"]
                .iter()
                .filter(|_| least > 0)
            {
                let answer = consoles[3].send(path, &["--header", origin, "--data", ""]);
                assert_has(&answer.body, "not sent from the console");
            }
        }
    });
}

#[test]
fn a_role_for_one_cluster_finds_nothing_of_another_on_any_route() {
    lab_test(&["dig"], |lab| {
        lab.start_hub();
        lab.start_gateway(&[]);
        let mut machines = Vec::new();
        let [own, other] = ["okapi", "zebra"].map(|name| {
            lab.apply(&HOSTS.replace("name: site", &format!("name: {name}")))
                .ok();
            let (host, agent) = lab.join_host(name, "hosts");
            host.sh(&format!("dig +tries=1 {name}.example.net")).ok();
            machines.push((host, agent));
            postern_lab::wait_until("the denial is stored", || {
                !lab.list(&format!("flows --cluster {name}")).is_empty()
            });
            let node = lab.list(&format!("nodes list --cluster {name}")).remove(0);
            let token = lab.json(&format!("tokens create --cluster {name} --pool hosts"));
            [
                name,
                node["id"].as_str().unwrap(),
                token["id"].as_str().unwrap(),
            ]
            .map(str::to_owned)
        });
        let aimed_at = |[cluster, node, token]: &[String; 3], path: &str| {
            let id = if path.starts_with("/tokens") {
                token
            } else {
                node
            };
            format!(
                "cluster={cluster}&id={id}&node={node}&decision=approve&for={cluster}/hosts&kind=drift&run=1&name=mole&role=admin"
            )
        };
        let unmade = ["dodos", "0123456789ab", "ba9876543210"].map(str::to_owned);

        for (rank, role) in ROLES.into_iter().enumerate() {
            write(
                "user.yaml",
                lab.cli(&format!(
                    "users create the-{role} --role {role} --cluster okapi"
                ))
                .ok(),
            );
            let console = Console::start(lab, role, "--config user.yaml");
            console.sign_in();
            for (path, least) in with_ranks(ROUTES).filter(|(path, _)| *path != "/events") {
                let ask = |fields: &str| match least {
                    0 => console.send(&format!("{path}?{fields}"), &["--max-time", "5"]),
                    _ => console.post(path, fields),
                };
                let [plain, at_own] =
                    [String::new(), aimed_at(&own, path)].map(|fields| ask(&fields));
                for answer in [&plain, &at_own] {
                    assert!(
                        other.iter().all(|mark| !answer.body.contains(mark)),
                        "{role} {path}: {}",
                        answer.body
                    );
                }
                let is_of_the_hub = path.starts_with("/users");
                assert_eq!(
                    at_own.status == 403,
                    rank < least || is_of_the_hub,
                    "{role} {path}"
                );
                if ["/", "/audit", "/egress", "/nodes", "/tokens"].contains(&path) {
                    assert_has(&plain.body, "okapi");
                }

                let [at_other, at_unmade] = [&other, &unmade].map(|marks| {
                    let answer = ask(&aimed_at(marks, path));
                    let echoes = marks.iter().map(|mark| answer.body.matches(mark).count());
                    (answer.status, echoes.collect::<Vec<_>>())
                });
                assert_eq!(at_other, at_unmade, "{role} {path}");
                assert!(
                    least == 0 || [403, 404].contains(&at_other.0),
                    "{role} {path}"
                );
            }
            assert_eq!(
                console.send("/events", &["--max-time", "1"]).body.trim(),
                "data: changed"
            );
        }
    });
}

#[test]
fn a_link_works_once_revoking_ends_a_sign_in_and_the_trail_has_it_all() {
    lab_test(&[], |lab| {
        lab.start_hub();
        lab.apply(HOSTS).ok();
        make_users(lab);
        let console = Console::start(lab, "console", "--config admin.yaml");
        assert_has(&console.sign_in().head, "; HttpOnly; SameSite=Strict");
        assert_eq!(console.sign_in().status, 401);
        assert_has(
            &console.post("/tokens/create", "for=site/hosts").body,
            "postern_join_",
        );

        std::thread::scope(|scope| {
            let stream = scope.spawn(|| {
                console.send(
                    "/events",
                    &["--output", "-", "--write-out", "exit %{exitcode}"],
                )
            });
            std::thread::sleep(std::time::Duration::from_secs(2));
            lab.cli("users revoke the-admin --yes").ok();
            let body = stream.join().unwrap().body;
            assert!(
                body.starts_with("data: changed") && !body.ends_with("exit 28"),
                "it must be cut, and not time out: {body}"
            );
        });
        assert_eq!(console.get("/").status, 401);

        let trail = lab.list("audit --actor the-admin --limit 0 --config viewer.yaml");
        let actions: Vec<_> = trail
            .iter()
            .map(|record| record["action"].as_str().unwrap())
            .collect();
        assert_eq!(
            actions,
            ["console link given", "signed in", "token created"]
        );
        assert!(
            trail
                .iter()
                .all(|record| record["address"] == "10.10.0.1" && record["at"].is_string()),
            "{trail:?}"
        );
        assert_eq!(
            lab.list("audit --action user --subject the-admin --since 1h")
                .len(),
            2
        );
        assert_eq!(lab.list("audit --limit 1")[0]["action"], "user revoked");

        let viewer = Console::start(lab, "viewer", "--config viewer.yaml");
        viewer.sign_in();
        assert_eq!(
            viewer.post("/users/create", "name=mole&role=admin").status,
            403
        );
        let refusal = lab.list("audit --limit 1").remove(0);
        assert_eq!(
            ["actor", "action", "outcome", "subject"].map(|it| &refusal[it]),
            ["the-viewer", "user created", "refused", "mole"]
        );
    });
}

#[test]
fn a_teams_certificate_serves_browsers_is_renewed_from_its_files_and_leaves_the_pin_alone() {
    lab_test(&[], |lab| {
        let own = rcgen::generate_simple_self_signed([HUB.to_string()]).unwrap();
        write(
            "cert.pem",
            format!("\u{feff}{}", own.cert.pem().replace('\n', "\r\n")),
        );
        write("ca.pem", own.cert.pem());
        write("key.pem", own.signing_key.serialize_pem());
        let files = [
            "--tls-cert",
            "/run/lab/cert.pem",
            "--tls-key",
            "/run/lab/key.pem",
        ];
        lab.start_hub_with(|command| _ = command.args(files));
        lab.apply(HOSTS).ok();
        lab.start_gateway(&[]);
        lab.join_host("site", "hosts");

        let link = lab.json("console --no-open")["url"]
            .as_str()
            .unwrap()
            .to_owned();
        assert!(link.starts_with("https://10.10.0.10:8443/"), "{link}");
        let options = [
            "--silent",
            "--include",
            "--location",
            "--cookie",
            "",
            "--cacert",
            &format!("{DIR}/ca.pem"),
            &link,
        ];
        let answer = Output::of(Command::new("curl").args(options)).ok();
        assert_has(&answer, "SameSite=Strict; Secure");
        assert_has(&answer, "<h1>Overview</h1>");

        let options = [
            "--silent",
            "--cacert",
            &format!("{DIR}/ca.pem"),
            "https://10.10.0.10:8443/",
        ];
        let request = || Output::of(Command::new("curl").args(options));
        let is_trusted = || request().succeeded();
        let renewed = rcgen::generate_simple_self_signed([HUB.to_string()]).unwrap();
        write("cert.pem", renewed.cert.pem());
        postern_lab::wait_until("the hub has seen half of the new pair", || {
            assert!(is_trusted());
            lab.hub.as_ref().unwrap().log().contains("are not a pair")
        });
        write("ca.pem", renewed.cert.pem());
        assert_eq!(
            request().code,
            Some(60),
            "60 is curl's status for a certificate that it does not trust"
        );
        write("key.pem", renewed.signing_key.serialize_pem());
        postern_lab::wait_until("it serves the new one", is_trusted);
    });
}
