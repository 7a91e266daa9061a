//! The `egress` section.

use std::collections::BTreeSet;

use ipnet::Ipv4Net;
use postern_os::text::printable;
use postern_policy::{
    HostPattern, ImageRule, MAX_IMAGE_RULES, MAX_RULES, Mode, NameError, Protocol,
    RepositoryPattern, Rule, Scope, Sources, Target, presets, scope,
};
use postern_talos::yaml::{Error, Node, Value};

use super::{list, name, range};
use crate::{Cluster, EgressSection};

const LONGEST_DESCRIPTION: usize = 200;

pub fn read(section: Option<&Node>, cluster: &Cluster) -> Result<EgressSection, Error> {
    let empty = Node {
        value: Value::Map(Vec::new()),
        line: 0,
    };
    let section = section.unwrap_or(&empty).only_keys(&[
        "mode",
        "presets",
        "talosPreset",
        "images",
        "allow",
    ])?;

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
    let images = list(section, "images");
    if let Some(over) = images.get(MAX_IMAGE_RULES) {
        return Err(over.error("this entry is over the limit of 1,000 in `egress.images`"));
    }
    Ok(EgressSection {
        mode: section
            .get("mode")
            .map_or(Ok(Mode::Enforce), |node| node.choice(&Mode::NAMES))?,
        presets: names,
        allow: allow
            .iter()
            .map(|node| rule(node, cluster))
            .collect::<Result<_, _>>()?,
        images: Some(images.iter().map(image_rule).collect::<Result<_, _>>()?),
    })
}

/// Refuses rules for the ranges of pods and services. This must come after the patches, which can move those ranges.
pub fn check_ranges(section: Option<&Node>, cluster: &Cluster) -> Result<(), Error> {
    for (node, rule) in section
        .iter()
        .flat_map(|section| list(section, "allow"))
        .zip(&cluster.egress.allow)
    {
        if let Some(range) = rule.range() {
            cluster
                .check_range(range)
                .map_err(|why| node.error(format!("this rule can never work: {why}")))?;
        }
    }
    Ok(())
}

fn rule(node: &Node, cluster: &Cluster) -> Result<Rule, Error> {
    if let Ok(text) = node.text() {
        return Err(node.error(format!(
            "a rule has keys; write {}",
            rule_for(text).unwrap_or("{host: NAME}".into())
        )));
    }
    node.only_keys(&[
        "host",
        "cidr",
        "ports",
        "protocol",
        "publicSuffix",
        "from",
        "within",
        "description",
    ])?;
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
    if let (Target::Cidr(_), Some(within)) = (&target, node.get("within")) {
        return Err(within.error("`within` is for a host rule; a cidr rule has its own range"));
    }
    Ok(Rule {
        from: sources(node, cluster)?,
        within: node.get("within").map(private_range).transpose()?,
        description: node.get("description").map(description).transpose()?,
        ..Rule::new(target, ports, protocol).map_err(|cause| node.error(cause.to_string()))?
    })
}

fn image_rule(node: &Node) -> Result<ImageRule, Error> {
    let repository = |node: &Node| {
        let text = node.text()?;
        let fault = |cause| node.error(format!("{text:?} is not a repository: {cause}"));
        text.parse::<RepositoryPattern>()
            .map(ImageRule::new)
            .map_err(fault)
    };
    if node.text().is_ok() {
        return repository(node);
    }
    node.only_keys(&["repository", "login", "within", "description"])?;
    // The value is not quoted back, in case it is the password itself.
    let login = |node: &Node| {
        name(node).or(Err(node.error(
            "`login` is the name of a secret from `postern secrets set`, and not its value",
        )))
    };
    Ok(ImageRule {
        login: node.get("login").map(login).transpose()?,
        within: node.get("within").map(private_range).transpose()?,
        description: node.get("description").map(description).transpose()?,
        ..repository(node.required("repository")?)?
    })
}

/// An empty `from` or an empty list is refused, since it would open the rule to every source.
fn sources(rule: &Node, cluster: &Cluster) -> Result<Sources, Error> {
    let Some(from) = rule
        .entries()?
        .iter()
        .find(|entry| entry.key == "from")
        .map(|entry| &entry.node)
    else {
        return Ok(Sources::default());
    };
    if from.is_null() || from.entries().is_ok_and(<[_]>::is_empty) {
        return Err(from.error(
            "`from` is empty; give `pools`, `namespaces` or `serviceAccounts`, or leave it out",
        ));
    }
    from.only_keys(&["pools", "namespaces", "serviceAccounts"])?;
    if let Some(empty) = from
        .entries()?
        .iter()
        .find(|entry| list(from, &entry.key).is_empty())
    {
        return Err(empty.node.error(format!(
            "`{}` is empty; list some, or remove the rule",
            empty.key
        )));
    }
    let names = |key, check: &dyn Fn(&str) -> Result<(), String>| {
        let read = |node: &Node| {
            let text = node.text()?;
            check(text)
                .map(|()| text.to_owned())
                .map_err(|why| node.error(why))
        };
        list(from, key)
            .iter()
            .map(read)
            .collect::<Result<BTreeSet<_>, Error>>()
    };
    let sources = Sources {
        pools: names("pools", &|pool| cluster.pool_or_advice(pool).map(drop))?,
        namespaces: names("namespaces", &|text| {
            is_kubernetes_name(text)
                .then_some(())
                .ok_or_else(|| format!("{text:?} is not the name of a namespace"))
        })?,
        service_accounts: names("serviceAccounts", &|text| {
            let is_valid = text.split_once('/').is_some_and(|(namespace, name)| {
                is_kubernetes_name(namespace) && name.split('.').all(is_kubernetes_name)
            });
            is_valid
                .then_some(())
                .ok_or_else(|| format!("{text:?} is not a service account as NAMESPACE/NAME"))
        })?,
    };
    let is_elsewhere = |account: &&String| {
        account
            .split('/')
            .next()
            .is_some_and(|it| !sources.namespaces.contains(it))
    };
    match sources.service_accounts.iter().find(is_elsewhere).filter(|_| !sources.namespaces.is_empty()) {
        Some(account) => Err(from.error(format!(
            "a flow must match every key of `from`, and {account} is in none of these `namespaces`; write two rules"
        ))),
        None => Ok(sources),
    }
}

fn is_kubernetes_name(text: &str) -> bool {
    let is_plain = text
        .chars()
        .all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-');
    is_plain && (1..=253).contains(&text.len()) && !text.starts_with('-') && !text.ends_with('-')
}

fn private_range(node: &Node) -> Result<Ipv4Net, Error> {
    let range = range(node)?;
    match scope(range) {
        Scope::Private(_) => Ok(range),
        _ => Err(node.error(format!(
            "`within` is for a private range, and {range} is not one"
        ))),
    }
}

fn description(node: &Node) -> Result<String, Error> {
    let text = printable(node.text()?.trim());
    if text.chars().count() > LONGEST_DESCRIPTION {
        return Err(node.error("this description is over the limit of 200 characters"));
    }
    Ok(text)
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

#[cfg(test)]
mod tests {
    fn read(egress: &str) -> Result<crate::Cluster, String> {
        crate::read(&format!(
            "{{name: c, pools: [{{name: gpu, role: host}}], egress: {{{egress}}}}}"
        ))
        .map_err(|fault| fault.message)
    }

    #[test]
    fn a_rule_that_allows_less_is_never_shown_to_a_gateway_as_a_plain_one() {
        let rules = "allow: [{host: a.example.com, from: {namespaces: billing, pools: [gpu]}, description: Cards},
                             {host: db.example.com, ports: [5432], within: 10.50.0.0/24}]";
        let policy = read(rules).unwrap().policy();
        assert_eq!(policy.rules, []);
        assert_eq!(
            Vec::from_iter(policy.scoped_rules.iter().map(ToString::to_string)),
            [
                "{host: a.example.com, from: {pools: [gpu], namespaces: [billing]}} (Cards)",
                "{host: db.example.com, ports: [5432], within: 10.50.0.0/24}"
            ]
        );
    }

    #[test]
    fn a_source_or_an_image_that_cannot_be_meant_is_refused() {
        for (egress, refusal) in [
            ("allow: [{host: a.example, from: }]", "`from` is empty"),
            ("allow: [{host: a.example, from: {}}]", "`from` is empty"),
            (
                "allow: [{host: a.example, from: {namespaces: []}}]",
                "`namespaces` is empty",
            ),
            (
                "allow: [{host: a.example, from: {pools: [gpu], namespaces: }}]",
                "`namespaces` is empty",
            ),
            (
                "allow: [{host: a.example, from: {namespace: [a]}}]",
                "did you mean `namespaces`",
            ),
            (
                "allow: [{host: a.example, from: {pools: [gpus]}}]",
                "did you mean `gpu`",
            ),
            (
                "allow: [{host: a.example, from: {serviceAccounts: [a]}}]",
                "NAMESPACE/NAME",
            ),
            (
                "allow: [{host: a.example, from: {namespaces: [b], serviceAccounts: [a/a]}}]",
                "write two rules",
            ),
            (
                "allow: [{host: a.example, within: 0.0.0.0/0}]",
                "a private range",
            ),
            (
                "allow: [{cidr: 10.0.0.0/8, within: 10.0.0.0/8}]",
                "for a host rule",
            ),
            ("images: [quay.io]", "write quay.io/**"),
            (
                "images: [{repository: quay.io/a, login: 'me:hunter2'}]",
                "the name of a secret",
            ),
        ] {
            let found = read(egress).unwrap_err();
            assert!(
                found.contains(refusal) && !found.contains("hunter2"),
                "{egress}: {found}"
            );
        }
    }
}
