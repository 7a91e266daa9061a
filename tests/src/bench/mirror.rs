//! The mirror: a crowd that pulls one image, and a cached pull against a download through the same tunnel.

use super::report::Report;
use super::report::Target::{self, AtLeast, AtMost};
use crate::internet::{FILES, digest, layer_fetches};
use crate::{Host, Lab, RESOLVER};

const NODES: usize = 50;
const LEN: u64 = 200_000_000;

pub fn measure(lab: &mut Lab, report: &mut Report) {
    let nodes: Vec<_> = (0..NODES)
        .map(|_| lab.join_host("bench", "hosts"))
        .collect();
    let gateway = lab.gateway.as_ref().unwrap();
    let (repository, layer) = (
        format!("http://{RESOLVER}:5000/v2/quay.io/big"),
        format!("sha256:{}", digest(LEN)),
    );
    let blob = format!("{repository}/blobs/{layer}");

    let (before, began) = (gateway.peak_mib(), std::time::Instant::now());
    std::thread::scope(|scope| {
        for (node, _) in &nodes {
            scope.spawn(|| {
                node.curl(&format!("{repository}/manifests/bytes-{LEN}"))
                    .ok();
                download(node, &blob)
            });
        }
    });
    let seconds = began.elapsed().as_secs_f64();
    report.figure(
        "50 nodes pull one image of 200 MB",
        "s",
        &[seconds],
        Target::None,
    );
    report.figure(
        "Fetches of its layer from the registry",
        "times",
        &[layer_fetches(&layer) as f64],
        AtMost(1.0),
    );
    report.figure(
        "The gateway's peak memory grows by",
        "MiB",
        &[gateway.peak_mib() - before],
        AtMost(64.0),
    );

    let sides = [blob, format!("http://{FILES}/bytes/{LEN}")];
    let speeds = report.in_turns(&sides, |url| {
        (0..3).map(|_| download(&nodes[0].0, url)).sum::<f64>() / 3.0
    });
    report.ratio(
        "A cached pull",
        "Gbit/s",
        &speeds[0],
        ("a download from a server", &speeds[1]),
        AtLeast(0.95),
    );
}

/// In Gbit/s.
fn download(node: &Host, url: &str) -> f64 {
    let told = node.curl(&format!("--max-time 600 --output /dev/null --write-out '%{{size_download}} %{{speed_download}}' {url}")).ok();
    let (size, speed) = told.split_once(' ').unwrap();
    assert_eq!(size.parse(), Ok(LEN));
    speed.parse::<f64>().unwrap() * 8e-9
}
