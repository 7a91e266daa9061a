//! The gRPC services. This is the only module that knows the messages on the wire.
//!
//! Each file of a service turns requests into calls of `services`, and `messages` turns the results back.

mod applies;
mod gate;
mod gateway;
mod hub;
mod login;
mod messages;
mod node;
mod operator;
mod peer_hubs;
mod relay;
mod users;

use std::sync::Arc;

use axum::Router;
use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt};
pub use peer_hubs::PeerHubClient;
use postern_proto::v1::gateway_service_server::GatewayServiceServer;
use postern_proto::v1::hub_service_server::HubServiceServer;
use postern_proto::v1::login_service_server::LoginServiceServer;
use postern_proto::v1::node_service_server::NodeServiceServer;
use postern_proto::v1::operator_service_server::OperatorServiceServer;
use postern_proto::{ENROLMENT_MESSAGE_LIMIT, MESSAGE_LIMIT};
use tonic::service::Routes;
use tonic::{Response, Status, Streaming};

use crate::base::error::{Error, Result};
use crate::base::presence::Presence;
use crate::proxy::Proxy;
use crate::services::Services;
use crate::shared::auth::Auth;
use crate::shared::refusals::Refusals;
use crate::shared::relays::Relays;

const GATEWAY_REPORT_LIMIT: usize = 8 << 20;

#[derive(Clone)]
pub struct Api {
    pub services: Arc<Services>,
    pub auth: Arc<Auth>,
    pub refusals: Arc<Refusals>,
    pub presence: Arc<Presence>,
    pub relays: Arc<Relays>,
    pub proxy: Arc<Proxy>,
}

type Reply<T> = Result<Response<T>, Status>;
type Replies<T> = BoxStream<'static, Result<T, Status>>;

impl Api {
    /// For agents, gateways and other hubs.
    pub fn routes_for_nodes(&self) -> Router {
        let gateways =
            |limit: usize| GatewayServiceServer::new(self.clone()).max_decoding_message_size(limit);
        let routes = Routes::new(
            NodeServiceServer::new(self.clone()).max_decoding_message_size(ENROLMENT_MESSAGE_LIMIT),
        )
        .add_service(gateways(GATEWAY_REPORT_LIMIT))
        .add_service(HubServiceServer::new(self.clone()))
        .into_axum_router()
        .route_service(gate::REGISTER, gateways(ENROLMENT_MESSAGE_LIMIT));
        gate::guard(routes, self, gate::Side::Node)
    }

    pub fn routes_for_operators(&self) -> Router {
        let operators =
            OperatorServiceServer::new(self.clone()).max_decoding_message_size(MESSAGE_LIMIT);
        let logins = LoginServiceServer::new(self.clone())
            .max_decoding_message_size(ENROLMENT_MESSAGE_LIMIT);
        gate::guard(
            Routes::new(operators)
                .add_service(logins)
                .into_axum_router(),
            self,
            gate::Side::Operator,
        )
    }
}

fn reply<T>(message: impl Into<T>) -> Reply<T> {
    Ok(Response::new(message.into()))
}

fn replies<T: Into<M>, M>(
    items: impl Stream<Item = Result<T>> + Send + 'static,
) -> Reply<Replies<M>> {
    Ok(Response::new(
        items
            .map(|item| item.map(Into::into).map_err(Status::from))
            .boxed(),
    ))
}

/// A caller's messages, until it ends its stream or that breaks. Those that `read` has no use for are passed over.
fn inbox<M, T>(messages: Streaming<M>, read: fn(M) -> Option<T>) -> impl Stream<Item = T> + Unpin {
    let messages = tokio_stream::StreamExt::map_while(messages, Result::ok);
    tokio_stream::StreamExt::filter_map(messages, read)
}

fn invalid(why: &str) -> Error {
    Error::Invalid(why.into())
}
