//! `sts:GetCallerIdentity` and `ec2:DescribeInstances`.

use std::collections::HashMap;

use axum::Router;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::post;
use postern_proto::text::{now, time};

use super::{ACCOUNT, Aws, Cloud, HUB_KEY_ID, Instance, REGION, credentials, sigv4};

/// Small, so that paging is always at work.
const PAGE: usize = 2;

type Reply = Result<String, (StatusCode, String)>;

pub fn routes(aws: Aws) -> Router {
    Router::new().route("/", post(call)).with_state(aws)
}

async fn call(State(aws): State<Aws>, headers: HeaderMap, body: String) -> Reply {
    let form: HashMap<String, String> = form_urlencoded::parse(body.as_bytes()).into_owned().collect();
    let signer =
        |service| sigv4::signer(&headers, &body, service).ok_or(error(StatusCode::FORBIDDEN, "SignatureDoesNotMatch"));
    match form.get("Action").map(String::as_str) {
        Some("GetCallerIdentity") => caller_identity(&aws.cloud(), &signer("sts")?, &headers),
        Some("DescribeInstances") if signer("ec2")? == HUB_KEY_ID => describe_instances(&mut aws.cloud(), &form),
        _ => Err(error(StatusCode::BAD_REQUEST, "InvalidAction")),
    }
}

fn caller_identity(cloud: &Cloud, key_id: &str, headers: &HeaderMap) -> Reply {
    let session = headers.get("x-amz-security-token").and_then(|value| value.to_str().ok()).unwrap_or_default();
    let caller = cloud.instances.iter().find(|instance| credentials(&instance.id) == (key_id.into(), session.into()));
    let Instance { id, launch, .. } = caller.ok_or(error(StatusCode::FORBIDDEN, "InvalidClientTokenId"))?;
    let (account, role) = (launch.account, launch.role);
    Ok(format!(
        "<GetCallerIdentityResponse xmlns=\"https://sts.amazonaws.com/doc/2011-06-15/\"><GetCallerIdentityResult>\
         <Arn>arn:aws:sts::{account}:assumed-role/{role}/{id}</Arn><Account>{account}</Account>\
         </GetCallerIdentityResult></GetCallerIdentityResponse>"
    ))
}

fn describe_instances(cloud: &mut Cloud, form: &HashMap<String, String>) -> Reply {
    if cloud.throttle > 0 {
        cloud.throttle -= 1;
        return Err(error(StatusCode::SERVICE_UNAVAILABLE, "RequestLimitExceeded"));
    }
    let ids: Vec<&String> =
        form.iter().filter(|(key, _)| key.starts_with("Filter.1.Value.")).map(|(_, id)| id).collect();
    if form.get("Filter.1.Name").is_none_or(|name| name != "instance-id") || ids.len() > 200 {
        return Err(error(StatusCode::BAD_REQUEST, "FilterLimitExceeded"));
    }
    let start = form.get("NextToken").map_or(0, |token| token.parse().unwrap());
    cloud.lookups.extend((start == 0).then_some(ids.len()));

    let asked =
        cloud.instances.iter_mut().filter(|instance| ids.contains(&&instance.id) && instance.launch.account == ACCOUNT);
    let mut asked: Vec<_> = asked.skip(start).collect();
    let next = if asked.len() > PAGE { format!("<nextToken>{}</nextToken>", start + PAGE) } else { String::new() };
    let shown = asked.iter_mut().take(PAGE).filter_map(|instance| {
        let left = instance.misses_left.checked_sub(1).inspect(|left| instance.misses_left = *left);
        left.is_none().then(|| reservation(instance))
    });
    Ok(format!(
        "<DescribeInstancesResponse><reservationSet>{}</reservationSet>{next}</DescribeInstancesResponse>",
        shown.collect::<String>()
    ))
}

/// Its `launchTime` is always now, as after a stop and a start. Only its first interface tells its age.
fn reservation(Instance { id, address, launch, is_terminated, launched_at, .. }: &Instance) -> String {
    let tag =
        launch.group.map(|group| format!("<item><key>aws:autoscaling:groupName</key><value>{group}</value></item>"));
    let (tag, launched, now) = (tag.unwrap_or_default(), time(*launched_at), time(now()));
    if *is_terminated {
        // It has lost its address and its interfaces.
        return format!(
            "<item><ownerId>{ACCOUNT}</ownerId><instancesSet><item>\
             <instanceId>{id}</instanceId><imageId>ami-0a1b2c3d4e5f60718</imageId><launchTime>{launched}</launchTime>\
             <instanceState><code>48</code><name>terminated</name></instanceState>\
             <placement><availabilityZone>{REGION}a</availabilityZone></placement>\
             <tagSet>{tag}</tagSet><networkInterfaceSet/></item></instancesSet></item>"
        );
    }
    format!(
        "<item><ownerId>{ACCOUNT}</ownerId><instancesSet><item>\
         <instanceId>{id}</instanceId><imageId>ami-0a1b2c3d4e5f60718</imageId><launchTime>{now}</launchTime>\
         <instanceState><code>16</code><name>running</name></instanceState>\
         <placement><availabilityZone>{REGION}a</availabilityZone></placement>\
         <privateIpAddress>{address}</privateIpAddress><tagSet>{tag}</tagSet><networkInterfaceSet>\
         <item><attachment><deviceIndex>1</deviceIndex><attachTime>{now}</attachTime></attachment></item>\
         <item><attachment><deviceIndex>0</deviceIndex><attachTime>{launched}</attachTime></attachment></item>\
         </networkInterfaceSet></item></instancesSet></item>"
    )
}

fn error(status: StatusCode, code: &str) -> (StatusCode, String) {
    (
        status,
        format!(
            "<Response><Errors><Error><Code>{code}</Code><Message>See the code.</Message></Error></Errors></Response>"
        ),
    )
}
