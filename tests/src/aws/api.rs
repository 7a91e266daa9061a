//! STS and EC2, and the one endpoint that they share with Auto Scaling.

use std::collections::{HashMap, HashSet};
use std::time::Instant;

use axum::Router;
use axum::body::to_bytes;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use postern_os::clock::now;
use postern_os::text::time;

use super::{
    ACCOUNT, Aws, Cloud, HUB_KEY_ID, Instance, Lifecycle, REGION, SECRET_KEY, credentials, moto,
    scaling, sigv4,
};

const ROLE_KEY_ID: &str = "FAKEROLE";
/// Small, so that paging is at work in every test. A crowd gets EC2's own size, or the rate limit would count pages that are not.
const PAGE: usize = 2;

pub type Reply = Result<String, (StatusCode, String)>;

pub fn routes(aws: Aws) -> Router {
    Router::new().route("/", post(dispatch)).with_state(aws)
}

async fn dispatch(State(aws): State<Aws>, request: Request) -> Response {
    let moto = aws.cloud().moto.clone();
    match moto {
        Some(front) => moto::answer(State(front), request).await,
        None => {
            let (head, body) = request.into_parts();
            call(
                &aws,
                head.headers,
                String::from_utf8(to_bytes(body, usize::MAX).await.unwrap().into()).unwrap(),
            )
            .into_response()
        }
    }
}

fn call(aws: &Aws, headers: HeaderMap, body: String) -> Reply {
    let form: HashMap<String, String> = form_urlencoded::parse(body.as_bytes())
        .into_owned()
        .collect();
    let signer = |service| {
        sigv4::signer(&headers, &body, service)
            .ok_or(error(StatusCode::FORBIDDEN, "SignatureDoesNotMatch"))
    };
    let own_key = if aws.cloud().role.is_some() {
        ROLE_KEY_ID
    } else {
        HUB_KEY_ID
    };
    match form.get("Action").map(String::as_str) {
        Some("AssumeRole")
            if signer("sts")? == HUB_KEY_ID && aws.cloud().role == Some(&form["RoleArn"]) =>
        {
            Ok(format!(
                "<AssumeRoleResponse><AssumeRoleResult><Credentials><AccessKeyId>{ROLE_KEY_ID}</AccessKeyId>\
             <SecretAccessKey>{SECRET_KEY}</SecretAccessKey><SessionToken>role</SessionToken>\
             <Expiration>{}</Expiration></Credentials></AssumeRoleResult></AssumeRoleResponse>",
                time(now() + 3600)
            ))
        }
        Some("GetCallerIdentity") => caller_identity(&aws.cloud(), &signer("sts")?, &headers),
        Some("DescribeInstances") if signer("ec2")? == own_key => {
            describe_instances(&mut aws.cloud(), &form)
        }
        Some(action) if signer("autoscaling").is_ok_and(|key| key == own_key) => {
            scaling::call(&mut aws.cloud(), action, &form)
        }
        _ => Err(error(StatusCode::BAD_REQUEST, "InvalidAction")),
    }
}

fn caller_identity(cloud: &Cloud, key_id: &str, headers: &HeaderMap) -> Reply {
    let session = headers
        .get("x-amz-security-token")
        .and_then(|value| value.to_str().ok())
        .unwrap_or_default();
    let caller = cloud
        .by_key_id
        .get(key_id)
        .map(|place| &cloud.instances[*place])
        .filter(|it| credentials(&it.id).1 == session);
    let Instance { id, launch, .. } =
        caller.ok_or(error(StatusCode::FORBIDDEN, "InvalidClientTokenId"))?;
    let (account, role) = (launch.account, launch.role);
    Ok(format!(
        "<GetCallerIdentityResponse xmlns=\"https://sts.amazonaws.com/doc/2011-06-15/\"><GetCallerIdentityResult>\
         <Arn>arn:aws:sts::{account}:assumed-role/{role}/{id}</Arn><Account>{account}</Account>\
         </GetCallerIdentityResult></GetCallerIdentityResponse>"
    ))
}

fn describe_instances(cloud: &mut Cloud, form: &HashMap<String, String>) -> Reply {
    // A bucket of 100 calls, which refills at 20 a second.
    let used = cloud.allowance_used.map_or(0.0, |(used, at)| {
        (used - at.elapsed().as_secs_f64() * 20.0).max(0.0)
    });
    if used > 99.0 {
        cloud.over_the_rate += 1;
        return Err(error(
            StatusCode::SERVICE_UNAVAILABLE,
            "RequestLimitExceeded",
        ));
    }
    cloud.allowance_used = Some((used + 1.0, Instant::now()));
    if cloud.throttle > 0 {
        cloud.throttle -= 1;
        return Err(error(
            StatusCode::SERVICE_UNAVAILABLE,
            "RequestLimitExceeded",
        ));
    }
    let ids: HashSet<&String> = form
        .iter()
        .filter(|(key, _)| key.starts_with("Filter.1.Value."))
        .map(|(_, id)| id)
        .collect();
    if form
        .get("Filter.1.Name")
        .is_none_or(|name| name != "instance-id")
        || ids.len() > 200
    {
        return Err(error(StatusCode::BAD_REQUEST, "FilterLimitExceeded"));
    }
    let start = form
        .get("NextToken")
        .map_or(0, |token| token.parse().unwrap());
    cloud.lookups.extend((start == 0).then_some(ids.len()));

    let asked = cloud
        .instances
        .iter_mut()
        .filter(|instance| ids.contains(&instance.id) && instance.launch.account == ACCOUNT);
    let mut asked: Vec<_> = asked.skip(start).collect();
    let page = if ids.len() > 20 { 1000 } else { PAGE };
    let next = if asked.len() > page {
        format!("<nextToken>{}</nextToken>", start + page)
    } else {
        String::new()
    };
    let shown = asked.iter_mut().take(page).filter_map(|instance| {
        let left = instance
            .misses_left
            .checked_sub(1)
            .inspect(|left| instance.misses_left = *left);
        left.is_none().then(|| reservation(instance))
    });
    Ok(format!(
        "<DescribeInstancesResponse><reservationSet>{}</reservationSet>{next}</DescribeInstancesResponse>",
        shown.collect::<String>()
    ))
}

/// Describes one instance. Its `launchTime` is always now, as after a stop and a start, so only its first network
/// interface tells its age.
fn reservation(
    Instance {
        id,
        address,
        launch,
        lifecycle,
        launched_at,
        ..
    }: &Instance,
) -> String {
    let tag = launch.group.map(|group| {
        format!("<item><key>aws:autoscaling:groupName</key><value>{group}</value></item>")
    });
    let (tag, launched, now) = (tag.unwrap_or_default(), time(*launched_at), time(now()));
    if *lifecycle == Lifecycle::Terminated {
        // A terminated instance has lost its address and its interfaces.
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
         <instanceType>m6i.large</instanceType><privateIpAddress>{address}</privateIpAddress><tagSet>{tag}</tagSet><networkInterfaceSet>\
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
