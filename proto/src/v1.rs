//! The messages and services of `postern/v1/*.proto`.

use std::fmt;

include!(concat!(env!("OUT_DIR"), "/postern.v1.rs"));

macro_rules! debug_without_fields {
    ($($message:ty),*) => {$(
        impl fmt::Debug for $message {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($message)).finish_non_exhaustive()
            }
        }
    )*};
}

debug_without_fields!(
    Access,
    ApplyClusterRequest,
    AwsProof,
    ClusterPolicy,
    ConsoleLink,
    EnrolRequest,
    ExchangeIdTokenRequest,
    ExportSecretsReply,
    FinishLoginRequest,
    GetRevisionReply,
    GetUserDataReply,
    GetUserDataRequest,
    Identity,
    IncludedFile,
    LoginChallenge,
    MachineConfig,
    NewToken,
    NewUser,
    OpenRelay,
    RegisterRequest,
    RelayFrame,
    Session,
    SetSecretRequest,
    SignedProof
);

impl Assignment {
    /// Whether the node may use the tunnel, if its cluster has one.
    pub fn is_admitted(&self) -> bool {
        self.tunnel.is_some() || ["approved", "configured"].contains(&self.state.as_str())
    }
}

impl Flow {
    /// The code of the record that counts what is past a node's limit on kinds of denial.
    pub const TOO_MANY_KINDS: &str = "too-many-kinds";

    /// The flow's rule or reason, and what ended it.
    pub fn why(&self) -> String {
        let why = self.rule.as_ref().unwrap_or(&self.reason);
        self.ended_by
            .as_ref()
            .map_or_else(|| why.clone(), |ending| format!("{why}; ended by {ending}"))
    }

    pub fn destination(&self) -> String {
        if let Some(image) = &self.image {
            return image.clone();
        }
        let port = self.port.map(|port| format!(":{port}")).unwrap_or_default();
        match (&self.host, &self.address) {
            (Some(host), Some(address)) => format!("{host}{port} ({address})"),
            (Some(only), None) | (None, Some(only)) => format!("{only}{port}"),
            (None, None) => "-".into(),
        }
    }

    /// The pod as `NAMESPACE/NAME`.
    pub fn pod_title(&self) -> Option<String> {
        Some(format!(
            "{}/{}",
            self.namespace.as_ref()?,
            self.pod.as_ref()?
        ))
    }

    /// The verdict, as people are shown it.
    pub fn outcome(&self) -> &str {
        match (self.observed, self.verdict.as_str(), &self.code) {
            (true, ..) => "would deny",
            (_, "allowed", Some(_)) => "failed",
            (_, verdict, _) => verdict,
        }
    }
}

/// Serialises a Unix time as text, and zero as null.
fn time<S: serde::Serializer>(unix: &i64, serializer: S) -> Result<S::Ok, S::Error> {
    serde::Serialize::serialize(
        &(*unix != 0).then(|| postern_os::text::time(*unix)),
        serializer,
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_that_holds_a_credential_does_not_show_it() {
        let identity = Identity {
            kind: Some(identity::Kind::Credential("hunter2".into())),
        };
        let shown = format!(
            "{:?}",
            Hello {
                identity: Some(identity),
                ..Hello::default()
            }
        );
        assert!(
            shown.contains("Identity { .. }") && !shown.contains("hunter2"),
            "{shown}"
        );
    }
}
