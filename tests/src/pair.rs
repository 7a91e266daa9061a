//! Two gateways in a lab, and the ways in which one is lost.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::time::Duration;

use ring::digest::{SHA256, digest};

use crate::clients::tls_client;
use crate::internet::{FILES, GATEWAY_OUTSIDE};
use crate::{GATEWAY, Host, Lab, Process, on_router, sandbox, wait_until};

const SECOND: Ipv4Addr = Ipv4Addr::new(10, 10, 0, 12);
const SECOND_OUTSIDE: Ipv4Addr = Ipv4Addr::new(203, 0, 114, 1);

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Kill,
    Partition,
    /// Its link stays up, and nothing comes back on it.
    Uplink,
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
        let mut theirs: Vec<_> =
            arguments.iter().map(|it| it.replace(&GATEWAY.to_string(), &SECOND.to_string())).collect();
        theirs.extend(["--token".into(), lab.token("--gateway")]);
        let first = Gateway { host: lab.gateway_host.clone(), process: lab.gateway.take().unwrap(), arguments };
        let pair = Self([first, Gateway { process: run(&host, &theirs), host, arguments: theirs }]);
        pair.0.iter().for_each(|gateway| gateway.process.wait_for_log("level with the gateway"));
        pair
    }

    /// Waits until both have a session with the lab's one node, and returns which of them the hub puts first for it.
    /// Its first connection does not tell, since a gateway that was slow to answer is passed over for a while.
    pub fn preferred(&self, lab: &Lab) -> usize {
        wait_until("both know the node", || lab.list("gateways list").iter().all(|gateway| gateway["nodes"] == 1));
        let node = lab.list("nodes list").remove(0);
        let rank = |gateway: &Gateway| {
            hex::encode(digest(&SHA256, format!("{} {}", gateway.id(), node["id"].as_str().unwrap()).as_bytes()))
        };
        usize::from(rank(&self.0[1]) < rank(&self.0[0]))
    }

    /// Opens a connection to the web server with no look-up, and returns which gateway it went through.
    pub fn connect(node: &Host, name: &str, patience: Duration) -> Option<usize> {
        let mut stream = node.inside(|| TcpStream::connect_timeout(&(FILES, 443).into(), patience)).ok()?;
        stream.set_read_timeout(Some(patience)).unwrap();
        let (mut client, mut answer) = (tls_client(name), Vec::new());
        let mut tls = rustls::Stream::new(&mut client, &mut stream);
        tls.write_all(b"GET / HTTP/1.0\r\n\r\n").ok()?;
        let _ = tls.read_to_end(&mut answer);
        [GATEWAY_OUTSIDE, SECOND_OUTSIDE].iter().position(|address| answer.ends_with(address.to_string().as_bytes()))
    }
}

impl Gateway {
    pub fn id(&self) -> String {
        self.host.sh("cat data/gateway.id").ok().trim().to_owned()
    }

    pub fn suffer(&mut self, fault: Fault) {
        match fault {
            Fault::Kill => self.process.kill(),
            Fault::Partition => _ = on_router(&format!("ip link set {} nomaster", self.host.port())),
            Fault::Uplink => {
                let rule = "chain in { type filter hook prerouting priority -400; iifname eth1 drop; }";
                self.host.sh(&format!("nft 'table ip fault {{ {rule}; }}'")).ok();
            }
        }
    }

    pub fn recover(&mut self, fault: Fault) {
        match fault {
            Fault::Kill => self.process = run(&self.host, &self.arguments),
            Fault::Partition => _ = on_router(&format!("ip link set {} master net10", self.host.port())),
            Fault::Uplink => _ = self.host.sh("nft delete table ip fault").ok(),
        }
    }
}

fn run(host: &Host, arguments: &[String]) -> Process {
    let process = host.start("gateway", host.command(sandbox::postern()).args(arguments));
    process.wait_for_log("the gateway is ready");
    process
}
