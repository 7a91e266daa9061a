//! `backups`.

#[cfg(feature = "server")]
use std::path::PathBuf;

use clap::{Args, Subcommand};
#[cfg(feature = "server")]
use postern_hub::{BackupTarget, offline::StoredBackups};
use postern_os::text::time;
use postern_proto::v1::{Backup, ClusterName, RestoreClusterRequest};

use crate::Global;
use crate::failure::{Failure, Outcome};
use crate::output::{Column, lines};

#[derive(Subcommand)]
pub enum Command {
    /// Take a backup now
    Create(Subject),
    /// List backups, newest first
    List {
        #[command(flatten)]
        subject: Subject,
        /// Read the hub's backups directly from this folder or S3 URL (its --backup-to), without a running hub
        #[cfg(feature = "server")]
        #[arg(
            long,
            value_name = "PLACE",
            requires = "hub",
            conflicts_with = "cluster"
        )]
        from: Option<BackupTarget>,
    },
    /// Restore a cluster that has lost every control plane, or with --hub restore a hub's data folder
    #[command(override_usage = "postern backups restore CLUSTER ID\n       \
                                postern backups restore --hub ID --from PLACE --secrets-key-file FILE --data-dir DIR")]
    Restore {
        /// The name of the cluster (omit it with --hub), then the backup's id or `latest`
        #[arg(required = true, num_args = 1..=2, value_name = "NAME")]
        names: Vec<String>,
        #[cfg(feature = "server")]
        #[command(flatten)]
        hub: HubFolder,
    },
    /// Decrypt a cluster's backup and write its etcd snapshot to standard output, without a running hub
    #[cfg(feature = "server")]
    Snapshot {
        /// The name of the cluster
        cluster: String,
        /// The backup's id, or `latest`
        id: String,
        /// The folder or S3 URL that holds the backups, as given to the hub's --backup-to
        #[arg(long, value_name = "PLACE")]
        from: BackupTarget,
        /// The secrets.key file of the hub that took the backup
        #[arg(long, value_name = "FILE")]
        secrets_key_file: PathBuf,
    },
}

#[derive(Args)]
#[group(required = true, multiple = false)]
pub struct Subject {
    /// The name of the cluster, for backups of its etcd
    cluster: Option<String>,
    /// Select backups of the hub's own database, instead of a cluster's
    #[arg(long)]
    hub: bool,
}

#[cfg(feature = "server")]
#[derive(Args)]
pub struct HubFolder {
    /// Restore the hub's own database. No hub may be running in --data-dir
    #[arg(long, requires_all = ["from", "secrets_key_file", "data_dir"])]
    hub: bool,
    /// The folder or S3 URL that holds the backups, as given to the hub's --backup-to
    #[arg(long, value_name = "PLACE", requires = "hub")]
    from: Option<BackupTarget>,
    /// The secrets.key file of the hub that took the backup
    #[arg(long, value_name = "FILE", requires = "hub")]
    secrets_key_file: Option<PathBuf>,
    /// The data folder to restore into
    #[arg(long, value_name = "DIR", requires = "hub")]
    data_dir: Option<PathBuf>,
}

const BACKUPS: &[Column<Backup>] = &[
    ("ID", |backup| backup.id.clone()),
    ("TAKEN", |backup| time(backup.created_at)),
    ("SIZE", |backup| {
        format!("{} KiB", backup.bytes.div_ceil(1024))
    }),
    ("LOCATION", |backup| backup.location.clone()),
];

impl Command {
    pub async fn run(self, global: &Global) -> Outcome {
        let named = |subject: Subject| ClusterName {
            name: subject.cluster.unwrap_or_default(),
        };
        let none = "There is none; `postern backups create` takes one.";
        match self {
            Self::Create(subject) => {
                let backup = global
                    .hub()
                    .await?
                    .create_backup(named(subject))
                    .await?
                    .into_inner();
                global.show(&backup, || {
                    lines([format!("backup {} is at {}", backup.id, backup.location)])
                })
            }
            #[cfg(feature = "server")]
            Self::List {
                from: Some(place), ..
            } => {
                let backups: Vec<Backup> = stored_in(place)
                    .list()
                    .await?
                    .into_iter()
                    .map(Into::into)
                    .collect();
                global.list(&backups, BACKUPS, none)
            }
            Self::List { subject, .. } => global.list(
                &global
                    .hub()
                    .await?
                    .list_backups(named(subject))
                    .await?
                    .into_inner()
                    .backups,
                BACKUPS,
                none,
            ),
            #[cfg(feature = "server")]
            Self::Restore {
                names,
                hub:
                    HubFolder {
                        from: Some(place),
                        secrets_key_file: Some(key),
                        data_dir: Some(dir),
                        ..
                    },
            } => {
                let [id] = &names[..] else {
                    return Err(Failure::Invalid("with --hub, name only the backup".into()));
                };
                let backup = Backup::from(stored_in(place).restore(id, &key, &dir).await?);
                global.show(&backup, || {
                    lines([
                        format!("{} is restored to {}", dir.display(), time(backup.created_at)),
                        "Start the hub at its old address with this --secrets-key-file, and apply the current cluster files.".into(),
                        "Gateways keep their own policy until then. Revoke again each user who was revoked since.".into(),
                    ])
                })
            }
            Self::Restore { names, .. } => {
                let [cluster, id] = names
                    .try_into()
                    .map_err(|_| Failure::Invalid("name a cluster and a backup".into()))?;
                global.confirm(&format!(
                    "start cluster {cluster} anew from backup {id}, without all that was written since"
                ))?;
                let request = RestoreClusterRequest {
                    cluster: cluster.clone(),
                    id,
                };
                let backup = global
                    .hub()
                    .await?
                    .restore_cluster(request)
                    .await?
                    .into_inner();
                let next = format!(
                    "the next control plane starts from backup {}; `postern health {cluster} --wait 15m` follows that",
                    backup.id
                );
                global.show(&backup, || lines([next]))
            }
            #[cfg(feature = "server")]
            Self::Snapshot {
                cluster,
                id,
                from,
                secrets_key_file,
            } => {
                if std::io::IsTerminal::is_terminal(&std::io::stdout()) {
                    return Err(Failure::Invalid(
                        "a snapshot is not text; send it to a file".into(),
                    ));
                }
                crate::output::make_private()?;
                Ok(stored_in(from)
                    .snapshot(&cluster, &id, &secrets_key_file, std::io::stdout())
                    .await?)
            }
        }
    }
}

#[cfg(feature = "server")]
pub fn stored_in(target: BackupTarget) -> StoredBackups {
    StoredBackups::new(target, crate::servers::clouds(Vec::new()))
}
