mock_provider "aws" {
  mock_data "aws_availability_zones" {
    defaults = { names = ["eu-west-1b", "eu-west-1a", "eu-west-1c", "eu-west-1d", "eu-west-1e", "eu-west-1f", "eu-west-1g"] }
  }
  mock_data "aws_region" {
    defaults = { region = "eu-west-1" }
  }
  mock_data "aws_caller_identity" {
    defaults = { account_id = "111122223333" }
  }
  mock_resource "aws_iam_instance_profile" {
    defaults = { arn = "arn:aws:iam::111122223333:instance-profile/a" }
  }
  mock_resource "aws_iam_policy" {
    defaults = { arn = "arn:aws:iam::111122223333:policy/a" }
  }
  mock_resource "aws_launch_template" {
    defaults = { id = "lt-1", latest_version = 1 }
  }
}

variables {
  operators = ["203.0.113.7/32"]
  programs = {
    postern = { url = "s3://bucket/postern", sha256 = "1111111111111111111111111111111111111111111111111111111111111111" }
    tofu    = { url = "s3://bucket/tofu", sha256 = "2222222222222222222222222222222222222222222222222222222222222222" }
  }
}

run "the_gateway_gets_nothing_of_the_hubs" {
  command = plan
  variables {
    arch = "arm64"
  }
  assert {
    condition     = !strcontains(aws_iam_role_policy.this["gateway"].policy, "PutSecretValue") && !strcontains(local.user_data.gateway, "KEY_SECRET=")
    error_message = "The gateway can get at the hub's secrets."
  }
  assert {
    condition     = [for rule in aws_vpc_security_group_ingress_rule.operators : "${rule.cidr_ipv4} ${rule.to_port}"] == ["203.0.113.7/32 8443"]
    error_message = "The operator's port is open to others."
  }
  assert {
    condition     = alltrue([for volume in aws_ebs_volume.data : volume.encrypted && volume.availability_zone == "eu-west-1a"])
    error_message = "A volume is in the clear, or not in the first zone."
  }
  assert {
    condition     = aws_launch_template.this["hub"].instance_type == "t4g.medium" && length(local.user_data.hub) < 16384
    error_message = "The hub could not boot."
  }
  assert {
    condition     = aws_iam_role.infra.permissions_boundary == aws_iam_policy.infra.arn && length(jsonencode(jsondecode(local.documents.infra))) < 6144
    error_message = "OpenTofu's role has no boundary that IAM would take."
  }
}

run "each_zone_has_a_gateway_and_one_has_the_hub" {
  command = plan
  variables {
    zones = ["eu-west-1d", "eu-west-1b"]
  }
  assert {
    condition = { for key, group in aws_autoscaling_group.this : key => [one(group.availability_zones), aws_ebs_volume.data[key].availability_zone] } == {
      hub = ["eu-west-1b", "eu-west-1b"], gateway = ["eu-west-1b", "eu-west-1b"], gateway-d = ["eu-west-1d", "eu-west-1d"]
    }
    error_message = "An instance or its volume is missing, or in the wrong zone."
  }
  assert {
    condition     = join(" ", concat(output.edge.hub_addresses, output.edge.gateway_addresses)) == "10.10.0.10 10.10.0.11 10.10.0.139"
    error_message = "An address does not follow from its zone's letter."
  }
  assert {
    condition     = length(output.egress_addresses) == 2 && length(output.edge.subnet_ids) == 2 && strcontains(local.user_data.gateway-d, "POSTERN_ZONE=eu-west-1d\n")
    error_message = "The second zone is not made known."
  }
  assert {
    condition = [
      for rule in concat(values(aws_vpc_security_group_ingress_rule.grants), values(aws_vpc_security_group_ingress_rule.hub)) : "${rule.cidr_ipv4} ${rule.ip_protocol} ${rule.to_port}"
    ] == ["10.10.0.11/32 tcp 51820", "10.10.0.139/32 tcp 51820", "10.10.0.11/32 tcp 7443", "10.10.0.139/32 tcp 7443"]
    error_message = "Gateways do not reach just each other and the hub."
  }
  assert {
    condition     = length(aws_vpc_security_group_egress_rule.database) + length(aws_vpc_security_group_egress_rule.other_hubs) == 0
    error_message = "A lone hub may reach more than it needs."
  }
  assert {
    condition     = !strcontains(local.user_data.gateway, "10.10.0.139")
    error_message = "A new zone would replace the first gateway."
  }
}

run "with_a_database_each_zone_has_a_hub" {
  command = plan
  variables {
    zone            = "eu-west-1c"
    zones           = ["eu-west-1a", "eu-west-1b", "eu-west-1d", "eu-west-1e", "eu-west-1f", "eu-west-1g"]
    database_secret = "arn:aws:secretsmanager:eu-west-1:111122223333:secret:database-AbCdEf"
    database_port   = 6432
  }
  assert {
    condition     = length(distinct(output.edge.hub_addresses)) == 7 && length(output.hub_addresses) == 7 && output.edge.hub_addresses[0] == "10.10.0.10"
    error_message = "A zone has no hub of its own."
  }
  assert {
    condition     = [for key, text in local.user_data : key if strcontains(text, "IS_FIRST_HUB=true")] == ["hub"]
    error_message = "Just one hub may fill the database."
  }
  assert {
    condition     = strcontains(local.user_data.gateway-g, "POSTERN_HUB=${join(":7443,", output.edge.hub_addresses)}:7443\n")
    error_message = "A gateway does not know every hub."
  }
  assert {
    condition = alltrue([for key in keys(local.hubs) : alltrue([
      for rules in [aws_vpc_security_group_ingress_rule.hub, aws_vpc_security_group_egress_rule.other_hubs] :
      "${rules[key].cidr_ipv4} ${rules[key].to_port}" == "${one(aws_network_interface.this[key].private_ips)}/32 7443"
    ])]) && one(aws_vpc_security_group_egress_rule.database).to_port == 6432
    error_message = "Hubs do not reach each other and the database."
  }
  assert {
    condition = [
      for text in [aws_iam_role_policy.this["hub"].policy, aws_iam_role_policy.this["gateway"].policy, local.user_data.gateway] : strcontains(text, var.database_secret)
    ] == [true, false, false]
    error_message = "The database's secret is not the hubs' alone."
  }
  assert {
    condition     = strcontains(aws_iam_role_policy.this["hub"].policy, "postern-hub-g") && !strcontains(aws_iam_role_policy.this["gateway"].policy, "postern-hub")
    error_message = "A role does not attach volumes to just its own instances."
  }
  assert {
    # A real ARN or id is longer than the mock's.
    condition     = length(local.user_data.hub-g) < 15000
    error_message = "The user-data is too long for EC2."
  }
}

run "a_url_is_not_taken_for_its_secret" {
  command = plan
  variables {
    database_secret = "postgres://postern:hunter2@db.example.com/postern"
    zones           = ["a"]
  }
  expect_failures = [var.database_secret, var.zones]
}

run "a_zone_of_another_region_is_refused" {
  command = plan
  variables {
    zones = ["eu-west-1a", "us-east-1b"]
  }
  expect_failures = [aws_subnet.this]
}

run "mistakes_are_refused" {
  command = plan
  variables {
    operators = ["everyone"]
    name      = "$(reboot)"
    programs = {
      postern = { url = "s3://bucket/a; reboot", sha256 = "1111111111111111111111111111111111111111111111111111111111111111" }
      tofu    = { url = "s3://bucket/tofu", sha256 = "2222222222222222222222222222222222222222222222222222222222222222" }
    }
  }
  expect_failures = [var.operators, var.name, var.programs]
}
