//! The `.deb` and the tarball, as someone who has no checkout gets them.

use std::fs;
use std::path::Path;
use std::process::Command;

use postern_lab::denial::{Denial, Evidence, assert_denied};
use postern_lab::{DIR, GATEWAY, Host, Output, RESOLVER, internet, lab_test, sandbox};

use crate::{assert_downloads, assert_has};

/// On a root of its own, which has nothing but the record of the libraries that this machine has.
const DPKG: &str =
    "dpkg --root $PWD/root --log /dev/null --force-script-chrootless --path-include '*'";

fn sh(script: &str) -> String {
    let mut command = Command::new("sh");
    Output::of(
        command
            .args(["-ec", script])
            .current_dir(DIR)
            .env("SOURCE_DATE_EPOCH", "1700000000"),
    )
    .ok()
}

/// A shell in which `postern` and `postern-agent` are the installed ones, with no config named.
fn shell(host: &Host, script: &str) -> Command {
    let mut command = host.command("sh");
    command.args(["-ec", script]).env(
        "PATH",
        format!("{DIR}/root/usr/bin:{}", std::env::var("PATH").unwrap()),
    );
    command.env_remove("POSTERN_CONFIG");
    command
}

#[test]
fn what_dpkg_installs_carries_a_download_by_the_manuals_steps() {
    lab_test(&["dpkg", "dpkg-deb", "objdump"], |lab| {
        let (postern, agent) = (sandbox::postern(), sandbox::agent());
        sh(&format!(
            "{}/../packaging/pack.sh {postern:?} {agent:?} dist",
            env!("CARGO_MANIFEST_DIR")
        ));
        assert_eq!(
            sh("cd dist; sha256sum --check postern_*.sha256")
                .matches(": OK")
                .count(),
            2
        );
        sh(&format!(
            "mkdir -p root/var/lib/dpkg unpacked; dpkg-query --status libc6 libgcc-s1 > root/var/lib/dpkg/status
             {DPKG} --install dist/postern_*.deb
             tar -xf dist/postern_*.tar.gz -C unpacked; diff -r unpacked/usr root/usr; rm -r unpacked dist"
        ));
        assert_has(
            &sh(&format!("{DPKG} --status postern")),
            "Status: install ok installed",
        );
        assert_has(
            &sh("cat root/usr/share/bash-completion/completions/postern"),
            "gateways",
        );
        for name in ["hub", "gateway", "agent"] {
            let unit = sh(&format!(
                "cat root/usr/lib/systemd/system/postern-{name}.service"
            ));
            let value = |key: &str| unit.lines().find_map(|line| line.strip_prefix(key));
            sh(&format!("root{} --help", value("ExecStart=").unwrap()));
            if let Some(user) = value("User=").filter(|_| sandbox::has_program("systemd-sysusers"))
            {
                assert_has(&sh("cat root/etc/passwd"), &format!("{user}:x:"));
            }
        }

        let (server, machine) = (lab.gateway_host.clone(), lab.machine());
        server.set_resolver(internet::DNS);
        let serve = format!("exec postern serve --data-dir state --advertise {GATEWAY}");
        let serve = server.start("serve", &mut shell(&server, &serve));
        serve.wait_for_log("the gateway is ready");
        let steps = format!(
            "install -D -m 600 state/admin.yaml ~/.config/postern/config.yaml
             postern apply -f {DIR}/root/usr/share/doc/postern/examples/hosts.yaml
             token=$(postern tokens create --cluster site --pool hosts | awk '$1 == \"token\" {{ print $2 }}')
             postern user-data --cluster site --pool hosts --token $token > {}",
            machine.path("postern.env").display()
        );
        Output::of(&mut shell(&server, &steps)).ok();
        machine.set_resolver(RESOLVER);
        let join = "mount -t tmpfs state /var/lib; exec env $(cat postern.env) postern-agent";
        let agent = machine.start("agent", &mut shell(&machine, join));
        agent.wait_for_log(" is up at ");
        assert_downloads(&machine, 5_000_000);
        let control = Evidence::Control(&machine, "https://files.example.com/");
        assert_denied(
            &machine,
            "https://other.example.net/",
            Denial::Lookup,
            control,
        );

        fs::write(
            format!("{DIR}/root/etc/postern/hub.env"),
            "POSTERN_ADVERTISE=10.10.0.10\n",
        )
        .unwrap();
        sh(&format!("{DPKG} --remove postern"));
        let is_left = |path: &str| Path::new(DIR).join("root").join(path).exists();
        assert!(!is_left("usr/bin/postern") && is_left("etc/postern/hub.env"));
    });
}
