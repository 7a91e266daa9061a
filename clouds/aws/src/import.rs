//! From a raw disk to an AMI. Each step first looks for its result, so a second run goes on where the first ended.

use std::io::Read;
use std::time::Duration;

use serde_json::json;
use tokio::time::sleep;

use crate::client::Query;
use crate::endpoint::Service;
use crate::xml::Xml;
use crate::{Account, Bucket, Error, aws_partition};

/// The hub's role may launch only images and snapshots that have it.
pub const IMAGE_TAG: &str = "postern:image";
const ROLE: &str = "postern-vmimport";
const DEVICE: &str = "/dev/xvda";
const ATTEMPTS: usize = 20;
const PAUSE: Duration = Duration::from_secs(3);

pub struct Import<'a> {
    pub account: &'a Account,
    /// The AMI's. It must follow from the disk's contents.
    pub name: &'a str,
    pub is_arm: bool,
    /// Is told each step, and how far it has got.
    pub progress: &'a (dyn Fn(&str) + Sync),
}

/// An import of a snapshot, as EC2 describes it. What EC2 leaves out is empty.
#[derive(Default)]
struct Task {
    id: String,
    description: String,
    status: String,
    message: String,
    percent: u8,
    snapshot: Option<String>,
}

impl Import<'_> {
    /// Returns the AMI's id. `disk` is read only if it must be uploaded.
    pub async fn run(&self, disk: impl Read) -> Result<String, Error> {
        let (bucket, key) = (
            self.account.bucket().await?,
            format!("images/{}.raw", self.name),
        );
        bucket.tidy_by_rule().await?;
        let image = match self.find_image().await? {
            Some(image) => image,
            None => {
                let task = match self.find_task().await? {
                    Some(task) => task,
                    None => {
                        self.make_role().await?;
                        if bucket.find(&key).await?.is_none() {
                            (self.progress)(&format!("uploading to s3://{}/{key}", bucket.name));
                            bucket.write(&key, disk).await?;
                        }
                        self.start(&bucket, &key).await?
                    }
                };
                self.register(&self.wait_for(&task).await?).await?
            }
        };
        self.tag(&image).await?;
        if let Some(object) = bucket.find(&key).await? {
            bucket.delete(&key, object.version).await?;
        }
        Ok(image)
    }

    async fn tag(&self, image: &str) -> Result<(), Error> {
        let snapshots = |page: Xml<'_>| {
            let devices = page
                .items("imagesSet")
                .flat_map(|it| it.items("blockDeviceMapping"));
            devices
                .filter_map(|device| device.parse("ebs/snapshotId"))
                .collect()
        };
        // A new image may take a moment to be listed.
        for _ in 0..ATTEMPTS {
            let call = ec2("DescribeImages").filter("image-id", [image]);
            let snapshots: Vec<String> = self.account.client.list(&call, snapshots).await?;
            if !snapshots.is_empty() {
                let ids = snapshots.iter().map(String::as_str).chain([image]);
                let call = ec2("CreateTags")
                    .with_list("ResourceId", ids)
                    .with("Tag.1.Key", IMAGE_TAG)
                    .with("Tag.1.Value", true);
                return Ok(self.account.client.query(&call, |_| ()).await?);
            }
            sleep(PAUSE).await;
        }
        Err(Error::Unavailable(format!(
            "EC2 does not list {image} yet; run this again"
        )))
    }

    async fn find_image(&self) -> Result<Option<String>, Error> {
        let call = ec2("DescribeImages")
            .with("Owner.1", "self")
            .filter("name", [self.name]);
        let ids = |page: Xml<'_>| {
            page.items("imagesSet")
                .filter_map(|image| image.parse("imageId"))
                .collect()
        };
        Ok(self
            .account
            .client
            .list(&call, ids)
            .await?
            .into_iter()
            .next())
    }

    /// An import of this disk that is under way, or whose snapshot is still there.
    async fn find_task(&self) -> Result<Option<String>, Error> {
        let tasks = self
            .account
            .client
            .list(&ec2("DescribeImportSnapshotTasks"), tasks)
            .await?;
        for task in tasks
            .into_iter()
            .filter(|task| task.description == self.name)
        {
            let is_of_use = match (task.status.as_str(), &task.snapshot) {
                ("completed", Some(snapshot)) => {
                    let call = ec2("DescribeSnapshots").filter("snapshot-id", [snapshot]);
                    self.account
                        .client
                        .query(&call, |reply| reply.items("snapshotSet").count() > 0)
                        .await?
                }
                (status, _) => status == "active",
            };
            if is_of_use {
                return Ok(Some(task.id));
            }
        }
        Ok(None)
    }

    async fn make_role(&self) -> Result<(), Error> {
        (self.progress)(&format!("making the role {ROLE}"));
        let Account {
            id, region, client, ..
        } = self.account;
        let trust = json!({"Version": "2012-10-17", "Statement": [{
            "Effect": "Allow", "Action": "sts:AssumeRole", "Principal": {"Service": "vmie.amazonaws.com"},
            "Condition": {"StringEquals": {"sts:ExternalId": "vmimport"}},
        }]});
        let buckets = format!("arn:{}:s3:::postern-{id}-*", aws_partition(region));
        let policy = json!({"Version": "2012-10-17", "Statement": [
            {"Effect": "Allow", "Action": ["s3:GetBucketLocation", "s3:ListBucket"], "Resource": buckets},
            {"Effect": "Allow", "Action": "s3:GetObject", "Resource": format!("{buckets}/images/*")},
            {"Effect": "Allow", "Action": ["ec2:CopySnapshot", "ec2:Describe*", "ec2:ModifySnapshotAttribute"], "Resource": "*"},
        ]});
        let iam = |action| Query::new(Service::Iam, action).with("RoleName", ROLE);
        match client
            .query(
                &iam("CreateRole").with("AssumeRolePolicyDocument", trust),
                |_| (),
            )
            .await
        {
            Err(error) if error.code != "EntityAlreadyExists" => return Err(error.into()),
            _ => {}
        }
        let call = iam("PutRolePolicy")
            .with("PolicyName", "postern")
            .with("PolicyDocument", policy);
        Ok(client.query(&call, |_| ()).await?)
    }

    /// Returns the task's id.
    async fn start(&self, bucket: &Bucket, key: &str) -> Result<String, Error> {
        let call = ec2("ImportSnapshot")
            .with("Description", self.name)
            .with("RoleName", ROLE)
            .with("DiskContainer.Format", "RAW")
            .with("DiskContainer.UserBucket.S3Bucket", &bucket.name)
            .with("DiskContainer.UserBucket.S3Key", key);
        let mut attempts = 0..ATTEMPTS;
        loop {
            match self
                .account
                .client
                .query(&call, |reply| reply.parse("importTaskId"))
                .await
            {
                // EC2 does not know a new role at once.
                Err(error) if error.code == "InvalidParameter" && attempts.next().is_some() => {
                    sleep(PAUSE).await
                }
                reply => {
                    return reply?.ok_or_else(|| {
                        Error::Unavailable("ec2:ImportSnapshot gave no task".into())
                    });
                }
            }
        }
    }

    /// Returns the snapshot's id.
    async fn wait_for(&self, id: &str) -> Result<String, Error> {
        let call = ec2("DescribeImportSnapshotTasks").with("ImportTaskId.1", id);
        loop {
            let task = self
                .account
                .client
                .query(&call, tasks)
                .await?
                .into_iter()
                .next()
                .unwrap_or_default();
            match (task.status.as_str(), task.snapshot) {
                ("completed", Some(snapshot)) => return Ok(snapshot),
                ("active" | "", _) => {
                    (self.progress)(&format!("importing: {}% {}", task.percent, task.message))
                }
                _ => {
                    return Err(Error::Unavailable(format!(
                        "the import {id} failed: {}",
                        task.message
                    )));
                }
            }
            sleep(PAUSE).await;
        }
    }

    async fn register(&self, snapshot: &str) -> Result<String, Error> {
        (self.progress)(&format!("registering {snapshot} as {}", self.name));
        let call = ec2("RegisterImage")
            .with("Name", self.name)
            .with("Architecture", if self.is_arm { "arm64" } else { "x86_64" })
            .with("VirtualizationType", "hvm")
            .with("EnaSupport", true)
            .with(
                "BootMode",
                if self.is_arm {
                    "uefi"
                } else {
                    "uefi-preferred"
                },
            )
            .with("ImdsSupport", "v2.0")
            .with("RootDeviceName", DEVICE)
            .with("BlockDeviceMapping.1.DeviceName", DEVICE)
            .with("BlockDeviceMapping.1.Ebs.SnapshotId", snapshot)
            .with("BlockDeviceMapping.1.Ebs.VolumeType", "gp3")
            .with("BlockDeviceMapping.1.Ebs.DeleteOnTermination", true);
        let image = self
            .account
            .client
            .query(&call, |reply| reply.parse("imageId"))
            .await?;
        image.ok_or_else(|| Error::Unavailable("ec2:RegisterImage gave no image".into()))
    }
}

fn ec2(action: &'static str) -> Query {
    Query::new(Service::Ec2, action)
}

fn tasks(page: Xml<'_>) -> Vec<Task> {
    let task = |found: Xml<'_>| Task {
        id: found.parse("importTaskId").unwrap_or_default(),
        description: found.parse("description").unwrap_or_default(),
        status: found.parse("snapshotTaskDetail/status").unwrap_or_default(),
        message: found
            .parse("snapshotTaskDetail/statusMessage")
            .unwrap_or_default(),
        percent: found
            .parse("snapshotTaskDetail/progress")
            .unwrap_or_default(),
        snapshot: found.parse("snapshotTaskDetail/snapshotId"),
    };
    page.items("importSnapshotTaskSet").map(task).collect()
}
