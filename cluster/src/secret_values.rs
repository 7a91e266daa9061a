//! `${secret:NAME}` in patches and manifests.
//!
//! A value is filled into a parsed config, after every patch. So it is always a string, whatever it holds, and no patch
//! can read it, compare it or move it.

use std::collections::BTreeMap;

use postern_talos::yaml::{self, Node, Value};
use secrecy::{ExposeSecret, SecretString};

use crate::{Cluster, NamedNode, Pool, Role, check_name};

pub(crate) const OPENING: &str = "${secret:";
/// Another program may shorten or escape what it quotes, so any piece of a secret of this length is hidden.
const SHORTEST_PIECE: usize = 4;
/// In characters. The rest is left out.
const LONGEST_QUOTE: usize = 2000;

#[derive(Clone, Default)]
pub struct SecretValues(BTreeMap<String, SecretValue>);

#[derive(Clone)]
pub struct SecretValue {
    pub value: SecretString,
    /// It changes with the value, and tells nothing of it.
    pub version: String,
}

/// Gives the value of the secret with this name.
type LookUp<'a> = dyn FnMut(&str) -> Result<String, String> + 'a;

impl Cluster {
    /// The names of the secrets that go into machine configs.
    pub fn config_secrets(&self) -> impl Iterator<Item = &str> {
        self.talos
            .iter()
            .flat_map(|talos| &talos.secrets)
            .flatten()
            .map(String::as_str)
    }

    /// Whether a machine's patches or manifests have a reference to this secret, letter for letter.
    pub(crate) fn names_secret(&self, pool: &Pool, node: Option<&NamedNode>, name: &str) -> bool {
        let reference = format!("{OPENING}{name}}}");
        self.talos.iter().any(|talos| {
            let manifests = talos
                .manifests
                .iter()
                .filter(|_| pool.role == Role::ControlPlane);
            manifests
                .chain(&talos.patches)
                .chain(&pool.patches)
                .chain(node.iter().flat_map(|node| &node.patches))
                .any(|file| file.text.contains(&reference))
        })
    }

    /// Fills `values` into a config. A file that an earlier release stored has `${secret:` as plain text.
    pub(crate) fn fill_secrets(
        &self,
        config: &mut [Node],
        values: &SecretValues,
    ) -> Result<(), String> {
        if self
            .talos
            .as_ref()
            .is_none_or(|talos| talos.secrets.is_none())
        {
            return Ok(());
        }
        fill(config, &mut |name| {
            let secret = values
                .0
                .get(name)
                .ok_or_else(|| format!("the secret {name} is not set"))?;
            Ok(secret.value.expose_secret().into())
        })
    }
}

impl SecretValues {
    /// Values to try a config with. Each also passes for base64, and for a key.
    pub fn stand_in(cluster: &Cluster) -> Self {
        let secret = SecretValue {
            value: format!("{}=", "A".repeat(43)).into(),
            version: String::new(),
        };
        cluster
            .config_secrets()
            .map(|name| (name.into(), secret.clone()))
            .collect()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub(crate) fn versions_of(&self, is_named: impl Fn(&str) -> bool) -> Vec<&str> {
        self.0
            .iter()
            .filter(|(name, _)| is_named(name))
            .map(|(_, secret)| secret.version.as_str())
            .collect()
    }

    /// Another program's words, with `(hidden)` for each part that may come from one of the secrets.
    pub fn hide_in(&self, text: &str) -> String {
        let characters: Vec<char> = text.chars().take(LONGEST_QUOTE).collect();
        let mut is_secret = vec![false; characters.len()];
        for secret in self.0.values().map(|secret| secret.value.expose_secret()) {
            let length = secret.chars().count().clamp(1, SHORTEST_PIECE);
            for (start, piece) in characters.windows(length).enumerate() {
                if secret.contains(&String::from_iter(piece)) {
                    is_secret[start..start + length].fill(true);
                }
            }
        }
        let mut shown = String::new();
        for (place, character) in characters.into_iter().enumerate() {
            if !is_secret[place] {
                shown.push(character);
            } else if place == 0 || !is_secret[place - 1] {
                shown += "(hidden)";
            }
        }
        shown
    }
}

impl FromIterator<(String, SecretValue)> for SecretValues {
    fn from_iter<T: IntoIterator<Item = (String, SecretValue)>>(all: T) -> Self {
        Self(all.into_iter().collect())
    }
}

/// Replaces each reference in a config's documents, and in the manifests that those hold as text.
pub(crate) fn fill(config: &mut [Node], look_up: &mut LookUp<'_>) -> Result<(), String> {
    for document in config {
        let manifests: &[&str] = match document.text_at("kind") {
            None => &["cluster", "inlineManifests", "contents"],
            Some("KubeInlineManifestConfig") => &["manifest"],
            Some(_) => &[],
        };
        fill_node(document, Some(manifests), look_up)?;
    }
    Ok(())
}

/// `to_manifest` has the keys that lead from `node` to the text of a manifest, if any do.
fn fill_node(
    node: &mut Node,
    to_manifest: Option<&[&str]>,
    look_up: &mut LookUp<'_>,
) -> Result<(), String> {
    match &mut node.value {
        Value::Scalar { text, .. } if !text.contains(OPENING) => {}
        Value::Scalar { text, quoted } => {
            *text = match to_manifest {
                Some([]) => fill_manifest(text, look_up)?,
                _ => fill_text(text, look_up)?,
            };
            *quoted = true;
        }
        Value::List(items) => {
            for item in items {
                fill_node(item, to_manifest, look_up)?;
            }
        }
        Value::Map(entries) => {
            for entry in entries {
                if entry.key.contains(OPENING) {
                    return Err(format!(
                        "a secret can only be a value, and {:?} is a key",
                        entry.key
                    ));
                }
                let rest = match to_manifest {
                    Some([key, rest @ ..]) if *key == entry.key => Some(rest),
                    _ => None,
                };
                fill_node(&mut entry.node, rest, look_up)?;
            }
        }
    }
    Ok(())
}

fn fill_manifest(text: &str, look_up: &mut LookUp<'_>) -> Result<String, String> {
    let mut objects = yaml::parse_manifest(text)
        .map_err(|fault| format!("in a manifest that names a secret, {fault}"))?;
    for object in &mut objects {
        fill_node(object, None, look_up)?;
    }
    Ok(yaml::emit(&objects))
}

fn fill_text(mut rest: &str, look_up: &mut LookUp<'_>) -> Result<String, String> {
    let mut filled = String::new();
    while let Some((before, after)) = rest.split_once(OPENING) {
        if let Some(before) = before.strip_suffix('$') {
            filled += &format!("{before}{OPENING}");
            rest = after;
            continue;
        }
        let reference = after
            .split_once('}')
            .filter(|(name, _)| check_name(name).is_ok());
        let (name, after) = reference.ok_or(
            "`${secret:` must be followed by a name of a-z, 0-9 and hyphens, and `}`; write `$${secret:` for that text itself",
        )?;
        filled += before;
        filled += &look_up(name)?;
        rest = after;
    }
    Ok(filled + rest)
}

#[cfg(test)]
mod tests {
    use postern_talos::Secrets;

    use super::*;
    use crate::{Included, Inputs, read_with};

    const HOSTILE: &str = "007\n  token: \"x\" #${secret:b}\n---\n*é";
    const MANIFEST: &str = "# ${secret:in-a-comment}
{apiVersion: v1, kind: Secret, metadata: {name: s}, stringData: {a: '${secret:b}', b: '$${secret:text}'}}";

    fn cluster(patch: &str) -> Result<Cluster, yaml::Error> {
        cluster_with(patch, MANIFEST)
    }

    fn cluster_with(patch: &str, manifest: &str) -> Result<Cluster, yaml::Error> {
        let file = format!(
            "{{name: c, talos: v1.12.6, kubernetes: v1.34.3, endpoint: 'https://10.0.0.1', manifests: [m.yaml],
              network: {{nodes: [10.0.0.0/16]}},
              pools: [{{name: c, role: controlplane}}, {{name: w, role: worker, patches: [{patch}]}}]}}"
        );
        read_with(&file, &mut |name| {
            Ok(vec![Included {
                name: name.into(),
                text: manifest.into(),
            }])
        })
    }

    fn values(a: &str, b: &str) -> SecretValues {
        let secret = |text: &str| SecretValue {
            value: text.into(),
            version: text.into(),
        };
        [("a".into(), secret(a)), ("b".into(), secret(b))]
            .into_iter()
            .collect()
    }

    #[test]
    fn a_value_stays_one_string_in_a_patch_and_in_a_manifest() {
        let cluster = cluster(
            "{machine: {env: {A: '${secret:a}', URL: 'https://me:${secret:a}@${secret:a}'}}}",
        )
        .unwrap();
        assert_eq!(Vec::from_iter(cluster.config_secrets()), ["a", "b"]);
        for value in [HOSTILE, "007", "null"] {
            let [control, worker] = [0, 1].map(|pool| {
                let config = cluster.trial_config(
                    &cluster.pools[pool],
                    None,
                    &Secrets::stand_in(),
                    &values(value, value),
                );
                yaml::parse(config.unwrap().expose_secret())
                    .unwrap()
                    .remove(0)
            });
            assert_eq!(worker.text_at("machine.env.A"), Some(value));
            assert_eq!(
                worker.text_at("machine.env.URL").unwrap(),
                format!("https://me:{value}@{value}")
            );
            let manifest =
                control.at("cluster.inlineManifests").unwrap().items()[0].text_at("contents");
            let object = yaml::parse_one(manifest.unwrap()).unwrap();
            let filled = &object.at("stringData.a").unwrap().value;
            assert!(matches!(filled, Value::Scalar { text, quoted: true } if text == value));
            assert_eq!(object.text_at("stringData.b"), Some("${secret:text}"));
        }
    }

    #[test]
    fn a_new_value_changes_only_the_configs_that_hold_it() {
        let cluster = cluster("{machine: {env: {A: '${secret:a}'}}}").unwrap();
        let changed = |values: SecretValues| {
            let [old, new] = [self::values("1", "1"), values].map(|it| Inputs::new(&cluster, &it));
            ["c", "w"].map(|pool| old.of(pool, "") != new.of(pool, ""))
        };
        assert_eq!(changed(values("2", "1")), [false, true]);
        assert_eq!(changed(values("1", "2")), [true, false]);
    }

    #[test]
    fn a_reference_that_is_a_key_or_has_no_name_is_refused() {
        for (map, why) in [
            ("{'${secret:a}': b}", "can only be a value"),
            ("{A: '${secret:A B}'}", "must be followed by a name"),
            ("{A: '${secret:a'}", "must be followed by a name"),
        ] {
            let fault = cluster(&format!("{{machine: {{env: {map}}}}}")).unwrap_err();
            assert!(fault.message.contains(why), "{fault}");
        }
    }

    #[test]
    fn a_reference_that_escapes_hide_is_refused() {
        for reference in [
            r"${secret:a} \x24{secret:b}",
            "${secret:\\\n  b}",
            r"${secret:\x62}",
        ] {
            let manifest = format!(
                "{{apiVersion: v1, kind: Secret, metadata: {{name: s}}, stringData: {{a: \"{reference}\"}}}}"
            );
            let fault = cluster_with("", &manifest).unwrap_err();
            assert!(
                fault.message.contains("write `${secret:b}` on one line"),
                "{fault}"
            );
        }
    }

    #[test]
    fn a_quote_is_hidden_also_when_it_is_shortened_or_escaped() {
        let values = values("hunter2\nswordfish", "é1");
        assert_eq!(
            values.hide_in(r#"bad `hunter...`, "hunter2\nswordfish" or é1"#),
            r#"bad `(hidden)...`, "(hidden)\n(hidden)" or (hidden)"#
        );
    }
}
