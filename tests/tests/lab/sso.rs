//! Single sign-on with a real provider, from real Chromium and the CLI.

use postern_lab::browser::{self, Browser};
use postern_lab::provider::{self, ISSUER, Provider, sign_in};
use postern_lab::{HUB, Lab, Output, Process, eventually, lab_test, wait_until};
use serde_json::json;

use crate::clusters::write;
use crate::console::look_at;
use crate::{AWS, HOSTS, assert_has};

/// Starts `postern login` with a config of this name, and returns the words of what it asks for.
fn begin_login(lab: &Lab, name: &str, flags: &str) -> (Process, Vec<String>) {
    let login = lab.start_cli(
        name,
        &format!(
            "--config {name}.yaml login {HUB} --pin {} {flags}",
            lab.pin()
        ),
    );
    let line = eventually("it says where to go", || {
        Some(login.log().split_once('\n')?.0.to_owned())
    });
    (login, line.split(' ').map(Into::into).collect())
}

fn log_in(lab: &Lab, browser: &Browser, subject: &str) -> Process {
    let (mut login, words) = begin_login(lab, subject, "");
    browser.forget_cookies();
    browser.open(&words[3]);
    sign_in(browser, subject);
    browser.wait_for("body", "signed in to Postern");
    login.finish();
    login
}

fn client(program: &str, arguments: &str) -> Output {
    let mut command = std::process::Command::new(program);
    Output::of(
        command
            .args(arguments.split(' '))
            .current_dir(postern_lab::DIR),
    )
}

#[test]
fn people_and_jobs_sign_in_and_whoever_is_removed_at_the_provider_loses_every_way_in() {
    let programs = [
        &browser::PROGRAMS[..],
        &[provider::PROGRAM, "kubectl", "talosctl"],
    ]
    .concat();
    lab_test(&programs, |lab| {
        let person = |name: &str, is_verified: bool| json!({"email": format!("{name}@example.com"), "email_verified": is_verified, "groups": ["ops"]});
        let mut people = json!({"dev": person("dev", true), "remote": person("remote", true), "unverified": person("unverified", false)});
        let mut provider = Provider::start(&people);
        lab.start_hub_with(|hub| provider.direct(hub));
        lab.apply(HOSTS).ok();
        lab.apply(AWS).ok();
        lab.cli("roles grant operator --group ops --cluster prod")
            .ok();
        let browser = Browser::start();

        // On a machine with no browser.
        let (mut login, words) = begin_login(lab, "remote", "--no-browser");
        browser.open(&words[1]);
        browser.type_into("input[name=user_code]", &format!("{}\n", words[6]));
        browser.click("button[form='op.deviceConfirmForm']");
        sign_in(&browser, "remote");
        assert_eq!(login.finish(), Some(0), "{}", login.log());
        assert_has(
            &login.log(),
            "signed in as sso:remote@example.com (operator of prod)",
        );

        assert_has(
            &log_in(lab, &browser, "unverified").log(),
            "has not verified the email address",
        );
        assert_has(
            &log_in(lab, &browser, "dev").log(),
            "signed in as sso:dev@example.com",
        );
        let dev = |arguments: &str| lab.cli(&format!("--config dev.yaml {arguments}"));
        write("kubeconfig", dev("kubeconfig prod").ok());
        write("talosconfig", dev("talosconfig prod").ok());
        let kubectl = || client("kubectl", "--kubeconfig kubeconfig get --raw /version").stderr;
        let talosctl = || client("talosctl", "--talosconfig talosconfig version").stderr;
        for answer in [kubectl(), talosctl()] {
            assert_has(&answer, "the cluster has no configured control plane");
        }
        let mut stream = lab.start_cli("stream", "--config dev.yaml flows --follow");

        browser.forget_cookies();
        browser.open(&format!("https://{HUB}:8443/"));
        browser.errors();
        look_at(&browser, "sign-in");
        browser.click("#sso");
        sign_in(&browser, "dev");
        browser.wait_for("#clusters", "prod");
        browser.wait_for("form.user", "operator of prod");
        assert!(stream.is_running());

        people.as_object_mut().unwrap().remove("dev");
        provider.set_people(&people);
        wait_until("the stream has ended", || !stream.is_running());
        browser.wait_for("h1", "Not signed in");
        assert_has(&dev("nodes list").stderr, "its session has ended");
        assert_has(&kubectl(), "You must be logged in");
        assert_has(&talosctl(), "the hub knows no user by this token");

        // The other session has been renewed meanwhile, each time with a new refresh token.
        assert_has(
            &lab.cli("--config remote.yaml whoami").ok(),
            "postern:sso:remote@example.com",
        );
        assert_eq!(lab.cli("--config remote.yaml logout").ok(), "signed out\n");
        assert_has(
            &lab.cli("--config remote.yaml whoami").stderr,
            "run `postern login`",
        );

        provider.0.kill();
        assert_has(
            &lab.cli("--config remote.yaml login --no-browser").stderr,
            "cannot use the OpenID provider",
        );
        lab.cli("roles grant planner --subject repo:acme/infra:pull_request --cluster prod")
            .ok();
        provider.restart();
        assert_has(&log_in(lab, &browser, "remote").log(), "signed in as");

        write(
            "job.jwt",
            format!(
                "{}\r\n",
                provider.job_token("repo:acme/infra:pull_request", &lab.pin())
            ),
        );
        let login = format!(
            "login {HUB}:8443 --pin {} --id-token-file job.jwt",
            lab.pin()
        );
        assert_has(&lab.cli(&login).stderr, "holds a user's token");
        lab.cli(&format!("--config job.yaml {login}")).ok();
        assert_has(
            &lab.cli("--config job.yaml apply -f cluster.yaml --dry-run")
                .ok(),
            "is unchanged",
        );
        assert_has(
            &lab.cli("--config job.yaml apply -f cluster.yaml").stderr,
            "that takes the role admin for cluster prod",
        );
        let users = lab.list("users list");
        assert_eq!(
            (&users[1]["name"], &users[1]["issuer"]),
            (&json!("ci:repo:acme/infra:pull_request"), &json!(ISSUER))
        );
    });
}

#[test]
fn a_browser_that_cannot_verify_the_hub_is_told_how_to_sign_in_and_gets_no_console() {
    lab_test(&[], |lab| {
        lab.start_hub();
        for path in ["/", "/nodes", "/sign-in?code=a"] {
            let page = client(
                "curl",
                &format!("--silent --insecure https://{HUB}:8443{path}"),
            )
            .ok();
            assert_has(&page, "postern login HOST:PORT --pin PIN");
        }
        let login = lab.cli(&format!(
            "--config new.yaml login {HUB} --pin {}",
            lab.pin()
        ));
        assert_has(&login.stderr, "this hub has no single sign-on");
    });
}
