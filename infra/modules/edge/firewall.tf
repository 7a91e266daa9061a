# One security group for all hubs and one for all gateways, so that a cluster's rules hold for those that come later.

resource "aws_security_group" "this" {
  for_each    = local.roles
  name        = "${var.name}-${each.key}"
  description = "The ${each.key}"
  vpc_id      = aws_vpc.this.id
  tags        = local.tags
}

resource "aws_vpc_security_group_ingress_rule" "operators" {
  for_each          = var.operators
  security_group_id = aws_security_group.this["hub"].id
  cidr_ipv4         = each.key
  ip_protocol       = "tcp"
  from_port         = 8443
  to_port           = 8443
}

resource "aws_vpc_security_group_ingress_rule" "hub" {
  for_each          = local.has_database ? local.machines : local.gateways
  security_group_id = aws_security_group.this["hub"].id
  cidr_ipv4         = "${each.value.address}/32"
  ip_protocol       = "tcp"
  from_port         = 7443
  to_port           = 7443
}

moved {
  from = aws_vpc_security_group_ingress_rule.gateway
  to   = aws_vpc_security_group_ingress_rule.hub["gateway"]
}

# Gateways send each other their grants.
resource "aws_vpc_security_group_ingress_rule" "grants" {
  for_each          = length(local.gateways) > 1 ? local.gateways : {}
  security_group_id = aws_security_group.this["gateway"].id
  cidr_ipv4         = "${each.value.address}/32"
  ip_protocol       = "tcp"
  from_port         = 51820
  to_port           = 51820
}

resource "aws_vpc_security_group_egress_rule" "other_hubs" {
  for_each          = local.has_database ? local.hubs : {}
  security_group_id = aws_security_group.this["hub"].id
  cidr_ipv4         = "${each.value.address}/32"
  ip_protocol       = "tcp"
  from_port         = 7443
  to_port           = 7443
}

# Only the secret says where the database is. Port 443 has its rule, and AWS refuses a second.
resource "aws_vpc_security_group_egress_rule" "database" {
  count             = local.has_database && var.database_port != 443 ? 1 : 0
  security_group_id = aws_security_group.this["hub"].id
  cidr_ipv4         = "0.0.0.0/0"
  ip_protocol       = "tcp"
  from_port         = var.database_port
  to_port           = var.database_port
}

# For AWS's APIs, OpenTofu's registry and Debian's updates.
resource "aws_vpc_security_group_egress_rule" "hub" {
  security_group_id = aws_security_group.this["hub"].id
  cidr_ipv4         = "0.0.0.0/0"
  ip_protocol       = "tcp"
  from_port         = 443
  to_port           = 443
}

resource "aws_vpc_security_group_egress_rule" "gateway" {
  security_group_id = aws_security_group.this["gateway"].id
  cidr_ipv4         = "0.0.0.0/0"
  ip_protocol       = "-1"
}

# Metrics need no sign-in, so only the operators' addresses may read them.
locals {
  metrics_ports = {
    for role, settings in { hub = var.hub_settings, gateway = var.gateway_settings } :
    role => regex("[0-9]+$", settings["POSTERN_METRICS_LISTEN"]) if contains(keys(settings), "POSTERN_METRICS_LISTEN")
  }
}

resource "aws_vpc_security_group_ingress_rule" "metrics" {
  for_each          = { for pair in setproduct(toset(keys(local.metrics_ports)), var.operators) : join(" ", pair) => pair }
  security_group_id = aws_security_group.this[each.value[0]].id
  cidr_ipv4         = each.value[1]
  ip_protocol       = "tcp"
  from_port         = local.metrics_ports[each.value[0]]
  to_port           = local.metrics_ports[each.value[0]]
}
