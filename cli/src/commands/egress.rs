//! `egress`.

use std::path::PathBuf;

use anyhow::Context;
use clap::{Args, Subcommand};
use postern_os::clock::now;
use postern_os::text::time;
use postern_policy::presets::{self, Preset};
use postern_policy::{Attempt, Egress, Policy, Protocol, USUAL_TUNNEL_RANGE, explain};
use postern_proto::v1::{AllowForAWhileRequest, ClusterName, SuggestRulesReply, SuggestRulesRequest};

use super::seconds;
use crate::failure::{Failure, Outcome};
use crate::output::{Format, lines, note};
use crate::{Global, files};

#[derive(Subcommand)]
pub enum Command {
    /// Say which rule allows a destination, or why none does and what rule would. Exits 1 if it is denied
    Explain(Explain),
    /// Print the presets and rules that would allow what the log shows, as YAML to paste
    Suggest {
        /// The cluster's name
        #[arg(long)]
        cluster: String,
        /// How far back to look
        #[arg(long, value_name = "TIME", default_value = "7d", value_parser = seconds)]
        since: u64,
    },
    /// Add a rule that ends by itself
    Allow {
        /// The cluster's name
        #[arg(long)]
        cluster: String,
        /// A host, a pattern, an address or a range, with an optional :PORT
        destination: String,
        /// How long it lasts, up to 30d; 0s ends it now
        #[arg(long = "for", value_name = "TIME", value_parser = seconds)]
        seconds: u64,
        /// tls, tcp, udp or icmp [default: tls for a host on port 443, else tcp]
        #[arg(long)]
        protocol: Option<Protocol>,
    },
    /// List the presets, each with its hosts and its risk
    Presets,
}

#[derive(Args)]
pub struct Explain {
    /// Ask the hub about this cluster
    #[arg(long, required_unless_present = "file", conflicts_with = "file")]
    cluster: Option<String>,
    /// Or read this cluster file, with no hub
    #[arg(short, long)]
    file: Option<PathBuf>,
    /// A host, an address or a URL, with an optional :PORT
    destination: String,
    /// tls, tcp, udp or icmp [default: the URL's; else tls on port 443 or where a rule needs it, and otherwise tcp]
    #[arg(long)]
    protocol: Option<Protocol>,
}

impl Command {
    pub async fn run(self, global: &Global) -> Outcome {
        match self {
            Self::Explain(explain) => explain.run(global).await,
            Self::Suggest { cluster, since } => {
                let request = SuggestRulesRequest { cluster, since_seconds: since };
                let suggestion = global.hub().await?.suggest_rules(request).await?.into_inner();
                if suggestion == SuggestRulesReply::default() && global.output == Format::Text {
                    note("The cluster file already allows all that the log shows, and that a rule can allow.");
                    return Ok(());
                }
                global.show(&suggestion, || as_yaml(&suggestion))
            }
            Self::Allow { cluster, destination, seconds, protocol } => {
                let request =
                    AllowForAWhileRequest { cluster, destination, protocol: protocol.map(|p| p.to_string()), seconds };
                let rule = global.hub().await?.allow_for_a_while(request).await?.into_inner();
                let until = if seconds == 0 {
                    "has ended".into()
                } else {
                    format!("is allowed until {}", time(rule.expires_at))
                };
                global.show(&rule, || lines([format!("{} {until}", rule.rule)]))
            }
            Self::Presets => {
                global.show(presets::all(), || presets::all().iter().map(describe).collect::<Vec<_>>().join("\n"))
            }
        }
    }
}

impl Explain {
    async fn run(self, global: &Global) -> Outcome {
        let invalid = |cause| Failure::Invalid(format!("{:?} is not a destination: {cause}", self.destination));
        // Before the hub is asked, so that a mistake shows with no hub.
        Attempt::parse(&self.destination, self.protocol).map_err(invalid)?;
        let egress = match &self.file {
            Some(file) => Egress { off_limits: vec![USUAL_TUNNEL_RANGE], ..files::cluster(file)?.policy() },
            None => {
                let name = ClusterName { name: self.cluster.clone().unwrap_or_default() };
                let json = global.hub().await?.get_policy(name).await?.into_inner().egress;
                serde_json::from_str(&json).context("cannot read the hub's policy; upgrade this CLI")?
            }
        };
        let policy = Policy::new(egress, now());
        let attempt = Attempt::parse_for(&policy, &self.destination, self.protocol).map_err(invalid)?;
        let explanation = explain(&policy, &attempt, time);
        global.show(&explanation, || {
            let first = format!("{}: {}", explanation.verdict, explanation.reason);
            let observed = explanation.observed.then(|| "`mode: observe` lets it through for now, and logs it.".into());
            let advice = explanation
                .suggestion
                .iter()
                .flat_map(|rule| ["This under egress.allow would allow it:".into(), format!("  - {rule}")]);
            let judged = format!("Judged as {attempt}.");
            lines([first, judged].into_iter().chain(observed).chain(advice).chain(explanation.remark.map(Into::into)))
        })?;
        if explanation.verdict == "allowed" { Ok(()) } else { Err(Failure::No) }
    }
}

fn as_yaml(SuggestRulesReply { presets, rules, remarks }: &SuggestRulesReply) -> String {
    let mut yaml: Vec<String> = remarks.iter().map(|remark| format!("# {remark}")).collect();
    if !presets.is_empty() || !rules.is_empty() {
        yaml.push("# Nodes asked for these, so read them before you add them to the cluster file.".into());
        yaml.push("egress:".into());
    }
    yaml.extend((!presets.is_empty()).then(|| format!("  presets: [{}]", presets.join(", "))));
    yaml.extend((!rules.is_empty()).then(|| "  allow:".into()));
    lines(yaml.into_iter().chain(rules.iter().map(|rule| format!("    - {rule}"))))
}

fn describe(preset: &Preset) -> String {
    let head = [format!("{}: {}", preset.name, preset.purpose), format!("  Risk: {}.", preset.risk)];
    lines(head.into_iter().chain(preset.entries.iter().map(|entry| format!("  - {entry}"))))
}
