//! Who gets no config and no tunnel, and what the operator reads about it.

use postern_lab::aws::Launch;
use postern_lab::lab_test;
use postern_lab::talos::TalosNode;
use postern_proto::enrolment::{EnrolmentKey, binding};
use postern_proto::v1::gateway_service_client::GatewayServiceClient;

use postern_proto::v1::operator_service_client::OperatorServiceClient;
use postern_proto::v1::*;
use postern_proto::{Bearer, Pin};
use tonic::Code;

use crate::caller::{Caller, assert_refused, new_key};
use crate::{AWS, HOSTS, assert_downloads, assert_has, worker};

fn enrolment_key_of(node: &TalosNode) -> EnrolmentKey {
    EnrolmentKey::from_seed(
        &postern_os::StateDir::parse_key(
            &std::fs::read(node.host.path("run/postern/enrolment.key")).unwrap(),
        )
        .unwrap(),
    )
}

fn credential_of(node: &TalosNode) -> String {
    node.status()
        .config
        .as_ref()
        .unwrap()
        .agent_variable("POSTERN_CREDENTIAL")
        .unwrap()
        .into()
}

fn by_credential(credential: &str) -> Option<Identity> {
    Some(Identity {
        kind: Some(identity::Kind::Credential(credential.into())),
    })
}

#[track_caller]
fn assert_has_nothing(node: &TalosNode) {
    assert!(node.status().config.is_none());
    let addresses = node.host.sh("ip -4 -brief address").ok();
    assert!(
        !addresses.contains("198.18."),
        "it has an address in the tunnel: {addresses}"
    );
}

#[test]
fn another_account_an_unknown_group_and_a_role_named_like_an_instance_are_refused() {
    lab_test(&[], |lab| {
        lab.start(AWS);
        let honest = Launch::group("prod-workers");
        for (launch, reason) in [
            (
                Launch {
                    account: "999988887777",
                    ..honest.clone()
                },
                "is in account 999988887777, and no cluster",
            ),
            (
                Launch::group("someone-elses"),
                "is in the group \"someone-elses\", which no pool names",
            ),
            (
                Launch {
                    group: None,
                    ..honest.clone()
                },
                "is in no Auto Scaling group",
            ),
            (
                Launch {
                    role: "ec2-instance",
                    ..honest
                },
                "which is not an instance's own identity",
            ),
        ] {
            let node = lab.scale_up("prod", "workers", &launch, 1).remove(0);
            node.wait_for_console(reason);
            lab.wait_for_refusal(reason);
            assert_has_nothing(&node);
        }
        assert!(lab.list("nodes list").is_empty());
    });
}

#[test]
fn a_proof_is_good_once_for_one_hub_and_one_key() {
    lab_test(&[], |lab| {
        lab.start(AWS);
        let caller = Caller::on(&lab.machine(), lab);
        let (id, key) = (
            lab.aws
                .launch(caller.host.address, &Launch::group("prod-workers")),
            new_key(),
        );
        let (other_hub, bad_signature): (Pin, _) = (
            format!("sha256:{}", "1".repeat(64)).parse().unwrap(),
            "STS refused the proof's signature",
        );

        let for_another_hub =
            caller.request(&id, &key, |nonce| binding(&other_hub, nonce, key.public()));
        assert_refused(lab, caller.enrol(for_another_hub), bad_signature);
        let for_another_key = caller.request(&id, &key, |nonce| {
            binding(&caller.pin, nonce, new_key().public())
        });
        assert_refused(lab, caller.enrol(for_another_key), bad_signature);
        let under_a_new_challenge = EnrolRequest {
            proof: caller.honest_request(&id, &key).proof,
            ..caller.honest_request(&id, &key)
        };
        assert_refused(lab, caller.enrol(under_a_new_challenge), bad_signature);
        assert_eq!(lab.list("nodes list --refused")[0]["count"], 3);
        let mut without_the_private_key = caller.honest_request(&id, &key);
        without_the_private_key.key.as_mut().unwrap().signature[0] ^= 1;
        assert_refused(
            lab,
            caller.enrol(without_the_private_key),
            "the key's signature was not made for this hub and this key",
        );
        assert!(lab.list("nodes list").is_empty());

        let honest = caller.honest_request(&id, &key);
        let node_id = caller.enrol(honest.clone()).unwrap().node_id;
        assert_refused(lab, caller.enrol(honest), "this is a replay");
        assert_eq!(
            caller
                .enrol(caller.honest_request(&id, &key))
                .unwrap()
                .node_id,
            node_id,
            "the same key may retry"
        );
        let identity = caller.by_key(&key);
        caller.config(identity.clone()).unwrap();
        assert_has(
            caller.config(identity).unwrap_err().message(),
            "this is a replay",
        );
    });
}

#[test]
fn a_second_key_for_a_bound_instance_is_refused_and_raises_an_alert() {
    lab_test(&[], |lab| {
        lab.start(AWS);
        let node = worker(lab);
        // As a pod on the host's network could.
        let (pod, key) = (Caller::on(&node.host, lab), new_key());
        assert_refused(
            lab,
            pod.enrol(pod.honest_request(&node.id, &key)),
            "is already bound to another key",
        );
        assert_eq!(
            pod.config(pod.by_key(&key)).unwrap_err().code(),
            Code::NotFound
        );
        assert_eq!(
            pod.attend(pod.by_key(&key)).unwrap_err().code(),
            Code::NotFound
        );
        assert_has(&lab.cli("nodes list").ok(), "configured (ALERT)");
        assert_has(
            &lab.cli(&format!("nodes show {}", node.id)).ok(),
            "a second key",
        );
        assert_downloads(&node.host, 1000);

        lab.cli(&format!("nodes forget {} --yes", node.id)).ok();
        pod.enrol(pod.honest_request(&node.id, &key)).unwrap();
        assert_refused(
            lab,
            pod.config(pod.by_key(&key)),
            "it is pending (it was forgotten, and has enrolled again)",
        );
    });
}

#[test]
fn a_late_instance_and_one_at_a_strange_address_wait_even_in_a_pool_that_approves_by_itself() {
    lab_test(&[], |lab| {
        lab.start(AWS);
        let late = lab
            .scale_up(
                "prod",
                "workers",
                &Launch {
                    seconds_ago: 16 * 60,
                    ..Launch::group("prod-workers")
                },
                1,
            )
            .remove(0);
        lab.wait_for_node(&late.id, "pending");
        let (thief, id) = (
            Caller::on(&lab.machine(), lab),
            lab.aws
                .launch([10, 20, 99, 99].into(), &Launch::group("prod-workers")),
        );
        thief.enrol(thief.honest_request(&id, &new_key())).unwrap();

        let pending = lab.cli("nodes list --pending").ok();
        assert_has(&pending, "first seen 16 minutes after its launch");
        assert_has(&pending, "and its own address is 10.20.99.99");
        assert_has_nothing(&late);
    });
}

#[test]
fn an_instance_that_joined_by_a_token_cannot_get_a_second_config_by_its_aws_identity() {
    lab_test(&[], |lab| {
        lab.start(AWS);
        let (host, pool) = (lab.machine(), "--cluster prod --pool workers");
        let id = lab.aws.launch(host.address, &Launch::group("prod-workers"));
        let node = TalosNode::boot(
            &id,
            host,
            &lab.cli(&format!("user-data {pool} --token {}", lab.token(pool)))
                .ok(),
        );
        node.wait_until_healthy();
        let (pod, key) = (Caller::on(&node.host, lab), new_key());
        pod.enrol(pod.honest_request(&id, &key)).unwrap();
        assert_refused(
            lab,
            pod.config(pod.by_key(&key)),
            "joined by a token from the same address",
        );
    });
}

#[test]
fn a_second_machine_with_the_same_user_data_is_told_why_it_gets_nothing() {
    lab_test(&[], |lab| {
        lab.start(&AWS.replace("    asg: prod-workers\n", ""));
        let pool = "--cluster prod --pool workers";
        let user_data = lab
            .cli(&format!("user-data {pool} --token {}", lab.token(pool)))
            .ok();
        let first = TalosNode::boot("", lab.machine(), &user_data);
        first.wait_until_healthy();
        let second = TalosNode::boot("", lab.machine(), &user_data);
        second.wait_for_console("is used");
        lab.wait_for_refusal("is used");
        assert_has_nothing(&second);
        assert_eq!(lab.list("nodes list").len(), 1);
    });
}

#[test]
fn a_pending_or_rejected_node_gets_no_config_and_no_tunnel() {
    lab_test(&[], |lab| {
        lab.start(AWS);
        let node = lab
            .scale_up("prod", "control", &Launch::group("prod-control"), 1)
            .remove(0);
        assert!(lab.wait_for_node(&node.id, "pending")["tunnel_address"].is_null());
        let (caller, key) = (Caller::on(&node.host, lab), enrolment_key_of(&node));
        assert_refused(
            lab,
            caller.config(caller.by_key(&key)),
            "it is pending (pool control is approved by hand)",
        );

        lab.cli(&format!("nodes reject {} --reason not-ours", node.id))
            .ok();
        node.wait_for_console("is rejected, and has no tunnel (rejected by admin: not-ours)");
        assert_refused(
            lab,
            caller.config(caller.by_key(&key)),
            "it is rejected (rejected by admin: not-ours)",
        );
        assert_has(
            &lab.cli(&format!("nodes approve {}", node.id)).stderr,
            "is rejected; `postern nodes forget`",
        );
        assert_has_nothing(&node);
    });
}

#[test]
fn a_credential_brings_back_the_tunnel_from_the_nodes_own_address_and_nothing_else() {
    lab_test(&[], |lab| {
        lab.start(AWS);
        let node = lab
            .scale_up("prod", "control", &Launch::group("prod-control"), 1)
            .remove(0);
        lab.wait_for_node(&node.id, "pending");
        let (own, key, elsewhere) = (
            Caller::on(&node.host, lab),
            enrolment_key_of(&node),
            Caller::on(&lab.machine(), lab),
        );
        lab.cli(&format!("nodes approve {}", node.id)).ok();
        lab.wait_for_node(&node.id, "configured");
        let credential = credential_of(&node);

        assert_refused(
            lab,
            own.config(by_credential(&credential)),
            "brings back its tunnel, and never a config",
        );
        assert_refused(
            lab,
            own.config(own.by_key(&key)),
            "is configured, so its enrolment key is no longer good",
        );
        assert_refused(
            lab,
            elsewhere.attend(by_credential(&credential)),
            "may call only from",
        );
        let forged = format!("{}AAAA", &credential[..credential.len() - 4]);
        assert_refused(
            lab,
            own.attend(by_credential(&forged)),
            "the credential is no node's",
        );

        let bearer = || Bearer(credential.as_str().into());
        for port in [7443, 8443] {
            let export = async |hub| {
                OperatorServiceClient::with_interceptor(hub, bearer())
                    .export_secrets(ClusterName {
                        name: "prod".into(),
                    })
                    .await
            };
            assert_refused(
                lab,
                own.call(port, export),
                "a node's credential cannot call an operator's methods",
            );
        }
        let sync = async |hub| {
            GatewayServiceClient::with_interceptor(hub, bearer())
                .sync(tokio_stream::empty())
                .await
        };
        assert_refused(
            lab,
            own.call(7443, sync),
            "a node's credential cannot call a gateway's methods",
        );
        let register = RegisterRequest {
            token: lab.token("--cluster prod --pool workers"),
            credential: "postern_gateway_x".into(),
        };
        assert_refused(
            lab,
            own.call(7443, async |hub| {
                GatewayServiceClient::new(hub).register(register).await
            }),
            "is for a node, not a gateway",
        );
        let guess = async |hub| {
            OperatorServiceClient::with_interceptor(hub, Bearer("postern_user_x".into()))
                .list_tokens(ListTokensRequest {})
                .await
        };
        assert_refused(
            lab,
            own.call(8443, guess),
            "does not know this user's token",
        );
        assert_eq!(lab.list("gateways list").len(), 1);
    });
}

#[test]
fn an_agent_refuses_a_hub_with_the_wrong_pin_and_keeps_its_token() {
    lab_test(&[], |lab| {
        lab.start(HOSTS);
        let (host, wrong) = (lab.machine(), format!("sha256:{}", "ab".repeat(32)));
        let agent = host.start(
            "agent",
            lab.agent_command(&host, "site", "hosts", &[])
                .env("POSTERN_HUB_PIN", &wrong),
        );
        agent.wait_for_log(&format!("does not have the pin {wrong}"));
        assert!(lab.list("nodes list").is_empty());
        assert!(
            lab.list("tokens list")
                .iter()
                .any(|token| token["kind"] == "node" && token["used"] == 0)
        );
    });
}

#[test]
fn no_secret_is_in_the_store_or_a_log_and_a_claim_cannot_drive_a_terminal() {
    lab_test(&[], |lab| {
        lab.start(&format!(
            "{AWS}patches: {{machine: {{env: {{PASSWORD: in-a-patch}}}}}}"
        ));
        let node = worker(lab);
        let (caller, token) = (
            Caller::on(&lab.machine(), lab),
            lab.token("--cluster prod --pool control"),
        );
        let key = Some(new_key().prove(&caller.pin, &caller.challenge().nonce));
        let id = caller
            .enrol(EnrolRequest {
                key,
                proof: Some(enrol_request::Proof::Token(token.clone())),
                hostname: "a\x1b[2J\nb".into(),
            })
            .unwrap()
            .node_id;
        assert_has(&lab.cli(&format!("nodes show {id}")).ok(), r"a\u{1b}[2J\nb");

        let yaml = lab.cli("clusters export-secrets prod").ok()
            + &std::fs::read_to_string(lab.hub_host.path("data/admin.yaml")).unwrap();
        let values = yaml
            .lines()
            .filter_map(|line| line.trim().split_once(": "))
            .filter(|(key, _)| !["hub", "pin"].contains(key));
        let secrets: Vec<String> = values
            .map(|(_, value)| value.trim_matches('"').into())
            .chain([token, credential_of(&node), "in-a-patch".into()])
            .collect();
        assert_eq!(secrets.len(), 18);
        let patterns = secrets
            .iter()
            .flat_map(|secret| [secret.clone(), hex::encode(secret)])
            .collect::<Vec<_>>()
            .join("\n");
        std::fs::write(caller.host.path("patterns"), patterns).unwrap();
        let found = caller
            .host
            .sh("grep -rlaFf patterns ../hub ../gateway ../*/*.log")
            .ok();
        assert_eq!(found.trim(), "../hub/data/admin.yaml");
        assert_eq!(
            lab.hub_host.sh("find data ../gateway/data -perm /077").ok(),
            ""
        );
    });
}
