//! The `aws`, `gcp` and `azure` sections, and the forms that names have in each cloud.
//!
//! These names go into URLs and into OpenTofu's variables, so each is held to its own characters.

use postern_cloud::Provider;
use postern_talos::yaml::{Error, Node};

use super::check_name;
use crate::{CloudSection, Infra};

pub fn read(root: &Node) -> Result<Option<CloudSection>, Error> {
    let mut sections = Provider::ALL
        .into_iter()
        .filter_map(|provider| Some((provider, root.get(provider.facts().key)?)));
    let first = sections.next();
    if let Some((_, second)) = sections.next() {
        return Err(second.error("a cluster is in one cloud; keep one of `aws`, `gcp` and `azure`"));
    }
    let read = |(provider, node)| match provider {
        Provider::Aws => aws(node),
        Provider::Gcp => gcp(node),
        Provider::Azure => azure(node),
    };
    first.map(read).transpose()
}

fn aws(node: &Node) -> Result<CloudSection, Error> {
    node.only_keys(&["account", "region", "role"])?;
    let account_node = node.required("account")?;
    let region_node = node.required("region")?;
    // AWS's console shows an account as 1111-2222-3333.
    let account = account_node.text()?.replace('-', "");
    if account.len() != 12 || !account.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err(account_node.error(format!(
            "{account:?} is not an AWS account: 12 digits, with any leading zeros"
        )));
    }
    let region = region_node.text()?.to_ascii_lowercase();
    if check_name(&region).is_err()
        || region.split('-').count() < 3
        || !region.ends_with(|c: char| c.is_ascii_digit())
    {
        return Err(region_node.error(format!("{region:?} is not an AWS region like eu-west-1")));
    }
    let role = node.get("role").map(|at| {
        let text = at.text()?;
        let name = text
            .split_once(&format!(":iam::{account}:role/"))
            .map_or(text, |(_, name)| name);
        match !name.is_empty()
            && name
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "+=,.@_-/".contains(c))
        {
            true => Ok(name.to_owned()),
            false => Err(at.error(format!(
                "{text:?} is not the name or the ARN of a role in account {account}"
            ))),
        }
    });
    Ok(CloudSection {
        provider: Provider::Aws,
        resource_group: None,
        role: role.transpose()?,
        account,
        region,
    })
}

fn gcp(node: &Node) -> Result<CloudSection, Error> {
    node.only_keys(&["project", "region", "identity"])?;
    let is_identity = |text: &str| {
        matches!(text.split('/').collect::<Vec<_>>()[..],
            ["projects", number, "locations", "global", "workloadIdentityPools", pool, "providers", provider]
                if number.parse::<u64>().is_ok() && is_gcp_name(pool) && is_gcp_name(provider))
    };
    let identity = node.get("identity").map(|at| {
        let text = at.text()?.trim_start_matches("//iam.googleapis.com/");
        checked(at, text, is_identity, "a provider like projects/NUMBER/locations/global/workloadIdentityPools/POOL/providers/NAME")
    });
    let is_region = |text: &str| {
        is_gcp_name(text)
            && text.split('-').count() == 2
            && text.ends_with(|c: char| c.is_ascii_digit())
    };
    Ok(CloudSection {
        provider: Provider::Gcp,
        account: in_lower_case(
            node.required("project")?,
            is_gcp_name,
            "a project's id like acme-prod, which is not its number",
        )?,
        region: in_lower_case(
            node.required("region")?,
            is_region,
            "a GCP region like europe-west1",
        )?,
        resource_group: None,
        role: identity.transpose()?,
    })
}

fn azure(node: &Node) -> Result<CloudSection, Error> {
    node.only_keys(&["subscription", "resourceGroup", "region", "identity"])?;
    let is_identity = |text: &str| {
        text.split_once('/')
            .is_some_and(|(tenant, client)| is_guid(tenant) && is_guid(client))
    };
    let identity = node.get("identity").map(|at| {
        in_lower_case(
            at,
            is_identity,
            "a tenant's id and a client's, as TENANT/CLIENT",
        )
    });
    let is_group = |text: &str| is_made_of(text, 90, "-_.()") && !text.ends_with('.');
    // The portal shows a region as West Europe.
    let at = node.required("region")?;
    let region = at.text()?.to_ascii_lowercase().replace(' ', "");
    Ok(CloudSection {
        provider: Provider::Azure,
        account: in_lower_case(
            node.required("subscription")?,
            is_guid,
            "a subscription's id, which is a GUID",
        )?,
        region: checked(
            at,
            &region,
            |text| is_made_of(text, 32, ""),
            "an Azure region like westeurope",
        )?,
        resource_group: Some(in_lower_case(
            node.required("resourceGroup")?,
            is_group,
            "the name of a resource group",
        )?),
        role: identity.transpose()?,
    })
}

pub fn group(node: &Node, provider: Provider) -> Result<String, Error> {
    let is_one = |text: &str| match provider {
        Provider::Aws => (1..=255).contains(&text.len()) && !text.contains(char::is_control),
        Provider::Gcp => is_gcp_name(text),
        Provider::Azure => {
            is_made_of(text, 64, "-_.") && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        }
    };
    let article = if provider == Provider::Aws { "an" } else { "a" };
    checked(
        node,
        node.text()?,
        is_one,
        &format!("the name of {article} {}", provider.facts().group_noun),
    )
}

/// A zone in full. The file may give only the letter or the digit that it ends in.
pub fn zone(
    node: &Node,
    CloudSection {
        provider, region, ..
    }: &CloudSection,
) -> Result<String, Error> {
    let (start, endings) = match provider {
        Provider::Aws => (region.clone(), Infra::ZONE_LETTERS),
        Provider::Gcp => (format!("{region}-"), Infra::ZONE_LETTERS),
        Provider::Azure => (format!("{region}-"), "1234"),
    };
    let text = node.text()?.to_ascii_lowercase();
    match text.strip_prefix(&start).unwrap_or(&text) {
        ending if ending.len() == 1 && endings.contains(ending) => Ok(format!("{start}{ending}")),
        _ => {
            let example = &endings[..1];
            Err(node.error(format!(
                "{text:?} is not a zone of {region}; write {start}{example}, or only {example}"
            )))
        }
    }
}

pub fn image(node: &Node, cloud: &CloudSection) -> Result<String, Error> {
    let text = node.text()?;
    match cloud.provider {
        Provider::Aws => aws_id(node, &["ami-"]),
        Provider::Gcp if is_gcp_name(text) => {
            Ok(format!("projects/{}/global/images/{text}", cloud.account))
        }
        Provider::Gcp => {
            let is_one = |path: &str| matches!(path.split('/').collect::<Vec<_>>()[..], ["projects", project, "global", "images", name] if is_gcp_name(project) && is_gcp_name(name));
            let path = text
                .split_once("/compute/v1/")
                .map_or(text, |(_, path)| path);
            checked(
                node,
                path,
                is_one,
                "an image like projects/PROJECT/global/images/NAME",
            )
        }
        Provider::Azure => {
            let is_one = |id: &str| {
                is_made_of(id, 512, "/-_.()")
                    && !id.contains("..")
                    && id.starts_with("/subscriptions/")
                    && id.contains("/images/")
            };
            checked(
                node,
                text,
                is_one,
                "an image's resource id, which starts with /subscriptions/",
            )
        }
    }
}

pub fn instance_type(node: &Node, provider: Provider) -> Result<String, Error> {
    match provider {
        Provider::Aws => {
            let is_one = |text: &str| {
                text.split_once('.').is_some_and(|(family, size)| {
                    check_name(family).is_ok() && check_name(size).is_ok()
                })
            };
            in_lower_case(node, is_one, "an instance type like m6i.large")
        }
        Provider::Gcp => in_lower_case(
            node,
            |text| is_gcp_name(text) && text.contains('-'),
            "a machine type like e2-standard-2",
        ),
        Provider::Azure => {
            let is_one = |text: &str| is_made_of(text, 64, "-_") && text.starts_with("Standard_");
            checked(node, node.text()?, is_one, "a size like Standard_D2s_v5")
        }
    }
}

/// An AWS resource id, which starts with its kind.
pub fn aws_id(node: &Node, kinds: &[&str]) -> Result<String, Error> {
    let text = node.text()?;
    let digits = kinds.iter().find_map(|kind| text.strip_prefix(kind));
    match digits.is_some_and(|digits| {
        digits.len() >= 8 && digits.bytes().all(|digit| digit.is_ascii_hexdigit())
    }) {
        true => Ok(text.to_ascii_lowercase()),
        false => Err(node.error(format!(
            "{text:?} is not an id like {}0123456789abcdef0",
            kinds[0]
        ))),
    }
}

fn checked(
    node: &Node,
    text: &str,
    is_one: impl Fn(&str) -> bool,
    what: &str,
) -> Result<String, Error> {
    match is_one(text) {
        true => Ok(text.into()),
        false => Err(node.error(format!("{text:?} is not {what}"))),
    }
}

fn in_lower_case(node: &Node, is_one: impl Fn(&str) -> bool, what: &str) -> Result<String, Error> {
    checked(node, &node.text()?.to_ascii_lowercase(), is_one, what)
}

/// Whether it has up to `longest` letters, digits and `others`.
fn is_made_of(text: &str, longest: usize, others: &str) -> bool {
    (1..=longest).contains(&text.len())
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || others.contains(c))
}

fn is_gcp_name(text: &str) -> bool {
    is_made_of(text, 63, "-")
        && text.starts_with(|c: char| c.is_ascii_lowercase())
        && text == text.to_ascii_lowercase()
}

fn is_guid(text: &str) -> bool {
    text.split('-').map(str::len).eq([8, 4, 4, 4, 12])
        && text.chars().all(|c| c.is_ascii_hexdigit() || c == '-')
}

#[cfg(test)]
mod tests {
    use crate::read;

    const GCP: &str = include_str!("../../../examples/gcp-infra.yaml");
    const AZURE: &str = include_str!("../../../examples/azure-infra.yaml");

    #[test]
    fn what_a_cloud_shows_in_its_console_means_the_same_as_the_clean_form() {
        for (file, clean, as_shown) in [
            (GCP, "[b, c, d]", "[europe-west1-b, C, d]"),
            (
                GCP,
                "image: projects/",
                "image: https://www.googleapis.com/compute/v1/projects/",
            ),
            (GCP, "image: projects/acme-prod/global/images/", "image: "),
            (AZURE, "region: westeurope", "region: West Europe"),
            (AZURE, "resourceGroup: prod", "resourceGroup: Prod"),
            (AZURE, "[1, 2, 3]", "['1', westeurope-2, 3]"),
        ] {
            assert!(file.contains(clean), "{clean}");
            assert_eq!(
                read(&file.replace(clean, as_shown)),
                Ok(read(file).unwrap())
            );
        }
    }

    #[test]
    fn a_mistake_in_a_clouds_names_is_refused() {
        for (file, from, to, message) in [
            (
                GCP,
                "project: acme-prod",
                "project: 123456789012",
                "which is not its number",
            ),
            (
                GCP,
                "region: europe-west1",
                "region: europe-west1-b",
                "is not a GCP region",
            ),
            (
                GCP,
                "region: europe-west1",
                "region: europe-west1, identity: postern",
                "is not a provider like",
            ),
            (
                GCP,
                "infra:",
                "azure: {region: a}\ninfra:",
                "a cluster is in one cloud",
            ),
            (
                GCP,
                "infra:",
                "pools: [{name: control, role: controlplane}, {name: workers, role: worker}, {name: a, role: worker, asg: a}]\ninfra:",
                "a pool on GCP names its group with `mig`",
            ),
            (
                GCP,
                "infra:",
                "pools: [{name: control, role: controlplane}, {name: workers, role: worker}, {name: b, role: worker, mig: ../a}]\ninfra:",
                "not the name of a managed",
            ),
            (
                GCP,
                "name: prod",
                "name: a-name-that-leaves-no-room-for-a-pool",
                "shorten the cluster's name or the pool's",
            ),
            (
                GCP,
                "[e2-standard-2]",
                "[e2-standard-2, n2-standard-2]",
                "has one instance type",
            ),
            (
                GCP,
                "  range:",
                "  routes: {10.50.0.0/24: tgw-01234567}\n  range:",
                "`routes` is for AWS",
            ),
            (
                GCP,
                "egress:",
                "egress:\n  presets: [ecr]",
                "add the `aws` section",
            ),
            (
                AZURE,
                "infra:",
                "pools: [{name: control, role: controlplane}, {name: workers, role: worker}, {name: a, role: worker, vmss: gpu}, {name: b, role: worker, vmss: GPU}]\ninfra:",
                "already belongs to pool a",
            ),
            (
                AZURE,
                "[1, 2, 3]",
                "[a]",
                "is not a zone of westeurope; write westeurope-1, or only 1",
            ),
            (
                AZURE,
                "resourceGroup: prod",
                "resourceGroup: a/../b",
                "is not the name of a resource group",
            ),
            (
                AZURE,
                "[Standard_D2s_v5]",
                "[m6i.large]",
                "is not a size like",
            ),
            (
                AZURE,
                "image: /subscriptions",
                "image: ami-0 #",
                "is not an image's resource id",
            ),
        ] {
            let error = read(&file.replace(from, to)).unwrap_err().to_string();
            assert!(error.contains(message), "{to}: {error}");
        }
    }
}
