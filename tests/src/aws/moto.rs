//! moto, an AWS that we did not write. In front of it are a record of the calls, and two things that it lacks: imports and EC2's quotas.

use std::collections::HashMap;
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard};

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use hyper_util::rt::TokioIo;
use serde_json::Value;

use super::{ACCOUNT, HUB_KEY_ID, REGION, SECRET_KEY};
use crate::{DIR, Output, Process, sandbox, serve, wait_until};

const FRONT: &str = "10.10.0.1:4567";
const S3_CONTROL: &str = "s3-control.eu-west-1.amazonaws.com";
const BACK: &str = "127.0.0.1:5000";

pub struct Moto {
    pub(super) front: Arc<Mutex<Front>>,
    _server: Process,
}

#[derive(Default)]
pub struct Front {
    /// The parameters of each call to EC2, IAM, STS and their like, with the signer's key id as `KeyId`, and `Service`.
    pub calls: Vec<HashMap<String, String>>,
    /// The snapshot that every import ends in. Imports stay in progress until it is set.
    pub imported_snapshot: Option<String>,
    /// The quota of standard vCPUs, if it is lower than any test needs.
    pub vcpu_quota: Option<u32>,
}

impl Moto {
    pub fn start() -> Self {
        let mut command = Command::new("moto_server");
        command
            .args(["--host", "127.0.0.1", "--port", "5000"])
            .env("MOTO_ACCOUNT_ID", ACCOUNT);
        std::fs::create_dir(format!("{DIR}/moto")).unwrap();
        let server = Process::start(&mut command, format!("{DIR}/moto/moto.log").into());
        wait_until("moto listens", || TcpStream::connect(BACK).is_ok());
        // The SDK puts the account in front of this service's host, so that must be a name.
        sandbox::add_hosts("10.10.0.1", &[&format!("{ACCOUNT}.{S3_CONTROL}")]);
        let front = Arc::<Mutex<Front>>::default();
        serve::http(
            TcpListener::bind(FRONT).unwrap(),
            None,
            Router::new().fallback(answer).with_state(front.clone()),
            |_| true,
        );
        Self {
            front,
            _server: server,
        }
    }

    pub fn front(&self) -> MutexGuard<'_, Front> {
        self.front.lock().unwrap()
    }

    /// Leads a program's calls here, and its OpenTofu to the provider.
    pub fn direct<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        let region = ["AWS_REGION", "AWS_DEFAULT_REGION"].map(|name| (name, REGION));
        command
            .env("AWS_ENDPOINT_URL", format!("http://{FRONT}"))
            .env(
                "AWS_ENDPOINT_URL_S3_CONTROL",
                format!("http://{S3_CONTROL}:4567"),
            )
            .envs(region)
            .env("TF_CLI_CONFIG_FILE", tofu_config())
    }

    /// All that a program in a guest needs to call moto, and never a metadata service.
    pub fn variables(&self) -> [String; 4] {
        [
            format!("AWS_ENDPOINT_URL=http://{FRONT}"),
            format!("AWS_ACCESS_KEY_ID={HUB_KEY_ID}"),
            format!("AWS_SECRET_ACCESS_KEY={SECRET_KEY}"),
            "AWS_EC2_METADATA_DISABLED=true".into(),
        ]
    }

    /// One of moto's own for amd64, tagged as `postern image upload` tags an image.
    pub fn talos_image(&self) -> String {
        let image = self.aws("ec2 describe-images --owners amazon --filters Name=architecture,Values=x86_64 --query Images[0].ImageId");
        let image = image.as_str().unwrap();
        self.aws(&format!(
            "ec2 create-tags --resources {image} --tags Key=postern:image,Value=true"
        ));
        image.into()
    }

    /// Runs AWS's own CLI, with arguments that are split at spaces.
    #[track_caller]
    pub fn aws(&self, arguments: &str) -> Value {
        let text =
            Output::of(self.direct(Command::new("aws").args(arguments.split_whitespace()))).ok();
        serde_json::from_str(&text).unwrap_or_default()
    }
}

/// OpenTofu's CLI config, which names the folder where `./dev` has put the providers, if it has.
pub fn tofu_config() -> PathBuf {
    let binary =
        sandbox::find_program("terraform-provider-aws").and_then(|link| link.canonicalize().ok());
    let mirror = binary
        .and_then(|binary| Some(binary.ancestors().nth(6)?.to_owned()))
        .unwrap_or(DIR.into());
    let path = PathBuf::from(DIR).join("tofurc");
    if !path.exists() {
        std::fs::write(
            &path,
            format!("provider_installation {{\n filesystem_mirror {{ path = {mirror:?} }}\n}}\n"),
        )
        .unwrap();
    }
    path
}

pub(super) async fn answer(State(front): State<Arc<Mutex<Front>>>, request: Request) -> Response {
    let (mut parts, body) = request.into_parts();
    let body = to_bytes(body, usize::MAX).await.unwrap();
    let header = |name: &str| {
        parts
            .headers
            .get(name)
            .map_or("", |value| value.to_str().unwrap())
    };
    if header("x-amz-target") == "ServiceQuotasV20190624.GetServiceQuota" {
        let quota = front.lock().unwrap().vcpu_quota.unwrap_or(1000);
        return serde_json::json!({"Quota": {"Value": f64::from(quota)}})
            .to_string()
            .into_response();
    }
    if header("content-type").starts_with("application/x-www-form-urlencoded") {
        let mut call: HashMap<_, _> = form_urlencoded::parse(&body).into_owned().collect();
        let key_id = header("authorization")
            .split(['=', '/'])
            .nth(1)
            .unwrap_or_default();
        call.insert("KeyId".into(), key_id.into());
        let service = header("authorization")
            .split('/')
            .nth(3)
            .unwrap_or_default();
        call.insert("Service".into(), service.into());
        let mut front = front.lock().unwrap();
        front.calls.push(call);
        if let Some(reply) = front.import() {
            return reply.into_response();
        }
    }
    parts.headers.remove("expect");
    let stream = TokioIo::new(tokio::net::TcpStream::connect(BACK).await.unwrap());
    let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await.unwrap();
    tokio::spawn(connection);
    sender
        .send_request(Request::from_parts(parts, Body::from(body)))
        .await
        .unwrap()
        .map(Body::new)
}

impl Front {
    pub fn calls_of(&self, action: &str) -> Vec<HashMap<String, String>> {
        self.calls
            .iter()
            .filter(|call| call.get("Action").is_some_and(|it| it == action))
            .cloned()
            .collect()
    }

    /// The answer to the latest call, if that is about an import.
    fn import(&self) -> Option<String> {
        let (action, imports) = (
            self.calls.last()?.get("Action")?,
            self.calls_of("ImportSnapshot"),
        );
        let detail = match &self.imported_snapshot {
            Some(id) => format!("<status>completed</status><snapshotId>{id}</snapshotId>"),
            None => "<status>active</status><progress>19</progress><statusMessage>converting</statusMessage>".into(),
        };
        let task = |(number, import): (usize, &HashMap<String, String>)| {
            format!(
                "<item><importTaskId>import-snap-{number}</importTaskId><description>{}</description>\
                 <snapshotTaskDetail>{detail}</snapshotTaskDetail></item>",
                import["Description"]
            )
        };
        let content = match action.as_str() {
            "ImportSnapshot" => format!(
                "<importTaskId>import-snap-{}</importTaskId>",
                imports.len() - 1
            ),
            "DescribeImportSnapshotTasks" => {
                format!(
                    "<importSnapshotTaskSet>{}</importSnapshotTaskSet>",
                    imports.iter().enumerate().map(task).collect::<String>()
                )
            }
            _ => return None,
        };
        Some(format!("<{action}Response>{content}</{action}Response>"))
    }
}
