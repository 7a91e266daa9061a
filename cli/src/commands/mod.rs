//! The operator's commands, a file for each subject.

pub mod access;
pub mod apply;
pub mod clusters;
pub mod egress;
pub mod flows;
pub mod gateways;
pub mod health;
pub mod local;
pub mod nodes;
pub mod tokens;
pub mod users;

#[derive(clap::Args)]
pub struct ClusterFile {
    /// The cluster file; `-` is standard input
    #[arg(short, long)]
    file: std::path::PathBuf,
}

#[derive(clap::Args)]
pub struct InPool {
    /// The cluster's name
    #[arg(long)]
    cluster: String,
    /// The pool's name
    #[arg(long)]
    pool: String,
}

fn seconds(text: &str) -> Result<u64, String> {
    let duration = humantime::parse_duration(text).map_err(|_| "give a time with its unit, like 90s, 30m, 2h or 7d")?;
    Ok(duration.as_secs())
}
