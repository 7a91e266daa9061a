//! `edge`: runs the edge module from this machine, with its state and its settings in Postern's bucket.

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
use postern_cloud::{Admin, Bucket, Provider, heed};
use postern_infra::{Module, Plan, Tofu, Workspace, network_in};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::watch;

pub use self::checks::USUAL_ZONES;
use self::settings::Setting;
use super::place::Place;
use super::{label, seconds};
use crate::failure::{Failure, Outcome};
use crate::output::{fields, note};
use crate::{Global, files};

#[derive(Subcommand)]
pub enum Command {
    /// Create a network with a hub and a gateway, and save a CLI config for that hub. It is safe to run again
    Up {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        changes: Changes,
        /// The network's address range, which must not overlap any cluster's range [default: 10.10.0.0/24]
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
    place: Place,
    /// The name of the edge, which distinguishes several edges in one account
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
    /// The availability zones that get a gateway, by name, letter or digit, separated by commas. A zone cannot be
    /// removed later [default for a new edge: the region's first two]
    #[arg(long, value_name = "ZONE", value_delimiter = ',', value_parser = label)]
    zones: Vec<String>,
    /// A secret in the cloud's secret store with the URL of an empty PostgreSQL database. The hub's data moves there, and
    /// each zone gets a hub
    #[arg(long, value_name = "SECRET")]
    database_secret: Option<String>,
    /// On Azure, the resource groups in which the hub may make clusters, separated by commas. Required the first time
    #[arg(long = "resource-group", value_name = "NAME", value_delimiter = ',', value_parser = resource_group)]
    resource_groups: Vec<String>,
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
    /// The instance type for hubs [default: a small one]
    #[arg(long, value_name = "TYPE")]
    hub_type: Option<String>,
    /// The instance type for gateways [default: one with 2 vCPUs]
    #[arg(long, value_name = "TYPE")]
    gateway_type: Option<String>,
    /// The image for the instances, which must be like Debian 13's [default: the latest of those]
    #[arg(long, value_name = "ID")]
    image: Option<String>,
    /// How long to wait for the hubs and gateways to start. With 0s, do not wait, and replace all zones at once
    #[arg(long, value_name = "TIME", default_value = "15m", value_parser = seconds)]
    wait: u64,
}

/// The module's version and variables from the last run. They are saved beside OpenTofu's state.
#[derive(Serialize, Deserialize)]
struct Settings {
    module_version: u32,
    variables: Value,
}

type Outputs = BTreeMap<String, Value>;

struct Edge<'a> {
    global: &'a Global,
    name: &'a str,
    provider: Provider,
    region: &'a str,
    bucket: Box<dyn Bucket>,
    workspace: Workspace<'a, dyn Admin>,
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
        let provider = target.place.provider();
        let region = &target.place.region()?;
        let account = target.place.open().await?;
        let account = &*account;
        note(&format!(
            "Edge {} in {} {}, {region}",
            target.name,
            provider.facts().account_noun,
            account.id()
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
        let dir = cache.join(format!("edge/{}-{region}-{}", account.id(), target.name));
        let edge = Edge {
            global,
            name: &target.name,
            provider,
            region,
            bucket: account.state_bucket().await?,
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
                    None => edge.first_variables(zone.as_deref()).await?,
                };
                let zone = zone.as_deref().map(|zone| edge.zone_in_full(zone));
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
        if !changes.resource_groups.is_empty() {
            if self.provider != Provider::Azure {
                return Err(Failure::Invalid(
                    "--resource-group is for --cloud azure".into(),
                ));
            }
            variables["cluster_resource_groups"] = json!(changes.resource_groups);
        }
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
        if is_new && variables["zone"].is_null() {
            // The first hub's disk is there, whichever zone comes first later.
            variables["zone"] = json!(strings(&variables["zones"]).into_iter().min());
        }
        let account = self.workspace.tofu.account;
        account.prepare_edge(&mut variables, is_new).await?;
        self.upload_programs(&mut variables, programs).await?;

        let plan = self.plan(&variables, false).await?;
        check_persistent_resources(&plan)?;
        let before = self.workspace.outputs().await?;
        if let Some(network) = network_of(&before) {
            heed(
                account
                    .check_edge_change(&variables, network)
                    .await?
                    .as_slice(),
                note,
            )?;
        }
        if let count @ 1.. = plan.changes().count() {
            self.global
                .confirm(&format!("make these {count} changes to edge {}", self.name))?;
        }
        // Save the settings before applying, so that `destroy` can find an edge that was only half created.
        let settings = serde_json::to_vec(&Settings {
            module_version: Module::edge(self.provider).version,
            variables,
        });
        self.bucket
            .write(
                &self.key("json"),
                &mut &settings.map_err(anyhow::Error::from)?[..],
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
            let command = match self.provider {
                Provider::Aws => "aws ec2 get-console-output",
                Provider::Gcp => "gcloud compute instances get-serial-port-output",
                Provider::Azure => "az vm boot-diagnostics get-boot-log",
            };
            note(&format!(
                "Waiting for the hub and the gateway. `{command}` shows how an instance boots."
            ));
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
            let zones: Vec<String> = changes
                .zones
                .iter()
                .map(|zone| self.zone_in_full(zone))
                .collect();
            let known = account.zones().await?;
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
        if let Some(secret) = changes.database_secret.as_ref().or(earlier.as_ref()) {
            let port = database::port(account, secret).await?;
            if earlier.is_none() && variables.get("programs").is_some() {
                note("The hub's store will be moved to the database, and cannot be moved back.");
            }
            set(
                variables,
                [
                    ("database_secret", json!(secret)),
                    ("database_port", json!(port)),
                ],
            );
        }
        Ok(())
    }

    /// A zone may be given by the letter or the digit that it ends in.
    fn zone_in_full(&self, zone: &str) -> String {
        match (zone.len(), self.provider) {
            (1, Provider::Aws) => format!("{}{zone}", self.region),
            (1, _) => format!("{}-{zone}", self.region),
            _ => zone.into(),
        }
    }

    async fn destroy(&self, variables: &Value) -> Outcome {
        let plan = self.plan(variables, true).await?;
        let outputs = self.workspace.outputs().await?;
        if let Some(network) = network_of(&outputs)
            && let peers @ [_, ..] = &self.workspace.tofu.account.peers_of(network).await?[..]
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
        self.bucket.delete(&self.key("json")).await?;
        note(&format!(
            "The hub's backups stay, in or beside {}.",
            self.bucket.url()
        ));
        if variables.get("database_secret").is_some() {
            note("So does the database.");
        }
        note(match self.provider {
            Provider::Aws => {
                "So does a last snapshot of the hub's volume. They open only with the key that Secrets Manager deletes in 30 days."
            }
            Provider::Gcp => {
                "So do a last snapshot of the hub's disk, and the secret with the key that opens them."
            }
            Provider::Azure => {
                "They open only with the key in the edge's vault, which `az keyvault recover` brings back for 90 days."
            }
        });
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
            .with_context(|| format!("{}/{} is damaged", self.bucket.url(), self.key("json")))?;
        match settings.module_version <= Module::edge(self.provider).version {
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
                &Module::edge(self.provider),
                variables,
                &self.bucket.backend(&self.key("tfstate")),
            )
            .await?;
        Ok(self.workspace.plan(destroys).await?)
    }

    fn key(&self, ending: &str) -> String {
        format!("edges/{}.{ending}", self.name)
    }
}

fn check_persistent_resources(plan: &Plan) -> Outcome {
    match plan.changes().find(|change| change.harms_an_edge()) {
        Some(lost) => Err(Failure::Failed(format!(
            "this would delete {}, which the hub's clusters rest on; nothing was changed",
            lost.address
        ))),
        None => Ok(()),
    }
}

fn network_of(outputs: &Outputs) -> Option<&str> {
    network_in(|name| outputs.get("edge")?.get(name))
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

fn resource_group(text: &str) -> Result<String, &'static str> {
    let is_plain = text
        .chars()
        .all(|c| c.is_ascii_alphanumeric() || "-_.()".contains(c));
    let is_one = is_plain && !text.is_empty() && !text.ends_with('.');
    is_one
        .then(|| text.to_ascii_lowercase())
        .ok_or("a resource group's name has letters, digits and -_.()")
}
