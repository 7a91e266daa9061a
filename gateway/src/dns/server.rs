//! The resolver's sockets. They are bound to the tunnel's device, so nothing else on the network can ask.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use postern_tunnel::net::gateway::DEVICE;
use socket2::{Domain, Socket, Type};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, UdpSocket};
use tokio::sync::Mutex;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::{Caller, Resolver, framed};

const TCP_IDLE: Duration = Duration::from_secs(10);
/// No query is longer than a name and a few options.
const LONGEST_QUERY: usize = 1500;

pub struct Server {
    udp: Arc<UdpSocket>,
    tcp: TcpListener,
}

impl Server {
    pub fn bind(address: Ipv4Addr) -> anyhow::Result<Self> {
        let socket = |kind: Type| -> io::Result<Socket> {
            let socket = Socket::new(Domain::IPV4, kind.nonblocking(), None)?;
            socket.bind_device(Some(DEVICE.as_bytes()))?;
            socket.set_reuse_address(kind == Type::STREAM)?;
            socket.bind(&SocketAddr::from((address, 53)).into())?;
            Ok(socket)
        };
        let bind = || -> io::Result<Self> {
            let udp = socket(Type::DGRAM)?;
            let tcp = socket(Type::STREAM)?;
            postern_tunnel::enlarge_buffers(&udp)?;
            tcp.listen(1024)?;
            Ok(Self {
                udp: UdpSocket::from_std(udp.into())?.into(),
                tcp: TcpListener::from_std(tcp.into())?,
            })
        };
        bind().map_err(|cause| {
            let advice = match cause.kind() {
                io::ErrorKind::PermissionDenied => "; this process lacks CAP_NET_BIND_SERVICE",
                io::ErrorKind::AddrInUse => {
                    "; make the DNS server that listens on every address keep to its own"
                }
                _ => "",
            };
            anyhow!("cannot serve DNS at {address}:53: {cause}{advice}")
        })
    }

    pub async fn serve(self, resolver: Arc<Resolver>) {
        let flush = async {
            loop {
                tokio::time::sleep(Duration::from_secs(1)).await;
                resolver.flush();
            }
        };
        tokio::join!(self.serve_udp(&resolver), self.serve_tcp(&resolver), flush);
    }

    async fn serve_udp(&self, resolver: &Arc<Resolver>) {
        let mut buffer = [0; LONGEST_QUERY];
        loop {
            let Ok((len, from)) = self.udp.recv_from(&mut buffer).await else {
                continue;
            };
            let Some(caller) = caller(resolver, from) else {
                continue;
            };
            let Ok(permit) = caller.share.queries.clone().try_acquire_owned() else {
                resolver.count_query("dropped");
                continue;
            };
            let resolver = resolver.clone();
            let socket = self.udp.clone();
            let request = buffer[..len].to_vec();
            tokio::spawn(async move {
                if let Some(reply) = resolver.reply(&caller, &request, true).await {
                    let _ = socket.send_to(&reply, from).await;
                }
                drop(permit);
            });
        }
    }

    async fn serve_tcp(&self, resolver: &Arc<Resolver>) {
        loop {
            let Ok((stream, from)) = self.tcp.accept().await else {
                // The process is most likely out of file descriptors.
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let Some(caller) = caller(resolver, from) else {
                continue;
            };
            let Ok(permit) = caller.share.connections.clone().try_acquire_owned() else {
                continue;
            };
            let resolver = resolver.clone();
            tokio::spawn(async move {
                let _ = stream.set_nodelay(true);
                serve_connection(resolver, stream, from).await;
                drop((permit, caller));
            });
        }
    }
}

/// Answers each query on a connection as soon as its answer is ready, in whatever order (RFC 7766).
pub(super) async fn serve_connection(
    resolver: Arc<Resolver>,
    stream: impl AsyncRead + AsyncWrite + Send + 'static,
    from: SocketAddr,
) {
    let (mut reader, writer) = tokio::io::split(stream);
    let writer = Arc::new(Mutex::new(writer));
    let mut answering = JoinSet::new();
    while let Ok(Some(request)) = timeout(TCP_IDLE, read_query(&mut reader)).await {
        // The caller is looked up for each query, since a connection may outlive a policy.
        let Some(caller) = caller(&resolver, from) else {
            break;
        };
        let permit = caller.share.queries.clone().acquire_owned().await;
        let resolver = resolver.clone();
        let writer = writer.clone();
        answering.spawn(async move {
            let reply = resolver.reply(&caller, &request, false).await?;
            let written = timeout(TCP_IDLE, async {
                writer.lock().await.write_all(&framed(&reply)).await
            })
            .await;
            drop(permit);
            written.ok()?.ok()
        });
        // After half a reply, nothing more can be said on this connection.
        if std::iter::from_fn(|| answering.try_join_next())
            .any(|answered| !matches!(answered, Ok(Some(()))))
        {
            return;
        }
    }
    answering.join_all().await;
}

async fn read_query(stream: &mut (impl AsyncRead + Unpin)) -> Option<Vec<u8>> {
    let mut request = vec![
        0;
        stream
            .read_u16()
            .await
            .ok()
            .map(usize::from)
            .filter(|len| *len <= LONGEST_QUERY)?
    ];
    stream.read_exact(&mut request).await.ok()?;
    Some(request)
}

fn caller(resolver: &Resolver, from: SocketAddr) -> Option<Caller> {
    let IpAddr::V4(address) = from.ip() else {
        return None;
    };
    resolver.caller(address)
}
