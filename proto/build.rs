//! Compiles the `.proto` files, with no need for protoc.

/// These hold a secret, and get a `Debug` that shows no field in `src/v1.rs`.
const SECRET: &[&str] = &[
    "Access",
    "ApplyClusterRequest",
    "AwsProof",
    "ConsoleLink",
    "EnrolRequest",
    "ExportSecretsReply",
    "GetUserDataReply",
    "GetUserDataRequest",
    "Identity",
    "IncludedFile",
    "MachineConfig",
    "NewToken",
    "NewUser",
    "OpenRelay",
    "RegisterRequest",
    "RelayFrame",
];

/// The CLI prints these as JSON.
const PRINTED: &[&str] = &[
    "ApplyClusterReply",
    "AuditRecord",
    "Backup",
    "Check",
    "Claims",
    "Cluster",
    "Event",
    "Flow",
    "Gateway",
    "Health",
    "Infra",
    "InfraRun",
    "Instance",
    "NewToken",
    "NewUser",
    "Node",
    "Pool",
    "Refusal",
    "SuggestRulesReply",
    "TemporaryRule",
    "Token",
    "User",
];
const TIMES: &[&str] = &[
    "at",
    "checked_at",
    "created_at",
    "ended_at",
    "expires_at",
    "first_at",
    "last_at",
    "launched_at",
    "started_at",
    "updated_at",
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=postern");
    let files = ["flow", "node", "gateway", "operator"].map(|name| format!("postern/v1/{name}.proto"));
    let path = |message: &str| format!(".postern.v1.{message}");

    let mut builder =
        tonic_prost_build::configure().build_transport(false).btree_map(".").skip_debug(SECRET.iter().map(|m| path(m)));
    builder = builder.enum_attribute(path("HubMessage.kind"), "#[allow(clippy::large_enum_variant)]");
    for message in PRINTED {
        builder = builder.message_attribute(path(message), "#[derive(serde::Serialize)]");
        for field in TIMES {
            builder =
                builder.field_attribute(format!("{}.{field}", path(message)), r#"#[serde(serialize_with = "time")]"#);
        }
    }
    Ok(builder.compile_fds(protox::compile(files, ["."])?)?)
}
