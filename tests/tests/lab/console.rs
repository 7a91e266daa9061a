//! The console, in real Chromium. Each page's pictures are left in `target/screenshots/`.

use std::fs;

use postern_lab::aws::Launch;
use postern_lab::browser::{Browser, PROGRAMS};
use postern_lab::console::Console;
use postern_lab::denial::{Denial, Evidence, assert_denied};
use postern_lab::{lab_test, sandbox, wait_until};
use serde_json::{Value, json};

use crate::clusters::write;
use crate::{AWS, HOSTS, assert_downloads, assert_has, infra_runs, worker};

const HOSTILE: &str = "<img src=x onerror=alert(1)>\x1b[31m";
const SHOWN: &str = r"<img src=x onerror=alert(1)>\u{1b}[31m";

/// Nothing may stick out of any screen, and the browser may have had nothing to complain of.
pub fn look_at(browser: &Browser, name: &str) {
    let folder = sandbox::profile_dir().with_file_name("screenshots");
    fs::create_dir_all(&folder).unwrap();
    for (width, scheme) in [
        (390, "dark"),
        (390, "light"),
        (1200, "dark"),
        (1200, "light"),
    ] {
        browser.set_screen(width, scheme);
        fs::write(
            folder.join(format!("{name}-{width}-{scheme}.png")),
            browser.screenshot(),
        )
        .unwrap();
        assert_eq!(
            browser.script("document.documentElement.scrollWidth"),
            width,
            "{name}"
        );
    }
    assert_eq!(browser.errors(), Vec::<Value>::new(), "{name}");
}

#[test]
fn an_operator_sees_a_node_come_approves_it_and_finds_the_rule_for_a_denial() {
    lab_test(&PROGRAMS, |lab| {
        lab.start(AWS);
        let (console, browser) = (Console::start(lab, "console", ""), Browser::start());
        let go = |path: &str| browser.open(&format!("{}{path}", console.url));
        browser.open(&console.link);
        browser.set_screen(1200, "light");
        browser.click("nav a[href='/nodes']");
        browser.wait_for("#others", "No machine has enrolled");
        assert_eq!(browser.script("document.cookie"), "");

        browser.script("window.isTheSamePage = true");
        let control = lab
            .scale_up("prod", "control", &Launch::group("prod-control"), 1)
            .remove(0);
        let fingerprint = lab.wait_for_node(&control.id, "pending")["fingerprint"].clone();
        browser.wait_for("#pending .verified", fingerprint.as_str().unwrap());
        browser.wait_for("#pending .verified", "111122223333");
        browser.click("input[name=node]");
        let worker = worker(lab);
        browser.wait_for("#others", "tunnel up");
        assert_eq!(
            browser.script(
                "window.isTheSamePage && document.querySelector('input[name=node]').checked"
            ),
            true
        );
        look_at(&browser, "nodes");

        browser.type_into("input[name=reason]", "it is the one that was launched\n");
        assert_eq!(
            lab.json(&format!("nodes show {}", control.id))["state"],
            "pending",
            "Enter approves nothing"
        );
        assert_eq!(
            browser.script("document.querySelector('input[name=node]').value.split('/')[1]"),
            fingerprint
        );
        assert_has(
            &lab.cli(&format!("nodes approve {}/0000-0000", control.id))
                .stderr,
            "has another key",
        );
        browser.click("button[value=approve]");
        browser.wait_for("#decided", &format!("{} is ", control.id));
        let id = lab.json(&format!("nodes show {}", control.id))["id"].clone();
        control.wait_until_healthy();
        // A new node's row has the stage of its first start in place of its state.
        let row = json!(format!("#others tbody tr:has(a[href$={id}])"));
        wait_until("its row follows it", || {
            let node = lab.json(&format!("nodes show {}", control.id));
            let standing = node["stage"]["name"].as_str().unwrap_or("configured");
            let text = browser.script(&format!("document.querySelector({row})?.innerText"));
            node["state"] == "configured" && text.as_str().is_some_and(|it| it.contains(standing))
        });

        go("/egress");
        assert_downloads(&worker.host, 8 << 20);
        assert_denied(
            &worker.host,
            "https://other.example.net/",
            Denial::Lookup,
            Evidence::FlowRecord(lab, "no-rule"),
        );
        browser.wait_for("#denials .copyable pre", "other.example.net");
        let rule = browser.script("document.querySelector('#denials .copyable pre').textContent");
        browser.wait_for("#charts", "files.example.com");
        browser.type_into("input[name=explain]", "quay.io\n");
        browser.wait_for("#explanation", "denied");
        look_at(&browser, "egress");
        lab.apply(&format!("{AWS}    {}\n", rule.as_str().unwrap()))
            .ok();
        lab.cli("egress explain --cluster prod other.example.net")
            .ok();
        browser.wait_for("#denials", "allowed now");

        go("/nodes?search=CONTROL");
        browser.click("#others tbody a");
        browser.wait_for(
            "#node table",
            "approved by admin: it is the one that was launched",
        );
        look_at(&browser, "node");
        go("/");
        browser.wait_for("#clusters", "of 2 configured and healthy");
        browser.wait_for("#traffic", " MiB");
        look_at(&browser, "overview");

        go("/tokens");
        browser.click("button.main");
        browser.wait_for(".copyable", "--pool control --token postern_join_");
        look_at(&browser, "new-token");
        go("/tokens");
        look_at(&browser, "tokens");
        browser.click("button.bad");
        browser.wait_for("#tokens", "revoked");
        go("/backups");
        browser.click("button[name=cluster][value='']");
        browser.wait_for("table", "just now");
        look_at(&browser, "backups");
        go("/users");
        browser.type_into("input[name=name]", "oncall\n");
        browser.wait_for(".copyable", "token: postern_user_");
        go("/users");
        look_at(&browser, "users");
        browser.click("button.bad");
        browser.confirm();
        browser.wait_for("#users tbody tr:only-child", "admin");
        go("/audit");
        browser.wait_for("#records", "user revoked");
        look_at(&browser, "audit");

        browser.click("form.user button");
        browser.wait_for("main", "not signed in");
        browser.open(&console.link);
        browser.wait_for("main", "link has been used");
    });
}

#[test]
#[ignore = "slow: ./dev test --all"]
fn a_run_is_planned_applied_and_followed_and_an_upgrade_is_begun() {
    lab_test(&[&PROGRAMS[..], &infra_runs::PROGRAMS].concat(), |lab| {
        let _moto = infra_runs::start_slow(lab, &[]);
        let (console, browser) = (Console::start(lab, "console", ""), Browser::start());
        browser.open(&console.link);
        browser.click("nav a[href='/infra']");
        browser.click("button[value=plan]");
        browser.wait_for(".terminal", "Plan: 2 to add");
        browser.click("button[value=apply]");
        browser.wait_for(".terminal", "waiting <b>");
        assert_eq!(
            browser.script("document.querySelector('.terminal').children.length"),
            0
        );
        assert_eq!(
            browser.script(r"document.body.textContent.includes('\x1b')"),
            false
        );
        write("go", "");
        browser.wait_for(".terminal", "Apply complete! Resources: 2 added");
        browser.wait_for("#summary h2", "succeeded");
        look_at(&browser, "infra");

        browser.click("button[value=upgrade]");
        browser.confirm();
        browser.wait_for("#runs", "3: upgrade");
    });
}

#[test]
#[ignore = "slow: ./dev test --all"]
fn a_page_offers_only_the_plan_that_it_shows_and_a_plan_that_deletes_asks() {
    lab_test(&[&PROGRAMS[..], &infra_runs::PROGRAMS].concat(), |lab| {
        let _moto = infra_runs::start_slow(lab, &[]);
        write("go", "");
        lab.cli("infra apply prod --yes").ok();
        lab.cli("infra plan prod").ok();
        write(
            "other.yaml",
            lab.cli("users create other --role admin").ok(),
        );
        let (console, browser) = (Console::start(lab, "console", ""), Browser::start());
        browser.open(&console.link);
        browser.click("nav a[href='/infra']");
        browser.wait_for(".terminal", "No changes");
        browser.script("getSelection().selectAllChildren(document.querySelector('.terminal'))");
        browser.wait_for("#paused:not([hidden])", "while text is selected");

        lab.apply(&infra_runs::with_nat().replace("ami-0", "ami-1"))
            .ok();
        lab.cli("--config other.yaml infra plan prod").ok();
        browser.click("button[value=apply]");
        browser.wait_for(
            "main",
            "Run 3 left no plan, or that was applied or superseded",
        );

        browser.open(&format!("{}/infra?cluster=prod&run=3", console.url));
        browser.click("#newer a");
        browser.wait_for("#summary", "-/+ terraform_data.slow");
        browser.click("button[value=apply]");
        browser.wait_for("h1", "Plan 4 deletes these");
        assert_eq!(lab.list("infra runs prod").len(), 4);
        browser.click("button[name=confirmed]");
        browser.wait_for(".terminal", "waiting");
        browser.reload();
        browser.click("form[action='/infra/cancel'] button");
        browser.confirm();
        browser.wait_for("#summary h2", "cancelled");
        browser.wait_for("#summary", "the last apply has not finished");
        assert_eq!(lab.list("infra runs prod").len(), 5);
    });
}

#[test]
fn markup_and_escapes_stay_text_in_a_page_and_in_a_terminal() {
    lab_test(&PROGRAMS, |lab| {
        lab.start(&HOSTS.replace("auto", "manual"));
        let host = lab.machine();
        write("name", HOSTILE);
        let rename = "cat /run/lab/name > /proc/sys/kernel/hostname && exec \"$0\"";
        let agent = host.start(
            "agent",
            &mut lab.agent_command(
                &host,
                "site",
                "hosts",
                &["unshare", "--uts", "sh", "-c", rename],
            ),
        );
        agent.wait_for_log("postern nodes approve");
        let id = lab.list("nodes list")[0]["id"].as_str().unwrap().to_owned();
        postern_lab::Output::of(
            lab.cli_command(&format!("nodes approve {id} --reason"))
                .arg(HOSTILE),
        )
        .ok();
        agent.wait_for_log(" is up at ");
        host.sh(r"dig +tries=1 '<i>\027x.example.net'").ok();

        let (console, browser) = (Console::start(lab, "console", ""), Browser::start());
        browser.open(&console.link);
        for (path, selector, text) in [
            (
                &*format!("/nodes/show?id={id}"),
                ".claimed",
                "<img src=x onerror=alert(1)>",
            ),
            (&*format!("/nodes/show?id={id}"), "#node table", SHOWN),
            ("/audit", "#records", SHOWN),
            ("/egress", "#denials", "x.example.net"),
            (
                "/egress?explain=%22%3E%3Cimg%20src=x%3E",
                "#explanation",
                "not a destination",
            ),
        ] {
            browser.open(&format!("{}{path}", console.url));
            browser.wait_for(selector, text);
            assert_eq!(
                browser.script("document.querySelectorAll('main img, main i').length"),
                0,
                "{path}"
            );
            assert!(
                !browser
                    .script("document.body.textContent")
                    .as_str()
                    .unwrap()
                    .contains('\x1b'),
                "{path}"
            );
        }
        for (command, text) in [
            ("audit", SHOWN),
            (&format!("nodes show {id}"), SHOWN),
            ("flows", "x.example.net"),
        ] {
            let output = lab.cli(command).ok();
            assert_has(&output, text);
            assert!(!output.contains('\x1b'), "{output}");
        }
    });
}
