//! The maintenance API: TLS with a throw-away certificate, and no client certificate.

use std::net::{Ipv4Addr, TcpListener};
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex};

use postern_talos_api::API_PORT;
use postern_talos_api::messages::machine_service_server::{MachineService, MachineServiceServer};
use postern_talos_api::messages::{
    ApplyConfigurationReplies, ApplyConfigurationReply, ApplyConfigurationRequest, ApplyMode,
};
use rustls::pki_types::PrivatePkcs8KeyDer;
use tokio::task::JoinHandle;
use tonic::service::Routes;
use tonic::{Request, Response, Status};

use super::config::Config;
use super::machine::Event;
use crate::{Host, eventually, serve};

pub(super) const CONFIG_LIMIT: usize = 4 << 20;

struct Maintenance(Sender<Event>, Arc<Mutex<super::Status>>);

pub(super) fn listen(
    host: &Host,
    is_closed: bool,
    events: Sender<Event>,
    status: Arc<Mutex<super::Status>>,
) -> JoinHandle<()> {
    let made_up =
        rcgen::generate_simple_self_signed(["maintenance-service.talos.dev".into()]).unwrap();
    let key = PrivatePkcs8KeyDer::from(made_up.signing_key.serialize_der());
    let mut tls = serve::tls_builder()
        .with_single_cert(vec![made_up.cert.into()], key.into())
        .unwrap();
    tls.alpn_protocols = vec![b"h2".into()];
    let routes = Routes::new(
        MachineServiceServer::new(Maintenance(events, status))
            .max_decoding_message_size(CONFIG_LIMIT),
    );
    let bind = || TcpListener::bind((Ipv4Addr::UNSPECIFIED, API_PORT)).ok();
    let listener = host.inside(|| eventually("the last listener has closed", bind));
    serve::http(
        listener,
        Some(tls),
        routes.into_axum_router(),
        move |from| !is_closed || from.ip().is_loopback(),
    )
}

/// The checks that a configured node makes too.
pub(super) fn validate(
    request: &ApplyConfigurationRequest,
    status: &Mutex<super::Status>,
) -> Result<Config, Status> {
    if request.mode() != ApplyMode::Auto {
        return Err(Status::unimplemented(format!(
            "the stand-in takes mode AUTO alone, not {:?}",
            request.mode()
        )));
    }
    let config = Config::parse(&String::from_utf8_lossy(&request.data));
    let config = config
        .map_err(|fault| Status::invalid_argument(format!("failed to parse config: {fault}")))?;
    match status
        .lock()
        .unwrap()
        .refuses
        .filter(|refused| config.text.contains(refused))
    {
        Some(refused) => Err(Status::invalid_argument(format!(
            "configuration validation failed: {refused}"
        ))),
        None => Ok(config),
    }
}

#[tonic::async_trait]
impl MachineService for Maintenance {
    async fn apply_configuration(
        &self,
        request: Request<ApplyConfigurationRequest>,
    ) -> Result<Response<ApplyConfigurationReplies>, Status> {
        let request = request.into_inner();
        let config = validate(&request, &self.1)?;
        let mut reply = ApplyConfigurationReply {
            mode: ApplyMode::Auto.into(),
            ..ApplyConfigurationReply::default()
        };
        if request.dry_run {
            reply.mode_details = "Dry run: the config is valid".into();
        } else {
            self.0
                .send(Event::Applied(config))
                .map_err(|_| Status::unavailable("the machine is off"))?;
        }
        Ok(Response::new(ApplyConfigurationReplies {
            messages: vec![reply],
        }))
    }
}
