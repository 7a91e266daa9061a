//! All that Postern asks of GCP, in plain REST. [`Gcp`] is what the hub calls. A [`Project`] is for OpenTofu, the edge
//! and images.

mod bucket;
mod cloud;
mod compute;
mod credentials;
mod groups;
mod identity_token;
mod import;
mod inventory;
mod project;

pub use cloud::Gcp;
pub use project::Project;
