//! Pauses between retries, with jitter, so that a fleet that lost its hub does not come back in step.

use std::time::Duration;

const FIRST: Duration = Duration::from_millis(250);
const LONGEST: Duration = Duration::from_secs(15);

#[derive(Debug)]
pub struct Backoff(Duration);

impl Default for Backoff {
    fn default() -> Self {
        Self(FIRST)
    }
}

impl Backoff {
    pub fn next_pause(&mut self) -> Duration {
        let pause = self.0.mul_f32(0.5 + fastrand::f32() / 2.0);
        self.0 = LONGEST.min(self.0.mul_f32(1.6));
        pause
    }

    pub async fn wait(&mut self) {
        tokio::time::sleep(self.next_pause()).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_grow_to_a_ceiling_and_never_fall_into_step() {
        fastrand::seed(1);
        let mut backoff = Backoff::default();
        let pauses: Vec<_> = (0..30).map(|_| backoff.next_pause()).collect();
        assert!(pauses[0] <= FIRST);
        assert!(
            pauses[20..]
                .iter()
                .all(|pause| (LONGEST / 2..=LONGEST).contains(pause))
        );
        assert!(pauses.windows(2).all(|pair| pair[0] != pair[1]));
    }
}
