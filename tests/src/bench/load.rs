//! The traffic that routes are measured with.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::socket::{setsockopt, sockopt};
use serde_json::Value;

use crate::clients::tls_config;
use crate::internet::FILES;
use crate::{Host, Lab, Process, eventually};

pub const IPERF_PORT: u16 = 5201;
pub const SINK_PORT: u16 = 5204;
const DURATION: Duration = Duration::from_secs(3);
const TLS_CLIENTS: usize = 8;

pub fn serve_iperf(lab: &Lab) -> Process {
    let host = &lab.internet.host;
    let server = host.start(
        "iperf3",
        host.command("iperf3")
            .args(["--server", "--forceflush", "--bind", &FILES.to_string()]),
    );
    server.wait_for_log("listening");
    server
}

/// Gbit/s, and the gigabytes that arrived.
pub fn tcp(host: &Host, flags: &str) -> (f64, f64) {
    let received = &iperf(host, &format!("--congestion cubic {flags}"))["sum_received"];
    (
        received["bits_per_second"].as_f64().unwrap() / 1e9,
        received["bytes"].as_f64().unwrap() / 1e9,
    )
}

/// How many thousands a second arrive of UDP datagrams with 64 bytes, sent as fast as one program can.
pub fn small_packets(host: &Host) -> f64 {
    let received = &iperf(host, "--udp --length 64 --bitrate 0")["sum_received"];
    received["bits_per_second"].as_f64().unwrap() / (64.0 * 8.0) / 1e3
}

/// The 99th percentile of each host's pings, in ms, while the first downloads. A lost ping counts as a second.
pub fn pings_beside_a_download(hosts: &[Host; 2]) -> [f64; 2] {
    const COUNT: usize = 300;
    let ping = |host: &Host| {
        thread::sleep(Duration::from_millis(500));
        let output = host
            .sh(&format!("ping -n -i 0.01 -c {COUNT} -W 1 {FILES}"))
            .stdout;
        let times = output
            .lines()
            .filter_map(|line| line.split_once("time=")?.1.split(' ').next()?.parse().ok());
        let mut times: Vec<f64> = times.chain(std::iter::repeat(1000.0)).take(COUNT).collect();
        times.sort_by(f64::total_cmp);
        times[COUNT * 99 / 100 - 1]
    };
    thread::scope(|scope| {
        let pings = hosts.each_ref().map(|host| scope.spawn(move || ping(host)));
        tcp(&hosts[0], "--reverse --time 6");
        pings.map(|ping| ping.join().unwrap())
    })
}

/// How many a second are opened, with a full handshake, and closed.
pub fn tls_connections(host: &Host) -> f64 {
    let (config, began) = (tls_config(), Instant::now());
    let connect = || {
        let mut stream = TcpStream::connect((FILES, 443)).unwrap();
        stream.set_nodelay(true).unwrap();
        let mut tls =
            rustls::ClientConnection::new(config.clone(), "files.example.com".try_into().unwrap())
                .unwrap();
        tls.complete_io(&mut stream).unwrap();
    };
    let client = || {
        host.inside(|| {
            std::iter::repeat_with(connect)
                .take_while(|()| began.elapsed() < DURATION)
                .count()
        })
    };
    let total: usize = thread::scope(|scope| {
        [(); TLS_CLIENTS]
            .map(|()| scope.spawn(client))
            .map(|it| it.join().unwrap())
            .iter()
            .sum()
    });
    total as f64 / DURATION.as_secs_f64()
}

/// A server that counts what each connection sends it. iperf3's takes one client at a time.
pub struct Sink(Arc<Mutex<Vec<Arc<AtomicU64>>>>);

impl Sink {
    pub fn serve(lab: &Lab) -> Self {
        let listener = lab
            .internet
            .host
            .inside(|| TcpListener::bind((FILES, SINK_PORT)).unwrap());
        let counters = Arc::<Mutex<Vec<Arc<AtomicU64>>>>::default();
        let sink = Self(counters.clone());
        thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let (counter, mut buffer) = (Arc::<AtomicU64>::default(), vec![0; 128 << 10]);
                counters.lock().unwrap().push(counter.clone());
                thread::spawn(move || {
                    while let Ok(len @ 1..) = stream.read(&mut buffer) {
                        counter.fetch_add(len as u64, Ordering::Relaxed);
                    }
                });
            }
        });
        sink
    }

    /// The Gbit/s of each host while all send at once, after a second to settle.
    pub fn upload_from(&self, hosts: &[Host]) -> Vec<f64> {
        let streams: Vec<_> = hosts
            .iter()
            .map(|host| host.inside(|| TcpStream::connect((FILES, SINK_PORT)).unwrap()))
            .collect();
        // As for iperf3, whatever the machine's default.
        for stream in &streams {
            setsockopt(stream, sockopt::TcpCongestion, &"cubic".into()).unwrap();
        }
        let counters = eventually("all have connected", || {
            let mut counters = self.0.lock().unwrap();
            (counters.len() == hosts.len()).then(|| std::mem::take(&mut *counters))
        });
        let counts_after = |pause: Duration| {
            thread::sleep(pause);
            (
                Instant::now(),
                counters
                    .iter()
                    .map(|it| it.load(Ordering::Relaxed))
                    .collect::<Vec<_>>(),
            )
        };
        let zeroes = &vec![0; 128 << 10];
        let ((began, before), (ended, after)) = thread::scope(|scope| {
            for mut stream in &streams {
                scope.spawn(move || while stream.write_all(zeroes).is_ok() {});
            }
            let counts = (counts_after(Duration::from_secs(1)), counts_after(DURATION));
            streams
                .iter()
                .for_each(|stream| stream.shutdown(std::net::Shutdown::Write).unwrap());
            counts
        });
        // What the kernel still holds must not run into the next round.
        streams
            .iter()
            .for_each(|mut stream| _ = stream.read(&mut [0]));
        after
            .iter()
            .zip(before)
            .map(|(after, before)| (after - before) as f64 * 8e-9 / (ended - began).as_secs_f64())
            .collect()
    }
}

fn iperf(host: &Host, flags: &str) -> Value {
    // The server takes a moment to listen again after a run.
    eventually("iperf3 has run", || {
        let run = host.sh(&format!(
            "iperf3 --client {FILES} --time {} --json {flags}",
            DURATION.as_secs()
        ));
        serde_json::from_str::<Value>(&run.stdout)
            .ok()
            .filter(|report| report["error"].is_null())
            .map(|mut it| it["end"].take())
    })
}
