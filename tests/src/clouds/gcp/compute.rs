//! Compute Engine's API.

use postern_os::clock::Timestamp;
use serde_json::{Value, json};

use super::{PROJECT, REGION, ZONE, not_found, page, refusal, require};
use crate::clouds::request::{Answer, Request};
use crate::clouds::{Machine, State};

const API: &str = "https://www.googleapis.com/compute/v1";

pub fn answer(state: &mut State, request: &Request) -> Result<Answer, Answer> {
    let parts = request.parts();
    let parts: Vec<&str> = parts.iter().map(String::as_str).collect();
    let ["compute", "v1", "projects", PROJECT, rest @ ..] = &parts[..] else {
        return Err(not_found(request));
    };
    let path = request.path.trim_start_matches("compute/v1/");
    let missing = || not_found(request);
    let needs = |permission: &str| require(request, &format!("compute.{permission}"));
    Ok(match (&*request.method, rest) {
        (_, ["regions", REGION, "instanceGroupManagers", name, verb @ ..]) => {
            needs(if matches!(verb, [] | ["listManagedInstances"]) {
                "instanceGroupManagers.get"
            } else {
                "instanceGroupManagers.update"
            })?;
            state.groups.get(*name).ok_or_else(missing)?;
            group(state, request, name, verb)?
        }
        ("GET", ["zones", ZONE, "instances", wanted]) => {
            needs("instances.get")?;
            let is_it = |it: &&Machine| {
                it.is_ours && !it.is_gone && [&it.id, &it.name].iter().any(|it| it == wanted)
            };
            let machine = state.machines.iter().find(is_it).ok_or_else(missing)?;
            Answer::json(json!({
                "id": machine.id, "name": machine.name, "status": status(machine),
                "creationTimestamp": Timestamp(machine.created_at - 8 * 3600).to_string().replace('Z', ".123-08:00"),
                "machineType": format!("{API}/projects/{PROJECT}/zones/{ZONE}/machineTypes/e2-standard-2"),
                "networkInterfaces": [{"networkIP": machine.address}],
            }))
        }
        ("GET", ["regions", REGION]) => {
            needs("regions.get")?;
            let quota = |metric| json!({"metric": metric, "limit": f64::from(state.vcpu_quota.unwrap_or(1000)), "usage": 2.0});
            let zones = ["b", "c", "d"]
                .map(|letter| format!("{API}/projects/{PROJECT}/zones/{REGION}-{letter}"));
            Answer::json(
                json!({"zones": zones, "quotas": [quota("CPUS"), quota("N2_CPUS"), quota("T2A_CPUS")]}),
            )
        }
        ("GET", ["zones", zone, "machineTypes", name]) => {
            needs("machineTypes.get")?;
            let is_arm = name.starts_with("t2a-");
            if is_arm && *zone != ZONE {
                return Err(missing());
            }
            Answer::json(
                json!({"guestCpus": 2, "architecture": if is_arm { "ARM64" } else { "X86_64" }}),
            )
        }
        ("POST", ["global", "images"]) => {
            needs("images.create")?;
            let mut image = request.json();
            let source = image["rawDisk"]["source"]
                .as_str()
                .unwrap()
                .trim_start_matches("https://storage.googleapis.com/");
            let disk = state.objects.get(source).ok_or_else(missing)?.clone();
            let path = format!("{path}/{}", image["name"].as_str().unwrap());
            image["status"] = json!("READY");
            state.objects.insert(path.clone(), disk);
            state.resources.insert(path, image);
            operation("RUNNING")
        }
        ("POST", ["global", "operations", _, "wait"]) => operation("DONE"),
        ("GET", ["global", kind]) => {
            needs(&format!("{kind}.list"))?;
            let found = state
                .resources
                .iter()
                .filter(|(other, _)| other.starts_with(path));
            page(request, "items", found.map(|(_, it)| it.clone()).collect())
        }
        ("GET", ["global", kind, _]) => {
            needs(&format!("{kind}.get"))?;
            Answer::json(state.resources.get(path).ok_or_else(missing)?.clone())
        }
        _ => missing(),
    })
}

fn group(
    state: &mut State,
    request: &Request,
    name: &str,
    verb: &[&str],
) -> Result<Answer, Answer> {
    let group = &state.groups[name];
    let url_of = |state: &State, number| {
        format!(
            "{API}/projects/{PROJECT}/zones/{ZONE}/instances/{}",
            state.name_of(name, number)
        )
    };
    match (&*request.method, verb) {
        ("GET", []) => {
            let labels = json!({"postern-min": group.min.to_string(), "postern-max": group.max().to_string()});
            Ok(Answer::json(
                json!({"name": name, "targetSize": group.size, "allInstancesConfig": {"properties": {"labels": labels}}}),
            ))
        }
        ("POST", ["listManagedInstances"]) => {
            let mut members = Vec::new();
            for place in &group.places {
                let mut member = json!({"name": state.name_of(name, place.number), "instance": url_of(state, place.number), "currentAction": place.action});
                if let Some(machine) = place.machine.map(|index| &state.machines[index]) {
                    if state.unlisted.as_ref() == Some(&machine.name) {
                        continue;
                    }
                    (member["id"], member["instanceStatus"]) =
                        (json!(machine.id), json!(status(machine)));
                    member["version"] = json!({"instanceTemplate": format!("{API}/projects/{PROJECT}/global/instanceTemplates/{name}-1")});
                }
                members.push(member);
            }
            if !request.parameter("pageToken").is_empty() && state.throttles_listing() {
                return Err(refusal(403, "rateLimitExceeded", "Rate Limit Exceeded"));
            }
            Ok(page(request, "managedInstances", members))
        }
        ("POST", ["resize"]) => {
            state
                .groups
                .get_mut(name)
                .unwrap()
                .resize(request.parameter("size").parse().unwrap());
            Ok(operation("RUNNING"))
        }
        ("POST", [verb @ ("deleteInstances" | "recreateInstances")]) => {
            for url in request.json()["instances"].as_array().unwrap() {
                let mut numbers = state.groups[name].places.iter().map(|place| place.number);
                let number =
                    numbers.find(|number| url_of(state, *number).ends_with(url.as_str().unwrap()));
                let number = number.ok_or_else(|| {
                    refusal(400, "invalid", "The instance is not a member of the group")
                })?;
                state.remove(
                    name,
                    number,
                    if *verb == "deleteInstances" {
                        "DELETING"
                    } else {
                        "RECREATING"
                    },
                );
            }
            Ok(operation("RUNNING"))
        }
        _ => Err(not_found(request)),
    }
}

fn status(machine: &Machine) -> &'static str {
    if machine.ends_at.is_some() {
        "STOPPING"
    } else {
        "RUNNING"
    }
}

fn operation(status: &str) -> Answer {
    let link: Value = format!("{API}/projects/{PROJECT}/global/operations/operation-1").into();
    Answer::json(json!({"name": "operation-1", "status": status, "selfLink": link}))
}
