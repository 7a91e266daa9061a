//! Calls etcd's JSON gateway, as Talos calls its gRPC API.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use postern_talos_api::messages::{EtcdMember, EtcdMemberStatus};
use rustls::ClientConfig;
use serde_json::{Value, json};

use super::{CLIENT_PORT, peer_url, pretend};
use crate::talos::https::{JSON, Server};
use crate::talos::pki::Authority;
use crate::talos::system::System;
use crate::talos::{kubernetes, world};

pub struct Client<'a> {
    system: &'a System,
    tls: Arc<ClientConfig>,
}

impl<'a> Client<'a> {
    pub fn of(system: &'a System) -> Self {
        let authority = Authority::of(&system.config(), "cluster.etcd.ca");
        Self {
            system,
            tls: authority
                .client(Some(&authority.issue("talos", &[])))
                .into(),
        }
    }

    /// A member's status, and the id of its cluster.
    pub fn status(&self, of: Ipv4Addr) -> Result<(EtcdMemberStatus, u64), String> {
        let reply = self.call(of, "maintenance/status", &json!({}))?;
        let status = EtcdMemberStatus {
            leader: number(&reply["leader"]),
            errors: texts(&reply["errors"]),
            is_learner: reply["isLearner"] == true,
            member_id: number(&reply["header"]["member_id"]),
        };
        Ok((status, number(&reply["header"]["cluster_id"])))
    }

    pub fn members(&self, of: Ipv4Addr) -> Result<Vec<EtcdMember>, String> {
        if self.status(of)?.0.leader == 0 {
            return Err("etcdserver: no leader".into());
        }
        Ok(members(&self.call(
            of,
            "cluster/member/list",
            &json!({}),
        )?))
    }

    pub fn members_by_endpoint(&self) -> Option<Vec<EtcdMember>> {
        self.others()
            .into_iter()
            .find_map(|other| self.members(other).ok())
    }

    /// A read goes through the leader.
    pub fn has_quorum(&self, at: Ipv4Addr) -> Result<(), String> {
        self.call(at, "kv/range", &json!({"key": "aGVhbHRo"}))
            .map(drop)
    }

    pub fn can_spare_a_member(&self) -> Result<(), String> {
        let own = self.members(self.system.host.address);
        let members = own.or_else(|why| self.members_by_endpoint().ok_or(why))?;
        if members.len() == 2 {
            return Err("with 2 members it would lose its quorum".into());
        }
        members.iter().try_for_each(|member| {
            let address = member
                .client_urls
                .first()
                .and_then(|url| url.parse::<http::Uri>().ok()?.host()?.parse().ok());
            let health = address.map_or(Err("it has not started".into()), |address| {
                self.has_quorum(address)
            });
            health.map_err(|why| format!("member {:016x} is not healthy: {why}", member.id))
        })
    }

    /// Enters as a learner, and returns `NAME=URL` of every member. etcd takes one learner at a time.
    pub fn join(&self) -> Option<Vec<String>> {
        let (name, url) = (self.system.hostname(), peer_url(self.system));
        let (other, mut all) = self
            .others()
            .into_iter()
            .find_map(|other| Some((other, self.members(other).ok()?)))?;
        if let Some(earlier) = all.extract_if(.., |member| member.hostname == name).next() {
            self.remove(other, earlier.id).ok()?;
        }
        let is_this = |member: &EtcdMember| member.peer_urls.contains(&url);
        // An attempt whose reply was lost has left a member that never started.
        if !all
            .iter()
            .any(|member| is_this(member) && member.hostname.is_empty())
        {
            all = members(
                &self
                    .call(
                        other,
                        "cluster/member/add",
                        &json!({"peerURLs": [url], "isLearner": true}),
                    )
                    .ok()?,
            );
        }
        let entry = |member: &EtcdMember| {
            format!(
                "{}={}",
                if is_this(member) {
                    &name
                } else {
                    &member.hostname
                },
                member.peer_urls[0]
            )
        };
        Some(all.iter().map(entry).collect())
    }

    pub fn promote(&self, id: u64) -> Result<(), String> {
        let promotes = |other| {
            self.call(
                other,
                "cluster/member/promote",
                &json!({"ID": id.to_string()}),
            )
            .is_ok()
        };
        if self.others().into_iter().any(promotes) {
            Ok(())
        } else {
            Err("it is still a learner".into())
        }
    }

    pub fn remove(&self, through: Ipv4Addr, id: u64) -> Result<(), String> {
        self.call(
            through,
            "cluster/member/remove",
            &json!({"ID": id.to_string()}),
        )
        .map(drop)
    }

    pub fn forfeit_leadership(&self) -> Result<(), String> {
        let own = self.system.host.address;
        let (status, members) = (self.status(own)?.0, self.members(own)?);
        match members
            .iter()
            .find(|other| other.id != status.member_id && !other.is_learner)
        {
            Some(heir) if status.leader == status.member_id => self
                .call(
                    own,
                    "maintenance/transfer-leadership",
                    &json!({"targetID": heir.id.to_string()}),
                )
                .map(drop),
            _ => Ok(()),
        }
    }

    /// A snapshot of etcd, in chunks.
    pub fn snapshot(&self) -> Result<Vec<Vec<u8>>, String> {
        if !world::is_real() {
            return Err("this lab runs no etcd".into());
        }
        let lines = self.server(self.system.host.address).call_for_text(
            "POST",
            "/v3/maintenance/snapshot",
            JSON,
            "{}",
        )?;
        let blob = |line: &str| {
            BASE64_STANDARD
                .decode(serde_json::from_str::<Value>(line).ok()?["result"]["blob"].as_str()?)
                .ok()
        };
        Ok(lines.lines().filter_map(blob).collect())
    }

    /// The other control planes. With no discovery, these are the API servers that the cluster endpoint knows of.
    fn others(&self) -> Vec<Ipv4Addr> {
        if !world::is_real() {
            return Vec::new();
        }
        let reply = kubernetes::at_endpoint(self.system)
            .get("/api/v1/namespaces/default/endpoints/kubernetes");
        let reply = reply.unwrap_or_default();
        let entries = reply["subsets"][0]["addresses"]
            .as_array()
            .into_iter()
            .flatten();
        let addresses = entries.filter_map(|entry| entry["ip"].as_str()?.parse().ok());
        addresses
            .filter(|address| *address != self.system.host.address)
            .collect()
    }

    fn call(&self, address: Ipv4Addr, method: &str, request: &Value) -> Result<Value, String> {
        if !world::is_real() {
            return pretend::answer(address, method);
        }
        self.server(address)
            .call("POST", &format!("/v3/{method}"), JSON, &request.to_string())
    }

    fn server(&self, address: Ipv4Addr) -> Server<'a> {
        Server {
            caller: self.system,
            addresses: vec![address],
            port: CLIENT_PORT,
            name: address.to_string(),
            tls: self.tls.clone(),
            token: None,
            as_node: None,
            patience: Duration::from_secs(3),
        }
    }
}

fn members(reply: &Value) -> Vec<EtcdMember> {
    let member = |member: &Value| EtcdMember {
        id: number(&member["ID"]),
        hostname: member["name"].as_str().unwrap_or_default().into(),
        peer_urls: texts(&member["peerURLs"]),
        client_urls: texts(&member["clientURLs"]),
        is_learner: member["isLearner"] == true,
    };
    reply["members"]
        .as_array()
        .into_iter()
        .flatten()
        .map(member)
        .collect()
}

/// The gateway quotes 64-bit numbers, and leaves out a zero.
fn number(field: &Value) -> u64 {
    field.as_str().map_or(0, |text| text.parse().unwrap())
}

fn texts(field: &Value) -> Vec<String> {
    serde_json::from_value(field.clone()).unwrap_or_default()
}
