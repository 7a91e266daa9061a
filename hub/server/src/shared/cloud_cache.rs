//! What the cloud says of each cluster's groups and instances. It is asked seldom, and callers share its answers.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use futures_util::future::join_all;
use parking_lot::Mutex;
use postern_cloud::{Clouds, Fate, Group, GroupName, Hook, InstanceId, Scope, Stage};
use postern_model::{
    ClusterName, ClusterRecord, InstanceRecord, NodeId, NodeRecord, Timestamp, cloud_scope,
};
use postern_os::clock::Clock;
use postern_planner::CloudState;

use crate::base::presence::Presence;

/// The cloud is asked about one cluster at most this often.
pub const SECONDS_FRESH: i64 = 2;
const SECONDS_HOOKS_ARE_KEPT: i64 = 60;
/// By then a group shows a new instance.
const SECONDS_TO_BE_LISTED: i64 = 10;
/// For this long a cloud must keep saying that there is no such instance.
const SECONDS_MISSING: i64 = 10;
/// EC2 shows a terminated instance for about this long, and a new one long before.
const SECONDS_TO_VANISH: i64 = 60 * 60;
/// One call's worth of instances. Enrolments wait in the same queue, so the other suspects wait for later looks.
const ASKED_IN_A_LOOK: usize = 200;
/// Of those places, how many are kept for instances of which only the agent's silence is known.
const KEPT_FOR_THE_SILENT: usize = 50;

pub struct CloudCache {
    pub clouds: Clouds,
    presence: Arc<Presence>,
    clock: Arc<dyn Clock>,
    latest: Mutex<HashMap<ClusterName, Arc<Look>>>,
    /// A cluster's lock is held during a look.
    turns: Mutex<HashMap<ClusterName, Arc<tokio::sync::Mutex<()>>>>,
}

#[derive(Default)]
struct Look {
    state: Arc<CloudState>,
    hooks: HooksByGroup,
    inquiries: Inquiries,
}

#[derive(Default)]
struct Inquiries {
    /// When the cloud was last asked about each suspect.
    asked: HashMap<InstanceId, Timestamp>,
    /// Since when it has said of one that there is no such instance.
    missing: HashMap<InstanceId, Timestamp>,
}

/// The hub's own hooks, with the time when they were listed.
type HooksByGroup = HashMap<GroupName, (Timestamp, Vec<Hook>)>;

/// An instance that may have been terminated.
struct Suspect<'a> {
    node: &'a NodeId,
    instance: &'a InstanceRecord,
    is_silent: bool,
    is_unlisted: bool,
    /// Whether its group has dropped it or is terminating it. Otherwise only its agent is silent.
    is_urgent: bool,
}

impl CloudCache {
    pub fn new(clouds: Clouds, presence: Arc<Presence>, clock: Arc<dyn Clock>) -> Self {
        Self {
            clouds,
            presence,
            clock,
            latest: Mutex::default(),
            turns: Mutex::default(),
        }
    }

    /// The cluster as it was last seen.
    pub fn last_seen(&self, cluster: &ClusterName) -> Arc<CloudState> {
        self.last_look(cluster).state.clone()
    }

    pub fn hook(&self, cluster: &ClusterName, group: &GroupName, stage: Stage) -> Option<Hook> {
        self.last_look(cluster)
            .hooks
            .get(group)?
            .1
            .iter()
            .find(|hook| hook.stage == stage)
            .cloned()
    }

    /// Makes [`Self::last_seen`] current, at a hub that does not lead and so does not look by itself.
    pub async fn refresh(&self, clusters: &[Arc<ClusterRecord>]) {
        join_all(
            clusters
                .iter()
                .map(|cluster| self.look(cluster, &[], SECONDS_FRESH)),
        )
        .await;
    }

    /// Asks the cloud, unless its last answer is less than `max_age` seconds old.
    pub async fn look(
        &self,
        cluster: &ClusterRecord,
        nodes: &[Arc<NodeRecord>],
        max_age: i64,
    ) -> Arc<CloudState> {
        let Some(scope) = scope_with_groups_of(cluster, nodes) else {
            return Arc::default();
        };
        let if_fresh = || {
            Some(self.last_seen(&cluster.name)).filter(|last| self.clock.now() - last.at < max_age)
        };
        if let Some(state) = if_fresh() {
            return state;
        }
        let turn = self
            .turns
            .lock()
            .entry(cluster.name.clone())
            .or_default()
            .clone();
        let _turn = turn.lock().await;
        if let Some(state) = if_fresh() {
            return state;
        }

        let last = self.last_look(&cluster.name);
        let mut hooks = last.hooks.clone();
        let mut state = CloudState {
            at: self.clock.now(),
            ..CloudState::default()
        };
        state.groups = self.list_groups(&scope, &mut hooks).await;
        for (id, stage) in state
            .groups
            .iter()
            .flatten()
            .flat_map(|group| &group.instances)
        {
            let unchanged = last
                .state
                .stages
                .get(id)
                .filter(|(earlier, _)| earlier == stage);
            state
                .stages
                .insert(id.clone(), unchanged.copied().unwrap_or((*stage, state.at)));
        }
        let inquiries = self.find_terminated(&scope, nodes, &mut state, &last).await;
        if state.groups.is_err() {
            state.stages.clone_from(&last.state.stages);
        }
        state.at = self.clock.now();
        let state = Arc::new(state);
        self.latest.lock().insert(
            cluster.name.clone(),
            Look {
                state: state.clone(),
                hooks,
                inquiries,
            }
            .into(),
        );
        state
    }

    fn last_look(&self, cluster: &ClusterName) -> Arc<Look> {
        self.latest.lock().get(cluster).cloned().unwrap_or_default()
    }

    async fn list_groups(
        &self,
        scope: &Scope,
        hooks: &mut HooksByGroup,
    ) -> postern_cloud::Result<Vec<Group>> {
        let cloud = self.clouds.get(scope.provider)?;
        let groups = cloud.groups(scope).await?;
        let Some(lifecycle) = cloud.hooks() else {
            return Ok(groups);
        };
        for Group {
            name, instances, ..
        } in &groups
        {
            let now = self.clock.now();
            let is_needed = instances.iter().any(|(_, stage)| stage.is_at_a_hook());
            if is_needed
                && hooks
                    .get(name)
                    .is_none_or(|(at, _)| now - *at > SECONDS_HOOKS_ARE_KEPT)
            {
                hooks.insert(name.clone(), (now, lifecycle.list(scope, name).await?));
            }
        }
        Ok(groups)
    }

    /// A missing entry or a silent agent is only a reason to ask about an instance.
    async fn find_terminated(
        &self,
        scope: &Scope,
        nodes: &[Arc<NodeRecord>],
        state: &mut CloudState,
        last: &Look,
    ) -> Inquiries {
        let mut suspects = Vec::new();
        for node in nodes {
            let Some(instance) = &node.instance else {
                continue;
            };
            let stage = state.stage(node);
            let is_silent = !self.presence.is_connected(&node.id);
            let is_unlisted = state.groups.is_ok() && stage.is_none();
            let is_terminating = stage.is_some_and(Stage::is_terminating);
            let was_listed = last.state.stages.contains_key(&instance.id)
                || state.at - node.created_at > SECONDS_TO_BE_LISTED;
            if last.state.is_terminated(node) {
                state.terminated.insert(node.id.clone());
            } else if is_terminating || (was_listed && (is_unlisted || is_silent)) {
                suspects.push(Suspect {
                    node: &node.id,
                    instance,
                    is_silent,
                    is_unlisted,
                    is_urgent: is_terminating || is_unlisted,
                });
            }
        }
        let asked = take_turns(&mut suspects, &last.inquiries.asked, state.at);
        let mut missing = last.inquiries.missing.clone();
        missing.retain(|id, _| asked.contains_key(id));

        let describe =
            |instance| async move { self.clouds.get(scope.provider)?.fate(scope, instance).await };
        let answers = join_all(suspects.iter().map(|suspect| describe(suspect.instance))).await;
        for (
            Suspect {
                node,
                instance,
                is_silent,
                is_unlisted,
                ..
            },
            answer,
        ) in suspects.into_iter().zip(answers)
        {
            let is_terminated = match answer {
                Ok(Fate::Ended) => true,
                Ok(Fate::Missing) => {
                    let since = *missing.entry(instance.id.clone()).or_insert(state.at);
                    is_silent && state.at - since >= SECONDS_MISSING
                }
                // It died while the hub was down. That its group is listed shows that this is the right account.
                Ok(Fate::NotShown) => {
                    let is_here =
                        instance.account == scope.account && instance.region == scope.region;
                    let is_old = state.at - instance.launched_at > SECONDS_TO_VANISH;
                    is_here
                        && is_old
                        && is_silent
                        && is_unlisted
                        && state.group(&instance.group).is_some()
                }
                Ok(Fate::Exists) => {
                    missing.remove(&instance.id);
                    false
                }
                Err(_) => false,
            };
            if is_terminated {
                state.terminated.insert(node.clone());
            }
        }
        Inquiries { asked, missing }
    }
}

/// A node's group is listed even if the file no longer names it. `None` if there is no group to list.
fn scope_with_groups_of(cluster: &ClusterRecord, nodes: &[Arc<NodeRecord>]) -> Option<Scope> {
    let scope = cloud_scope(&cluster.spec)?;
    let of_nodes = nodes
        .iter()
        .flat_map(|node| &node.instance)
        .map(|instance| &instance.group);
    let mut groups = BTreeSet::new();
    groups.extend(scope.groups.iter().chain(of_nodes));
    let groups: Vec<GroupName> = groups.into_iter().cloned().collect();
    (!groups.is_empty()).then_some(Scope { groups, ..scope })
}

/// Keeps the suspects whose turn it is, and returns when each suspect will have been asked about.
fn take_turns(
    suspects: &mut Vec<Suspect<'_>>,
    asked: &HashMap<InstanceId, Timestamp>,
    now: Timestamp,
) -> HashMap<InstanceId, Timestamp> {
    let last_asked = |it: &Suspect<'_>| {
        asked
            .get(&it.instance.id)
            .copied()
            .unwrap_or(now - SECONDS_FRESH)
    };
    suspects.sort_by_cached_key(|it| (!it.is_urgent, last_asked(it)));
    let urgent = suspects.partition_point(|it| it.is_urgent);
    let places_for_urgent = ASKED_IN_A_LOOK - KEPT_FOR_THE_SILENT;
    if urgent > places_for_urgent {
        suspects[places_for_urgent..].rotate_left(urgent - places_for_urgent);
    }
    let when = |(place, it): (usize, &Suspect<'_>)| {
        (
            it.instance.id.clone(),
            if place < ASKED_IN_A_LOOK {
                now
            } else {
                last_asked(it)
            },
        )
    };
    let asked = suspects.iter().enumerate().map(when).collect();
    suspects.truncate(ASKED_IN_A_LOOK);
    asked
}

#[cfg(test)]
#[test]
fn every_silent_instance_has_its_turn_and_one_that_is_leaving_does_not_wait() {
    let instance = |number: u32| {
        let (account, region, zone, group, image, launched_at) = Default::default();
        let id = format!("i-{number}").into();
        InstanceRecord {
            provider: Default::default(),
            provider_id: None,
            id,
            account,
            region,
            zone,
            group,
            image,
            machine_type: None,
            private_address: number.into(),
            launched_at,
        }
    };
    let instances: Vec<_> = (0..10_000).map(instance).collect();
    let node = NodeId::default();
    for (leaving, looks) in [(1, 51), (1000, 180)] {
        let mut asked = HashMap::new();
        let mut seen = BTreeSet::new();
        for look in 0..looks {
            let suspect = |(instance, place)| Suspect {
                node: &node,
                instance,
                is_silent: true,
                is_unlisted: false,
                is_urgent: place < leaving,
            };
            let mut suspects: Vec<_> = instances.iter().rev().zip(0..).map(suspect).collect();
            asked = take_turns(&mut suspects, &asked, Timestamp(1000 + look * 5));
            let urgent = suspects.iter().filter(|it| it.is_urgent).count();
            assert_eq!((suspects.len(), urgent), (200, leaving.min(150)));
            seen.extend(suspects.iter().map(|it| &it.instance.id));
        }
        assert_eq!(seen.len(), instances.len());
    }
}
