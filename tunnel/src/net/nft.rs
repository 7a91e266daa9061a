//! Replaces, deletes and reads nftables tables.

use std::io;

use netlink_packet_netfilter::nftables::{
    ChainAttribute, ChainMessage, ExpressionAttribute, Expressions, Hook, HookNumber, InetHookNumber, ListAttribute,
    NfTablesMessage, RuleAttribute, RuleMessage, TableAttribute, TableMessage,
};
use netlink_packet_netfilter::none::ControlMessage;
use netlink_packet_netfilter::{NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily};
use nix::libc;
use nix::sys::socket::{setsockopt, sockopt};
use rtnetlink::packet_core::{
    NLM_F_ACK, NLM_F_APPEND, NLM_F_CREATE, NLM_F_DUMP, NLM_F_REQUEST, NetlinkHeader, NetlinkMessage, NetlinkPayload,
    Nla,
};
use rtnetlink::sys::Socket;
use rtnetlink::sys::protocols::NETLINK_NETFILTER;

use super::rule::Rule;

/// A base chain that accepts what its rules do not drop.
pub struct Chain {
    pub name: &'static str,
    /// `filter`, `nat` or `route`.
    pub kind: &'static str,
    pub hook: InetHookNumber,
    pub priority: i32,
    pub rules: Vec<Rule>,
}

/// A chain on the forward hook, in any table.
pub struct ForwardChain {
    pub table: String,
    pub name: String,
    pub drops_by_default: bool,
}

pub struct FoundRule {
    pub table: String,
    pub chain: String,
    /// What its counter says, if it has one.
    pub packets: Option<u64>,
    encoded: Vec<u8>,
}

impl FoundRule {
    pub fn mentions(&self, interface: &str) -> bool {
        self.encoded.windows(interface.len()).any(|window| window == interface.as_bytes())
    }
}

/// Makes `inet table` hold exactly `chains`, in one step: no packet sees it half built.
pub fn replace(table: &str, chains: Vec<Chain>) -> io::Result<()> {
    let mut messages = removal(table);
    messages.push(NfTablesMessage::NewTable(named(table)));
    for chain in chains {
        let hook = vec![Hook::Number(HookNumber::Inet(chain.hook)), Hook::Priority(chain.priority as u32)];
        let attributes = vec![
            ChainAttribute::Table(table.into()),
            ChainAttribute::Name(chain.name.into()),
            ChainAttribute::Type(chain.kind.into()),
            ChainAttribute::Hook(hook),
        ];
        messages.push(NfTablesMessage::NewChain(ChainMessage { attributes }));
        messages.extend(chain.rules.into_iter().map(|rule| {
            let attributes = vec![
                RuleAttribute::Table(table.into()),
                RuleAttribute::Chain(chain.name.into()),
                RuleAttribute::Expressions(rule.0),
            ];
            NfTablesMessage::NewRule(RuleMessage { attributes })
        }));
    }
    commit(messages)
}

pub fn delete(table: &str) -> io::Result<()> {
    commit(removal(table))
}

pub fn forward_chains() -> io::Result<Vec<ForwardChain>> {
    let mut chains = Vec::new();
    dump(NfTablesMessage::GetChain(ChainMessage { attributes: vec![] }), |family, message, _| {
        let NfTablesMessage::NewChain(found) = message else { return };
        let mut chain = ForwardChain { table: String::new(), name: String::new(), drops_by_default: false };
        let mut forwards = false;
        for attribute in found.attributes {
            match attribute {
                ChainAttribute::Table(table) => chain.table = table,
                ChainAttribute::Name(name) => chain.name = name,
                ChainAttribute::Policy(policy) => chain.drops_by_default = policy == libc::NF_DROP as u32,
                ChainAttribute::Hook(hook) => forwards = hook.iter().any(is_forward),
                _ => {}
            }
        }
        if forwards && matches!(family, NetfilterProtoFamily::Inet | NetfilterProtoFamily::IPv4) {
            chains.push(chain);
        }
    })?;
    Ok(chains)
}

pub fn rules(table: &str) -> io::Result<Vec<FoundRule>> {
    let mut rules = Vec::new();
    let request = RuleMessage { attributes: vec![RuleAttribute::Table(table.into())] };
    dump(NfTablesMessage::GetRule(request), |_, message, encoded| {
        let NfTablesMessage::NewRule(found) = message else { return };
        let mut rule = FoundRule { table: String::new(), chain: String::new(), packets: None, encoded: encoded.into() };
        for attribute in found.attributes {
            match attribute {
                RuleAttribute::Table(table) => rule.table = table,
                RuleAttribute::Chain(chain) => rule.chain = chain,
                RuleAttribute::Expressions(list) => rule.packets = list.iter().find_map(counted_packets),
                _ => {}
            }
        }
        rules.push(rule);
    })?;
    Ok(rules)
}

fn is_forward(hook: &Hook) -> bool {
    matches!(hook, Hook::Number(number) if u32::from(*number) == libc::NF_INET_FORWARD as u32)
}

fn counted_packets(expression: &ListAttribute<ExpressionAttribute>) -> Option<u64> {
    const PACKETS: u16 = 2;
    let ListAttribute::Element(parts) = expression else { return None };
    let Some(ExpressionAttribute::Data(Expressions::Other { expression_type, attributes })) = parts.last() else {
        return None;
    };
    let packets = attributes.iter().find(|attribute| attribute.kind() == PACKETS && attribute.value_len() == 8)?;
    let mut bytes = [0; 8];
    packets.emit_value(&mut bytes);
    (expression_type == "counter").then_some(u64::from_be_bytes(bytes))
}

fn named(table: &str) -> TableMessage {
    TableMessage { attributes: vec![TableAttribute::Name(table.into())] }
}

/// Deleting a table that is not there is an error, and making one that is there is not.
fn removal(table: &str) -> Vec<NfTablesMessage> {
    vec![NfTablesMessage::NewTable(named(table)), NfTablesMessage::DeleteTable(named(table))]
}

/// Sends one transaction. The kernel answers each failure, and the last message in any case.
fn commit(messages: Vec<NfTablesMessage>) -> io::Result<()> {
    let control = || NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, libc::NFNL_SUBSYS_NFTABLES as u16);
    let mut batch = encode(control(), NetfilterMessageInner::None(ControlMessage::BatchBegin), 0);
    let last = messages.len() - 1;
    for (index, message) in messages.into_iter().enumerate() {
        let create = if let NfTablesMessage::DeleteTable(_) = message { 0 } else { NLM_F_CREATE | NLM_F_APPEND };
        let flags = create | if index == last { NLM_F_ACK } else { 0 };
        let header = NetfilterHeader::new(NetfilterProtoFamily::Inet, 0, 0);
        batch.extend(encode(header, NetfilterMessageInner::NfTables(message), flags));
    }
    batch.extend(encode(control(), NetfilterMessageInner::None(ControlMessage::BatchEnd), 0));
    exchange(&batch, |_, _, _| {})
}

fn dump(request: NfTablesMessage, each: impl FnMut(NetfilterProtoFamily, NfTablesMessage, &[u8])) -> io::Result<()> {
    let header = NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, 0);
    exchange(&encode(header, NetfilterMessageInner::NfTables(request), NLM_F_DUMP), each)
}

fn encode(header: NetfilterHeader, inner: NetfilterMessageInner, flags: u16) -> Vec<u8> {
    let mut message = NetlinkMessage::new(NetlinkHeader::default(), NetfilterMessage::new(header, inner).into());
    message.header.flags = NLM_F_REQUEST | flags;
    message.finalize();
    let mut bytes = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);
    bytes
}

fn exchange(request: &[u8], mut each: impl FnMut(NetfilterProtoFamily, NfTablesMessage, &[u8])) -> io::Result<()> {
    let mut socket = Socket::new(NETLINK_NETFILTER)?;
    socket.bind_auto()?;
    // A transaction is one datagram. Where this is refused the default holds some hundreds of rules.
    let _ = setsockopt(&socket, sockopt::SndBufForce, &(request.len() + 4096));
    socket.set_non_blocking(true)?;
    socket.send(request, 0)?;
    loop {
        let (datagram, _) = socket.recv_from_full()?;
        let mut rest = &datagram[..];
        while let Some(len) = rest.first_chunk().map(|len| u32::from_ne_bytes(*len) as usize) {
            let (encoded, tail) = rest.split_at(len.next_multiple_of(4).clamp(4, rest.len()));
            rest = tail;
            // Other programs' rules may use what the library cannot read. Those are passed over.
            match NetlinkMessage::<NetfilterMessage>::deserialize(encoded).map(|message| message.payload) {
                Ok(NetlinkPayload::Error(error)) if error.code.is_some() => return Err(error.to_io()),
                Ok(NetlinkPayload::Error(_) | NetlinkPayload::Done(_)) => return Ok(()),
                Ok(NetlinkPayload::InnerMessage(message)) => {
                    if let NetfilterMessageInner::NfTables(inner) = message.inner {
                        each(message.header.family, inner, encoded);
                    }
                }
                _ => {}
            }
        }
    }
}
