//! A node with two gateways, on a clock that the test moves.

use super::*;

struct Trio {
    node: End,
    gateways: [End; 2],
    is_cut_off: [bool; 2],
    now: Instant,
}

impl Trio {
    fn new() -> Self {
        let node = End::new(9);
        let mut gateways = [1, 2].map(End::new);
        gateways.iter_mut().for_each(|it| {
            it.engine
                .set_peer(node.key.public(), Peer::Node(node.address))
        });
        let mut trio = Self {
            node,
            gateways,
            is_cut_off: [false; 2],
            now: Instant::now(),
        };
        trio.prefer([0, 1]);
        trio.wait(1000);
        trio
    }

    fn prefer(&mut self, order: [usize; 2]) {
        self.node.engine.set_gateways(
            &order.map(|it| (self.gateways[it].key.public(), self.gateways[it].endpoint)),
        );
    }

    fn wait(&mut self, millis: u64) {
        for _ in 0..millis / 250 {
            self.now += Duration::from_millis(250);
            self.node.engine.tick(self.now, &mut self.node.out);
            for (gateway, is_cut_off) in self.gateways.iter_mut().zip(self.is_cut_off) {
                gateway.engine.tick(self.now, &mut gateway.out);
                if !is_cut_off {
                    exchange(&mut self.node, gateway);
                }
                gateway.out.datagrams.clear();
            }
            self.node.out.datagrams.clear();
        }
    }

    /// Sends a segment, and returns the gateway that it is sent to.
    fn send(&mut self, port: u16, is_first: bool) -> usize {
        let tcp = PacketBuilder::ipv4(self.node.address.octets(), SERVER.octets(), 64)
            .tcp(port, 443, 0, 0);
        let mut frame = vec![0; offload::HEADER_LEN];
        if is_first { tcp.syn() } else { tcp.ack(1) }
            .write(&mut frame, &[])
            .unwrap();
        self.node
            .engine
            .transmit(&mut frame, self.now, &mut self.node.out);
        self.node.engine.flush(self.now, &mut self.node.out);
        let (to, datagram) = self.node.out.datagrams.pop().unwrap();
        let index = self
            .gateways
            .iter()
            .position(|gateway| gateway.endpoint == to)
            .unwrap();
        if let (gateway, false) = (&mut self.gateways[index], self.is_cut_off[index]) {
            gateway.engine.receive(
                Path {
                    remote: self.node.endpoint,
                    local: None,
                },
                &datagram,
                self.now,
                &mut gateway.out,
            );
        }
        index
    }
}

#[test]
fn new_flows_leave_a_silent_gateway_in_a_second_and_open_ones_in_nine_and_only_new_ones_return_after_its_probation()
 {
    let mut trio = Trio::new();
    trio.is_cut_off[0] = true;
    assert_eq!(trio.send(1, true), 0);
    trio.wait(750);
    assert_eq!(trio.send(2, true), 0);
    trio.wait(250);
    assert_eq!(
        [trio.send(1, false), trio.send(3, true), trio.send(3, false)],
        [0, 1, 1]
    );
    trio.wait(8250);
    assert_eq!(trio.send(1, false), 1);

    trio.is_cut_off[0] = false;
    trio.wait(14_000);
    assert_eq!(trio.send(4, true), 1);
    trio.wait(6000);
    assert_eq!([trio.send(5, true), trio.send(3, false)], [0, 1]);
}

#[test]
fn traffic_that_no_server_answers_and_a_pause_of_the_node_itself_move_nothing() {
    let mut trio = Trio::new();
    for port in 0..20 {
        assert_eq!(trio.send(port, true), 0);
        trio.now += Duration::from_secs(port.into());
        trio.wait(250);
    }
}

#[test]
fn an_unready_or_demoted_gateway_keeps_its_open_flows_and_gets_no_new_ones() {
    for is_demoted in [false, true] {
        let mut trio = Trio::new();
        assert_eq!([trio.send(1, true), trio.send(1, false)], [0, 0]);
        match is_demoted {
            true => trio.prefer([1, 0]),
            false => trio.gateways[0].engine.is_ready = false,
        }
        trio.wait(250);
        assert_eq!([trio.send(2, true), trio.send(1, false)], [1, 0]);
        trio.wait(300_000);
        assert_eq!([trio.send(1, false), trio.send(1, true)], [0, 1]);
    }
}

#[test]
fn an_idle_node_probes_neither_gateway() {
    let mut trio = Trio::new();
    trio.node.out.sends = 0;
    trio.wait(60_000);
    assert_eq!(trio.node.out.sends, 0);
}

#[test]
fn an_outage_of_the_nodes_own_link_moves_no_open_connection_whichever_gateway_answers_first() {
    for millis in [1500, 3000, 60_000] {
        let mut trio = Trio::new();
        assert_eq!(trio.send(1, true), 0);
        for (is_cut_off, millis) in [
            ([true, true], millis),
            ([true, false], 3000),
            ([false, false], 20_000),
        ] {
            trio.is_cut_off = is_cut_off;
            for _ in 0..millis / 250 {
                assert_eq!(trio.send(1, false), 0);
                trio.wait(250);
            }
        }
    }
}

#[test]
fn time_in_which_the_standby_was_only_thought_to_be_well_does_not_count_against_a_gateway() {
    let mut trio = Trio::new();
    assert_eq!(trio.send(1, true), 0);
    for (is_cut_off, millis) in [([true, true], 2000), ([true, false], 8000)] {
        trio.is_cut_off = is_cut_off;
        for _ in 0..millis / 250 {
            trio.wait(250);
            assert_eq!(trio.send(1, false), 0);
        }
    }
    trio.wait(5000);
    assert_eq!(trio.send(1, false), 1);
}

#[test]
fn a_flow_that_the_far_end_has_reset_is_forgotten() {
    let mut trio = Trio::new();
    assert_eq!([trio.send(1, false), trio.send(2, false)], [0, 0]);
    let mut reset = Vec::new();
    PacketBuilder::ipv4(SERVER.octets(), trio.node.address.octets(), 64)
        .tcp(443, 1, 0, 0)
        .rst()
        .write(&mut reset, &[])
        .unwrap();
    trio.gateways[0].transmit(&[reset]);
    trio.prefer([1, 0]);
    trio.wait(60_000);
    assert_eq!([trio.send(1, false), trio.send(2, false)], [1, 0]);
}

/// The node's port in each SYN-ACK that its engine has made up since the last look.
fn nudged_ports(trio: &mut Trio) -> Vec<u16> {
    let port = |packet: Vec<u8>| {
        let (ip, rest) = etherparse::Ipv4Header::from_slice(&packet).unwrap();
        let (tcp, _) = etherparse::TcpHeader::from_slice(rest).unwrap();
        assert_eq!(
            (ip.source, ip.destination),
            (SERVER.octets(), trio.node.address.octets())
        );
        assert_eq!(
            (ip.header_checksum, tcp.checksum),
            (
                ip.calc_header_checksum(),
                tcp.calc_checksum_ipv4(&ip, &[]).unwrap()
            )
        );
        assert!(tcp.syn && tcp.ack && tcp.source_port == 443);
        tcp.destination_port
    };
    std::mem::take(&mut trio.node.out.packets)
        .into_iter()
        .map(port)
        .collect()
}

#[test]
fn open_connections_are_nudged_when_their_gateway_calls_anew_returns_dies_or_is_removed_and_never_otherwise()
 {
    let losses: [fn(&mut Trio); 4] = [
        |trio| {
            let gateway = &mut trio.gateways[0];
            gateway
                .engine
                .peers
                .with_address(trio.node.address)
                .unwrap()
                .initiate_handshake(&mut gateway.out);
        },
        |trio| {
            trio.is_cut_off[0] = true;
            trio.send(1, false);
            trio.wait(2000);
            trio.is_cut_off[0] = false;
        },
        |trio| {
            trio.is_cut_off[0] = true;
            trio.send(1, false);
        },
        |trio| {
            trio.node
                .engine
                .set_gateways(&[(trio.gateways[1].key.public(), trio.gateways[1].endpoint)])
        },
    ];
    for lose in losses {
        let mut trio = Trio::new();
        assert_eq!([trio.send(1, false), trio.send(2, true)], [0, 0]);
        trio.wait(5000);
        assert_eq!(nudged_ports(&mut trio), []);
        lose(&mut trio);
        trio.wait(20_000);
        assert_eq!(nudged_ports(&mut trio), [1; 3]);
    }
}
