//! Rules at work, with real clients.

use std::io::{ErrorKind, Read, Write};
use std::net::{TcpStream, UdpSocket};
use std::time::Duration;

use postern_lab::denial::{Denial, Evidence, assert_denied, with_name_at};
use postern_lab::internet::{ECHO_PORT, FILES, GATEWAY_OUTSIDE, OTHER, REGISTRIES, serve_plain};
use postern_lab::{Host, Lab, clients, lab_test, wait_until};

use crate::{
    HOSTS, assert_downloads, assert_has, assert_slow_download_completes, hosts_with, one_host,
    wait_for_reset,
};

const PYTHON_CLIENT: &str = "
import socket, ssl, sys
address, name, context = sys.argv[1], sys.argv[2], ssl.create_default_context()
try:
    with context.wrap_socket(socket.create_connection((address, 443), 60), server_hostname=name) as tls:
        print(tls.version())
except OSError as error:
    print(type(error).__name__)
";

fn udp_echo(host: &Host, port: u16, len: usize) -> std::io::Result<usize> {
    let socket = host.inside(|| UdpSocket::bind("0.0.0.0:0"))?;
    socket.connect((FILES, port))?;
    socket.set_read_timeout(Some(Duration::from_secs(30)))?;
    socket.send(&vec![7; len])?;
    socket.recv(&mut [0; 9000])
}

#[test]
fn real_clients_pass_on_an_allowed_name_and_are_refused_on_a_denied_or_forged_one() {
    lab_test(&["python3"], |lab| {
        lab.internet.zone.point("www.example.com", &[OTHER]);
        let (host, _agent) = one_host(lab, &["host: www.example.com"]);
        for name in ["files.example.com", "www.example.com"] {
            host.curl(&format!("https://{name}/")).ok();
        }
        for (request, denial, code) in [
            (
                "https://other.example.net/".into(),
                Denial::Lookup,
                "no-rule",
            ),
            (
                with_name_at("files.example.com", REGISTRIES),
                Denial::Connect,
                "no-grant",
            ),
            // An allowed name at an address that was granted for another name.
            (
                with_name_at("files.example.com", OTHER),
                Denial::Hello,
                "name-not-granted",
            ),
            // A denied name at a granted address.
            (
                with_name_at("other.example.net", FILES),
                Denial::Hello,
                "no-rule",
            ),
            (
                format!("-k https://{FILES}/"),
                Denial::Hello,
                "no-server-name",
            ),
            (
                "http://files.example.com:443/".into(),
                Denial::Plaintext,
                "not-tls",
            ),
        ] {
            assert_denied(&host, &request, denial, Evidence::FlowRecord(lab, code));
        }

        std::fs::write(host.path("client.py"), PYTHON_CLIENT).unwrap();
        let python = |address: &str, name: &str| {
            host.sh(&format!("python3 client.py {address} {name}")).ok()
        };
        assert_eq!(
            python("files.example.com", "files.example.com"),
            "TLSv1.3\n"
        );
        assert_eq!(
            python("other.example.net", "other.example.net"),
            "gaierror\n"
        );
        assert_eq!(
            python("files.example.com", "other.example.net"),
            "ConnectionResetError\n"
        );

        assert!(
            clients::client_hello("files.example.com").len() > 1380,
            "a post-quantum hello takes two segments"
        );
        let rustls = |name: &str| {
            let mut tcp = host.inside(|| TcpStream::connect((FILES, 443))).unwrap();
            let mut tls = clients::tls_client(name);
            tls.complete_io(&mut tcp)
                .map(|_| tls.negotiated_key_exchange_group().unwrap().name())
                .map_err(|error| error.kind())
        };
        assert_eq!(
            rustls("files.example.com"),
            Ok(rustls::NamedGroup::X25519MLKEM768)
        );
        assert_eq!(rustls("other.example.net"), Err(ErrorKind::ConnectionReset));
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
            let records: Vec<u8> = hello[5..]
                .chunks(50)
                .flat_map(|part| [&[22, 3, 1, 0, part.len() as u8], part].concat())
                .collect();
            let mut first = [0];
            records
                .chunks(37)
                .try_for_each(|segment| tcp.write_all(segment))
                .and_then(|()| tcp.read_exact(&mut first))
                .map(|()| first[0])
        };
        assert_eq!(answer("files.example.com").unwrap(), 22);
        assert_eq!(
            answer("other.example.net").unwrap_err().kind(),
            ErrorKind::ConnectionReset
        );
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
        for url in [
            "https://files.example.com:8443/",
            &format!("http://files.example.com:{ECHO_PORT}/"),
        ] {
            assert_denied(
                &host,
                url,
                Denial::Connect,
                Evidence::FlowRecord(lab, "no-rule"),
            );
        }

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
        assert_has(
            &host.sh(&format!("ping -c 1 -W 5 {FILES}")).stdout,
            "Packet filtered",
        );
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
        lab.apply(&theirs(
            "enforce",
            "{host: files.example.com}, {host: other.example.net}",
        ))
        .ok();
        let (stranger, _other) = lab.join_host("theirs", "hosts");

        assert_downloads(&ours, 1);
        // Our grant is not theirs.
        let no_grant = Evidence::FlowRecord(lab, "no-grant");
        assert_denied(
            &stranger,
            &with_name_at("files.example.com", FILES),
            Denial::Connect,
            no_grant,
        );
        stranger.curl("https://other.example.net/").ok();
        // Their rule and their grant are not ours.
        assert_denied(
            &ours,
            "https://other.example.net/",
            Denial::Lookup,
            Evidence::FlowRecord(lab, "no-rule"),
        );
        assert_denied(
            &ours,
            &with_name_at("other.example.net", OTHER),
            Denial::Connect,
            no_grant,
        );

        [&ours, &lab.gateway_host]
            .into_iter()
            .for_each(|host| serve_plain(host, 80));
        for mode in ["enforce", "observe"] {
            lab.apply(&theirs(mode, "{host: a.example}")).ok();
            lab.gateway
                .as_ref()
                .unwrap()
                .wait_for_log(&format!("cluster=\"theirs\" mode={mode} rules=4"));
            for address in [
                "198.18.0.2".into(),
                ours.address.to_string(),
                "198.18.0.1".into(),
                GATEWAY_OUTSIDE.to_string(),
            ] {
                let url = format!("http://{address}/");
                assert_denied(
                    &stranger,
                    &url,
                    Denial::Connect,
                    Evidence::FlowRecord(lab, "forbidden"),
                );
            }
        }
        assert!(
            lab.list("flows --cluster site")
                .iter()
                .all(|flow| flow["code"] != "forbidden")
        );
    });
}

#[test]
fn an_applied_policy_ends_only_the_flows_that_it_no_longer_allows() {
    lab_test(&[], |lab| {
        let ((kept, _agent), (cut, _other)) = (
            one_host(lab, &["host: other.example.net"]),
            lab.join_host("site", "hosts"),
        );
        let mut ends =
            cut.start_slow_download(300, "--url https://other.example.net/slow/300 --fail-early");
        let mut goes_on = kept.start_slow_download(20, "");

        lab.apply(&hosts_with(&["host: \"*.wild.example.com\""]))
            .ok();
        wait_for_reset(&mut ends);
        assert!(
            goes_on.is_running(),
            "the other download must still be open when the policy changes"
        );
        cut.curl("https://new.wild.example.com/").ok();
        assert_slow_download_completes(&kept, goes_on, 20);
    });
}

#[test]
fn a_temporary_rule_ends_by_itself_with_its_flows_even_with_the_hub_down() {
    lab_test(&[], |lab| {
        let (host, _agent) = one_host(lab, &[]);
        lab.cli("egress allow --cluster site https://Other.example.net/x --for 1h")
            .ok();
        lab.apply(&format!("{HOSTS}# applied again\n")).ok();
        assert_has(
            &lab.cli("egress explain --cluster site other.example.net")
                .ok(),
            "{host: other.example.net}, temporary, until",
        );
        assert_has(
            &lab.cli("clusters show site").ok(),
            "{host: other.example.net} is allowed until",
        );
        assert_eq!(
            lab.cli("egress allow --cluster site *.com --for 1h").code,
            Some(2)
        );
        let mut download =
            host.start_slow_download(120, "--url https://other.example.net/slow/120 --fail-early");

        let gateway_log = |lab: &Lab| {
            lab.gateway
                .as_ref()
                .unwrap()
                .log()
                .matches("rules=2")
                .count()
        };
        let before = gateway_log(lab);
        lab.cli("egress allow --cluster site other.example.net --for 5s")
            .ok();
        wait_until("the gateway has the new end", || gateway_log(lab) > before);
        lab.hub.take().unwrap().kill();
        wait_for_reset(&mut download);
        let control = Evidence::Control(&host, "https://files.example.com/");
        assert_denied(&host, "https://other.example.net/", Denial::Lookup, control);
        lab.start_hub();
        assert_eq!(
            lab.cli("egress explain --cluster site other.example.net")
                .code,
            Some(1)
        );
    });
}

#[test]
fn masquerade_picks_random_ports_and_nothing_leaves_with_a_tunnel_address() {
    lab_test(&["nft"], |lab| {
        let (host, _agent) = one_host(lab, &["{cidr: 198.51.100.10, ports: 7}"]);
        let server = &lab.internet.host;
        server.sh("nft 'table ip t { chain in { type filter hook prerouting priority -400; ip saddr 198.18.0.0/15 counter; }; }'").ok();
        let streams: Vec<TcpStream> = (0..8)
            .map(|_| {
                host.inside(|| TcpStream::connect((FILES, ECHO_PORT)))
                    .unwrap()
            })
            .collect();
        let seen = server.sh("ss -Htn state established sport = :7").ok();
        let kept = streams
            .iter()
            .filter(|stream| seen.contains(&format!(":{}", stream.local_addr().unwrap().port())));
        assert!(seen.lines().count() == 8 && kept.count() < 3, "{seen}");

        // The firewall still knows these flows. To the kernel their segments are now invalid, and would not be translated.
        let mut stream = &streams[0];
        lab.gateway_host.sh("nft 'table ip t { chain in { type filter hook prerouting priority -300; iifname postern-gw0 counter notrack; }; }'").ok();
        stream.write_all(b"?").unwrap();
        wait_until("a segment has come", || {
            !lab.gateway_host
                .sh("nft list table ip t")
                .ok()
                .contains("packets 0 ")
        });
        assert_has(&server.sh("nft list table ip t").ok(), "packets 0 ");
    });
}
