//! The check of the backups that a cluster could be brought back from: its etcd's, and the hub's.

use postern_model::{Diagnostic, Timestamp};

use super::{Check, CheckKind};

/// A backup may wait for others, and take a while itself.
const SECONDS_OF_GRACE: i64 = 15 * 60;

/// The backups of one thing.
pub struct BackupReport {
    /// "etcd" or "the hub".
    pub of: &'static str,
    /// The seconds between two, if they are on a schedule.
    pub every: Option<i64>,
    pub latest: Option<Timestamp>,
    /// Why the last attempt failed, if it did.
    pub failure: Option<String>,
}

/// `watched_since` is since when a hub could have taken one.
pub fn check_backups(reports: &[BackupReport], now: Timestamp, watched_since: Timestamp) -> Check {
    let mut problems: Vec<Diagnostic> = Vec::new();
    let mut ages = Vec::new();
    for BackupReport {
        of,
        every,
        latest,
        failure,
    } in reports
    {
        let is_overdue = latest.zip(*every).is_some_and(|(latest, every)| {
            let due = (latest + every).max(watched_since);
            now - due > SECONDS_OF_GRACE
        });
        if let Some(failure) = failure {
            problems.push(failure.as_str().into());
        } else if is_overdue {
            problems.push(format!("the backup of {of} is overdue").into());
        }
        ages.push(match (latest, every) {
            (Some(latest), _) => format!("{of} {} min ago", (now - *latest).max(0) / 60),
            (None, Some(_)) => format!("{of} not yet"),
            (None, None) => format!("{of} never"),
        });
    }
    Check::new(CheckKind::Backups, ages.join(", "), problems)
}

#[cfg(test)]
#[test]
fn a_backup_is_overdue_only_once_a_hub_has_had_the_time_to_take_it() {
    let is_ok = |now: i64, watched_since: i64| {
        let report = BackupReport {
            of: "etcd",
            every: Some(3600),
            latest: Some(Timestamp(0)),
            failure: None,
        };
        check_backups(&[report], Timestamp(now), Timestamp(watched_since)).ok
    };
    assert_eq!(
        [
            is_ok(4500, 0),
            is_ok(4501, 0),
            is_ok(9000, 8500),
            is_ok(9500, 8500)
        ],
        [true, false, true, false]
    );
}
