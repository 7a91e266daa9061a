//! A gateway's side: the kernel forwards and masquerades what the filter let through, and only replies come back.

use std::io::IoSlice;
use std::net::{Ipv4Addr, SocketAddrV4};

use ipnet::{IpNet, Ipv4Net};
use netlink_packet_netfilter::nftables::InetHookNumber;
use nix::libc::{IPPROTO_TCP, IPPROTO_UDP};
use nix::net::if_::if_nametoindex;

use super::MSS;
use super::conntrack::Conntrack;
use super::fence::{self, Fence};
use super::nft::{Chain, Nftables, Table, Timeouts};
use super::obstacle::{Counters, ForwardCounts, Observer, Obstacle};
use super::route::{MAIN_TABLE, Route, Routing, Target};
use super::rule::{ESTABLISHED_OR_RELATED, NEW, rule};
use crate::error::{During, Error};
use crate::offload::{HEADER_LEN, TCP_SYN};
use crate::{Tun, segment};

pub const DEVICE: &str = "postern-gw0";
const TABLE: &str = "postern-gateway";
const SOLE_ROUTER: &str = "forward-nothing-else";
/// The source port of a test packet that goes no further than the forward hook, and of one that is let out.
const DRY_TEST_PORT: u16 = 1024;
const LIVE_TEST_PORT: u16 = 1025;
/// Stands for any server. The address is reserved for documentation.
const NOWHERE: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(192, 0, 2, 1), 443);

/// The gateway's device, nftables table and forwarding. Dropping it leaves the host as it was.
pub struct Forwarding {
    resolver: Ipv4Net,
    tun: Tun,
    routing: Routing,
    /// The table belongs to this socket. No other program can change or flush it, and it goes with the socket.
    nftables: Nftables,
    /// Set if the host forwards only for the gateway.
    fence: Option<Fence>,
    observer: Observer,
}

impl Forwarding {
    /// `resolver` is the gateway's address on `tun`, with the tunnel range's prefix.
    pub fn set_up(resolver: Ipv4Net, tun: &Tun) -> Result<Self, Error> {
        let mut forwarding = Self {
            resolver,
            tun: tun.try_clone()?,
            routing: Routing::open().during("open a netlink socket")?,
            nftables: Nftables::open().during("open a netlink socket")?,
            fence: None,
            observer: Observer::default(),
        };
        // A table of ours outlives its process only if an older release made it, and that turned `ip_forward` on.
        let chains = forwarding
            .nftables
            .forward_chains()
            .during("read the nftables chains")?;
        if chains
            .iter()
            .any(|chain| chain.table == TABLE && chain.name == SOLE_ROUTER)
        {
            fence::stop_routing()?;
        }
        if fence::host_is_a_router()? {
            Fence::new(&forwarding.routing, resolver.trunc())?.remove(&forwarding.routing)?;
        }
        forwarding.install()?;
        // No flow of an earlier process is known to this one.
        Conntrack::open()?.delete_all_from(resolver.trunc())?;
        forwarding.mend()?;
        Ok(forwarding)
    }

    /// Puts back what another program has undone, and names each such thing.
    pub fn mend(&mut self) -> Result<Vec<&'static str>, Error> {
        let mut mended = Vec::new();
        if self.fence.is_none() && !fence::host_is_a_router()? {
            self.fence = Some(Fence::new(&self.routing, self.resolver.trunc())?);
            mended.push("forwarding");
            self.install().inspect_err(|_| self.fence = None)?;
        }
        let fence_was_broken = match &mut self.fence {
            Some(fence) => fence.mend(&self.routing)?,
            None => fence::turn_on(DEVICE)?,
        };
        if fence_was_broken && mended.is_empty() {
            mended.push("forwarding");
        }
        let link = if_nametoindex(DEVICE).during("find the tunnel's device")?;
        if self
            .routing
            .bring_up(link, Some(self.resolver))
            .during("bring the tunnel's device up")?
        {
            mended.push("the tunnel's device");
        }
        let route = Route {
            destination: self.resolver.trunc().into(),
            target: Target::Link(link),
            metric: 0,
        };
        if self
            .routing
            .add_route(MAIN_TABLE, route)
            .during("route the tunnel range")?
        {
            mended.push("the route to the tunnel range");
        }
        Ok(mended)
    }

    /// Sends SYNs as a node would. [`Self::obstacle`] says how far they got.
    ///
    /// A SYN leaves the host only while replies are being dropped, since nothing else could show that this has ended.
    /// The servers are the last that answered a node, and the last that a node was allowed to call.
    pub fn send_tests(
        &self,
        answered: Option<SocketAddrV4>,
        called: Option<SocketAddrV4>,
    ) -> Result<(), Error> {
        let dry = [Some(NOWHERE), answered].map(|server| (DRY_TEST_PORT, server));
        let live = [answered, called].map(|server| {
            (
                LIVE_TEST_PORT,
                server.filter(|_| self.observer.misses_replies()),
            )
        });
        for (port, server) in dry.into_iter().chain(live) {
            let Some(server) = server else { continue };
            let syn = segment::bare(
                SocketAddrV4::new(self.resolver.network(), port),
                server,
                TCP_SYN,
            );
            self.tun
                .write(&[IoSlice::new(&[0; HEADER_LEN]), IoSlice::new(&syn)])
                .during("send a test packet")?;
        }
        Ok(())
    }

    /// Says what has kept packets from being forwarded since the last call, if anything has.
    pub fn obstacle(&mut self) -> Result<Option<String>, Error> {
        if self.fence.is_none()
            && let Some(link) = fence::uplink_that_does_not_forward()?
        {
            return Ok(Some(format!(
                "replies cannot come back, since net.ipv4.conf.{link}.forwarding is 0"
            )));
        }
        let rules = self
            .nftables
            .rules(TABLE)
            .during("read the nftables rules")?;
        let count = |chain: &str, index: usize| {
            rules
                .iter()
                .filter(|rule| rule.chain == chain)
                .filter_map(|rule| rule.packets)
                .nth(index)
                .unwrap_or(0)
        };
        let passage = |index: usize| ForwardCounts {
            entered: count("forward", index),
            left: count("forwarded", index),
        };
        Ok(
            match self.observer.look(Counters {
                calls: passage(0),
                replies: passage(1),
            }) {
                None => None,
                Some(Obstacle::NoRoute) => Some(format!(
                    "the host does not route packets from {DEVICE}: it has no route out, or a firewall drops them before routing"
                )),
                Some(Obstacle::DropsCalls | Obstacle::DropsReplies) => Some(format!(
                    "another firewall drops forwarded packets ({}); make it accept them from and to {DEVICE}. With Docker: \
                 iptables -I DOCKER-USER -i {DEVICE} -j ACCEPT && iptables -I DOCKER-USER -o {DEVICE} -j ACCEPT",
                    self.likeliest_firewall()?
                )),
            },
        )
    }

    /// Every IPv4 address of this host.
    pub fn host_addresses(&self) -> Result<Vec<Ipv4Addr>, Error> {
        self.routing
            .local_addresses()
            .during("list the host's addresses")
    }

    fn likeliest_firewall(&self) -> Result<String, Error> {
        let chains = self
            .nftables
            .forward_chains()
            .during("read the nftables chains")?;
        let suspect = chains
            .iter()
            .filter(|chain| chain.table != TABLE)
            .min_by_key(|chain| !chain.drops_by_default);
        Ok(suspect.map_or("legacy iptables, it seems".into(), |it| {
            format!("chain {} of table {}", it.name, it.table)
        }))
    }

    fn install(&mut self) -> Result<(), Error> {
        self.observer = Observer::default();
        let install = |timeouts: Vec<Timeouts>| {
            let chains = firewall(self.resolver, self.fence.is_some(), &timeouts);
            self.nftables.replace(Table {
                name: TABLE,
                is_owned: true,
                timeouts,
                chains,
            })
        };
        if let Err(cause) = install(timeouts().into()) {
            install(Vec::new())
                .during("install the nftables table (it needs Linux 5.14 or later)")?;
            tracing::warn!(
                "this kernel may lack CONFIG_NF_CONNTRACK_TIMEOUT ({cause}), so its own idle limits cut flows short; \
                 raise the net.netfilter.nf_conntrack_*_timeout* settings"
            );
        }
        Ok(())
    }
}

impl Drop for Forwarding {
    fn drop(&mut self) {
        let unfenced = self
            .fence
            .take()
            .map_or(Ok(()), |fence| fence.remove(&self.routing));
        let purged = Conntrack::open()
            .and_then(|conntrack| conntrack.delete_all_from(self.resolver.trunc()));
        if let Err(cause) = unfenced.and(purged) {
            tracing::warn!("{cause}");
        }
    }
}

/// The gateway deletes a flow's conntrack entry when it ends the flow. The kernel's own limits only have to be longer.
fn timeouts() -> [Timeouts; 2] {
    const OPEN: u32 = 4 * 3600 + 60;
    const OTHERWISE: u32 = 600 + 60;
    const UDP: u32 = 120 + 60;
    // Established, retransmitting and unacknowledged, among the eleven states of `nfnetlink_cttimeout.h`.
    let tcp = (1..=11)
        .map(|state| {
            if matches!(state, 3 | 10 | 11) {
                OPEN
            } else {
                OTHERWISE
            }
        })
        .collect();
    [
        Timeouts {
            name: "tcp-flows",
            protocol: IPPROTO_TCP,
            seconds: tcp,
        },
        Timeouts {
            name: "udp-flows",
            protocol: IPPROTO_UDP,
            seconds: vec![UDP; 2],
        },
    ]
}

fn firewall(resolver: Ipv4Net, sole_router: bool, timeouts: &[Timeouts]) -> Vec<Chain> {
    use InetHookNumber::{Forward, LocalIn, LocalOut, PostRouting, PreRouting};

    let from_node = || rule().iifname(DEVICE);
    let to_node = || rule().oifname(DEVICE);
    let dns = IpNet::from(Ipv4Net::from(resolver.addr()));
    let range = IpNet::from(resolver.trunc());
    let input = vec![
        from_node().daddr(dns).dport(IPPROTO_UDP, 53).accept(),
        from_node().daddr(dns).dport(IPPROTO_TCP, 53).accept(),
        // The mirror.
        from_node().daddr(dns).dport(IPPROTO_TCP, 5000).accept(),
        from_node().drop(),
    ];
    let counters = || [from_node().ct_state(NEW).counter(), to_node().counter()];
    let mut forward = vec![
        from_node().oifname(DEVICE).drop(),
        // Conntrack does not translate what it finds invalid, and that must not leave with a tunnel address.
        from_node()
            .ct_state_not(NEW | ESTABLISHED_OR_RELATED)
            .drop(),
        to_node().ct_state_not(ESTABLISHED_OR_RELATED).drop(),
        from_node().clamp_mss(MSS),
        to_node().clamp_mss(MSS),
    ];
    forward.extend(
        timeouts
            .iter()
            .map(|timeouts| from_node().ct_state(NEW).ct_timeout(timeouts.name)),
    );
    forward.extend(counters());
    // A machine that only claims a tunnel address must not be masqueraded as a node.
    forward.extend([from_node().accept(), rule().saddr(range).drop()]);
    let tester = IpNet::from(Ipv4Net::from(resolver.network()));
    let mut forwarded = Vec::from(counters());
    forwarded.push(from_node().saddr(tester).sport_below(LIVE_TEST_PORT).drop());

    let masquerade = vec![
        to_node().accept(),
        rule().saddr(range).masquerade_fully_random(),
    ];
    let queries = vec![from_node().daddr(dns).notrack()];
    let mut chains = vec![
        // Queries are no flows, so nothing else would keep a flood of them from filling conntrack.
        Chain {
            name: "queries",
            kind: "filter",
            hook: PreRouting,
            priority: -300,
            rules: queries,
        },
        Chain {
            name: "answers",
            kind: "filter",
            hook: LocalOut,
            priority: -300,
            rules: vec![to_node().notrack()],
        },
        Chain {
            name: "input",
            kind: "filter",
            hook: LocalIn,
            priority: -150,
            rules: input,
        },
        // Other firewalls run between these two, so their counters show what those drop.
        Chain {
            name: "forward",
            kind: "filter",
            hook: Forward,
            priority: -150,
            rules: forward,
        },
        Chain {
            name: "forwarded",
            kind: "filter",
            hook: Forward,
            priority: 1000,
            rules: forwarded,
        },
        Chain {
            name: "postrouting",
            kind: "nat",
            hook: PostRouting,
            priority: 100,
            rules: masquerade,
        },
    ];
    if sole_router {
        // The fence does the same. Each holds while the other is down.
        let rules = vec![
            from_node().accept(),
            to_node().accept(),
            rule().saddr(Ipv4Net::default().into()).drop(),
        ];
        chains.push(Chain {
            name: SOLE_ROUTER,
            kind: "filter",
            hook: Forward,
            priority: 0,
            rules,
        });
    }
    chains
}
