//! The role `postern-infra` and its nodes' boundary, in an IAM simulator that we did not write.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::process::Command;

use postern_lab::aws::{ACCOUNT, REGION};
use postern_lab::{DIR, Output, lab_test, sandbox};
use serde_json::{Value, json};

use crate::clusters::write;

const OWN: &str = "postern:cluster=prod postern:role=postern-infra";
const OTHER_EDGES: &str = "postern:cluster=prod postern:role=second-infra";
const GROUP: &str = "autoScalingGroup:1:autoScalingGroupName/postern.prod.workers";
const ISSUER_BUCKET: &str = "postern-111122223333-oidc-0123456789abcdef";

/// Takes a JSON list of simulations, and prints the list of their results.
const SIMULATE: &str = r#"const { runSimulation } = require("@cloud-copilot/iam-simulate")
const cases = JSON.parse(fs.readFileSync(process.argv[1]))
Promise.all(cases.map((one) => runSimulation(one, {})))
  .then((all) => console.log(JSON.stringify(all.map((one) => one.overallResult ?? one))))"#;

/// For each call that changes something, the kinds of resource that IAM is asked about, from AWS's Service
/// Authorization Reference. `+` marks the one that the call makes, and `@` one of the edge's.
const RESOURCES: &str = "
    ec2:AcceptVpcPeeringConnection vpc-peering-connection @vpc
    ec2:AssociateRouteTable route-table subnet
    ec2:AuthorizeSecurityGroupEgress security-group +security-group-rule
    ec2:AuthorizeSecurityGroupIngress security-group @security-group +security-group-rule
    ec2:CreateLaunchTemplate +launch-template
    ec2:CreateRoute route-table @route-table
    ec2:CreateRouteTable +route-table vpc
    ec2:CreateSecurityGroup +security-group vpc @vpc
    ec2:CreateSubnet +subnet vpc
    ec2:CreateTags vpc
    ec2:CreateVpc +vpc
    ec2:CreateVpcPeeringConnection +vpc-peering-connection vpc @vpc
    ec2:DeleteLaunchTemplate launch-template
    ec2:DeleteRoute route-table @route-table
    ec2:DeleteRouteTable route-table
    ec2:DeleteSecurityGroup security-group
    ec2:DeleteSubnet subnet
    ec2:DeleteVpc vpc
    ec2:DeleteVpcPeeringConnection vpc-peering-connection
    ec2:DisassociateRouteTable route-table subnet
    ec2:ModifyVpcAttribute vpc
    ec2:RevokeSecurityGroupEgress security-group
    ec2:RevokeSecurityGroupIngress security-group @security-group
    elasticloadbalancing:CreateListener loadbalancer/net/a
    elasticloadbalancing:CreateLoadBalancer +loadbalancer/net/a
    elasticloadbalancing:CreateTargetGroup +targetgroup/a
    elasticloadbalancing:DeleteListener listener/net/a/1
    elasticloadbalancing:DeleteLoadBalancer loadbalancer/net/a
    elasticloadbalancing:DeleteTargetGroup targetgroup/a
    elasticloadbalancing:DeregisterTargets targetgroup/a
    elasticloadbalancing:ModifyListenerAttributes listener/net/a/1
    elasticloadbalancing:ModifyLoadBalancerAttributes loadbalancer/net/a
    elasticloadbalancing:ModifyTargetGroupAttributes targetgroup/a
    elasticloadbalancing:RegisterTargets targetgroup/a
    elasticloadbalancing:SetSecurityGroups loadbalancer/net/a";

struct Request {
    action: String,
    /// The end of an ARN, or `*`.
    resource: String,
    context: BTreeMap<String, String>,
}

/// `tags` are the resource's, each as `KEY=VALUE`.
fn request(action: &str, resource: &str, tags: &str) -> Request {
    let request = Request {
        action: action.into(),
        resource: resource.into(),
        context: BTreeMap::new(),
    };
    request.with("aws:ResourceTag/", tags)
}

impl Request {
    fn with(mut self, prefix: &str, pairs: &str) -> Self {
        let pairs = pairs
            .split_whitespace()
            .filter_map(|pair| pair.split_once('='));
        self.context
            .extend(pairs.map(|(key, value)| (format!("{prefix}{key}"), value.into())));
        self
    }

    fn arn(&self) -> String {
        let (service, resource) = (self.action.split(':').next().unwrap(), &self.resource);
        match service {
            _ if resource == "*" => "*".into(),
            "s3" => format!("arn:aws:s3:::{resource}"),
            "iam" | "sts" => format!("arn:aws:iam::{ACCOUNT}:{resource}"),
            "ec2" if resource.starts_with("image/") || resource.starts_with("snapshot/") => {
                format!("arn:aws:ec2:{REGION}::{resource}")
            }
            _ => format!("arn:aws:{service}:{REGION}:{ACCOUNT}:{resource}"),
        }
    }
}

/// Asserts that `document`, of those that `postern infra role` prints, allows each request, or denies each.
#[track_caller]
fn assert_all(document: &str, is_allowed: bool, requests: &[Request]) {
    let arguments = format!(
        "infra role --account {ACCOUNT} --region {REGION} --hub-role arn:aws:iam::{ACCOUNT}:role/hub"
    );
    let documents: Value = Output::of(Command::new(sandbox::postern()).args(arguments.split(' ')))
        .ok()
        .parse()
        .unwrap();
    assert_policy(&documents[document], is_allowed, requests);
}

#[track_caller]
fn assert_policy(policy: &Value, is_allowed: bool, requests: &[Request]) {
    let simulation = |it: &Request| {
        json!({
            "identityPolicies": [{"name": "it", "policy": policy}],
            "serviceControlPolicies": [],
            "resourceControlPolicies": [],
            "request": {
                "principal": format!("arn:aws:iam::{ACCOUNT}:role/postern-infra"),
                "action": it.action,
                "resource": {"resource": it.arn(), "accountId": ACCOUNT},
                "contextVariables": it.context,
            },
        })
    };
    write(
        "simulations.json",
        Value::from_iter(requests.iter().map(simulation)).to_string(),
    );
    let results = Output::of(
        Command::new("iam-simulate")
            .arg(SIMULATE)
            .arg(format!("{DIR}/simulations.json")),
    )
    .ok();
    let results: Vec<Value> = serde_json::from_str(&results).unwrap();
    assert_eq!(results.len(), requests.len());
    let expected: &[&str] = if is_allowed {
        &["Allowed"]
    } else {
        &["ImplicitlyDenied", "ExplicitlyDenied"]
    };
    let wrong = requests
        .iter()
        .zip(results)
        .filter(|(_, result)| expected.iter().all(|it| result != it));
    let wrong: BTreeSet<String> = wrong
        .map(|(it, result)| {
            format!(
                "{} on {} {:?}: {result}",
                it.action, it.resource, it.context
            )
        })
        .collect();
    assert!(wrong.is_empty(), "{wrong:#?}");
}

/// Asserts that the role may make each of these calls to moto that it signed.
pub fn assert_the_role_may_make(calls: &[HashMap<String, String>]) {
    let own: Vec<_> = calls
        .iter()
        .filter(|call| call["KeyId"].starts_with("ASIA") && call["Service"] != "sts")
        .collect();
    assert!(own.len() > 200, "{}", own.len());
    let requests: Vec<_> = own.into_iter().flat_map(requests_of).collect();
    assert_all("permissions", true, &requests);
}

/// Asserts that an edge's hub has the access that the manual lists, and none to what is not opened to it.
pub fn assert_the_hubs_access(policy: &Value) {
    let own_group = "autoScalingGroup:1:autoScalingGroupName/mine";
    let on_groups = [
        "CompleteLifecycleAction",
        "RecordLifecycleActionHeartbeat",
        "TerminateInstanceInAutoScalingGroup",
    ];
    let on = |group: &str, tags: &str| {
        on_groups.map(|action| request(&format!("autoscaling:{action}"), group, tags))
    };
    let looks = ["AutoScalingGroups", "LifecycleHooks", "ScalingActivities"]
        .map(|what| request(&format!("autoscaling:Describe{what}"), "*", ""));
    let mut allowed = vec![
        request("ec2:DescribeInstances", "*", ""),
        request("sts:AssumeRole", "role/theirs", "postern:hub=postern-hub"),
    ];
    allowed.extend(
        [
            looks,
            on(GROUP, OWN),
            on(own_group, "postern:hub=postern-hub"),
        ]
        .into_iter()
        .flatten(),
    );
    assert_policy(policy, true, &allowed);
    let mut denied = vec![request("sts:AssumeRole", "role/admin", "")];
    denied.extend(
        [
            on(GROUP, OTHER_EDGES),
            on(own_group, ""),
            on(own_group, "postern:edge=postern"),
        ]
        .into_iter()
        .flatten(),
    );
    assert_policy(policy, false, &denied);
}

/// What IAM would be asked. The tags of a new resource are those that the call itself has.
fn requests_of(call: &HashMap<String, String>) -> Vec<Request> {
    let action = format!("{}:{}", call["Service"], call["Action"]);
    let keys = call
        .iter()
        .filter(|(name, _)| name.contains("Tag") && name.ends_with(".Key"));
    let tags: String = keys
        .map(|(name, key)| format!("{key}={} ", call[&name.replace(".Key", ".Value")]))
        .collect();
    let existing_or_new = |resource: &str| match call["Action"].as_str() {
        "CreateAutoScalingGroup" | "CreateInstanceProfile" | "CreateRole" => {
            request(&action, resource, "")
        }
        _ => request(&action, resource, OWN),
    };
    if call["Action"].starts_with("Describe") {
        return vec![request(&action, "*", "")];
    }
    match call["Service"].as_str() {
        "autoscaling" => {
            let name = call.get("AutoScalingGroupName").unwrap();
            let mut versions = call
                .iter()
                .filter(|(name, _)| name.contains("LaunchTemplate") && name.ends_with(".Version"));
            let is_fixed = versions.next().map(|(_, version)| {
                format!(
                    "LaunchTemplateVersionSpecified={}",
                    !version.starts_with('$')
                )
            });
            let group = existing_or_new(&format!("autoScalingGroup:1:autoScalingGroupName/{name}"));
            vec![group.with("autoscaling:", &is_fixed.unwrap_or_default())]
        }
        "iam" => {
            let kind = if call.contains_key("InstanceProfileName") {
                "instance-profile"
            } else {
                "role"
            };
            let path = call
                .get("Path")
                .map_or("/postern/clusters/", String::as_str);
            let usual = format!("arn:aws:iam::{ACCOUNT}:policy/postern-infra-nodes");
            let boundary = if call["Action"] == "CreateRole" {
                &call["PermissionsBoundary"]
            } else {
                &usual
            };
            vec![
                existing_or_new(&format!("{kind}{path}a"))
                    .with("iam:", &format!("PermissionsBoundary={boundary}")),
            ]
        }
        _ => {
            let mut rows = RESOURCES.lines().map(str::split_whitespace);
            let kinds = rows.find_map(|mut row| (row.next()? == action).then_some(row));
            let of_kind = |kind: &str| match kind.split_at(1) {
                ("+", kind) => {
                    request(&action, &format!("{kind}/1"), "").with("aws:RequestTag/", &tags)
                }
                ("@", kind) => request(&action, &format!("{kind}/1"), "postern:edge=postern"),
                _ => request(&action, &format!("{kind}/1"), OWN),
            };
            kinds
                .unwrap_or_else(|| panic!("the table lacks {action}"))
                .map(of_kind)
                .collect()
        }
    }
}

#[test]
fn the_role_cannot_reach_past_its_own_clusters() {
    lab_test(&["iam-simulate"], |_| {
        let tagged = |it: Request| it.with("aws:RequestTag/", OWN);
        let to_ec2 = |it: Request| it.with("iam:", "PassedToService=ec2.amazonaws.com");
        let boundary =
            |name: &str| format!("PermissionsBoundary=arn:aws:iam::{ACCOUNT}:policy/{name}");
        let node_role = "role/postern/clusters/a";
        assert_all(
            "permissions",
            true,
            &[
                request("autoscaling:UpdateAutoScalingGroup", GROUP, OWN),
                // A cluster that was made before resources had their role's name.
                request("ec2:CreateTags", "vpc/1", "postern:cluster=prod"),
                // A new image, and a new zone of the edge.
                request("ec2:CreateLaunchTemplateVersion", "launch-template/1", OWN),
                request("ec2:ModifyLaunchTemplate", "launch-template/1", OWN),
                request(
                    "elasticloadbalancing:SetSubnets",
                    "loadbalancer/net/a/1",
                    OWN,
                ),
                request("ec2:RunInstances", "image/ami-1", "postern:image=true"),
                request("ec2:RunInstances", "launch-template/1", OWN),
                request("ec2:RunInstances", "subnet/1", OWN),
                request("ec2:RunInstances", "network-interface/1", ""),
                request(
                    "iam:CreateOpenIDConnectProvider",
                    &format!("oidc-provider/{ISSUER_BUCKET}.s3.{REGION}.amazonaws.com"),
                    "",
                ),
                request("s3:PutBucketPolicy", ISSUER_BUCKET, ""),
                request(
                    "s3:PutObject",
                    &format!("{ISSUER_BUCKET}/.well-known/jwks.json"),
                    "",
                ),
                request("ec2:CreateRoute", "route-table/1", "postern:edge=postern"),
                tagged(request("ec2:CreateNatGateway", "natgateway/1", "")),
                request("ec2:AttachInternetGateway", "internet-gateway/1", OWN),
                tagged(request(
                    "elasticloadbalancing:CreateListener",
                    "loadbalancer/net/a/1",
                    OWN,
                )),
                to_ec2(request("iam:PassRole", node_role, OWN)),
                request("iam:CreateRole", node_role, "")
                    .with("iam:", &boundary("postern-infra-nodes")),
            ],
        );
        assert_all(
            "permissions",
            false,
            &[
                request(
                    "iam:CreateOpenIDConnectProvider",
                    "oidc-provider/evil.example",
                    "",
                ),
                request(
                    "iam:DeleteOpenIDConnectProvider",
                    "oidc-provider/token.actions.githubusercontent.com",
                    "",
                ),
                request("s3:PutBucketPolicy", "postern-111122223333-eu-west-1", ""),
                request("autoscaling:StartInstanceRefresh", GROUP, OWN),
                request("autoscaling:AttachInstances", GROUP, OWN),
                request("autoscaling:UpdateAutoScalingGroup", GROUP, OWN)
                    .with("autoscaling:", "LaunchTemplateVersionSpecified=false"),
                request("autoscaling:DeleteAutoScalingGroup", GROUP, OTHER_EDGES),
                request("ec2:RunInstances", "image/ami-1", ""),
                request("ec2:RunInstances", "snapshot/snap-1", ""),
                request("ec2:RunInstances", "subnet/1", ""),
                request(
                    "ec2:RunInstances",
                    "network-interface/1",
                    "postern:edge=postern",
                ),
                request("ec2:CreateTags", "image/ami-1", "")
                    .with("aws:RequestTag/", "postern:image=true"),
                request("ec2:CreateImage", "instance/1", OWN),
                request("ec2:ModifyInstanceAttribute", "instance/1", OWN),
                request("ec2:DeleteVpc", "vpc/1", OTHER_EDGES),
                tagged(request("ec2:CreateTags", "vpc/1", OTHER_EDGES)),
                request("ec2:CreateRoute", "route-table/1", "postern:edge=second"),
                request("ec2:RevokeSecurityGroupIngress", "security-group/1", ""),
                tagged(request(
                    "elasticloadbalancing:CreateListener",
                    "loadbalancer/net/a/1",
                    "",
                )),
                to_ec2(request("iam:PassRole", "role/admin", "")),
                to_ec2(request("iam:PassRole", node_role, OTHER_EDGES)),
                request("iam:DeleteRole", node_role, OTHER_EDGES),
                request("iam:CreateRole", node_role, ""),
                request("iam:PutRolePermissionsBoundary", node_role, OTHER_EDGES)
                    .with("iam:", &boundary("postern-infra-nodes")),
                request(
                    "s3:PutLifecycleConfiguration",
                    &format!("postern-{ACCOUNT}-{REGION}"),
                    "",
                ),
                request(
                    "s3:GetObject",
                    &format!("postern-{ACCOUNT}-{REGION}/backups/a"),
                    "",
                )
                .with("aws:", &format!("ResourceAccount={ACCOUNT}")),
            ],
        );
    });
}

#[test]
fn a_role_that_it_makes_reaches_only_its_own_clusters_volumes() {
    lab_test(&["iam-simulate"], |_| {
        let by_the_driver = "ebs.csi.aws.com/cluster=true";
        let own = format!("{by_the_driver} postern:role=postern-infra");
        assert_all(
            "node_boundary",
            true,
            &[request("ec2:DeleteVolume", "volume/1", &own)],
        );
        assert_all(
            "node_boundary",
            false,
            &[
                request("ec2:DeleteVolume", "volume/1", by_the_driver),
                request("ec2:CreateSnapshot", "volume/1", by_the_driver),
                request("ec2:AttachVolume", "instance/1", OTHER_EDGES),
                request("autoscaling:SetDesiredCapacity", GROUP, OTHER_EDGES),
            ],
        );
    });
}
