//! `edge`: runs the edge module from this machine, with its state and its settings in S3.

mod checks;
mod database;
mod programs;
mod readiness;
mod rollout;
mod settings;

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::Context;
use clap::{Args, Subcommand};
use ipnet::Ipv4Net;
use postern_aws::{Account, Bucket};
use postern_infra::{Module, Plan, Tofu, Workspace};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::watch;

pub use self::checks::USUAL_ZONES;
use self::settings::Setting;
use super::{Region, label, seconds};
use crate::failure::{Failure, Outcome};
use crate::output::{fields, note};
use crate::{Global, files};

/// The resource types that hold the hub's state, its pin and the addresses. An upgrade must never delete one.
const PERSISTENT_RESOURCES: [&str; 6] = [
    "aws_ebs_volume",
    "aws_eip",
    "aws_network_interface",
    "aws_secretsmanager_secret",
    "aws_subnet",
    "aws_vpc",
];

#[derive(Subcommand)]
pub enum Command {
    /// Create a VPC with a hub and a gateway, and save a CLI config for that hub. It is safe to run again
    Up {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        changes: Changes,
        /// The VPC's address range, which must not overlap any cluster's range [default: 10.10.0.0/24]
        #[arg(long, value_name = "CIDR")]
        range: Option<Ipv4Net>,
        /// The availability zone of the first hub and gateway [default: the alphabetically first in --zones or
        /// the region]
        #[arg(long)]
        zone: Option<String>,
    },
    /// Replace the instances with ones that run this release, one zone at a time. Data, keys and addresses are kept
    Upgrade {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        changes: Changes,
    },
    /// Delete an edge. First run `postern infra destroy` for each cluster that is peered to it
    Destroy(Target),
}

#[derive(Args)]
pub struct Target {
    #[command(flatten)]
    region: Region,
    /// The name of the edge, which distinguishes several edges in one AWS account
    #[arg(long, default_value = "postern", value_parser = label)]
    name: String,
    /// The OpenTofu program to run on this machine, version 1.10 or later
    #[arg(
        long,
        env = "POSTERN_TOFU",
        value_name = "PROGRAM",
        default_value = "tofu"
    )]
    tofu: PathBuf,
}

/// An edge's settings. A flag that is not given keeps its value from the last run.
#[derive(Args)]
pub struct Changes {
    /// The IP addresses or ranges from which users may reach the hub, separated by commas. Required the first time
    #[arg(long, value_name = "CIDR", value_delimiter = ',', value_parser = operators)]
    operators: Vec<Ipv4Net>,
    /// The availability zones that get a gateway, by name or letter, separated by commas. A zone cannot be
    /// removed later [default for a new edge: the region's first two]
    #[arg(long, value_name = "ZONE", value_delimiter = ',', value_parser = label)]
    zones: Vec<String>,
    /// A Secrets Manager secret with the URL of an empty PostgreSQL database. The hub's data moves there, and
    /// each zone gets a hub
    #[arg(long, value_name = "ARN")]
    database_secret: Option<String>,
    /// Give the hubs or the gateways a setting, such as POSTERN_FLOW_RETENTION=30d. An empty value removes it.
    /// Repeat the flag for several
    #[arg(long = "set", value_name = "NAME=VALUE", value_parser = Setting::parse)]
    settings: Vec<Setting>,
    /// The Linux postern binary to install on the instances [default: this program]
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
    /// The Linux OpenTofu binary to install on the hub [default: the program given by --tofu]
    #[arg(long, value_name = "FILE")]
    hub_tofu: Option<PathBuf>,
    /// The EC2 instance type for hubs [default: t3.medium, or t4g.medium on arm64]
    #[arg(long, value_name = "TYPE")]
    hub_type: Option<String>,
    /// The EC2 instance type for gateways [default: c6i.large, or c7g.large on arm64]
    #[arg(long, value_name = "TYPE")]
    gateway_type: Option<String>,
    /// The AMI for the instances, which must be compatible with Debian 13 [default: the latest Debian 13 AMI]
    #[arg(long, value_name = "AMI")]
    image: Option<String>,
    /// How long to wait for the hubs and gateways to start. With 0s, do not wait, and replace all zones at once
    #[arg(long, value_name = "TIME", default_value = "15m", value_parser = seconds)]
    wait: u64,
}

/// The module's version and variables from the last run. They are saved in S3, beside OpenTofu's state.
#[derive(Serialize, Deserialize)]
struct Settings {
    module_version: u32,
    variables: Value,
}

type Outputs = BTreeMap<String, Value>;

struct Edge<'a> {
    global: &'a Global,
    name: &'a str,
    bucket: Bucket,
    workspace: Workspace<'a, Account>,
}

impl Command {
    pub async fn run(self, global: &Global) -> Outcome {
        let (Self::Up { target, .. } | Self::Upgrade { target, .. } | Self::Destroy(target)) =
            &self;
        let no_tofu = || {
            Failure::Failed(format!(
                "cannot find {}; install OpenTofu, or pass --tofu",
                target.tofu.display()
            ))
        };
        let program = &files::find_program(&target.tofu).ok_or_else(no_tofu)?;
        let cache = files::cache()?;
        let account = &Account::of_user(&target.region.region, &cache).await?;
        note(&format!(
            "Edge {} in account {}, {}",
            target.name, account.id, account.region
        ));

        let output = &File::from(std::io::stderr().as_fd().try_clone_to_owned()?);
        let (stopper, stop) = watch::channel(false);
        let tofu = &Tofu {
            program,
            account,
            provider_cache: &cache.join("providers"),
            output,
            stop,
        };
        let dir = cache.join(format!(
            "edge/{}-{}-{}",
            account.id, account.region, target.name
        ));
        let edge = Edge {
            global,
            name: &target.name,
            bucket: account.bucket().await?,
            workspace: Workspace { tofu, dir },
        };
        // The first Ctrl-C is passed to OpenTofu, which then saves its state. The second exits at once.
        tokio::spawn(async move {
            while tokio::signal::ctrl_c().await.is_ok() && !stopper.send_replace(true) {
                note("Stopping. Interrupt again to leave at once.");
            }
            std::process::exit(130);
        });

        let missing = || {
            Failure::Failed(format!(
                "there is no edge {} here; `postern edge up` makes one",
                target.name
            ))
        };
        match (&self, edge.settings().await?) {
            (
                Self::Up {
                    changes,
                    range,
                    zone,
                    ..
                },
                earlier,
            ) => {
                let mut variables = match earlier {
                    Some(variables) => variables,
                    None => edge.first_variables(zone.as_ref()).await?,
                };
                set(
                    &mut variables,
                    [("range", json!(range)), ("zone", json!(zone))],
                );
                edge.bring_up(variables, changes, program).await
            }
            (Self::Upgrade { changes, .. }, earlier) => {
                edge.bring_up(earlier.ok_or_else(missing)?, changes, program)
                    .await
            }
            (Self::Destroy(_), earlier) => edge.destroy(&earlier.ok_or_else(missing)?).await,
        }
    }
}

impl Edge<'_> {
    async fn bring_up(&self, mut variables: Value, changes: &Changes, own_tofu: &Path) -> Outcome {
        let operators = (!changes.operators.is_empty()).then_some(&changes.operators);
        set(
            &mut variables,
            [
                ("operators", json!(operators)),
                ("image", json!(changes.image)),
            ],
        );
        set(
            &mut variables["instance_types"],
            [
                ("hub", json!(changes.hub_type)),
                ("gateway", json!(changes.gateway_type)),
            ],
        );
        if variables.get("operators").is_none() {
            return Err(Failure::Invalid(
                "pass --operators with the addresses that you work from, like 203.0.113.7".into(),
            ));
        }
        self.set_zones_and_database(&mut variables, changes).await?;
        changes
            .settings
            .iter()
            .for_each(|setting| setting.write_to(&mut variables));
        let is_new = variables.get("programs").is_none();
        let programs = programs::read(changes, own_tofu)?;
        variables["arch"] = json!(programs[0].1.arch.to_string());
        self.check(&variables, changes, is_new).await?;
        self.bucket.tidy_by_rule().await?;
        self.upload_programs(&mut variables, programs).await?;

        let plan = self.plan(&variables, false).await?;
        check_persistent_resources(&plan)?;
        let before = self.workspace.outputs().await?;
        if let Some(network) = before.get("edge").and_then(|edge| edge["vpc_id"].as_str()) {
            self.check_volumes(&variables, network).await?;
        }
        if let count @ 1.. = plan.changes().count() {
            self.global
                .confirm(&format!("make these {count} changes to edge {}", self.name))?;
        }
        // Save the settings before applying, so that `destroy` can find an edge that was only half created.
        let settings = serde_json::to_vec(&Settings {
            module_version: Module::EDGE_VERSION,
            variables,
        });
        self.bucket
            .write(
                &self.key("json"),
                &settings.map_err(anyhow::Error::from)?[..],
            )
            .await?;
        self.roll_out(&plan, &before, changes.wait).await?;

        let mut outputs = self.workspace.outputs().await?;
        if before
            .get("edge")
            .is_some_and(|edge| Some(edge) != outputs.get("edge"))
        {
            note(
                "Nodes can reach the new instances only after `postern infra apply` of their cluster.",
            );
        }
        if changes.wait > 0 {
            note(
                "Waiting for the hub and the gateway. `aws ec2 get-console-output` shows how an instance boots.",
            );
            let path = self
                .wait_until_ready(&outputs, &instances(&outputs), changes.wait)
                .await?;
            outputs.insert("config".into(), json!(path));
        }
        let text = |name: &str| Some(outputs.get(name)?.as_str()?.to_owned());
        let list = |name: &str| Some(strings(outputs.get(name)?).join(", "));
        self.global.show(&outputs, || {
            fields([
                ("hub", list("hub_addresses")),
                ("egress", list("egress_addresses")),
                ("key", text("key_secret")),
                ("config", text("config")),
            ])
        })
    }

    /// Checks `--zones` and `--database-secret`, and sets the module's variables for them.
    async fn set_zones_and_database(&self, variables: &mut Value, changes: &Changes) -> Outcome {
        let account = self.workspace.tofu.account;
        if !changes.zones.is_empty() {
            let in_full = |zone: &String| {
                if zone.len() == 1 {
                    account.region.clone() + zone
                } else {
                    zone.clone()
                }
            };
            let (zones, known): (Vec<_>, _) = (
                changes.zones.iter().map(in_full).collect(),
                account.zones().await?,
            );
            if let Some(zone) = zones.iter().find(|zone| !known.contains(zone)) {
                return Err(Failure::Invalid(format!(
                    "there is no zone {zone}; there are {}",
                    known.join(", ")
                )));
            }
            variables["zones"] = json!(zones);
        }
        let earlier = variables
            .get("database_secret")
            .and_then(Value::as_str)
            .map(str::to_owned);
        if let Some(arn) = changes.database_secret.as_ref().or(earlier.as_ref()) {
            let port = database::port(account, arn).await?;
            if earlier.is_none() && variables.get("programs").is_some() {
                note("The hub's store will be moved to the database, and cannot be moved back.");
            }
            set(
                variables,
                [
                    ("database_secret", json!(arn)),
                    ("database_port", json!(port)),
                ],
            );
        }
        Ok(())
    }

    async fn destroy(&self, variables: &Value) -> Outcome {
        let plan = self.plan(variables, true).await?;
        let outputs = self.workspace.outputs().await?;
        if let Some(vpc) = outputs.get("edge").and_then(|edge| edge["vpc_id"].as_str())
            && let peers @ [_, ..] = &self.workspace.tofu.account.peers_of(vpc).await?[..]
        {
            return Err(Failure::Failed(format!(
                "{} is still peered to it; `postern infra destroy` each cluster first",
                peers.join(", ")
            )));
        }
        self.global.confirm(&format!(
            "delete the {} resources of edge {}, and with them its hub",
            plan.changes().count(),
            self.name
        ))?;
        self.workspace.apply().await?;
        self.bucket.delete(&self.key("json"), None).await?;
        note(&format!(
            "The bucket {} and a last snapshot of the hub's volume stay.",
            self.bucket.name
        ));
        if variables.get("database_secret").is_some() {
            note(
                "So does the database, which opens only with the key that Secrets Manager deletes in 30 days.",
            );
        }
        self.global.show(&json!({"name": self.name}), || {
            format!("edge {} is destroyed\n", self.name)
        })
    }

    async fn settings(&self) -> Outcome<Option<Value>> {
        let mut text = Vec::new();
        if !self.bucket.read(&self.key("json"), &mut text).await? {
            return Ok(None);
        }
        let settings: Settings = serde_json::from_slice(&text)
            .with_context(|| format!("{} in S3 is damaged", self.key("json")))?;
        match settings.module_version <= Module::EDGE_VERSION {
            true => Ok(Some(settings.variables)),
            false => Err(Failure::Failed(format!(
                "a newer Postern made edge {}; upgrade this one",
                self.name
            ))),
        }
    }

    async fn plan(&self, variables: &Value, destroys: bool) -> Outcome<Plan> {
        self.workspace
            .init(
                &Module::edge(),
                variables,
                &self.bucket.name,
                &self.key("tfstate"),
            )
            .await?;
        Ok(self.workspace.plan(destroys).await?)
    }

    fn key(&self, ending: &str) -> String {
        format!("edges/{}.{ending}", self.name)
    }
}

fn check_persistent_resources(plan: &Plan) -> Outcome {
    match plan
        .changes()
        .find(|change| change.deletes() && PERSISTENT_RESOURCES.contains(&change.kind.as_str()))
    {
        Some(lost) => Err(Failure::Failed(format!(
            "this would delete {}, which the hub's clusters rest on; nothing was changed",
            lost.address
        ))),
        None => Ok(()),
    }
}

/// The private address of each instance, by its name. It is empty until the module has been applied.
fn instances(outputs: &Outputs) -> BTreeMap<&str, &str> {
    let all = outputs
        .get("instances")
        .and_then(Value::as_object)
        .into_iter()
        .flatten();
    all.filter_map(|(name, address)| Some((name.as_str(), address.as_str()?)))
        .collect()
}

fn strings(list: &Value) -> Vec<&str> {
    list.as_array()
        .into_iter()
        .flatten()
        .filter_map(Value::as_str)
        .collect()
}

/// Inserts each value that is not null into the JSON object `map`.
fn set<const N: usize>(map: &mut Value, values: [(&str, Value); N]) {
    if map.is_null() {
        *map = json!({});
    }
    values
        .into_iter()
        .filter(|(_, value)| !value.is_null())
        .for_each(|(name, value)| map[name] = value);
}

fn operators(text: &str) -> Result<Ipv4Net, &'static str> {
    let range = text
        .parse()
        .or_else(|_| text.parse::<std::net::Ipv4Addr>().map(Ipv4Net::from));
    range
        .ok()
        .filter(|range| *range == range.trunc())
        .ok_or("give an IPv4 address, or a whole range like 203.0.113.0/24")
}
