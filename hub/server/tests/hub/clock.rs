//! A clock that is far ahead for a while.

use postern_proto::v1;

use crate::harness::{TestHub, wait_for};

const EIGHT_DAYS: i64 = 8 * 24 * 60 * 60;

#[tokio::test(flavor = "multi_thread")]
async fn backups_go_on_once_the_clock_is_right_again() {
    let hub = TestHub::start_with(|it| {
        it.backups = postern_cluster::Backups {
            every: Some(1),
            keep: 100,
        }
    })
    .await;
    let wait_for_one = async |is_it: &dyn Fn(i64) -> bool| {
        wait_for(async || {
            let backups = hub
                .admin()
                .list_backups(v1::ClusterName::default())
                .await
                .unwrap()
                .into_inner()
                .backups;
            if backups
                .first()
                .is_some_and(|latest| is_it(latest.created_at))
            {
                Ok(())
            } else {
                Err(backups)
            }
        })
        .await;
    };
    let began = postern_os::clock::now();

    hub.clock.advance(EIGHT_DAYS);
    wait_for_one(&|at| at >= began + EIGHT_DAYS).await;
    hub.clock.advance(-EIGHT_DAYS);

    let mended = postern_os::clock::now();
    wait_for_one(&|at| (mended..began + EIGHT_DAYS).contains(&at)).await;
}
