//! The warning that a background writer shows for as long as its file cannot be written.

use std::sync::{Arc, Mutex};

use crate::lock;

/// Clones share the same warning.
#[derive(Clone, Default)]
pub struct Warning(Arc<Mutex<Option<String>>>);

impl Warning {
    pub fn set(&self, warning: Option<String>) {
        *lock(&self.0) = warning;
    }

    pub fn get(&self) -> Option<String> {
        lock(&self.0).clone()
    }
}
