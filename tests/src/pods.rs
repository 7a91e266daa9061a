//! Pods as network namespaces on a node, with a stand-in for the container runtime that knows of them.
//!
//! It keeps containerd's order: a sandbox is ready only after it has its link, and stops before it loses that.

use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::{Arc, Mutex};

use postern_cri::messages::runtime_service_server::{RuntimeService, RuntimeServiceServer};
use postern_cri::messages::{self, ListReply, ListRequest, StatusReply, StatusRequest};
use tonic::{Request, Response, Status};

use crate::host::sh;
use crate::{Host, RESOLVER, serve};

#[derive(Clone)]
pub struct Runtime {
    node: Host,
    /// Those that have stopped stay, with their addresses, as containerd's do until they are removed.
    sandboxes: Arc<Mutex<Vec<(messages::Sandbox, Ipv4Addr)>>>,
}

/// It stops when it is dropped.
pub struct Pod {
    pub host: Host,
    runtime: Runtime,
    number: usize,
}

impl Runtime {
    pub fn serve(node: &Host, socket: &Path) -> Self {
        let runtime = Self {
            node: node.clone(),
            sandboxes: Arc::default(),
        };
        node.sh("echo 1 > /proc/sys/net/ipv4/ip_forward").ok();
        std::fs::create_dir_all(socket.parent().unwrap()).unwrap();
        let _entered = serve::RUNTIME.enter();
        let listener = tokio::net::UnixListener::bind(socket).unwrap();
        let routes = tonic::service::Routes::new(RuntimeServiceServer::new(runtime.clone()))
            .into_axum_router();
        tokio::spawn(async { axum::serve(listener, routes).await });
        runtime
    }

    /// The runtime says that the pod has this UID, whether or not Kubernetes does.
    pub fn run(&self, uid: &str, address: Ipv4Addr) -> Pod {
        let number = self.sandboxes.lock().unwrap().len();
        let node = &self.node.name;
        let host = Host::new(&format!("{node}-pod{number}"), address);
        let name = &host.name;
        sh(&format!(
            "ip -n {node} link add pod{number} type veth peer name eth0 netns {name}
             ip -n {node} address add 10.244.255.1 peer {address} dev pod{number}; ip -n {node} link set pod{number} up
             ip -n {name} address add {address} dev eth0; ip -n {name} link set eth0 up
             ip -n {name} route add default via 10.244.255.1 onlink dev eth0"
        ));
        host.set_resolver(RESOLVER);
        let sandbox = messages::Sandbox {
            id: number.to_string(),
            pod: Some(messages::Pod { uid: uid.into() }),
            has_stopped: false,
            created_at: number as i64,
        };
        self.sandboxes.lock().unwrap().push((sandbox, address));
        Pod {
            host,
            runtime: self.clone(),
            number,
        }
    }
}

impl Drop for Pod {
    fn drop(&mut self) {
        self.runtime.sandboxes.lock().unwrap()[self.number]
            .0
            .has_stopped = true;
        self.runtime.node.sh(&format!(
            "ip link delete pod{}; ip netns delete {}",
            self.number, self.host.name
        ));
    }
}

#[tonic::async_trait]
impl RuntimeService for Runtime {
    async fn list_pod_sandbox(
        &self,
        _: Request<ListRequest>,
    ) -> Result<Response<ListReply>, Status> {
        let sandboxes = self
            .sandboxes
            .lock()
            .unwrap()
            .iter()
            .map(|(sandbox, _)| sandbox.clone())
            .collect();
        Ok(Response::new(ListReply { sandboxes }))
    }

    async fn pod_sandbox_status(
        &self,
        request: Request<StatusRequest>,
    ) -> Result<Response<StatusReply>, Status> {
        let sandboxes = self.sandboxes.lock().unwrap();
        let (_, address) = sandboxes
            .iter()
            .find(|(it, _)| it.id == request.get_ref().id)
            .ok_or(Status::not_found(""))?;
        let network = messages::Network {
            address: address.to_string(),
            more_addresses: Vec::new(),
        };
        Ok(Response::new(StatusReply {
            status: Some(messages::Status {
                network: Some(network),
            }),
        }))
    }
}
