//! Pods' tokens, from a real kube-apiserver to the documents that AWS would read.

use std::fs;

use postern_lab::aws::moto::Moto;
use postern_lab::{DIR, jwt, lab_test, wait_until};
use serde_json::Value;

use crate::clusters::*;
use crate::{assert_has, infra_runs};

const ON: &str = "workloadIdentity: true\n";

#[test]
fn a_projected_token_is_verified_by_the_published_documents_and_earlier_tokens_stay_good() {
    lab_test(&[&KUBERNETES[..], &["moto_server"]].concat(), |lab| {
        lab.real_control_planes();
        lab.start_balancer();
        lab.start(&unattended());
        let _node = control_planes(lab, 1);
        wait_for_health(lab, "prod", &["kubernetes  ok", "1 of 1 nodes Ready"]);
        kubectl(lab, "create serviceaccount app").ok();
        let for_the_api = || kubectl(lab, "create token app").ok();
        let for_aws = || kubectl(lab, "create token app --audience sts.amazonaws.com").stdout;
        let (earlier, earlier_for_aws) = (for_the_api(), for_aws());
        assert_has(
            &lab.cli("infra issuer --cluster prod --output site").stderr,
            "has no `workloadIdentity: true`",
        );

        let file = format!("{}{ON}", unattended());
        let own_issuer =
            "patches: [{cluster: {apiServer: {extraArgs: {service-account-issuer: 'https://a'}}}}]";
        assert_has(
            &lab.apply(&format!("{file}{own_issuer}")).stderr,
            "take one of the two out",
        );
        lab.apply(&file).ok();
        lab.cli("infra issuer --cluster prod --output site").ok();
        wait_until("another library verifies a token", || {
            jwt::verify(&for_aws(), "site").stdout == "system:serviceaccount:default:app\n"
        });
        assert!(!jwt::verify(&earlier_for_aws, "site").succeeded());
        assert_has(
            &jwt::verify(&for_the_api(), "site").stderr,
            "InvalidAudienceError",
        );

        for (token, is_good) in [(earlier, true), (for_the_api(), true), (for_aws(), false)] {
            let review = serde_json::json!({"apiVersion": "authentication.k8s.io/v1", "kind": "TokenReview", "spec": {"token": token}});
            write("review.json", review.to_string());
            let verdict = kubectl(
                lab,
                "create -f review.json -o jsonpath={.status.authenticated}",
            )
            .ok();
            assert_eq!(verdict == "true", is_good);
        }
    });
}

#[test]
#[ignore = "slow: ./dev test --all"]
fn the_module_publishes_the_keys_registers_the_issuer_and_takes_both_away() {
    lab_test(
        &[&infra_runs::PROGRAMS[..], &["terraform-provider-aws"]].concat(),
        |lab| {
            let moto = Moto::start();
            lab.start_hub_with(|command| _ = moto.direct(command));
            let image = moto.talos_image();
            let file = infra_runs::with_nat().replace("ami-0123456789abcdef0", &image);
            lab.apply(&format!("{file}{ON}")).ok();
            lab.cli("infra apply prod --yes").ok();
            lab.cli("infra issuer --cluster prod --output site").ok();

            let outputs = lab.json("clusters show prod")["infra"]["outputs"].take();
            let output = |name: &str| outputs[name].as_str().unwrap();
            let host = output("oidc_issuer").trim_start_matches("https://");
            let bucket = host.split('.').next().unwrap();
            // moto takes an anonymous call for these paths to be for Cognito. So the files and the policy are read apart.
            for name in ["jwks.json", "openid-configuration"] {
                moto.aws(&format!(
                    "s3 cp s3://{bucket}/.well-known/{name} {DIR}/published"
                ));
                let [published, ours] = ["published".into(), format!("site/.well-known/{name}")]
                    .map(|path: String| fs::read_to_string(format!("{DIR}/{path}")).unwrap());
                assert_eq!(published, ours);
            }
            let policy = moto.aws(&format!(
                "s3api get-bucket-policy --bucket {bucket} --query Policy"
            ));
            let policy: Value = policy.as_str().unwrap().parse().unwrap();
            let files = ["jwks.json", "openid-configuration"]
                .map(|name| format!("arn:aws:s3:::{bucket}/.well-known/{name}"));
            let is_public_read = |it: &Value| {
                it["Effect"] == "Allow"
                    && it["Principal"] == "*"
                    && it["Action"] == "s3:GetObject"
                    && it["Resource"] == serde_json::json!(files)
            };
            assert!(
                policy["Statement"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .any(is_public_read),
                "{policy}"
            );

            let provider = moto.aws(&format!(
                "iam get-open-id-connect-provider --open-id-connect-provider-arn {}",
                output("oidc_provider_arn")
            ));
            assert_eq!(
                (&provider["Url"], &provider["ClientIDList"][0]),
                (&Value::from(host), &"sts.amazonaws.com".into())
            );
            for (role, account) in [
                ("ebs_driver_role_arn", "ebs-csi-controller-sa"),
                ("autoscaler_role_arn", "cluster-autoscaler"),
            ] {
                let role = moto.aws(&format!(
                    "iam get-role --role-name {}",
                    output(role).rsplit('/').next().unwrap()
                ));
                let trust = &role["Role"]["AssumeRolePolicyDocument"]["Statement"][0];
                assert_eq!(trust["Principal"]["Federated"], output("oidc_provider_arn"));
                assert_eq!(
                    trust["Condition"]["StringEquals"][format!("{host}:sub")],
                    format!("system:serviceaccount:kube-system:{account}")
                );
            }

            write("planted.json", "{}");
            moto.aws(&format!(
                "s3 cp {DIR}/planted.json s3://{bucket}/.well-known/jwks.json"
            ));
            assert_has(
                &lab.cli("infra drift prod").stdout,
                r#"aws_s3_object.issuer["jwks.json"]"#,
            );

            lab.apply(&file).ok();
            lab.cli("infra apply prod --yes").ok();
            assert_eq!(
                moto.aws("iam list-open-id-connect-providers")["OpenIDConnectProviderList"],
                serde_json::json!([])
            );
            assert!(!moto.aws("s3api list-buckets").to_string().contains(bucket));
        },
    );
}
