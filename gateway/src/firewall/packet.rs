//! Reads what the firewall needs from a packet, and writes its refusals.

use std::net::{Ipv4Addr, SocketAddrV4};

use etherparse::icmpv4::DestUnreachableHeader;
use etherparse::{Icmpv4Type, IpNumber, Ipv4HeaderSlice, PacketBuilder, TcpHeaderSlice};
use postern_policy::Transport;

const TTL: u8 = 64;

pub struct Packet<'a> {
    pub bytes: &'a [u8],
    /// For an ICMP echo, the echo's id is the port on the asking side.
    pub source: SocketAddrV4,
    pub destination: SocketAddrV4,
    pub body: Body<'a>,
    pub payload: &'a [u8],
    /// The packet's protocol and IP id, if it is a fragment.
    fragment: Option<(IpNumber, u16)>,
}

/// What the fragments of one datagram share: source, destination, protocol and IP id.
pub type Datagram = (Ipv4Addr, Ipv4Addr, (IpNumber, u16));

pub enum Body<'a> {
    Tcp(TcpHeaderSlice<'a>),
    Udp,
    Echo,
    /// An ICMP error about a packet that went from `source` to `destination`.
    Error {
        transport: Transport,
        source: SocketAddrV4,
        destination: SocketAddrV4,
    },
    /// A fragment of a UDP datagram or of an echo, after the first.
    LaterFragment,
    /// Another protocol, or another kind of ICMP.
    Other,
}

impl<'a> Packet<'a> {
    /// Returns `None` for a packet that is malformed, and for what exists to get around a firewall: IP options and TCP
    /// in fragments.
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let ip = Ipv4HeaderSlice::from_slice(bytes)
            .ok()
            .filter(|ip| ip.options().is_empty())?;
        let rest = &bytes[ip.slice().len()..];
        let fragment = ip
            .is_fragmenting_payload()
            .then(|| (ip.protocol(), ip.identification()));
        let (body, ports, header_len) = match ip.protocol() {
            IpNumber::UDP | IpNumber::ICMP if ip.fragments_offset().value() > 0 => {
                (Body::LaterFragment, (0, 0), 0)
            }
            IpNumber::UDP => (Body::Udp, ends(IpNumber::UDP, rest)?.1, 8),
            IpNumber::ICMP if fragment.is_some() => (Body::Echo, ends(IpNumber::ICMP, rest)?.1, 8),
            _ if fragment.is_some() => return None,
            IpNumber::TCP => {
                let tcp = TcpHeaderSlice::from_slice(rest).ok()?;
                let ports = (tcp.source_port(), tcp.destination_port());
                let header_len = tcp.slice().len();
                (Body::Tcp(tcp), ports, header_len)
            }
            IpNumber::ICMP => match (ends(IpNumber::ICMP, rest), rest.first()?) {
                (Some((_, ports)), _) => (Body::Echo, ports, 8),
                // The ICMP types for unreachable, time exceeded, parameter problem.
                (None, 3 | 11 | 12) => (quoted(rest.get(8..)?)?, (0, 0), 8),
                _ => (Body::Other, (0, 0), 0),
            },
            _ => (Body::Other, (0, 0), 0),
        };
        Some(Self {
            bytes,
            source: SocketAddrV4::new(ip.source_addr(), ports.0),
            destination: SocketAddrV4::new(ip.destination_addr(), ports.1),
            body,
            payload: &rest[header_len..],
            fragment,
        })
    }

    pub fn datagram(&self) -> Option<Datagram> {
        self.fragment
            .map(|id| (*self.source.ip(), *self.destination.ip(), id))
    }

    /// Tells the sender that this packet goes nowhere: a reset for TCP, and otherwise an ICMP error from `gateway`.
    pub fn refusal(&self, gateway: Ipv4Addr) -> Option<Vec<u8>> {
        match &self.body {
            Body::Tcp(tcp) if tcp.rst() => None,
            Body::Tcp(tcp) if tcp.ack() => Some(reset(
                self.destination,
                self.source,
                tcp.acknowledgment_number(),
                None,
            )),
            Body::Tcp(tcp) => Some(reset(
                self.destination,
                self.source,
                0,
                Some(end_of(tcp, self.payload)),
            )),
            Body::Udp | Body::Echo => {
                let prohibited =
                    Icmpv4Type::DestinationUnreachable(DestUnreachableHeader::FilterProhibited);
                let error = PacketBuilder::ipv4(gateway.octets(), self.source.ip().octets(), TTL)
                    .icmpv4(prohibited);
                let mut bytes = Vec::new();
                error
                    .write(&mut bytes, &self.bytes[..self.bytes.len().min(128)])
                    .ok()
                    .map(|()| bytes)
            }
            Body::Error { .. } | Body::LaterFragment | Body::Other => None,
        }
    }
}

/// A SYN without its data. The client sends the data again once it is answered, as to a server with no Fast Open.
pub fn bare_syn(packet: &Packet<'_>, tcp: &TcpHeaderSlice<'_>) -> Option<Vec<u8>> {
    let ip = PacketBuilder::ipv4(
        packet.source.ip().octets(),
        packet.destination.ip().octets(),
        TTL,
    );
    let mut bytes = Vec::new();
    ip.tcp_header(tcp.to_header())
        .write(&mut bytes, &[])
        .ok()
        .map(|()| bytes)
}

/// The sequence number after a segment.
pub fn end_of(tcp: &TcpHeaderSlice<'_>, payload: &[u8]) -> u32 {
    tcp.sequence_number()
        .wrapping_add(payload.len() as u32 + u32::from(tcp.syn()) + u32::from(tcp.fin()))
}

pub fn reset(from: SocketAddrV4, to: SocketAddrV4, seq: u32, ack: Option<u32>) -> Vec<u8> {
    let mut tcp = PacketBuilder::ipv4(from.ip().octets(), to.ip().octets(), TTL)
        .tcp(from.port(), to.port(), seq, 0)
        .rst();
    if let Some(ack) = ack {
        tcp = tcp.ack(ack);
    }
    let mut bytes = Vec::new();
    tcp.write(&mut bytes, &[])
        .expect("forty bytes fit in a packet");
    bytes
}

/// The ports in the first eight bytes after an IP header, which is all that an ICMP error must quote.
fn ends(protocol: IpNumber, header: &[u8]) -> Option<(Transport, (u16, u16))> {
    let header = header.first_chunk::<8>()?;
    let word = |at: usize| u16::from_be_bytes([header[at], header[at + 1]]);
    match (protocol, header[0]) {
        (IpNumber::TCP, _) => Some((Transport::Tcp, (word(0), word(2)))),
        (IpNumber::UDP, _) => Some((Transport::Udp, (word(0), word(2)))),
        (IpNumber::ICMP, 8) => Some((Transport::Icmp, (word(4), 0))),
        (IpNumber::ICMP, 0) => Some((Transport::Icmp, (0, word(4)))),
        _ => None,
    }
}

fn quoted(bytes: &[u8]) -> Option<Body<'static>> {
    let ip = Ipv4HeaderSlice::from_slice(bytes).ok()?;
    let (transport, ports) = ends(ip.protocol(), &bytes[ip.slice().len()..])?;
    let source = SocketAddrV4::new(ip.source_addr(), ports.0);
    Some(Body::Error {
        transport,
        source,
        destination: SocketAddrV4::new(ip.destination_addr(), ports.1),
    })
}
