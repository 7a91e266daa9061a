//! One region of one project, with credentials for it.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use postern_cloud::{
    Account, Admin, Disk, Environment, Error, Finding, Needs, Network, Result, async_trait,
};
use postern_rest::{
    Call, Client, Method, Patience, TokenSource, check_account, items, last_part, text,
};
use secrecy::SecretString;
use serde_json::{Value, json};

use crate::bucket::Bucket;
use crate::compute::{self, path_of};
use crate::credentials::{Credentials, of_person};

pub struct Project {
    pub(crate) id: String,
    pub(crate) region: String,
    pub(crate) client: Arc<Client>,
    /// For OpenTofu.
    token: SecretString,
}

impl Project {
    pub(crate) fn new(
        id: &str,
        region: &str,
        token: SecretString,
        source: impl TokenSource + 'static,
    ) -> Self {
        Self {
            id: id.into(),
            region: region.into(),
            client: Client::new(source, Patience::Persistent).into(),
            token,
        }
    }

    /// The project `id`, or else the one that gcloud is set to, as the person who is logged in to gcloud.
    pub async fn of_user(id: Option<&str>, region: &str) -> Result<Self> {
        let (token, usual) = of_person().await?;
        let unset = || Error::Refused("gcloud is set to no project; pass --account".into());
        let project = Self::new(
            id.or(usual.as_deref()).ok_or_else(unset)?,
            region,
            token.secret,
            Credentials::Person,
        );
        project.read_region().await?;
        Ok(project)
    }

    pub(crate) async fn read_region(&self) -> Result<Value> {
        let Self { id, region, .. } = self;
        let url = compute::url(&format!("projects/{id}/regions/{region}"));
        self.client
            .json(Call::get(
                format!("read the region {region} of project {id}"),
                url,
            ))
            .await
    }

    pub(crate) async fn bucket(&self) -> Result<Bucket> {
        Bucket::of_region(self.client.clone(), &self.id, &self.region).await
    }

    async fn list(&self, what: &str, path: &str) -> Result<Vec<Value>> {
        let url = compute::url(&format!("projects/{}/{path}", self.id));
        compute::list(&self.client, what, Method::GET, &url, "items").await
    }

    /// The names and the paths of the networks that are peered to this one.
    async fn peerings(&self, network: &str) -> Result<Vec<(String, String)>> {
        let found: Option<Value> = self
            .client
            .find(Call::get("read a network", compute::url(network)))
            .await?;
        let peerings = found.iter().flat_map(|network| items(&network["peerings"]));
        Ok(peerings
            .map(|it| {
                (
                    text(&it["name"]).into(),
                    path_of(text(&it["network"])).into(),
                )
            })
            .collect())
    }
}

#[async_trait]
impl Account for Project {
    fn environment(&self) -> Environment {
        let sets = vec![
            ("GOOGLE_OAUTH_ACCESS_TOKEN", self.token.clone()),
            ("GOOGLE_PROJECT", self.id.as_str().into()),
            ("GOOGLE_REGION", self.region.as_str().into()),
        ];
        Environment {
            removes: |name| {
                ["GOOGLE_", "GCLOUD_"]
                    .iter()
                    .any(|start| name.starts_with(start))
            },
            sets,
        }
    }

    async fn zones(&self) -> Result<Vec<String>> {
        Ok(items(&self.read_region().await?["zones"])
            .map(|url| last_part(text(url)).into())
            .collect())
    }

    async fn check(&self, needs: &Needs) -> Vec<Finding> {
        check_account(self, needs).await
    }

    /// The module makes no route, one peering, and only firewall rules whose names start with the network's.
    async fn unmanaged_exits(&self, network: &str) -> Result<Vec<String>> {
        let is_here = |resource: &&Value| path_of(text(&resource["network"])) == network;
        let mut exits = Vec::new();
        for route in self
            .list("list routes", "global/routes")
            .await?
            .iter()
            .filter(is_here)
        {
            if route["nextHopNetwork"].is_null() && route["nextHopPeering"].is_null() {
                exits.push(format!(
                    "route {} to {}",
                    text(&route["name"]),
                    text(&route["destRange"])
                ));
            }
        }
        for rule in self
            .list("list firewall rules", "global/firewalls")
            .await?
            .iter()
            .filter(is_here)
        {
            let name = text(&rule["name"]);
            if rule["direction"] == "EGRESS"
                && !rule["allowed"].is_null()
                && !name.starts_with(last_part(network))
            {
                exits.push(format!("firewall rule {name}"));
            }
        }
        let others = self
            .peerings(network)
            .await?
            .into_iter()
            .filter(|(name, _)| name != "edge");
        exits.extend(others.map(|(name, peer)| format!("peering {name} to {peer}")));
        Ok(exits)
    }

    async fn state_bucket(&self) -> Result<Box<dyn postern_cloud::Bucket>> {
        Ok(Box::new(self.bucket().await?))
    }
}

#[async_trait]
impl Admin for Project {
    fn id(&self) -> &str {
        &self.id
    }

    /// A network takes no labels, so its description is `postern:edge NAME RANGE` or `postern:cluster NAME RANGE`.
    async fn networks(&self) -> Result<Vec<Network>> {
        let here = format!("/regions/{}/", self.region);
        let network = |found: &Value| {
            items(&found["subnetworks"]).find(|url| text(url).contains(&here))?;
            let (cluster, range) =
                match text(&found["description"]).split(' ').collect::<Vec<_>>()[..] {
                    ["postern:edge", _, range] => (None, range),
                    ["postern:cluster", name, range] => (Some(name.into()), range),
                    _ => return None,
                };
            Some(Network {
                id: path_of(text(&found["selfLink"])).into(),
                range: range.parse().ok()?,
                cluster,
            })
        };
        Ok(self
            .list("list networks", "global/networks")
            .await?
            .iter()
            .filter_map(network)
            .collect())
    }

    /// A network that Postern did not make has no one range, and is given by its name.
    async fn peers_of(&self, network: &str) -> Result<Vec<String>> {
        let known = self.networks().await?;
        let describe = |(_, peer): (String, String)| {
            known
                .iter()
                .find(|it| it.id == peer)
                .map_or(peer, |it| it.range.to_string())
        };
        Ok(self
            .peerings(network)
            .await?
            .into_iter()
            .map(describe)
            .collect())
    }

    fn check_secret_name(&self, name: &str) -> std::result::Result<(), String> {
        let is_plain = |id: &str| {
            id.chars()
                .all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
        };
        match name.split('/').collect::<Vec<_>>()[..] {
            ["projects", project, "secrets", id] if is_plain(project) && is_plain(id) => Ok(()),
            _ => Err(format!(
                "the name of a secret, like projects/{}/secrets/NAME",
                self.id
            )),
        }
    }

    async fn secret(&self, name: &str) -> Result<Option<SecretString>> {
        let url = format!("https://secretmanager.googleapis.com/v1/{name}/versions/latest:access");
        let Some(version) = self
            .client
            .find::<Value>(Call::get(format!("read {name}"), url))
            .await?
        else {
            return Ok(None);
        };
        let value = BASE64_STANDARD
            .decode(text(&version["payload"]["data"]))
            .ok()
            .and_then(|bytes| String::from_utf8(bytes).ok());
        Ok(Some(
            value
                .ok_or_else(|| Error::Refused(format!("{name} does not hold text")))?
                .into(),
        ))
    }

    async fn prepare_edge(&self, variables: &mut Value, _: bool) -> Result<()> {
        variables["project"] = json!(self.id);
        Ok(())
    }

    async fn import(&self, disk: Disk<'_>) -> Result<String> {
        crate::import::import(self, disk).await
    }
}
