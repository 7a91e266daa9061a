//! A node's config, its tunnel and its pods.

use postern_cloud::Provider;
use postern_lab::clouds::{Cloud, azure, gcp};
use postern_lab::{Lab, internet, on_router, wait_until};

use super::{start, workers};

use crate::clusters::write;
use crate::talosctl::assert_valid;

on_clouds!(
    a_node_fits_its_cloud_and_keeps_pods_from_the_metadata,
    ["talosctl", "nft"],
    Gcp,
    Azure
);
fn a_node_fits_its_cloud_and_keeps_pods_from_the_metadata(lab: &mut Lab, cloud: Cloud) {
    start(lab, &cloud);
    let (parts, metadata) = match cloud.provider {
        Provider::Gcp => (
            [
                "gce://acme-prod/europe-west1-b/prod-workers-x000",
                "europe-west1-b",
                "169.254.169.254",
            ],
            format!(
                "-H 'Metadata-Flavor: Google' http://{}/computeMetadata/v1/instance/zone",
                gcp::METADATA
            ),
        ),
        _ => (
            [
                "azure:///subscriptions/11111111-2222-3333-4444-555555555555/resourceGroups/prod/providers/Microsoft.Compute/virtualMachineScaleSets/prod-workers/virtualMachines/0",
                "westeurope-2",
                "/dev/ptp_hyperv",
            ],
            format!(
                "-H 'Metadata: true' '{}/metadata/scheduledevents?api-version=2020-07-01'",
                azure::METADATA_URL
            ),
        ),
    };
    let node = workers(lab, &cloud, 1).nodes().remove(0);
    node.wait_until_healthy();

    let (desk, config) = (lab.machine(), node.status().config.clone().unwrap().text);
    let [provider_id, zone, time_source] = parts;
    let main = &postern_talos::yaml::parse(&config).unwrap()[0];
    let at = |path: &[&str]| {
        path.iter()
            .fold(main, |node, key| node.required(key).unwrap())
    };
    assert_eq!(
        at(&["machine", "kubelet", "extraConfig", "providerID"])
            .text()
            .unwrap(),
        provider_id
    );
    assert_eq!(
        at(&["machine", "nodeLabels", "topology.kubernetes.io/zone"])
            .text()
            .unwrap(),
        zone
    );
    assert_eq!(
        at(&["machine", "time", "servers"]).items()[0]
            .text()
            .unwrap(),
        time_source
    );
    assert_valid(&desk, &config);
    write("secrets.yaml", lab.cli("clusters export-secrets prod").ok());
    for pool in ["control", "workers"] {
        let user_data = lab
            .cli(&format!("user-data --cluster prod --pool {pool}"))
            .ok();
        assert!(!user_data.contains("TOKEN"));
        assert_valid(&desk, &user_data);
        assert_valid(
            &desk,
            &lab.cli(&format!(
                "render -f cluster.yaml --pool {pool} --secrets secrets.yaml"
            ))
            .ok(),
        );
    }

    // The node's link is narrower than 1,500 bytes. The pod hears no ICMP, and the router passes no fragments.
    on_router(
        "nft 'table ip whole { chain every { type filter hook prerouting priority -500; ip frag-off & 0x3fff != 0 drop; }; }'",
    );
    let pod = node.host.add_pod();
    pod.sh("nft 'table ip t { chain in { type filter hook input priority 0; ip protocol icmp drop; }; }'").ok();
    let uploaded = pod.curl("https://files.example.com/bytes/4000000 | curl -sS --max-time 30 -T - https://files.example.com/sha256");
    assert_eq!(uploaded.ok(), internet::digest(4_000_000));
    pod.sh("nft delete table ip t").ok();

    node.host.curl(&format!("--fail {metadata}")).ok();
    // With no `--fail`, any answer would be a success.
    let is_refused = || pod.curl(&metadata).code == Some(7);
    assert!(is_refused());
    node.host.sh("nft delete table inet postern-metadata").ok();
    wait_until("the agent has put the rules back", || {
        node.host
            .sh("nft list table inet postern-metadata")
            .succeeded()
    });
    assert!(is_refused());
}
