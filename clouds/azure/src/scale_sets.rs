//! Uniform scale sets. A set's own list says who is in it, since an attested document names no set.

use std::collections::HashMap;
use std::net::Ipv4Addr;

use postern_cloud::{Error, Group, GroupName, Instance, InstanceId, Power, Result, Scope, Stage};
use postern_rest::{Call, CallError, Client, Method, items, last_part, text, timestamp};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::arm;

/// A set keeps no limits, so they are its tags. The cluster autoscaler reads the same two.
const MIN_TAG: &str = "min";
const MAX_TAG: &str = "max";

#[derive(Deserialize)]
pub struct ScaleSet {
    location: String,
    etag: Option<String>,
    sku: Sku,
    #[serde(default)]
    tags: HashMap<String, String>,
    properties: Value,
}

#[derive(Deserialize)]
struct Sku {
    name: String,
    capacity: usize,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Machine {
    /// A small number, which a later machine may get too.
    instance_id: String,
    #[serde(default)]
    zones: Vec<String>,
    #[serde(default)]
    sku: Value,
    properties: Value,
}

/// The cloud controller wants the resource group in lower case, which the cluster file's reader has seen to.
pub fn id(scope: &Scope, set: &str) -> String {
    let group = arm::group_id(
        &scope.account,
        scope.resource_group.as_deref().unwrap_or_default(),
    );
    format!("{group}/providers/Microsoft.Compute/virtualMachineScaleSets/{set}")
}

/// `None` if there is no such set.
pub async fn read(client: &Client, id: &str) -> Result<Option<ScaleSet>> {
    client
        .find(Call::get(
            format!("read the scale set {}", last_part(id)),
            arm::url(id),
        ))
        .await
}

pub async fn machines(client: &Client, set: &str) -> Result<Vec<Machine>> {
    let url = arm::url(&format!("{set}/virtualMachines")) + "&$expand=instanceView";
    arm::list(client, "list a scale set", url).await
}

/// The machine whose resource id is `id`, or `None` if there is none or it is another than `vm_id` by now.
pub async fn machine(client: &Client, id: &str, vm_id: &InstanceId) -> Result<Option<Machine>> {
    let found: Option<Machine> = client
        .find(Call::get("read a scale set's machine", arm::url(id)))
        .await?;
    Ok(found.filter(|machine| machine.vm_id().is_none_or(|own| own == *vm_id)))
}

/// This lowers the set's capacity too.
pub async fn delete(client: &Client, id: &str) -> Result<()> {
    client
        .send_if_found(Call::new(
            "delete a scale set's machine",
            Method::DELETE,
            arm::url(id),
        ))
        .await
        .map(drop)
}

/// How many of a set's machines count towards its capacity.
pub fn count(machines: &[Machine]) -> usize {
    machines
        .iter()
        .filter(|machine| !machine.stage().is_terminating())
        .count()
}

impl ScaleSet {
    pub fn capacity(&self) -> usize {
        self.sku.capacity
    }

    pub fn check(&self, name: &str, region: &str) -> Result<()> {
        let why = if !self.location.eq_ignore_ascii_case(region) {
            format!("is in {}, and the file says {region}", self.location)
        } else if self.properties["orchestrationMode"] == "Flexible" {
            "is Flexible, so any machine could be attached to it; make a Uniform one".into()
        } else {
            return Ok(());
        };
        Err(Error::Refused(format!("the scale set {name} {why}")))
    }

    pub fn group(&self, name: &GroupName, machines: &[Machine]) -> Group {
        let limit = |tag: &str| self.tags.get(tag)?.parse().ok();
        // A read of the capacity can be stale.
        let size = self.capacity().max(count(machines));
        Group {
            flaw: (self.properties["overprovision"] == true).then_some("overprovisions"),
            shrinks_on_loss: true,
            launch_failure: machines.iter().find_map(Machine::failure),
            instances: machines
                .iter()
                .filter_map(|machine| Some((machine.vm_id()?, machine.stage())))
                .collect(),
            ..Group::within_limits(name.clone(), size, limit(MIN_TAG), limit(MAX_TAG))
        }
    }

    /// The capacity is absolute. So the set must be as it was read, and must hold fewer machines than `size`.
    pub async fn raise(
        &self,
        client: &Client,
        id: &str,
        machines: &[Machine],
        size: usize,
    ) -> std::result::Result<(), CallError> {
        if size <= self.capacity() || size < count(machines) {
            return Ok(());
        }
        let mut call = Call::new(
            format!("refill the scale set {}", last_part(id)),
            Method::PATCH,
            arm::url(id),
        );
        if let Some(etag) = &self.etag {
            call = call.header("if-match", etag);
        }
        client
            .send(call.json(&json!({"sku": {"name": self.sku.name, "capacity": size}})))
            .await
            .map(drop)
    }
}

impl Machine {
    /// Unset for a moment after it is asked for.
    pub fn vm_id(&self) -> Option<InstanceId> {
        Some(self.properties["vmId"].as_str()?.to_lowercase().into())
    }

    pub fn stage(&self) -> Stage {
        match text(&self.properties["provisioningState"]) {
            "Deleting" => Stage::Terminating,
            "Creating" => Stage::Launching,
            _ => Stage::InService,
        }
    }

    fn statuses(&self) -> impl Iterator<Item = &Value> {
        items(&self.properties["instanceView"]["statuses"])
    }

    fn failure(&self) -> Option<String> {
        let failed = self
            .statuses()
            .find(|status| text(&status["code"]).starts_with("ProvisioningState/failed"))?;
        Some(
            failed["message"]
                .as_str()
                .unwrap_or(text(&failed["code"]))
                .into(),
        )
    }

    fn power(&self) -> Power {
        match self
            .statuses()
            .find_map(|status| text(&status["code"]).strip_prefix("PowerState/"))
        {
            _ if self.stage().is_terminating() => Power::Terminated,
            None | Some("starting" | "running") => Power::Running,
            Some(_) => Power::Stopped,
        }
    }

    /// `None` while Azure has not filled it in.
    pub async fn describe(
        &self,
        client: &Client,
        scope: &Scope,
        set: &GroupName,
    ) -> Result<Option<Instance>> {
        let resource = format!("{}/virtualMachines/{}", id(scope, set), self.instance_id);
        let (Some(id), Some(name)) = (
            self.vm_id(),
            self.properties["osProfile"]["computerName"].as_str(),
        ) else {
            return Ok(None);
        };
        Ok(Some(Instance {
            id,
            node_name: name.to_lowercase(),
            provider_id: format!("azure://{resource}"),
            account: scope.account.clone(),
            power: self.power(),
            group: Some(set.clone()),
            private_address: address_of(client, &resource).await?,
            zone: self
                .zones
                .first()
                .map_or("0".into(), |zone| format!("{}-{zone}", scope.region)),
            image: text(&self.properties["storageProfile"]["imageReference"]["id"]).into(),
            machine_type: self.sku["name"].as_str().map(Into::into),
            first_launched_at: timestamp(text(&self.properties["timeCreated"])),
        }))
    }
}

async fn address_of(client: &Client, machine: &str) -> Result<Option<Ipv4Addr>> {
    let cards: Vec<Value> = arm::list(
        client,
        "read a machine's address",
        arm::url(&format!("{machine}/networkInterfaces")),
    )
    .await?;
    let is_primary = |it: &&Value| it["properties"]["primary"] != false;
    let configuration = cards
        .iter()
        .find(is_primary)
        .and_then(|card| items(&card["properties"]["ipConfigurations"]).find(is_primary));
    Ok(configuration.and_then(|it| text(&it["properties"]["privateIPAddress"]).parse().ok()))
}
