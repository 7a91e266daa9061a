mock_provider "aws" {
  mock_data "aws_availability_zones" {
    defaults = { names = ["eu-west-1b", "eu-west-1a"] }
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
