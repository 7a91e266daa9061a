//! What every part of Postern takes from its machine: the clock, randomness, text files and a private folder.

pub mod clock;
pub mod environment;
pub mod hash;
mod id;
pub mod random;
mod state_dir;
pub mod text;
mod text_file;

pub use id::uid_as_number;
pub use state_dir::StateDir;
pub use text_file::{NotText, decode_text, read_text};
