//! Looks instances up in batches, so that a group of hundreds stays inside EC2's rate limit.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::time::Duration;

use aws_config::SdkConfig;
use aws_sdk_ec2::Client;
use aws_sdk_ec2::error::ProvideErrorMetadata;
use aws_sdk_ec2::types::{self, Filter};
use tokio::sync::{mpsc, oneshot};

use crate::{Error, root_cause};

/// The most values that a filter takes.
const BATCH: usize = 200;
/// So at most five requests a second, of the twenty that an account has.
const GATHER: Duration = Duration::from_millis(200);
const GROUP_TAG: &str = "aws:autoscaling:groupName";

#[derive(Clone, Debug, PartialEq)]
pub struct Instance {
    pub id: String,
    pub account: String,
    /// `pending`, `running`, and so on.
    pub state: String,
    /// From a tag that only Auto Scaling can write, and that it writes a moment after the launch.
    pub group: Option<String>,
    pub private_address: Option<Ipv4Addr>,
    pub zone: String,
    pub image: String,
    /// In Unix seconds. Unlike `LaunchTime`, it does not move when the instance is stopped and started.
    pub first_launched_at: Option<i64>,
}

type Question = (String, oneshot::Sender<Result<Option<Instance>, Error>>);

pub struct Ec2(mpsc::Sender<Question>);

impl Ec2 {
    pub fn new(config: &SdkConfig) -> Self {
        let (questions, queue) = mpsc::channel(BATCH * 10);
        tokio::spawn(answer(Client::new(config), queue));
        Self(questions)
    }

    pub async fn describe(&self, id: &str) -> Result<Option<Instance>, Error> {
        let (reply, answer) = oneshot::channel();
        let _ = self.0.send((id.into(), reply)).await;
        answer.await.unwrap_or_else(|_| Err(Error::Unavailable("the hub's EC2 client has stopped".into())))
    }
}

async fn answer(client: Client, mut queue: mpsc::Receiver<Question>) {
    while let Some(first) = queue.recv().await {
        tokio::time::sleep(GATHER).await;
        let waiting = std::iter::from_fn(|| queue.try_recv().ok()).filter(|(_, reply)| !reply.is_closed());
        let batch: Vec<Question> = [first].into_iter().chain(waiting).take(BATCH).collect();
        let found = describe_all(&client, batch.iter().map(|(id, _)| id.clone()).collect()).await;
        for (id, reply) in batch {
            let _ = reply.send(found.as_ref().map(|found| found.get(&id).cloned()).map_err(Error::clone));
        }
    }
}

async fn describe_all(client: &Client, ids: Vec<String>) -> Result<HashMap<String, Instance>, Error> {
    // As a filter, since in `InstanceIds` one id that EC2 does not show yet fails the whole call.
    let filter = Filter::builder().name("instance-id").set_values(Some(ids)).build();
    let mut pages = client.describe_instances().filters(filter).into_paginator().send();
    let mut found = HashMap::new();
    while let Some(page) = pages.next().await {
        let page = page.map_err(|cause| {
            let cause = cause.code().map_or_else(|| root_cause(&cause), str::to_owned);
            Error::Unavailable(format!("the hub's call of ec2:DescribeInstances failed: {cause}"))
        })?;
        for reservation in page.reservations() {
            let instances = reservation.instances().iter().filter_map(|found| read(found, reservation.owner_id()?));
            found.extend(instances.map(|instance| (instance.id.clone(), instance)));
        }
    }
    Ok(found)
}

fn read(instance: &types::Instance, account: &str) -> Option<Instance> {
    let attachments = instance.network_interfaces().iter().filter_map(types::InstanceNetworkInterface::attachment);
    let primary = attachments.into_iter().find(|attachment| attachment.device_index() == Some(0));
    let group = instance.tags().iter().find(|tag| tag.key() == Some(GROUP_TAG));
    Some(Instance {
        id: instance.instance_id()?.into(),
        account: account.into(),
        state: instance.state()?.name()?.as_str().into(),
        group: group.and_then(|tag| tag.value()).map(str::to_owned),
        private_address: instance.private_ip_address().and_then(|address| address.parse().ok()),
        zone: instance.placement()?.availability_zone()?.into(),
        image: instance.image_id().unwrap_or_default().into(),
        first_launched_at: primary.and_then(|attachment| attachment.attach_time()).map(|time| time.secs()),
    })
}
