//! The kernel's table of connections agrees with the gateway's, on what is in it and for how long.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream, UdpSocket};
use std::time::Duration;

use postern_lab::internet::{ECHO_PORT, FILES};
use postern_lab::{Host, lab_test, short_calls, wait_until};

use crate::{HOSTS, hosts_with};

/// The entries of nodes' flows.
fn entries(gateway: &Host) -> usize {
    gateway
        .sh("conntrack -L 2> /dev/null")
        .ok()
        .lines()
        .filter(|line| line.contains(" src=198.18."))
        .count()
}

#[test]
fn a_flow_loses_its_entry_when_it_makes_room_is_cut_or_has_lost_its_gateway() {
    lab_test(&["conntrack", "ping"], |lab| {
        let rules = [
            format!(
                "{{cidr: {FILES}, ports: [{ECHO_PORT}, {}]}}",
                short_calls::PORT
            ),
            format!("{{cidr: {FILES}, ports: {ECHO_PORT}, protocol: udp}}"),
            format!("{{cidr: {FILES}, protocol: icmp}}"),
        ];
        let file = hosts_with(&rules.each_ref().map(String::as_str));
        lab.start_hub();
        lab.apply(&file).ok();
        lab.start_gateway(&["--max-flows", "50"]);
        let ((node, _agent), site) = (lab.join_host("site", "hosts"), lab.gateway_host.clone());
        let open_one_of_each = || {
            node.inside(|| {
                UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?.send_to(b"?", (FILES, ECHO_PORT))
            })
            .unwrap();
            node.sh(&format!("ping -c 1 -s 4000 -W 10 {FILES}")).ok();
            node.inside(|| TcpStream::connect((FILES, ECHO_PORT)).unwrap())
        };

        let mut quiet = open_one_of_each();
        let timeout = Duration::from_secs(10);
        short_calls::serve(&lab.internet.host, short_calls::PORT, timeout);
        let load = short_calls::Load {
            ports: vec![short_calls::PORT],
            count: 500,
            a_second: 200,
            timeout,
            longest: Duration::MAX,
        };
        let calls = short_calls::make(&node, &load);
        wait_until("the kernel holds no more than the gateway", || {
            entries(&site) <= 50
        });
        assert!(
            calls.completed > 400 && lab.list("flows --denied").is_empty(),
            "{calls:?}"
        );
        quiet
            .write_all(b"?")
            .and_then(|()| quiet.read_exact(&mut [0]))
            .unwrap();

        lab.apply(HOSTS).ok();
        wait_until("what is cut has no entry", || entries(&site) == 0);

        lab.apply(&file).ok();
        wait_until("the rules are back", || {
            node.sh(&format!("ping -c 1 -W 10 {FILES}")).succeeded()
        });
        let _open = open_one_of_each();
        lab.gateway.take().unwrap().kill();
        assert!(entries(&site) >= 3);
        lab.start_gateway(&[]);
        assert_eq!(entries(&site), 0);
    });
}

#[test]
#[ignore = "slow: ./dev test --all"]
fn a_late_answer_comes_through_to_a_half_closed_connection_and_to_a_datagram() {
    lab_test(&[], |lab| {
        const PORT: u16 = 7200;
        // Past the kernel's own limits of 60 s and 30 s.
        const LATE: Duration = Duration::from_secs(75);
        lab.start(&hosts_with(
            &["tcp", "udp"]
                .map(|it| format!("{{cidr: {FILES}, ports: {PORT}, protocol: {it}}}"))
                .each_ref()
                .map(String::as_str),
        ));
        let (node, _agent) = lab.join_host("site", "hosts");
        // A node's own conntrack is its own affair.
        node.sh(
            "cd /proc/sys/net/netfilter; echo 600 | tee nf_conntrack_udp_timeout nf_conntrack_tcp_timeout_close_wait",
        )
        .ok();
        let (listener, server) = lab.internet.host.inside(|| {
            (
                TcpListener::bind((FILES, PORT)).unwrap(),
                UdpSocket::bind((FILES, PORT)).unwrap(),
            )
        });
        let (mut stream, socket) = node.inside(|| {
            (
                TcpStream::connect((FILES, PORT)).unwrap(),
                UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).unwrap(),
            )
        });
        stream.shutdown(Shutdown::Write).unwrap();
        socket.send_to(b"?", (FILES, PORT)).unwrap();
        let ((mut accepted, _), (_, asker)) = (
            listener.accept().unwrap(),
            server.recv_from(&mut [0]).unwrap(),
        );

        std::thread::sleep(LATE);
        accepted.write_all(b"!").unwrap();
        server.send_to(b"!", asker).unwrap();
        let timeout = Some(Duration::from_secs(20));
        stream
            .set_read_timeout(timeout)
            .and_then(|()| stream.read_exact(&mut [0]))
            .unwrap();
        socket
            .set_read_timeout(timeout)
            .and_then(|()| socket.recv(&mut [0]))
            .unwrap();
    });
}
