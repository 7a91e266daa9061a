# The way to the hub and the gateways, and what the edge must add for it.

locals {
  edge_ports = var.edge == null ? {} : merge(
    { hub = { group = var.edge.hub_security_group_id, addresses = var.edge.hub_addresses, protocol = "tcp", port = 7443 } },
    !local.is_isolated ? {} : {
      gateway = { group = var.edge.gateway_security_group_id, addresses = var.edge.gateway_addresses, protocol = "udp", port = 51820 }
    },
  )
}

resource "aws_vpc_peering_connection" "edge" {
  count       = var.edge == null ? 0 : 1
  vpc_id      = aws_vpc.this.id
  peer_vpc_id = var.edge.vpc_id
  auto_accept = true
  tags        = merge(local.tags, { Name = local.title })
}

resource "aws_route" "from_edge" {
  count                     = var.edge == null ? 0 : 1
  route_table_id            = var.edge.route_table_id
  destination_cidr_block    = var.range
  vpc_peering_connection_id = aws_vpc_peering_connection.edge[0].id
}

resource "aws_vpc_security_group_ingress_rule" "edge" {
  for_each          = local.edge_ports
  description       = local.title
  security_group_id = each.value.group
  cidr_ipv4         = var.range
  ip_protocol       = each.value.protocol
  from_port         = each.value.port
  to_port           = each.value.port
  tags              = local.tags
}
