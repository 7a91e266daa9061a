//! AWS as a [`Cloud`].

use std::io::{Read, Write};
use std::sync::Arc;

use postern_cloud::{
    Cloud, Environment, Error, Fate, Finding, Group, GroupName, Hook, HookVerdict, Instance,
    InstanceId, InstanceRecord, LifecycleHooks, Needs, Power, Proof, ProvenInstance, Provider,
    Result, Scope, TokenIssuer, async_trait,
};
use postern_os::clock::Timestamp;
use serde_json::{Value, json};

use crate::{Access, Account, Aws, Bucket};

/// The hub's own token is traded at once.
const TOKEN_SECONDS: i64 = 5 * 60;

#[async_trait]
impl Cloud for Aws {
    async fn proof_host(&self, region: &str) -> Result<String> {
        Ok(self
            .clients(&Access::as_the_hub(region))
            .await?
            .sts
            .host
            .clone())
    }

    async fn verify(&self, proof: &Proof, binding: &str) -> Result<ProvenInstance> {
        let Proof::Aws(proof) = proof else {
            return Err(Error::Refused("that is no proof of AWS's".into()));
        };
        self.clients(&Access::as_the_hub(&proof.region))
            .await?
            .sts
            .identify(proof, binding)
            .await
    }

    async fn instance(&self, scope: &Scope, id: &InstanceId) -> Result<Option<Instance>> {
        self.clients(&Access::to(scope))
            .await?
            .ec2
            .describe(id)
            .await
    }

    async fn groups(&self, scope: &Scope) -> Result<Vec<Group>> {
        self.clients(&Access::to(scope))
            .await?
            .groups
            .list(&scope.groups)
            .await
    }

    async fn fate(&self, scope: &Scope, instance: &InstanceRecord) -> Result<Fate> {
        Ok(match self.instance(scope, &instance.id).await? {
            Some(found) if found.power == Power::Terminated => Fate::Ended,
            Some(_) => Fate::Exists,
            None => Fate::NotShown,
        })
    }

    async fn remove(&self, scope: &Scope, instance: &InstanceRecord, shrink: bool) -> Result<()> {
        self.clients(&Access::to(scope))
            .await?
            .groups
            .terminate(&instance.id, shrink)
            .await
    }

    /// An Auto Scaling group keeps its own size.
    async fn refill(&self, _: &Scope, _: &GroupName, _: usize) -> Result<()> {
        Ok(())
    }

    fn hooks(&self) -> Option<&dyn LifecycleHooks> {
        Some(self)
    }

    fn use_issuer(&self, issuer: Arc<dyn TokenIssuer>) {
        let _ = self.issuer.set(issuer);
    }

    async fn assume(
        &self,
        scope: &Scope,
        role: &str,
        session: &str,
    ) -> Result<Box<dyn postern_cloud::Account>> {
        let token = match self.issuer.get() {
            Some(issuer) => Some(
                issuer
                    .token(Provider::Aws.facts().token_audience, TOKEN_SECONDS)
                    .await?,
            ),
            None => None,
        };
        Ok(Box::new(
            Account::assume(&scope.account, &scope.region, role, session, token).await?,
        ))
    }

    async fn bucket(&self, name: &str) -> Result<Box<dyn postern_cloud::Bucket>> {
        let unset =
            |_| Error::Refused("set AWS_REGION to the region of the backups' bucket".into());
        let region = std::env::var("AWS_REGION").map_err(unset)?;
        Ok(Box::new(
            Account::of_caller(&region).await?.bucket_named(name),
        ))
    }
}

#[async_trait]
impl LifecycleHooks for Aws {
    async fn list(&self, scope: &Scope, group: &GroupName) -> Result<Vec<Hook>> {
        self.clients(&Access::to(scope))
            .await?
            .groups
            .hooks(group)
            .await
    }

    async fn answer(
        &self,
        scope: &Scope,
        group: &GroupName,
        hook: &Hook,
        instance: &InstanceId,
        verdict: HookVerdict,
    ) -> Result<()> {
        self.clients(&Access::to(scope))
            .await?
            .groups
            .answer(group, &hook.name, instance, verdict)
            .await
    }
}

#[async_trait]
impl postern_cloud::Account for Account {
    /// Unless a role was assumed, the other program finds its credentials as this one did.
    fn environment(&self) -> Environment {
        let mut sets = vec![("AWS_REGION", self.region.as_str().into())];
        sets.extend(self.cli_environment().into_iter().flatten());
        let Some(role) = self.role_environment() else {
            return Environment {
                removes: |_| false,
                sets,
            };
        };
        sets.extend(role);
        sets.push(("AWS_EC2_METADATA_DISABLED", "true".into()));
        let removes = |name: &str| {
            name.starts_with("AWS_")
                && !name.starts_with("AWS_ENDPOINT_URL")
                && name != "AWS_CA_BUNDLE"
        };
        Environment { removes, sets }
    }

    async fn zones(&self) -> Result<Vec<String>> {
        Account::zones(self).await
    }

    async fn check(&self, needs: &Needs) -> Vec<Finding> {
        Account::check(self, needs).await
    }

    async fn unmanaged_exits(&self, network: &str) -> Result<Vec<String>> {
        self.endpoints_in(network).await
    }

    async fn state_bucket(&self) -> Result<Box<dyn postern_cloud::Bucket>> {
        Ok(Box::new(self.bucket().await?))
    }
}

#[async_trait]
impl postern_cloud::Bucket for Bucket {
    fn url(&self) -> String {
        format!("s3://{}", self.name)
    }

    fn backend(&self, key: &str) -> Value {
        json!({"s3": {"bucket": self.name, "key": key, "encrypt": true, "use_lockfile": true}})
    }

    async fn locked_at(&self, key: &str) -> Result<Option<Timestamp>> {
        self.written_at(&format!("{key}.tflock")).await
    }

    async fn unlock(&self, key: &str) -> Result<()> {
        Bucket::delete(self, &format!("{key}.tflock"), None).await
    }

    async fn list(&self, prefix: &str) -> Result<Vec<(String, u64)>> {
        Bucket::list(self, prefix).await
    }

    async fn written_at(&self, key: &str) -> Result<Option<Timestamp>> {
        Ok(self
            .find(key)
            .await?
            .map(|object| Timestamp(object.written_at)))
    }

    async fn read(&self, key: &str, into: &mut (dyn Write + Send)) -> Result<bool> {
        Bucket::read(self, key, into).await
    }

    async fn write(&self, key: &str, source: &mut (dyn Read + Send)) -> Result<()> {
        Bucket::write(self, key, source).await
    }

    async fn delete(&self, key: &str) -> Result<()> {
        Bucket::delete(self, key, None).await
    }

    async fn purge(&self, key: &str) -> Result<()> {
        let version = self.find(key).await?.and_then(|object| object.version);
        Bucket::delete(self, key, version).await
    }
}
