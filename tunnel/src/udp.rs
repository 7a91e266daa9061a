//! The UDP socket, with segmentation (GSO) and merging (GRO) where the kernel allows them.

use std::io::{self, IoSliceMut};
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use nix::sys::socket::{
    AddressFamily, SockFlag, SockType, SockaddrStorage, bind, setsockopt, socket, sockopt,
};
use nix::{libc, setsockopt_impl, sockopt_impl};
use quinn_udp::{RecvMeta, Transmit, UdpSocketState};

use crate::engine::Path;
use crate::offload::LONGEST_FRAME;
use crate::shard;

/// How many buffers one receive call fills. With GRO each holds up to 64 datagrams.
pub(crate) const BATCH: usize = 16;
const KERNEL_BUFFER_LEN: usize = 4 << 20;
const LONGEST_ORDINARY_DATAGRAM: usize = crate::MTU as usize + 32;

// quinn-udp forbids fragments, as QUIC must. WireGuard allows them, and what is not TCP may need them.
// The kernel must not learn a path MTU from a probe either: it would refuse batches, which quinn-udp takes as final.
sockopt_impl!(
    MtuDiscovery,
    SetOnly,
    libc::IPPROTO_IP,
    libc::IP_MTU_DISCOVER,
    libc::c_int
);

pub struct Socket {
    socket: UdpSocket,
    state: UdpSocketState,
    /// On some kernels a batch that is too wide for the link turns segmentation off for good. A node can ask for such
    /// batches of long packets, so they have a switch of their own.
    long_state: UdpSocketState,
}

/// Room for one batch of received datagrams.
pub(crate) struct Inbox([Box<[u8]>; BATCH]);

impl Default for Inbox {
    fn default() -> Self {
        Self(std::array::from_fn(|_| vec![0; LONGEST_FRAME].into()))
    }
}

impl Socket {
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        let socket = Self::new(UdpSocket::bind(address)?)?;
        if socket.state.max_gso_segments() == 1 || socket.state.gro_segments() == 1 {
            tracing::warn!("the kernel refuses UDP offloads; going on without, more slowly");
        }
        Ok(socket)
    }

    /// Returns this socket and more on the same port, each of which gets one shard's datagrams.
    ///
    /// The port is shared only once it is ours, so a second gateway is still refused it.
    pub fn into_group(self, count: usize) -> io::Result<Vec<Self>> {
        if count == 1 {
            return Ok(vec![self]);
        }
        let address = self.local_addr()?;
        setsockopt(&self.socket, sockopt::ReusePort, &true)?;
        let mut group = vec![self];
        for _ in 1..count {
            let family = if address.is_ipv4() {
                AddressFamily::Inet
            } else {
                AddressFamily::Inet6
            };
            let another = socket(family, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)?;
            setsockopt(&another, sockopt::ReusePort, &true)?;
            bind(another.as_raw_fd(), &SockaddrStorage::from(address))?;
            group.push(Self::new(another.into())?);
        }
        let mut steps = shard::socket_of_a_datagram(count);
        let program = libc::sock_fprog {
            len: steps.len() as u16,
            filter: steps.as_mut_ptr(),
        };
        setsockopt(&group[0].socket, sockopt::AttachReusePortCbpf, &program)?;
        Ok(group)
    }

    fn new(socket: UdpSocket) -> io::Result<Self> {
        let state = UdpSocketState::new((&socket).into())?;
        let long_state = UdpSocketState::new((&socket).into())?;
        setsockopt(&socket, MtuDiscovery, &libc::IP_PMTUDISC_OMIT)?;
        setsockopt(&socket, sockopt::ReceiveTimestampns, &false)?;
        enlarge_buffers(&socket)?;
        Ok(Self {
            socket,
            state,
            long_state,
        })
    }

    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    /// Receives one batch, and returns how many runs of datagrams it held. `each` gets every run's path, datagram
    /// length, buffer and total length.
    pub(crate) fn receive(
        &self,
        inbox: &mut Inbox,
        mut each: impl FnMut(Path, usize, &mut Box<[u8]>, usize),
    ) -> io::Result<usize> {
        let mut buffers = inbox.0.each_mut().map(|buffer| IoSliceMut::new(buffer));
        let mut metas = [RecvMeta::default(); BATCH];
        let count = self
            .state
            .recv((&self.socket).into(), &mut buffers, &mut metas)?;
        for (buffer, meta) in inbox.0.iter_mut().zip(&metas).take(count) {
            let path = Path {
                remote: meta.addr,
                local: meta.dst_ip,
            };
            each(path, meta.stride.max(1), buffer, meta.len);
        }
        Ok(count)
    }

    /// Sends `datagrams`, each `stride` bytes long but the last. What cannot be sent is lost, as on any link.
    pub(crate) fn send(&self, path: Path, datagrams: &[u8], stride: usize) {
        let state = self.state_for(stride);
        if datagrams.len() > stride && state.max_gso_segments() > 1 {
            let Err(cause) = self.transmit(path, datagrams, Some(stride)) else {
                return;
            };
            if state.max_gso_segments() == 1 {
                tracing::warn!(
                    "a segmented UDP send was refused ({cause}); going on without, more slowly"
                );
            } else if cause.raw_os_error() != Some(libc::EMSGSIZE) {
                return;
            }
        }
        for datagram in datagrams.chunks(stride) {
            if let Err(cause) = self.transmit(path, datagram, None) {
                tracing::trace!(remote = %path.remote, %cause, "datagram lost");
            }
        }
    }

    /// Sends a datagram that nobody on its way may cut into fragments.
    pub(crate) fn send_whole(&self, path: Path, datagram: &[u8]) {
        if setsockopt(&self.socket, MtuDiscovery, &libc::IP_PMTUDISC_PROBE).is_ok() {
            self.send(path, datagram, datagram.len());
            let _ = setsockopt(&self.socket, MtuDiscovery, &libc::IP_PMTUDISC_OMIT);
        }
    }

    fn transmit(&self, path: Path, contents: &[u8], segment_size: Option<usize>) -> io::Result<()> {
        let transmit = Transmit {
            destination: path.remote,
            ecn: None,
            contents,
            segment_size,
            src_ip: path.local,
        };
        self.state_for(segment_size.unwrap_or(contents.len()))
            .try_send((&self.socket).into(), &transmit)
    }

    fn state_for(&self, stride: usize) -> &UdpSocketState {
        if stride > LONGEST_ORDINARY_DATAGRAM {
            &self.long_state
        } else {
            &self.state
        }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Gives a busy socket room for a burst.
pub fn enlarge_buffers(socket: &impl AsFd) -> io::Result<()> {
    // The forced sizes pass the system's limit, and are refused inside a user namespace.
    setsockopt(socket, sockopt::RcvBufForce, &KERNEL_BUFFER_LEN)
        .or_else(|_| setsockopt(socket, sockopt::RcvBuf, &KERNEL_BUFFER_LEN))?;
    setsockopt(socket, sockopt::SndBufForce, &KERNEL_BUFFER_LEN)
        .or_else(|_| setsockopt(socket, sockopt::SndBuf, &KERNEL_BUFFER_LEN))?;
    Ok(())
}
