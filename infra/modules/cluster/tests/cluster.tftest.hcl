mock_provider "aws" {
  mock_data "aws_region" {
    defaults = { region = "eu-west-1" }
  }
  mock_resource "aws_iam_instance_profile" {
    defaults = { arn = "arn:aws:iam::111122223333:instance-profile/node" }
  }
  mock_resource "aws_lb" {
    defaults = { arn = "arn:aws:elasticloadbalancing:eu-west-1:111122223333:loadbalancer/net/a/1" }
  }
  mock_resource "aws_lb_target_group" {
    defaults = { arn = "arn:aws:elasticloadbalancing:eu-west-1:111122223333:targetgroup/a/1" }
  }
  mock_resource "aws_launch_template" {
    defaults = { id = "lt-1", latest_version = 1 }
  }
  mock_resource "aws_internet_gateway" {
    defaults = { id = "igw-1" }
  }
  mock_resource "aws_nat_gateway" {
    defaults = { id = "nat-1" }
  }
  mock_resource "aws_vpc_peering_connection" {
    defaults = { id = "pcx-1" }
  }
}

variables {
  name      = "prod"
  zones     = ["eu-west-1a", "eu-west-1c"]
  image     = "ami-1"
  user_data = "kind: ExtensionServiceConfig"
  edge = {
    vpc_id                    = "vpc-1"
    range                     = "10.10.0.0/24"
    route_table_id            = "rtb-1"
    subnet_ids                = ["subnet-1"]
    hub_addresses             = ["10.10.0.10"]
    hub_security_group_id     = "sg-1"
    gateway_addresses         = ["10.10.0.11"]
    gateway_security_group_id = "sg-2"
  }
}

run "the_tunnel_is_the_only_way_out" {
  command = plan
  variables {
    direct  = ["10.50.0.0/24"]
    routes  = { "10.50.0.0/24" = "tgw-1" }
    ingress = { 443 = 30443 }
    control = { instance_types = ["m6i.large", "m6a.large"] }
    workers = { batch = { min = 0, max = 9, spot = true } }
  }
  assert {
    condition     = length(aws_internet_gateway.this) + length(aws_nat_gateway.this) == 0 && !aws_vpc.this.enable_dns_support
    error_message = "There is a way around the gateway."
  }
  assert {
    condition = toset(flatten([for rule in aws_security_group.nodes.egress : formatlist("%s ${rule.protocol} ${rule.to_port}", rule.cidr_blocks)])) == toset([
      "10.20.0.0/16 -1 0", "10.50.0.0/24 -1 0", "10.10.0.10/32 tcp 7443", "10.10.0.11/32 udp 51820",
    ])
    error_message = "Nodes may reach more or less than they should."
  }
  assert {
    condition     = toset([for route in aws_route_table.nodes["eu-west-1a"].route : route.cidr_block]) == toset(["10.10.0.0/24", "10.50.0.0/24"])
    error_message = "There are other routes than to the edge and the direct range."
  }
  assert {
    condition     = output.endpoint_addresses == ["10.20.0.10", "10.20.64.10"]
    error_message = "A zone's subnet does not follow from its letter."
  }
  assert {
    condition     = toset(values(aws_lb_target_group_attachment.ingress)[*].target_id) == toset(output.endpoint_addresses) && aws_lb_listener.endpoint["30443"].port == 30443
    error_message = "Ingress does not lead through the internal balancer."
  }
  assert {
    condition = { for pool, group in aws_autoscaling_group.pool : pool => [
      group.protect_from_scale_in, group.mixed_instances_policy[0].instances_distribution[0].on_demand_percentage_above_base_capacity
    ] } == { batch = [false, 0], control = [true, 100] }
    error_message = "Control planes must be protected and on demand, and these workers neither."
  }
}

run "nodes_reach_every_hub_and_gateway" {
  command = plan
  variables {
    ingress = { 443 = 30443 }
    edge = {
      vpc_id                    = "vpc-1"
      range                     = "10.10.0.0/24"
      route_table_id            = "rtb-1"
      subnet_ids                = ["subnet-1", "subnet-2"]
      hub_addresses             = ["10.10.0.10", "10.10.0.74"]
      hub_security_group_id     = "sg-1"
      gateway_addresses         = ["10.10.0.11", "10.10.0.75"]
      gateway_security_group_id = "sg-2"
    }
  }
  assert {
    condition = toset(flatten([for rule in aws_security_group.nodes.egress : formatlist("%s ${rule.protocol} ${rule.to_port}", rule.cidr_blocks)])) == toset([
      "10.20.0.0/16 -1 0", "10.10.0.10/32 tcp 7443", "10.10.0.74/32 tcp 7443", "10.10.0.11/32 udp 51820", "10.10.0.75/32 udp 51820",
    ])
    error_message = "Nodes may reach more or less than they should."
  }
  assert {
    condition     = aws_lb.ingress[0].subnets == toset(var.edge.subnet_ids)
    error_message = "Ingress is not in each of the edge's zones."
  }
}

run "nat_has_a_gateway_in_each_zone" {
  command = plan
  variables {
    egress = "nat"
  }
  assert {
    condition     = length(aws_nat_gateway.this) == 2 && aws_vpc.this.enable_dns_support && !aws_subnet.nodes["eu-west-1a"].map_public_ip_on_launch
    error_message = "Nodes are not private behind a NAT gateway."
  }
  assert {
    condition     = one([for route in aws_route_table.nodes["eu-west-1a"].route : route.nat_gateway_id if route.cidr_block == "0.0.0.0/0"]) == "nat-1"
    error_message = "The default route does not lead to the NAT gateway."
  }
  assert {
    condition     = keys(aws_vpc_security_group_ingress_rule.edge) == ["hub"]
    error_message = "Only the hub is needed."
  }
}

run "public_needs_no_edge" {
  command = plan
  variables {
    egress = "public"
    edge   = null
  }
  assert {
    condition     = length(aws_nat_gateway.this) + length(aws_vpc_peering_connection.edge) == 0 && aws_subnet.nodes["eu-west-1a"].map_public_ip_on_launch
    error_message = "Nodes do not have public addresses of their own."
  }
  assert {
    condition     = one(aws_route_table.nodes["eu-west-1a"].route).gateway_id == "igw-1"
    error_message = "The default route does not lead to the internet gateway."
  }
}

run "mistakes_are_refused" {
  command = plan
  variables {
    range   = "10.10.0.0/16"
    control = { size = 2 }
    zones   = ["eu-west-1"]
  }
  expect_failures = [var.range, var.control, var.zones]
}
