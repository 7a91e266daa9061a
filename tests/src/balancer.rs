//! The load balancer at the cluster endpoint. It hands each connection to a control plane that takes it,
//! and only to one that is past its launch hook.

use std::net::{Ipv4Addr, TcpListener};
use std::time::Duration;

use futures_util::future::join_all;
use postern_talos_api::KUBERNETES_PORT;
use tokio::net::TcpStream;

use crate::Host;
use crate::aws::{Aws, Lifecycle};
use crate::talos::{TRUSTD_PORT, world};

pub const BALANCER: Ipv4Addr = Ipv4Addr::new(10, 20, 0, 10);

pub fn start(aws: Aws) {
    let host = Host::new("balancer", BALANCER).plug_in();
    let listeners = host.inside(|| {
        [KUBERNETES_PORT, TRUSTD_PORT].map(|port| TcpListener::bind((BALANCER, port)).unwrap())
    });
    std::thread::spawn(move || {
        host.block_on(join_all(listeners.map(|listener| serve(listener, &aws))))
    });
}

async fn serve(listener: TcpListener, aws: &Aws) {
    listener.set_nonblocking(true).unwrap();
    let port = listener.local_addr().unwrap().port();
    let listener = tokio::net::TcpListener::from_std(listener).unwrap();
    loop {
        if let Ok((caller, _)) = listener.accept().await {
            let is_in_service = |address: &Ipv4Addr| {
                aws.cloud()
                    .instance_at(*address)
                    .is_none_or(|it| it.lifecycle == Lifecycle::InService)
            };
            let targets = world::control_planes()
                .into_iter()
                .map(|system| system.host.address)
                .filter(is_in_service);
            tokio::spawn(forward(caller, targets.collect(), port));
        }
    }
}

async fn forward(mut caller: TcpStream, mut targets: Vec<Ipv4Addr>, port: u16) {
    fastrand::shuffle(&mut targets);
    for address in targets {
        let connecting =
            tokio::time::timeout(Duration::from_secs(1), TcpStream::connect((address, port)));
        if let Ok(Ok(mut target)) = connecting.await {
            let _ = (caller.set_nodelay(true), target.set_nodelay(true));
            let _ = tokio::io::copy_bidirectional(&mut caller, &mut target).await;
            return;
        }
    }
}
