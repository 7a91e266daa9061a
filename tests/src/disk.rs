//! A small disk that can be filled.

use std::path::{Path, PathBuf};

use crate::on_router;

pub struct Disk(PathBuf);

impl Disk {
    /// Mounts a small disk on `folder`. Only programs that start afterwards see it.
    pub fn mount(folder: &Path) -> Self {
        let at = folder.display();
        on_router(&format!(
            "mkdir -p {at}; mount -t tmpfs -o size=16m,mode=700 small {at}"
        ));
        Self(folder.into())
    }

    /// Takes what room there is, which a file that has been deleted may have given back.
    pub fn fill(&self) {
        on_router(&format!(
            "cat /dev/zero >> {}/ballast 2> /dev/null || true",
            self.0.display()
        ));
    }

    pub fn free(&self) {
        std::fs::remove_file(self.0.join("ballast")).unwrap();
    }
}
