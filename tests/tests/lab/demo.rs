//! What someone may try in `./dev demo --stay`.

use postern_lab::{demo, eventually, lab_test};

use crate::clusters::*;

#[test]
#[ignore = "slow: ./dev test --all"]
fn a_group_is_scaled_an_instance_killed_a_node_replaced_and_a_backup_restored() {
    lab_test(&KUBERNETES, |lab| {
        let groups = demo::tell(lab);
        let both = [&groups.control, &groups.workers];
        let oldest_worker = || groups.workers.nodes()[0].id.clone();

        groups.obey("scale workers 3").unwrap();
        assert_settles(lab, &both, 4);
        groups.obey(&format!("kill {}", oldest_worker())).unwrap();
        assert_settles(lab, &both, 4);
        lab.cli(&format!("nodes replace {} --yes", oldest_worker()))
            .ok();
        assert_settles(lab, &both, 4);
        assert_eq!(groups.workers.instances().len(), 5);

        kubectl(lab, "create configmap before").ok();
        lab.cli("backups create prod").ok();
        groups
            .obey(&format!("kill {}", groups.control.nodes()[0].id))
            .unwrap();
        eventually("the hub sees it gone", || {
            lab.cli("backups restore prod latest --yes")
                .succeeded()
                .then_some(())
        });
        approve_first(lab, &groups.control, 1);
        assert_settles(lab, &both, 4);
        kubectl(lab, "get configmap before").ok();
    });
}
