//! Nodes join and are replaced on a cloud that has no hooks, and that uses names again.

use postern_proto::v1::Decision;

use crate::harness::{Agent, CLUSTER, Caller, TestHub, wait_for};

/// A cluster of three control planes and two workers, with its history so far cleared.
async fn healthy_cluster() -> (TestHub, Vec<Agent>) {
    let hub = TestHub::with_cluster(CLUSTER).await;
    let (mut agents, workers) =
        tokio::join!(hub.scale_up("control", 3), hub.scale_up("workers", 2));
    agents.extend(workers);
    hub.wait_until_healthy().await;
    let history = std::mem::take(&mut hub.nodes.state().history);
    assert_eq!(
        history
            .iter()
            .filter(|line| line.ends_with("joins etcd"))
            .count(),
        3,
        "{history:?}"
    );
    assert_eq!(
        history
            .iter()
            .filter(|line| line.ends_with("registers"))
            .count(),
        5,
        "{history:?}"
    );
    (hub, agents)
}

fn take(agents: &mut Vec<Agent>, name: &str) -> Agent {
    agents.remove(
        agents
            .iter()
            .position(|agent| agent.instance.node_name == name)
            .unwrap(),
    )
}

/// Has the hub replace a node, and returns the agent of the instance that takes its place and its name.
async fn replace(hub: &TestHub, old: Agent) -> Agent {
    let group = old.instance.group.clone().unwrap();
    hub.decide(&old.instance.node_name, Decision::Replace).await;
    let new = wait_for(async || {
        hub.cloud
            .refill(group.as_str())
            .pop()
            .ok_or("the instance runs")
    })
    .await;
    assert_eq!(new.node_name, old.instance.node_name);
    drop(old);
    let new = Agent::join(hub, new).await;
    hub.wait_until_healthy().await;
    new
}

#[tokio::test(flavor = "multi_thread")]
async fn a_worker_is_drained_and_its_node_is_deleted_before_its_namesake_joins() {
    let (hub, mut agents) = healthy_cluster().await;
    let new = replace(&hub, take(&mut agents, "workers-0")).await;

    assert_eq!(
        hub.nodes.state().history,
        [
            "workers-0 is drained",
            "workers-0 is deleted",
            "workers-0 registers"
        ]
    );
    let nodes = hub.list_nodes().await;
    let named = nodes.iter().find(|node| node.name == "workers-0").unwrap();
    assert_eq!(
        (nodes.len(), named.instance.as_ref().unwrap().id.as_str()),
        (5, new.instance.id.as_str())
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_control_plane_leaves_etcd_before_its_namesake_joins() {
    let (hub, mut agents) = healthy_cluster().await;
    let _new = replace(&hub, take(&mut agents, "control-1")).await;

    let steps = [
        "is drained",
        "leaves etcd",
        "is deleted",
        "joins etcd",
        "registers",
    ];
    assert_eq!(
        hub.nodes.state().history,
        steps.map(|step| format!("control-1 {step}"))
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn the_namesake_of_a_control_plane_that_died_waits_until_its_member_and_its_node_are_gone() {
    let (hub, mut agents) = healthy_cluster().await;
    let dead = take(&mut agents, "control-2");
    hub.nodes.state().is_kubernetes_down = true;
    hub.cloud.terminate(&dead.instance.id);
    drop(dead);
    let new = hub.cloud.refill("control").remove(0);
    let early = Caller::at(&hub, new.private_address.unwrap())
        .await
        .enrol_as(&new)
        .await;
    hub.assert_refused(early, "an earlier node named control-2 has not left yet")
        .await;

    hub.nodes.state().is_kubernetes_down = false;
    let _new = Agent::join(&hub, new).await;
    hub.wait_until_healthy().await;
    let steps = [
        "is removed from etcd",
        "is deleted",
        "joins etcd",
        "registers",
    ];
    assert_eq!(
        hub.nodes.state().history,
        steps.map(|step| format!("control-2 {step}"))
    );
}
