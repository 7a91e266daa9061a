//! The internet checksum (RFC 1071), which runs over every payload byte and so is written to vectorise.
//!
//! Words are added in the machine's byte order, and so is the result: store it with `to_ne_bytes`.

/// The unfolded sum of `bytes`. Sums of pieces add up, if every piece but the last has an even length.
pub fn sum(bytes: &[u8]) -> u64 {
    let (words, rest) = bytes.as_chunks::<4>();
    let mut last = [0; 4];
    last[..rest.len()].copy_from_slice(rest);
    let word = |bytes: &[u8; 4]| u64::from(u32::from_ne_bytes(*bytes));
    words.iter().map(word).fold(word(&last), u64::wrapping_add)
}

pub fn fold(mut sum: u64) -> u16 {
    while sum > 0xffff {
        sum = (sum & 0xffff) + (sum >> 16);
    }
    sum as u16
}

/// The sum of the pseudo-header that a transport checksum covers.
pub fn pseudo_header(ip_header: &[u8], transport_len: usize) -> u64 {
    let [high, low] = (transport_len as u16).to_be_bytes();
    sum(&ip_header[12..20]) + sum(&[0, ip_header[9], high, low])
}

/// Fills the checksum field at `at`, over `bytes` and whatever `extra` is the sum of.
pub fn fill(bytes: &mut [u8], at: usize, extra: u64) {
    bytes[at..at + 2].fill(0);
    let checksum = !fold(sum(bytes) + extra);
    bytes[at..at + 2].copy_from_slice(&checksum.to_ne_bytes());
}

pub fn is_valid(bytes: &[u8], extra: u64) -> bool {
    fold(sum(bytes) + extra) == 0xffff
}
