//! Fifty nodes that all send at once, against one.

use super::load::Sink;
use super::report::Report;
use super::report::Target::AtLeast;
use super::routes::{set_link_mtu, set_segmentation};
use crate::Lab;

const SENDERS: usize = 50;

pub fn measure(lab: &mut Lab, report: &mut Report) {
    let sink = Sink::serve(lab);
    let (hosts, _agents): (Vec<_>, Vec<_>) = (0..SENDERS)
        .map(|_| lab.join_host("bench", "hosts"))
        .unzip();
    for (path, mtu, segments) in [("veth", 1500, true), ("Cloud", 9001, false)] {
        for host in hosts.iter().chain([&lab.gateway_host]) {
            set_link_mtu(host, mtu);
            set_segmentation(host, segments);
        }
        // Agents take some seconds to find that their path has widened.
        sink.upload_from(&hosts);
        let runs = report.in_turns(&[&hosts[..], &hosts[..1]], |hosts| sink.upload_from(hosts));
        let [all, one] = [0, 1].map(|side| {
            runs[side]
                .iter()
                .map(|run| run.iter().sum())
                .collect::<Vec<f64>>()
        });
        report.ratio(
            &format!("{path}: 50 nodes uploading at once"),
            "Gbit/s",
            &all,
            ("one node", &one),
            AtLeast(0.8),
        );
        let jain = |(run, sum): (&Vec<f64>, f64)| {
            sum * sum / (SENDERS as f64 * run.iter().map(|it| it * it).sum::<f64>())
        };
        report.figure(
            "Jain's index of those",
            "",
            &Vec::from_iter(runs[0].iter().zip(all).map(jain)),
            AtLeast(0.9),
        );
    }
    set_segmentation(&lab.gateway_host, true);
}
