//! `--set`: the settings that an edge's hubs and gateways can be given.

use std::net::SocketAddr;

use serde_json::{Value, json};

/// The edge module decides every other setting.
const SETTINGS: [(&str, Target); 24] = [
    ("POSTERN_AZURE_ROOTS", Target::HubBySecret),
    ("POSTERN_BACKUP_EVERY", Target::Hub),
    ("POSTERN_BACKUP_KEEP", Target::Hub),
    ("POSTERN_CI_ISSUER", Target::Hub),
    ("POSTERN_DNS_UPSTREAM", Target::Gateway),
    ("POSTERN_DRIFT_INTERVAL", Target::Hub),
    ("POSTERN_FLOW_MAX_RECORDS", Target::Hub),
    ("POSTERN_FLOW_RETENTION", Target::Hub),
    ("POSTERN_LOG_FORMAT", Target::Both),
    ("POSTERN_LOG_LEVEL", Target::Both),
    ("POSTERN_MAX_FLOWS", Target::Gateway),
    ("POSTERN_MAX_GRANTS", Target::Gateway),
    ("POSTERN_METRICS_LISTEN", Target::Both),
    ("POSTERN_MIRROR_CACHE", Target::Gateway),
    ("POSTERN_OPERATOR_ADVERTISE", Target::Hub),
    ("POSTERN_SSO_CLIENT_ID", Target::Hub),
    ("POSTERN_SSO_CLIENT_SECRET_FILE", Target::HubBySecret),
    ("POSTERN_SSO_GROUPS_CLAIM", Target::Hub),
    ("POSTERN_SSO_ISSUER", Target::Hub),
    ("POSTERN_THREADS", Target::Gateway),
    ("POSTERN_TLS_CERT", Target::HubBySecret),
    ("POSTERN_TLS_KEY", Target::HubBySecret),
    ("POSTERN_WEBHOOK_SECRET_FILE", Target::HubBySecret),
    ("POSTERN_WEBHOOK_URL", Target::HubBySecret),
];

/// A hub does not start with one of a pair alone.
const PAIRS: [[&str; 2]; 3] = [
    ["POSTERN_SSO_ISSUER", "POSTERN_SSO_CLIENT_ID"],
    ["POSTERN_TLS_CERT", "POSTERN_TLS_KEY"],
    ["POSTERN_WEBHOOK_URL", "POSTERN_WEBHOOK_SECRET_FILE"],
];
const TAKEN_PORTS: [u16; 4] = [postern_policy::MIRROR_PORT, 7443, 8443, 51820];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Target {
    Hub,
    Gateway,
    Both,
    /// An instance's user-data is no secret, so the value names a secret that the hub reads at each start.
    HubBySecret,
}

#[derive(Clone, Debug)]
pub struct Setting {
    name: &'static str,
    target: Target,
    /// Empty to go back to the default.
    value: String,
}

impl Setting {
    pub fn parse(text: &str) -> Result<Self, String> {
        let (name, value) = text
            .split_once('=')
            .ok_or("give NAME=VALUE, like POSTERN_FLOW_RETENTION=30d")?;
        let unknown = || postern_talos::yaml::nearest(name, &SETTINGS.map(|(name, _)| name));
        let (name, target) = SETTINGS
            .into_iter()
            .find(|(known, _)| *known == name)
            .ok_or_else(unknown)?;
        // Both systemd and a shell read the file that it goes into.
        if !value
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "_+=.,:@/-".contains(c))
        {
            return Err("a value is made of letters, digits and _+=.,:@/-".into());
        }
        let setting = Self {
            name,
            target,
            value: value.into(),
        };
        match value {
            "" => Ok(setting),
            _ if target == Target::HubBySecret
                && !value.contains(":secretsmanager:") && !value.contains("/secrets/") => { Err("give the ARN of a secret that holds it, or on GCP its name, or on Azure its URL".into())
            }
            _ => setting.check_value().map(|()| setting),
        }
    }

    /// The secret that the hub will read, if any.
    pub fn secret(&self) -> Option<&str> {
        (self.target == Target::HubBySecret && !self.value.is_empty()).then_some(&self.value)
    }

    pub fn write_to(&self, variables: &mut Value) {
        let maps: &[&str] = match self.target {
            Target::Hub => &["hub_settings"],
            Target::Gateway => &["gateway_settings"],
            Target::Both => &["hub_settings", "gateway_settings"],
            Target::HubBySecret => &["hub_secrets"],
        };
        for map in maps {
            variables[map][self.name] = json!(self.value);
            variables[map]
                .as_object_mut()
                .into_iter()
                .for_each(|map| map.retain(|_, value| value != ""));
        }
    }

    /// A server that cannot read a setting does not start, and an edge has no shell to mend it from.
    fn check_value(&self) -> Result<(), String> {
        if self.name == "POSTERN_METRICS_LISTEN"
            && !self.value.parse().is_ok_and(|it: SocketAddr| {
                it.ip().is_unspecified() && it.port() >= 1024 && !TAKEN_PORTS.contains(&it.port())
            })
        {
            return Err("give 0.0.0.0:PORT, with a port from 1024 up that the servers do not use, such as 9464".into());
        }
        #[cfg(feature = "server")]
        if self.target != Target::HubBySecret {
            let servers = <crate::Cli as clap::CommandFactory>::command();
            let mut flags = servers
                .find_subcommand("serve")
                .into_iter()
                .flat_map(|it| it.get_arguments());
            let flag = flags.find(|flag| flag.get_env().is_some_and(|name| name == self.name));
            let parser = flag
                .ok_or("no server has such a setting")?
                .get_value_parser()
                .clone();
            let alone = clap::Arg::new("VALUE")
                .value_parser(parser)
                .value_delimiter(flag.and_then(|it| it.get_value_delimiter()));
            let outcome =
                clap::Command::new("")
                    .arg(alone)
                    .try_get_matches_from(["", "--", &self.value]);
            outcome.map_err(|fault| {
                std::error::Error::source(&fault)
                    .map_or(fault.kind().to_string(), ToString::to_string)
            })?;
        }
        Ok(())
    }
}

/// Checks the settings that an edge would have in all.
pub fn check_together(variables: &Value) -> Result<(), String> {
    let is_set = |name: &str| {
        ["hub_secrets", "hub_settings"]
            .iter()
            .any(|map| variables[map].get(name).is_some())
    };
    if is_set("POSTERN_SSO_CLIENT_SECRET_FILE") && !is_set("POSTERN_SSO_ISSUER") {
        return Err("POSTERN_SSO_CLIENT_SECRET_FILE needs POSTERN_SSO_ISSUER".into());
    }
    match PAIRS
        .iter()
        .find(|[one, other]| is_set(one) != is_set(other))
    {
        Some([one, other]) => Err(format!("set both {one} and {other}, or neither")),
        None => Ok(()),
    }
}

#[cfg(all(test, feature = "server"))]
mod tests {
    use super::*;

    #[test]
    fn a_setting_reaches_its_servers_and_an_empty_value_takes_it_away() {
        let mut variables = json!({});
        for text in [
            "POSTERN_LOG_FORMAT=json",
            "POSTERN_FLOW_RETENTION=30d",
            "POSTERN_MAX_FLOWS=9000",
            "POSTERN_MAX_FLOWS=",
        ] {
            Setting::parse(text).unwrap().write_to(&mut variables);
        }
        let hub = json!({"POSTERN_LOG_FORMAT": "json", "POSTERN_FLOW_RETENTION": "30d"});
        assert_eq!(
            variables,
            json!({"hub_settings": hub, "gateway_settings": {"POSTERN_LOG_FORMAT": "json"}})
        );
    }

    #[test]
    fn what_would_stop_a_server_or_show_a_secret_is_refused() {
        for (text, refusal) in [
            (
                "POSTERN_FLOW_RETENTIN=1d",
                "did you mean `POSTERN_FLOW_RETENTION`?",
            ),
            ("POSTERN_DATA_DIR=/tmp", "expected one of"),
            ("POSTERN_FLOW_RETENTION=$(id)", "letters, digits"),
            ("POSTERN_FLOW_MAX_RECORDS=many", "invalid digit"),
            (
                "POSTERN_WEBHOOK_URL=https://hooks.example.com/key",
                "the ARN of a secret",
            ),
            ("POSTERN_METRICS_LISTEN=10.10.0.10:9464", "0.0.0.0:PORT"),
            (
                "POSTERN_METRICS_LISTEN=0.0.0.0:8443",
                "that the servers do not use",
            ),
        ] {
            let found = Setting::parse(text).unwrap_err();
            assert!(found.contains(refusal), "{text}: {found}");
        }
        let half = json!({"hub_secrets": {"POSTERN_TLS_KEY": "arn"}});
        assert!(
            check_together(&half)
                .unwrap_err()
                .contains("set both POSTERN_TLS_CERT")
        );
    }
}
