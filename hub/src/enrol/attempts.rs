//! Limits how often one address may try to prove something.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::error::{Error, Result};
use crate::lock;

const A_SECOND: u32 = 10;

/// When the present second began, and each address's attempts in it.
#[derive(Default)]
pub struct Attempts(Mutex<(Option<Instant>, HashMap<IpAddr, u32>)>);

impl Attempts {
    pub fn count(&self, address: IpAddr, now: Instant) -> Result<()> {
        let (began, counts) = &mut *lock(&self.0);
        if began.is_none_or(|began| now - began >= Duration::from_secs(1)) {
            *began = Some(now);
            counts.clear();
        }
        let count = counts.entry(address).or_default();
        *count += 1;
        match *count <= A_SECOND {
            true => Ok(()),
            false => Err(Error::OverLimit(format!(
                "over the limit of {A_SECOND} enrolment attempts a second from one address"
            ))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_eleventh_attempt_in_a_second_is_refused_and_others_are_not() {
        let (attempts, now, busy) = (Attempts::default(), Instant::now(), [10, 0, 0, 1].into());
        assert_eq!((0..50).filter(|_| attempts.count(busy, now).is_ok()).count(), 10);
        attempts.count([10, 0, 0, 2].into(), now).unwrap();
        attempts.count(busy, now + Duration::from_secs(1)).unwrap();
    }
}
