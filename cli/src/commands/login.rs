//! `login`, `logout` and `whoami`.

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use clap::Args;
use postern_os::text::time;
use postern_proto::v1::login_service_client::LoginServiceClient;
use postern_proto::v1::{
    BeginLoginRequest, Caller, ExchangeIdTokenRequest, FinishLoginRequest, LoginChallenge,
    LogoutRequest, Session, WhoAmIRequest,
};
use postern_proto::{LOGIN_PORT, Pin, connect_any};
use tokio::net::TcpListener;
use tonic::transport::Channel;

use super::users::describe_roles;
use crate::failure::{Failure, Outcome};
use crate::output::{fields, lines, note};
use crate::{Global, browser, files, hub};

const USUAL_PORT: u16 = 8443;
/// The hub takes an attempt for no longer.
const TIME_TO_SIGN_IN: Duration = Duration::from_secs(10 * 60);
const SLOWING_DOWN: Duration = Duration::from_secs(5);

#[derive(Args)]
pub struct Login {
    /// The hub's address for operators. Separate several hubs with commas [default: the hub of the last login]
    #[arg(value_name = "HOST[:PORT]", value_delimiter = ',', requires = "pin")]
    hub: Vec<String>,
    /// The fingerprint that identifies the hub. An admin has it in their config
    #[arg(long, requires = "hub")]
    pin: Option<Pin>,
    /// Print a code to type into a browser on any device, instead of opening a browser on this one
    #[arg(long)]
    no_browser: bool,
    /// Sign a CI job in with the ID token in this file, or with `-` on standard input. Its audience must be the pin
    #[arg(long, value_name = "FILE", conflicts_with = "no_browser")]
    id_token_file: Option<PathBuf>,
}

struct Hub {
    addresses: Vec<String>,
    pin: Pin,
}

impl Login {
    pub async fn run(self, global: &Global) -> Outcome {
        let path = global.config_path()?;
        let old = hub::Config::read_for_login(&path)?;
        let hub = match (self.pin, old) {
            (Some(pin), _) => Hub {
                addresses: self.hub.iter().map(|it| with_port(it)).collect(),
                pin,
            },
            (None, Some(old)) => Hub {
                addresses: old.addresses,
                pin: old.pin,
            },
            (None, None) => {
                return Err(Failure::Invalid(
                    "give the hub's address and its --pin, which an admin has".into(),
                ));
            }
        };
        let session = match &self.id_token_file {
            Some(file) => hub.exchange(file).await?,
            None if self.no_browser => hub.sign_in_on_any_device().await?,
            None => hub.sign_in_on_this_machine().await?,
        };
        hub::Config::write_session(&path, &hub.addresses, hub.pin, &session.token)?;
        let caller = session.caller.unwrap_or_default();
        global.show(&caller, || {
            let roles = describe_roles(&caller.roles);
            lines([format!(
                "signed in as {} ({roles}) until {}",
                caller.name,
                time(caller.expires_at)
            )])
        })
    }
}

impl Hub {
    /// Each call has a connection of its own, since the hub lets no stranger stay for long.
    async fn connect(&self) -> Outcome<LoginServiceClient<Channel>> {
        let channel = connect_any(&self.addresses, self.pin).await;
        Ok(LoginServiceClient::new(
            channel.map_err(anyhow::Error::from)?,
        ))
    }

    async fn exchange(&self, file: &Path) -> Outcome<Session> {
        let (text, ()) = files::read(file, |_| Ok(()))?;
        let request = ExchangeIdTokenRequest {
            id_token: text.trim().into(),
        };
        Ok(self
            .connect()
            .await?
            .exchange_id_token(request)
            .await?
            .into_inner())
    }

    async fn begin(&self, device: bool) -> Outcome<LoginChallenge> {
        Ok(self
            .connect()
            .await?
            .begin_login(BeginLoginRequest { device })
            .await?
            .into_inner())
    }

    async fn sign_in_on_this_machine(&self) -> Outcome<Session> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, LOGIN_PORT)).await;
        let listener = listener.with_context(|| {
            format!("cannot listen on 127.0.0.1:{LOGIN_PORT}; --no-browser needs no port")
        })?;
        let LoginChallenge { url, attempt, .. } = self.begin(false).await?;
        note(&format!("Sign in at {url}"));
        browser::open(&url);
        let visit = tokio::time::timeout(TIME_TO_SIGN_IN, browser::Callback::wait(&listener)).await;
        let visit = visit.context("nobody signed in within ten minutes")??;
        let request = FinishLoginRequest {
            attempt,
            callback: visit.query.clone(),
        };
        let outcome = async {
            let reply = self.connect().await?.finish_login(request).await?;
            Ok(reply
                .into_inner()
                .session
                .context("the hub gave no session")?)
        }
        .await;
        let page = match &outcome {
            Ok(_) => "You are signed in to Postern, and can close this page.",
            Err(_) => "You are not signed in to Postern. Your terminal says why.",
        };
        visit.answer(page).await;
        outcome
    }

    async fn sign_in_on_any_device(&self) -> Outcome<Session> {
        let challenge = self.begin(true).await?;
        note(&format!(
            "Open {} and enter the code {}",
            challenge.url,
            challenge.user_code()
        ));
        let mut interval = Duration::from_secs(challenge.interval.max(1).into());
        loop {
            tokio::time::sleep(interval).await;
            let request = FinishLoginRequest {
                attempt: challenge.attempt.clone(),
                callback: String::new(),
            };
            let reply = self
                .connect()
                .await?
                .finish_login(request)
                .await?
                .into_inner();
            if let Some(session) = reply.session {
                return Ok(session);
            }
            if reply.slow_down {
                interval += SLOWING_DOWN;
            }
        }
    }
}

pub async fn logout(global: &Global) -> Outcome {
    let config = global.hub_config()?;
    match global.hub().await?.logout(LogoutRequest {}).await {
        Err(status) if status.code() == tonic::Code::Unauthenticated && config.is_session => {}
        outcome => drop(outcome?),
    }
    hub::Config::write_session(&config.path, &config.addresses, config.pin, "")?;
    global.show(&serde_json::json!({}), || lines(["signed out"]))
}

pub async fn whoami(global: &Global) -> Outcome {
    let caller: Caller = global
        .hub()
        .await?
        .who_am_i(WhoAmIRequest {})
        .await?
        .into_inner();
    let config = global.hub_config()?;
    global.show(&caller, || {
        fields([
            ("name", Some(caller.name.clone())),
            ("roles", Some(describe_roles(&caller.roles))),
            ("in Kubernetes", Some(caller.kubernetes_name.clone())),
            (
                "expires",
                (caller.expires_at > 0).then(|| time(caller.expires_at)),
            ),
            ("hub", Some(config.addresses.join(","))),
            ("pin", Some(config.pin.to_string())),
        ])
    })
}

/// People also paste the console's address.
fn with_port(address: &str) -> String {
    let address = address
        .trim()
        .trim_start_matches("https://")
        .trim_end_matches('/');
    match address.rsplit_once(':') {
        Some((_, port)) if port.parse::<u16>().is_ok() => address.into(),
        _ => format!("{address}:{USUAL_PORT}"),
    }
}
