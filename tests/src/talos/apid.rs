//! The door to a configured node's API: its certificate, trustd, and who may call what.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use axum::routing::post;
use postern_talos_api::API_PORT;
use postern_talos_api::messages::machine_service_server::MachineServiceServer;
use postern_talos_api::messages::resource::state_server::StateServer;
use serde_json::json;
use tonic::Status;
use tonic::service::Routes;

use super::api::Api;
use super::forward;
use super::https::{JSON, Server};
use super::maintenance::CONFIG_LIMIT;
use super::pki::{Authority, Identity};
use super::system::{HEALTHY, System};
use crate::serve::ClientCertificate;

pub const TRUSTD_PORT: u16 = 50_001;
/// Each may do all that the later ones may.
const ROLES: [&str; 3] = ["os:admin", "os:operator", "os:reader"];

pub fn run(system: &Arc<System>) {
    let config = system.config();
    let authority = Authority::of(&config, "machine.ca");
    let names = [
        vec![system.host.address.to_string(), system.hostname()],
        config.texts_at("machine.certSANs"),
    ]
    .concat();
    let identity = if config.is_control_plane() {
        serve_trustd(system, &authority, &names);
        authority.issue("node", &names)
    } else {
        loop {
            match ask_trustd(system, &authority, &names) {
                Some(identity) => break identity,
                None if system.pause(Duration::from_secs(1)) => {}
                None => return,
            }
        }
    };

    let mut tls = authority.server(&identity);
    tls.alpn_protocols = vec![b"h2".into()];
    let machine =
        MachineServiceServer::new(Api(system.clone())).max_decoding_message_size(CONFIG_LIMIT);
    let routes = Routes::new(machine)
        .add_service(StateServer::new(Api(system.clone())))
        .into_axum_router();
    let (routes, firewall) = (
        routes.layer(from_fn_with_state(system.clone(), admit)),
        system.clone(),
    );
    system.report("apid", HEALTHY, "Health check successful");
    system.serve(API_PORT, tls, routes, move |from| {
        from.ip().is_loopback() || !firewall.config().api_is_closed
    });
}

async fn admit(State(system): State<Arc<System>>, request: Request, next: Next) -> Response {
    let least = match request.uri().path().rsplit('/').next() {
        Some("ApplyConfiguration" | "Bootstrap" | "Upgrade" | "Kubeconfig" | "Read" | "Reset") => 0,
        Some("Reboot" | "Shutdown" | "EtcdSnapshot") => 1,
        _ => 2,
    };
    let groups = request
        .extensions()
        .get()
        .and_then(groups)
        .unwrap_or_default();
    let Some(role) = ROLES[..=least]
        .iter()
        .find(|role| groups.iter().any(|group| group == *role))
    else {
        return Status::permission_denied("not authorized").into_http();
    };
    if system.is_over() {
        return Status::unavailable("the machine is going down").into_http();
    }
    match forward::targets(&system, &request) {
        Ok(None) => next.run(request).await,
        Ok(Some(targets)) => forward::call(&system, role, targets, request)
            .await
            .unwrap_or_else(Status::into_http),
        Err(refusal) => refusal.into_http(),
    }
}

/// A certificate's groups, if it is for clients only. A node therefore cannot call with its own certificate.
fn groups(certificate: &ClientCertificate) -> Option<Vec<String>> {
    let (_, parsed) = x509_parser::parse_x509_certificate(&certificate.0).ok()?;
    let usage = parsed.extended_key_usage().ok()??.value;
    let groups = parsed
        .subject()
        .iter_organization()
        .filter_map(|group| group.as_str().ok().map(Into::into));
    (usage.client_auth && !usage.server_auth).then(|| groups.collect())
}

/// The protocol is the stand-in's own: a token and names in, a certificate and its key out.
fn serve_trustd(system: &Arc<System>, authority: &Authority, names: &[String]) {
    let issue = async |State(system): State<Arc<System>>, body: String| {
        let (token, names): (String, Vec<String>) =
            serde_json::from_str(&body).map_err(|_| StatusCode::BAD_REQUEST)?;
        let config = system.config();
        if token != config.text_at("machine.token") {
            return Err(StatusCode::UNAUTHORIZED);
        }
        let Identity { certificate, key } =
            Authority::of(&config, "machine.ca").issue("node", &names);
        Ok(json!([certificate, key]).to_string())
    };
    let routes = Router::new()
        .route("/", post(issue))
        .with_state(system.clone());
    system.serve(
        TRUSTD_PORT,
        authority.issue("node", names).open_server(),
        routes,
        |_| true,
    );
    system.report("trustd", HEALTHY, "Health check successful");
}

fn ask_trustd(system: &System, authority: &Authority, names: &[String]) -> Option<Identity> {
    let config = system.config();
    // A worker checks trustd's certificate against the address that it dialled.
    let address = *fastrand::choice(&config.resolve(&config.endpoint().0))?;
    let trustd = Server {
        caller: system,
        addresses: vec![address],
        port: TRUSTD_PORT,
        name: address.to_string(),
        tls: authority.client(None).into(),
        token: None,
        as_node: None,
        patience: Duration::from_secs(5),
    };
    let reply = trustd
        .call(
            "POST",
            "/",
            JSON,
            &json!([config.text_at("machine.token"), names]).to_string(),
        )
        .ok()?;
    serde_json::from_value(reply)
        .ok()
        .map(|(certificate, key)| Identity { certificate, key })
}
