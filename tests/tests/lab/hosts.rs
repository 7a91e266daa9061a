//! The agent on a plain Linux machine, and `serve`.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::time::Duration;

use postern_lab::denial::{Denial, Evidence, assert_denied, wait_until_denied};
use postern_lab::internet::{self, FILES};
use postern_lab::{GATEWAY, Host, Output, lab_test, sandbox, wait_until};

use crate::{HOSTS, assert_downloads, assert_has, network_state, one_host};

fn agent(host: &Host, arguments: &str) -> Output {
    host.sh(&format!(
        "POSTERN_STATE_DIR=agent {} {arguments}",
        sandbox::agent().display()
    ))
}

#[test]
fn set_up_is_safe_to_repeat_and_down_leaves_the_machine_as_it_was() {
    lab_test(&["nft"], |lab| {
        lab.start(HOSTS);
        let host = lab.machine();
        host.sh("echo 1 > /proc/sys/net/ipv4/conf/all/rp_filter")
            .ok();
        let (before, mut command) = (
            network_state(&host),
            lab.agent_command(&host, "site", "hosts", &[]),
        );
        assert_has(&agent(&host, "status").stderr, "no agent is running");

        let mut first = host.start("agent", &mut command);
        first.wait_for_log("is up at 198.18.0.2; its resolver is 198.18.0.1");
        assert_has(&agent(&host, "status").ok(), "is up at 198.18.0.2");
        let up = network_state(&host);
        assert_has(
            &Output::of(&mut lab.agent_command(&host, "site", "hosts", &[])).stderr,
            "another Postern process is using this folder",
        );
        assert_eq!(first.terminate(), Some(0));

        // The agent's token is spent, and its key is enough.
        let mut second = host.start("agent", &mut command);
        second.wait_for_log(" is up at ");
        assert_eq!(network_state(&host), up);
        assert_eq!(
            lab.list("nodes list")
                .iter()
                .map(|node| &node["state"])
                .collect::<Vec<_>>(),
            ["approved"]
        );

        agent(&host, "down").ok();
        assert_eq!(
            (second.finish(), network_state(&host)),
            (Some(0), before.clone())
        );
        let mut third = host.start("agent", &mut command);
        third.wait_for_log(" is up at ");
        third.kill();
        agent(&host, "down").ok();
        assert_eq!(network_state(&host), before);
        agent(&host, "down").ok();
    });
}

#[test]
fn with_the_tunnel_down_traffic_never_falls_back_to_another_route() {
    lab_test(&[], |lab| {
        let (host, mut agent) = one_host(lab, &[]);
        // A server that the default route would reach.
        let office = Host::new("office", [10, 99, 0, 5].into()).plug_in();
        internet::serve_plain(&office, 80);
        let url = "http://10.99.0.5/";
        assert_denied(
            &host,
            url,
            Denial::Connect,
            Evidence::FlowRecord(lab, "private"),
        );

        let office_is_up = Evidence::Control(&lab.hub_host, url);
        host.sh("ip link delete postern0").ok();
        // The agent may already have made the device again, and then the gateway refuses the request.
        assert_denied(
            &host,
            url,
            Denial::OneOf(&[Denial::Unreachable, Denial::Connect]),
            office_is_up,
        );
        wait_until("the agent has made the device again", || {
            host.curl("https://files.example.com/").succeeded()
        });
        agent.kill();
        assert_denied(&host, url, Denial::Dropped, office_is_up);
        host.sh("ip link delete postern0").ok();
        assert_denied(&host, url, Denial::Unreachable, office_is_up);
        assert!(!host.sh(&format!("ip route get {FILES}")).succeeded());
        self::agent(&host, "down").ok();
        host.curl(url).ok();
    });
}

#[test]
fn the_session_that_starts_the_agent_stays_open() {
    lab_test(&["nft"], |lab| {
        lab.start(HOSTS);
        let office = Host::new("office", [10, 99, 0, 5].into()).plug_in();
        for before in [
            "true",
            "nft 'table ip tracks { chain in { type filter hook input priority 0; ct state new counter; }; }'",
        ] {
            let host = lab.machine();
            host.sh(before).ok();
            let listener = host.inside(|| TcpListener::bind("0.0.0.0:22")).unwrap();
            let mut client = office
                .inside(|| TcpStream::connect((host.address, 22)))
                .unwrap();
            client
                .set_read_timeout(Some(Duration::from_secs(20)))
                .unwrap();
            let (mut server, _) = listener.accept().unwrap();

            let agent = host.start("agent", &mut lab.agent_command(&host, "site", "hosts", &[]));
            agent.wait_for_log(" is up at ");
            // The machine speaks first, as it does when it prints that line.
            server
                .write_all(b"!")
                .and_then(|()| client.read_exact(&mut [0]))
                .unwrap();
            client
                .write_all(b"?")
                .and_then(|()| server.read_exact(&mut [0]))
                .unwrap();
        }
    });
}

#[test]
fn an_icmp_error_to_a_container_does_not_take_its_flow_off_the_tunnel() {
    lab_test(&[], |lab| {
        let (host, _agent) = one_host(lab, &["{cidr: 198.51.100.10, ports: 7, protocol: udp}"]);
        // On a host pool its range is not one of the cluster's.
        let socket = host
            .add_pod()
            .inside(|| UdpSocket::bind("0.0.0.0:0"))
            .unwrap();
        socket
            .connect((FILES, internet::ECHO_PORT))
            .and_then(|()| socket.set_read_timeout(Some(Duration::from_secs(10))))
            .unwrap();
        let send = |ttl: u32| {
            socket
                .set_ttl(ttl)
                .and_then(|()| socket.send(b"?"))
                .unwrap()
        };
        send(64);
        socket.recv(&mut [0]).unwrap();
        send(1);
        send(64);
        socket.recv(&mut [0]).unwrap();
    });
}

#[test]
fn a_direct_range_stays_off_the_tunnel_for_as_long_as_the_file_says() {
    lab_test(&[], |lab| {
        let (host, _agent) = one_host(lab, &[]);
        internet::serve_plain(&Host::new("office", [10, 99, 0, 5].into()).plug_in(), 80);
        let url = "http://10.99.0.5/";
        lab.apply(&HOSTS.replace("network:", "network:\n  direct: 10.99.0.0/24"))
            .ok();
        wait_until("the office is reached directly", || {
            host.curl(url).stdout == host.address.to_string()
        });
        lab.apply(HOSTS).ok();
        wait_until_denied(
            &host,
            url,
            Denial::Connect,
            Evidence::FlowRecord(lab, "private"),
        );
    });
}

#[test]
fn ipv6_egress_is_refused_and_ipv6_clients_get_replies() {
    lab_test(&[], |lab| {
        lab.start(HOSTS);
        let (host, office) = (
            lab.machine(),
            Host::new("office", [10, 99, 0, 5].into()).plug_in(),
        );
        for (end, net) in [(&host, 20), (&office, 99)] {
            Output::of(std::process::Command::new("sh").arg("-c").arg(format!(
                "echo 1 > /proc/sys/net/ipv6/conf/all/forwarding; ip address add 2001:db8:{net}::1/64 dev net{net} nodad"
            ))).ok();
            end.sh(&format!(
                "ip address add 2001:db8:{net}::5/64 dev eth0 nodad; ip route add default via 2001:db8:{net}::1"
            ))
            .ok();
            internet::serve_plain(end, 80);
        }
        let [host_url, office_url] = [20, 99].map(|net| format!("http://[2001:db8:{net}::5]/"));
        wait_until("IPv6 works", || host.curl(&office_url).succeeded());

        let agent = host.start("agent", &mut lab.agent_command(&host, "site", "hosts", &[]));
        agent.wait_for_log(" is up at ");
        assert_denied(
            &host,
            &office_url,
            Denial::Unreachable,
            Evidence::Control(&office, &host_url),
        );
        assert_eq!(office.curl(&host_url).ok(), "2001:db8:99::5");
    });
}

#[test]
fn serve_is_a_hub_and_a_gateway_in_one_process_and_leaves_the_host_as_it_was() {
    lab_test(&["nft"], |lab| {
        let site = lab.gateway_host.clone();
        let before = network_state(&site);
        let serve = || {
            let mut command = site.command(sandbox::postern());
            command.args([
                "serve",
                "--data-dir",
                "../hub/data",
                "--operator-listen",
                "0.0.0.0:8443",
            ]);
            command.envs([
                ("POSTERN_ADVERTISE", GATEWAY.to_string()),
                ("POSTERN_DNS_UPSTREAM", internet::DNS.to_string()),
            ]);
            let process = site.start("serve", &mut command);
            process.wait_for_log("the gateway is ready");
            process
        };
        let mut first = serve();
        lab.apply(HOSTS).ok();
        let (host, _agent) = lab.join_host("site", "hosts");
        assert_downloads(&host, 1 << 20);

        site.sh("nft flush ruleset").ok();
        assert_downloads(&host, 1000);

        lab.cli(&format!(
            "gateways remove {} --yes",
            lab.list("gateways list")[0]["id"].as_str().unwrap()
        ))
        .ok();
        first.kill();
        let mut second = serve();
        wait_until("its gateway has registered again", || {
            lab.list("gateways list").len() == 1
        });
        assert_eq!(
            (second.terminate(), network_state(&site)),
            (Some(0), before)
        );
    });
}
