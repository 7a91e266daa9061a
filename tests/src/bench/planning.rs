//! How long the planner takes over a rollout in a large cluster, in memory.

use std::sync::Arc;
use std::time::Instant;

use postern_model::{ClusterProgress, ClusterRecord, Formation, NodeRecord, NodeState, Timestamp};
use postern_planner::{Action, Goal, Node, NodeError, Observation, World, next_steps};

use super::report::Report;
use super::report::Target::AtMost;
use crate::{Lab, demo};

const NODES: usize = 10_000;

pub fn measure(_: &mut Lab, report: &mut Report) {
    let world = world_with_a_change_due();
    let plan = |(): &()| {
        let began = Instant::now();
        let steps = next_steps(&world);
        let elapsed = began.elapsed();
        assert!(matches!(&steps[..], [first] if matches!(first.action, Action::Begin(_))));
        elapsed.as_secs_f64() * 1e3
    };
    let times = report.in_turns(&[()], plan).remove(0);
    report.figure(
        "Planning the first batch of a rollout to 10,000 workers",
        "ms",
        &times,
        AtMost(50.0),
    );
}

/// Every worker is healthy, and runs the config of the file before.
fn world_with_a_change_due() -> World {
    let now = Timestamp::default();
    let read =
        |file: &str| ClusterRecord::new(postern_cluster::read(file).unwrap(), file.into(), now);
    let before = read(demo::CLUSTER);
    let worker = |number: usize| {
        let mut record = NodeRecord::new(&before.name, before.spec.pool("workers").unwrap(), now);
        record.name = format!("worker-{number}");
        record.state = NodeState::Configured;
        record.progress.config = Some(Goal::new(&before, []).unwrap().config_for(&record));
        record.progress.was_healthy = true;
        let seen = Observation {
            boot_id: record.name.clone(),
            talos: "v1.12.6".into(),
            trouble: None,
            health_changes: String::new(),
            etcd_runs: false,
            has_etcd_data: None,
            member_id: None,
            api_server: Err(NodeError::NotAsked),
            failing_controller: None,
        };
        Node {
            record: record.into(),
            is_busy: false,
            is_remembered: false,
            is_connected: true,
            agent_status: None,
            seen: Ok(seen),
            in_kubernetes: None,
            has_way_out: true,
            denied: Vec::new(),
            fetched: None,
            boot_id: None,
        }
    };
    World {
        gateway_without_mirror: None,
        now,
        watched_since: now,
        cluster: read(&demo::CLUSTER.replace("tier: general", "tier: new")).into(),
        progress: ClusterProgress {
            formation: Formation::Formed,
            ..Default::default()
        },
        nodes: (0..NODES).map(worker).collect(),
        etcd: Err(NodeError::NotAsked),
        cloud: Arc::default(),
        gone: Vec::new(),
        kubernetes: None,
    }
}
