//! Writes the files of an applied revision into a folder, from which they can be applied again.

use std::path::{Component, Path, PathBuf};

use anyhow::Context;
use postern_proto::v1::{GetRevisionReply, IncludedFile};

use crate::failure::{Failure, Outcome};
use crate::files;

/// Where the files go that the cluster file named by an absolute path.
const ROOT: &str = "root";

/// Returns the path of the cluster file. Nothing is written outside `dir`.
pub fn write(
    dir: &Path,
    GetRevisionReply {
        mut text,
        mut files,
        is_whole,
    }: GetRevisionReply,
) -> Outcome<PathBuf> {
    if !is_whole {
        let why = "release 0.2.0 kept only the cluster file of this revision, and not its patches and manifests";
        return Err(Failure::Failed(format!(
            "{why}; leave out --output to print that file"
        )));
    }
    if dir
        .read_dir()
        .is_ok_and(|mut entries| entries.next().is_some())
    {
        return Err(Failure::Invalid(format!(
            "{} is not empty; name a new folder",
            dir.display()
        )));
    }
    for file in files
        .iter_mut()
        .filter(|file| Path::new(&file.name).has_root())
    {
        text = with_relative_path(&text, &file.path);
        file.name.insert_str(0, ROOT);
    }
    // A path that starts with `..` needs the cluster file to be that far down.
    let depth = files
        .iter()
        .map(|file| levels_up(Path::new(&file.name)))
        .max()
        .unwrap_or(0);
    let folder = (0..depth).fold(dir.to_owned(), |folder, _| folder.join("cluster"));
    let write = |path: &Path, text: &str| {
        files::write_private(path, text).with_context(|| format!("cannot write {}", path.display()))
    };
    for IncludedFile { name, text, .. } in files {
        write(&folder.join(name), &text)?;
    }
    // A patch may have the usual name.
    let mut cluster_file = folder.join("cluster.yaml");
    while cluster_file.exists() {
        cluster_file.add_extension("yaml");
    }
    write(&cluster_file, &text)?;
    files::cluster(&cluster_file)?;
    Ok(cluster_file)
}

/// Puts [`ROOT`] before each place where `path` stands as a whole item of a list.
fn with_relative_path(text: &str, path: &str) -> String {
    let is_edge =
        |next: Option<char>| next.is_none_or(|c| c.is_whitespace() || "[],'\"@".contains(c));
    let mut text = text.to_owned();
    let starts: Vec<usize> = text.rmatch_indices(path).map(|(start, _)| start).collect();
    for start in starts {
        if is_edge(text[..start].chars().next_back())
            && is_edge(text[start + path.len()..].chars().next())
        {
            text.insert_str(start, ROOT);
        }
    }
    text
}

/// How far above its start a path goes on its way.
fn levels_up(path: &Path) -> usize {
    let (mut level, mut highest) = (0_isize, 0);
    for part in path.components() {
        level += isize::from(part == Component::ParentDir)
            - isize::from(matches!(part, Component::Normal(_)));
        highest = highest.max(level);
    }
    highest.unsigned_abs()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_from_anywhere_are_written_inside_the_folder_and_read_again() {
        let paths = [
            "own/a.yaml",
            "../../common/b.yaml",
            "/etc/postern/c.yaml",
            "own/../../d.yaml",
            "cluster.yaml",
        ];
        let text = format!(
            "name: site\ntalos: v1.12.6\nkubernetes: v1.34.3\nendpoint: https://10.0.0.5:6443\n\
             network: {{nodes: [10.0.0.0/24]}}\npools: [{{name: control, role: controlplane}}]\nmanifests: {paths:?}\n"
        );
        let object = |path: &str| {
            format!(
                "{{apiVersion: v1, kind: Namespace, metadata: {{name: n{}}}}}\n",
                path.len()
            )
        };
        let files = paths.map(|path| IncludedFile {
            path: path.into(),
            name: path.into(),
            text: object(path),
        });
        let parent = tempfile::tempdir().unwrap();
        let dir = parent.path().join("out");

        let written = write(
            &dir,
            GetRevisionReply {
                text,
                files: files.into(),
                is_whole: true,
            },
        )
        .unwrap();

        let bundle = files::bundle(&written).unwrap();
        assert_eq!(
            Vec::from_iter(bundle.files.into_iter().map(|file| file.text)),
            paths.map(object)
        );
        assert_eq!(parent.path().read_dir().unwrap().count(), 1);
        assert!(written.with_file_name("root/etc/postern/c.yaml").exists());
    }
}
