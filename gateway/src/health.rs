//! Whether the gateway is healthy, in the words that its log, the hub and `/readyz` show.

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Health {
    /// Whether the gateway has yet to finish a test of its own, or to catch up with another gateway.
    pub is_starting: bool,
    /// Problems that keep the gateway from serving nodes.
    pub faults: Vec<String>,
    /// Problems that an operator must fix, though nodes are served.
    pub warnings: Vec<String>,
}

impl Health {
    pub fn is_ready(&self) -> bool {
        !self.is_starting && self.faults.is_empty()
    }

    /// All problems in one line, the worst first. The line is empty if there are none.
    pub fn problem(&self) -> String {
        [&self.faults[..], &self.warnings].concat().join("; ")
    }

    pub fn log_changes_since(&self, before: &Self) {
        let all = |health: &Self| [&health.faults[..], &health.warnings].concat();
        let problems = all(self);
        let old_problems = all(before);
        for problem in problems
            .iter()
            .filter(|problem| !old_problems.contains(problem))
        {
            tracing::error!("{problem}");
        }
        if problems.is_empty() && !old_problems.is_empty() {
            tracing::info!("the gateway's problem is gone");
        }
        if self.is_ready() && !before.is_ready() {
            tracing::info!("the gateway is ready");
        }
    }
}
