//! A machine in the lab: a network namespace, with a folder and a resolver setting of its own.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use ipnet::Ipv4Net;
use nix::sched::{CloneFlags, setns};

use crate::{DIR, Process, wait_until};

#[derive(Clone, Debug)]
pub struct Host {
    pub name: String,
    pub address: Ipv4Addr,
    prefix_len: u8,
    gateway: Option<Ipv4Addr>,
}

#[derive(Debug)]
pub struct Output {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    pub fn of(command: &mut Command) -> Self {
        let output = command
            .stdin(Stdio::null())
            .output()
            .unwrap_or_else(|cause| panic!("{command:?}: {cause}"));
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Self {
            code: output.status.code(),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }

    pub fn succeeded(&self) -> bool {
        self.code == Some(0)
    }

    /// The standard output of a command that must have succeeded.
    #[track_caller]
    pub fn ok(self) -> String {
        assert!(self.succeeded(), "{self:#?}");
        self.stdout
    }
}

/// Runs a script that must succeed, on the router.
#[track_caller]
pub fn sh(script: &str) -> String {
    Output::of(Command::new("sh").args(["-ec", script])).ok()
}

impl Host {
    /// A host with only a loopback.
    pub fn new(name: &str, address: Ipv4Addr) -> Self {
        let [a, b, ..] = address.octets();
        Self::with_link(
            name,
            Ipv4Net::new_assert(address, 24),
            Some(Ipv4Addr::new(a, b, 0, 1)),
        )
    }

    /// The same, for a machine that is told its subnet and its gateway.
    pub fn with_link(name: &str, address: Ipv4Net, gateway: Option<Ipv4Addr>) -> Self {
        let host = Self {
            name: name.into(),
            address: address.addr(),
            prefix_len: address.prefix_len(),
            gateway,
        };
        fs::create_dir_all(host.path("")).unwrap();
        host.set_resolver(Ipv4Addr::LOCALHOST);
        sh(&format!("ip netns add {name}; ip -n {name} link set lo up"));
        // A new namespace takes this from the machine.
        host.sh("echo 0 > /proc/sys/net/ipv4/ip_forward").ok();
        // Talos's two ports are in the ephemeral range, and an outgoing connection must not take one from a listener.
        host.sh("echo 50000,50001 > /proc/sys/net/ipv4/ip_local_reserved_ports")
            .ok();
        host
    }

    /// Gives it an `eth0` on the router's bridge for its address, with the router as its default route.
    pub fn plug_in(self) -> Self {
        let (
            Self {
                name,
                address,
                prefix_len,
                ..
            },
            port,
            [a, b, c, d],
        ) = (&self, self.port(), self.address.octets());
        // The same after a reboot, or its neighbours would go on calling the old one.
        let mac = format!("02:00:{a:02x}:{b:02x}:{c:02x}:{d:02x}");
        let route = self
            .gateway
            .map(|gateway| format!("ip -n {name} route add default via {gateway} onlink dev eth0"));
        sh(&format!(
            "ip link add {port} mtu 9001 type veth peer name eth0 address {mac} mtu 9001 netns {name}
             ip link set {port} master net{b} up
             ip -n {name} address add {address}/{prefix_len} dev eth0
             ip -n {name} link set eth0 up
             {}",
            route.unwrap_or_default()
        ));
        self
    }

    /// The router's end of its link.
    pub fn port(&self) -> String {
        format!("v{:08x}", self.address.to_bits())
    }

    /// Loses every link, route and connection, as a reboot does.
    pub fn power_cycle(&self) {
        self.unplug();
        sh(&format!("ip netns delete {}", self.name));
        Self::with_link(
            &self.name,
            Ipv4Net::new_assert(self.address, self.prefix_len),
            self.gateway,
        )
        .plug_in();
    }

    /// Goes silent, until the next power cycle.
    pub fn unplug(&self) {
        sh(&format!(
            "if ip link show {0}; then ip link delete {0}; fi",
            self.port()
        ));
    }

    /// A pod on this node, as Flannel would make it: routed, and with an MTU far above the tunnel's.
    pub fn add_pod(&self) -> Self {
        let (node, number) = (&self.name, self.address.octets()[3]);
        let pod = Self::new(&format!("{node}-pod"), Ipv4Addr::new(10, 244, number, 2));
        let (name, address) = (&pod.name, pod.address);
        sh(&format!(
            "ip -n {node} link add cni0 mtu 8951 type veth peer name eth0 mtu 8951 netns {name}
             ip -n {node} address add 10.244.{number}.1/24 dev cni0; ip -n {node} link set cni0 up
             ip -n {name} address add {address}/24 dev eth0; ip -n {name} link set eth0 up
             ip -n {name} route add default via 10.244.{number}.1"
        ));
        self.sh("echo 1 > /proc/sys/net/ipv4/ip_forward").ok();
        pod.set_resolver(crate::RESOLVER);
        pod
    }

    pub fn path(&self, name: &str) -> PathBuf {
        [DIR, &self.name, name].iter().collect()
    }

    pub fn set_resolver(&self, resolver: Ipv4Addr) {
        fs::write(self.path("resolv.conf"), format!("nameserver {resolver}\n")).unwrap();
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(format!("{DIR}/enter"));
        command
            .arg(&self.name)
            .arg(program)
            .current_dir(self.path(""));
        command
    }

    pub fn sh(&self, script: &str) -> Output {
        Output::of(self.command("sh").args(["-ec", script]))
    }

    pub fn curl(&self, arguments: &str) -> Output {
        self.sh(&format!(
            "curl --silent --show-error --fail --max-time 120 --connect-timeout 10 {arguments}"
        ))
    }

    /// What `/readyz` says on this host, or nothing if no server listens.
    pub fn readiness(&self) -> String {
        self.sh("curl --silent --max-time 10 http://127.0.0.1:9464/readyz")
            .stdout
    }

    /// Starts a program in the background, with its output in the log of this name.
    pub fn start(&self, log: &str, command: &mut Command) -> Process {
        Process::start(command, self.path(&format!("{log}.log")))
    }

    /// Starts a download that takes `seconds`, and waits until bytes are arriving.
    pub fn start_slow_download(&self, seconds: u64, options: &str) -> Process {
        let (file, url) = (self.path("slow"), crate::internet::slow_url(seconds));
        let _ = fs::remove_file(&file);
        let curl = format!(
            "exec curl --silent --show-error --fail --no-buffer --output slow {options} {url}"
        );
        let download = self.start("download", self.command("sh").args(["-c", &curl]));
        wait_until("the download has begun", || {
            file.metadata().is_ok_and(|file| file.len() > 0)
        });
        download
    }

    /// Runs `work` on a thread that is in this host's network. A socket made there stays there.
    pub fn inside<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let namespace = File::open(format!("/run/netns/{}", self.name)).unwrap();
        let outcome = std::thread::scope(|scope| {
            let thread = scope.spawn(|| {
                setns(namespace, CloneFlags::CLONE_NEWNET).unwrap();
                work()
            });
            thread.join()
        });
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    pub fn block_on<T: Send>(&self, work: impl Future<Output = T> + Send) -> T {
        self.inside(|| {
            tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build()
                .unwrap()
                .block_on(work)
        })
    }
}
