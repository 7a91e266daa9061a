//! Compiles the `.proto` files, with no need for protoc.

use std::path::Path;

use protox::prost_reflect::prost_types::field_descriptor_proto::Label;
use protox::prost_reflect::prost_types::{DescriptorProto, EnumDescriptorProto, FileDescriptorSet};

/// These hold a secret, and get a `Debug` that shows no field in `src/v1.rs`.
const SECRET: &[&str] = &[
    "Access",
    "ApplyClusterRequest",
    "AwsProof",
    "ClusterPolicy",
    "ConsoleLink",
    "EnrolRequest",
    "ExchangeIdTokenRequest",
    "ExportSecretsReply",
    "FinishLoginRequest",
    "GetRevisionReply",
    "GetUserDataReply",
    "GetUserDataRequest",
    "Identity",
    "IncludedFile",
    "LoginChallenge",
    "MachineConfig",
    "NewToken",
    "NewUser",
    "OpenRelay",
    "RegisterRequest",
    "RelayFrame",
    "Session",
    "SetSecretRequest",
    "SignedProof",
];

/// The CLI prints these as JSON.
const PRINTED: &[&str] = &[
    "ApplyClusterReply",
    "AuditRecord",
    "Backup",
    "Caller",
    "Check",
    "Claims",
    "Cluster",
    "Difference",
    "Event",
    "Flow",
    "Gateway",
    "Health",
    "Hub",
    "Infra",
    "InfraRun",
    "Instance",
    "Legacy",
    "NewToken",
    "NewUser",
    "Node",
    "NodeChange",
    "Pool",
    "Refusal",
    "Revision",
    "Role",
    "RoleBinding",
    "Secret",
    "Stage",
    "SuggestRulesReply",
    "TemporaryRule",
    "Token",
    "User",
];
const TIMES: &[&str] = &[
    "at",
    "began_at",
    "checked_at",
    "created_at",
    "ended_at",
    "expires_at",
    "first_at",
    "last_at",
    "last_seen_at",
    "last_used_at",
    "launched_at",
    "started_at",
    "updated_at",
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=postern");
    let files = ["flow", "node", "gateway", "operator", "login", "hub"]
        .map(|name| format!("postern/v1/{name}.proto"));
    let path = |message: &str| format!(".postern.v1.{message}");

    let mut builder = tonic_prost_build::configure()
        .build_transport(false)
        .btree_map(".")
        .skip_debug(SECRET.iter().map(|m| path(m)));
    builder = builder.enum_attribute(
        path("HubMessage.kind"),
        "#[allow(clippy::large_enum_variant)]",
    );
    for message in PRINTED {
        builder = builder.message_attribute(path(message), "#[derive(serde::Serialize)]");
        for field in TIMES {
            builder = builder.field_attribute(
                format!("{}.{field}", path(message)),
                r#"#[serde(serialize_with = "time")]"#,
            );
        }
    }
    builder = builder
        .field_attribute(path("User.ttl_seconds"), "#[serde(skip)]")
        .field_attribute(
            path("User.left"),
            r#"#[serde(skip_serializing_if = "Option::is_none")]"#,
        );
    let descriptors = protox::compile(files, ["."])?;
    std::fs::write(
        Path::new(&std::env::var("OUT_DIR")?).join("wire.txt"),
        wire(&descriptors).concat(),
    )?;
    Ok(builder.compile_fds(descriptors)?)
}

/// A line for each thing that another program may rest on, for `tests/wire.rs`.
fn wire(descriptors: &FileDescriptorSet) -> Vec<String> {
    let mut lines = Vec::new();
    for file in &descriptors.file {
        for (service, method) in file
            .service
            .iter()
            .flat_map(|service| service.method.iter().map(move |it| (service, it)))
        {
            let [sent, received] = [method.client_streaming(), method.server_streaming()]
                .map(|it| if it { "stream " } else { "" });
            let (name, input, output) = (method.name(), method.input_type(), method.output_type());
            lines.push(format!(
                "{}/{name} ({sent}{input}) {received}{output}\n",
                service.name()
            ));
        }
        describe("", &file.message_type, &file.enum_type, &mut lines);
    }
    lines
        .iter()
        .map(|line| line.replace(".postern.v1.", ""))
        .collect()
}

fn describe(
    within: &str,
    messages: &[DescriptorProto],
    enums: &[EnumDescriptorProto],
    lines: &mut Vec<String>,
) {
    for (it, value) in enums
        .iter()
        .flat_map(|it| it.value.iter().map(move |value| (it, value)))
    {
        lines.push(format!(
            "{within}{}.{} = {}\n",
            it.name(),
            value.name(),
            value.number()
        ));
    }
    for message in messages {
        let within = format!("{within}{}.", message.name());
        for field in &message.field {
            let kind = field
                .type_name
                .clone()
                .unwrap_or_else(|| format!("{:?}", field.r#type()).to_lowercase());
            let label = match field.oneof_index {
                _ if field.proto3_optional() => "optional ".into(),
                Some(index) => format!("{}: ", message.oneof_decl[index as usize].name()),
                None => if field.label() == Label::Repeated {
                    "repeated "
                } else {
                    ""
                }
                .into(),
            };
            lines.push(format!(
                "{within}{} = {} {label}{kind}\n",
                field.name(),
                field.number()
            ));
        }
        describe(&within, &message.nested_type, &message.enum_type, lines);
    }
}
