//! The role that OpenTofu runs as, for a hub whose edge did not make it.

use serde_json::{Value, json};

use crate::Module;

/// Who may assume it.
pub enum Trusted<'a> {
    /// The ARN of the hub's own role.
    Role(&'a str),
    WebIdentity {
        issuer: &'a str,
        audience: &'a str,
        subject: &'a str,
    },
}

pub fn role_documents(
    region: &str,
    account: &str,
    role: &str,
    trusted: Trusted<'_>,
) -> anyhow::Result<Value> {
    let partition = postern_cloud::aws_partition(region);
    let files = Module::edge().files;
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
        Trusted::WebIdentity {
            issuer,
            audience,
            subject,
        } => {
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
