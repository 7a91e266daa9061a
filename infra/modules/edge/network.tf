data "aws_caller_identity" "this" {}
data "aws_partition" "this" {}
data "aws_region" "this" {}

data "aws_availability_zones" "this" {
  filter {
    name   = "zone-type"
    values = ["availability-zone"]
  }
}

locals {
  account = data.aws_caller_identity.this.account_id
  region  = data.aws_region.this.region
  tags    = { "postern:edge" = var.name }
  # The rest of the range is free for more zones.
  subnet    = cidrsubnet(var.range, 2, 0)
  addresses = { hub = cidrhost(local.subnet, 10), gateway = cidrhost(local.subnet, 11) }
  roles     = toset(["hub", "gateway"])
}

resource "aws_vpc" "this" {
  cidr_block = var.range
  tags       = merge(local.tags, { Name = var.name })
}

resource "aws_subnet" "this" {
  vpc_id            = aws_vpc.this.id
  availability_zone = coalesce(var.zone, sort(data.aws_availability_zones.this.names)[0])
  cidr_block        = local.subnet
  tags              = merge(local.tags, { Name = var.name })

  lifecycle {
    # The volumes are there, whichever zone comes first later.
    ignore_changes = [availability_zone]
    precondition {
      condition     = var.zone == null || contains(data.aws_availability_zones.this.names, coalesce(var.zone, "-"))
      error_message = "The zone must be one of ${join(", ", data.aws_availability_zones.this.names)}."
    }
  }
}

resource "aws_internet_gateway" "this" {
  vpc_id = aws_vpc.this.id
  tags   = merge(local.tags, { Name = var.name })
}

# Each cluster adds a route to this, and a rule to each security group. So neither has any inline.
resource "aws_route_table" "this" {
  vpc_id = aws_vpc.this.id
  tags   = merge(local.tags, { Name = var.name })
}

resource "aws_route" "internet" {
  route_table_id         = aws_route_table.this.id
  destination_cidr_block = "0.0.0.0/0"
  gateway_id             = aws_internet_gateway.this.id
}

resource "aws_route_table_association" "this" {
  subnet_id      = aws_subnet.this.id
  route_table_id = aws_route_table.this.id
}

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

resource "aws_vpc_security_group_ingress_rule" "gateway" {
  security_group_id = aws_security_group.this["hub"].id
  cidr_ipv4         = "${local.addresses.gateway}/32"
  ip_protocol       = "tcp"
  from_port         = 7443
  to_port           = 7443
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

# These two outlive the instances, and with them both addresses.
resource "aws_network_interface" "this" {
  for_each        = local.roles
  subnet_id       = aws_subnet.this.id
  private_ips     = [local.addresses[each.key]]
  security_groups = [aws_security_group.this[each.key].id]
  tags            = merge(local.tags, { Name = "${var.name}-${each.key}" })
}

resource "aws_eip" "this" {
  for_each          = local.roles
  domain            = "vpc"
  network_interface = aws_network_interface.this[each.key].id
  tags              = merge(local.tags, { Name = "${var.name}-${each.key}" })
  depends_on        = [aws_route.internet]
}
