//! What a background writer says when its file cannot be written, until it can again.

use std::sync::{Arc, Mutex};

use crate::lock;

/// Clones share it.
#[derive(Clone, Default)]
pub struct Complaint(Arc<Mutex<Option<String>>>);

impl Complaint {
    pub fn set(&self, complaint: Option<String>) {
        *lock(&self.0) = complaint;
    }

    pub fn get(&self) -> Option<String> {
        lock(&self.0).clone()
    }
}
