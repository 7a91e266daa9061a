//! IMDSv2. An instance is known by the address that it calls from.

use std::net::SocketAddr;

use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode};
use axum::routing::{get, put};
use axum::{Extension, Router};
use serde_json::json;

use super::{Aws, REGION, SECRET_KEY, credentials};

pub fn routes(aws: Aws) -> Router {
    Router::new()
        .route("/latest/api/token", put(token))
        .route("/latest/meta-data/{*path}", get(read))
        .with_state(aws)
}

async fn token(
    State(aws): State<Aws>,
    Extension(from): Extension<SocketAddr>,
    headers: HeaderMap,
) -> Result<String, StatusCode> {
    aws.cloud().metadata_calls += 1;
    headers
        .get("x-aws-ec2-metadata-token-ttl-seconds")
        .map(|_| token_of(from))
        .ok_or(StatusCode::BAD_REQUEST)
}

async fn read(
    State(aws): State<Aws>,
    Extension(from): Extension<SocketAddr>,
    Path(path): Path<String>,
    headers: HeaderMap,
) -> Result<String, StatusCode> {
    headers
        .get("x-aws-ec2-metadata-token")
        .filter(|token| **token == token_of(from))
        .ok_or(StatusCode::UNAUTHORIZED)?;
    let instance = aws
        .cloud()
        .instances
        .iter()
        .rfind(|instance| instance.address == from.ip())
        .cloned();
    let instance = instance.ok_or(StatusCode::NOT_FOUND)?;
    let (key_id, session) = credentials(&instance.id);
    match path.as_str() {
        "placement/region" => Ok(REGION.into()),
        "identity-credentials/ec2/security-credentials/ec2-instance" => {
            aws.cloud().identity_calls += 1;
            Ok(json!({"Code": "Success", "AccessKeyId": key_id, "SecretAccessKey": SECRET_KEY, "Token": session})
                .to_string())
        }
        "instance-life-cycle" => Ok("spot".into()),
        "spot/instance-action" if instance.has_spot_notice => {
            Ok(json!({"action": "terminate"}).to_string())
        }
        _ => Err(StatusCode::NOT_FOUND),
    }
}

fn token_of(caller: SocketAddr) -> String {
    format!("token-of-{}", caller.ip())
}
