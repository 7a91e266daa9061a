//! Looks instances up in batches, so that a group of hundreds stays inside EC2's rate limit.

use std::collections::HashMap;
use std::time::{Duration, UNIX_EPOCH};

use postern_cloud::{Instance, Power};
use postern_os::clock::Timestamp;
use tokio::sync::{mpsc, oneshot};

use crate::Error;
use crate::client::{Client, Query};
use crate::endpoint::Service;
use crate::xml::Xml;

/// The most values that a filter takes.
const BATCH: usize = 200;
/// So at most five requests a second, of the twenty that an account has.
const GATHER: Duration = Duration::from_millis(200);
/// Only Auto Scaling can write this tag, and it does so a moment after the launch.
pub const GROUP_TAG: &str = "aws:autoscaling:groupName";

type Question = (String, oneshot::Sender<Result<Option<Instance>, Error>>);

pub struct Ec2(mpsc::Sender<Question>);

impl Ec2 {
    pub fn new(client: Client) -> Self {
        let (questions, queue) = mpsc::channel(BATCH * 10);
        tokio::spawn(answer(client, queue));
        Self(questions)
    }

    pub async fn describe(&self, id: &str) -> Result<Option<Instance>, Error> {
        let (reply, answer) = oneshot::channel();
        let _ = self.0.send((id.into(), reply)).await;
        answer.await.unwrap_or_else(|_| {
            Err(Error::Unavailable(
                "the hub's EC2 client has stopped".into(),
            ))
        })
    }
}

async fn answer(client: Client, mut queue: mpsc::Receiver<Question>) {
    while let Some(first) = queue.recv().await {
        tokio::time::sleep(GATHER).await;
        let waiting =
            std::iter::from_fn(|| queue.try_recv().ok()).filter(|(_, reply)| !reply.is_closed());
        let batch: Vec<Question> = [first].into_iter().chain(waiting).take(BATCH).collect();
        let found = describe_all(&client, batch.iter().map(|(id, _)| id.clone()).collect()).await;
        for (id, reply) in batch {
            let _ = reply.send(
                found
                    .as_ref()
                    .map(|found| found.get(&id).cloned())
                    .map_err(Error::clone),
            );
        }
    }
}

async fn describe_all(
    client: &Client,
    ids: Vec<String>,
) -> Result<HashMap<String, Instance>, Error> {
    // As a filter, since in `InstanceIds` one id that EC2 does not show yet fails the whole call.
    let call = Query::new(Service::Ec2, "DescribeInstances").filter("instance-id", ids);
    let read_page = |page: Xml<'_>| page.items("reservationSet").flat_map(reservation).collect();
    let found = client
        .list(&call, read_page)
        .await
        .map_err(|error| error.without_message())?;
    Ok(found
        .into_iter()
        .map(|instance| (instance.id.to_string(), instance))
        .collect())
}

fn reservation(found: Xml<'_>) -> impl Iterator<Item = Instance> {
    found
        .items("instancesSet")
        .filter_map(move |item| instance(item, found.text("ownerId")?))
}

fn instance(found: Xml<'_>, account: &str) -> Option<Instance> {
    let id = found.text("instanceId")?;
    let zone = found.text("placement/availabilityZone")?;

    Some(Instance {
        id: id.into(),
        node_name: id.into(),
        account: account.into(),
        power: match found.text("instanceState/name")? {
            "pending" | "running" => Power::Running,
            "shutting-down" | "terminated" => Power::Terminated,
            _ => Power::Stopped,
        },
        group: tag(found, GROUP_TAG).map(Into::into),
        private_address: found.parse("privateIpAddress"),
        zone: zone.into(),
        provider_id: format!("aws:///{zone}/{id}"),
        image: found.text("imageId").unwrap_or_default().into(),
        machine_type: found.parse("instanceType"),
        first_launched_at: first_launch(found),
    })
}

/// The value of one of a resource's tags.
pub fn tag<'a>(resource: Xml<'a>, key: &str) -> Option<&'a str> {
    let found = resource
        .items("tagSet")
        .find(|tag| tag.text("key") == Some(key))?;
    Some(found.text("value").unwrap_or_default())
}

/// When its first network interface was attached. `launchTime` moves when the instance is stopped and started.
fn first_launch(instance: Xml<'_>) -> Option<Timestamp> {
    let primary = instance
        .items("networkInterfaceSet")
        .find(|it| it.text("attachment/deviceIndex") == Some("0"))?;
    let attached_at = humantime::parse_rfc3339(primary.text("attachment/attachTime")?).ok()?;
    Some(Timestamp(
        attached_at
            .duration_since(UNIX_EPOCH)
            .ok()?
            .as_secs()
            .try_into()
            .ok()?,
    ))
}
