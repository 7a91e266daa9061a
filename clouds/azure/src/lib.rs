//! All that Postern asks of Azure's public cloud, in plain REST. [`Azure`] is what the hub calls. A [`ResourceGroup`] is
//! for OpenTofu, the edge and images.

mod arm;
mod attested;
mod cloud;
mod container;
mod credentials;
mod envelope;
mod import;
mod inventory;
mod resource_group;
mod scale_sets;
mod storage;

pub use attested::Verifier;
pub use cloud::Azure;
pub use resource_group::ResourceGroup;
