//! One resource group, with credentials for it.

use postern_cloud::{
    Account, Admin, Bucket, Disk, Environment, Error, Finding, Needs, Network, Result, async_trait,
};
use postern_rest::{Call, Client, Patience, check_account, items, last_part, text};
use secrecy::SecretString;
use serde_json::{Value, json};

use crate::arm;
use crate::credentials::{Credentials, MANAGEMENT, VAULTS, of_person};

pub struct ResourceGroup {
    pub(crate) subscription: String,
    name: String,
    pub(crate) region: String,
    pub(crate) credentials: Credentials,
    pub(crate) client: Client,
    for_tofu: Vec<(&'static str, SecretString)>,
}

impl ResourceGroup {
    pub(crate) async fn new(
        subscription: &str,
        name: &str,
        region: &str,
        credentials: Credentials,
    ) -> Result<Self> {
        let mut for_tofu = credentials.for_tofu().await?;
        for_tofu.push(("ARM_SUBSCRIPTION_ID", subscription.into()));
        Ok(Self {
            subscription: subscription.to_lowercase(),
            name: name.into(),
            region: region.into(),
            client: credentials.client(MANAGEMENT, Patience::Persistent),
            credentials,
            for_tofu,
        })
    }

    /// As the person who is logged in to the Azure CLI, and in their usual subscription unless one is named.
    ///
    /// With no `name`, it is Postern's own group in the region, which holds edges and images.
    pub async fn of_user(
        subscription: Option<&str>,
        name: Option<&str>,
        region: &str,
    ) -> Result<Self> {
        let (_, subscription) = of_person(subscription, MANAGEMENT).await?;
        let name = name.map_or(format!("postern-{region}"), Into::into);
        let group = Self::new(
            &subscription,
            &name,
            region,
            Credentials::Person(Some(subscription.clone())),
        )
        .await?;
        group.zones().await?;
        Ok(group)
    }

    pub(crate) fn id(&self) -> String {
        arm::group_id(&self.subscription, &self.name)
    }

    pub(crate) async fn ensure_group(&self, name: &str) -> Result<()> {
        arm::ensure(
            &self.client,
            &arm::group_id(&self.subscription, name),
            &json!({"location": self.region}),
        )
        .await
        .map(drop)
    }

    pub(crate) async fn ensure(&self) -> Result<()> {
        self.ensure_group(&self.name).await
    }

    pub(crate) async fn list(&self, what: &str, path: &str, query: &str) -> Result<Vec<Value>> {
        arm::list(
            &self.client,
            what,
            arm::url(&format!("/subscriptions/{}/{path}", self.subscription)) + query,
        )
        .await
    }

    /// A network's properties, which are null if it is gone.
    async fn network(&self, id: &str) -> Result<Value> {
        Ok(arm::find(&self.client, id)
            .await?
            .map(|mut it| it["properties"].take())
            .unwrap_or_default())
    }
}

#[async_trait]
impl Account for ResourceGroup {
    fn environment(&self) -> Environment {
        Environment {
            removes: |name| name.starts_with("ARM_"),
            sets: self.for_tofu.clone(),
        }
    }

    /// Named as in Kubernetes's labels, like `westeurope-1`.
    async fn zones(&self) -> Result<Vec<String>> {
        let regions = self
            .list("list the subscription's regions", "locations", "")
            .await?;
        let region = regions.iter().find(|it| it["name"] == *self.region);
        let zones = region
            .into_iter()
            .flat_map(|it| items(&it["availabilityZoneMappings"]));
        let zones: Vec<String> = zones
            .map(|it| format!("{}-{}", self.region, text(&it["logicalZone"])))
            .collect();
        match zones.is_empty() {
            true => Err(Error::Refused(format!(
                "the subscription has no region {} with availability zones",
                self.region
            ))),
            false => Ok(zones),
        }
    }

    async fn check(&self, needs: &Needs) -> Vec<Finding> {
        check_account(self, needs).await
    }

    /// The module makes one peering, and attaches nothing to a subnet but its security group.
    async fn unmanaged_exits(&self, network: &str) -> Result<Vec<String>> {
        let network = self.network(network).await?;
        let peerings = items(&network["virtualNetworkPeerings"]).filter(|it| it["name"] != "edge");
        let mut exits: Vec<String> = peerings
            .map(|it| format!("peering {}", text(&it["name"])))
            .collect();
        for subnet in items(&network["subnets"]).map(|it| &it["properties"]) {
            let endpoints = items(&subnet["privateEndpoints"]).map(|it| ("private endpoint", it));
            for (kind, it) in endpoints.chain([
                ("NAT gateway", &subnet["natGateway"]),
                ("route table", &subnet["routeTable"]),
            ]) {
                exits.extend(
                    it["id"]
                        .as_str()
                        .map(|id| format!("{kind} {}", last_part(id))),
                );
            }
        }
        Ok(exits)
    }

    async fn state_bucket(&self) -> Result<Box<dyn Bucket>> {
        self.ensure().await?;
        Ok(Box::new(self.container("postern").await?))
    }
}

#[async_trait]
impl Admin for ResourceGroup {
    fn id(&self) -> &str {
        &self.subscription
    }

    async fn networks(&self) -> Result<Vec<Network>> {
        let network = |found: &Value| {
            let cluster = found["tags"]["postern-cluster"].as_str();
            cluster
                .or(found["tags"]["postern-edge"].as_str())
                .filter(|_| found["location"] == *self.region)?;
            let range = text(&found["properties"]["addressSpace"]["addressPrefixes"][0])
                .parse()
                .ok()?;
            Some(Network {
                id: text(&found["id"]).into(),
                range,
                cluster: cluster.map(Into::into),
            })
        };
        let all = self
            .list(
                "list networks",
                "providers/Microsoft.Network/virtualNetworks",
                "",
            )
            .await?;
        Ok(all.iter().filter_map(network).collect())
    }

    async fn peers_of(&self, network: &str) -> Result<Vec<String>> {
        let network = self.network(network).await?;
        let ranges = items(&network["virtualNetworkPeerings"])
            .flat_map(|it| items(&it["properties"]["remoteAddressSpace"]["addressPrefixes"]));
        Ok(ranges.map(|range| text(range).into()).collect())
    }

    fn check_secret_name(&self, name: &str) -> std::result::Result<(), String> {
        let is_plain = |part: &str| {
            !part.is_empty() && part.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
        };
        match name.strip_prefix("https://").and_then(|rest| rest.split_once(".vault.azure.net/secrets/")) {
            Some((vault, secret)) if is_plain(vault) && is_plain(secret) => Ok(()),
            _ => Err("the URL of a secret in the edge's vault, like https://VAULT.vault.azure.net/secrets/NAME".into()),
        }
    }

    /// Also `None` while the caller's new role does not work yet.
    async fn secret(&self, name: &str) -> Result<Option<SecretString>> {
        self.check_secret_name(name)
            .map_err(|form| Error::Refused(format!("give {form}")))?;
        let client = self.credentials.client(VAULTS, Patience::Persistent);
        match client
            .send(Call::get(
                format!("read {name}"),
                format!("{name}?api-version=7.4"),
            ))
            .await
        {
            Err(refusal) if matches!(refusal.status, Some(403 | 404)) => Ok(None),
            outcome => Ok(outcome?.json::<Value>().await?["value"]
                .as_str()
                .map(Into::into)),
        }
    }

    /// The hubs get a container of their own, and the resource groups in which they may make clusters.
    async fn prepare_edge(&self, variables: &mut Value, _: bool) -> Result<()> {
        let groups: Vec<String> = items(&variables["cluster_resource_groups"])
            .map(|it| text(it).into())
            .collect();
        if groups.is_empty() || groups.contains(&self.name) {
            return Err(Error::Refused(format!(
                "pass --resource-group with the one that the clusters' files will name, which must not be {}",
                self.name
            )));
        }
        for name in groups {
            self.ensure_group(&name).await?;
        }
        self.container(&format!("edge-{}", text(&variables["name"])))
            .await?;
        variables["resource_group"] = json!(self.name);
        Ok(())
    }

    async fn import(&self, disk: Disk<'_>) -> Result<String> {
        crate::import::import(self, disk).await
    }
}
