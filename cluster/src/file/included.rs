//! `patches` and `manifests`: what a cluster file takes in from other files.

use postern_talos::additions::Patched;
use std::collections::HashSet;

use postern_talos::patch::Patch;
use postern_talos::yaml::{self, Allowance, Error, Node, SIZE_LIMIT, Value};

use super::list;
use crate::Included;

/// Gives the file at a path that a cluster file names, or a folder's files in order; or says why it cannot.
pub type Loader<'a> = dyn FnMut(&str) -> Result<Vec<Included>, String> + 'a;

/// Keeps count of what has been taken in.
pub struct Includer<'a, 'b> {
    load: &'a mut Loader<'b>,
    left: Allowance,
}

/// A patch with the lines that it was written on, for as long as the file is being checked.
pub struct ReadPatch {
    /// The patch's own file, unless it is written in place.
    file: Option<String>,
    documents: Vec<Node>,
    /// The patch as it is stored, with its aliases expanded, and its comments gone.
    pub stored: Included,
}

impl<'a, 'b> Includer<'a, 'b> {
    pub fn new(load: &'a mut Loader<'b>, own_size: usize) -> Self {
        Self {
            load,
            left: Allowance(SIZE_LIMIT.saturating_sub(own_size)),
        }
    }

    /// Each item of `owner`'s `patches` is a path, a patch in place, or a patch as text.
    pub fn patches(&mut self, owner: &Node) -> Result<Vec<ReadPatch>, Error> {
        let mut patches = Vec::new();
        for item in list(owner, "patches") {
            match &item.value {
                Value::Scalar { text, .. } if text.contains('\n') => {
                    let fault = |fault: Error| item.error(format!("in this patch, {fault}"));
                    let documents = yaml::parse(text)
                        .map_err(fault)?
                        .into_iter()
                        .map(|node| node.on_line(item.line));
                    patches.push(self.patch(item, None, documents.collect(), text.len())?);
                }
                Value::Scalar { .. } => {
                    for Included { name, text } in self.files(item)? {
                        // A patch of comments alone changes nothing.
                        let documents = match yaml::parse(&text) {
                            Ok(none) if none.is_empty() && !text.trim().is_empty() => none,
                            parsed => documents_of(&name, parsed)?,
                        };
                        patches.push(self.patch(item, Some(name), documents, text.len())?);
                    }
                }
                _ => patches.push(self.patch(item, None, vec![item.clone()], 0)?),
            }
        }
        Ok(patches)
    }

    /// Reads the manifests, each named as Talos will know it: by its file, less the folders and the extension.
    pub fn manifests(&mut self, root: &Node) -> Result<Vec<Included>, Error> {
        let mut manifests = Vec::new();
        let mut names = HashSet::new();
        for item in list(root, "manifests") {
            for Included { name: file, text } in self.files(item)? {
                let documents =
                    documents_of(&file, yaml::parse_manifest_within(&text, &mut self.left))?;
                let is_object = |document: &Node| {
                    document
                        .required("apiVersion")
                        .and(document.required("kind"))
                        .map(drop)
                };
                documents
                    .iter()
                    .try_for_each(is_object)
                    .map_err(|fault| fault.within(&file))?;
                let name = std::path::Path::new(&file)
                    .file_stem()
                    .unwrap_or_default()
                    .to_string_lossy()
                    .into_owned();
                if !names.insert(name.clone()) {
                    return Err(item.error(format!(
                        "two manifests are named {name:?}; rename the file {file}"
                    )));
                }
                manifests.push(Included { name, text });
            }
        }
        Ok(manifests)
    }

    /// Takes in one patch, whose aliases count as expanded. `counted` is how much of the patch has been counted as
    /// text.
    fn patch(
        &mut self,
        item: &Node,
        file: Option<String>,
        documents: Vec<Node>,
        counted: usize,
    ) -> Result<ReadPatch, Error> {
        let text =
            yaml::emit_within(&documents, self.left.0 + counted).ok_or_else(|| too_large(item))?;
        let stored = Included {
            name: file.clone().unwrap_or("in place".into()),
            text,
        };
        self.count(item, stored.text.len().saturating_sub(counted))
            .map(|()| ReadPatch {
                file,
                documents,
                stored,
            })
    }

    fn files(&mut self, item: &Node) -> Result<Vec<Included>, Error> {
        // talosctl marks a path with `@`.
        let path = item.text()?.trim_start_matches('@');
        // An empty path would be taken for the cluster file's own folder.
        if item.is_null() || path.is_empty() {
            return Err(item.error("this item is empty; name a file or a folder, or take it out"));
        }
        let files = (self.load)(path).map_err(|why| item.error(why))?;
        self.count(item, files.iter().map(|file| file.text.len()).sum())
            .map(|()| files)
    }

    fn count(&mut self, item: &Node, size: usize) -> Result<(), Error> {
        self.left.0 = self
            .left
            .0
            .checked_sub(size)
            .ok_or_else(|| too_large(item))?;
        Ok(())
    }
}

fn too_large(item: &Node) -> Error {
    item.error(
        "with this the cluster file, its patches and its manifests are over the limit of 16 MiB",
    )
}

impl ReadPatch {
    pub fn apply(&self, config: &mut Patched) -> Result<(), Error> {
        let outcome = config.apply(Patch(&self.documents));
        match &self.file {
            Some(file) => outcome.map_err(|fault| fault.within(file)),
            None => outcome,
        }
    }
}

/// An empty file is what a failed `helm template >` leaves.
fn documents_of(file: &str, parsed: Result<Vec<Node>, Error>) -> Result<Vec<Node>, Error> {
    let is_some = |documents: Vec<Node>| {
        if documents.is_empty() {
            Err(Error::new(1, "the file is empty"))
        } else {
            Ok(documents)
        }
    };
    parsed.and_then(is_some).map_err(|fault| fault.within(file))
}
