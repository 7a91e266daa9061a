//! Postern's one bucket in a region: for OpenTofu's state, the edge's programs and backups, and disks on their way to an AMI.
//!
//! Anyone can guess its name and make it first, so every call names the owner that it expects.

use aws_sdk_s3::error::ProvideErrorMetadata;
use std::io::{Read, Write};

use aws_sdk_s3::Client;
use aws_sdk_s3::types::{
    AbortIncompleteMultipartUpload, BucketLifecycleConfiguration, BucketVersioningStatus,
    CompletedMultipartUpload, CompletedPart, CreateBucketConfiguration, ExpirationStatus,
    LifecycleExpiration, LifecycleRule, LifecycleRuleFilter, NoncurrentVersionExpiration,
    PublicAccessBlockConfiguration, ServerSideEncryption, ServerSideEncryptionByDefault,
    ServerSideEncryptionConfiguration, ServerSideEncryptionRule, VersioningConfiguration,
};
use tokio::task::JoinSet;

use crate::{Account, Error, failed};

const PART_SIZE: u64 = 16 << 20;
const PARTS_AT_ONCE: usize = 4;
const UPLOAD_DAYS: i32 = 7;
const OLD_VERSION_DAYS: i32 = 90;

pub struct Bucket {
    pub name: String,
    owner: String,
    s3: Client,
}

/// An object's latest version.
pub struct Object {
    pub version: Option<String>,
    /// In Unix seconds.
    pub written_at: i64,
}

/// Starts a call on the bucket.
macro_rules! call {
    ($bucket:expr, $operation:ident) => {
        $bucket
            .s3
            .$operation()
            .bucket(&$bucket.name)
            .expected_bucket_owner(&$bucket.owner)
    };
}

impl Account {
    /// One of the account's that someone else has made.
    pub fn bucket_named(&self, name: &str) -> Bucket {
        Bucket {
            name: name.into(),
            owner: self.id.clone(),
            s3: Client::new(&self.config),
        }
    }

    /// Made if need be: private, encrypted and versioned.
    pub async fn bucket(&self) -> Result<Bucket, Error> {
        let bucket = self.bucket_named(&format!("postern-{}-{}", self.id, self.region));
        match call!(bucket, get_bucket_versioning).send().await {
            Ok(reply) if reply.status == Some(BucketVersioningStatus::Enabled) => {
                return Ok(bucket);
            }
            Ok(_) => {}
            Err(cause)
                if cause
                    .raw_response()
                    .is_some_and(|reply| reply.status().as_u16() == 404) =>
            {
                // S3 refuses to be told its default region.
                let place = (self.region != "us-east-1").then(|| {
                    CreateBucketConfiguration::builder()
                        .location_constraint(self.region.as_str().into())
                        .build()
                });
                let call = bucket
                    .s3
                    .create_bucket()
                    .bucket(&bucket.name)
                    .set_create_bucket_configuration(place);
                call.send()
                    .await
                    .map_err(failed(&format!("s3:CreateBucket of {}", bucket.name)))?;
            }
            Err(cause) => {
                return Err(failed(&format!(
                    "s3:GetBucketVersioning of {}",
                    bucket.name
                ))(cause));
            }
        }
        bucket.secure().await.map(|()| bucket)
    }
}

impl Bucket {
    pub async fn find(&self, key: &str) -> Result<Option<Object>, Error> {
        match call!(self, head_object).key(key).send().await {
            Ok(found) => Ok(Some(Object {
                version: found.version_id,
                written_at: found.last_modified.map_or(0, |time| time.secs()),
            })),
            Err(cause) if cause.as_service_error().is_some_and(|it| it.is_not_found()) => Ok(None),
            Err(cause) => Err(failed(&format!("s3:GetObject of {key}"))(cause)),
        }
    }

    /// The key and the size of each object whose key starts so.
    pub async fn list(&self, prefix: &str) -> Result<Vec<(String, u64)>, Error> {
        let pages = call!(self, list_objects_v2)
            .prefix(prefix)
            .into_paginator()
            .send()
            .try_collect()
            .await;
        let objects = pages
            .map_err(failed("s3:ListBucket"))?
            .into_iter()
            .flat_map(|page| page.contents)
            .flatten();
        Ok(objects
            .filter_map(|object| Some((object.key?, object.size?.unsigned_abs())))
            .collect())
    }

    /// Returns whether there is such an object.
    pub async fn read(&self, key: &str, mut into: impl Write) -> Result<bool, Error> {
        let mut body = match call!(self, get_object).key(key).send().await {
            Ok(found) => found.body,
            Err(cause)
                if cause
                    .as_service_error()
                    .is_some_and(|it| it.is_no_such_key()) =>
            {
                return Ok(false);
            }
            Err(cause) => return Err(failed(&format!("s3:GetObject of {key}"))(cause)),
        };
        let broken = |cause: &dyn std::fmt::Display| {
            Error::Unavailable(format!("cannot copy {key} from S3: {cause}"))
        };
        while let Some(bytes) = body.try_next().await.map_err(|cause| broken(&cause))? {
            into.write_all(&bytes).map_err(|cause| broken(&cause))?;
        }
        Ok(true)
    }

    /// The object appears whole or not at all.
    pub async fn write(&self, key: &str, source: impl Read) -> Result<(), Error> {
        let upload = call!(self, create_multipart_upload)
            .key(key)
            .send()
            .await
            .map_err(failed("s3:PutObject"))?
            .upload_id;
        let outcome = async {
            let parts = CompletedMultipartUpload::builder()
                .set_parts(Some(self.send_parts(key, &upload, source).await?));
            let call = call!(self, complete_multipart_upload)
                .key(key)
                .set_upload_id(upload.clone());
            call.multipart_upload(parts.build())
                .send()
                .await
                .map(drop)
                .map_err(failed("s3:PutObject"))
        };
        let outcome = outcome.await;
        if outcome.is_err() {
            let _ = call!(self, abort_multipart_upload)
                .key(key)
                .set_upload_id(upload)
                .send()
                .await;
        }
        outcome
    }

    /// Without a `version`, the bucket keeps what was there as an earlier one.
    pub async fn delete(&self, key: &str, version: Option<String>) -> Result<(), Error> {
        call!(self, delete_object)
            .key(key)
            .set_version_id(version)
            .send()
            .await
            .map(drop)
            .map_err(failed("s3:DeleteObject"))
    }

    async fn send_parts(
        &self,
        key: &str,
        upload: &Option<String>,
        mut source: impl Read,
    ) -> Result<Vec<CompletedPart>, Error> {
        let (mut sending, mut parts) = (JoinSet::new(), Vec::new());
        for number in 1.. {
            let mut part = Vec::new();
            let read = source.by_ref().take(PART_SIZE).read_to_end(&mut part);
            let is_last = (read.map_err(|cause| {
                Error::Refused(format!("cannot read what is to be uploaded: {cause}"))
            })? as u64)
                < PART_SIZE;
            let call = call!(self, upload_part)
                .key(key)
                .set_upload_id(upload.clone())
                .part_number(number)
                .body(part.into());
            sending.spawn(async move {
                call.send()
                    .await
                    .map(|sent| (number, sent.e_tag))
                    .map_err(failed("s3:PutObject"))
            });
            while (is_last || sending.len() >= PARTS_AT_ONCE)
                && let Some(sent) = sending.join_next().await
            {
                let (number, tag) =
                    sent.map_err(|cause| Error::Unavailable(cause.to_string()))??;
                parts.push(
                    CompletedPart::builder()
                        .part_number(number)
                        .set_e_tag(tag)
                        .build(),
                );
            }
            if is_last {
                break;
            }
        }
        parts.sort_by_key(CompletedPart::part_number);
        Ok(parts)
    }

    /// Versioning comes last, so that it shows the rest to be done.
    /// Has S3 delete unfinished uploads and old versions, unless the bucket has lifecycle rules already.
    ///
    /// This is for a person's credentials. A role that could write such rules could also expire the backups.
    pub async fn tidy_by_rule(&self) -> Result<(), Error> {
        match call!(self, get_bucket_lifecycle_configuration).send().await {
            Err(cause) if cause.code() == Some("NoSuchLifecycleConfiguration") => {}
            found => {
                return found
                    .map(drop)
                    .map_err(failed("s3:GetLifecycleConfiguration"));
            }
        }
        let rule = LifecycleRule::builder()
            .id("postern")
            .status(ExpirationStatus::Enabled)
            .filter(LifecycleRuleFilter::builder().prefix("").build())
            .abort_incomplete_multipart_upload(
                AbortIncompleteMultipartUpload::builder()
                    .days_after_initiation(UPLOAD_DAYS)
                    .build(),
            )
            .noncurrent_version_expiration(
                NoncurrentVersionExpiration::builder()
                    .noncurrent_days(OLD_VERSION_DAYS)
                    .build(),
            )
            .expiration(
                LifecycleExpiration::builder()
                    .expired_object_delete_marker(true)
                    .build(),
            );
        let rules = BucketLifecycleConfiguration::builder()
            .set_rules(rule.build().ok().map(|rule| vec![rule]));
        let call = call!(self, put_bucket_lifecycle_configuration)
            .set_lifecycle_configuration(rules.build().ok());
        call.send()
            .await
            .map(drop)
            .map_err(failed("s3:PutLifecycleConfiguration"))
    }

    async fn secure(&self) -> Result<(), Error> {
        let block = PublicAccessBlockConfiguration::builder()
            .block_public_acls(true)
            .ignore_public_acls(true);
        let block = block
            .block_public_policy(true)
            .restrict_public_buckets(true)
            .build();
        let blocked = call!(self, put_public_access_block)
            .public_access_block_configuration(block)
            .send()
            .await;
        blocked.map_err(failed("s3:PutBucketPublicAccessBlock"))?;

        let default = ServerSideEncryptionByDefault::builder()
            .sse_algorithm(ServerSideEncryption::Aes256)
            .build()
            .ok();
        let rule = ServerSideEncryptionRule::builder()
            .set_apply_server_side_encryption_by_default(default)
            .build();
        let rules = ServerSideEncryptionConfiguration::builder()
            .rules(rule)
            .build()
            .ok();
        let encrypted = call!(self, put_bucket_encryption)
            .set_server_side_encryption_configuration(rules)
            .send()
            .await;
        encrypted.map_err(failed("s3:PutEncryptionConfiguration"))?;

        let versioning = VersioningConfiguration::builder()
            .status(BucketVersioningStatus::Enabled)
            .build();
        let versioned = call!(self, put_bucket_versioning)
            .versioning_configuration(versioning)
            .send()
            .await;
        versioned
            .map(drop)
            .map_err(failed("s3:PutBucketVersioning"))
    }
}
