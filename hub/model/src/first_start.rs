//! A node's way from its first config to health.

use serde::{Deserialize, Serialize};

use crate::Timestamp;

/// How far a node that has never been healthy has got.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FirstStart {
    pub stage: StartStage,
    pub since: Timestamp,
    /// What holds the node up, if something is known to.
    pub cause: Option<String>,
    pub noted_at: Timestamp,
    /// While it settles, the run of its services that has lasted `since` then.
    pub run: Option<String>,
}

/// In the usual order. An instance neither installs nor reboots.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
pub enum StartStage {
    #[strum(to_string = "installing")]
    Installing,
    #[strum(to_string = "rebooting")]
    Rebooting,
    #[strum(to_string = "starting its API")]
    StartingApi,
    #[strum(to_string = "pulling images")]
    PullingImages,
    #[strum(to_string = "starting etcd")]
    StartingEtcd,
    #[strum(to_string = "starting the kubelet")]
    StartingKubelet,
    #[strum(to_string = "settling")]
    Settling,
}
