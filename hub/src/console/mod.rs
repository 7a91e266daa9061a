//! The console: pages that the hub renders, over the same operations and roles as the CLI.
//!
//! `routes` names each with the method that it stands for, and `guard` lets no other request through. A page is whole
//! without its script, which fetches it again whenever the hub says that something has changed.

mod guard;
mod html;
mod pages;
mod routes;
mod sign_in;
mod streams;

use std::sync::Arc;

pub use routes::routes;

use crate::Core;
use crate::error::{Error, Result};
use crate::store::Actor;

/// On a request that came through `postern console`.
#[derive(Clone)]
pub struct Forwarded;

/// A request from a user who is signed in, and may make it.
pub struct Visit {
    core: Arc<Core>,
    actor: Actor,
    path: &'static str,
    /// Of the query, or of the form that was sent.
    fields: Vec<(String, String)>,
}

impl Visit {
    fn all(&self, name: &str) -> impl Iterator<Item = &str> {
        self.fields.iter().filter(move |(key, _)| key == name).map(|(_, value)| value.trim())
    }

    /// Empty if there is none.
    fn field(&self, name: &str) -> &str {
        self.all(name).next().unwrap_or_default()
    }

    fn given(&self, name: &str) -> Option<String> {
        Some(self.field(name).to_owned()).filter(|value| !value.is_empty())
    }

    fn number<T: std::str::FromStr>(&self, name: &str) -> Result<Option<T>> {
        let wrong = |_| Error::Invalid(format!("`{name}` must be a whole number, not {:?}", self.field(name)));
        self.given(name).map(|text| text.parse().map_err(wrong)).transpose()
    }

    /// For what to offer. What is done is checked again.
    fn may(&self, method: &str) -> bool {
        self.actor.may_call(method).is_ok()
    }
}
