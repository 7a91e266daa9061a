//! A node's own calls to trustd, etcd and Kubernetes. They block, and start no process.

use std::error::Error;
use std::io::{ErrorKind, Read, Write};
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use rustls::{ClientConfig, ClientConnection, StreamOwned};
use serde_json::Value;

use super::system::System;

pub const JSON: &str = "application/json";

pub struct Server<'a> {
    pub caller: &'a System,
    /// The first that takes a connection gets the call.
    pub addresses: Vec<Ipv4Addr>,
    pub port: u16,
    /// The name that the server's certificate must have.
    pub name: String,
    pub tls: Arc<ClientConfig>,
    pub token: Option<String>,
    /// The node whose kubelet the call is made as.
    pub as_node: Option<String>,
    pub patience: Duration,
}

impl Server<'_> {
    pub fn get(&self, path: &str) -> Result<Value, String> {
        self.call("GET", path, JSON, "")
    }

    /// The reply, or null if it is no JSON. A refusal is its body.
    pub fn call(
        &self,
        method: &str,
        path: &str,
        content_type: &str,
        body: &str,
    ) -> Result<Value, String> {
        self.call_for_text(method, path, content_type, body)
            .map(|text| serde_json::from_str(&text).unwrap_or_default())
    }

    pub fn call_for_text(
        &self,
        method: &str,
        path: &str,
        content_type: &str,
        body: &str,
    ) -> Result<String, String> {
        let token = self
            .token
            .as_ref()
            .map(|token| format!("Authorization: Bearer {token}\r\n"))
            .unwrap_or_default();
        let identity = self.as_node.iter().fold(token, |headers, name| {
            format!("{headers}Impersonate-User: system:node:{name}\r\nImpersonate-Group: system:nodes\r\n")
        });
        // In HTTP/1.0 no reply comes in chunks.
        let request = format!(
            "{method} {path} HTTP/1.0\r\nHost: {}\r\n{identity}Content-Type: {content_type}\r\nContent-Length: {}\r\n\r\n{body}",
            self.name,
            body.len()
        );
        let reply = self
            .exchange(&request)
            .map_err(|cause| format!("{}:{}: {cause}", self.name, self.port))?;
        let (head, body) = reply
            .split_once("\r\n\r\n")
            .ok_or("the reply is cut short")?;
        match head.split(' ').nth(1) {
            Some("200" | "201") => Ok(body.into()),
            _ => Err(body.trim().into()),
        }
    }

    fn exchange(&self, request: &str) -> Result<String, Box<dyn Error>> {
        let mut tcp = Err(std::io::Error::other("no such host"));
        for address in &self.addresses {
            tcp = tcp.or_else(|_| self.caller.connect((*address, self.port).into()));
        }
        let tcp = tcp?;
        tcp.set_read_timeout(Some(self.patience))?;
        tcp.set_write_timeout(Some(self.patience))?;
        let mut stream = StreamOwned::new(
            ClientConnection::new(self.tls.clone(), self.name.clone().try_into()?)?,
            tcp,
        );
        stream.write_all(request.as_bytes())?;
        let mut reply = Vec::new();
        match stream.read_to_end(&mut reply) {
            Err(cause) if cause.kind() != ErrorKind::UnexpectedEof => Err(cause.into()),
            _ => Ok(String::from_utf8(reply)?),
        }
    }
}
