//! What AWS says of each cluster's groups and instances, asked seldom and kept for a moment.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex};

use futures_util::future::join_all;
use postern_aws::{Access, Group, Hook, Stage, partition};
use postern_cluster::Cluster;
use postern_os::clock::now;

use crate::reach::Reached;
use crate::store::{InstanceRecord, NodeRecord};
use crate::{Core, lock};

const SECONDS_FRESH: i64 = 2;
const SECONDS_HOOKS_ARE_KEPT: i64 = 60;
/// By then a group shows a new instance.
const SECONDS_TO_BE_LISTED: i64 = 10;
/// EC2 shows a terminated instance for about this long, and a new one long before.
const SECONDS_TO_VANISH: i64 = 60 * 60;
/// One call's worth. Enrolments wait in the same queue, so the other suspects wait for later looks.
const ASKED_IN_A_LOOK: usize = 200;
/// Of those places, how many are kept for instances of which only the agent's silence is known.
const KEPT_FOR_THE_SILENT: usize = 50;

/// By cluster.
#[derive(Default)]
pub struct Clouds {
    seen: Mutex<HashMap<String, Arc<Cloud>>>,
    /// Held for a look, so that callers share it.
    turns: Mutex<HashMap<String, Arc<tokio::sync::Mutex<()>>>>,
}

#[derive(Clone)]
pub struct Cloud {
    pub at: i64,
    pub groups: Reached<Vec<Group>>,
    /// Each listed instance's stage, and when the hub first saw it there.
    pub stages: HashMap<String, (Stage, i64)>,
    /// By group: when they were asked for, and the hub's own.
    pub hooks: HashMap<String, (i64, Vec<Hook>)>,
    /// What EC2 itself has said so of.
    pub terminated: BTreeSet<String>,
    /// When EC2 was last asked about each suspect.
    pub asked: HashMap<String, i64>,
}

pub fn access(cluster: &Cluster) -> Option<Access> {
    let aws = cluster.aws.as_ref()?;
    let role = aws.role.as_ref().map(|role| format!("arn:{}:iam::{}:role/{role}", partition(&aws.region), aws.account));
    Some(Access { region: aws.region.clone(), role })
}

impl Default for Cloud {
    fn default() -> Self {
        Self {
            at: 0,
            groups: Ok(Vec::new()),
            stages: HashMap::new(),
            hooks: HashMap::new(),
            terminated: BTreeSet::new(),
            asked: HashMap::new(),
        }
    }
}

impl Cloud {
    pub fn group(&self, name: &str) -> Option<&Group> {
        self.groups.iter().flatten().find(|group| group.name == name)
    }

    pub fn stage(&self, node: &NodeRecord) -> Option<Stage> {
        self.stages.get(node.instance_id()?).map(|(stage, _)| *stage)
    }
}

impl Clouds {
    /// As it was last seen.
    pub fn group(&self, cluster: &str, name: &str) -> Option<Group> {
        lock(&self.seen).get(cluster)?.group(name).cloned()
    }
}

impl Core {
    /// For [`Clouds::group`]. Only the leader looks at the groups by itself.
    pub async fn catch_up_on_groups(&self, clusters: Vec<&Cluster>) {
        if !self.hubs.leads() {
            join_all(clusters.into_iter().map(|cluster| self.look_at_cloud(cluster, &[]))).await;
        }
    }

    pub async fn look_at_cloud(&self, cluster: &Cluster, nodes: &[&NodeRecord]) -> Arc<Cloud> {
        let turn = lock(&self.clouds.turns).entry(cluster.name.clone()).or_default().clone();
        let _turn = turn.lock().await;
        let last = lock(&self.clouds.seen).get(&cluster.name).cloned().unwrap_or_default();
        let (of_pools, of_nodes) =
            (cluster.pools.iter().flat_map(|pool| &pool.asg), nodes.iter().flat_map(|node| &node.instance));
        let names: BTreeSet<&String> = of_pools.chain(of_nodes.map(|instance| &instance.group)).collect();
        let Some(access) = access(cluster).filter(|_| !names.is_empty()) else { return Arc::default() };
        if now() - last.at < SECONDS_FRESH {
            return last;
        }

        let mut cloud = Cloud { at: now(), hooks: last.hooks.clone(), ..Cloud::default() };
        cloud.groups =
            self.list_groups(&access, &names.into_iter().cloned().collect::<Vec<_>>(), &mut cloud.hooks).await;
        for (id, stage) in cloud.groups.iter().flatten().flat_map(|group| &group.instances) {
            let since =
                last.stages.get(id).filter(|(earlier, _)| earlier == stage).map_or(cloud.at, |(_, since)| *since);
            cloud.stages.insert(id.clone(), (*stage, since));
        }
        self.find_terminated(&access, cluster, nodes, &mut cloud, &last).await;
        if cloud.groups.is_err() {
            cloud.stages.clone_from(&last.stages);
        }
        cloud.at = now();
        let cloud = Arc::new(cloud);
        lock(&self.clouds.seen).insert(cluster.name.clone(), cloud.clone());
        cloud
    }

    async fn list_groups(
        &self,
        access: &Access,
        names: &[String],
        hooks: &mut HashMap<String, (i64, Vec<Hook>)>,
    ) -> Reached<Vec<Group>> {
        let list = async {
            let client = self.aws.groups(access).await?;
            let groups = client.list(names).await?;
            let is_at_a_hook =
                |(_, stage): &(String, Stage)| matches!(stage, Stage::AtLaunchHook | Stage::AtTerminateHook);
            for Group { name, .. } in groups.iter().filter(|group| group.instances.iter().any(is_at_a_hook)) {
                if hooks.get(name).is_none_or(|(at, _)| now() - at > SECONDS_HOOKS_ARE_KEPT) {
                    hooks.insert(name.clone(), (now(), client.hooks(name).await?));
                }
            }
            Ok(groups)
        };
        list.await.map_err(|cause: postern_aws::Error| cause.to_string())
    }

    /// A missing entry or a silent agent is only a reason to ask EC2.
    async fn find_terminated(
        &self,
        access: &Access,
        cluster: &Cluster,
        nodes: &[&NodeRecord],
        cloud: &mut Cloud,
        last: &Cloud,
    ) {
        let mut suspects = Vec::new();
        for (node, instance) in nodes.iter().filter_map(|node| Some((*node, node.instance.as_ref()?))) {
            let (is_silent, stage) = (self.presence.agents.get(&node.id).is_none(), cloud.stage(node));
            let (is_unlisted, is_leaving) =
                (cloud.groups.is_ok() && stage.is_none(), stage.is_some_and(Stage::is_on_its_way_out));
            let was_listed =
                last.stages.contains_key(&instance.id) || cloud.at - node.created_at > SECONDS_TO_BE_LISTED;
            if last.terminated.contains(&instance.id) {
                cloud.terminated.insert(instance.id.clone());
            } else if is_leaving || (was_listed && (is_unlisted || is_silent)) {
                suspects.push(Suspect {
                    instance,
                    is_silent,
                    is_only_silent: !is_leaving && !is_unlisted,
                    is_unlisted,
                });
            }
        }
        cloud.asked = take_turns(&mut suspects, &last.asked, cloud.at);

        let answers = join_all(suspects.iter().map(|it| self.aws.describe(access, &it.instance.id))).await;
        for (Suspect { instance, is_silent, is_unlisted, .. }, answer) in suspects.into_iter().zip(answers) {
            let is_terminated = match answer {
                Ok(Some(found)) => ["shutting-down", "terminated"].contains(&found.state.as_str()),
                // It died while the hub was down. That its group is listed shows that this is the right account.
                Ok(None) => {
                    let is_here =
                        cluster.aws.as_ref().is_some_and(|aws| aws.place() == (&instance.account, &instance.region));
                    let is_old = cloud.at - instance.launched_at > SECONDS_TO_VANISH;
                    is_here && is_old && is_silent && is_unlisted && cloud.group(&instance.group).is_some()
                }
                Err(_) => false,
            };
            cloud.terminated.extend(is_terminated.then(|| instance.id.clone()));
        }
    }
}

struct Suspect<'a> {
    instance: &'a InstanceRecord,
    is_silent: bool,
    is_unlisted: bool,
    is_only_silent: bool,
}

/// Keeps the suspects whose turn it is, and returns when each will have been asked about.
fn take_turns(suspects: &mut Vec<Suspect<'_>>, asked: &HashMap<String, i64>, now: i64) -> HashMap<String, i64> {
    let since = |it: &Suspect<'_>| asked.get(&it.instance.id).copied().unwrap_or(now - SECONDS_FRESH);
    suspects.sort_by_cached_key(|it| (it.is_only_silent, since(it)));
    let (urgent, theirs) = (suspects.partition_point(|it| !it.is_only_silent), ASKED_IN_A_LOOK - KEPT_FOR_THE_SILENT);
    if urgent > theirs {
        suspects[theirs..].rotate_left(urgent - theirs);
    }
    let when = |(place, it): (usize, &Suspect<'_>)| {
        (it.instance.id.clone(), if place < ASKED_IN_A_LOOK { now } else { since(it) })
    };
    let asked = suspects.iter().enumerate().map(when).collect();
    suspects.truncate(ASKED_IN_A_LOOK);
    asked
}

#[cfg(test)]
#[test]
fn every_silent_instance_has_its_turn_and_one_that_is_leaving_does_not_wait() {
    let instance = |number: u32| {
        let [account, region, zone, group, image] = Default::default();
        InstanceRecord {
            id: format!("i-{number}"),
            account,
            region,
            zone,
            group,
            image,
            private_address: number.into(),
            launched_at: 0,
        }
    };
    let instances: Vec<_> = (0..10_000).map(instance).collect();
    for (leaving, looks) in [(1, 51), (1000, 180)] {
        let (mut asked, mut seen) = (HashMap::new(), BTreeSet::new());
        for look in 0..looks {
            let suspect = |(instance, place)| Suspect {
                instance,
                is_silent: true,
                is_unlisted: false,
                is_only_silent: place >= leaving,
            };
            let mut suspects: Vec<_> = instances.iter().rev().zip(0..).map(suspect).collect();
            asked = take_turns(&mut suspects, &asked, 1000 + look * 5);
            let urgent = suspects.iter().filter(|it| !it.is_only_silent).count();
            assert_eq!((suspects.len(), urgent), (200, leaving.min(150)));
            seen.extend(suspects.iter().map(|it| &it.instance.id));
        }
        assert_eq!(seen.len(), instances.len());
    }
}
