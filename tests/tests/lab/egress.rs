//! Rules at work, with real clients.

use std::io::{ErrorKind, Read, Write};
use std::net::{TcpStream, UdpSocket};
use std::time::{Duration, Instant};

use postern_lab::internet::{ECHO_PORT, FILES, GATEWAY_OUTSIDE, OTHER, serve_plain};
use postern_lab::{Host, Lab, clients, lab_test, wait_until, within};

use crate::{HOSTS, assert_downloads, assert_has, assert_slow_download_completes, hosts_with, one_host};

const PYTHON_CLIENT: &str = "
import socket, ssl, sys, time
address, name, context = sys.argv[1], sys.argv[2], ssl.create_default_context()
began = time.monotonic()
try:
    with context.wrap_socket(socket.create_connection((address, 443), 10), server_hostname=name) as tls:
        print(tls.version())
except OSError as error:
    print(type(error).__name__, 'quickly' if time.monotonic() - began < 1 else 'slowly')
";

/// curl's exit status, which must come within a second.
#[track_caller]
fn quick_failure(host: &Host, arguments: &str) -> i32 {
    let output = host.curl(&format!("--write-out '%{{time_total}}' {arguments}"));
    assert!(output.stdout.parse::<f32>().unwrap() < 1.0, "{output:?}");
    output.code.unwrap()
}

fn with_name_at(name: &str, address: impl std::fmt::Display) -> String {
    format!("--resolve {name}:443:{address} https://{name}/")
}

fn udp_echo(host: &Host, port: u16, len: usize) -> std::io::Result<usize> {
    let socket = host.inside(|| UdpSocket::bind("0.0.0.0:0"))?;
    socket.connect((FILES, port))?;
    socket.set_read_timeout(Some(Duration::from_secs(5)))?;
    socket.send(&vec![7; len])?;
    socket.recv(&mut [0; 9000])
}

#[test]
fn real_clients_pass_on_an_allowed_name_and_fail_within_a_second_on_a_denied_or_forged_one() {
    lab_test(&["python3"], |lab| {
        lab.internet.zone.point("www.example.com", &[OTHER]);
        let (host, _agent) = one_host(lab, &["host: www.example.com"]);
        for name in ["files.example.com", "www.example.com"] {
            host.curl(&format!("https://{name}/")).ok();
        }
        assert_eq!(quick_failure(&host, "https://other.example.net/"), 6);
        assert_eq!(quick_failure(&host, &with_name_at("files.example.com", postern_lab::internet::REGISTRIES)), 7);
        assert_eq!(
            quick_failure(&host, &with_name_at("files.example.com", OTHER)),
            35,
            "an allowed name at another address"
        );
        assert_eq!(
            quick_failure(&host, &with_name_at("other.example.net", FILES)),
            35,
            "another name at a granted address"
        );
        assert_eq!(quick_failure(&host, &format!("-k https://{FILES}/")), 35);
        assert_eq!(quick_failure(&host, "http://files.example.com:443/"), 56);

        std::fs::write(host.path("client.py"), PYTHON_CLIENT).unwrap();
        let python = |address: &str, name: &str| host.sh(&format!("python3 client.py {address} {name}")).ok();
        assert_eq!(python("files.example.com", "files.example.com"), "TLSv1.3\n");
        assert_eq!(python("other.example.net", "other.example.net"), "gaierror quickly\n");
        assert_eq!(python("files.example.com", "other.example.net"), "ConnectionResetError quickly\n");

        assert!(clients::client_hello("files.example.com").len() > 1380, "a post-quantum hello takes two segments");
        let rustls = |name: &str| {
            let (mut tcp, mut tls, began) =
                (host.inside(|| TcpStream::connect((FILES, 443))).unwrap(), clients::tls_client(name), Instant::now());
            tls.complete_io(&mut tcp)
                .map(|_| tls.negotiated_key_exchange_group().unwrap().name())
                .map_err(|e| (e.kind(), began.elapsed().as_secs()))
        };
        assert_eq!(rustls("files.example.com"), Ok(rustls::NamedGroup::X25519MLKEM768));
        assert_eq!(rustls("other.example.net"), Err((ErrorKind::ConnectionReset, 0)));

        let codes = ["name-not-granted", "no-grant", "no-rule", "no-server-name", "not-tls"];
        wait_until("each is logged with its reason", || {
            codes.iter().all(|code| lab.list("flows --denied").iter().any(|flow| flow["code"] == *code))
        });
    });
}

#[test]
fn a_hello_that_comes_in_many_records_and_segments_is_judged_the_same() {
    lab_test(&[], |lab| {
        let (host, _agent) = one_host(lab, &[]);
        assert_downloads(&host, 1);
        let answer = |name: &str| {
            let mut tcp = host.inside(|| TcpStream::connect((FILES, 443))).unwrap();
            tcp.set_nodelay(true).unwrap();
            let hello = clients::client_hello(name);
            let records: Vec<u8> =
                hello[5..].chunks(50).flat_map(|part| [&[22, 3, 1, 0, part.len() as u8], part].concat()).collect();
            let mut first = [0];
            records
                .chunks(37)
                .try_for_each(|segment| tcp.write_all(segment))
                .and_then(|()| tcp.read_exact(&mut first))
                .map(|()| first[0])
        };
        assert_eq!(answer("files.example.com").unwrap(), 22);
        assert_eq!(answer("other.example.net").unwrap_err().kind(), ErrorKind::ConnectionReset);
    });
}

#[test]
fn tcp_udp_and_icmp_rules_open_their_own_ports_and_protocol_and_no_other() {
    lab_test(&["ping"], |lab| {
        let rules = [
            "{host: files.example.com, ports: [79-81]}",
            "{host: files.example.com, ports: 7, protocol: udp}",
            "{cidr: 198.51.100.20, protocol: icmp}",
        ];
        let (host, _agent) = one_host(lab, &rules);
        host.curl("http://files.example.com/").ok();
        assert_eq!(quick_failure(&host, "https://files.example.com:8443/"), 7);
        assert_eq!(quick_failure(&host, &format!("http://files.example.com:{ECHO_PORT}/")), 7);

        assert_eq!(
            [100, 5000].map(|len| udp_echo(&host, ECHO_PORT, len).unwrap()),
            [100, 5000],
            "the larger in fragments"
        );
        assert_eq!(
            udp_echo(&host, 443, 1200).unwrap_err().kind(),
            ErrorKind::HostUnreachable,
            "QUIC is refused, not ignored"
        );

        host.sh(&format!("ping -c 1 -W 5 {OTHER}")).ok();
        assert_has(&host.sh(&format!("ping -c 1 -W 5 {FILES}")).stdout, "Packet filtered");
    });
}

#[test]
fn one_clusters_grants_rules_and_nodes_are_out_of_reach_of_anothers() {
    lab_test(&[], |lab| {
        let (ours, _agent) = one_host(lab, &[]);
        let open = "{cidr: 198.18.0.0/15, ports: 80}, {cidr: 10.0.0.0/8, ports: 80}, {cidr: 203.0.113.0/24, ports: 80}";
        let theirs = |mode: &str, rule: &str| {
            format!(
                "{{name: theirs, pools: {{name: hosts, role: host, approval: auto}}, egress: {{mode: {mode}, allow: [{open}, {rule}]}}}}"
            )
        };
        lab.apply(&theirs("enforce", "{host: files.example.com}, {host: other.example.net}")).ok();
        let (stranger, _other) = lab.join_host("theirs", "hosts");

        assert_downloads(&ours, 1);
        assert_eq!(quick_failure(&stranger, &with_name_at("files.example.com", FILES)), 7, "our grant is not theirs");
        stranger.curl("https://other.example.net/").ok();
        assert_eq!(quick_failure(&ours, "https://other.example.net/"), 6, "their rule is not ours");
        assert_eq!(quick_failure(&ours, &with_name_at("other.example.net", OTHER)), 7);

        [&ours, &lab.gateway_host].into_iter().for_each(|host| serve_plain(host, 80));
        for mode in ["enforce", "observe"] {
            lab.apply(&theirs(mode, "{host: a.example}")).ok();
            lab.gateway.as_ref().unwrap().wait_for_log(&format!("cluster=\"theirs\" mode={mode} rules=4"));
            for address in
                ["198.18.0.2".into(), ours.address.to_string(), "198.18.0.1".into(), GATEWAY_OUTSIDE.to_string()]
            {
                assert_eq!(quick_failure(&stranger, &format!("http://{address}/")), 7, "{address} under {mode}");
            }
        }
        wait_until("they are logged", || {
            lab.list("flows --cluster theirs").iter().filter(|flow| flow["code"] == "forbidden").count() == 4
        });
    });
}

#[test]
fn an_applied_policy_is_in_force_within_a_second_and_ends_only_the_flows_that_it_no_longer_allows() {
    lab_test(&[], |lab| {
        let ((kept, _agent), (cut, _other)) =
            (one_host(lab, &["host: other.example.net"]), lab.join_host("site", "hosts"));
        let goes_on = kept.start_slow_download(6, "");
        let mut ends = cut.start_slow_download(60, "--url https://other.example.net/slow/60 --fail-early");

        lab.apply(&hosts_with(&["host: \"*.wild.example.com\""])).ok();
        within(Duration::from_secs(1), "the download is reset", || (!ends.is_running()).then_some(()));
        assert_has(&ends.log(), "reset by peer");
        cut.curl("https://new.wild.example.com/").ok();
        assert_slow_download_completes(&kept, goes_on, 6);
    });
}

#[test]
fn a_temporary_rule_ends_by_itself_with_its_flows_even_with_the_hub_down() {
    lab_test(&[], |lab| {
        let (host, _agent) = one_host(lab, &[]);
        lab.cli("egress allow --cluster site https://Other.example.net/x --for 1h").ok();
        lab.apply(&format!("{HOSTS}# applied again\n")).ok();
        assert_has(
            &lab.cli("egress explain --cluster site other.example.net").ok(),
            "{host: other.example.net}, temporary, until",
        );
        assert_has(&lab.cli("clusters show site").ok(), "{host: other.example.net} is allowed until");
        assert_eq!(lab.cli("egress allow --cluster site *.com --for 1h").code, Some(2));
        let mut download = host.start_slow_download(120, "--url https://other.example.net/slow/120 --fail-early");

        let gateway_log = |lab: &Lab| lab.gateway.as_ref().unwrap().log().matches("rules=2").count();
        let before = gateway_log(lab);
        lab.cli("egress allow --cluster site other.example.net --for 5s").ok();
        wait_until("the gateway has the new end", || gateway_log(lab) > before);
        lab.hub.take().unwrap().kill();
        wait_until("the download is reset", || !download.is_running());
        assert_eq!(host.curl("https://other.example.net/").code, Some(6));
        lab.start_hub();
        assert_eq!(lab.cli("egress explain --cluster site other.example.net").code, Some(1));
    });
}

#[test]
fn masquerade_picks_random_ports_and_nothing_leaves_with_a_tunnel_address() {
    lab_test(&["nft"], |lab| {
        let (host, _agent) = one_host(lab, &["{cidr: 198.51.100.10, ports: 7}"]);
        let server = &lab.internet.host;
        server.sh("nft 'table ip t { chain in { type filter hook prerouting priority -400; ip saddr 198.18.0.0/15 counter; }; }'").ok();
        let streams: Vec<TcpStream> =
            (0..8).map(|_| host.inside(|| TcpStream::connect((FILES, ECHO_PORT))).unwrap()).collect();
        let seen = server.sh("ss -Htn state established sport = :7").ok();
        let kept = streams.iter().filter(|stream| seen.contains(&format!(":{}", stream.local_addr().unwrap().port())));
        assert!(seen.lines().count() == 8 && kept.count() < 3, "{seen}");

        // The firewall still knows these flows. To the kernel their segments are now invalid, and would not be translated.
        let mut stream = &streams[0];
        lab.gateway_host.sh("nft 'table ip t { chain in { type filter hook prerouting priority -300; iifname postern-gw0 counter notrack; }; }'").ok();
        stream.write_all(b"?").unwrap();
        wait_until("a segment has come", || !lab.gateway_host.sh("nft list table ip t").ok().contains("packets 0 "));
        assert_has(&server.sh("nft list table ip t").ok(), "packets 0 ");
    });
}
