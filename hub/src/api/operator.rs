//! `OperatorService`.

use std::sync::Arc;

use postern_proto::v1::operator_service_server::OperatorService;
use postern_proto::v1::*;
use secrecy::ExposeSecret;
use tonic::Request;

use super::gate::found;
use super::{Api, Reply, Stream, reply, stream};
use crate::Core;

#[tonic::async_trait]
impl OperatorService for Api {
    type ListFlowsStream = Stream<ListFlowsReply>;
    type FollowInfraRunStream = Stream<InfraOutput>;

    async fn apply_cluster(&self, request: Request<ApplyClusterRequest>) -> Reply<ApplyClusterReply> {
        reply(self.0.apply(&found(&request)?, request.into_inner()).await)
    }

    async fn list_clusters(&self, _: Request<ListClustersRequest>) -> Reply<ListClustersReply> {
        reply(self.0.list_clusters().await.map(|clusters| ListClustersReply { clusters }))
    }

    async fn get_cluster(&self, request: Request<ClusterName>) -> Reply<GetClusterReply> {
        reply(self.0.get_cluster(&found(&request)?, &request.get_ref().name).await)
    }

    async fn delete_cluster(&self, request: Request<ClusterName>) -> Reply<DeleteClusterReply> {
        reply(self.0.delete_cluster(&found(&request)?, &request.get_ref().name).await.map(|()| DeleteClusterReply {}))
    }

    async fn export_secrets(&self, request: Request<ClusterName>) -> Reply<ExportSecretsReply> {
        let yaml = self.0.export_secrets(&found(&request)?, &request.get_ref().name).await;
        reply(yaml.map(|yaml| ExportSecretsReply { yaml: yaml.expose_secret().into() }))
    }

    async fn get_health(&self, request: Request<ClusterName>) -> Reply<Health> {
        reply(self.0.health(&found(&request)?, &request.get_ref().name).await)
    }

    async fn get_access(&self, request: Request<GetAccessRequest>) -> Reply<Access> {
        reply(self.0.access(&found(&request)?, request.into_inner()).await)
    }

    async fn start_infra_run(&self, request: Request<StartInfraRunRequest>) -> Reply<InfraRun> {
        reply(self.0.start_infra_run(found(&request)?, request.into_inner()).await)
    }

    async fn follow_infra_run(&self, request: Request<InfraRunId>) -> Reply<Self::FollowInfraRunStream> {
        stream_output(self.0.clone(), request.into_inner())
    }

    async fn list_infra_runs(&self, request: Request<ClusterName>) -> Reply<ListInfraRunsReply> {
        reply(self.0.list_infra_runs(&found(&request)?, &request.get_ref().name).await)
    }

    async fn get_issuer(&self, _: Request<GetIssuerRequest>) -> Reply<Issuer> {
        reply(self.0.issuer().await)
    }

    async fn create_backup(&self, request: Request<ClusterName>) -> Reply<Backup> {
        let (core, actor, name) = (self.0.clone(), found(&request)?, request.into_inner().name);
        // It goes on if the caller leaves.
        let backup = tokio::spawn(async move { core.create_backup(&actor, &name).await });
        reply(backup.await.unwrap_or_else(|cause| Err(anyhow::Error::from(cause).into())))
    }

    async fn list_backups(&self, request: Request<ClusterName>) -> Reply<ListBackupsReply> {
        reply(self.0.list_backups(&request.get_ref().name).await.map(|backups| ListBackupsReply { backups }))
    }

    async fn restore_cluster(&self, request: Request<RestoreClusterRequest>) -> Reply<Backup> {
        reply(self.0.restore_cluster(&found(&request)?, request.get_ref()).await)
    }

    async fn list_nodes(&self, request: Request<ListNodesRequest>) -> Reply<ListNodesReply> {
        reply(self.0.list_nodes(&found(&request)?, request.into_inner()).await.map(|nodes| ListNodesReply { nodes }))
    }

    async fn get_node(&self, request: Request<GetNodeRequest>) -> Reply<GetNodeReply> {
        reply(self.0.get_node(&found(&request)?, &request.get_ref().node).await)
    }

    async fn get_node_log(&self, request: Request<GetNodeRequest>) -> Reply<NodeLog> {
        reply(self.0.node_log(&found(&request)?, &request.get_ref().node).await.map(|lines| NodeLog { lines }))
    }

    async fn decide_nodes(&self, request: Request<DecideNodesRequest>) -> Reply<ListNodesReply> {
        let nodes = self.0.decide(&found(&request)?, request.get_ref()).await;
        reply(nodes.map(|nodes| ListNodesReply { nodes }))
    }

    async fn list_refusals(&self, _: Request<ListRefusalsRequest>) -> Reply<ListRefusalsReply> {
        self.0.refusals.flush(&self.0.store).await?;
        reply(self.0.store.read().await?.refusals().await.map(|refusals| ListRefusalsReply { refusals }))
    }

    async fn get_user_data(&self, request: Request<GetUserDataRequest>) -> Reply<GetUserDataReply> {
        reply(self.0.user_data(request.into_inner()).await)
    }

    async fn add_peer(&self, request: Request<AddPeerRequest>) -> Reply<AddPeerReply> {
        reply(self.0.add_peer(&found(&request)?, request.into_inner()).await)
    }

    async fn create_token(&self, request: Request<CreateTokenRequest>) -> Reply<NewToken> {
        reply(self.0.create_token(&found(&request)?, request.into_inner()).await)
    }

    async fn list_tokens(&self, _: Request<ListTokensRequest>) -> Reply<ListTokensReply> {
        reply(self.0.list_tokens().await.map(|tokens| ListTokensReply { tokens }))
    }

    async fn revoke_token(&self, request: Request<RevokeTokenRequest>) -> Reply<Token> {
        reply(self.0.revoke_token(&found(&request)?, &request.get_ref().id).await)
    }

    async fn create_user(&self, request: Request<User>) -> Reply<NewUser> {
        reply(self.0.create_user(&found(&request)?, request.into_inner()).await)
    }

    async fn list_users(&self, _: Request<ListUsersRequest>) -> Reply<ListUsersReply> {
        reply(self.0.list_users().await.map(|users| ListUsersReply { users }))
    }

    async fn revoke_user(&self, request: Request<RevokeUserRequest>) -> Reply<User> {
        reply(self.0.revoke_user(&found(&request)?, &request.get_ref().name).await)
    }

    async fn create_console_link(&self, request: Request<CreateConsoleLinkRequest>) -> Reply<ConsoleLink> {
        reply(self.0.create_console_link(&found(&request)?).await)
    }

    async fn list_audit(&self, request: Request<ListAuditRequest>) -> Reply<ListAuditReply> {
        let records = self.0.list_audit(&found(&request)?, request.into_inner()).await;
        reply(records.map(|records| ListAuditReply { records }))
    }

    async fn list_hubs(&self, _: Request<ListHubsRequest>) -> Reply<ListHubsReply> {
        reply(self.0.list_hubs().await.map(|hubs| ListHubsReply { hubs }))
    }

    async fn remove_hub(&self, request: Request<RemoveHubRequest>) -> Reply<Hub> {
        reply(self.0.remove_hub(&found(&request)?, &request.get_ref().address).await)
    }

    async fn list_gateways(&self, _: Request<ListGatewaysRequest>) -> Reply<ListGatewaysReply> {
        reply(self.0.list_gateways().await.map(|gateways| ListGatewaysReply { gateways }))
    }

    async fn drain_gateway(&self, request: Request<DrainGatewayRequest>) -> Reply<Gateway> {
        reply(self.0.drain_gateway(&found(&request)?, &request.get_ref().id, request.get_ref().undo).await)
    }

    async fn remove_gateway(&self, request: Request<RemoveGatewayRequest>) -> Reply<Gateway> {
        reply(self.0.remove_gateway(&found(&request)?, &request.get_ref().id).await)
    }

    async fn list_flows(&self, request: Request<ListFlowsRequest>) -> Reply<Self::ListFlowsStream> {
        let (core, request) = (self.0.clone(), request.into_inner());
        let filter = core.flow_filter(&request).await?;
        stream(|pages| async move {
            let mut cursor = core.flows.cursor(filter, Some(request.limit).filter(|limit| *limit > 0)).await?;
            loop {
                match cursor.next_page().await? {
                    Some(flows) => drop(pages.send(Ok(ListFlowsReply { flows })).await),
                    None if request.follow => cursor.wait_for_more().await,
                    None => return Ok(()),
                }
            }
        })
    }

    async fn get_policy(&self, request: Request<ClusterName>) -> Reply<GetPolicyReply> {
        reply(self.0.policy(&request.get_ref().name).await.map(|egress| GetPolicyReply { egress }))
    }

    async fn suggest_rules(&self, request: Request<SuggestRulesRequest>) -> Reply<SuggestRulesReply> {
        reply(self.0.suggest_rules(&request.get_ref().cluster, request.get_ref().since_seconds).await)
    }

    async fn allow_for_a_while(&self, request: Request<AllowForAWhileRequest>) -> Reply<TemporaryRule> {
        reply(self.0.allow_for_a_while(&found(&request)?, request.into_inner()).await)
    }
}

pub(super) fn stream_output(core: Arc<Core>, id: InfraRunId) -> Reply<Stream<InfraOutput>> {
    stream(|pages| async move {
        let mut follower = core.follow_infra_run(id);
        loop {
            let page = follower.next().await?;
            let is_last = page.ended.is_some();
            if pages.send(Ok(page)).await.is_err() || is_last {
                return Ok(());
            }
        }
    })
}
