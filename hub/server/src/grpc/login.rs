//! `LoginService`, which `postern login` calls.

use std::net::IpAddr;

use postern_proto::v1::login_service_server::LoginService;
use postern_proto::{LOGIN_CALLBACK, LOGIN_PORT, v1};
use secrecy::ExposeSecret;
use tonic::Request;

use super::gate::{Deadline, found};
use super::{Api, Reply, reply};
use crate::base::error::Result;
use crate::services::logins::{Client, NewSession, Progress};
use crate::shared::connection::ConnectionGuard;

#[tonic::async_trait]
impl LoginService for Api {
    async fn begin_login(
        &self,
        request: Request<v1::BeginLoginRequest>,
    ) -> Reply<v1::LoginChallenge> {
        let begin = async |request: v1::BeginLoginRequest, from| {
            let loopback = format!("http://127.0.0.1:{LOGIN_PORT}{LOGIN_CALLBACK}");
            let redirect_uri = (!request.device).then_some(loopback.as_str());
            self.services
                .logins
                .begin(Client::Cli, redirect_uri, from)
                .await
        };
        let challenge = self.for_a_stranger(request, begin).await?;
        let (user_code, interval) = challenge.device.unzip();
        reply(v1::LoginChallenge {
            url: challenge.url,
            attempt: challenge.attempt,
            user_code,
            interval: interval.unwrap_or_default(),
        })
    }

    async fn finish_login(
        &self,
        request: Request<v1::FinishLoginRequest>,
    ) -> Reply<v1::FinishLoginReply> {
        let finish = async |request: v1::FinishLoginRequest, from| {
            self.services
                .logins
                .finish(Client::Cli, &request.attempt, &request.callback, from)
                .await
        };
        reply(match self.for_a_stranger(request, finish).await? {
            Progress::Done(session) => v1::FinishLoginReply {
                session: Some((*session).into()),
                slow_down: false,
            },
            Progress::Pending { slow_down } => v1::FinishLoginReply {
                session: None,
                slow_down,
            },
        })
    }

    async fn exchange_id_token(
        &self,
        request: Request<v1::ExchangeIdTokenRequest>,
    ) -> Reply<v1::Session> {
        let exchange = async |request: v1::ExchangeIdTokenRequest, from| {
            self.services.logins.exchange(&request.id_token, from).await
        };
        reply(self.for_a_stranger(request, exchange).await?)
    }
}

impl Api {
    /// The message has come, so the caller may now wait for the provider. A refusal is noted for the operator.
    async fn for_a_stranger<M, T, F>(
        &self,
        request: Request<M>,
        call: impl FnOnce(M, IpAddr) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        found::<Deadline, _>(&request)?.lift();
        let connection: ConnectionGuard = found(&request)?;
        let outcome = connection
            .during(call(request.into_inner(), connection.address))
            .await;
        outcome.map_err(|error| self.refusals.note(connection.address, error))
    }
}

impl From<NewSession> for v1::Session {
    fn from(NewSession { user, secret }: NewSession) -> Self {
        Self {
            token: secret.expose_secret().into(),
            caller: Some(super::users::caller(&user)),
        }
    }
}
