//! Finds what would stop a cluster or an edge in a project or a subscription, by calls that change nothing.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use postern_cloud::Verdict::{Blocker, Warning};
use postern_cloud::{Admin, Finding, Findings, Needs, Result, Verdict, async_trait, check_ranges};

/// What the checks need to know of a region.
#[async_trait]
pub trait Inventory: Admin {
    /// Those of `names` that any of `zones` has.
    async fn machine_types(
        &self,
        names: &BTreeSet<&str>,
        zones: &[String],
    ) -> Result<HashMap<String, MachineType>>;

    /// Whether the image is for arm64, or `None` if there is no such image.
    async fn is_for_arm(&self, image: &str) -> Result<Option<bool>>;

    async fn quotas(&self) -> Result<HashMap<String, Quota>>;

    /// The names of the quotas that an instance's vCPUs count against.
    fn quotas_for(
        &self,
        machine_type: &MachineType,
        is_spot: bool,
        all: &HashMap<String, Quota>,
    ) -> Vec<String>;

    /// `None` if there is no such group.
    async fn size_of(&self, group: &str) -> Result<Option<u32>>;
}

pub struct MachineType {
    pub family: String,
    pub vcpus: u32,
    pub is_arm: bool,
    pub zones: Vec<String>,
}

pub struct Quota {
    pub limit: u32,
    pub used: u32,
}

type Outcome = Result<Vec<(Verdict, String)>>;

pub async fn check_account(account: &impl Inventory, needs: &Needs) -> Vec<Finding> {
    let names = needs
        .groups
        .iter()
        .flat_map(|group| &group.machine_types)
        .map(String::as_str)
        .collect();
    let types = account.machine_types(&names, &needs.zones).await;
    let types = || types.as_ref().map_err(Clone::clone);
    let mut sizes = Vec::new();
    for group in &needs.groups {
        sizes.push(account.size_of(&group.name).await);
    }
    let sizes: Result<Vec<Option<u32>>> = sizes.into_iter().collect();

    let mut findings = Findings::default();
    findings.note(
        "instance types",
        types().map(|types| check_offerings(needs, types)),
        "each zone has one for each group",
    );
    let images = async { check_images(account, needs, types()?).await };
    findings.note("image", images.await, "each fits its instance types");
    let quotas = async { check_quotas(account, needs, types()?, &sizes.clone()?).await };
    findings.note("quota", quotas.await, "no more vCPUs are needed");
    findings.note(
        "ranges",
        check_ranges(account, needs).await,
        "no other of Postern's networks overlaps",
    );
    findings.note(
        "names",
        sizes.map(|sizes| check_names(needs, &sizes)),
        "no group's name is taken",
    );
    findings.0
}

fn check_offerings(needs: &Needs, types: &HashMap<String, MachineType>) -> Vec<(Verdict, String)> {
    let mut faults = Vec::new();
    for group in &needs.groups {
        for name in &group.machine_types {
            let lacks = |zone: &&String| types.get(name).is_none_or(|it| !it.zones.contains(zone));
            for zone in needs.zones.iter().filter(lacks) {
                faults.push((
                    Blocker,
                    format!(
                        "{zone} has no {name}, which {} needs; name another type or zone",
                        group.name
                    ),
                ));
            }
        }
    }
    faults
}

async fn check_images(
    account: &impl Inventory,
    needs: &Needs,
    types: &HashMap<String, MachineType>,
) -> Outcome {
    let mut faults = BTreeSet::new();
    for group in &needs.groups {
        let Some(image) = &group.image else { continue };
        let Some(is_arm) = account.is_for_arm(image).await? else {
            faults.insert(format!("there is no image {image}"));
            continue;
        };
        let architecture = if is_arm { "arm64" } else { "amd64" };
        for name in group
            .machine_types
            .iter()
            .filter(|name| types.get(*name).is_some_and(|it| it.is_arm != is_arm))
        {
            faults.insert(format!("{image} is for {architecture}, and {name} is not"));
        }
    }
    Ok(faults.into_iter().map(|fault| (Blocker, fault)).collect())
}

/// `sizes` are those that the groups have now, whose instances the quotas already count.
async fn check_quotas(
    account: &impl Inventory,
    needs: &Needs,
    types: &HashMap<String, MachineType>,
    sizes: &[Option<u32>],
) -> Outcome {
    let quotas = account.quotas().await?;
    let mut needed = BTreeMap::<String, u32>::new();
    // An edge's instances are in no group, and those that it has are only replaced.
    let grows = needs
        .groups
        .iter()
        .zip(sizes)
        .filter(|(group, _)| needs.cluster.is_some() || group.is_new);
    for (group, size) in grows {
        let Some(machine_type) = group.machine_types.first().and_then(|name| types.get(name))
        else {
            continue;
        };
        for name in account.quotas_for(machine_type, group.is_spot, &quotas) {
            *needed.entry(name).or_default() +=
                group.size.saturating_sub(size.unwrap_or(0)) * machine_type.vcpus;
        }
    }
    let judge = |(name, needed): (String, u32)| {
        let Some(Quota { limit, used }) = quotas.get(&name) else {
            return (
                Warning,
                format!("not checked for {name}, which the region does not list"),
            );
        };
        let sum = format!(
            "this needs {needed} more vCPUs of {name}, {used} are in use, and the limit is {limit}"
        );
        match needed + used <= *limit {
            true => (Verdict::Ok, sum),
            false => (Blocker, format!("{sum}; ask for that quota to be raised")),
        }
    };
    Ok(needed
        .into_iter()
        .filter(|(_, needed)| *needed > 0)
        .map(judge)
        .collect())
}

fn check_names(needs: &Needs, sizes: &[Option<u32>]) -> Vec<(Verdict, String)> {
    let taken = needs
        .groups
        .iter()
        .zip(sizes)
        .filter(|(group, size)| group.is_new && size.is_some());
    taken
        .map(|(group, _)| {
            (
                Blocker,
                format!(
                    "there is a group {} already, of another hub or an earlier run",
                    group.name
                ),
            )
        })
        .collect()
}
