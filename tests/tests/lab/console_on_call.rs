//! The console, in real Chromium, for someone who is in a hurry and on a phone.

use postern_lab::aws::Launch;
use postern_lab::browser::{Browser, PROGRAMS};
use postern_lab::console::Console;
use postern_lab::{Lab, eventually, lab_test, wait_until};
use serde_json::json;

use crate::clusters::write;
use crate::console::look_at;
use crate::{AWS, HOSTS, assert_downloads, one_host};

fn sign_in(lab: &Lab, flags: &str) -> (Console, Browser) {
    let (console, browser) = (Console::start(lab, "console", flags), Browser::start());
    browser.open(&console.link);
    (console, browser)
}

fn count(browser: &Browser, selector: &str) -> u64 {
    browser
        .script(&format!(
            "document.querySelectorAll({}).length",
            json!(selector)
        ))
        .as_u64()
        .unwrap()
}

#[test]
fn a_live_page_says_when_it_is_paused_or_stale_and_a_form_counts_once() {
    lab_test(&PROGRAMS, |lab| {
        lab.start_hub();
        lab.apply(HOSTS).ok();
        let (console, browser) = sign_in(lab, "");
        let go = |path: &str| browser.open(&format!("{}{path}", console.url));

        go("/tokens");
        let double_click = "(async () => { const form = document.querySelector('form.row');
            const send = () => fetch(form.action, {method: 'POST', body: new URLSearchParams(new FormData(form))});
            await Promise.all([send(), send()]); })()";
        browser.script(double_click);
        browser.click("button.main");
        browser.wait_for(".copyable", "postern_join_");
        assert_eq!(lab.list("tokens list").len(), 1);

        go("/users");
        browser.type_into("input[name=name]", "oncall\n");
        browser.wait_for(".copyable", "token: postern_user_");
        let config = browser.script("document.querySelector('.copyable pre').textContent");
        browser.reload();
        assert_eq!(
            browser.script("document.querySelector('.copyable pre').textContent"),
            config
        );

        go("/users");
        browser.script("getSelection().selectAllChildren(document.querySelector('#users td'))");
        browser.wait_for(
            "#paused:not([hidden])",
            "does not change while text is selected",
        );
        lab.cli("users create late --role viewer").ok();
        assert_eq!(
            browser.script(
                "refresh().then(() => document.querySelectorAll('#users tbody tr').length)"
            ),
            2
        );
        browser.script("getSelection().removeAllRanges()");
        browser.wait_for("#users", "late");

        lab.hub.as_ref().unwrap().freeze();
        browser.wait_for("#offline:not([hidden])", "may be out of date");
        lab.hub.as_ref().unwrap().thaw();
        wait_until("the warning goes", || {
            count(&browser, "#offline[hidden]") == 1
        });
    });
}

#[test]
fn an_operator_finds_what_is_wrong_and_is_offered_what_they_may_do() {
    lab_test(&PROGRAMS, |lab| {
        let long = "a-name-that-goes-on-for-as-long-as-it-may";
        lab.start(
            &HOSTS
                .replace("auto", "manual")
                .replace("name: hosts", &format!("name: {long}")),
        );
        lab.apply(&AWS.replace("name: prod\n", "name: presite\n"))
            .ok();
        let control = lab
            .scale_up("presite", "control", &Launch::group("prod-control"), 1)
            .remove(0);
        let machines = [(); 6].map(|()| lab.machine());
        let mut hosts: Vec<_> = machines
            .into_iter()
            .map(|host| {
                (
                    host.start("agent", &mut lab.agent_command(&host, "site", long, &[])),
                    host,
                )
            })
            .collect();
        wait_until("all wait", || lab.list("nodes list --pending").len() == 7);
        let nodes = lab.list("nodes list --cluster site");
        let field = |index: usize, name: &str| nodes[index][name].as_str().unwrap();
        write(
            "oncall.yaml",
            lab.cli("users create oncall --role operator").ok(),
        );
        let (console, browser) = sign_in(lab, "--config oncall.yaml");
        let go = |path: &str| browser.open(&format!("{}{path}", console.url));

        go("/nodes");
        assert_eq!(
            (
                count(&browser, "#pending .card"),
                count(&browser, "input[name=node]")
            ),
            (7, 6)
        );
        go(&format!("/nodes/show?id={}", control.id));
        assert_eq!(count(&browser, "#actions"), 0);

        go("/nodes?cluster=site&search=pending");
        (0..2).for_each(|index| browser.click(&format!("input[value^='{}']", field(index, "id"))));
        browser.click("button[value=reject]");
        browser.wait_for("h1", "reject these 2 nodes");
        assert_eq!(lab.list("nodes list --pending").len(), 7);
        browser.click("button[name=confirmed]");
        browser.wait_for("#decided", &format!("{} is rejected.", field(0, "name")));
        assert_eq!(
            browser.script("document.querySelector('input[type=search]').value"),
            "pending"
        );
        assert_eq!(count(&browser, "#pending .card"), 4);

        go(&format!("/nodes/show?id={}", field(2, "id")));
        browser.type_into("#reason", "half a thought");
        lab.cli(&format!(
            "nodes approve {}",
            (2..6)
                .map(|index| field(index, "id"))
                .collect::<Vec<_>>()
                .join(" ")
        ))
        .ok();
        browser.wait_for("#actions", "Revoke");
        assert_eq!(
            browser.script("[document.activeElement.id, document.activeElement.value]"),
            json!(["reason", "half a thought"])
        );
        hosts.clear();
        browser.wait_for("#node .warning.bad", "It is offline");
        assert_eq!(count(&browser, "#node .title .good"), 0);
        look_at(&browser, "offline-node");
        browser.set_screen(390, "light");
        assert_eq!(
            browser.script(
                "document.querySelector('#actions').getBoundingClientRect().top < innerHeight"
            ),
            true
        );

        go("/");
        browser.wait_for("#attention", "Backups are in the hub's own folder");
        wait_until("each offline node has a link", || {
            count(&browser, ".card:has(a[href='/nodes?cluster=site']) li a") == 4
        });
        look_at(&browser, "troubled-overview");
        browser.click("a[href='/nodes?cluster=site']");
        browser.wait_for("h1", "Nodes of site");
        assert_eq!(
            (
                count(&browser, "#pending .card"),
                count(&browser, "#others tbody tr")
            ),
            (0, 6)
        );
        look_at(&browser, "long-names");
        let host_name = nodes[3]["claims"]["hostname"].as_str().unwrap();
        for (search, found) in [
            ("offline", 6),
            (field(3, "fingerprint"), 1),
            (host_name, 6),
            ("tunnel+up", 0),
        ] {
            go(&format!("/nodes?cluster=site&search={search}"));
            assert_eq!(count(&browser, "#others tbody tr"), found, "{search}");
        }

        go(&format!("/nodes/show?id={}", field(2, "id")));
        browser.click("button[value=revoke]");
        browser.confirm();
        browser.wait_for("#decided", "is revoked");
    });
}

#[test]
fn denials_are_counted_once_filtered_and_paged_and_copy_stays_with_its_row() {
    lab_test(&[&PROGRAMS[..], &["dig"]].concat(), |lab| {
        let (host, _agent) = one_host(lab, &[]);
        let (console, browser) = sign_in(lab, "");
        let go = |path: &str| browser.open(&format!("{}{path}", console.url));
        host.sh("dig once.example.org A once.example.org AAAA once.example.org HTTPS")
            .ok();
        go("/egress");
        browser.wait_for("#denials", "this rule guesses 443");
        browser.wait_for("#charts", "1×");
        browser.script("document.querySelector('#denials [data-copy]').focus()");

        let names = (0..20).flat_map(|n| {
            [
                format!("real{n}.example.org"),
                format!("real{n}.example.org.svc.cluster.local"),
            ]
        });
        host.sh(&format!(
            "dig {}",
            names.clone().take(10).collect::<Vec<_>>().join(" ")
        ))
        .ok();
        browser.wait_for("#denials", "real4.example.org");
        assert_eq!(
            browser.script("document.activeElement.dataset.copy"),
            "- {host: once.example.org}"
        );

        host.sh(&format!(
            "dig {}",
            names.skip(10).collect::<Vec<_>>().join(" ")
        ))
        .ok();
        browser.wait_for("#denials", "Left out: 20 look-ups");
        assert!(
            !browser
                .script("document.querySelector('main').innerText")
                .as_str()
                .unwrap()
                .contains("cluster.local")
        );
        browser.click("#denials .pages a");
        browser.wait_for("#denials .pages", "Previous");
        assert_eq!(count(&browser, "#denials tbody tr"), 6);
        browser.type_into("input[name=filter]", "once\n");
        browser.wait_for("#denials tbody tr:only-child", "once.example.org");
        assert_eq!(
            lab.list("flows")
                .iter()
                .find(|flow| flow["host"] == "once.example.org")
                .unwrap()["count"],
            1
        );

        lab.apply("{name: site, pools: [{name: hosts, role: host, approval: auto}], network: {nodes: [10.20.0.0/16]}, egress: {mode: observe}}").ok();
        eventually("it only observes", || {
            host.curl("https://other.example.net/")
                .succeeded()
                .then_some(())
        });
        assert_downloads(&host, 4 << 20);
        browser.wait_for(
            "#charts .card:first-child li:first-child",
            "files.example.com",
        );
    });
}
