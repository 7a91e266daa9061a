//! Replaces, deletes and reads nftables tables.

use std::io;

use netlink_packet_netfilter::nftables::{
    ChainAttribute, ChainMessage, ExpressionAttribute, Expressions, Hook, HookNumber,
    InetHookNumber, ListAttribute, NfTablesMessage, RuleAttribute, RuleMessage, TableAttribute,
    TableFlags, TableMessage,
};
use netlink_packet_netfilter::none::ControlMessage;
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
    NetfilterSubsystem,
};
use nix::libc;
use rtnetlink::packet_core::{
    DefaultNla, Emitable, NLA_F_NESTED, NLM_F_ACK, NLM_F_APPEND, NLM_F_CREATE, NLM_F_DUMP, Nla,
};
use rtnetlink::sys::protocols::NETLINK_NETFILTER;

use super::netlink::{Netlink, Unread, encode};
use super::rule::{CT_TIMEOUT, Rule, number, text};

pub struct Nftables(Netlink);

/// A table of the `inet` family.
pub struct Table {
    pub name: &'static str,
    /// Whether the table lasts only as long as the [`Nftables`] that made it. No other socket can change such a table.
    pub is_owned: bool,
    pub timeouts: Vec<Timeouts>,
    pub chains: Vec<Chain>,
}

/// A `ct timeout` object: how long conntrack keeps an idle IPv4 flow.
pub struct Timeouts {
    pub name: &'static str,
    pub protocol: i32,
    /// The timeout for each of the protocol's states, in the kernel's order.
    pub seconds: Vec<u32>,
}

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
    pub chain: String,
    /// The value of the rule's counter, if it has one.
    pub packets: Option<u64>,
}

impl Nftables {
    pub fn open() -> io::Result<Self> {
        Netlink::open(NETLINK_NETFILTER).map(Self)
    }

    /// Replaces a table in one step: no packet sees it half built.
    pub fn replace(
        &self,
        Table {
            name,
            is_owned,
            timeouts,
            chains,
        }: Table,
    ) -> io::Result<()> {
        let mut table = named(name);
        if is_owned {
            table
                .attributes
                .push(TableAttribute::Flags(TableFlags::Owner));
        }
        let mut messages = removal(name);
        messages.push(NfTablesMessage::NewTable(table).into());
        messages.extend(timeouts.iter().map(|timeouts| timeouts.message(name)));
        messages.extend(
            chains
                .into_iter()
                .flat_map(|chain| chain.messages(name))
                .map(Into::into),
        );
        self.commit(messages)
    }

    pub fn delete(&self, table: &str) -> io::Result<()> {
        self.commit(removal(table))
    }

    pub fn forward_chains(&self) -> io::Result<Vec<ForwardChain>> {
        let mut chains = Vec::new();
        self.dump(
            NfTablesMessage::GetChain(ChainMessage { attributes: vec![] }),
            |family, message| {
                let NfTablesMessage::NewChain(found) = message else {
                    return;
                };
                let mut chain = ForwardChain {
                    table: String::new(),
                    name: String::new(),
                    drops_by_default: false,
                };
                let mut forwards = false;
                for attribute in found.attributes {
                    match attribute {
                        ChainAttribute::Table(table) => chain.table = table,
                        ChainAttribute::Name(name) => chain.name = name,
                        ChainAttribute::Policy(policy) => {
                            chain.drops_by_default = policy == libc::NF_DROP as u32
                        }
                        ChainAttribute::Hook(hook) => forwards = hook.iter().any(is_forward),
                        _ => {}
                    }
                }
                if forwards
                    && matches!(
                        family,
                        NetfilterProtoFamily::Inet | NetfilterProtoFamily::IPv4
                    )
                {
                    chains.push(chain);
                }
            },
        )?;
        Ok(chains)
    }

    pub fn rules(&self, table: &str) -> io::Result<Vec<FoundRule>> {
        let mut rules = Vec::new();
        self.dump(rules_of(table), |_, message| {
            let NfTablesMessage::NewRule(found) = message else {
                return;
            };
            let mut rule = FoundRule {
                chain: String::new(),
                packets: None,
            };
            for attribute in found.attributes {
                match attribute {
                    RuleAttribute::Chain(chain) => rule.chain = chain,
                    RuleAttribute::Expressions(list) => {
                        rule.packets = list.iter().find_map(counted_packets)
                    }
                    _ => {}
                }
            }
            rules.push(rule);
        })?;
        Ok(rules)
    }

    /// How many rules a table has. It is for a check each second: the library takes milliseconds to read them.
    pub fn count_rules(&self, table: &str) -> io::Result<usize> {
        let mut count = 0;
        self.0
            .exchange(&dump_request(rules_of(table)), |Unread| count += 1)?;
        Ok(count)
    }

    /// Sends one transaction. The kernel answers each failure, and the last message in any case.
    fn commit(&self, messages: Vec<NetfilterMessageInner>) -> io::Result<()> {
        let control = |message: ControlMessage| {
            let header = NetfilterHeader::new(
                NetfilterProtoFamily::Unspec,
                0,
                libc::NFNL_SUBSYS_NFTABLES as u16,
            );
            encode(
                NetfilterMessage::new(header, NetfilterMessageInner::None(message)),
                0,
            )
        };
        let mut batch = control(ControlMessage::BatchBegin);
        let last = messages.len() - 1;
        for (index, message) in messages.into_iter().enumerate() {
            let deletes = matches!(
                message,
                NetfilterMessageInner::NfTables(NfTablesMessage::DeleteTable(_))
            );
            let create = if deletes {
                0
            } else {
                NLM_F_CREATE | NLM_F_APPEND
            };
            let flags = create | if index == last { NLM_F_ACK } else { 0 };
            let header = NetfilterHeader::new(NetfilterProtoFamily::Inet, 0, 0);
            batch.extend(encode(NetfilterMessage::new(header, message), flags));
        }
        batch.extend(control(ControlMessage::BatchEnd));
        self.0.exchange(&batch, |_: NetfilterMessage| {})
    }

    fn dump(
        &self,
        request: NfTablesMessage,
        mut each: impl FnMut(NetfilterProtoFamily, NfTablesMessage),
    ) -> io::Result<()> {
        self.0
            .exchange(&dump_request(request), |message: NetfilterMessage| {
                if let NetfilterMessageInner::NfTables(inner) = message.inner {
                    each(message.header.family, inner);
                }
            })
    }
}

fn rules_of(table: &str) -> NfTablesMessage {
    NfTablesMessage::GetRule(RuleMessage {
        attributes: vec![RuleAttribute::Table(table.into())],
    })
}

fn dump_request(request: NfTablesMessage) -> Vec<u8> {
    let header = NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, 0);
    encode(NetfilterMessage::new(header, request), NLM_F_DUMP)
}

impl Chain {
    fn messages(self, table: &str) -> impl Iterator<Item = NfTablesMessage> {
        let hook = vec![
            Hook::Number(HookNumber::Inet(self.hook)),
            Hook::Priority(self.priority as u32),
        ];
        let attributes = vec![
            ChainAttribute::Table(table.into()),
            ChainAttribute::Name(self.name.into()),
            ChainAttribute::Type(self.kind.into()),
            ChainAttribute::Hook(hook),
        ];
        let rules = self.rules.into_iter().map(move |rule| {
            let attributes = vec![
                RuleAttribute::Table(table.into()),
                RuleAttribute::Chain(self.name.into()),
                RuleAttribute::Expressions(rule.0),
            ];
            NfTablesMessage::NewRule(RuleMessage { attributes })
        });
        std::iter::once(NfTablesMessage::NewChain(ChainMessage { attributes })).chain(rules)
    }
}

impl Timeouts {
    /// The library has no type for an object. Its attributes are numbered in `linux/netfilter/nf_tables.h`.
    fn message(&self, table: &str) -> NetfilterMessageInner {
        let states: Vec<_> = (1..)
            .zip(&self.seconds)
            .map(|(state, seconds)| number(state, *seconds))
            .collect();
        let policy = [
            DefaultNla::new(1, (libc::NFPROTO_IPV4 as u16).to_be_bytes().into()),
            DefaultNla::new(2, vec![self.protocol as u8]),
            nested(3, &states),
        ];
        NetfilterMessageInner::Other {
            subsys: NetfilterSubsystem::NfTables,
            message_type: libc::NFT_MSG_NEWOBJ as u8,
            attributes: vec![
                text(1, table),
                text(2, self.name),
                number(3, CT_TIMEOUT),
                nested(4, &policy),
            ],
        }
    }
}

fn nested(kind: u16, attributes: &[DefaultNla]) -> DefaultNla {
    let mut bytes = vec![0; attributes.buffer_len()];
    attributes.emit(&mut bytes);
    DefaultNla::new(kind | NLA_F_NESTED, bytes)
}

fn is_forward(hook: &Hook) -> bool {
    matches!(hook, Hook::Number(number) if u32::from(*number) == libc::NF_INET_FORWARD as u32)
}

fn counted_packets(expression: &ListAttribute<ExpressionAttribute>) -> Option<u64> {
    const PACKETS: u16 = 2;
    let ListAttribute::Element(parts) = expression else {
        return None;
    };
    let Some(ExpressionAttribute::Data(Expressions::Other {
        expression_type,
        attributes,
    })) = parts.last()
    else {
        return None;
    };
    let packets = attributes
        .iter()
        .find(|attribute| attribute.kind() == PACKETS && attribute.value_len() == 8)?;
    let mut bytes = [0; 8];
    packets.emit_value(&mut bytes);
    (expression_type == "counter").then_some(u64::from_be_bytes(bytes))
}

fn named(table: &str) -> TableMessage {
    TableMessage {
        attributes: vec![TableAttribute::Name(table.into())],
    }
}

/// Deleting a table that is not there is an error, and making one that is there is not.
fn removal(table: &str) -> Vec<NetfilterMessageInner> {
    vec![
        NfTablesMessage::NewTable(named(table)).into(),
        NfTablesMessage::DeleteTable(named(table)).into(),
    ]
}
