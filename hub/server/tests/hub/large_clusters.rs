//! In a large cluster the hub asks few workers at a time, and takes no step on an old answer.

use postern_proto::v1::Decision;

use crate::harness::{Agent, CLUSTER, TestHub, wait_for};

const WORKERS: usize = 150;

async fn large_cluster() -> (TestHub, Vec<Agent>) {
    let hub = TestHub::with_cluster(CLUSTER).await;
    let mut agents = hub.scale_up("control", 1).await;
    hub.wait_until_healthy().await;
    agents.extend(hub.scale_up("workers", WORKERS).await);
    wait_until_healthy(&hub).await;
    (hub, agents)
}

/// It moves the clock, since `health` keeps the list of Kubernetes's Nodes for half a minute.
async fn wait_until_healthy(hub: &TestHub) {
    wait_for(async || {
        hub.clock.advance(1);
        hub.check_healthy().await
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn health_asks_no_worker_says_how_old_its_answers_are_and_still_finds_a_failure() {
    let (hub, _agents) = large_cluster().await;
    let before = hub.nodes.state().questions_to_workers;
    for _ in 0..20 {
        let nodes = hub.health().await.checks.remove(0);
        assert!(
            nodes
                .summary
                .starts_with("151 of 151 configured and healthy (150 as they were up to "),
            "{nodes:?}"
        );
    }
    // The reconciler may still ask each new worker once or twice.
    assert!(hub.nodes.state().questions_to_workers - before < 4 * WORKERS);

    hub.nodes.state().failing.insert("workers-77".into());
    hub.clock.advance(10 * 60);
    assert!(
        hub.check_healthy().await.is_err(),
        "answers that are ten minutes old say nothing"
    );
    wait_for(async || {
        let problems = hub.health().await.checks.remove(0).problems;
        if problems.len() == 1 && problems[0].starts_with("workers-77: kubelet is") {
            Ok(())
        } else {
            Err(problems)
        }
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rollout_tries_one_worker_first_and_reaches_each_once() {
    let (hub, _agents) = large_cluster().await;
    hub.nodes.state().history.clear();
    let file = CLUSTER.replace("asg: workers,", "asg: workers, labels: {tier: new},");
    hub.apply(&format!("{file}rollout: {{workers: 100, settle: 5m}}"))
        .await;

    let changed = || hub.nodes.state().history.len();
    for expected in [1, 101, WORKERS] {
        let is_settling = |problem: &String| problem.ends_with("it must stay healthy for 300 s");
        wait_for(async || {
            let rollout = hub
                .health()
                .await
                .checks
                .into_iter()
                .find(|check| check.name == "rollout")
                .unwrap();
            let is_batch_made =
                changed() >= expected && rollout.problems.first().is_some_and(is_settling);
            if is_batch_made {
                Ok(())
            } else {
                Err((changed(), rollout))
            }
        })
        .await;
        assert_eq!(changed(), expected);
        // Until the batch has ended: a node's time counts from when it is first seen to be well.
        wait_for(async || {
            hub.clock.advance(10);
            let is_over = changed() > expected || hub.check_healthy().await.is_ok();
            if is_over { Ok(()) } else { Err(changed()) }
        })
        .await;
    }
    let mut history = hub.nodes.state().history.clone();
    history.sort();
    history.dedup();
    assert_eq!((history.len(), changed()), (WORKERS, WORKERS));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_replacement_waits_for_a_new_worker_that_has_failed_since_it_was_last_asked() {
    let (hub, _agents) = large_cluster().await;
    hub.clock.advance(1);
    let _newest = hub.scale_up("workers", 1).await;
    wait_until_healthy(&hub).await;
    hub.nodes.state().history.clear();
    hub.nodes.state().failing.insert("workers-150".into());

    hub.decide("workers-3", Decision::Replace).await;
    wait_for(async || {
        let problems = hub.health().await.checks.remove(0).problems;
        let is_waiting = problems
            .iter()
            .any(|it| it == "workers-3: it is next to leave, but workers-150 is not well yet");
        if is_waiting { Ok(()) } else { Err(problems) }
    })
    .await;
    assert_eq!(hub.nodes.state().history, [""; 0]);
}
