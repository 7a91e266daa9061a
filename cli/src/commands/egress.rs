//! `egress`.

use std::path::PathBuf;

use anyhow::Context;
use clap::{Args, Subcommand};
use postern_os::clock::now;
use postern_os::text::time;
use postern_policy::presets::{self, Preset};
use postern_policy::{Egress, Policy, Protocol, Sender, USUAL_TUNNEL_RANGE, explain_typed};
use postern_proto::v1::{
    AllowForAWhileRequest, ClusterName, SuggestRulesReply, SuggestRulesRequest, TemporaryRule,
};

use super::seconds;
use crate::failure::{Failure, Outcome};
use crate::output::{Format, lines, note};
use crate::{Global, files};

#[derive(Subcommand)]
pub enum Command {
    /// Test a destination against the policy, and show the rule that allows it or would. Exits with 1 if it is denied
    Explain(Explain),
    /// Suggest presets, images and rules that would allow the denied traffic in the flow log, as YAML for the cluster file
    Suggest {
        /// The name of the cluster
        #[arg(long)]
        cluster: String,
        /// How far back to look in the flow log, such as 2h or 7d
        #[arg(long, value_name = "TIME", default_value = "7d", value_parser = seconds)]
        since: u64,
    },
    /// Allow a destination for a limited time
    Allow {
        /// The name of the cluster
        #[arg(long)]
        cluster: String,
        /// A host name, a wildcard pattern, an IP address or a CIDR range, with an optional :PORT
        destination: String,
        /// Why the rule is needed, for the audit trail. An operator must give it
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
        /// How long the rule lasts: up to 1d for an operator, and 30d for an admin; 0s removes the rule now
        #[arg(long = "for", value_name = "TIME", value_parser = seconds)]
        seconds: u64,
        /// The protocol to allow: tls, tcp, udp or icmp [default: tls for a host name on port 443, otherwise tcp]
        #[arg(long)]
        protocol: Option<Protocol>,
    },
    /// List the presets (built-in sets of rules), with the hosts that each allows and its risk
    Presets,
}

#[derive(Args)]
pub struct Explain {
    /// Test against this cluster's current policy on the hub
    #[arg(long, required_unless_present = "file", conflicts_with = "file")]
    cluster: Option<String>,
    /// Test against the policy in this cluster file, without contacting a hub
    #[arg(short, long)]
    file: Option<PathBuf>,
    /// A host name, an IP address or a URL, with an optional :PORT; or image://REGISTRY/REPOSITORY
    destination: String,
    /// Test it as from a node of this pool
    #[arg(long)]
    pool: Option<String>,
    /// Test it as from a pod of this namespace, or with NAMESPACE/NAME, from a pod with that service account
    #[arg(long)]
    namespace: Option<String>,
    /// The protocol to test: tls, tcp, udp or icmp [default: from the URL, or tls on port 443 or under a tls
    /// rule, or tcp]
    #[arg(long)]
    protocol: Option<Protocol>,
}

impl Command {
    pub async fn run(self, global: &Global) -> Outcome {
        match self {
            Self::Explain(explain) => explain.run(global).await,
            Self::Suggest { cluster, since } => {
                let request = SuggestRulesRequest {
                    cluster,
                    since_seconds: since,
                };
                let suggestion = global
                    .hub()
                    .await?
                    .suggest_rules(request)
                    .await?
                    .into_inner();
                if suggestion == SuggestRulesReply::default() && global.output == Format::Text {
                    note(
                        "The cluster file already allows all that the log shows, and that a rule can allow.",
                    );
                    return Ok(());
                }
                global.show(&suggestion, || as_yaml(&suggestion))
            }
            Self::Allow {
                cluster,
                destination,
                reason,
                seconds,
                protocol,
            } => {
                let request = AllowForAWhileRequest {
                    cluster,
                    reason: reason.unwrap_or_default(),
                    destination,
                    protocol: protocol.map(|p| p.to_string()),
                    seconds,
                };
                let rule = global
                    .hub()
                    .await?
                    .allow_for_a_while(request)
                    .await?
                    .into_inner();
                let until = if seconds == 0 {
                    "has ended".into()
                } else {
                    format!("is allowed until {}", time(rule.expires_at))
                };
                global.show(&rule, || lines([format!("{} {until}", rule.rule)]))
            }
            Self::Presets => global.show(presets::all(), || {
                presets::all()
                    .iter()
                    .map(describe)
                    .collect::<Vec<_>>()
                    .join("\n")
            }),
        }
    }
}

impl Explain {
    async fn run(self, global: &Global) -> Outcome {
        let invalid = |cause| {
            Failure::Invalid(format!(
                "{:?} is not a destination: {cause}",
                self.destination
            ))
        };
        // Parse the destination first, so that a typing mistake is reported even if no hub answers.
        let from = Sender {
            pool: self.pool.clone(),
            namespace: self
                .namespace
                .as_ref()
                .and_then(|it| it.split('/').next())
                .map(Into::into),
            service_account: self.namespace.clone().filter(|it| it.contains('/')),
        };
        let explain = |egress| {
            explain_typed(
                &Policy::new(egress, now()),
                &self.destination,
                self.protocol,
                &from,
                time,
            )
            .map_err(invalid)
        };
        explain(Egress::default())?;
        let egress = match &self.file {
            Some(file) => Egress {
                off_limits: vec![USUAL_TUNNEL_RANGE],
                ..files::cluster(file)?.policy()
            },
            None => {
                let name = ClusterName {
                    name: self.cluster.clone().unwrap_or_default(),
                };
                let json = global
                    .hub()
                    .await?
                    .get_policy(name)
                    .await?
                    .into_inner()
                    .egress;
                serde_json::from_str(&json)
                    .context("cannot read the hub's policy; upgrade this CLI")?
            }
        };
        let (judged, explanation) = explain(egress)?;
        let key = if explanation.image.is_some() {
            "images"
        } else {
            "allow"
        };
        global.show(&explanation, || {
            let first = format!("{}: {}", explanation.verdict, explanation.reason);
            let observed = explanation
                .observed
                .then(|| "`mode: observe` lets it through for now, and logs it.".into());
            let advice = explanation.suggestion.iter().flat_map(|rule| {
                [
                    format!("This under egress.{key} would allow it:"),
                    format!("  - {rule}"),
                ]
            });
            let judged = format!("Judged as {judged}.");
            lines(
                [first, judged]
                    .into_iter()
                    .chain(observed)
                    .chain(advice)
                    .chain(explanation.remark.map(Into::into)),
            )
        })?;
        if explanation.verdict == "allowed" {
            Ok(())
        } else {
            Err(Failure::No)
        }
    }
}

fn as_yaml(
    SuggestRulesReply {
        presets,
        rules,
        remarks,
        images,
    }: &SuggestRulesReply,
) -> String {
    let mut yaml: Vec<String> = remarks.iter().map(|remark| format!("# {remark}")).collect();
    if !presets.is_empty() || !rules.is_empty() || !images.is_empty() {
        yaml.push(
            "# Nodes asked for these, so read them before you add them to the cluster file.".into(),
        );
        yaml.push("egress:".into());
    }
    yaml.extend((!presets.is_empty()).then(|| format!("  presets: [{}]", presets.join(", "))));
    yaml.extend((!images.is_empty()).then(|| "  images:".into()));
    yaml.extend(images.iter().map(|image| format!("    - {image}")));
    yaml.extend((!rules.is_empty()).then(|| "  allow:".into()));
    lines(
        yaml.into_iter()
            .chain(rules.iter().map(|rule| format!("    - {rule}"))),
    )
}

pub fn describe_temporary(rule: &TemporaryRule) -> String {
    let by = rule.created_by.as_ref().map(|user| format!(", by {user}"));
    let because = rule.reason.as_ref().map(|reason| format!(": {reason}"));
    format!(
        "{} is allowed until {}{}{}",
        rule.rule,
        time(rule.expires_at),
        by.unwrap_or_default(),
        because.unwrap_or_default()
    )
}

fn describe(preset: &Preset) -> String {
    let head = [
        format!("{}: {}", preset.name, preset.purpose),
        format!("  Risk: {}.", preset.risk),
    ];
    lines(
        head.into_iter()
            .chain(preset.entries.iter().map(|entry| format!("  - {entry}")))
            .chain(
                preset
                    .images
                    .iter()
                    .map(|image| format!("  - the image {image}")),
            ),
    )
}
