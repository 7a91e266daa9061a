//! The role that OpenTofu runs as, for a hub whose edge did not make it.

use postern_cloud::Provider;
use serde_json::{Value, json};

use crate::Module;

/// Who may assume it.
pub enum Trusted<'a> {
    /// The ARN of the hub's own role.
    Role(&'a str),
    WebIdentity(WebIdentity<'a>),
}

/// The hub, as its own tokens name it.
pub struct WebIdentity<'a> {
    pub issuer: &'a str,
    pub subject: &'a str,
}

pub fn role_documents(
    region: &str,
    account: &str,
    role: &str,
    trusted: Trusted<'_>,
) -> anyhow::Result<Value> {
    let partition = postern_cloud::aws_partition(region);
    let files = Module::edge(Provider::Aws).files;
    let document = |name: &str| {
        let text = files[name]
            .replace("${partition}", partition)
            .replace("${account}", account)
            .replace("${region}", region)
            .replace("${edge}", role.trim_end_matches("-infra"))
            .replace("${role}", role);
        let mut document: Value = serde_json::from_str(&text)?;
        // IAM takes 6,144 characters in a policy, so the statements' names stay in the source.
        let statements = document["Statement"].as_array_mut().into_iter().flatten();
        for statement in statements.filter_map(Value::as_object_mut) {
            statement.shift_remove("Sid");
        }
        anyhow::Ok(document)
    };
    let statement = match trusted {
        Trusted::Role(arn) => {
            json!({"Effect": "Allow", "Action": "sts:AssumeRole", "Principal": {"AWS": arn}})
        }
        Trusted::WebIdentity(WebIdentity { issuer, subject }) => {
            let audience = Provider::Aws.facts().token_audience;
            let issuer = issuer.trim_start_matches("https://");
            json!({
                "Effect": "Allow",
                "Action": "sts:AssumeRoleWithWebIdentity",
                "Principal": {"Federated": format!("arn:{partition}:iam::{account}:oidc-provider/{issuer}")},
                "Condition": {"StringEquals": {format!("{issuer}:aud"): audience, format!("{issuer}:sub"): subject}},
            })
        }
    };
    Ok(json!({
        "role_name": role,
        "trust_policy": {"Version": "2012-10-17", "Statement": [statement]},
        "permissions": document("policies/infra.json")?,
        "node_boundary_name": format!("{role}-nodes"),
        "node_boundary": document("policies/nodes.json")?,
    }))
}

/// Two custom roles, each as `gcloud iam roles create --file` takes it, and whom to give them to.
pub fn gcp_roles(project: &str, name: &str, hub: Option<WebIdentity<'_>>) -> anyhow::Result<Value> {
    let files = Module::edge(Provider::Gcp).files;
    let email = |name: &str| format!("{name}@{project}.iam.gserviceaccount.com");
    let bucket = format!("gs://postern-{project}-REGION");
    Ok(json!({
        "service_account": email(name),
        "role": serde_json::from_str::<Value>(&files["policies/infra.json"])?,
        "hub_role": serde_json::from_str::<Value>(&files["policies/hub.json"])?,
        "node_service_account": email(&format!("{name}-nodes")),
        "other_grants": [
            {"to": "the hub", "role": "roles/iam.serviceAccountTokenCreator", "on": email(name)},
            {"to": email(name), "role": "roles/iam.serviceAccountUser", "on": email(&format!("{name}-nodes"))},
            {"to": email(name), "role": "roles/storage.objectUser", "on": bucket},
            {"to": email(name), "role": "roles/storage.legacyBucketReader", "on": bucket},
        ],
        "hub_identity": hub.map(|hub| json!({"issuer": hub.issuer, "subject": hub.subject, "audience": Provider::Gcp.facts().token_audience})),
    }))
}

/// Two custom roles as `az role definition create` takes them, and a credential as `az identity federated-credential` does.
pub fn azure_roles(
    subscription: &str,
    resource_group: &str,
    name: &str,
    hub: Option<WebIdentity<'_>>,
) -> anyhow::Result<Value> {
    let files = Module::edge(Provider::Azure).files;
    let role = |file: &str, name: &str, scope: &str| {
        let mut role: Value = serde_json::from_str(&files[file])?;
        role["Name"] = json!(name);
        role["AssignableScopes"] = json!([format!("/subscriptions/{subscription}{scope}")]);
        anyhow::Ok(role)
    };
    let audience = Provider::Azure.facts().token_audience;
    let credential = hub
        .map(|hub| json!({"name": name, "issuer": hub.issuer, "subject": hub.subject, "audiences": [audience]}));
    Ok(json!({
        "role": role("policies/infra.json", name, &format!("/resourceGroups/{resource_group}"))?,
        "subscription_role": role("policies/quotas.json", &format!("{name}-quotas"), "")?,
        "other_grants": [{"to": "the hub", "role": "Reader", "on": "the resource group that holds the images"}],
        "federated_credential": credential,
    }))
}

#[cfg(test)]
#[test]
fn with_the_longest_names_the_policy_is_within_iams_limit() {
    let role = format!("{}-us-gov-east-1-infra", "e".repeat(24));
    let documents =
        role_documents("us-gov-east-1", "111122223333", &role, Trusted::Role("")).unwrap();
    // The edge's own name is shorter than what follows from this role's.
    let length = documents["permissions"].to_string().len() - "-us-gov-east-1".len();
    assert!(length <= 6144, "{length}");
}
