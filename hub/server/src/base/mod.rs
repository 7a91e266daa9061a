//! What every other row rests on.

pub mod certificates;
pub mod coordination;
pub mod data_dir;
pub mod error;
pub mod hub_directory;
pub mod keys;
pub mod lease;
pub mod presence;
