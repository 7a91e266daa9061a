//! Reads the user's YAML files.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use postern_cluster::Cluster;
use postern_talos::yaml;

use crate::failure::{Failure, Outcome};

/// The text of a file, or with `-` of standard input, and what `parse` makes of it.
pub fn read<T>(path: &Path, parse: impl FnOnce(&str) -> Result<T, yaml::Error>) -> Outcome<(String, T)> {
    let (name, mut bytes) = (path.display(), Vec::new());
    let source: io::Result<Box<dyn Read>> = match path.to_str() {
        Some("-") => Ok(Box::new(io::stdin())),
        _ => File::open(path).map(|file| Box::new(file) as _),
    };
    // Twice the limit, since UTF-16 is twice the size.
    let most = 2 * yaml::SIZE_LIMIT + 2;
    let len = source.and_then(|source| source.take(most as u64 + 1).read_to_end(&mut bytes));
    if len.map_err(|cause| Failure::Invalid(format!("cannot read {name}: {cause}")))? > most {
        return Err(Failure::Invalid(format!("{name} is over the limit of 16 MiB")));
    }
    let parsed = yaml::decode(&bytes).and_then(|text| parse(&text).map(|parsed| (text, parsed)));
    parsed.map_err(|fault| Failure::Invalid(fault.in_file(name)))
}

pub fn cluster(path: &Path) -> Outcome<Cluster> {
    read(path, postern_cluster::read).map(|(_, cluster)| cluster)
}
