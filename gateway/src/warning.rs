//! What a background writer says when its file cannot be written, until it can again.

use std::sync::{Arc, Mutex};

use crate::lock;

/// Clones share it.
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
