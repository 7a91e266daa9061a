//! From a raw disk to an AMI. Each step first looks for its result, so a second run goes on where the first ended.

use std::io::Read;
use std::time::Duration;

use aws_sdk_ec2::error::ProvideErrorMetadata;
use aws_sdk_ec2::types::{
    ArchitectureValues, BlockDeviceMapping, BootModeValues, EbsBlockDevice, ImdsSupportValues, SnapshotDiskContainer,
    SnapshotTaskDetail, UserBucket, VolumeType,
};
use serde_json::json;
use tokio::time::sleep;

use crate::account::filter;
use crate::{Account, Bucket, Error, failed, partition};

const ROLE: &str = "postern-vmimport";
const DEVICE: &str = "/dev/xvda";
const PAUSE: Duration = Duration::from_secs(3);

pub struct Import<'a> {
    pub account: &'a Account,
    /// The AMI's. It must follow from the disk's contents.
    pub name: &'a str,
    pub is_arm: bool,
    /// Is told each step, and how far it has got.
    pub progress: &'a dyn Fn(&str),
}

impl Import<'_> {
    /// Returns the AMI's id. `disk` is read only if it must be uploaded.
    pub async fn run(&self, disk: impl Read) -> Result<String, Error> {
        let (bucket, key) = (self.account.bucket().await?, format!("images/{}.raw", self.name));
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
        if let Some(object) = bucket.find(&key).await? {
            bucket.delete(&key, object.version).await?;
        }
        Ok(image)
    }

    async fn find_image(&self) -> Result<Option<String>, Error> {
        let call = self.account.ec2().describe_images().owners("self").filters(filter("name", self.name));
        let images = call.send().await.map_err(failed("ec2:DescribeImages"))?.images;
        Ok(images.into_iter().flatten().find_map(|image| image.image_id))
    }

    /// One that is under way, or whose snapshot is still there.
    async fn find_task(&self) -> Result<Option<String>, Error> {
        let tasks =
            self.account.ec2().describe_import_snapshot_tasks().into_paginator().items().send().try_collect().await;
        for task in tasks.map_err(failed("ec2:DescribeImportSnapshotTasks"))? {
            let Some(detail) = task.snapshot_task_detail().filter(|_| task.description() == Some(self.name)) else {
                continue;
            };
            let is_of_use = match (detail.status(), detail.snapshot_id()) {
                (Some("completed"), Some(snapshot)) => {
                    let found =
                        self.account.ec2().describe_snapshots().filters(filter("snapshot-id", snapshot)).send().await;
                    !found.map_err(failed("ec2:DescribeSnapshots"))?.snapshots().is_empty()
                }
                (status, _) => status == Some("active"),
            };
            if is_of_use {
                return Ok(task.import_task_id);
            }
        }
        Ok(None)
    }

    async fn make_role(&self) -> Result<(), Error> {
        (self.progress)(&format!("making the role {ROLE}"));
        let Account { id, region, config, .. } = self.account;
        let trust = json!({"Version": "2012-10-17", "Statement": [{
            "Effect": "Allow", "Action": "sts:AssumeRole", "Principal": {"Service": "vmie.amazonaws.com"},
            "Condition": {"StringEquals": {"sts:ExternalId": "vmimport"}},
        }]});
        let buckets = format!("arn:{}:s3:::postern-{id}-*", partition(region));
        let policy = json!({"Version": "2012-10-17", "Statement": [
            {"Effect": "Allow", "Action": ["s3:GetBucketLocation", "s3:ListBucket"], "Resource": buckets},
            {"Effect": "Allow", "Action": "s3:GetObject", "Resource": format!("{buckets}/images/*")},
            {"Effect": "Allow", "Action": ["ec2:CopySnapshot", "ec2:Describe*", "ec2:ModifySnapshotAttribute"], "Resource": "*"},
        ]});
        let iam = aws_sdk_iam::Client::new(config);
        match iam.create_role().role_name(ROLE).assume_role_policy_document(trust.to_string()).send().await {
            Err(cause) if cause.code() != Some("EntityAlreadyExists") => return Err(failed("iam:CreateRole")(cause)),
            _ => {}
        }
        let call = iam.put_role_policy().role_name(ROLE).policy_name("postern").policy_document(policy.to_string());
        call.send().await.map(drop).map_err(failed("iam:PutRolePolicy"))
    }

    async fn start(&self, bucket: &Bucket, key: &str) -> Result<String, Error> {
        let place = UserBucket::builder().s3_bucket(&bucket.name).s3_key(key).build();
        let disk = SnapshotDiskContainer::builder().format("RAW").user_bucket(place).build();
        let call = self.account.ec2().import_snapshot().description(self.name).role_name(ROLE).disk_container(disk);
        let mut attempts = 0..20;
        loop {
            match call.clone().send().await {
                // EC2 does not know a new role at once.
                Err(cause) if cause.code() == Some("InvalidParameter") && attempts.next().is_some() => {
                    sleep(PAUSE).await
                }
                reply => return Ok(reply.map_err(failed("ec2:ImportSnapshot"))?.import_task_id.unwrap_or_default()),
            }
        }
    }

    /// Returns the snapshot's id.
    async fn wait_for(&self, task: &str) -> Result<String, Error> {
        loop {
            let reply = self.account.ec2().describe_import_snapshot_tasks().import_task_ids(task).send().await;
            let tasks = reply.map_err(failed("ec2:DescribeImportSnapshotTasks"))?.import_snapshot_tasks;
            let detail = tasks.into_iter().flatten().find_map(|task| task.snapshot_task_detail);
            let SnapshotTaskDetail { status, status_message, progress, snapshot_id, .. } =
                detail.unwrap_or(SnapshotTaskDetail::builder().build());
            let message = status_message.unwrap_or_default();
            match (status.as_deref(), snapshot_id) {
                (Some("completed"), Some(snapshot)) => return Ok(snapshot),
                (Some("active") | None, _) => {
                    (self.progress)(&format!("importing: {}% {message}", progress.unwrap_or("0".into())))
                }
                _ => return Err(Error::Unavailable(format!("the import {task} failed: {message}"))),
            }
            sleep(PAUSE).await;
        }
    }

    async fn register(&self, snapshot: &str) -> Result<String, Error> {
        (self.progress)(&format!("registering {snapshot} as {}", self.name));
        let volume =
            EbsBlockDevice::builder().snapshot_id(snapshot).volume_type(VolumeType::Gp3).delete_on_termination(true);
        let reply = (self.account.ec2().register_image().name(self.name))
            .architecture(if self.is_arm { ArchitectureValues::Arm64 } else { ArchitectureValues::X8664 })
            .virtualization_type("hvm")
            .ena_support(true)
            .boot_mode(if self.is_arm { BootModeValues::Uefi } else { BootModeValues::UefiPreferred })
            .imds_support(ImdsSupportValues::V20)
            .root_device_name(DEVICE)
            .block_device_mappings(BlockDeviceMapping::builder().device_name(DEVICE).ebs(volume.build()).build());
        Ok(reply.send().await.map_err(failed("ec2:RegisterImage"))?.image_id.unwrap_or_default())
    }
}
