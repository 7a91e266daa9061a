//! Every wrong claimant is refused, and the right one is not.

use postern_cloud::Provider;
use postern_lab::clouds::azure::attestation::{self, Signer};
use postern_lab::clouds::{Cloud, gcp::identity};
use postern_lab::{Lab, eventually};
use postern_proto::Pin;
use postern_proto::enrolment::binding;
use postern_proto::v1::enrol_request::Proof;
use serde_json::{Value, json};

use super::start;
use crate::assert_has;
use crate::caller::{Caller, assert_refused, new_key};

on_clouds!(
    only_a_pools_own_instance_enrols_and_only_once,
    [],
    Aws,
    Gcp,
    Azure
);
fn only_a_pools_own_instance_enrols_and_only_once(lab: &mut Lab, cloud: Cloud) {
    start(lab, &cloud);
    let (mut caller, key) = (Caller::on(&lab.machine(), lab), new_key());
    if cloud.provider != Provider::Aws {
        caller.aws_region = "";
    }
    let request = |prove: &dyn Fn(&str) -> Proof| {
        let challenge = caller.challenge();
        caller.answer(
            &challenge,
            &key,
            prove(&binding(&caller.pin, &challenge.nonce, key.public())),
        )
    };
    let claim = |id: &str| caller.enrol(request(&|binding| cloud.proof(id, binding)));
    let elsewhere = |last: u8| [10, 20, 99, last].into();
    let facts = cloud.provider.facts();

    let id = cloud.launch(caller.host.address, Some("prod-workers"), true);
    let stranger = cloud.launch(elsewhere(1), Some("prod-workers"), false);
    assert_refused(
        lab,
        claim(&stranger),
        &format!("is in that {}", facts.account_noun),
    );
    let loner = cloud.launch(elsewhere(2), None, true);
    assert_has(claim(&loner).unwrap_err().message(), "is in no ");
    let neighbour = cloud.launch(elsewhere(3), Some("someone-elses"), true);
    assert_has(claim(&neighbour).unwrap_err().message(), "no pool");

    let unbound = match cloud.provider {
        Provider::Aws => "STS refused the proof's signature",
        _ => "was made for another hub, challenge or key",
    };
    let other_hub: Pin = format!("sha256:{}", "1".repeat(64)).parse().unwrap();
    for (hub, bound_key, is_fresh) in [
        (other_hub, &key, true),
        (caller.pin, &new_key(), true),
        (caller.pin, &key, false),
    ] {
        let challenge = caller.challenge();
        let nonce = if is_fresh {
            challenge.nonce.clone()
        } else {
            caller.challenge().nonce
        };
        let proof = cloud.proof(&id, &binding(&hub, &nonce, bound_key.public()));
        assert_refused(
            lab,
            caller.enrol(caller.answer(&challenge, &key, proof)),
            unbound,
        );
    }

    for (forge, reason) in forgeries(&cloud, &id) {
        assert_refused(
            lab,
            caller.enrol(request(&|binding| cloud.as_proof(forge(binding)))),
            reason,
        );
    }
    assert!(lab.list("nodes list").is_empty());

    // As an agent does, since the hub may have kept a list from before the launch.
    let honest = eventually("the right one is enrolled", || {
        Some(request(&|binding| cloud.proof(&id, binding)))
            .filter(|it| caller.enrol(it.clone()).is_ok())
    });
    assert_refused(lab, caller.enrol(honest), "this is a replay");
    caller.config(caller.by_key(&key)).unwrap();

    let (second, challenge) = (new_key(), caller.challenge());
    let proof = cloud.proof(
        &id,
        &binding(&caller.pin, &challenge.nonce, second.public()),
    );
    assert_refused(
        lab,
        caller.enrol(caller.answer(&challenge, &second, proof)),
        "is already bound to another key",
    );
}

/// Makes a document for a binding.
type Forge = Box<dyn Fn(&str) -> String>;

/// Each is right in all but one thing, which the refusal names.
fn forgeries(cloud: &Cloud, id: &str) -> Vec<(Forge, &'static str)> {
    let machine = || cloud.state().machine(id).clone();
    let with_claim = |name: &'static str, value: Value| -> Forge {
        let machine = machine();
        Box::new(move |binding| {
            let mut claims = identity::claims(&machine, binding);
            claims[name] = value.clone();
            identity::sign(&claims)
        })
    };
    let by_another_key = || -> Forge {
        let machine = machine();
        Box::new(move |binding| {
            identity::sign_with(
                &identity::new_rsa_key(),
                &identity::claims(&machine, binding),
            )
        })
    };
    let by = |signer: Signer| -> Forge {
        let machine = machine();
        Box::new(move |binding| attestation::document(&machine, binding, signer))
    };
    let garbage = || -> Forge { Box::new(|_| "MIIB".repeat(100)) };

    match cloud.provider {
        Provider::Aws => Vec::new(),
        Provider::Gcp => vec![
            (with_claim("google", Value::Null), "names no instance"),
            (with_claim("exp", json!(1_000_000)), "has expired"),
            (
                with_claim("iss", json!("https://example.com")),
                "is not signed by Google",
            ),
            (by_another_key(), "is not signed by Google"),
            (garbage(), "is malformed"),
        ],
        Provider::Azure => vec![
            (by(Signer::AnotherChain), "has no valid chain"),
            (by(Signer::BehindAzures), "has no valid chain"),
            (by(Signer::Expired), "Expired"),
            (
                by(Signer::AnotherName),
                "someone other than Azure's metadata service",
            ),
            (garbage(), "is malformed"),
        ],
    }
}
