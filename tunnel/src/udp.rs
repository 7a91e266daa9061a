//! The UDP socket, with segmentation (GSO) and merging (GRO) where the kernel allows them.

use std::io::{self, IoSliceMut};
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};

use nix::sys::socket::{setsockopt, sockopt};
use nix::{libc, setsockopt_impl, sockopt_impl};
use quinn_udp::{RecvMeta, Transmit, UdpSocketState};

use crate::engine::Path;

/// How many buffers one receive call fills. With GRO each holds up to 64 datagrams.
const BATCH: usize = 16;
const BUFFER_LEN: usize = u16::MAX as usize;
const KERNEL_BUFFER_LEN: usize = 4 << 20;

// quinn-udp forbids fragments, as QUIC must. WireGuard allows them, so a narrow path is slow and not dead.
sockopt_impl!(MtuDiscovery, SetOnly, libc::IPPROTO_IP, libc::IP_MTU_DISCOVER, libc::c_int);

pub struct Socket {
    socket: UdpSocket,
    state: UdpSocketState,
}

/// Room for one batch of received datagrams.
pub(crate) struct Inbox(Box<[u8]>);

impl Default for Inbox {
    fn default() -> Self {
        Self(vec![0; BATCH * BUFFER_LEN].into())
    }
}

impl Socket {
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        let socket = UdpSocket::bind(address)?;
        let state = UdpSocketState::new((&socket).into())?;
        setsockopt(&socket, MtuDiscovery, &libc::IP_PMTUDISC_DONT)?;
        setsockopt(&socket, sockopt::ReceiveTimestampns, &false)?;
        enlarge_buffers(&socket)?;
        if state.max_gso_segments() == 1 || state.gro_segments() == 1 {
            tracing::warn!("the kernel refuses UDP offloads; going on without, more slowly");
        }
        Ok(Self { socket, state })
    }

    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    /// Calls `each` with every datagram of one batch.
    pub(crate) fn receive(&self, inbox: &mut Inbox, mut each: impl FnMut(Path, &[u8])) -> io::Result<()> {
        let mut chunks = inbox.0.chunks_exact_mut(BUFFER_LEN);
        let mut buffers: [_; BATCH] = std::array::from_fn(|_| IoSliceMut::new(chunks.next().unwrap_or_default()));
        let mut metas = [RecvMeta::default(); BATCH];
        let count = self.state.recv((&self.socket).into(), &mut buffers, &mut metas)?;
        for (buffer, meta) in buffers.iter().zip(&metas).take(count) {
            let path = Path { remote: meta.addr, local: meta.dst_ip };
            buffer[..meta.len].chunks(meta.stride.max(1)).for_each(|datagram| each(path, datagram));
        }
        Ok(())
    }

    /// Sends `datagrams`, each `stride` bytes long but the last. What cannot be sent is lost, as on any link.
    pub(crate) fn send(&self, path: Path, datagrams: &[u8], stride: usize) {
        if datagrams.len() > stride && self.state.max_gso_segments() > 1 {
            let Err(cause) = self.transmit(path, datagrams, Some(stride)) else { return };
            if self.state.max_gso_segments() == 1 {
                tracing::warn!("a segmented UDP send was refused ({cause}); going on without, more slowly");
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

    fn transmit(&self, path: Path, contents: &[u8], segment_size: Option<usize>) -> io::Result<()> {
        let transmit = Transmit { destination: path.remote, ecn: None, contents, segment_size, src_ip: path.local };
        self.state.try_send((&self.socket).into(), &transmit)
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
