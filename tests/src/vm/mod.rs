//! A virtual machine in the lab: QEMU on a tap of the router's bridge, with its address from DHCP.

pub mod boot;
mod guest_agent;
pub mod registry;

use std::fs;
use std::io::Write;
use std::net::Ipv4Addr;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use self::guest_agent::GuestAgent;
use crate::host::sh;
use crate::{DIR, Output, Process, sandbox};

/// `./dev` builds the guest from packages, and puts it on `PATH` under this name.
pub const GUEST: &str = "lab-guest";
pub const PROGRAMS: [&str; 5] = [GUEST, "qemu-system-x86_64", "dnsmasq", "xorriso", "tcpdump"];
/// Under software emulation, all takes some twenty times as long.
pub const PATIENCE: Duration = Duration::from_secs(10 * 60);

pub struct Vm {
    pub address: Ipv4Addr,
    dir: PathBuf,
    /// More of QEMU's arguments.
    devices: Vec<String>,
    boots: usize,
    qemu: Option<Process>,
    _dhcp: Process,
}

impl Vm {
    /// A machine that is off, with a copy of `image` for its disk. That is a raw disk, which zstd may have packed.
    pub fn new(name: &str, address: Ipv4Addr, image: &Path) -> Self {
        let dir = Path::new(DIR).join(name);
        fs::create_dir_all(dir.join("seed")).unwrap();
        let disk = dir.join("disk.raw");
        let (program, flags) = match image.extension().is_some_and(|it| it == "zst") {
            true => ("zstd", &["--decompress", "--quiet", "--sparse", "-o"][..]),
            false => ("cp", &["--sparse=always", "--no-target-directory"][..]),
        };
        let paths = if program == "zstd" {
            [&disk, image]
        } else {
            [image, &disk]
        };
        Output::of(Command::new(program).args(flags).args(paths)).ok();
        Output::of(Command::new("truncate").arg("--size=>12G").arg(&disk)).ok();

        let (tap, bridge) = (tap(address), format!("net{}", address.octets()[1]));
        sh(&format!(
            "ip tuntap add {tap} mode tap; ip link set {tap} master {bridge} mtu 9001 up"
        ));
        let mut dhcp = Command::new("dnsmasq");
        dhcp.args([
            "--no-daemon",
            "--conf-file=/dev/null",
            "--port=0",
            "--leasefile-ro",
            "--bind-interfaces",
            // Another guest on this network has a server of its own.
            "--dhcp-ignore=tag:!known",
        ]);
        dhcp.args([
            format!("--interface={bridge}"),
            format!("--dhcp-range={address},static"),
            format!("--dhcp-host={},{address}", mac(address)),
        ]);
        Self {
            address,
            _dhcp: Process::start(&mut dhcp, dir.join("dhcp.log")),
            dir,
            devices: Vec::new(),
            boots: 0,
            qemu: None,
        }
    }

    /// The lab's own guest.
    pub fn debian(name: &str, address: Ipv4Addr) -> Self {
        Self::new(name, address, &sandbox::find_program(GUEST).unwrap())
    }

    /// Where a file goes that is to be on the seed volume.
    pub fn seed(&self, name: &str) -> PathBuf {
        self.dir.join("seed").join(name)
    }

    /// Puts the `.deb` on the seed volume, from which the lab's guest installs it.
    pub fn seed_package(&self) {
        let postern = self.dir.join("postern");
        Output::of(
            Command::new("strip")
                .arg("-o")
                .arg(&postern)
                .arg(sandbox::postern()),
        )
        .ok();
        let mut pack = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../packaging/pack.sh"));
        Output::of(
            pack.args([postern, sandbox::agent(), self.seed("")])
                .env("SOURCE_DATE_EPOCH", "1700000000"),
        )
        .ok();
    }

    /// Adds a blank disk, which the lab's guest names as EC2 would name this EBS volume.
    pub fn attach_volume(&mut self, id: &str) {
        fs::File::create(self.dir.join("volume.raw"))
            .unwrap()
            .set_len(1 << 30)
            .unwrap();
        self.devices.extend([
            "-drive".into(),
            "if=none,id=volume,format=raw,cache=unsafe,file=volume.raw".into(),
            "-device".into(),
            format!(
                "virtio-blk-pci,drive=volume,addr=0x10,serial={}",
                id.replace('-', "")
            ),
        ]);
    }

    /// Boots with this user-data, on a nocloud volume.
    pub fn start(&mut self, user_data: &str) {
        fs::write(self.seed("user-data"), user_data).unwrap();
        if !self.seed("meta-data").exists() {
            fs::write(self.seed("meta-data"), "instance-id: lab\n").unwrap();
        }
        self.start_with_label("cidata");
    }

    /// Boots with the seed's files on a volume of this name.
    pub fn start_with_label(&mut self, label: &str) {
        let mut pack = Command::new("xorriso");
        pack.args([
            "-as", "mkisofs", "-quiet", "-joliet", "-rock", "-volid", label, "-output", "seed.iso",
            "seed",
        ]);
        Output::of(pack.current_dir(&self.dir)).ok();
        self.power_on();
    }

    /// Presses the power button, and turns the machine on again once it is off.
    pub fn reboot(&mut self) {
        let mut monitor = UnixStream::connect(self.dir.join("monitor")).unwrap();
        monitor.write_all(b"system_powerdown\n").unwrap();
        assert_eq!(self.qemu.as_mut().unwrap().finish(), Some(0));
        self.power_on();
    }

    /// Runs a script as root in the lab's guest, once that is up.
    pub fn sh(&self, script: &str) -> Output {
        GuestAgent::connect(&self.dir.join("agent")).run(script)
    }

    /// What the machine has sent in all its boots and `filter` takes, a line for each packet. Its own link's
    /// housekeeping is left out.
    pub fn sent(&self, filter: &str) -> String {
        let filter = format!(
            "ether src {} and not (arp or udp port 67 or (ip6 and ether multicast)) and ({filter})",
            mac(self.address)
        );
        let read = |boot: usize| {
            let mut tcpdump = Command::new(sandbox::lab_program());
            tcpdump.args([
                "ignore-setgroups",
                "tcpdump",
                "-Z",
                "root",
                "-nr",
                &format!("boot{boot}.pcap"),
                &filter,
            ]);
            Output::of(tcpdump.current_dir(&self.dir)).ok()
        };
        (1..=self.boots).map(read).collect()
    }

    fn power_on(&mut self) {
        self.boots += 1;
        let cpu = fs::read_to_string("/proc/cpuinfo").unwrap();
        let has_kvm = cpu
            .split_whitespace()
            .any(|flag| ["vmx", "svm"].contains(&flag))
            && fs::OpenOptions::new().write(true).open("/dev/kvm").is_ok();
        // Talos needs x86-64-v2. Emulating more than that is slow.
        let processor = if has_kvm {
            "-accel kvm -cpu host"
        } else {
            "-accel tcg -cpu Westmere"
        };
        // With `vnet_hdr`, an older QEMU puts that header into the capture, where no filter then matches.
        let arguments = format!(
            "-nodefaults -machine q35 {processor} -smp 2 -m 3G -display none -serial stdio \
             -monitor unix:monitor,server,nowait -device virtio-rng-pci \
             -drive if=none,id=disk,format=raw,cache=unsafe,file=disk.raw -device virtio-blk-pci,drive=disk,addr=0x8,bootindex=0 \
             -drive if=none,id=seed,format=raw,readonly=on,file=seed.iso -device virtio-blk-pci,drive=seed,addr=0x9 \
             -netdev tap,id=link,ifname={},script=no,downscript=no,vnet_hdr=off -device virtio-net-pci,netdev=link,romfile=,mac={} \
             -object filter-dump,id=capture,netdev=link,maxlen=96,file=boot{}.pcap \
             -chardev socket,id=agent,path=agent,server=on,wait=off -device virtio-serial \
             -device virtserialport,chardev=agent,name=org.qemu.guest_agent.0",
            tap(self.address),
            mac(self.address),
            self.boots
        );
        let mut qemu = Command::new("qemu-system-x86_64");
        qemu.args(arguments.split_whitespace())
            .args(&self.devices)
            .current_dir(&self.dir);
        self.qemu = Some(Process::start(&mut qemu, self.dir.join("console.log")));
    }
}

fn tap(address: Ipv4Addr) -> String {
    format!("t{:08x}", address.to_bits())
}

fn mac(address: Ipv4Addr) -> String {
    let [a, b, c, d] = address.octets();
    format!("02:00:{a:02x}:{b:02x}:{c:02x}:{d:02x}")
}
