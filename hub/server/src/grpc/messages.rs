//! What the services return, as the messages of `OperatorService`.

use postern_cloud::Provider;

use postern_model::{
    Actor, AuditRecord, ClusterName, InstanceRecord, Refusal, RunRecord, TemporaryRule,
    TokenPurpose,
};
use postern_os::hash::fingerprint;
use postern_planner::{Check, Health};

use postern_proto::v1;
use secrecy::ExposeSecret;
use serde_json::Value;

use crate::base::error::{Error, Result};
use crate::services::clusters::{ClusterView, InfraView};
use crate::services::gateways::GatewayView;
use crate::services::hubs::HubView;
use crate::services::infra::PublishedIssuer;
use crate::services::nodes::{NodeDetails, NodeView};
use crate::services::tokens::{NewToken, TokenView, UserData};
use crate::services::users::ClusterAccess;
use crate::shared::backups::Backup;
use crate::shared::peer_hubs::{RunId, RunOutput, RunRequest};

pub fn all_into<T: Into<M>, M>(items: Vec<T>) -> Vec<M> {
    items.into_iter().map(Into::into).collect()
}

pub fn run_request(request: v1::StartInfraRunRequest) -> Result<RunRequest> {
    let v1::StartInfraRunRequest {
        cluster,
        kind,
        plan,
        allow_replace,
    } = request;
    let kind = kind
        .parse()
        .map_err(|_| Error::Invalid(format!("there is no run of the kind {kind:?}")))?;
    Ok(RunRequest {
        cluster: cluster.into(),
        kind,
        plan,
        allow_replace,
    })
}

pub fn health(cluster: ClusterName, health: Health, actor: &Actor) -> v1::Health {
    let check = |Check {
                     kind,
                     ok,
                     summary,
                     problems,
                     warnings,
                 }| v1::Check {
        warnings,
        name: kind.to_string(),
        ok,
        summary,
        problems: problems
            .iter()
            .map(|problem| problem.shown_to(actor, &cluster))
            .collect(),
    };
    v1::Health {
        cluster: cluster.to_string(),
        healthy: health.is_healthy(),
        stopped: health.is_stopped,
        checks: health.checks.into_iter().map(check).collect(),
    }
}

pub fn run(run: RunRecord) -> v1::InfraRun {
    v1::InfraRun {
        number: run.number,
        kind: run.kind.to_string(),
        state: run.state().to_string(),
        user: run.user,
        started_at: run.started_at.0,
        ended_at: run.end.as_ref().map_or(0, |end| end.at.0),
        error: run.end.and_then(|end| end.error),
        changes: run.changes,
        replaces: run.replaces,
    }
}

pub fn audit_record(
    AuditRecord {
        number,
        at,
        actor,
        address,
        action,
        outcome,
        subject,
        detail,
        cluster,
    }: AuditRecord,
) -> v1::AuditRecord {
    v1::AuditRecord {
        number,
        at: at.0,
        actor,
        address,
        action,
        outcome,
        subject,
        detail,
        cluster: cluster.map(Into::into),
    }
}

pub fn refusal(
    Refusal {
        address,
        reason,
        count,
        first_at,
        last_at,
    }: Refusal,
) -> v1::Refusal {
    v1::Refusal {
        address,
        reason,
        count,
        first_at: first_at.0,
        last_at: last_at.0,
    }
}

pub fn temporary_rule(temporary: &TemporaryRule) -> v1::TemporaryRule {
    v1::TemporaryRule {
        rule: temporary.rule.to_yaml(),
        expires_at: temporary.rule.until.unwrap_or(0),
        created_by: temporary.created_by.clone(),
        reason: temporary.reason.clone(),
    }
}

fn instance(instance: &InstanceRecord) -> v1::Instance {
    v1::Instance {
        id: instance.id.to_string(),
        account: instance.account.clone(),
        zone: instance.zone.clone(),
        group: instance.group.to_string(),
        image: instance.image.clone(),
        private_address: instance.private_address.to_string(),
        launched_at: instance.launched_at.0,
    }
}

impl From<NodeView> for v1::Node {
    fn from(
        NodeView {
            record: node,
            is_connected,
            has_tunnel,
            activity,
            versions,
            last_seen_at,
        }: NodeView,
    ) -> Self {
        Self {
            id: node.id.to_string(),
            name: node.name.clone(),
            cluster: node.cluster.to_string(),
            pool: node.pool.clone(),
            role: node.role.to_string(),
            state: node.shown_state().into(),
            reason: node.shown_reason(),
            connected: is_connected,
            tunnel_address: node.tunnel_address.map(|address| address.to_string()),
            tunnel_up: has_tunnel,
            fingerprint: node.enrolment_key.map(|key| fingerprint(&key)),
            address: node.address.map(|address| address.to_string()),
            instance: node.instance.as_ref().map(instance),
            claims: Some(v1::Claims {
                hostname: node.hostname.clone(),
                agent_version: node.agent_version.clone(),
                status: activity,
            }),
            alert: node.alert.clone(),
            created_at: node.created_at.0,
            stop: None,
            stage: node.first_start().map(|start| v1::Stage {
                name: start.stage.to_string(),
                began_at: start.since.0,
                cause: start.cause.clone(),
            }),
            talos: versions.talos,
            kubernetes: versions.kubernetes,
            last_seen_at: last_seen_at.unwrap_or_default().0,
        }
    }
}

impl From<NodeDetails> for v1::GetNodeReply {
    fn from(
        NodeDetails {
            node,
            stop,
            history,
        }: NodeDetails,
    ) -> Self {
        let event = |AuditRecord {
                         at,
                         actor,
                         action,
                         outcome,
                         detail,
                         ..
                     }| v1::Event {
            at: at.0,
            actor,
            action,
            outcome,
            detail,
        };
        Self {
            node: Some(v1::Node {
                stop,
                ..node.into()
            }),
            events: history.into_iter().map(event).collect(),
        }
    }
}

impl From<ClusterView> for v1::Cluster {
    fn from(
        ClusterView {
            record,
            counts,
            temporary_rules,
            infra,
        }: ClusterView,
    ) -> Self {
        let spec = &record.spec;
        let talos = spec.talos.as_ref();
        let pools = spec.pools.iter().map(|pool| {
            let counts = counts.get(&pool.name).copied().unwrap_or_default();
            v1::Pool {
                name: pool.name.clone(),
                role: pool.role.to_string(),
                asg: pool
                    .group
                    .clone()
                    .filter(|_| spec.provider() == Provider::Aws),
                group: pool.group.clone(),
                approval: pool.approval.to_string(),
                nodes: counts.admitted,
                pending: counts.pending,
            }
        });
        Self {
            name: spec.name.clone(),
            talos: talos.map(|talos| talos.version.to_string()),
            kubernetes: talos.map(|talos| talos.kubernetes.to_string()),
            endpoint: talos.map(|talos| talos.endpoint_url()),
            egress_mode: spec.egress.mode.to_string(),
            pools: pools.collect(),
            updated_at: record.updated_at.0,
            infra: infra.map(Into::into),
            temporary_rules: temporary_rules.iter().map(temporary_rule).collect(),
        }
    }
}

impl From<InfraView> for v1::Infra {
    fn from(
        InfraView {
            record,
            latest_module_version,
            file_changed,
            last_run,
        }: InfraView,
    ) -> Self {
        let text = |value: Value| {
            value
                .as_str()
                .map_or_else(|| value.to_string(), str::to_owned)
        };
        Self {
            module_version: record.applied.map(|applied| applied.module.version),
            latest_module_version,
            file_changed,
            unfinished: record.is_unfinished,
            drift: record.drift,
            checked_at: record.checked_at.0,
            outputs: record
                .outputs
                .into_iter()
                .map(|(name, value)| (name, text(value)))
                .collect(),
            last_run: last_run.map(run),
        }
    }
}

impl From<GatewayView> for v1::Gateway {
    fn from(GatewayView { record, status }: GatewayView) -> Self {
        let connected = status.is_some();
        let status = status.unwrap_or_default();
        Self {
            id: record.id.into(),
            endpoint: record.endpoint.map(|endpoint| endpoint.to_string()),
            zone: record.zone,
            version: record.version,
            connected,
            ready: status.is_ready,
            nodes: status.live_nodes.len() as u32,
            problem: status.problem.clone(),
            dropped_records: status.dropped_records,
            draining: record.drained_at.is_some(),
            open_flows: status.open_flows,
        }
    }
}

impl From<HubView> for v1::Hub {
    fn from(hub: HubView) -> Self {
        Self {
            address: hub.record.address.to_string(),
            operator_address: hub.record.operator_address,
            version: hub.record.version,
            running: hub.is_running,
            leader: hub.leads,
            agents: hub.agents as u32,
            gateways: hub.gateways as u32,
            problem: hub.problem,
        }
    }
}

impl From<TokenView> for v1::Token {
    fn from(TokenView { record, state }: TokenView) -> Self {
        let token = Self {
            id: record.id,
            state: state.to_string(),
            uses: record.uses,
            used: record.used,
            expires_at: record.expires_at.0,
            created_by: record.created_by,
            ..Self::default()
        };
        match record.purpose {
            TokenPurpose::Gateway => Self {
                kind: "gateway".into(),
                ..token
            },
            TokenPurpose::Node {
                cluster,
                pool,
                name,
            } => Self {
                kind: "node".into(),
                cluster: Some(cluster.into()),
                pool: Some(pool),
                node: name,
                ..token
            },
        }
    }
}

impl From<NewToken> for v1::NewToken {
    fn from(
        NewToken {
            record,
            secret,
            hub,
        }: NewToken,
    ) -> Self {
        Self {
            id: record.id,
            token: secret.expose_secret().into(),
            hub: hub.addresses,
            hub_pin: hub.pin,
            uses: record.uses,
            expires_at: record.expires_at.0,
        }
    }
}

impl From<UserData> for v1::GetUserDataReply {
    fn from(
        UserData {
            text,
            meta_data,
            network_config,
            kernel_arguments,
        }: UserData,
    ) -> Self {
        Self {
            text,
            meta_data,
            network_config,
            kernel_arguments,
        }
    }
}

impl From<ClusterAccess> for v1::Access {
    fn from(
        ClusterAccess {
            user,
            token,
            ca,
            server_names,
        }: ClusterAccess,
    ) -> Self {
        Self {
            user,
            token: token.expose_secret().into(),
            ca,
            server_names,
        }
    }
}

impl From<Backup> for v1::Backup {
    fn from(
        Backup {
            id,
            created_at,
            bytes,
            location,
        }: Backup,
    ) -> Self {
        Self {
            id,
            created_at: created_at.0,
            bytes,
            location,
        }
    }
}

impl From<PublishedIssuer> for v1::Issuer {
    fn from(
        PublishedIssuer {
            documents,
            audience,
            subject,
        }: PublishedIssuer,
    ) -> Self {
        Self {
            url: documents.url,
            audience: audience.into(),
            subject: subject.into(),
            discovery: documents.discovery,
            keys: documents.keys,
        }
    }
}

impl From<RunOutput> for v1::InfraOutput {
    fn from(RunOutput { lines, ended }: RunOutput) -> Self {
        Self {
            lines,
            ended: ended.map(run),
        }
    }
}

impl From<v1::InfraRunId> for RunId {
    fn from(v1::InfraRunId { cluster, number }: v1::InfraRunId) -> Self {
        Self {
            cluster: cluster.into(),
            number,
        }
    }
}
