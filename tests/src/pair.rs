//! Two gateways in a lab, and the ways in which one is lost.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream, UdpSocket};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use hickory_proto::op::Message;
use ring::digest::{SHA256, digest};

use crate::clients::{dns_query, tls_client};
use crate::internet::{DNS, FILES, GATEWAY_OUTSIDE};
use crate::{GATEWAY, Host, Lab, Process, RESOLVER, on_router, sandbox, wait_until};

/// Where the second gateway keeps its state.
pub const SECOND_DATA: &str = "/run/lab/second/data";
const SECOND: Ipv4Addr = Ipv4Addr::new(10, 10, 0, 12);
const SECOND_OUTSIDE: Ipv4Addr = Ipv4Addr::new(203, 0, 114, 1);

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Kill,
    Partition,
    /// The gateway's uplink stays up, but nothing comes back on it.
    Uplink,
    /// Another firewall drops what it forwards out, or what comes back.
    CallsDropped,
    RepliesDropped,
    SilentUpstream,
    /// The gateway repairs this fault and the next two by itself.
    ForwardingOff,
    DeviceDown,
    RouteDeleted,
}

pub struct Gateway {
    pub host: Host,
    pub process: Process,
    arguments: Vec<String>,
}

pub struct Pair(pub [Gateway; 2]);

impl Pair {
    /// Takes the lab's gateway, and starts another beside it.
    pub fn start(lab: &mut Lab) -> Self {
        let arguments = lab.gateway_arguments();
        let host = Host::new("second", SECOND).plug_in();
        host.sh(&format!(
            "ip link add eth1 type veth peer name second netns internet
             ip address add {SECOND_OUTSIDE}/24 dev eth1; ip link set eth1 up
             ip -n internet address add 203.0.114.254/24 dev second; ip -n internet link set second up
             ip route add 10.20.0.0/16 via 10.10.0.1; ip route replace default via 203.0.114.254"
        ))
        .ok();
        let mut theirs: Vec<_> = arguments
            .iter()
            .map(|it| it.replace(&GATEWAY.to_string(), &SECOND.to_string()))
            .collect();
        theirs.extend(["--token".into(), lab.token("--gateway")]);
        let first = Gateway {
            host: lab.gateway_host.clone(),
            process: lab.gateway.take().unwrap(),
            arguments,
        };
        let pair = Self([
            first,
            Gateway {
                process: run(&host, &theirs),
                host,
                arguments: theirs,
            },
        ]);
        pair.0
            .iter()
            .for_each(|gateway| gateway.process.wait_for_log("level with the gateway"));
        pair
    }

    /// Waits until both have a session with the lab's one node, and returns which of them the hub puts first for it.
    /// The node's first connection does not tell, since a gateway that was slow to answer is passed over for a while.
    pub fn preferred(&self, lab: &Lab) -> usize {
        wait_until("both know the node", || {
            lab.list("gateways list")
                .iter()
                .all(|gateway| gateway["nodes"] == 1)
        });
        let node = lab.list("nodes list").remove(0);
        let rank = |gateway: &Gateway| {
            hex::encode(digest(
                &SHA256,
                format!("{} {}", gateway.id(), node["id"].as_str().unwrap()).as_bytes(),
            ))
        };
        usize::from(rank(&self.0[1]) < rank(&self.0[0]))
    }

    /// When a node first looks `name` up and connects to it, if it tries ten times a second from now on.
    pub fn first_success(node: &Host, name: &str, timeout: Duration) -> Instant {
        let (sender, successes) = mpsc::channel();
        thread::scope(|scope| {
            let try_once = |_| {
                scope.spawn(|| {
                    look_up(node, name, timeout)?;
                    Self::connect(node, name, timeout).map(|_| sender.send(Instant::now()))
                });
                successes.recv_timeout(Duration::from_millis(100)).ok()
            };
            (0..600)
                .find_map(try_once)
                .expect("it connects within a minute")
        })
    }

    /// Opens a connection to the web server with no look-up, and returns which gateway it went through.
    pub fn connect(node: &Host, name: &str, timeout: Duration) -> Option<usize> {
        let mut stream = node
            .inside(|| TcpStream::connect_timeout(&(FILES, 443).into(), timeout))
            .ok()?;
        stream.set_read_timeout(Some(timeout)).unwrap();
        let (mut client, mut answer) = (tls_client(name), Vec::new());
        let mut tls = rustls::Stream::new(&mut client, &mut stream);
        tls.write_all(b"GET / HTTP/1.0\r\n\r\n").ok()?;
        let _ = tls.read_to_end(&mut answer);
        [GATEWAY_OUTSIDE, SECOND_OUTSIDE]
            .iter()
            .position(|address| answer.ends_with(address.to_string().as_bytes()))
    }
}

impl Gateway {
    pub fn id(&self) -> String {
        self.host.sh("cat data/gateway.id").ok().trim().to_owned()
    }

    pub fn inject(&mut self, fault: Fault) {
        let dropping = |hook: &str, which: &str| {
            format!(
                "nft 'table ip fault {{ chain lose {{ type filter hook {hook}; {which} drop; }}; }}'"
            )
        };
        let script = match fault {
            Fault::Kill => return self.process.kill(),
            Fault::Partition => {
                return drop(on_router(&format!(
                    "ip link set {} nomaster",
                    self.host.port()
                )));
            }
            Fault::Uplink => dropping("prerouting priority -400", "iifname eth1"),
            Fault::CallsDropped => dropping("forward priority 0", "oifname eth1"),
            Fault::RepliesDropped => dropping("forward priority 0", "iifname eth1"),
            Fault::SilentUpstream => {
                dropping("prerouting priority -400", &format!("ip saddr {DNS}"))
            }
            // Only a change of the value reaches every link.
            Fault::ForwardingOff => {
                "for value in 1 0; do echo $value > /proc/sys/net/ipv4/ip_forward; done".into()
            }
            Fault::DeviceDown => "ip link set postern-gw0 down".into(),
            Fault::RouteDeleted => "ip route delete 198.18.0.0/15".into(),
        };
        self.host.sh(&script).ok();
    }

    pub fn recover(&mut self, fault: Fault) {
        match fault {
            Fault::Kill => self.process = run(&self.host, &self.arguments),
            Fault::Partition => {
                _ = on_router(&format!("ip link set {} master net10", self.host.port()))
            }
            Fault::Uplink | Fault::CallsDropped | Fault::RepliesDropped | Fault::SilentUpstream => {
                self.host.sh("nft delete table ip fault").ok();
            }
            Fault::ForwardingOff | Fault::DeviceDown | Fault::RouteDeleted => {}
        }
    }
}

fn look_up(node: &Host, name: &str, timeout: Duration) -> Option<()> {
    let socket = node.inside(|| UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).unwrap());
    socket.set_read_timeout(Some(timeout)).unwrap();
    socket.send_to(&dns_query(name), (RESOLVER, 53)).ok()?;
    let mut reply = [0; 512];
    let len = socket.recv(&mut reply).ok()?;
    (!Message::from_vec(&reply[..len]).unwrap().answers.is_empty()).then_some(())
}

fn run(host: &Host, arguments: &[String]) -> Process {
    let process = host.start("gateway", host.command(sandbox::postern()).args(arguments));
    process.wait_for_log("the gateway is ready");
    process
}
