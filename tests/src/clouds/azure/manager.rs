//! Resource Manager: rights, a region's sizes and quotas, disks, and whatever else is only made and read.

use serde_json::{Value, json};

use super::{REGION, SUBSCRIPTION, caller, not_found, page, refusal, scale_sets, storage};
use crate::clouds::State;
use crate::clouds::request::{Answer, Request};

const INFRA_ROLE: &str = include_str!("../../../../infra/modules/azure/edge/policies/infra.json");
const QUOTAS_ROLE: &str = include_str!("../../../../infra/modules/azure/edge/policies/quotas.json");

pub fn answer(state: &mut State, request: &Request) -> Result<Answer, Answer> {
    let path = request.path.to_lowercase();
    let parts: Vec<&str> = path.split('/').collect();
    // The URL of a disk's upload holds its own signature.
    if let ["upload", disk @ ..] = &parts[..] {
        return write_pages(state, request, &disk.join("/"));
    }
    let ["subscriptions", SUBSCRIPTION, rest @ ..] = &parts[..] else {
        return Err(refusal(
            404,
            "SubscriptionNotFound",
            "There is no such subscription",
        ));
    };
    if caller(request, "https://management.azure.com")? != "person" {
        check_rights(request, rest)?;
    }
    let limit = state.vcpu_quota.unwrap_or(1000);
    Ok(match rest {
        [
            "resourcegroups",
            "prod",
            "providers",
            "microsoft.compute",
            "virtualmachinescalesets",
            name,
            rest @ ..,
        ] => scale_sets::answer(state, request, name, rest)?,
        ["locations"] => {
            let zones = ["1", "2", "3"].map(|zone| json!({"logicalZone": zone}));
            page(
                request,
                vec![
                    json!({"name": "westus"}),
                    json!({"name": REGION, "availabilityZoneMappings": zones}),
                ],
            )
        }
        ["providers", "microsoft.compute", "skus"] => page(
            request,
            ["Standard_D2ls_v5", "Standard_D2s_v5", "Standard_D2ps_v5"]
                .map(size)
                .into(),
        ),
        [
            "providers",
            "microsoft.compute",
            "locations",
            REGION,
            "usages",
        ] => {
            let usage = |name| json!({"name": {"value": name}, "currentValue": 2, "limit": limit, "unit": "Count"});
            page(
                request,
                ["cores", "lowPriorityCores", "standardDSv5Family"]
                    .map(usage)
                    .into(),
            )
        }
        ["providers", "microsoft.network", "virtualnetworks"] => page(
            request,
            state
                .resources
                .iter()
                .filter(|(path, _)| path.contains("/virtualnetworks/"))
                .map(|(_, it)| it.clone())
                .collect(),
        ),
        [.., "disks", _, verb] => {
            act_on_disk(state, request, path.rsplit_once('/').unwrap().0, verb)?
        }
        _ => keep(state, request, &path, rest)?,
    })
}

/// The hub has only the roles that the edge module gives it.
fn check_rights(request: &Request, path: &[&str]) -> Result<(), Answer> {
    let (role, inside) = match path {
        ["resourcegroups", "prod", inside @ ..] => (INFRA_ROLE, inside),
        ["resourcegroups", "postern-westeurope", ..] | ["providers", "microsoft.network", _]
            if request.method == "GET" =>
        {
            return Ok(());
        }
        inside => (QUOTAS_ROLE, inside),
    };
    let kind = match inside {
        [] => "microsoft.resources/subscriptions/resourcegroups".into(),
        ["providers", namespace, rest @ ..] => rest
            .iter()
            .step_by(2)
            .fold(namespace.to_string(), |kind, part| format!("{kind}/{part}")),
        other => format!("microsoft.resources/subscriptions/{}", other[0]),
    };
    let verb = match &*request.method {
        "GET" => "read",
        "DELETE" => "delete",
        _ => "write",
    };
    let action = format!("{kind}/{verb}");
    let role: Value = serde_json::from_str(&role.to_lowercase()).unwrap();
    match role["actions"]
        .as_array()
        .unwrap()
        .iter()
        .any(|it| action.starts_with(it.as_str().unwrap().trim_end_matches('*')))
    {
        true => Ok(()),
        false => Err(refusal(
            403,
            "AuthorizationFailed",
            &format!("The client may not perform {action}"),
        )),
    }
}

/// The size for arm64 is closed in two zones.
fn size(name: &str) -> Value {
    let is_arm = name.contains("ps_");
    let closed = is_arm.then(|| json!({"type": "Zone", "restrictionInfo": {"zones": ["2", "3"]}}));
    json!({
        "resourceType": "virtualMachines", "name": name, "family": "standardDSv5Family",
        "locationInfo": [{"location": REGION, "zones": ["1", "2", "3"]}], "restrictions": Vec::from_iter(closed),
        "capabilities": [{"name": "vCPUs", "value": "2"}, {"name": "CpuArchitectureType", "value": if is_arm { "Arm64" } else { "x64" }}],
    })
}

fn keep(
    state: &mut State,
    request: &Request,
    path: &str,
    parts: &[&str],
) -> Result<Answer, Answer> {
    match &*request.method {
        "PUT" => {
            // The parent is two parts up, or four if a provider's name stands between.
            let up = if parts.iter().rev().nth(3) == Some(&"providers") {
                4
            } else {
                2
            };
            let parent = path.rsplitn(up + 1, '/').last().unwrap();
            if parts.len() > 2 && !state.resources.contains_key(parent) {
                return Err(refusal(
                    404,
                    "ParentResourceNotFound",
                    &format!("{parent} was not found"),
                ));
            }
            let mut resource = request.json();
            match parts {
                [.., account, "blobservices", _, "containers", name] => {
                    storage::make_container(account, name)
                }
                [.., "disks", _] => {
                    let length = resource["properties"]["creationData"]["uploadSizeBytes"]
                        .as_u64()
                        .unwrap();
                    state.objects.insert(path.into(), vec![0; length as usize]);
                    resource["properties"]["diskState"] = json!("ReadyToUpload");
                }
                [.., "versions", _] => {
                    let disk =
                        resource["properties"]["storageProfile"]["osDiskImage"]["source"]["id"]
                            .as_str()
                            .unwrap()[1..]
                            .to_lowercase();
                    assert_eq!(
                        state.resources[&disk]["properties"]["diskState"],
                        "Unattached"
                    );
                    state
                        .objects
                        .insert(path.into(), state.objects[&disk].clone());
                }
                _ => {}
            }
            resource["properties"]["provisioningState"] = json!("Succeeded");
            state.resources.insert(path.into(), resource.clone());
            Ok(Answer::json(resource))
        }
        "DELETE" => Ok(Answer::status(if state.resources.remove(path).is_some() {
            202
        } else {
            204
        })),
        _ => Ok(Answer::json(
            state
                .resources
                .get(path)
                .ok_or_else(|| not_found(request))?
                .clone(),
        )),
    }
}

fn act_on_disk(
    state: &mut State,
    request: &Request,
    disk: &str,
    verb: &str,
) -> Result<Answer, Answer> {
    let disk_state = &mut state
        .resources
        .get_mut(disk)
        .ok_or_else(|| not_found(request))?["properties"]["diskState"];
    Ok(match verb {
        "begingetaccess" => {
            *disk_state = json!("ActiveUpload");
            Answer::status(202).header(
                "location",
                format!("https://{}/{disk}/access?api-version=1", request.host),
            )
        }
        "access" => Answer::json(
            json!({"accessSAS": format!("https://{}/upload/{disk}?api-version=1&sig=fake", request.host)}),
        ),
        "endgetaccess" => {
            *disk_state = json!("Unattached");
            Answer::status(200)
        }
        _ => not_found(request),
    })
}

fn write_pages(state: &mut State, request: &Request, disk: &str) -> Result<Answer, Answer> {
    let (first, last) = request
        .header("x-ms-range")
        .trim_start_matches("bytes=")
        .split_once('-')
        .unwrap();
    let range = first.parse::<usize>().unwrap()..last.parse::<usize>().unwrap() + 1;
    let is_sound = range.start % 512 == 0
        && range.end % 512 == 0
        && range.len() <= 4 << 20
        && range.len() == request.body.len();
    let is_open = state.resources[disk]["properties"]["diskState"] == "ActiveUpload";
    if !is_sound || !is_open || !request.token().is_empty() || request.parameter("comp") != "page" {
        return Err(Answer::status(400));
    }
    state.objects.get_mut(disk).unwrap()[range].copy_from_slice(&request.body);
    Ok(Answer::status(201))
}
