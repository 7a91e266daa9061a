//! Finds what would stop a cluster or an edge in this account, by calls that change nothing.
//!
//! Most of these faults would not fail OpenTofu: it makes a group, and the group then launches nothing.

use std::collections::{BTreeSet, HashMap};

use postern_cloud::Verdict::{Blocker, Warning};
use postern_cloud::{Finding, Findings, GroupNeeds, Needs, Network, Result, Verdict, check_ranges};
use serde_json::json;

use crate::Account;
use crate::client::Query;
use crate::ec2::{GROUP_TAG, tag};
use crate::endpoint::Service;
use crate::groups::Groups;
use crate::import::IMAGE_TAG;
use crate::xml::Xml;

/// EC2's quotas of vCPUs in the standard families (A, C, D, H, I, M, R, T and Z), each with whether it is for Spot.
const VCPU_QUOTAS: [(&str, bool); 2] = [("L-1216C47A", false), ("L-34B43A08", true)];
/// Families that start with a standard letter, and have a quota of their own.
const OTHER_FAMILIES: [&str; 5] = ["dl", "hpc", "inf", "mac", "trn"];

struct MachineType {
    vcpus: u32,
    architectures: Vec<String>,
}

impl Account {
    pub async fn check(&self, needs: &Needs) -> Vec<Finding> {
        let mut findings = Findings::default();
        findings.note(
            "instance types",
            self.check_offerings(needs).await,
            "each zone has one for each group",
        );
        findings.note(
            "image",
            self.check_images(needs).await,
            "each fits its instance types",
        );
        findings.note(
            "quota",
            self.check_quota(needs).await,
            "no vCPUs are needed",
        );
        findings.note(
            "ranges",
            check_ranges(self, needs).await,
            "no other of Postern's networks overlaps",
        );
        findings.note(
            "names",
            self.check_names(needs).await,
            "no group's name is taken",
        );
        findings.0
    }

    async fn check_offerings(&self, needs: &Needs) -> Result<Vec<(Verdict, String)>> {
        let call = ec2("DescribeInstanceTypeOfferings")
            .with("LocationType", "availability-zone")
            .filter("instance-type", type_names(needs));
        let read = |page: Xml<'_>| {
            let offer = |it: Xml<'_>| Some((it.parse("location")?, it.parse("instanceType")?));
            page.items("instanceTypeOfferingSet")
                .filter_map(offer)
                .collect()
        };
        let offers: Vec<(String, String)> = self.client.list(&call, read).await?;
        let mut faults = Vec::new();
        for group in &needs.groups {
            let lacks = |zone: &&String| {
                !offers
                    .iter()
                    .any(|(place, name)| place == *zone && group.machine_types.contains(name))
            };
            for zone in needs.zones.iter().filter(lacks) {
                let types = group.machine_types.join(" or ");
                faults.push((
                    Blocker,
                    format!(
                        "{zone} has no {types}, which {} needs; name another type or zone",
                        group.name
                    ),
                ));
            }
        }
        Ok(faults)
    }

    async fn check_images(&self, needs: &Needs) -> Result<Vec<(Verdict, String)>> {
        let types = self.machine_types(needs).await?;
        let mut faults = BTreeSet::new();
        for group in &needs.groups {
            let Some(id) = &group.image else { continue };
            let read = |reply: Xml<'_>| {
                let image = reply.items("imagesSet").next()?;
                Some((
                    image.parse::<String>("architecture")?,
                    tag(image, IMAGE_TAG).is_some(),
                ))
            };
            let call = ec2("DescribeImages").filter("image-id", [id]);
            let Some((architecture, is_tagged)) = self.client.query(&call, read).await? else {
                faults.insert(format!("there is no image {id} in {}", self.region));
                continue;
            };
            if needs.cluster.is_some() && !is_tagged {
                faults.insert(format!(
                    "{id} lacks the tag {IMAGE_TAG}, without which the hub's role may not launch it; \
                     run `postern image upload` on its file again, or put that tag on the image and its snapshot"
                ));
            }
            let misfits = |name: &&String| {
                types
                    .get(*name)
                    .is_some_and(|it| !it.architectures.contains(&architecture))
            };
            for name in group.machine_types.iter().filter(misfits) {
                faults.insert(format!("{id} is for {architecture}, and {name} is not"));
            }
        }
        Ok(faults.into_iter().map(|fault| (Blocker, fault)).collect())
    }

    async fn check_quota(&self, needs: &Needs) -> Result<Vec<(Verdict, String)>> {
        let types = self.machine_types(needs).await?;
        let vcpus = |group: &GroupNeeds| {
            let name = group.machine_types.first().filter(|it| is_standard(it))?;
            Some(group.size * types.get(name)?.vcpus)
        };
        let mut findings = Vec::new();
        for group in &needs.groups {
            if let Some(name) = group.machine_types.first().filter(|it| !is_standard(it)) {
                findings.push((
                    Warning,
                    format!("not checked for {name}, whose family has a quota of its own"),
                ));
            }
        }
        for (code, is_spot) in VCPU_QUOTAS {
            let groups = needs.groups.iter().filter(|it| it.is_spot == is_spot);
            let needed: u32 = groups.filter_map(vcpus).sum();
            if needed == 0 {
                continue;
            }
            let input = json!({"ServiceCode": "ec2", "QuotaCode": code});
            let reply = self
                .client
                .json(Service::Quotas, "GetServiceQuota", &input)
                .await?;
            let unknown = || crate::Error::Unavailable("Service Quotas gave no value".into());
            let quota = reply["Quota"]["Value"].as_f64().ok_or_else(unknown)? as u32;
            let used = self.vcpus_of_others(needs, is_spot).await?;
            let kind = if is_spot { "Spot vCPUs" } else { "vCPUs" };
            let sum = format!(
                "this needs {needed} {kind}, other instances use {used}, and the account may have {quota}"
            );
            findings.push(match needed + used <= quota {
                true => (Verdict::Ok, sum),
                false => (
                    Blocker,
                    format!(
                        "{sum}; ask Service Quotas to raise EC2's quota {code} in {}",
                        self.region
                    ),
                ),
            });
        }
        Ok(findings)
    }

    async fn vcpus_of_others(&self, needs: &Needs, is_spot: bool) -> Result<u32> {
        let vcpus = |instance: Xml<'_>| {
            let group = tag(instance, GROUP_TAG);
            let counts = is_standard(instance.text("instanceType")?)
                && (instance.text("instanceLifecycle") == Some("spot")) == is_spot
                && needs.groups.iter().all(|own| group != Some(&own.name));
            let cores = instance
                .parse::<u32>("cpuOptions/coreCount")
                .filter(|_| counts)?;
            Some(cores * instance.parse("cpuOptions/threadsPerCore").unwrap_or(1))
        };
        let read = |page: Xml<'_>| {
            let instances = page
                .items("reservationSet")
                .flat_map(|it| it.items("instancesSet"));
            instances.filter_map(vcpus).collect()
        };
        let call = ec2("DescribeInstances")
            .with("MaxResults", 1000)
            .filter("instance-state-name", ["pending", "running"]);
        Ok(self.client.list(&call, read).await?.into_iter().sum())
    }

    async fn check_names(&self, needs: &Needs) -> Result<Vec<(Verdict, String)>> {
        let new = needs.groups.iter().filter(|group| group.is_new);
        let names: Vec<_> = new.map(|group| group.name.as_str().into()).collect();
        let taken = Groups(self.client.clone()).list(&names).await?;
        let fault = |name| {
            (
                Blocker,
                format!("there is a group {name} already, of another hub or an earlier run"),
            )
        };
        Ok(taken.into_iter().map(|group| fault(group.name)).collect())
    }

    /// The volumes and snapshots of Postern's clusters that the boundary of `role` would take away from their EBS drivers.
    pub async fn check_volumes(&self, role: &str, edge_network: &str) -> Result<Option<Finding>> {
        let peers = self.peers_of(edge_network).await?;
        let mut networks = self.networks().await?;
        networks.retain(|network| peers.contains(&network.range.to_string()));
        let owners: Vec<String> = networks
            .into_iter()
            .filter_map(|it| Some(format!("kubernetes.io/cluster/{}", it.cluster?)))
            .collect();
        let is_left_out = |volume: &Xml<'_>| {
            owners.iter().any(|key| tag(*volume, key).is_some())
                && tag(*volume, "postern:role").is_none()
        };
        let mut volumes: Vec<String> = Vec::new();
        for (call, set, id) in [
            (ec2("DescribeVolumes"), "volumeSet", "volumeId"),
            (
                ec2("DescribeSnapshots").with("Owner.1", "self"),
                "snapshotSet",
                "snapshotId",
            ),
        ] {
            let read = |page: Xml<'_>| {
                page.items(set)
                    .filter(is_left_out)
                    .filter_map(|it| it.parse(id))
                    .collect()
            };
            let call = call.filter("tag-key", ["ebs.csi.aws.com/cluster"]);
            volumes.extend(self.client.list::<String>(&call, read).await?);
        }
        Ok((!volumes.is_empty()).then(|| {
            Blocker.on(
                "volumes",
                format!(
                    "the EBS driver could no longer use these; add postern:role={role} to its `extraVolumeTags`, and run \
                     `aws ec2 create-tags --tags Key=postern:role,Value={role} --resources {}`",
                    volumes.join(" ")
                ),
            )
        }))
    }

    pub async fn networks(&self) -> Result<Vec<Network>> {
        let network = |vpc: Xml<'_>| {
            Some(Network {
                id: vpc.parse("vpcId")?,
                range: vpc.parse("cidrBlock")?,
                cluster: tag(vpc, "postern:cluster").map(Into::into),
            })
        };
        let call = ec2("DescribeVpcs").filter("tag-key", ["postern:cluster", "postern:edge"]);
        Ok(self
            .client
            .list(&call, |page| {
                page.items("vpcSet").filter_map(network).collect()
            })
            .await?)
    }

    async fn machine_types(&self, needs: &Needs) -> Result<HashMap<String, MachineType>> {
        let describe = |found: Xml<'_>| {
            let architectures = found
                .items("processorInfo/supportedArchitectures")
                .filter_map(Xml::own_text);
            let machine_type = MachineType {
                vcpus: found.parse("vCpuInfo/defaultVCpus")?,
                architectures: architectures.map(Into::into).collect(),
            };
            Some((found.parse("instanceType")?, machine_type))
        };
        let call = ec2("DescribeInstanceTypes").filter("instance-type", type_names(needs));
        let read = |page: Xml<'_>| page.items("instanceTypeSet").filter_map(describe).collect();
        Ok(self.client.list(&call, read).await?.into_iter().collect())
    }
}

fn ec2(action: &'static str) -> Query {
    Query::new(Service::Ec2, action)
}

fn type_names(needs: &Needs) -> BTreeSet<&String> {
    needs
        .groups
        .iter()
        .flat_map(|group| &group.machine_types)
        .collect()
}

fn is_standard(name: &str) -> bool {
    name.starts_with(|first| "acdhimrtz".contains(first))
        && !OTHER_FAMILIES.iter().any(|it| name.starts_with(it))
}
