//! The `egress` section.

use postern_policy::{HostPattern, MAX_RULES, Mode, NameError, Protocol, Rule, Target, presets};
use postern_talos::yaml::{Error, Node, Value};

use super::{list, range};
use crate::{Cluster, EgressSection};

pub fn read(section: Option<&Node>, cluster: &Cluster) -> Result<EgressSection, Error> {
    let empty = Node {
        value: Value::Map(Vec::new()),
        line: 0,
    };
    let section =
        section
            .unwrap_or(&empty)
            .only_keys(&["mode", "presets", "talosPreset", "allow"])?;

    let mut names = Vec::new();
    if section.get("talosPreset").map_or(Ok(true), Node::boolean)? && cluster.talos.is_some() {
        names.push(presets::TALOS.to_owned());
    }
    let known: Vec<_> = presets::all()
        .iter()
        .map(|preset| (preset.name.as_str(), preset))
        .collect();
    for node in list(section, "presets") {
        let preset = node.choice(&known)?;
        preset
            .rules(cluster.preset_context())
            .map_err(|cause| node.error(cause.to_string()))?;
        if !names.contains(&preset.name) {
            names.push(preset.name.clone());
        }
    }

    let allow = list(section, "allow");
    if let Some(over) = allow.get(MAX_RULES) {
        return Err(over.error("this rule is over the limit of 50,000 in a cluster"));
    }
    Ok(EgressSection {
        mode: section
            .get("mode")
            .map_or(Ok(Mode::Enforce), |node| node.choice(&Mode::NAMES))?,
        presets: names,
        allow: allow.iter().map(rule).collect::<Result<_, _>>()?,
    })
}

/// Refuses rules for the ranges of pods and services. This must come after the patches, which can move those ranges.
pub fn check_ranges(section: Option<&Node>, cluster: &Cluster) -> Result<(), Error> {
    for (node, rule) in section
        .iter()
        .flat_map(|section| list(section, "allow"))
        .zip(&cluster.egress.allow)
    {
        if let Target::Cidr(range) = rule.target {
            cluster
                .check_range(range)
                .map_err(|why| node.error(format!("this rule can never work: {why}")))?;
        }
    }
    Ok(())
}

fn rule(node: &Node) -> Result<Rule, Error> {
    if let Ok(text) = node.text() {
        return Err(node.error(format!(
            "a rule has keys; write {}",
            rule_for(text).unwrap_or("{host: NAME}".into())
        )));
    }
    node.only_keys(&["host", "cidr", "ports", "protocol", "publicSuffix"])?;
    let target = match (node.get("host"), node.get("cidr")) {
        (Some(at), None) => Target::Host(host(
            at,
            node.get("publicSuffix").map_or(Ok(false), Node::boolean)?,
        )?),
        (None, Some(at)) => Target::Cidr(range(at)?),
        _ => return Err(node.error("a rule has either `host` or `cidr`")),
    };
    let protocol = node
        .get("protocol")
        .map(|node| node.choice(&Protocol::NAMES))
        .transpose()?;
    if let Some(empty) = node
        .get("ports")
        .filter(|ports| ports.items().is_empty() && protocol != Some(Protocol::Icmp))
    {
        return Err(empty.error("`ports` is empty; list some, or leave it out for 443"));
    }
    let ports = list(node, "ports")
        .iter()
        .map(|node| node.parse("a port"))
        .collect::<Result<_, _>>()?;
    Rule::new(target, ports, protocol).map_err(|cause| node.error(cause.to_string()))
}

fn host(node: &Node, public_suffix_is_meant: bool) -> Result<HostPattern, Error> {
    let text = node.text()?;
    let pattern: HostPattern = text.parse().map_err(|cause: NameError| {
        let advice = rule_for(text)
            .map(|rule| format!("; write {rule}"))
            .unwrap_or_default();
        node.error(format!("{text:?} is not a host: {cause}{advice}"))
    })?;
    match pattern.public_suffix() {
        Some(suffix) if !public_suffix_is_meant => Err(node.error(format!(
            "anyone can get a name under {suffix:?}, so {text:?} would let a stranger's server in; \
             name the hosts, or add `publicSuffix: true` to the rule"
        ))),
        _ => Ok(pattern),
    }
}

/// The rule that someone probably wants who wrote a URL, `host:port` or an address.
fn rule_for(text: &str) -> Option<String> {
    Rule::for_destination(text, None)
        .ok()
        .map(|rule| rule.to_yaml())
}
