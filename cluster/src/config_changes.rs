//! How a new file changes the machine configs, field by field, with whatever may be a secret hidden.

use std::collections::HashSet;

use postern_talos::Secrets;
use postern_talos::config::Shape;
use postern_talos::yaml::{self, Node, Value};

use crate::left_behind::title;
use crate::{Cluster, NamedNode, Pool};

/// Nothing is shown under a key that contains one of `SECRET_PARTS`, or that is one of `SECRET_KEYS`.
const SECRET_PARTS: [&str; 9] = [
    "auth",
    "content",
    "credential",
    "header",
    "key",
    "passphrase",
    "password",
    "secret",
    "token",
];
const SECRET_KEYS: [&str; 4] = ["env", "environment", "pods", "extrakernelargs"];
/// The keys that tell the items of a list apart, where the items have one.
const ITEM_NAMES: [&str; 4] = ["name", "interface", "mountPath", "path"];

#[derive(PartialEq, Eq, Hash)]
struct Field {
    path: String,
    shown: String,
    /// The real value, which is compared even when it is hidden.
    value: String,
}

impl Cluster {
    /// A line for each field that goes (`-`), comes (`+`) or changes unseen (`~`), in the configs that both files have.
    ///
    /// Unless `shows_old_patches`, every value that came from one of the old file's patches is hidden.
    pub fn config_changes_from(
        &self,
        old: &Self,
        shape: Option<Shape>,
        shows_old_patches: bool,
    ) -> Vec<String> {
        let mut lines = Vec::new();
        let mut of_pool = Vec::new();
        for (pool, node) in self.machines() {
            let Some(old_pool) = old.pool(&pool.name) else {
                continue;
            };
            let old_node = node.and_then(|node| old_pool.node(&node.name));
            if node.is_some() && old_node.is_none() {
                continue;
            }
            let old_fields = old.fields(old_pool, old_node, shape);
            let public = (!shows_old_patches).then(|| {
                let unpatched = old.example_base(old_pool, old_node, &Secrets::stand_in(), shape);
                fields_of(unpatched.unwrap_or_default())
            });
            let mut changes = changes(
                &old_fields,
                &self.fields(pool, node, shape),
                public.as_deref(),
            );
            match node {
                None => of_pool.clone_from(&changes),
                Some(_) => changes.retain(|change| !of_pool.contains(change)),
            }
            lines.extend(
                changes
                    .iter()
                    .map(|(sign, shown)| format!("{sign} {}: {shown}", pool.title(node))),
            );
        }
        lines
    }

    fn fields(&self, pool: &Pool, node: Option<&NamedNode>, shape: Option<Shape>) -> Vec<Field> {
        let documents = self.example_documents(pool, node, &Secrets::stand_in(), shape);
        fields_of(documents.unwrap_or_default())
    }
}

fn fields_of(documents: Vec<Node>) -> Vec<Field> {
    let mut fields = Vec::new();
    for document in documents {
        let id: Vec<&str> = ["kind", "name"]
            .into_iter()
            .filter_map(|key| document.text_at(key))
            .collect();
        flatten(&document, &id.join("/"), false, &mut fields);
    }
    fields
}

/// With `public`, the value of any other old field is hidden.
fn changes(old: &[Field], new: &[Field], public: Option<&[Field]>) -> Vec<(char, String)> {
    fn only_in<'a>(these: &'a [Field], those: &[Field]) -> Vec<&'a Field> {
        let those: HashSet<&Field> = those.iter().collect();
        these
            .iter()
            .filter(|field| !those.contains(field))
            .collect()
    }
    let gone = only_in(old, new);
    let come = only_in(new, old);
    let all_gone: HashSet<_> = gone.iter().map(|field| &field.shown).collect();
    let all_come: HashSet<_> = come.iter().map(|field| &field.shown).collect();
    let public: Option<HashSet<&Field>> = public.map(|fields| fields.iter().collect());
    let old_line = |field: &&Field| match &public {
        Some(public) if !public.contains(field) => ('-', format!("{}: (hidden)", field.path)),
        _ => ('-', field.shown.clone()),
    };
    let new_line = |field: &&Field| {
        let sign = if all_gone.contains(&field.shown) {
            '~'
        } else {
            '+'
        };
        (sign, field.shown.clone())
    };
    let gone = gone.iter().filter(|field| !all_come.contains(&field.shown));
    gone.map(old_line)
        .chain(come.iter().map(new_line))
        .collect()
}

fn flatten(node: &Node, path: &str, is_secret: bool, fields: &mut Vec<Field>) {
    match &node.value {
        Value::Map(entries) => {
            for entry in entries {
                let key = entry.key.to_lowercase();
                let is_secret = is_secret
                    || SECRET_KEYS.contains(&key.as_str())
                    || SECRET_PARTS.iter().any(|part| key.contains(part));
                flatten(
                    &entry.node,
                    format!("{path}.{}", entry.key).trim_start_matches('.'),
                    is_secret,
                    fields,
                );
            }
        }
        Value::List(items) => {
            for (index, item) in items.iter().enumerate() {
                let path = match (
                    &item.value,
                    ITEM_NAMES.iter().find_map(|key| item.text_at(key)),
                ) {
                    (Value::Scalar { .. }, _) => path.into(),
                    (_, Some(name)) if !is_secret => format!("{path}[{name}]"),
                    _ => format!("{path}[{index}]"),
                };
                flatten(item, &path, is_secret, fields);
            }
        }
        Value::Scalar { text, .. }
            if path.starts_with("cluster.inlineManifests[") && path.ends_with("].contents") =>
        {
            for object in yaml::parse_manifest(text).unwrap_or_default() {
                let shown = format!("{}: {}", path.trim_end_matches(".contents"), title(&object));
                fields.push(Field {
                    path: path.into(),
                    shown,
                    value: yaml::emit(&[object]),
                });
            }
        }
        Value::Scalar { text, .. } => {
            // A URL can hold a password or a key, and several lines are some file.
            let is_secret = is_secret
                || text.contains('\n')
                || (text.contains("://") && text.contains(['@', '?']));
            let shown = format!("{path}: {}", if is_secret { "(hidden)" } else { text });
            fields.push(Field {
                path: path.into(),
                shown,
                value: text.clone(),
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::{Included, read_with};

    fn changes(old: [&str; 2], new: [&str; 2]) -> Vec<String> {
        let cluster = |[patch, manifest]: [&str; 2]| {
            let file = format!(
                "{{name: c, talos: v1.12.6, kubernetes: v1.34.3, endpoint: 'https://10.0.0.1', manifests: [m.yaml],
                  network: {{nodes: [10.0.0.0/16]}}, patches: [{patch}],
                  pools: [{{name: p, role: controlplane, nodes: [{{name: one}}]}}]}}"
            );
            read_with(&file, &mut |name| {
                Ok(vec![Included {
                    name: name.into(),
                    text: manifest.into(),
                }])
            })
            .unwrap()
        };
        cluster(new).config_changes_from(&cluster(old), None, true)
    }

    const SECRET: &str = "{apiVersion: v1, kind: Secret, metadata: {name: s, namespace: n}, stringData: {a: hunter2}}";

    #[test]
    fn a_change_is_shown_once_by_its_field_and_a_manifest_by_its_object() {
        let old = "{machine: {sysctls: {a: '1'}}}";
        let new = "{machine: {sysctls: {a: '2'}}}";
        assert_eq!(
            changes([old, SECRET], [new, &SECRET.replace("hunter2", "hunter3")]),
            [
                "- pool p: machine.sysctls.a: 1",
                "+ pool p: machine.sysctls.a: 2",
                "~ pool p: cluster.inlineManifests[m]: Secret n/s"
            ]
        );
        assert_eq!(changes([old, SECRET], [old, SECRET]), [""; 0]);
    }

    #[test]
    fn a_secret_is_hidden_wherever_talos_takes_one() {
        for patch in [
            "{machine: {registries: {config: {r.example: {auth: {password: hunter2}}}}}}",
            "{machine: {env: {https_proxy: hunter2}}}",
            "{machine: {files: [{path: /var/a, content: hunter2}]}}",
            "{machine: {network: {interfaces: [{interface: wg0, wireguard: {privateKey: hunter2}}]}}}",
            "{machine: {pods: [{spec: {containers: [{name: hunter2}]}}]}}",
            "{machine: {logging: {destinations: [{endpoint: 'tcp://me:hunter2@logs.example'}]}}}",
            "{cluster: {extraManifests: ['https://example.com/a?sig=hunter2'], extraManifestHeaders: {a: hunter2}}}",
            "{apiVersion: v1alpha1, kind: ExtensionServiceConfig, name: vpn, environment: [A=hunter2]}",
        ] {
            let shown = changes(["", SECRET], [patch, SECRET]).join("\n");
            assert!(
                shown.contains("(hidden)") && !shown.contains("hunter2"),
                "{shown}"
            );
        }
    }
}
