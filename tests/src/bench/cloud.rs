//! The tunnel on a cloud's links: 9,001 bytes from node to gateway, 1,500 beyond, and cards that do not segment UDP.

use super::chart;
use super::report::Target::{AtLeast, AtMost};
use super::report::{Report, median};
use super::routes::{GO, Route};
use super::tunnel::{TCP, compare_pings, run_tcp};
use crate::Lab;

/// wireguard-go is tried with each, and compared at whichever is the faster.
const GO_MTUS: [u16; 2] = [8921, 1420];

pub fn compare(lab: &mut Lab, report: &mut Report) {
    let mut routes = vec![Route::postern(lab)];
    routes.extend(GO_MTUS.map(|mtu| Route::other(lab, GO).with_mtu(mtu)));
    routes
        .iter()
        .for_each(|route| route.set_segmentation(false));

    let mut bars = Vec::new();
    for (title, flags) in TCP {
        let runs = run_tcp(report, &routes, flags);
        let (ours, theirs) = (&runs[0], runs[1..].iter().zip(GO_MTUS));
        let (theirs, mtu) = theirs
            .max_by(|(a, _), (b, _)| median(&a.speeds).total_cmp(&median(&b.speeds)))
            .unwrap();
        let name = &format!("{GO} at {mtu}");
        report.ratio(
            &format!("Cloud: {title}"),
            "Gbit/s",
            &ours.speeds,
            (name, &theirs.speeds),
            AtLeast(5.0),
        );
        report.ratio(
            &format!("Cloud: {title}: gateway's CPU"),
            "s/GB",
            &ours.costs,
            (name, &theirs.costs),
            AtMost(0.2),
        );
        bars.push((title, [median(&ours.speeds), median(&theirs.speeds)]));
    }
    compare_pings(report, "Cloud: ", [&routes[0], &routes[1]]);
    chart::save(
        &bars,
        &crate::sandbox::profile_dir().with_file_name("bench.svg"),
    );
    routes[0].set_segmentation(true);
}
