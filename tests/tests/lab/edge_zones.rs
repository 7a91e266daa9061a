//! An edge in several zones, with its store in PostgreSQL: real OpenTofu against moto, and the instances' own scripts.

use std::fs;
use std::net::Ipv4Addr;
use std::process::Command;
use std::time::Duration;

use postern_lab::aws::moto::Moto;
use postern_lab::aws::{ACCOUNT, REGION};
use postern_lab::{
    DIR, Host, Lab, Output, Process, internet, lab_test, postgres, sandbox, wait_until, within,
};
use postern_talos::yaml;
use serde_json::{Value, json};

use crate::aws_account::{Account, outputs_of};
use crate::clusters::write;
use crate::{HOSTS, assert_has};

const PROGRAMS: [&str; 7] = [
    "tofu",
    "terraform-provider-aws",
    "moto_server",
    "aws",
    "python3",
    "postgres",
    "openssl",
];
/// The password has characters that are special to a shell and to systemd.
const PASSWORD: &str = "hunter$2'";
const CONFIG: &str = ".config/postern/config.yaml";
const BOOT_TIMEOUT: Duration = Duration::from_secs(300);

struct Story<'a> {
    account: Account<'a>,
    image: String,
    /// `hub`, `gateway`, `hub-b` and `gateway-b`.
    hosts: [Host; 4],
    database: (Host, Process),
    secret: String,
}

impl<'a> Story<'a> {
    fn new(lab: &'a Lab) -> Self {
        let moto = Moto::start();
        let text = |call: &str| moto.aws(call).as_str().unwrap().to_owned();
        let image = text("ec2 describe-images --owners amazon --query Images[0].ImageId");
        let secret = text("secretsmanager create-secret --name database --query ARN");
        let in_b =
            |name: &str, number: u8| Host::new(name, Ipv4Addr::new(10, 10, 0, number)).plug_in();
        let hosts = [
            lab.hub_host.clone(),
            lab.gateway_host.clone(),
            in_b("hub-b", 74),
            in_b("gateway-b", 75),
        ];
        hosts
            .iter()
            .for_each(|host| host.set_resolver(internet::DNS));
        Self {
            account: Account { lab, moto },
            image,
            hosts,
            database: database(),
            secret,
        }
    }

    fn sql(&self, database: &str, statement: &str) -> String {
        let sockets = self.database.0.path("");
        postgres::sql(
            &format!(
                "host={} port=6432 user=postern dbname={database}",
                sockets.display()
            ),
            statement,
        )
    }

    /// Makes an empty database, and puts its URL and its CA into the secret.
    fn name_database(&self, name: &str) {
        self.sql(
            "postgres",
            &format!(
                "ALTER USER postern PASSWORD '{}'",
                PASSWORD.replace('\'', "''")
            ),
        );
        self.sql("postgres", &format!("CREATE DATABASE {name}"));
        let ca = fs::read_to_string(self.database.0.path("ca.pem")).unwrap();
        write(
            "secret",
            format!(
                "postgres://postern:{PASSWORD}@10.10.0.20:6432/{name}?sslmode=verify-full\n{ca}"
            ),
        );
        let call = format!(
            "put-secret-value --secret-id {} --secret-string file://{DIR}/secret",
            self.secret
        );
        self.account.moto.aws(&format!("secretsmanager {call}"));
    }

    fn assert_empty(&self, database: &str) {
        assert_eq!(
            self.sql(
                database,
                "SELECT count(*) FROM pg_tables WHERE schemaname = 'public'"
            ),
            "0\n"
        );
    }

    fn sh(&self, script: &str) -> String {
        Output::of(
            self.account
                .moto
                .direct(Command::new("sh").args(["-ec", script]).current_dir(DIR)),
        )
        .ok()
    }

    /// The CLI on a hub's machine, since moto's public addresses are loopback's.
    fn list_at(&self, host: &Host, what: &str) -> Vec<Value> {
        let list = format!(
            "{} --config {DIR}/{CONFIG} {what} list -o json",
            sandbox::postern().display()
        );
        serde_json::from_str(&host.sh(&list).stdout).unwrap_or_default()
    }

    fn assert_whole(&self) {
        let pairs = |what: &str, fields: [&str; 2]| {
            let mut all: Vec<_> = self.list_at(&self.hosts[0], what);
            all.sort_by_key(|it| it[fields[0]].to_string());
            Value::from_iter(all.iter().map(|it| json!([it[fields[0]], it[fields[1]]])))
        };
        assert_eq!(
            pairs("hubs", ["address", "running"]),
            json!([["10.10.0.10:7443", true], ["10.10.0.74:7443", true]])
        );
        assert_eq!(
            pairs("gateways", ["endpoint", "zone"]),
            json!([
                ["10.10.0.11:51820", "eu-west-1a"],
                ["10.10.0.75:51820", "eu-west-1b"]
            ])
        );
    }

    fn volumes(&self) -> Vec<Value> {
        let call = "ec2 describe-volumes --filters Name=tag:postern:edge,Values=postern --query Volumes[].VolumeId";
        serde_json::from_value(self.account.moto.aws(call)).unwrap()
    }
}

fn bucket() -> String {
    format!("s3://postern-{ACCOUNT}-{REGION}")
}

/// Starts a database that takes only TLS and a password, and has its own CA, as RDS does.
fn database() -> (Host, Process) {
    let host = postgres::machine("local all all trust\nhostssl all all all scram-sha-256\n");
    host.sh(
        "new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc'
         $new -subj /CN=ca -keyout ca.key -out ca.pem
         $new -subj /CN=10.10.0.20 -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key \
             -addext subjectAltName=IP:10.10.0.20 -addext basicConstraints=CA:FALSE",
    )
    .ok();
    let files = [("cert", "server.pem"), ("key", "server.key")];
    let files =
        files.map(|(kind, file)| format!("--ssl_{kind}_file={}", host.path(file).display()));
    let options = ["--port=6432", "--ssl=on", "--fsync=off"].map(String::from);
    let process = postgres::start(&host, &[&options[..], &files].concat());
    (host, process)
}

fn wait_for_console(instance: &Process, text: &str) {
    within(BOOT_TIMEOUT, &format!("an instance says {text:?}"), || {
        instance.log().contains(text).then_some(())
    });
}

#[test]
#[ignore = "slow: ./dev test --all"]
fn an_edge_in_one_zone_gains_a_zone_and_a_database_and_keeps_its_store() {
    lab_test(&PROGRAMS, |lab| {
        let story = Story::new(lab);
        let (account, [hub, gateway, hub_b, gateway_b]) = (&story.account, &story.hosts);
        let up = account.launch(&format!(
            "up --operators 203.0.113.7 --zones a --image {}",
            story.image
        ));
        let instances = [hub, gateway].map(|host| account.boot(host));
        let first = outputs_of(up);
        account.apply(HOSTS);
        let (volumes, gateway_id) = (
            story.volumes(),
            story.list_at(hub, "gateways")[0]["id"].clone(),
        );

        let refusal = |flags: &str| account.cli(&format!("edge upgrade --yes {flags}")).stderr;
        let said = refusal("--database-secret postgres://postern:hunter2@db/postern");
        assert!(
            said.contains("never the URL itself") && !said.contains("hunter2"),
            "{said}"
        );
        assert_has(
            &refusal(&format!("--database-secret {}", story.secret)),
            "or it is empty",
        );
        assert_has(&refusal("--zones a,z"), "there is no zone eu-west-1z");

        story.name_database("edge");
        drop(instances);
        let upgrade = account.launch(&format!(
            "upgrade --zones a,b --database-secret {}",
            story.secret
        ));
        assert_has(&upgrade.log(), "only after `postern infra apply`");
        let place = |text: &str| {
            upgrade
                .log()
                .find(text)
                .unwrap_or_else(|| panic!("{text}\n{}", upgrade.log()))
        };
        assert!(
            place("aws_eip.this[\"hub-b\"]: Creation complete")
                < place("aws_autoscaling_group.this[\"hub\"]: Destroying")
        );
        let early = [hub_b, gateway_b].map(|host| account.boot(host));
        wait_for_console(&early[0], "only the first hub puts it there");
        story.assert_empty("edge");
        let [first_hub, _gateway] = [hub, gateway].map(|host| account.boot(host));
        let grown = outputs_of(upgrade);

        story.assert_whole();
        wait_until("the old store is gone", || {
            !hub.path("volume/data/hub.db").exists()
        });
        assert!(
            story
                .list_at(hub, "gateways")
                .iter()
                .any(|it| it["id"] == gateway_id)
        );
        let now = story.volumes();
        assert!(
            volumes.len() == 2 && now.len() == 4 && volumes.iter().all(|id| now.contains(id)),
            "{volumes:?} {now:?}"
        );
        for kept in [
            "/hub_address",
            "/egress_addresses/0",
            "/key_secret",
            "/edge/vpc_id",
            "/edge/subnet_ids/0",
        ] {
            assert_eq!(grown.pointer(kept).unwrap(), first.pointer(kept).unwrap());
        }
        let hubs = [0, 1]
            .map(|hub| grown["hub_addresses"][hub].as_str().unwrap())
            .join(",");
        let config =
            yaml::parse_one(&fs::read_to_string(format!("{DIR}/{CONFIG}")).unwrap()).unwrap();
        assert_eq!(config.text_at("hub"), Some(&*hubs));
        assert_has(
            &account.cli("tokens create --gateway").ok(),
            "10.10.0.10:7443,10.10.0.74:7443",
        );
        let stored = story.sh(&format!(
            "for it in json tfstate; do aws s3 cp {}/edges/postern.$it -; done",
            bucket()
        ));
        for text in [
            stored,
            account.user_data("postern-hub"),
            first_hub.log(),
            early[0].log(),
        ] {
            assert!(!text.contains("hunter"), "{text}");
        }
        assert_has(
            &refusal("--zones a"),
            "this would delete aws_ebs_volume.data[\"gateway-b\"]",
        );

        drop(first_hub);
        wait_until("the other hub has both gateways", || {
            story
                .list_at(hub_b, "hubs")
                .get(1)
                .is_some_and(|it| it["leader"] == true && it["gateways"] == 2)
        });
        assert_eq!(story.list_at(hub_b, "clusters")[0]["name"], "site");

        story.name_database("wrong");
        let volume = hub.sh("grep -o -m 1 '^vol-.*' user-data").ok();
        let from = format!(
            "--instance-id {} --device /dev/sdf",
            account.instance_id(hub)
        );
        account
            .moto
            .aws(&format!("ec2 detach-volume --volume-id {volume} {from}"));
        wait_for_console(
            &account.boot(hub),
            "the database holds no store, though this edge has had one",
        );
        story.assert_empty("wrong");
    });
}

#[test]
#[ignore = "slow: ./dev test --all"]
fn a_new_edge_starts_on_its_database_in_two_zones_and_is_upgraded_a_zone_at_a_time() {
    lab_test(&PROGRAMS, |lab| {
        let story = Story::new(lab);
        let account = &story.account;
        story.name_database("edge");
        let flags = format!("--image {} --database-secret {}", story.image, story.secret);
        let up = account.launch(&format!("up --operators 203.0.113.7 {flags}"));
        let instances = story.hosts.each_ref().map(|host| account.boot(host));
        assert_eq!(
            outputs_of(up)["egress_addresses"].as_array().unwrap().len(),
            2
        );
        story.assert_whole();
        instances[1].wait_for_log("level with the gateway");
        assert!(
            story
                .hosts
                .iter()
                .all(|host| !host.path("volume/data/hub.db").exists())
        );
        let opened = "ec2 describe-security-group-rules --query SecurityGroupRules[?ToPort==`6432`].IsEgress";
        assert_eq!(account.moto.aws(opened), json!([true]));
        assert_has(&account.cli("edge upgrade").stderr, "No changes.");

        // The first zone's new instances are not booted, as if the release were broken.
        let ids = || story.hosts.each_ref().map(|host| account.instance_id(host));
        let ([hub, gateway, hub_b, gateway_b], old_ids) = (instances, ids());
        let replaced = || Vec::from_iter(ids().iter().zip(&old_ids).map(|(new, old)| new != old));
        drop([hub, gateway]);
        write(
            "newer",
            [fs::read(sandbox::postern()).unwrap(), b"newer".into()].concat(),
        );
        for _ in 0..2 {
            let said = account
                .cli("edge upgrade --yes --binary newer --wait 2s")
                .stderr;
            assert_has(
                &said,
                "Waiting for the other zones before gateway-b and hub-b",
            );
            assert_has(&said, "they are not up yet");
            assert_eq!(replaced(), [true, true, false, false]);
        }
        let first_zone = [0, 1].map(|host| account.boot(&story.hosts[host]));
        wait_for_console(&first_zone[1], "the gateway is ready");
        drop([hub_b, gateway_b]);
        let upgrade = account.launch("upgrade --binary newer");
        let second_zone = [2, 3].map(|host| account.boot(&story.hosts[host]));
        outputs_of(upgrade);
        assert_eq!(replaced(), [true; 4]);
        story.assert_whole();

        drop([first_zone, second_zone]);
        account.cli("edge destroy --yes").ok();
        assert_eq!(
            account
                .moto
                .aws("ec2 describe-vpcs --query Vpcs[?!IsDefault]"),
            json!([])
        );
        assert_eq!(story.sql("edge", "SELECT count(*) FROM gateways"), "2\n");
    });
}
