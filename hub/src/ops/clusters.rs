//! Applying, showing and deleting clusters.

use anyhow::Context;
use postern_cluster::{Cluster, Included, Role};
use postern_policy::Mode;
use postern_proto::text::{now, printable};
use postern_proto::v1::{self, ApplyClusterReply, ApplyClusterRequest, GetClusterReply, TemporaryRule};
use postern_talos::Secrets;
use postern_talos::config::Shape;
use secrecy::{ExposeSecret, SecretString};

use crate::error::{Error, Result};
use crate::keys::new_id;
use crate::store::{Actor, ClusterRecord, NodeRecord, State, Tx, place};
use crate::{Core, blocking};

impl Core {
    pub async fn apply(&self, actor: &Actor, request: ApplyClusterRequest) -> Result<ApplyClusterReply> {
        let dry_run = request.dry_run;
        let (file, spec) = blocking(move || read(request)).await??;
        // What takes a while is done before the transaction.
        let kept_shape = self.store.read().await?.find_cluster(&spec.name).await?.and_then(|old| old.shape);
        let spec = blocking(move || check_shape(&spec, kept_shape).map(|()| spec)).await??;
        let mut new_secrets = None;
        if spec.talos.is_some() && kept_shape.is_none() && !dry_run {
            let secrets = blocking(Secrets::generate).await?.map_err(anyhow::Error::from)?.to_yaml();
            new_secrets =
                Some(self.keys.sealer.seal(&place(&spec.name, "secrets"), secrets.expose_secret().as_bytes())?);
        }

        let mut tx = if dry_run { self.store.read().await? } else { self.store.write().await? };
        let (old, nodes) = (tx.find_cluster(&spec.name).await?, tx.nodes(Some(&spec.name)).await?);
        self.check_fits(&mut tx, &spec, &nodes).await?;
        let old_spec = old.as_ref().map(|old| &old.spec);
        let bypasses = |spec: &Cluster| spec.egress.mode == Mode::Bypass;
        if old_spec.is_some_and(|old| bypasses(old) != bypasses(&spec))
            && nodes.iter().any(|node| node.state == State::Configured)
        {
            let why = "`egress.mode` cannot change to or from `bypass` while there are configured nodes: \
                       their configs name a resolver";
            return Err(Error::Conflict(why.into()));
        }
        let mut reply = ApplyClusterReply {
            cluster: spec.name.clone(),
            created: old.is_none(),
            changes: spec.changes_from(old_spec),
            warnings: spec
                .warnings()
                .into_iter()
                .chain(old_spec.and_then(|old| stale_configs(old, &spec, &nodes)))
                .collect(),
            broken_flows: Vec::new(),
        };
        if dry_run {
            reply.broken_flows = self.broken_flows(tx, old_spec, &spec).await?;
        } else if old.as_ref().is_none_or(|old| old.file != file || old.spec != spec) {
            self.revoke_tokens_of_changed_pools(&mut tx, actor, old_spec, &spec).await?;
            tx.audit(actor, "cluster applied", &spec.name, &format!("{} changes", reply.changes.len())).await?;
            let sealed_secrets = old.as_ref().and_then(|old| old.sealed_secrets.clone()).or(new_secrets);
            let shape =
                old.as_ref().and_then(|old| old.shape).or(spec.talos.as_ref().map(|talos| Shape::of(&talos.version)));
            if shape.is_some() && sealed_secrets.is_none() {
                return Err(Error::TryAgain("the cluster was deleted while this was applied; apply it again".into()));
            }
            tx.save_cluster(&ClusterRecord {
                spec,
                revision: new_id(),
                file,
                shape,
                sealed_secrets,
                updated_at: now(),
            })
            .await?;
            tx.commit().await?;
        }
        Ok(reply)
    }

    pub async fn list_clusters(&self) -> Result<Vec<v1::Cluster>> {
        let (mut tx, mut views) = (self.store.read().await?, Vec::new());
        for cluster in tx.clusters().await? {
            views.push(view(&mut tx, &cluster).await?);
        }
        Ok(views)
    }

    pub async fn get_cluster(&self, name: &str) -> Result<GetClusterReply> {
        let mut tx = self.store.read().await?;
        let cluster = tx.cluster(name).await?;
        Ok(GetClusterReply { cluster: Some(view(&mut tx, &cluster).await?), text: cluster.file.clone() })
    }

    pub async fn delete_cluster(&self, actor: &Actor, name: &str) -> Result<()> {
        let mut tx = self.store.write().await?;
        tx.cluster(name).await?;
        if let count @ 1.. = tx.nodes(Some(name)).await?.len() {
            return Err(Error::Conflict(format!(
                "cluster {name} still has nodes ({count}); `postern nodes forget` them first"
            )));
        }
        tx.delete_cluster(name).await?;
        tx.audit(actor, "cluster deleted", name, "").await?;
        tx.commit().await
    }

    pub async fn export_secrets(&self, actor: &Actor, name: &str) -> Result<SecretString> {
        let mut tx = self.store.write().await?;
        let secrets = self.secrets_of(&*tx.cluster(name).await?)?;
        tx.audit(actor, "secrets exported", name, "").await?;
        tx.commit().await.map(|()| secrets.to_yaml())
    }

    pub fn secrets_of(&self, cluster: &ClusterRecord) -> Result<Secrets> {
        let name = &cluster.spec.name;
        let none = || Error::NotFound(format!("cluster {name} has no Talos pool, and so no secrets"));
        let yaml = self.keys.sealer.open(&place(name, "secrets"), cluster.sealed_secrets.as_ref().ok_or_else(none)?)?;
        let secrets = str::from_utf8(yaml.expose_secret()).ok().and_then(|yaml| Secrets::from_yaml(yaml).ok());
        Ok(secrets.with_context(|| format!("the secrets of cluster {name} are damaged"))?)
    }

    /// What a file cannot know by itself: this hub's tunnel range, its other clusters, and the nodes that there are.
    async fn check_fits(&self, tx: &mut Tx, spec: &Cluster, nodes: &[NodeRecord]) -> Result<()> {
        let tunnel = self.tunnel_range;
        let mut direct = spec.pools.iter().flat_map(|pool| spec.direct_ranges(pool.role));
        if let Some(range) = direct.find(|range| range.contains(&tunnel) || tunnel.contains(range)) {
            return Err(Error::Conflict(format!(
                "{range} stays off the tunnel, and overlaps the tunnel's own range {tunnel}"
            )));
        }
        for other in tx.clusters().await?.iter().map(|other| &other.spec) {
            let is_theirs = |asg: &&String| other.pools.iter().any(|pool| pool.asg.as_ref() == Some(asg));
            let shared = spec.pools.iter().filter_map(|pool| pool.asg.as_ref()).find(is_theirs);
            if let Some(asg) = shared.filter(|_| other.name != spec.name && other.aws == spec.aws) {
                return Err(Error::Conflict(format!("the group {asg:?} already belongs to cluster {}", other.name)));
            }
        }
        match nodes.iter().find(|node| spec.pool(&node.pool).is_none_or(|pool| pool.role != node.role)) {
            Some(NodeRecord { name, pool, role, .. }) => Err(Error::Conflict(format!(
                "pool {pool} must stay, with role {role}, while it has nodes such as {name}; \
                 `postern nodes forget` them first"
            ))),
            None => Ok(()),
        }
    }
}

fn read(ApplyClusterRequest { file_name, text, files, .. }: ApplyClusterRequest) -> Result<(String, Cluster)> {
    let mut load = |path: &str| {
        let found = files.iter().filter(|file| file.path == path);
        let found: Vec<_> = found.map(|file| Included { name: file.name.clone(), text: file.text.clone() }).collect();
        if found.is_empty() { Err(format!("the request holds no file for {path:?}")) } else { Ok(found) }
    };
    let spec = postern_cluster::read_with(&text, &mut load);
    Ok((text, spec.map_err(|fault| Error::Invalid(printable(&fault.in_file(file_name))))?))
}

/// A file is tried in the shape of a new cluster, and this one may keep an older.
fn check_shape(spec: &Cluster, kept: Option<Shape>) -> Result<()> {
    let mut pools = spec.pools.iter().filter(|pool| pool.role != Role::Host && kept.is_some());
    pools.try_for_each(|pool| spec.example_config(pool, &Secrets::stand_in(), kept).map(drop).map_err(Error::Conflict))
}

/// A warning, if a change will not reach the nodes that already have their configs.
fn stale_configs(old: &Cluster, new: &Cluster, nodes: &[NodeRecord]) -> Option<String> {
    let inputs = |spec: &Cluster, pool: &str| {
        let pool = spec.pool(pool).map(|pool| (pool.labels.clone(), pool.install_disk.clone(), pool.patches.clone()));
        (spec.talos.clone(), spec.network.nodes.clone(), pool)
    };
    let configured = nodes.iter().filter(|node| node.state == State::Configured);
    let count = configured.filter(|node| inputs(old, &node.pool) != inputs(new, &node.pool)).count();
    (count > 0)
        .then(|| format!("{count} configured nodes keep the machine config that they have; new nodes get the new one"))
}

async fn view(tx: &mut Tx, cluster: &ClusterRecord) -> Result<v1::Cluster> {
    let (spec, talos) = (&cluster.spec, cluster.spec.talos.as_ref());
    let nodes = tx.nodes(Some(&spec.name)).await?;
    let pools = spec.pools.iter().map(|pool| {
        let count =
            |test: fn(State) -> bool| nodes.iter().filter(|n| n.pool == pool.name && test(n.state)).count() as u32;
        v1::Pool {
            name: pool.name.clone(),
            role: pool.role.to_string(),
            asg: pool.asg.clone(),
            approval: pool.approval.to_string(),
            nodes: count(State::is_admitted),
            pending: count(|state| state == State::Pending),
        }
    });
    let temporary = tx.temporary_rules(&spec.name).await?.into_iter();
    Ok(v1::Cluster {
        name: spec.name.clone(),
        talos: talos.map(|talos| talos.version.to_string()),
        kubernetes: talos.map(|talos| talos.kubernetes.to_string()),
        endpoint: talos.map(|talos| talos.endpoint_url()),
        egress_mode: spec.egress.mode.to_string(),
        pools: pools.collect(),
        updated_at: cluster.updated_at,
        temporary_rules: temporary
            .map(|rule| TemporaryRule { rule: rule.to_yaml(), expires_at: rule.until.unwrap_or(0) })
            .collect(),
    })
}
