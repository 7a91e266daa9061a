//! The few nftables matches and statements that Postern uses, named as `nft` prints them.

use ipnet::IpNet;
use netlink_packet_netfilter::nftables::{
    Bitwise, Cmp, DataAttribute, ExpressionAttribute, Expressions, Immediate, ListAttribute, Meta,
    MetaKey, Operator, Payload, Register, Verdict, VerdictAttribute,
};
use nix::libc;
use rtnetlink::packet_core::DefaultNla;

pub const ESTABLISHED: u32 = 0b010;
pub const ESTABLISHED_OR_RELATED: u32 = 0b110;
pub const NEW: u32 = 0b1000;
pub const ORIGINAL: u8 = 0;
pub const REPLY: u8 = 1;
/// The type of a `ct timeout` object.
pub const CT_TIMEOUT: u32 = 7;

/// Every value passes through register 1.
const REGISTER: u32 = 1;

#[derive(Clone, Default)]
pub struct Rule(pub Vec<ListAttribute<ExpressionAttribute>>);

/// A rule that matches every packet, to build on.
pub fn rule() -> Rule {
    Rule::default()
}

impl Rule {
    pub fn iifname(self, name: &str) -> Self {
        self.meta(MetaKey::Iifname).is(&interface(name))
    }

    pub fn oifname(self, name: &str) -> Self {
        self.meta(MetaKey::Oifname).is(&interface(name))
    }

    pub fn ipv6(self) -> Self {
        self.meta(MetaKey::Nfproto).is(&[libc::NFPROTO_IPV6 as u8])
    }

    pub fn saddr(self, range: IpNet) -> Self {
        self.address(range, 12, 8)
    }

    pub fn daddr(self, range: IpNet) -> Self {
        self.address(range, 16, 24)
    }

    pub fn dport(self, protocol: i32, port: u16) -> Self {
        self.meta(MetaKey::L4Proto)
            .is(&[protocol as u8])
            .payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2, 2)
            .is(&port.to_be_bytes())
    }

    /// TCP with the SYN flag, or without it.
    pub fn tcp_syn(self, is_set: bool) -> Self {
        const SYN: u8 = 0x02;
        let flags = self
            .meta(MetaKey::L4Proto)
            .is(&[libc::IPPROTO_TCP as u8])
            .payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 13, 1);
        flags
            .bitwise(&[SYN], &[0])
            .is(&[if is_set { SYN } else { 0 }])
    }

    pub fn sport_below(self, port: u16) -> Self {
        self.payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 0, 2)
            .compare(Operator::LessThan, &port.to_be_bytes())
    }

    pub fn dport_from(self, port: u16) -> Self {
        self.payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2, 2)
            .compare(Operator::GreatherThanEqual, &port.to_be_bytes())
    }

    pub fn fib_daddr_is_local(self) -> Self {
        const ADDRESS_TYPE: u32 = 3;
        const OF_DESTINATION: u32 = 2;
        self.raw(
            "fib",
            &[(1, REGISTER), (2, ADDRESS_TYPE), (3, OF_DESTINATION)],
        )
        .is(&u32::from(libc::RTN_LOCAL).to_ne_bytes())
    }

    pub fn ct_state(self, states: u32) -> Self {
        self.ct(libc::NFT_CT_STATE).has_any(states)
    }

    pub fn ct_state_not(self, states: u32) -> Self {
        self.ct(libc::NFT_CT_STATE)
            .bitwise(&states.to_ne_bytes(), &[0; 4])
            .is(&[0; 4])
    }

    pub fn ct_direction(self, direction: u8) -> Self {
        self.ct(libc::NFT_CT_DIRECTION).is(&[direction])
    }

    pub fn ct_mark(self, bits: u32) -> Self {
        self.ct(libc::NFT_CT_MARK).has_any(bits)
    }

    /// Gives a new connection the idle limits of an object. The kernel skips one of another protocol.
    pub fn ct_timeout(self, object: &str) -> Self {
        self.push(
            "objref",
            Expressions::Unknown(vec![number(1, CT_TIMEOUT), text(2, object)]),
        )
    }

    /// Sets `bits` in the connection's mark, and keeps the rest.
    pub fn add_ct_mark(self, bits: u32) -> Self {
        self.ct(libc::NFT_CT_MARK)
            .or(bits)
            .raw("ct", &[(2, libc::NFT_CT_MARK as u32), (4, REGISTER)])
    }

    /// Sets `bits` in the packet's mark, and keeps the rest.
    pub fn add_mark(self, bits: u32) -> Self {
        self.set_mark(bits, bits)
    }

    /// Gives the bits of `mask` in the packet's mark those of `value`, and keeps the rest.
    pub fn set_mark(self, value: u32, mask: u32) -> Self {
        let store = Expressions::Meta(vec![
            Meta::Key(MetaKey::Mark),
            Meta::SourceRegister(Register::Reg1),
        ]);
        self.meta(MetaKey::Mark)
            .bitwise(&(!mask).to_ne_bytes(), &value.to_ne_bytes())
            .push("meta", store)
    }

    /// Lowers the MSS that a SYN offers. The kernel never raises it.
    pub fn clamp_mss(self, mss: u16) -> Self {
        const MSS_OPTION: u8 = 2;
        const TCP_OPTIONS: u32 = 1;
        let mut write = numbers(&[(3, 2), (4, 2), (6, TCP_OPTIONS), (7, REGISTER)]);
        write.push(DefaultNla::new(2, vec![MSS_OPTION]));
        self.tcp_syn(true)
            .immediate(Register::Reg1, value(&mss.to_be_bytes()))
            .push("exthdr", Expressions::Unknown(write))
    }

    pub fn masquerade(self) -> Self {
        self.raw("masq", &[])
    }

    /// Masquerades to random ports, so that two connections made at once do not race for one.
    pub fn masquerade_fully_random(self) -> Self {
        self.raw("masq", &[(1, 1 << 4)])
    }

    pub fn notrack(self) -> Self {
        self.raw("notrack", &[])
    }

    pub fn counter(self) -> Self {
        self.raw("counter", &[])
    }

    pub fn accept(self) -> Self {
        self.verdict(libc::NF_ACCEPT)
    }

    pub fn drop(self) -> Self {
        self.verdict(libc::NF_DROP)
    }

    pub fn reject(self) -> Self {
        let mut attributes = numbers(&[(1, libc::NFT_REJECT_ICMPX_UNREACH as u32)]);
        attributes.push(DefaultNla::new(
            2,
            vec![libc::NFT_REJECT_ICMPX_ADMIN_PROHIBITED as u8],
        ));
        self.push("reject", Expressions::Unknown(attributes))
    }

    fn address(self, range: IpNet, ipv4_offset: u32, ipv6_offset: u32) -> Self {
        let (family, offset, network, mask) = match range {
            IpNet::V4(r) => (
                libc::NFPROTO_IPV4,
                ipv4_offset,
                r.network().octets().to_vec(),
                r.netmask().octets().to_vec(),
            ),
            IpNet::V6(r) => (
                libc::NFPROTO_IPV6,
                ipv6_offset,
                r.network().octets().to_vec(),
                r.netmask().octets().to_vec(),
            ),
        };
        self.meta(MetaKey::Nfproto)
            .is(&[family as u8])
            .payload(libc::NFT_PAYLOAD_NETWORK_HEADER, offset, mask.len() as u32)
            .bitwise(&mask, &vec![0; mask.len()])
            .is(&network)
    }

    fn meta(self, key: MetaKey) -> Self {
        self.push(
            "meta",
            Expressions::Meta(vec![
                Meta::Key(key),
                Meta::DestinationRegister(Register::Reg1),
            ]),
        )
    }

    fn ct(self, key: i32) -> Self {
        self.raw("ct", &[(1, REGISTER), (2, key as u32)])
    }

    fn payload(self, base: i32, offset: u32, len: u32) -> Self {
        let into = Payload::DestinationRegister(Register::Reg1);
        let load = vec![
            into,
            Payload::Base(base as u32),
            Payload::Offset(offset),
            Payload::Len(len),
        ];
        self.push("payload", Expressions::Payload(load))
    }

    fn is(self, bytes: &[u8]) -> Self {
        self.compare(Operator::Equal, bytes)
    }

    fn has_any(self, bits: u32) -> Self {
        self.bitwise(&bits.to_ne_bytes(), &[0; 4])
            .compare(Operator::NotEqual, &[0; 4])
    }

    fn or(self, bits: u32) -> Self {
        self.bitwise(&(!bits).to_ne_bytes(), &bits.to_ne_bytes())
    }

    fn compare(self, operator: Operator, bytes: &[u8]) -> Self {
        let attributes = vec![
            Cmp::SourceRegister(Register::Reg1),
            Cmp::Op(operator),
            Cmp::Data(value(bytes)),
        ];
        self.push("cmp", Expressions::Cmp(attributes))
    }

    fn bitwise(self, mask: &[u8], xor: &[u8]) -> Self {
        let attributes = vec![
            Bitwise::SourceRegister(Register::Reg1),
            Bitwise::DestinationRegister(Register::Reg1),
            Bitwise::Length(mask.len() as u32),
            Bitwise::Mask(value(mask)),
            Bitwise::Xor(value(xor)),
        ];
        self.push("bitwise", Expressions::Bitwise(attributes))
    }

    fn verdict(self, code: i32) -> Self {
        let verdict = vec![VerdictAttribute::Code(Verdict::Other(code as u32))];
        self.immediate(Register::Verdict, DataAttribute::Verdict(verdict))
    }

    fn immediate(self, register: Register, data: DataAttribute) -> Self {
        let attributes = vec![
            Immediate::DestinationRegister(register),
            Immediate::Data(data),
        ];
        self.push("immediate", Expressions::Immediate(attributes))
    }

    /// An expression that the library has no type for. Its attributes are numbered in `linux/netfilter/nf_tables.h`.
    fn raw(self, name: &str, attributes: &[(u16, u32)]) -> Self {
        self.push(name, Expressions::Unknown(numbers(attributes)))
    }

    fn push(mut self, name: &str, data: Expressions) -> Self {
        self.0.push(ListAttribute::Element(vec![
            ExpressionAttribute::Name(name.into()),
            ExpressionAttribute::Data(data),
        ]));
        self
    }
}

pub fn number(kind: u16, number: u32) -> DefaultNla {
    DefaultNla::new(kind, number.to_be_bytes().into())
}

pub fn text(kind: u16, text: &str) -> DefaultNla {
    DefaultNla::new(kind, [text.as_bytes(), &[0]].concat())
}

fn numbers(attributes: &[(u16, u32)]) -> Vec<DefaultNla> {
    attributes
        .iter()
        .map(|(kind, value)| number(*kind, *value))
        .collect()
}

fn value(bytes: &[u8]) -> DataAttribute {
    DataAttribute::Value(bytes.to_vec())
}

fn interface(name: &str) -> Vec<u8> {
    let mut padded = name.as_bytes().to_vec();
    padded.resize(libc::IFNAMSIZ, 0);
    padded
}
