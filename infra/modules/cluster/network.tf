data "aws_region" "this" {}

locals {
  title = "postern.${var.name}"
  # The hub's role changes nothing that has another role's name, so the clusters of two edges are apart.
  owner = var.permissions_boundary == null ? {} : { "postern:role" = trimsuffix(basename(var.permissions_boundary), "-nodes") }
  tags  = merge({ "postern:cluster" = var.name }, local.owner)
  # The cloud controller finds its cluster by this.
  kubernetes_tags = merge(local.tags, { "kubernetes.io/cluster/${var.name}" = "owned" })

  # A zone's eighth of the range follows from its letter, so that adding a zone moves no other.
  # The last eighth is for NAT gateways.
  slots       = { for zone in var.zones : zone => index(split("", "abcdefg"), substr(zone, -1, 1)) }
  subnets     = { for zone, slot in local.slots : zone => cidrsubnet(var.range, 3, slot) }
  is_isolated = var.egress == "tunnel"
}

resource "aws_vpc" "this" {
  cidr_block = var.range
  # No security group can block the VPC's resolver, which would carry DNS around the gateway.
  enable_dns_support   = !local.is_isolated
  enable_dns_hostnames = !local.is_isolated
  tags                 = merge(local.tags, { Name = local.title })

  lifecycle {
    precondition {
      condition     = alltrue([for zone in var.zones : substr(zone, 0, length(zone) - 1) == data.aws_region.this.region])
      error_message = "Each zone must be of the region ${data.aws_region.this.region}."
    }
  }
}

resource "aws_subnet" "nodes" {
  for_each                = local.subnets
  vpc_id                  = aws_vpc.this.id
  availability_zone       = each.key
  cidr_block              = each.value
  map_public_ip_on_launch = var.egress == "public"
  tags                    = merge(local.kubernetes_tags, { Name = "${local.title} ${each.key}" })
}

# Its routes are written inline, so that one which is added by hand shows as drift.
resource "aws_route_table" "nodes" {
  for_each = local.subnets
  vpc_id   = aws_vpc.this.id
  tags     = merge(local.tags, { Name = "${local.title} ${each.key}" })

  dynamic "route" {
    for_each = merge(
      var.routes,
      { for peering in aws_vpc_peering_connection.edge : var.edge.range => peering.id },
      var.egress == "nat" ? { "0.0.0.0/0" = aws_nat_gateway.this[each.key].id } : {},
      var.egress == "public" ? { "0.0.0.0/0" = aws_internet_gateway.this[0].id } : {},
    )
    content {
      cidr_block                = route.key
      gateway_id                = startswith(route.value, "igw-") ? route.value : null
      nat_gateway_id            = startswith(route.value, "nat-") ? route.value : null
      transit_gateway_id        = startswith(route.value, "tgw-") ? route.value : null
      vpc_peering_connection_id = startswith(route.value, "pcx-") ? route.value : null
    }
  }
}

resource "aws_route_table_association" "nodes" {
  for_each       = local.subnets
  subnet_id      = aws_subnet.nodes[each.key].id
  route_table_id = aws_route_table.nodes[each.key].id
}
