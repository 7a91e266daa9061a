//! Ten thousand nodes in one process, each with the agent's engine.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::Ipv4Addr;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use boringtun::x25519::{PublicKey, StaticSecret};
use postern_os::StateDir;
use postern_os::random::random;
use postern_proto::v1::TunnelPeer;

use super::agents::crowd_addresses;
use crate::internet::FILES;
use crate::{DIR, GATEWAY, Lab, sandbox};

pub const PEERS: u32 = 10_000;
const FIRST_INSIDE: Ipv4Addr = Ipv4Addr::new(198, 19, 0, 1);

pub struct Crowd {
    process: Child,
    lines: Receiver<String>,
}

impl Crowd {
    /// Makes its keys, and returns what the lab's gateway must be told.
    pub fn prepare(lab: &Lab) -> Vec<TunnelPeer> {
        let gateway =
            StateDir::parse_key(&fs::read(lab.gateway_host.path("data/wireguard.key")).unwrap())
                .unwrap();
        let public = |key: [u8; 32]| PublicKey::from(&StaticSecret::from(key)).to_bytes();
        let keys: Vec<[u8; 32]> = (0..PEERS).map(|_| random()).collect();
        fs::write(
            format!("{DIR}/crowd.keys"),
            [&public(gateway), keys.as_flattened()].concat(),
        )
        .unwrap();
        let peer = |(key, number): (_, u32)| TunnelPeer {
            pool: "hosts".into(),
            node_id: format!("{number:016x}"),
            name: format!("idle-{number}"),
            cluster: "bench".into(),
            public_key: public(key).into(),
            address: Ipv4Addr::from(FIRST_INSIDE.to_bits() + number).to_string(),
            unconfirmed: false,
        };
        keys.into_iter().zip(0..).map(peer).collect()
    }

    /// When this returns, they are all calling.
    pub fn start() -> Self {
        sandbox::allow_many_sockets();
        let mut command = Command::new(sandbox::profile_dir().join("postern-crowd"));
        command.args([format!("{DIR}/crowd.keys"), format!("{GATEWAY}:51820")]);
        command.args(
            [crowd_addresses(PEERS).next().unwrap(), FIRST_INSIDE, FILES].map(|it| it.to_string()),
        );
        let mut process = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let (output, (sender, lines)) = (
            BufReader::new(process.stdout.take().unwrap()),
            mpsc::channel(),
        );
        std::thread::spawn(move || {
            output
                .lines()
                .map_while(Result::ok)
                .try_for_each(|line| sender.send(line))
        });
        let crowd = Self { process, lines };
        crowd.next_line();
        crowd
    }

    /// Has each node ping the web server until it is answered.
    pub fn ping(&mut self, all_at_once: bool) {
        writeln!(
            self.process.stdin.as_mut().unwrap(),
            "{}",
            if all_at_once { "burst" } else { "spread" }
        )
        .unwrap();
    }

    /// Waits until every one has been, and returns how many had to ask again.
    pub fn wait_for_echoes(&self) -> f64 {
        self.next_line().parse().unwrap()
    }

    fn next_line(&self) -> String {
        self.lines
            .recv_timeout(Duration::from_secs(180))
            .expect("the crowd answers")
    }
}

impl Drop for Crowd {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
