//! Random bytes from the kernel.

use ring::rand::{SystemRandom, generate};

/// Enough for a key or a token.
pub fn random() -> [u8; 32] {
    generate(&SystemRandom::new())
        .expect("the kernel supplies random bytes")
        .expose()
}

/// An id for a record: twelve hexadecimal digits.
pub fn new_id() -> String {
    hex::encode(&random()[..6])
}
