//! Rules that a user adds for a while.

use std::fmt::Display;

use postern_model::{Actor, AuditAction, ClusterName, Permission, TemporaryRule};
use postern_os::text::sanitize;
use postern_policy::{MAX_RULES, PortRange, Protocol, Rule, Target};

use super::Egress;
use crate::base::error::{Error, Result};
use crate::shared::attempt::Attempt;
use crate::shared::credentials::confirm;

const LONGEST_TEMPORARY_SECONDS: u64 = 30 * 86_400;
const LONGEST_FOR_AN_OPERATOR: u64 = 86_400;

impl Egress {
    /// Zero seconds end the rule now.
    pub async fn allow_for_a_while(
        &self,
        actor: &Actor,
        cluster: &ClusterName,
        destination: &str,
        protocol: Option<&str>,
        seconds: u64,
        reason: &str,
    ) -> Result<TemporaryRule> {
        let reason = sanitize(reason.trim());
        let because = reason
            .as_ref()
            .map(|reason| format!(": {reason}"))
            .unwrap_or_default();
        // A URL may hold a password, so only the rule that is made of it is recorded.
        let wanted = Rule::for_destination(
            destination,
            protocol.and_then(|protocol| protocol.parse().ok()),
        );
        let request = wanted
            .map(|rule| format!("{rule} for {seconds} s{because}"))
            .unwrap_or_default();
        let allow = async {
            actor.require_in(Permission::AllowOneHost, cluster)?;
            let invalid = |cause: &dyn Display| {
                Error::Invalid(format!("cannot allow {destination:?}: {cause}"))
            };
            let protocol = protocol
                .map(str::parse::<Protocol>)
                .transpose()
                .map_err(|cause| invalid(&cause))?;
            let rule =
                Rule::for_destination(destination, protocol).map_err(|cause| invalid(&cause))?;
            match &rule.target {
                Target::Host(pattern) if pattern.public_suffix().is_some() => {
                    return Err(invalid(
                        &"anyone can get a name that matches; only a cluster file can allow that",
                    ));
                }
                Target::Host(pattern) if !pattern.as_str().contains('*') => {}
                _ => actor.require_in(Permission::AllowManyHosts, cluster)?,
            }
            let has_one_port = matches!(rule.ports[..], [PortRange(first, last)] if first == last);
            if seconds > 0
                && (seconds > LONGEST_FOR_AN_OPERATOR || reason.is_none() || !has_one_port)
            {
                actor.require_in(Permission::AllowFreely, cluster)?;
            }
            if seconds > LONGEST_TEMPORARY_SECONDS {
                return Err(invalid(
                    &"a temporary rule lasts 30 days at most; put a lasting one in the cluster file",
                ));
            }
            let mut tx = self.store.write().await?;
            confirm(&mut tx, actor).await?;
            let record = tx.cluster(cluster).await?;
            if tx.progress(cluster).await?.restored_from.is_some() {
                let why = "the hub was restored, and gateways keep their own policy";
                return Err(Error::Conflict(format!(
                    "{why} until the next `postern apply` of cluster {cluster}"
                )));
            }
            let temporary = tx.temporary_rules(cluster).await?;
            if seconds > 0 {
                let gateways = tx.gateways().await?;
                self.policies
                    .check_rule(&rule, &record.spec, &gateways)
                    .map_err(|why| invalid(&why))?;
            }
            let is_new = temporary
                .iter()
                .all(|known| known.rule.to_yaml() != rule.to_yaml());
            if is_new && seconds == 0 {
                return Err(Error::NotFound(format!(
                    "cluster {cluster} has no temporary rule {rule}"
                )));
            }
            if is_new && record.spec.egress.allow.len() + temporary.len() >= MAX_RULES {
                return Err(Error::OverLimit(format!(
                    "cluster {cluster} is at the limit of 50,000 rules"
                )));
            }
            // Or an operator could make another's rule their own, and so end it early or with their own revocation.
            let until = tx.now().0 + seconds as i64;
            let outlasts = |known: &TemporaryRule| {
                known.rule.to_yaml() == rule.to_yaml()
                    && known.rule.until > Some(until)
                    && known.created_by.as_deref() != Some(actor.name())
            };
            if let Some(kept) = temporary.into_iter().find(|it| seconds > 0 && outlasts(it)) {
                return Ok(kept);
            }
            let added = TemporaryRule {
                rule: Rule {
                    until: Some(until),
                    ..rule.clone()
                },
                created_by: Some(actor.name().into()),
                reason: reason.clone(),
            };
            tx.save_temporary_rule(cluster, &added).await?;
            tx.audit(
                actor,
                AuditAction::AllowedForAWhile,
                cluster,
                &format!("{rule} for {seconds} s{because}"),
            );
            tx.commit().await?;
            Ok(added)
        };
        Attempt::new(&self.store, actor, AuditAction::AllowedForAWhile, cluster)
            .may_quote_a_secret(destination.contains(['@', '?', '/']))
            .asking_for([request])
            .run(allow)
            .await
    }
}
