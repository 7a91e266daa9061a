//! The console: pages that the hub renders, over the same services and permissions as the CLI.
//!
//! `routes` lists the pages, and `guard` keeps out strangers and other sites. A page is whole without its script, which
//! fetches it again whenever the hub says that something has changed.

mod guard;
mod html;
mod pages;
mod routes;
mod sso;
mod streams;
mod submissions;

use std::sync::Arc;

use postern_model::{Actor, ClusterName, Permission};
pub use routes::directions;

use crate::base::error::{Error, Result};
use crate::services::Services;
use crate::shared::auth::Auth;
use crate::shared::refusals::Refusals;

#[derive(Clone)]
pub struct Console {
    pub services: Arc<Services>,
    pub auth: Arc<Auth>,
    pub refusals: Arc<Refusals>,
    pub submissions: Arc<submissions::Submissions>,
}

/// On a request that came through `postern console`.
#[derive(Clone)]
pub struct Forwarded;

/// A request from a user who is signed in.
pub struct PageRequest {
    services: Arc<Services>,
    auth: Arc<Auth>,
    actor: Actor,
    path: &'static str,
    /// Those of the query, or of the form that was sent.
    fields: Vec<(String, String)>,
}

impl PageRequest {
    fn all(&self, name: &str) -> impl Iterator<Item = &str> {
        self.fields
            .iter()
            .filter(move |(key, _)| key == name)
            .map(|(_, value)| value.trim())
    }

    /// Empty if there is no such field.
    fn field(&self, name: &str) -> &str {
        self.all(name).next().unwrap_or_default()
    }

    fn given(&self, name: &str) -> Option<String> {
        Some(self.field(name).to_owned()).filter(|value| !value.is_empty())
    }

    fn number<T: std::str::FromStr>(&self, name: &str) -> Result<Option<T>> {
        let wrong = |_| {
            Error::Invalid(format!(
                "`{name}` must be a whole number, not {:?}",
                self.field(name)
            ))
        };
        self.given(name)
            .map(|text| text.parse().map_err(wrong))
            .transpose()
    }

    /// Whether the user has answered the question of [`html::ask`].
    fn is_confirmed(&self) -> bool {
        self.given("confirmed").is_some()
    }

    /// Decides what a page offers. The service checks again when it is done.
    fn may<'a>(&self, permission: Permission, cluster: impl Into<Option<&'a ClusterName>>) -> bool {
        self.actor.may_in(permission, cluster)
    }
}
