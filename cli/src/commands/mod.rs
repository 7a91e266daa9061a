//! The operator's commands, a file for each subject.

pub mod access;

pub mod apply;
pub mod audit;
pub mod backups;
pub mod clusters;
pub mod console;
pub mod doctor;
#[cfg(feature = "clouds")]
pub mod edge;
pub mod egress;
pub mod flows;
pub mod gateways;
pub mod health;
pub mod hubs;
pub mod image;
pub mod infra;
pub mod local;
pub mod login;
pub mod nodes;
#[cfg(feature = "clouds")]
mod place;
#[cfg(feature = "clouds")]
pub mod role;
pub mod roles;
pub mod secrets;
#[cfg(feature = "server")]
pub mod store;
pub mod tokens;
#[cfg(feature = "clouds")]
mod upload;
pub mod users;

#[derive(clap::Args)]
pub struct ClusterFile {
    /// The cluster file, or `-` to read it from standard input
    #[arg(short, long)]
    file: std::path::PathBuf,
}

#[derive(clap::Args)]
pub struct InPool {
    /// The name of the cluster
    #[arg(long)]
    cluster: String,
    /// The name of the pool, as in the cluster file
    #[arg(long)]
    pool: String,
}

#[cfg(feature = "clouds")]
fn label(text: &str) -> Result<String, String> {
    postern_cluster::check_name(text).map(|()| text.into())
}

fn seconds(text: &str) -> Result<u64, String> {
    let duration = humantime::parse_duration(text)
        .map_err(|_| "give a time with its unit, like 90s, 30m, 2h or 7d")?;
    Ok(duration.as_secs())
}

/// A time as RFC 3339, or as how long ago.
fn moment(text: &str) -> Result<i64, String> {
    use time::{OffsetDateTime, format_description::well_known::Rfc3339};
    let ago =
        seconds(text).map(|seconds| postern_os::clock::now().saturating_sub_unsigned(seconds));
    let exact = || OffsetDateTime::parse(text, &Rfc3339).map(OffsetDateTime::unix_timestamp);
    ago.or_else(|_| exact()).or(Err(
        "give how long ago, like 2h or 7d, or a time like 2026-05-01T09:30:00Z".into(),
    ))
}
