//! Tells from the counters of the gateway's own table whether the host forwards.

/// The number of checks for which replies still count as dropped, when no further reply has come.
const CHECKS_REMEMBERED: u8 = 10;

/// Packets that have entered the forward hook, and those of them that every other firewall has let through.
#[derive(Clone, Copy, Debug, Default)]
pub struct ForwardCounts {
    pub entered: u64,
    pub left: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    /// The first packets of flows, with the gateway's own test among them.
    pub calls: ForwardCounts,
    pub replies: ForwardCounts,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Obstacle {
    /// Not even the test has reached the forward hook.
    NoRoute,
    DropsCalls,
    DropsReplies,
}

#[derive(Default)]
pub struct Observer {
    last: Counters,
    /// The number of further checks for which replies count as dropped.
    drops_replies: u8,
}

impl Observer {
    /// Judges the time since the last look, in which a test packet was sent.
    pub fn look(&mut self, now: Counters) -> Option<Obstacle> {
        let before = std::mem::replace(&mut self.last, now);
        self.drops_replies = match now.replies.passes_since(before.replies) {
            Some(true) => 0,
            Some(false) => CHECKS_REMEMBERED,
            None => self.drops_replies.saturating_sub(1),
        };
        match now.calls.passes_since(before.calls) {
            None => Some(Obstacle::NoRoute),
            Some(false) => Some(Obstacle::DropsCalls),
            Some(true) => self.misses_replies().then_some(Obstacle::DropsReplies),
        }
    }

    pub fn misses_replies(&self) -> bool {
        self.drops_replies > 0
    }
}

impl ForwardCounts {
    /// Whether any packet has passed since `before`, or `None` if no packet has entered.
    fn passes_since(self, before: Self) -> Option<bool> {
        let some_left = self.left > before.left;
        (some_left || self.entered > before.entered).then_some(some_left)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each look is how many calls entered and left since the last, and then how many replies.
    fn verdicts(looks: &[[u64; 4]]) -> Vec<Option<Obstacle>> {
        let mut observer = Observer::default();
        let mut counters = Counters::default();
        let look = |added: &[u64; 4]| {
            counters.calls.entered += added[0];
            counters.calls.left += added[1];
            counters.replies.entered += added[2];
            counters.replies.left += added[3];
            observer.look(counters)
        };
        looks.iter().map(look).collect()
    }

    #[test]
    fn the_test_packet_alone_finds_an_obstacle_and_finds_it_gone() {
        let found = verdicts(&[[1, 1, 0, 0], [1, 0, 0, 0], [0, 0, 0, 0], [1, 1, 0, 0]]);
        assert_eq!(
            found,
            [
                None,
                Some(Obstacle::DropsCalls),
                Some(Obstacle::NoRoute),
                None
            ]
        );
    }

    #[test]
    fn open_flows_do_not_hide_a_firewall_that_drops_new_ones() {
        assert_eq!(verdicts(&[[5, 0, 900, 900]]), [Some(Obstacle::DropsCalls)]);
    }

    #[test]
    fn dropped_replies_are_remembered_until_one_passes_or_none_has_come_for_long() {
        let dropped = [1, 1, 3, 0];
        let quiet = [1, 1, 0, 0];
        let passed = [1, 1, 1, 1];
        let obstacle = Some(Obstacle::DropsReplies);
        assert_eq!(
            verdicts(&[dropped, quiet, passed]),
            [obstacle, obstacle, None]
        );
        let found = verdicts(&[&[dropped][..], &[quiet; 10]].concat());
        assert_eq!(found[9..], [obstacle, None]);
    }
}
