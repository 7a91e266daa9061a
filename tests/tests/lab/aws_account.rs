//! From an empty account to a cluster's network and back: real OpenTofu and the real AWS provider, against moto.
//!
//! The steps are one test because each is slow, and depends on the one before.

use std::fs;
use std::process::Command;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use postern_lab::aws::moto::Moto;
use postern_lab::{DIR, Host, Lab, Output, Process, internet, lab_test, sandbox, within};
use serde_json::{Value, json};

use crate::clusters::write;
use crate::infra_runs::{FILE, pin_module};
use crate::{assert_has, iam};

const APPLY_TIMEOUT: Duration = Duration::from_secs(600);

pub struct Account<'a> {
    pub lab: &'a Lab,
    pub moto: Moto,
}

impl Account<'_> {
    /// The CLI, with the config that `edge up` writes. It runs beside the hub, since moto's public addresses are loopback's.
    fn command(&self, arguments: &str) -> Command {
        let mut command = self.lab.hub_host.command(sandbox::postern());
        self.moto.direct(
            command
                .args(arguments.split(' '))
                .current_dir(DIR)
                .env_remove("POSTERN_CONFIG"),
        );
        command
    }

    pub fn cli(&self, arguments: &str) -> Output {
        Output::of(&mut self.command(arguments))
    }

    pub fn apply(&self, file: &str) {
        write("cluster.yaml", file);
        self.cli("apply -f cluster.yaml").ok();
    }

    fn group(&self, name: &str) -> Value {
        self.moto.aws(&format!(
            "autoscaling describe-auto-scaling-groups --auto-scaling-group-names {name}"
        ))["AutoScalingGroups"][0]
            .take()
    }

    fn template(&self, name: &str) -> Value {
        let call = format!(
            "ec2 describe-launch-template-versions --launch-template-name {name} --versions $Latest"
        );
        self.moto.aws(&call)["LaunchTemplateVersions"][0]["LaunchTemplateData"].take()
    }

    pub fn user_data(&self, name: &str) -> String {
        String::from_utf8(
            BASE64_STANDARD
                .decode(self.template(name)["UserData"].as_str().unwrap())
                .unwrap(),
        )
        .unwrap()
    }

    /// Runs `edge up` or `edge upgrade`, and boots what it launches on the lab's two machines.
    fn bring_up(&self, arguments: &str) -> (Value, [Process; 2]) {
        let edge = self.launch(arguments);
        let instances = [&self.lab.hub_host, &self.lab.gateway_host].map(|host| self.boot(host));
        (outputs_of(edge), instances)
    }

    /// Starts `edge up` or `edge upgrade`, and returns once that waits for its instances.
    pub fn launch(&self, arguments: &str) -> Process {
        let mut edge = self.lab.hub_host.start(
            "edge",
            &mut self.command(&format!("edge {arguments} --yes -o json")),
        );
        within(APPLY_TIMEOUT, "it has applied", || {
            (edge.log().contains("Waiting for the hub") || !edge.is_running()).then_some(())
        });
        assert!(edge.is_running(), "{}", edge.log());
        edge
    }

    /// The edge's instance that has this machine's name.
    pub fn instance_id(&self, host: &Host) -> String {
        self.group(&format!("postern-{}", host.name))["Instances"][0]["InstanceId"]
            .as_str()
            .unwrap()
            .into()
    }

    pub fn boot(&self, host: &Host) -> Process {
        fs::write(
            host.path("user-data"),
            self.user_data(&format!("postern-{}", host.name)),
        )
        .unwrap();
        let mut command = host.command("unshare");
        command.args(["--pid", "--fork", "--kill-child", "--mount-proc"]);
        command
            .arg(concat!(
                env!("CARGO_MANIFEST_DIR"),
                "/programs/boot-instance"
            ))
            .arg(self.instance_id(host));
        // For psql, since the lab has no apt.
        if let Some(programs) = postern_lab::postgres::programs() {
            command.env(
                "PATH",
                format!("{}:{}", std::env::var("PATH").unwrap(), programs.display()),
            );
        }
        host.start("instance", self.moto.direct(&mut command))
    }

    fn in_vpc(&self, call: &str, filter: &str, vpc: &str) -> Value {
        let flag = if call == "nat-gateways" {
            "filter"
        } else {
            "filters"
        };
        let reply = self.moto.aws(&format!(
            "ec2 describe-{call} --{flag} Name={filter},Values={vpc}"
        ));
        reply
            .as_object()
            .unwrap()
            .values()
            .find(|value| value.is_array())
            .unwrap()
            .clone()
    }

    fn assert_air_gap(&self, vpc: &str) {
        assert_eq!(
            self.in_vpc("internet-gateways", "attachment.vpc-id", vpc),
            json!([])
        );
        assert_eq!(self.in_vpc("nat-gateways", "vpc-id", vpc), json!([]));
        let routes = self.in_vpc("route-tables", "vpc-id", vpc);
        let mut groups = self.in_vpc("security-groups", "vpc-id", vpc);
        // No interface is in the VPC's default group.
        groups
            .as_array_mut()
            .unwrap()
            .retain(|group| group["GroupName"] != "default");
        assert_eq!(
            (
                routes.to_string().matches("10.10.0.0/24").count(),
                groups.as_array().unwrap().len()
            ),
            (3, 3)
        );
        assert!(
            ["10.10.0.10/32", "10.10.0.11/32"]
                .iter()
                .all(|address| groups.to_string().contains(address))
        );
        assert!(
            [&routes, &groups]
                .iter()
                .all(|found| !found.to_string().contains("/0\"")),
            "{routes:#} {groups:#}"
        );
        assert!(
            !self
                .in_vpc("subnets", "vpc-id", vpc)
                .to_string()
                .contains(r#""MapPublicIpOnLaunch":true"#)
        );
        let dns = self.moto.aws(&format!(
            "ec2 describe-vpc-attribute --attribute enableDnsSupport --vpc-id {vpc}"
        ));
        assert_eq!(dns["EnableDnsSupport"]["Value"], false);
    }

    fn assert_groups_fit_the_hubs_file(&self, outputs: &Value) {
        let settings = self.cli("validate -f cluster.yaml -o json").ok();
        let addresses: Vec<String> =
            serde_json::from_str(outputs["endpoint_addresses"].as_str().unwrap()).unwrap();
        assert_eq!(
            addresses
                .iter()
                .filter(|it| settings.contains(&format!("\"endpointAddresses: {it}\"")))
                .count(),
            3
        );
        for (pool, size) in [("control", 3), ("workers", 2)] {
            let name = format!("postern.prod.{pool}");
            assert_has(&settings, &format!("asg {name}\""));
            assert_eq!(
                self.group(&name)["Instances"].as_array().unwrap().len(),
                size
            );
            let (template, user_data) = (self.template(&name), self.user_data(&name));
            assert_eq!(template["MetadataOptions"]["HttpPutResponseHopLimit"], 1);
            assert_eq!(template["BlockDeviceMappings"][0]["Ebs"]["Encrypted"], true);
            assert_eq!(
                user_data,
                self.cli(&format!("user-data --cluster prod --pool {pool}"))
                    .ok()
            );
            let names: Vec<&str> = user_data
                .split(['"', ' ', '='])
                .filter(|word| word.starts_with("POSTERN_"))
                .collect();
            assert_eq!(
                names,
                [
                    "POSTERN_HUB",
                    "POSTERN_HUB_PIN",
                    "POSTERN_PLATFORM",
                    "POSTERN_DIRECT"
                ]
            );
            fs::write(self.lab.hub_host.path("config.yaml"), user_data).unwrap();
            self.lab
                .hub_host
                .sh("talosctl validate --strict --mode cloud --config config.yaml")
                .ok();
        }
    }
}

/// What a command from [`Account::launch`] prints as it ends.
pub fn outputs_of(mut edge: Process) -> Value {
    assert_eq!(edge.finish(), Some(0), "{}", edge.log());
    let log = edge.log();
    serde_json::from_str(&log[log.rfind("\n{").unwrap()..]).unwrap()
}

#[test]
#[ignore = "slow: ./dev test --all"]
fn an_empty_account_gets_an_edge_and_an_air_gapped_cluster_and_is_emptied_again() {
    lab_test(
        &[
            "tofu",
            "terraform-provider-aws",
            "moto_server",
            "aws",
            "talosctl",
            "python3",
        ],
        |lab| {
            lab.gateway_host.set_resolver(internet::DNS);
            let account = Account {
                lab,
                moto: Moto::start(),
            };
            let (moto, cli) = (&account.moto, |arguments: &str| account.cli(arguments));
            let image = &account.moto.talos_image();

            assert_has(&cli("edge up").stderr, "pass --operators");
            let (edge, instances) = account.bring_up(&format!(
                "up --operators 203.0.113.7 --zones a --image {image}"
            ));
            assert_eq!(edge["config"], format!("{DIR}/.config/postern/config.yaml"));
            assert_has(&cli("gateways list").ok(), "10.10.0.11:51820");
            assert!(
                ["admin.yaml", "secrets.key"].iter().all(|name| !lab
                    .hub_host
                    .path("volume/data")
                    .join(name)
                    .exists())
            );

            // The cluster stays on an older module until it is upgraded.
            let file = FILE.replace("ami-0123456789abcdef0", image);
            account.apply(&file);
            pin_module(&format!("{DIR}/hub/volume/data/hub.db"), "older");
            let calls_so_far = moto.front().calls.len();
            assert_has(&cli("infra apply prod --yes").ok(), "Resources: 1 added");
            // With its own key the hub only takes the role for the run, and watches the groups.
            let is_the_hubs = |action: &str| {
                [
                    "AssumeRole",
                    "DescribeAutoScalingGroups",
                    "DescribeScalingActivities",
                ]
                .contains(&action)
            };
            for call in &moto.front().calls[calls_so_far..] {
                assert!(
                    is_the_hubs(&call["Action"]) || call["KeyId"].starts_with("ASIA"),
                    "{call:?}"
                );
            }
            assert_has(&cli("clusters list").ok(), "v0; v2 is available");
            account.apply(&file.replace("10.20.0.0", "10.30.0.0"));
            assert_has(
                &cli("infra apply prod --yes").stderr,
                "would delete aws_vpc.this, and with that the running cluster",
            );
            let file = file.replace("  zones:", "  ingress: {443: 30443}\n  zones:");
            account.apply(&file);
            assert_has(
                &cli("infra plan prod").stderr,
                "module version 0 has no `ingress`",
            );
            moto.front().vcpu_quota = Some(5);
            assert_has(
                &cli("infra upgrade prod --yes").stderr,
                "quota: this needs 10 vCPUs",
            );
            moto.front().vcpu_quota = None;
            assert_has(
                &cli("infra upgrade prod --yes").ok(),
                "1 changed, 0 destroyed",
            );

            let infra = serde_json::from_str::<Value>(&cli("clusters show prod -o json").ok())
                .unwrap()["infra"]
                .take();
            let vpc = infra["outputs"]["vpc_id"].as_str().unwrap();
            account.assert_air_gap(vpc);
            account.assert_groups_fit_the_hubs_file(&infra["outputs"]);

            // A new hub on the same volume goes on with the same cluster.
            drop(instances);
            write(
                "newer",
                [fs::read(sandbox::postern()).unwrap(), b"newer".into()].concat(),
            );
            let (upgraded, _instances) = account.bring_up("upgrade --binary newer");
            assert_eq!(upgraded, edge);
            assert_has(
                &account.user_data("postern-hub"),
                &lab.hub_host.sh(&format!("sha256sum {DIR}/newer")).ok()[..64],
            );
            moto.aws(
            "autoscaling set-desired-capacity --auto-scaling-group-name postern.prod.workers --desired-capacity 5",
        );
            assert_has(&cli("infra plan prod").ok(), "No changes.");

            let nodes = infra["outputs"]["node_security_group_id"].as_str().unwrap();
            moto.aws(&format!(
            "ec2 authorize-security-group-egress --group-id {nodes} --protocol tcp --port 443 --cidr 0.0.0.0/0"
        ));
            let endpoint = moto.aws(&format!("ec2 create-vpc-endpoint --vpc-id {vpc} --vpc-endpoint-type Gateway --service-name com.amazonaws.eu-west-1.s3 --query VpcEndpoint.VpcEndpointId"));
            let endpoint = endpoint.as_str().unwrap();
            assert_eq!(cli("infra drift prod").code, Some(1));
            assert!(
                cli("clusters list")
                    .ok()
                    .ends_with(&format!(" v2; DRIFT: ~ aws_security_group.nodes, ! VPC endpoint {endpoint} to com.amazonaws.eu-west-1.s3\n"))
            );
            moto.aws(&format!(
                "ec2 delete-vpc-endpoints --vpc-endpoint-ids {endpoint}"
            ));

            assert_has(
                &cli("edge destroy --yes").stderr,
                "10.20.0.0/16 is still peered to it",
            );
            cli("infra destroy prod --yes").ok();
            assert_has(&cli("clusters list").ok(), "not made");
            let calls = moto.front().calls[calls_so_far..].to_vec();
            iam::assert_the_role_may_make(&calls);
            iam::assert_the_hubs_access(&moto.aws("iam get-role-policy --role-name postern-hub --policy-name postern --query PolicyDocument"));
            cli("edge destroy --yes").ok();
            assert_eq!(
                moto.aws("ec2 describe-vpcs --query Vpcs[?!IsDefault]"),
                json!([])
            );
            assert_eq!(
                moto.aws("autoscaling describe-auto-scaling-groups --query AutoScalingGroups"),
                json!([])
            );
            assert_has(&cli("edge upgrade").stderr, "there is no edge postern here");
        },
    );
}
