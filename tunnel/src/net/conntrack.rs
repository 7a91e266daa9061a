//! The kernel's table of connections, which holds an entry for each flow that it masquerades.

use std::net::{IpAddr, Ipv4Addr, SocketAddrV4};

use ipnet::Ipv4Net;
use netlink_packet_netfilter::conntrack::{
    ConntrackAttribute, ConntrackMessage, IPTuple, ProtoTuple, Protocol, Tuple,
};
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
};
use rtnetlink::packet_core::{DefaultNla, NLM_F_DUMP};
use rtnetlink::sys::protocols::NETLINK_NETFILTER;

use super::netlink::{Netlink, encode};
use crate::Opening;
use crate::error::{During, Error};

/// How many deletions go in one datagram.
const BATCH: usize = 256;
const ECHO_REPLY: u8 = 0;
const ECHO_REQUEST: u8 = 8;

pub struct Conntrack(Netlink);

/// A flow, by the ends of its first packet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Entry {
    Tcp(SocketAddrV4, SocketAddrV4),
    Udp(SocketAddrV4, SocketAddrV4),
    /// An ICMP echo. The first port is the echo's id.
    Echo(SocketAddrV4, SocketAddrV4),
}

/// How many entries the kernel will hold.
pub fn limit() -> Option<usize> {
    let text = std::fs::read_to_string("/proc/sys/net/netfilter/nf_conntrack_max").ok()?;
    text.trim().parse().ok().filter(|limit| *limit > 0)
}

impl Conntrack {
    pub fn open() -> Result<Self, Error> {
        let netlink = Netlink::open(NETLINK_NETFILTER).during("open a netlink socket")?;
        // The kernel answers each deletion of an entry that has gone already, and nobody needs those answers.
        netlink
            .0
            .set_no_enobufs(true)
            .during("open a netlink socket")?;
        Ok(Self(netlink))
    }

    pub fn delete(&self, entries: &[Entry]) -> Result<(), Error> {
        self.delete_tuples(&entries.iter().map(Entry::tuple).collect::<Vec<_>>())
    }

    /// Where a flow comes from that leaves from `node`, before it was masqueraded.
    pub fn original_source(&self, node: Ipv4Addr, opening: &Opening) -> Option<SocketAddrV4> {
        let node = SocketAddrV4::new(node, opening.node_port);
        let reply = match opening {
            _ if opening.is_tcp() => Entry::Tcp(opening.to, node).tuple(),
            _ if opening.is_udp() => Entry::Udp(opening.to, node).tuple(),
            _ => Entry::Echo(SocketAddrV4::new(*opening.to.ip(), node.port()), node)
                .tuple_of_type(ECHO_REPLY),
        };
        let question = request(
            ConntrackMessage::Get(vec![ConntrackAttribute::CtaTupleReply(reply)]),
            0,
        );
        let NetfilterMessageInner::Conntrack(ConntrackMessage::New(attributes)) =
            self.0.ask::<NetfilterMessage>(&question)?.inner
        else {
            return None;
        };
        let original = attributes
            .into_iter()
            .find_map(|attribute| match attribute {
                ConntrackAttribute::CtaTupleOrig(tuple) => Some(tuple),
                _ => None,
            });
        let mut source = node;
        for part in &original? {
            match part {
                Tuple::Ip(ends)
                    if let Some(IPTuple::SourceAddress(IpAddr::V4(address))) = ends.first() =>
                {
                    source.set_ip(*address)
                }
                Tuple::Proto(ends) if let Some(ProtoTuple::SourcePort(port)) = ends.get(1) => {
                    source.set_port(*port)
                }
                _ => {}
            }
        }
        Some(source)
    }

    /// Deletes the entry of every flow that began in `range`.
    pub fn delete_all_from(&self, range: Ipv4Net) -> Result<(), Error> {
        let is_from_range = |part: &Tuple| {
            let is_in_range = |ip: &IPTuple| matches!(ip, IPTuple::SourceAddress(IpAddr::V4(ip)) if range.contains(ip));
            matches!(part, Tuple::Ip(addresses) if addresses.iter().any(is_in_range))
        };
        let mut tuples = Vec::new();
        let collect = |message: NetfilterMessage| {
            let NetfilterMessageInner::Conntrack(ConntrackMessage::New(attributes)) = message.inner
            else {
                return;
            };
            tuples.extend(
                attributes
                    .into_iter()
                    .filter_map(|attribute| match attribute {
                        ConntrackAttribute::CtaTupleOrig(tuple)
                            if tuple.iter().any(is_from_range) =>
                        {
                            Some(tuple)
                        }
                        _ => None,
                    }),
            );
        };
        self.0
            .exchange(&request(ConntrackMessage::Get(vec![]), NLM_F_DUMP), collect)
            .during("read conntrack")?;
        self.delete_tuples(&tuples)
    }

    fn delete_tuples(&self, tuples: &[Vec<Tuple>]) -> Result<(), Error> {
        let deletion = |tuple: &Vec<Tuple>| {
            request(
                ConntrackMessage::Delete(vec![ConntrackAttribute::CtaTupleOrig(tuple.clone())]),
                0,
            )
        };
        for batch in tuples.chunks(BATCH) {
            self.0
                .send(&batch.iter().flat_map(deletion).collect::<Vec<_>>())
                .during("delete from conntrack")?;
        }
        Ok(())
    }
}

impl Entry {
    fn tuple(&self) -> Vec<Tuple> {
        self.tuple_of_type(ECHO_REQUEST)
    }

    fn tuple_of_type(&self, icmp_type: u8) -> Vec<Tuple> {
        // From `linux/netfilter/nfnetlink_conntrack.h`.
        const ICMP_ID: u16 = 4;
        const ICMP_TYPE: u16 = 5;
        const ICMP_CODE: u16 = 6;

        let (Self::Tcp(from, to) | Self::Udp(from, to) | Self::Echo(from, to)) = self;
        let ports = |protocol| {
            vec![
                ProtoTuple::Protocol(protocol),
                ProtoTuple::SourcePort(from.port()),
                ProtoTuple::DestinationPort(to.port()),
            ]
        };
        let icmp = |kind, value: &[u8]| ProtoTuple::Other(DefaultNla::new(kind, value.into()));
        let transport = match self {
            Self::Tcp(..) => ports(Protocol::Tcp),
            Self::Udp(..) => ports(Protocol::Udp),
            Self::Echo(..) => vec![
                ProtoTuple::Protocol(Protocol::Icmp),
                icmp(ICMP_ID, &from.port().to_be_bytes()),
                icmp(ICMP_TYPE, &[icmp_type]),
                icmp(ICMP_CODE, &[0]),
            ],
        };
        let ip = vec![
            IPTuple::SourceAddress((*from.ip()).into()),
            IPTuple::DestinationAddress((*to.ip()).into()),
        ];
        vec![Tuple::Ip(ip), Tuple::Proto(transport)]
    }
}

fn request(message: ConntrackMessage, flags: u16) -> Vec<u8> {
    let header = NetfilterHeader::new(NetfilterProtoFamily::IPv4, 0, 0);
    encode(
        NetfilterMessage::new(header, NetfilterMessageInner::Conntrack(message)),
        flags,
    )
}
