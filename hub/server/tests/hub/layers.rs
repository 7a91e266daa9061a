//! The rules on what may use what, which `docs/architecture.md` gives.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

/// From the bottom up. A module uses only its own row and those before it.
const ROWS: [&[&str]; 6] = [
    &["base"],
    &["shared"],
    &["services"],
    &["settings"],
    &["console", "grpc", "listener", "monitor", "offline", "proxy"],
    &["hub", "lib", "start", "wiring"],
];

/// Each of the hub's source files, by its path under `src`, with its text.
fn sources() -> Vec<(PathBuf, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut files = Vec::new();
    let mut folders = vec![root.clone()];
    while let Some(folder) = folders.pop() {
        for path in fs::read_dir(folder)
            .unwrap()
            .map(|entry| entry.unwrap().path())
        {
            if path.is_dir() {
                folders.push(path);
            } else if path.extension().is_some_and(|extension| extension == "rs") {
                files.push((
                    path.strip_prefix(&root).unwrap().into(),
                    fs::read_to_string(&path).unwrap(),
                ));
            }
        }
    }
    files
}

/// The module that a path is in. `base`, `shared` and `services` are only folders, so a module there has two names.
fn module_of<'a>(mut names: impl Iterator<Item = &'a str>) -> (String, String) {
    let first = names.next().unwrap();
    let is_a_folder = ["base", "shared", "services"].contains(&first);
    (
        first.into(),
        names
            .next()
            .filter(|_| is_a_folder)
            .unwrap_or_default()
            .into(),
    )
}

/// For each module, the others that it names.
fn uses() -> BTreeMap<(String, String), BTreeSet<(String, String)>> {
    let mut uses = BTreeMap::<_, BTreeSet<_>>::new();
    for (path, text) in sources() {
        let path = path.with_extension("");
        let own = module_of(path.iter().map(|name| name.to_str().unwrap()));
        let paths = text.split("crate::").skip(1);
        let paths = paths.map(|rest| {
            rest.split(|c: char| !(c.is_alphanumeric() || "_:".contains(c)))
                .next()
                .unwrap()
        });
        let others = paths
            .map(|path| module_of(path.split("::")))
            .filter(|other| *other != own);
        uses.entry(own.clone()).or_default().extend(others);
    }
    uses
}

/// The names of all the crates that are compiled for `package` and its tests.
fn crates_under(package: &str) -> BTreeSet<String> {
    let mut tree = Command::new(env!("CARGO"));
    let tree = tree.args([
        "tree",
        "--frozen",
        "--prefix=none",
        "--edges=normal,dev",
        "--package",
        package,
    ]);
    let output = tree.output().unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout)
        .unwrap()
        .lines()
        .filter_map(|line| Some(line.split_once(' ')?.0.into()))
        .collect()
}

#[test]
fn a_module_uses_only_its_own_row_and_those_below() {
    let row_of = |name: &str| ROWS.iter().position(|row| row.contains(&name)).expect(name);
    for (module, others) in uses() {
        for other in others {
            assert!(
                row_of(&other.0) <= row_of(&module.0),
                "{module:?} uses {other:?}"
            );
            assert!(
                module.0 != "services" || other.0 != "services",
                "the service {module:?} uses {other:?}"
            );
        }
    }
}

#[test]
fn no_modules_form_a_circle() {
    let mut left = uses();
    assert!(left.values().any(|others| !others.is_empty()));
    while let Some(leaf) = left
        .keys()
        .find(|module| left[module].iter().all(|other| !left.contains_key(other)))
    {
        left.remove(&leaf.clone());
    }
    assert!(left.is_empty(), "there is a circle among {:?}", left.keys());
}

#[test]
fn only_the_grpc_front_end_knows_the_wire_format() {
    // Kubernetes's types have a `v1` of their own.
    let knows_it = |text: &str| text.replace("core::v1::", "").contains("v1::");
    let knowing: Vec<_> = sources()
        .into_iter()
        .filter(|(_, text)| knows_it(text))
        .map(|it| it.0)
        .collect();
    assert!(
        !knowing.is_empty() && knowing.iter().all(|path| path.starts_with("grpc")),
        "{knowing:?}"
    );
}

#[test]
fn the_hub_has_no_cloud_sdk_and_the_planner_no_io() {
    let is_of_the_sdk = |name: &String| name.starts_with("aws-") && !name.starts_with("aws-lc");
    assert!(crates_under("postern-aws").iter().any(is_of_the_sdk));
    assert_eq!(
        crates_under("postern-hub").into_iter().find(is_of_the_sdk),
        None
    );
    let planner = crates_under("postern-planner");
    assert_eq!(
        ["sqlx", "tokio", "prost"]
            .into_iter()
            .find(|name| planner.contains(*name)),
        None
    );
}
