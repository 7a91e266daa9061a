//! `OperatorService`, which the CLI calls.

use futures_util::TryStreamExt;
use postern_model::{
    Actor, AuditFilter, ClusterName, IncludedFile, Permission, Timestamp, TokenPurpose,
};
use postern_policy::Rule;
use postern_proto::v1;
use postern_proto::v1::operator_service_server::OperatorService;
use secrecy::ExposeSecret;
use tonic::Request;

use super::gate::found;
use super::messages::{self, all_into, run_request};
use super::{Api, Replies, Reply, applies, invalid, replies, reply, users};

use crate::base::error::{Error, Result};
use crate::base::keys::ClusterApi;
use crate::services::clusters::ApplyRequest;
use crate::services::egress::FlowQuery;
use crate::services::nodes::{DecideRequest, Decision, NewPeer, NodeFilter};

#[tonic::async_trait]
impl OperatorService for Api {
    type ListFlowsStream = Replies<v1::ListFlowsReply>;
    type FollowInfraRunStream = Replies<v1::InfraOutput>;

    async fn apply_cluster(
        &self,
        request: Request<v1::ApplyClusterRequest>,
    ) -> Reply<v1::ApplyClusterReply> {
        let (
            actor,
            v1::ApplyClusterRequest {
                file_name,
                text,
                dry_run,
                files,
                secrets,
                new,
                confirmed,
            },
        ) = open(request)?;
        let files = files
            .into_iter()
            .map(|v1::IncludedFile { path, name, text }| IncludedFile { path, name, text });
        let request = ApplyRequest {
            file_name,
            text,
            files: files.collect(),
            secrets,
            is_new: new,
            dry_run,
            is_confirmed: confirmed,
        };
        reply(self.services.clusters.apply(&actor, request).await?)
    }

    async fn list_clusters(
        &self,
        request: Request<v1::ListClustersRequest>,
    ) -> Reply<v1::ListClustersReply> {
        reply(v1::ListClustersReply {
            clusters: all_into(self.services.clusters.list(&found(&request)?).await?),
        })
    }

    async fn get_cluster(&self, request: Request<v1::ClusterName>) -> Reply<v1::GetClusterReply> {
        let (actor, name) = open_named(request)?;
        let cluster = self.services.clusters.get(&actor, &name).await?;
        let text = cluster.file_for(&actor).unwrap_or_default().into();
        reply(v1::GetClusterReply {
            cluster: Some(cluster.into()),
            text,
        })
    }

    async fn list_revisions(
        &self,
        request: Request<v1::ClusterName>,
    ) -> Reply<v1::ListRevisionsReply> {
        let (actor, name) = open_named(request)?;
        let revisions = self.services.clusters.history(&actor, &name).await?;
        reply(v1::ListRevisionsReply {
            revisions: revisions.into_iter().map(applies::revision).collect(),
        })
    }

    async fn get_revision(
        &self,
        request: Request<v1::GetRevisionRequest>,
    ) -> Reply<v1::GetRevisionReply> {
        let (actor, v1::GetRevisionRequest { cluster, number }) = open(request)?;
        reply(applies::bundle(
            self.services
                .clusters
                .files(&actor, &cluster.into(), number)
                .await?,
        ))
    }

    async fn delete_cluster(
        &self,
        request: Request<v1::ClusterName>,
    ) -> Reply<v1::DeleteClusterReply> {
        let (actor, name) = open_named(request)?;
        self.services.clusters.delete(&actor, &name).await?;
        reply(v1::DeleteClusterReply {})
    }

    async fn export_secrets(
        &self,
        request: Request<v1::ClusterName>,
    ) -> Reply<v1::ExportSecretsReply> {
        let (actor, name) = open_named(request)?;
        let yaml = self.services.clusters.export_secrets(&actor, &name).await?;
        reply(v1::ExportSecretsReply {
            yaml: yaml.expose_secret().into(),
        })
    }

    async fn set_secret(&self, request: Request<v1::SetSecretRequest>) -> Reply<v1::Secret> {
        let (
            actor,
            v1::SetSecretRequest {
                cluster,
                name,
                value,
            },
        ) = open(request)?;
        let at = self
            .services
            .clusters
            .set_secret(&actor, &cluster.into(), &name, value.into())
            .await?;
        reply(v1::Secret {
            name,
            updated_at: at.0,
        })
    }

    async fn list_secrets(&self, request: Request<v1::ClusterName>) -> Reply<v1::ListSecretsReply> {
        let (actor, cluster) = open_named(request)?;
        let names = self
            .services
            .clusters
            .secret_names(&actor, &cluster)
            .await?;
        let secrets = names.into_iter().map(|(name, at)| v1::Secret {
            name,
            updated_at: at.0,
        });
        reply(v1::ListSecretsReply {
            secrets: secrets.collect(),
        })
    }

    async fn delete_secret(&self, request: Request<v1::DeleteSecretRequest>) -> Reply<v1::Secret> {
        let (actor, v1::DeleteSecretRequest { cluster, name }) = open(request)?;
        self.services
            .clusters
            .delete_secret(&actor, &cluster.into(), &name)
            .await?;
        reply(v1::Secret {
            name,
            updated_at: 0,
        })
    }

    async fn get_health(&self, request: Request<v1::ClusterName>) -> Reply<v1::Health> {
        let (actor, name) = open_named(request)?;
        let health = self.services.health.check(&actor, &name).await?;
        reply(messages::health(name, health, &actor))
    }

    async fn get_access(&self, request: Request<v1::GetAccessRequest>) -> Reply<v1::Access> {
        let (actor, request) = open(request)?;
        let api = match request.api() {
            v1::Api::Kubernetes => ClusterApi::Kubernetes,
            v1::Api::Talos => ClusterApi::Talos,
            v1::Api::Unspecified => {
                return refuse(
                    &actor,
                    Permission::ReachClusters,
                    "the request names no API",
                );
            }
        };
        reply(
            self.services
                .users
                .cluster_access(&actor, &request.cluster.into(), api)
                .await?,
        )
    }

    async fn start_infra_run(
        &self,
        request: Request<v1::StartInfraRunRequest>,
    ) -> Reply<v1::InfraRun> {
        let (actor, request) = open(request)?;
        match run_request(request) {
            Ok(request) => reply(messages::run(
                self.services.infra.start(&actor, request).await?,
            )),
            Err(error) => refuse(&actor, Permission::RunInfra, &error.to_string()),
        }
    }

    async fn cancel_infra_run(&self, request: Request<v1::ClusterName>) -> Reply<v1::InfraRun> {
        let (actor, name) = open_named(request)?;
        reply(messages::run(
            self.services.infra.cancel(&actor, &name, None).await?,
        ))
    }

    async fn follow_infra_run(
        &self,
        request: Request<v1::InfraRunId>,
    ) -> Reply<Self::FollowInfraRunStream> {
        let (actor, id) = open(request)?;
        replies(self.services.infra.follow(&actor, id.into())?)
    }

    async fn list_infra_runs(
        &self,
        request: Request<v1::ClusterName>,
    ) -> Reply<v1::ListInfraRunsReply> {
        let (actor, name) = open_named(request)?;
        let list = self.services.infra.list(&actor, &name).await?;
        let runs = list.runs.into_iter().map(messages::run).collect();
        reply(v1::ListInfraRunsReply {
            runs,
            plan: list.plan,
            user: actor.name().into(),
        })
    }

    async fn get_issuer(&self, request: Request<v1::GetIssuerRequest>) -> Reply<v1::Issuer> {
        let (actor, request) = open(request)?;
        let cluster = request.cluster.map(Into::into);
        reply(self.services.infra.issuer(&actor, cluster.as_ref()).await?)
    }

    async fn create_backup(&self, request: Request<v1::ClusterName>) -> Reply<v1::Backup> {
        let (actor, name) = open_named(request)?;
        reply(
            self.services
                .backups
                .create(&actor, Some(name).filter(|name| !name.is_empty()))
                .await?,
        )
    }

    async fn list_backups(&self, request: Request<v1::ClusterName>) -> Reply<v1::ListBackupsReply> {
        let (actor, name) = open_named(request)?;
        let backups = self
            .services
            .backups
            .list(&actor, Some(&name).filter(|name| !name.is_empty()))
            .await?;
        reply(v1::ListBackupsReply {
            backups: all_into(backups),
        })
    }

    async fn restore_cluster(
        &self,
        request: Request<v1::RestoreClusterRequest>,
    ) -> Reply<v1::Backup> {
        let (actor, v1::RestoreClusterRequest { cluster, id }) = open(request)?;
        reply(
            self.services
                .backups
                .restore(&actor, &cluster.into(), &id)
                .await?,
        )
    }

    async fn list_nodes(
        &self,
        request: Request<v1::ListNodesRequest>,
    ) -> Reply<v1::ListNodesReply> {
        let (
            actor,
            v1::ListNodesRequest {
                cluster,
                pending,
                gone,
            },
        ) = open(request)?;
        let filter = NodeFilter {
            cluster: cluster.map(Into::into),
            only_pending: pending,
            gone,
        };
        reply(v1::ListNodesReply {
            nodes: all_into(self.services.nodes.list(&actor, filter).await?),
        })
    }

    async fn get_node(&self, request: Request<v1::GetNodeRequest>) -> Reply<v1::GetNodeReply> {
        let (actor, request) = open(request)?;
        reply(self.services.nodes.get(&actor, &request.node).await?)
    }

    async fn get_node_log(&self, request: Request<v1::GetNodeRequest>) -> Reply<v1::NodeLog> {
        let (actor, request) = open(request)?;
        reply(v1::NodeLog {
            lines: self.services.nodes.log(&actor, &request.node).await?,
        })
    }

    async fn decide_nodes(
        &self,
        request: Request<v1::DecideNodesRequest>,
    ) -> Reply<v1::ListNodesReply> {
        let (actor, request) = open(request)?;
        let decision = match request.decision() {
            v1::Decision::Approve => Decision::Approve,
            v1::Decision::Reject => Decision::Reject,
            v1::Decision::Revoke => Decision::Revoke,
            v1::Decision::Forget => Decision::Forget,
            v1::Decision::Remove => Decision::Remove,
            v1::Decision::Replace => Decision::Replace,
            v1::Decision::Keep => Decision::Keep,
            v1::Decision::Unspecified => {
                return refuse(
                    &actor,
                    Permission::DecideOnNodes,
                    "the request holds no decision",
                );
            }
        };
        let v1::DecideNodesRequest {
            nodes,
            reason,
            cluster,
            pool,
            ..
        } = request;
        let pool = (!pool.is_empty()).then(|| (cluster.into(), pool));
        let nodes = self
            .services
            .nodes
            .decide(
                &actor,
                DecideRequest {
                    decision,
                    nodes,
                    pool,
                    reason,
                },
            )
            .await?;
        reply(v1::ListNodesReply {
            nodes: all_into(nodes),
        })
    }

    async fn list_refusals(
        &self,
        request: Request<v1::ListRefusalsRequest>,
    ) -> Reply<v1::ListRefusalsReply> {
        let refusals = self.services.audit.refusals(&found(&request)?).await?;
        reply(v1::ListRefusalsReply {
            refusals: refusals.into_iter().map(messages::refusal).collect(),
        })
    }

    async fn get_user_data(
        &self,
        request: Request<v1::GetUserDataRequest>,
    ) -> Reply<v1::GetUserDataReply> {
        let (
            actor,
            v1::GetUserDataRequest {
                cluster,
                pool,
                token,
            },
        ) = open(request)?;
        reply(
            self.services
                .tokens
                .user_data(&actor, &cluster.into(), &pool, token.as_deref())
                .await?,
        )
    }

    async fn add_peer(&self, request: Request<v1::AddPeerRequest>) -> Reply<v1::AddPeerReply> {
        let (
            actor,
            v1::AddPeerRequest {
                name,
                cluster,
                pool,
                public_key,
            },
        ) = open(request)?;
        let peer = NewPeer {
            name,
            cluster: cluster.into(),
            pool,
            public_key,
        };
        let (node, wg_quick) = self.services.nodes.add_peer(&actor, peer).await?;
        reply(v1::AddPeerReply {
            node: Some(node.into()),
            wg_quick,
        })
    }

    async fn create_token(&self, request: Request<v1::CreateTokenRequest>) -> Reply<v1::NewToken> {
        let (
            actor,
            v1::CreateTokenRequest {
                cluster,
                pool,
                gateway,
                uses,
                ttl_seconds,
                node,
            },
        ) = open(request)?;
        let purpose = match (gateway, node) {
            (true, None) => TokenPurpose::Gateway,
            (true, Some(_)) => {
                return refuse(
                    &actor,
                    Permission::ManageTokens,
                    "a named node's token is not for a gateway",
                );
            }
            (false, name) => TokenPurpose::Node {
                cluster: cluster.into(),
                pool,
                name,
            },
        };
        reply(
            self.services
                .tokens
                .create(&actor, purpose, uses, ttl_seconds)
                .await?,
        )
    }

    async fn list_tokens(
        &self,
        request: Request<v1::ListTokensRequest>,
    ) -> Reply<v1::ListTokensReply> {
        reply(v1::ListTokensReply {
            tokens: all_into(self.services.tokens.list(&found(&request)?).await?),
        })
    }

    async fn revoke_token(&self, request: Request<v1::RevokeTokenRequest>) -> Reply<v1::Token> {
        let (actor, request) = open(request)?;
        reply(self.services.tokens.revoke(&actor, &request.id).await?)
    }

    async fn create_user(&self, request: Request<v1::User>) -> Reply<v1::NewUser> {
        let (actor, user) = open(request)?;
        let new = self.services.users.create(
            &actor,
            &user.name,
            &user.role,
            user.cluster.as_deref(),
            user.ttl_seconds,
        );
        reply(new.await?)
    }

    async fn renew_user(&self, request: Request<v1::RenewUserRequest>) -> Reply<v1::NewUser> {
        let (actor, request) = open(request)?;
        reply(
            self.services
                .users
                .renew(&actor, &request.name, request.ttl_seconds)
                .await?,
        )
    }

    async fn list_users(
        &self,
        request: Request<v1::ListUsersRequest>,
    ) -> Reply<v1::ListUsersReply> {
        reply(v1::ListUsersReply {
            users: all_into(self.services.users.list(&found(&request)?).await?),
        })
    }

    async fn revoke_user(&self, request: Request<v1::RevokeUserRequest>) -> Reply<v1::User> {
        let (actor, request) = open(request)?;
        reply(self.services.users.revoke(&actor, &request.name).await?)
    }

    async fn grant_role(&self, request: Request<v1::RoleBinding>) -> Reply<v1::RoleBinding> {
        let (actor, request) = open(request)?;
        let Some(request) = users::grant_request(request) else {
            return refuse(&actor, Permission::ManageUsers, "name a group or a subject");
        };
        reply(users::binding(
            self.services.roles.grant(&actor, request).await?,
        ))
    }

    async fn list_roles(
        &self,
        request: Request<v1::ListRolesRequest>,
    ) -> Reply<v1::ListRolesReply> {
        let bindings = self.services.roles.list(&found(&request)?).await?;
        reply(v1::ListRolesReply {
            bindings: bindings.into_iter().map(users::binding).collect(),
        })
    }

    async fn revoke_role(&self, request: Request<v1::RevokeRoleRequest>) -> Reply<v1::RoleBinding> {
        let (actor, request) = open(request)?;
        reply(users::binding(
            self.services.roles.revoke(&actor, &request.id).await?,
        ))
    }

    async fn who_am_i(&self, request: Request<v1::WhoAmIRequest>) -> Reply<v1::Caller> {
        let actor: Actor = found(&request)?;
        reply(actor.principal().map(users::caller).unwrap_or_default())
    }

    async fn logout(&self, request: Request<v1::LogoutRequest>) -> Reply<v1::Caller> {
        let actor: Actor = found(&request)?;
        self.services.logins.log_out(&actor).await?;
        reply(actor.principal().map(users::caller).unwrap_or_default())
    }

    async fn create_console_link(
        &self,
        request: Request<v1::CreateConsoleLinkRequest>,
    ) -> Reply<v1::ConsoleLink> {
        let sign_ins = &self.services.sign_ins;
        reply(v1::ConsoleLink {
            path: sign_ins.create_link(&found(&request)?).await?,
            is_direct: sign_ins.serves_browsers,
        })
    }

    async fn list_audit(
        &self,
        request: Request<v1::ListAuditRequest>,
    ) -> Reply<v1::ListAuditReply> {
        let (
            caller,
            v1::ListAuditRequest {
                actor,
                action,
                subject,
                since,
                before,
                limit,
                after,
            },
        ) = open(request)?;
        let filter = AuditFilter {
            clusters: None,
            actor,
            action,
            subject,
            since: Timestamp(since),
            before,
            after,
            limit,
        };
        let records = self.services.audit.records(&caller, filter).await?;
        reply(v1::ListAuditReply {
            records: records.into_iter().map(messages::audit_record).collect(),
        })
    }

    async fn list_hubs(&self, request: Request<v1::ListHubsRequest>) -> Reply<v1::ListHubsReply> {
        reply(v1::ListHubsReply {
            hubs: all_into(self.services.hubs.list(&found(&request)?).await?),
        })
    }

    async fn remove_hub(&self, request: Request<v1::RemoveHubRequest>) -> Reply<v1::Hub> {
        let (actor, request) = open(request)?;
        reply(self.services.hubs.remove(&actor, &request.address).await?)
    }

    async fn list_gateways(
        &self,
        request: Request<v1::ListGatewaysRequest>,
    ) -> Reply<v1::ListGatewaysReply> {
        reply(v1::ListGatewaysReply {
            gateways: all_into(self.services.gateways.list(&found(&request)?).await?),
        })
    }

    async fn drain_gateway(&self, request: Request<v1::DrainGatewayRequest>) -> Reply<v1::Gateway> {
        let (actor, request) = open(request)?;
        reply(
            self.services
                .gateways
                .drain(&actor, &request.id, request.undo)
                .await?,
        )
    }

    async fn remove_gateway(
        &self,
        request: Request<v1::RemoveGatewayRequest>,
    ) -> Reply<v1::Gateway> {
        let (actor, request) = open(request)?;
        reply(self.services.gateways.remove(&actor, &request.id).await?)
    }

    async fn list_flows(
        &self,
        request: Request<v1::ListFlowsRequest>,
    ) -> Reply<Self::ListFlowsStream> {
        let (actor, request) = open(request)?;
        let query = FlowQuery {
            cluster: request.cluster.map(Into::into),
            node: request.node,
            since_seconds: request.since_seconds,
            since: request.since.map(Timestamp),
            filter: postern_store::FlowFilter {
                verdict: request.denied.then_some("denied"),
                until: request.until.map(Timestamp),
                host: request.host,
                namespace: request.namespace,
                pod: request.pod,
                ..Default::default()
            },
            last: Some(request.limit).filter(|limit| *limit > 0),
            follow: request.follow,
        };
        replies(
            self.services
                .egress
                .flows(&actor, query)
                .await?
                .map_ok(|flows| v1::ListFlowsReply { flows }),
        )
    }

    async fn get_policy(&self, request: Request<v1::ClusterName>) -> Reply<v1::GetPolicyReply> {
        let (actor, name) = open_named(request)?;
        let egress = serde_json::to_string(&self.services.egress.policy(&actor, &name).await?);
        reply(v1::GetPolicyReply {
            egress: egress.map_err(Error::from)?,
        })
    }

    async fn suggest_rules(
        &self,
        request: Request<v1::SuggestRulesRequest>,
    ) -> Reply<v1::SuggestRulesReply> {
        let (
            actor,
            v1::SuggestRulesRequest {
                cluster,
                since_seconds,
            },
        ) = open(request)?;
        let suggestion = self
            .services
            .egress
            .suggest_rules(&actor, &cluster.into(), since_seconds)
            .await?;
        let rules = suggestion.rules.iter().map(Rule::to_yaml).collect();
        reply(v1::SuggestRulesReply {
            presets: suggestion.presets,
            rules,
            remarks: suggestion.remarks,
            images: suggestion.images.iter().map(ToString::to_string).collect(),
        })
    }

    async fn allow_for_a_while(
        &self,
        request: Request<v1::AllowForAWhileRequest>,
    ) -> Reply<v1::TemporaryRule> {
        let (
            actor,
            v1::AllowForAWhileRequest {
                cluster,
                destination,
                protocol,
                seconds,
                reason,
            },
        ) = open(request)?;
        let egress = &self.services.egress;
        let rule = egress
            .allow_for_a_while(
                &actor,
                &cluster.into(),
                &destination,
                protocol.as_deref(),
                seconds,
                &reason,
            )
            .await?;
        reply(messages::temporary_rule(&rule))
    }
}

/// The caller, and its message.
fn open<M>(request: Request<M>) -> Result<(Actor, M)> {
    Ok((found(&request)?, request.into_inner()))
}

fn open_named(request: Request<v1::ClusterName>) -> Result<(Actor, ClusterName)> {
    open(request).map(|(actor, message)| (actor, message.name.into()))
}

/// For a request that cannot be put to its service. A user who could not make it anyway is told that instead.
fn refuse<T>(actor: &Actor, permission: Permission, why: &str) -> Reply<T> {
    Err(actor
        .require_somewhere(permission)
        .map_or_else(Into::into, |()| invalid(why))
        .into())
}
