//! The load balancer at the cluster endpoint. It hands each connection to a control plane that takes it.

use std::net::{Ipv4Addr, TcpListener};
use std::time::Duration;

use futures_util::future::join_all;
use postern_talos::KUBERNETES_PORT;
use tokio::net::TcpStream;

use crate::Host;
use crate::talos::{TRUSTD_PORT, world};

pub const BALANCER: Ipv4Addr = Ipv4Addr::new(10, 20, 0, 10);

pub fn start() {
    let host = Host::new("balancer", BALANCER).plug_in();
    let listeners =
        host.inside(|| [KUBERNETES_PORT, TRUSTD_PORT].map(|port| TcpListener::bind((BALANCER, port)).unwrap()));
    std::thread::spawn(move || host.block_on(join_all(listeners.map(serve))));
}

async fn serve(listener: TcpListener) {
    listener.set_nonblocking(true).unwrap();
    let port = listener.local_addr().unwrap().port();
    let listener = tokio::net::TcpListener::from_std(listener).unwrap();
    loop {
        if let Ok((caller, _)) = listener.accept().await {
            tokio::spawn(forward(caller, port));
        }
    }
}

async fn forward(mut caller: TcpStream, port: u16) {
    let mut targets: Vec<Ipv4Addr> = world::control_planes().iter().map(|system| system.host.address).collect();
    fastrand::shuffle(&mut targets);
    for address in targets {
        let connecting = tokio::time::timeout(Duration::from_secs(1), TcpStream::connect((address, port)));
        if let Ok(Ok(mut target)) = connecting.await {
            let _ = (caller.set_nodelay(true), target.set_nodelay(true));
            let _ = tokio::io::copy_bidirectional(&mut caller, &mut target).await;
            return;
        }
    }
}
