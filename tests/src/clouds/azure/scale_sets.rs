//! The API of Uniform scale sets.

use std::time::{Duration, Instant};

use postern_os::clock::Timestamp;
use serde_json::{Value, json};

use super::{REGION, not_found, page, refusal};
use crate::clouds::groups::Place;
use crate::clouds::request::{Answer, Request};
use crate::clouds::{GroupState, State};

const READS_IN_A_MINUTE: usize = 12;
const SIZE: &str = "Standard_D2s_v5";

pub fn answer(
    state: &mut State,
    request: &Request,
    name: &str,
    path: &[&str],
) -> Result<Answer, Answer> {
    let missing = || not_found(request);
    let set = state.groups.get_mut(name).ok_or_else(missing)?;
    match (&*request.method, path) {
        ("GET", []) => {
            set.reads
                .retain(|at| at.elapsed() < Duration::from_secs(60));
            set.reads.push(Instant::now());
            if set.reads.len() > READS_IN_A_MINUTE {
                state.too_soon += 1;
                return Err(throttled());
            }
            Ok(Answer::json(describe_set(name, set)))
        }
        ("PATCH", []) => {
            if ![&*etag(set), ""].contains(&request.header("if-match")) {
                return Err(refusal(412, "PreconditionFailed", "The set has changed"));
            }
            set.resize(request.json()["sku"]["capacity"].as_u64().unwrap() as usize);
            Ok(Answer::json(describe_set(name, set)))
        }
        ("GET", ["virtualmachines"]) => {
            if !request.parameter("$skiptoken").is_empty() && state.throttles_listing() {
                return Err(throttled());
            }
            let is_listed = |it: &Value| {
                state
                    .unlisted
                    .as_ref()
                    .is_none_or(|name| it["properties"]["osProfile"]["computerName"] != **name)
            };
            let machines = state.groups[name]
                .places
                .iter()
                .filter_map(|place| describe(state, request, place));
            Ok(page(request, machines.filter(is_listed).collect()))
        }
        (method, ["virtualmachines", number, rest @ ..]) => {
            let number: usize = number.parse().map_err(|_| missing())?;
            let place = state.groups[name]
                .places
                .iter()
                .find(|place| place.number == number)
                .ok_or_else(missing)?;
            match (method, rest) {
                ("GET", []) => Ok(Answer::json(
                    describe(state, request, place).ok_or_else(missing)?,
                )),
                ("GET", ["networkinterfaces"])
                    if request.parameter("api-version") == "2018-10-01" =>
                {
                    let address = state.machines[place.machine.ok_or_else(missing)?].address;
                    let configuration =
                        json!({"properties": {"primary": true, "privateIPAddress": address}});
                    Ok(page(
                        request,
                        vec![
                            json!({"properties": {"primary": true, "ipConfigurations": [configuration]}}),
                        ],
                    ))
                }
                ("DELETE", []) => {
                    state.remove(name, number, "DELETING");
                    Ok(Answer::status(200))
                }
                _ => Err(missing()),
            }
        }
        _ => Err(missing()),
    }
}

fn throttled() -> Answer {
    refusal(
        429,
        "OperationNotAllowed",
        "The server rejected the request because too many requests have been received",
    )
    .header("retry-after", 5)
}

fn etag(set: &GroupState) -> String {
    format!("\"{}\"", set.version)
}

fn describe_set(name: &str, set: &GroupState) -> Value {
    json!({
        "name": name, "location": REGION, "etag": etag(set), "sku": {"name": SIZE, "tier": "Standard", "capacity": set.size},
        "tags": {"min": set.min.to_string(), "max": set.max().to_string()},
        "properties": {"orchestrationMode": "Uniform", "overprovision": false, "provisioningState": "Succeeded"},
    })
}

fn describe(state: &State, request: &Request, place: &Place) -> Option<Value> {
    let machine = &state.machines[place.machine?];
    let mut properties = json!({
        "vmId": machine.id.to_uppercase(),
        "timeCreated": Timestamp(machine.created_at).to_string().replace('Z', ".1234567+00:00"),
        "provisioningState": if place.action == "DELETING" { "Deleting" } else { "Succeeded" },
        "osProfile": {"computerName": machine.name},
        "storageProfile": {"imageReference": {"id": "talos"}},
    });
    if request.parameter("$expand") == "instanceView" {
        properties["instanceView"] = json!({"statuses": [{"code": "ProvisioningState/succeeded"}, {"code": "PowerState/running"}]});
    }
    Some(
        json!({"instanceId": place.number.to_string(), "location": REGION, "zones": ["2"], "sku": {"name": SIZE}, "properties": properties}),
    )
}
