# The cluster's endpoint. It also takes ingress on to the workers.

locals {
  # With discovery off, a worker gets its Talos certificate through the endpoint too.
  control_ports      = toset(["6443", "50001"])
  node_ports         = toset([for port in values(var.ingress) : tostring(port)])
  balanced_ports     = setunion(local.control_ports, local.node_ports)
  endpoint_addresses = { for zone, subnet in local.subnets : zone => cidrhost(subnet, 10) }
}

resource "terraform_data" "endpoint_addresses" {
  triggers_replace = local.endpoint_addresses
}

resource "aws_lb" "endpoint" {
  name_prefix                      = "api-"
  internal                         = true
  load_balancer_type               = "network"
  enable_cross_zone_load_balancing = true
  security_groups                  = [aws_security_group.balancer.id]
  tags                             = merge(local.tags, { Name = local.title })

  dynamic "subnet_mapping" {
    for_each = local.endpoint_addresses
    content {
      subnet_id            = aws_subnet.nodes[subnet_mapping.key].id
      private_ipv4_address = subnet_mapping.value
    }
  }

  # Other zones make a new balancer, which lets go of a subnet before that is deleted. moto does not show the addresses.
  lifecycle {
    ignore_changes       = [subnet_mapping]
    replace_triggered_by = [terraform_data.endpoint_addresses]
  }
}

resource "aws_lb_target_group" "nodes" {
  for_each             = local.balanced_ports
  name_prefix          = "${each.key}-"
  vpc_id               = aws_vpc.this.id
  protocol             = "TCP"
  port                 = each.key
  deregistration_delay = 30
  # Or a node that is sent to itself would time out.
  preserve_client_ip = false
  tags               = merge(local.tags, { Name = "${local.title} ${each.key}" })

  health_check {
    protocol            = "TCP"
    interval            = 10
    healthy_threshold   = 2
    unhealthy_threshold = 2
  }
}

resource "aws_lb_listener" "endpoint" {
  for_each          = local.balanced_ports
  load_balancer_arn = aws_lb.endpoint.arn
  protocol          = "TCP"
  port              = each.key
  tags              = local.tags

  default_action {
    type             = "forward"
    target_group_arn = aws_lb_target_group.nodes[each.key].arn
  }
}
