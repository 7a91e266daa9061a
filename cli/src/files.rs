//! Reads and writes the user's YAML files.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use postern_cluster::{Cluster, Included};
use postern_proto::v1::IncludedFile;
use postern_talos::yaml;

use crate::failure::{Failure, Outcome};

/// Returns a file's text and the result of parsing it. The path `-` means standard input.
pub fn read<T>(
    path: &Path,
    parse: impl FnOnce(&str) -> Result<T, yaml::Error>,
) -> Outcome<(String, T)> {
    let (name, mut bytes) = (path.display(), Vec::new());
    let source: io::Result<Box<dyn Read>> = match path.to_str() {
        Some("-") => Ok(Box::new(io::stdin())),
        _ => File::open(path).map(|file| Box::new(file) as _),
    };
    // Twice the limit, since UTF-16 is twice the size.
    let max_bytes = 2 * yaml::SIZE_LIMIT + 2;
    let len = source.and_then(|source| source.take(max_bytes as u64 + 1).read_to_end(&mut bytes));
    if len.map_err(|cause| Failure::Invalid(format!("cannot read {name}: {cause}")))? > max_bytes {
        return Err(Failure::Invalid(format!(
            "{name} is over the limit of 16 MiB"
        )));
    }
    let parsed = yaml::decode(&bytes).and_then(|text| parse(&text).map(|parsed| (text, parsed)));
    parsed.map_err(|error| Failure::Invalid(error.in_file(name)))
}

/// Writes a file atomically, and makes it readable only by its owner.
pub fn write_private(path: &Path, text: &str) -> io::Result<()> {
    let folder = path.parent().unwrap_or(Path::new("."));
    std::fs::create_dir_all(folder)?;
    let file = tempfile::NamedTempFile::new_in(folder)?;
    std::fs::write(&file, text)?;
    Ok(file.persist(path).map(drop)?)
}

/// A cluster file, with the patches and manifests that it names.
pub struct Bundle {
    pub cluster: Cluster,
    pub text: String,
    pub files: Vec<IncludedFile>,
}

pub fn bundle(path: &Path) -> Outcome<Bundle> {
    let (folder, mut files) = (
        path.parent().unwrap_or(Path::new("")),
        Vec::<IncludedFile>::new(),
    );
    let mut load = |named: &str| {
        let found = included(folder, named)?;
        // Two pools may name one patch.
        if files.iter().all(|file| file.path != named) {
            files.extend(
                found
                    .iter()
                    .cloned()
                    .map(|Included { name, text }| IncludedFile {
                        path: named.into(),
                        name,
                        text,
                    }),
            );
        }
        Ok(found)
    };
    let (text, cluster) = read(path, |text| postern_cluster::read_with(text, &mut load))?;
    Ok(Bundle {
        cluster,
        text,
        files,
    })
}

pub fn cluster(path: &Path) -> Outcome<Cluster> {
    bundle(path).map(|bundle| bundle.cluster)
}

/// Reads the path `named`, relative to `folder`. If that path is a folder, reads its YAML and JSON files in name order.
fn included(folder: &Path, named: &str) -> Result<Vec<Included>, String> {
    let mut names = vec![Path::new(".").join(named)];
    if let Ok(entries) = folder.join(&names[0]).read_dir() {
        let is_wanted = |name: &PathBuf| {
            let kind = name.extension().unwrap_or_default().to_ascii_lowercase();
            ["yaml", "yml", "json"].iter().any(|wanted| kind == *wanted)
                && !name.to_string_lossy().starts_with('.')
        };
        let found = entries
            .flatten()
            .map(|entry| PathBuf::from(entry.file_name()))
            .filter(is_wanted);
        names = found.map(|file| names[0].join(file)).collect();
        names.sort();
    }
    if names.is_empty() {
        return Err(format!(
            "the folder {named:?} holds no .yaml, .yml or .json file"
        ));
    }
    let load = |name: PathBuf| match read(&folder.join(&name), |_| Ok(())) {
        Ok((text, ())) => Ok(Included {
            name: name
                .strip_prefix(".")
                .unwrap_or(&name)
                .display()
                .to_string(),
            text,
        }),
        Err(Failure::Invalid(why) | Failure::Failed(why)) => Err(why),
        Err(_) => Err(format!("cannot read {named:?}")),
    };
    names.into_iter().map(load).collect()
}

/// A program on `PATH`, or at this very path if that has a folder in it.
pub fn find_program(program: &Path) -> Option<PathBuf> {
    let folders = match program.components().count() {
        1 => std::env::var_os("PATH")?,
        _ => ".".into(),
    };
    let mut candidates = std::env::split_paths(&folders).map(|folder| folder.join(program));
    std::path::absolute(candidates.find(|path| path.is_file())?).ok()
}

/// The user's folder for what can be made again.
#[cfg(feature = "clouds")]
pub fn cache() -> anyhow::Result<PathBuf> {
    let home = std::env::home_dir().ok_or_else(|| anyhow::anyhow!("there is no home folder"))?;
    Ok(home.join(".cache/postern"))
}
