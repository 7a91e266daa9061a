//! Limits how often one address may do something.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::base::error::{Error, Result};

pub struct RateLimit {
    per_second: u32,
    /// What is counted, in the plural.
    what: &'static str,
    second: Mutex<Second>,
}

#[derive(Default)]
struct Second {
    began: Option<Instant>,
    counts: HashMap<IpAddr, u32>,
}

impl RateLimit {
    pub fn new(per_second: u32, what: &'static str) -> Self {
        Self {
            per_second,
            what,
            second: Mutex::default(),
        }
    }

    pub fn count(&self, address: IpAddr, now: Instant) -> Result<()> {
        let mut second = self.second.lock();
        if second
            .began
            .is_none_or(|began| now - began >= Duration::from_secs(1))
        {
            *second = Second {
                began: Some(now),
                counts: HashMap::new(),
            };
        }
        let count = second.counts.entry(address).or_default();
        *count += 1;
        if *count > self.per_second {
            let Self {
                per_second, what, ..
            } = self;
            return Err(Error::OverLimit(format!(
                "over the limit of {per_second} {what} a second from one address"
            )));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_eleventh_attempt_in_a_second_is_refused_and_others_are_not() {
        let limit = RateLimit::new(10, "attempts");
        let now = Instant::now();
        let busy = [10, 0, 0, 1].into();
        assert_eq!(
            (0..50).filter(|_| limit.count(busy, now).is_ok()).count(),
            10
        );
        limit.count([10, 0, 0, 2].into(), now).unwrap();
        limit.count(busy, now + Duration::from_secs(1)).unwrap();
    }
}
