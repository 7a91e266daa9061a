//! A cluster follows its groups, whatever they do.

use std::sync::Arc;
use std::time::Duration;

use postern_cloud::Provider;
use postern_lab::clouds::{Cloud, ScalingGroup};
use postern_lab::talos::TalosNode;
use postern_lab::{Lab, wait_until, within};

use super::{file, start, workers};
use crate::assert_has;
use crate::clusters::{approve_first, assert_settles, kubectl, wait_for_health};
use crate::groups::run_pod;

/// Waits until `node` is gone, and the group is as large as `size` again. Returns its newest node.
fn heir_of(node: &Arc<TalosNode>, group: &dyn ScalingGroup, size: usize) -> Arc<TalosNode> {
    within(Duration::from_secs(180), "it is replaced", || {
        let mut nodes = group.nodes();
        let is_replaced = nodes.len() == size && nodes.iter().all(|it| !Arc::ptr_eq(it, node));
        nodes.pop().filter(|_| is_replaced)
    })
}

on_clouds!(
    #[ignore = "slow: ./dev test --all"]
    a_cluster_forms_scales_and_outlives_spot_and_a_dead_control_plane,
    crate::clusters::KUBERNETES,
    Aws,
    Gcp,
    Azure
);
fn a_cluster_forms_scales_and_outlives_spot_and_a_dead_control_plane(lab: &mut Lab, cloud: Cloud) {
    lab.real_control_planes();
    lab.start_balancer();
    start(lab, &cloud);
    let (control, workers) = (
        cloud.group(lab, "prod-control", 3, 3),
        cloud.group(lab, "prod-workers", 1, 1),
    );
    let groups = [&*control, &*workers];
    approve_first(lab, &*control, 3);
    assert_settles(lab, &groups, 4);
    kubectl(lab, "create configmap early").ok();

    workers.resize(3);
    assert_settles(lab, &groups, 6);
    let surplus = workers.nodes().remove(0);
    workers.delete(&surplus);
    assert_settles(lab, &groups, 5);

    let spot = workers.nodes().remove(0);
    run_pod(lab, "job", &spot);
    workers.give_spot_notice(&spot);
    heir_of(&spot, &*workers, 2);
    assert_settles(lab, &groups, 5);
    assert_eq!(kubectl(lab, "get pods -o name").ok(), "");
    assert_has(&lab.cli("audit").ok(), "its agent reports a Spot notice");

    let victim = control.nodes().remove(0);
    let uid = |node: &TalosNode| {
        kubectl(
            lab,
            &format!("get node {} -o jsonpath={{.metadata.uid}}", node.id),
        )
        .ok()
    };
    let earlier = uid(&victim);
    control.kill(&victim);
    let heir = heir_of(&victim, &*control, 3);
    assert_eq!(
        heir.id == victim.id,
        cloud.provider != Provider::Aws,
        "only AWS never uses a name again"
    );
    heir.wait_until_healthy();
    assert_settles(lab, &groups, 5);
    assert_ne!(uid(&heir), earlier);
    wait_for_health(lab, "prod", &["3 of 3 members healthy"]);
    let members = lab.cli("connect prod -- talosctl etcd members").ok();
    assert!(
        members.lines().count() == 4 && members.contains(&format!("{}:", heir.host.address)),
        "{members}"
    );

    let old = control.nodes().remove(0);
    lab.cli(&format!("nodes replace {} --yes", old.id)).ok();
    heir_of(&old, &*control, 3).wait_until_healthy();
    assert_settles(lab, &groups, 5);
    assert_has(&kubectl(lab, "get configmaps").ok(), "early");
    assert_eq!(cloud.state().too_soon, 0);
}

on_clouds!(
    a_throttled_or_partial_listing_removes_nobody,
    [],
    Aws,
    Gcp,
    Azure
);
fn a_throttled_or_partial_listing_removes_nobody(lab: &mut Lab, cloud: Cloud) {
    start(lab, &cloud);
    let group = workers(lab, &cloud, 3);
    let [silent, dead] = [0, 1].map(|number| group.nodes().remove(number));
    let ids = || Vec::from_iter(lab.list("nodes list").iter().map(|it| it["id"].clone()));
    let before = ids();
    let dead_id = lab.json(&format!("nodes show {}", dead.id))["id"].take();

    cloud.break_listings(true);
    silent.power_off();
    wait_for_health(lab, "prod", &["not listed"]);
    assert_eq!(ids(), before);

    cloud.state().unlisted = Some(silent.id.clone());
    cloud.break_listings(false);
    group.kill(&dead);
    wait_until("the dead one has left", || !ids().contains(&dead_id));
    let now = ids();
    assert!(
        before.iter().all(|id| now.contains(id) == (*id != dead_id)),
        "{now:?}"
    );
    assert_eq!(cloud.state().too_soon, 0);
}

on_clouds!(
    #[ignore = "slow: ./dev test --all"]
    a_node_whose_agent_is_there_outlives_its_clouds_word_that_it_is_not,
    [],
    Gcp,
    Azure
);
fn a_node_whose_agent_is_there_outlives_its_clouds_word_that_it_is_not(
    lab: &mut Lab,
    cloud: Cloud,
) {
    start(lab, &cloud);
    let group = workers(lab, &cloud, 2);
    let [live, dead] = [0, 1].map(|number| group.nodes().remove(number));
    cloud.state().denies_all = true;
    group.kill(&dead);
    wait_for_health(lab, "prod", &["there is no such group"]);
    wait_until("the dead one has left", || {
        lab.list("nodes list").len() == 1
    });
    lab.wait_for_node(&live.id, "configured");
    assert!(
        !lab.cli(&format!("nodes show {}", live.id))
            .ok()
            .contains("leaving")
    );
}

on_clouds!(
    an_instance_that_is_made_anew_under_its_old_id_is_a_new_node,
    [],
    Gcp
);
fn an_instance_that_is_made_anew_under_its_old_id_is_a_new_node(lab: &mut Lab, cloud: Cloud) {
    cloud.state().keeps_ids = true;
    start(lab, &cloud);
    let group = workers(lab, &cloud, 1);
    let old = group.nodes().remove(0);
    let earlier = lab.wait_for_node(&old.id, "configured");
    let launch = cloud.state().machines[0].created_at;
    wait_until("a second has passed", || postern_os::clock::now() > launch);

    group.kill(&old);
    heir_of(&old, &*group, 1).wait_until_healthy();
    let node = lab.wait_for_node(&old.id, "configured");
    assert_ne!(node["id"], earlier["id"]);
    assert_eq!(lab.list("nodes list").len(), 1);
    assert!(!lab.cli("nodes list").ok().contains("ALERT"));
}

on_clouds!(
    a_set_is_refilled_after_an_eviction_and_not_after_a_deletion,
    [],
    Azure
);
fn a_set_is_refilled_after_an_eviction_and_not_after_a_deletion(lab: &mut Lab, cloud: Cloud) {
    start(lab, &cloud);
    lab.apply(&(file(&cloud) + "rollout: {drain: 1s}\n")).ok();
    let group = workers(lab, &cloud, 2);
    let [deleted, evicted] = [0, 1].map(|number| group.nodes().remove(number));

    // The stand-in would wait for ten minutes, were the agent not to release it.
    group.delete(&deleted);
    wait_until("it has ended", || group.nodes().len() == 1);

    group.give_spot_notice(&evicted);
    heir_of(&evicted, &*group, 1).wait_until_healthy();
    assert_eq!(cloud.state().groups["prod-workers"].size, 1);
    assert_has(
        &lab.cli("audit").ok(),
        "prod-workers is asked for 1 instances",
    );
}
