//! One node at its worst, beside one that must go on working.

use std::net::{TcpStream, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use postern_lab::clients::dns_query;
use postern_lab::internet::FILES;
use postern_lab::{GATEWAY, HUB, Lab, RESOLVER, lab_test, sandbox, wait_until};

use crate::{assert_downloads, hosts_with};

/// Half as much again as the DNS flood takes, which is the largest.
const MEMORY_MIB: f64 = 120.0;
const PACKETS: u32 = 400_000;
const LONGEST: Duration = Duration::from_secs(20);

/// Has one node `send` each packet of a flood, while another looks up new names and downloads.
fn assert_contained(lab: &mut Lab, flags: &[&str], send: impl Fn(&UdpSocket, u32) + Sync) {
    lab.start_hub();
    lab.apply(&hosts_with(&[
        "host: \"*.wild.example.com\"",
        "{cidr: 198.51.100.10, ports: 1000-65535, protocol: udp}",
    ]))
    .ok();
    lab.start_gateway(flags);
    let ((flooder, _agent), (bystander, _other)) = (
        lab.join_host("site", "hosts"),
        lab.join_host("site", "hosts"),
    );
    let (socket, is_over, began) = (
        flooder.inside(|| UdpSocket::bind("0.0.0.0:0")).unwrap(),
        AtomicBool::new(false),
        Instant::now(),
    );
    std::thread::scope(|scope| {
        scope.spawn(|| {
            (0..PACKETS)
                .take_while(|_| began.elapsed() < LONGEST)
                .for_each(|number| send(&socket, number));
            is_over.store(true, Ordering::Relaxed);
        });
        for round in (0..).take_while(|round| *round < 3 || !is_over.load(Ordering::Relaxed)) {
            bystander
                .curl(&format!(
                    "--connect-timeout 30 https://bystander{round}.wild.example.com/"
                ))
                .ok();
            assert_downloads(&bystander, 100_000);
        }
    });
    assert!(
        lab.list("flows --denied --limit 0").len() < 3000,
        "denials are counted together"
    );
    let peak = lab.gateway.as_ref().unwrap().peak_mib();
    assert!(peak < MEMORY_MIB, "{peak} MiB");
}

#[test]
fn a_node_that_floods_dns_leaves_others_working() {
    lab_test(&[], |lab| {
        let query = |number: u32| {
            dns_query(&format!(
                "n{number}.{}",
                ["wild.example.com", "denied.example.net"][number as usize % 2]
            ))
        };
        assert_contained(lab, &["--max-grants", "20000"], |socket, number| {
            _ = socket.send_to(&query(number), (RESOLVER, 53))
        });
        let asked = lab.internet.zone.asked_names();
        assert!(asked.len() > 100 && asked.iter().all(|name| name.ends_with(".example.com")));
    });
}

#[test]
fn a_node_that_opens_flows_to_its_cap_leaves_others_working() {
    lab_test(&[], |lab| {
        assert_contained(lab, &["--max-flows", "5000"], |socket, number| {
            _ = socket.send_to(b"?", (FILES, 1000 + (number % 60_000) as u16))
        });
        wait_until("the limit is logged", || {
            lab.list("flows --denied")
                .iter()
                .any(|flow| flow["code"] == "too-many-flows")
        });
    });
}

#[test]
fn a_node_that_sends_garbage_leaves_others_working() {
    lab_test(&[], |lab| {
        assert_contained(lab, &[], |socket, number| {
            let mut random = fastrand::Rng::with_seed(number.into());
            let mut garbage: Vec<u8> = (0..random.choice([1, 12, 32, 64, 92, 148, 600]).unwrap())
                .map(|_| random.u8(..))
                .collect();
            garbage
                .iter_mut()
                .zip([random.u8(1..5), 0, 0, 0])
                .for_each(|(byte, kind)| *byte = kind);
            // At the tunnel itself, at the resolver inside it, and at what is denied.
            let _ = socket.send_to(
                &garbage,
                [
                    (GATEWAY, 51820),
                    (RESOLVER, 53),
                    (FILES, random.u16(1..1000)),
                ][number as usize % 3],
            );
        });
    });
}

#[test]
fn five_thousand_idle_connections_to_the_node_port_keep_no_node_from_joining() {
    lab_test(&[], |lab| {
        sandbox::allow_many_sockets();
        lab.start(&hosts_with(&[]));
        let (idler, host) = (lab.machine(), lab.machine());
        let mut agent = lab.agent_command(&host, "site", "hosts", &[]);
        let mut idle = Vec::new();
        let top_up = |idle: &mut Vec<TcpStream>| {
            idle.retain(|stream| {
                stream
                    .peek(&mut [0])
                    .is_err_and(|it| it.kind() == std::io::ErrorKind::WouldBlock)
            });
            idler.inside(|| idle.resize_with(5000, || TcpStream::connect((HUB, 7443)).unwrap()));
            idle.iter()
                .for_each(|stream| stream.set_nonblocking(true).unwrap());
        };
        top_up(&mut idle);
        let agent = host.start("agent", &mut agent);
        // The hub hangs up on them in the end, which must not be what lets the node in.
        wait_until("the node is up", || {
            top_up(&mut idle);
            agent.log().contains(" is up at ")
        });
        assert_downloads(&host, 1000);
    });
}
