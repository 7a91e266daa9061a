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
  roles   = toset(["hub", "gateway"])

  # The first zone has a quarter of the range. Another's eighth follows from its letter, so that adding one moves none.
  first_zone    = aws_subnet.this.availability_zone
  first_subnet  = cidrsubnet(var.range, 2, 0)
  other_letters = [for letter in split("", "abcdefg") : letter if !endswith(local.first_zone, letter)]
  other_subnets = {
    for zone in var.zones : zone => cidrsubnet(var.range, 3, 2 + index(local.other_letters, substr(zone, -1, 1)))
    if !endswith(zone, substr(local.first_zone, -1, 1))
  }

  # Where a hub or a gateway can be: `hub` and `gateway` in the first zone, and `hub-b` and so on in the others.
  places = merge([for role, number in { hub = 10, gateway = 11 } : merge(
    { (role) = { role = role, zone = local.first_zone, address = cidrhost(local.first_subnet, number) } },
    { for zone, subnet in local.other_subnets : "${role}-${substr(zone, -1, 1)}" => { role = role, zone = zone, address = cidrhost(subnet, number) } },
  )]...)
  has_database = var.database_secret != null
  gateways     = { for key, it in local.places : key => it if it.role == "gateway" }
  hubs         = { for key, it in local.places : key => it if key == "hub" || (it.role == "hub" && local.has_database) }
  machines     = merge(local.hubs, local.gateways)
  subnet_ids   = merge({ for zone, subnet in aws_subnet.other : zone => subnet.id }, { (local.first_zone) = aws_subnet.this.id })
}

resource "aws_vpc" "this" {
  cidr_block = var.range
  tags       = merge(local.tags, { Name = var.name })
}

resource "aws_subnet" "this" {
  vpc_id            = aws_vpc.this.id
  availability_zone = coalesce(var.zone, concat(sort(var.zones), sort(data.aws_availability_zones.this.names))[0])
  cidr_block        = local.first_subnet
  tags              = merge(local.tags, { Name = var.name })

  lifecycle {
    # The volumes are there, whichever zone comes first later.
    ignore_changes = [availability_zone]
    precondition {
      condition     = var.zone == null || contains(data.aws_availability_zones.this.names, coalesce(var.zone, "-"))
      error_message = "The zone must be one of ${join(", ", data.aws_availability_zones.this.names)}."
    }
    precondition {
      condition     = length(setsubtract(var.zones, data.aws_availability_zones.this.names)) == 0
      error_message = "Each zone must be one of ${join(", ", data.aws_availability_zones.this.names)}."
    }
  }
}

resource "aws_subnet" "other" {
  for_each          = local.other_subnets
  vpc_id            = aws_vpc.this.id
  availability_zone = each.key
  cidr_block        = each.value
  tags              = merge(local.tags, { Name = "${var.name} ${each.key}" })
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

resource "aws_route_table_association" "other" {
  for_each       = local.other_subnets
  subnet_id      = aws_subnet.other[each.key].id
  route_table_id = aws_route_table.this.id
}

# These two outlive the instances, and with them both addresses. A place with no hub yet has its interface too, so that
# no database or load balancer takes the address.
resource "aws_network_interface" "this" {
  for_each        = local.places
  subnet_id       = local.subnet_ids[each.value.zone]
  private_ips     = [each.value.address]
  security_groups = [aws_security_group.this[each.value.role].id]
  tags            = merge(local.tags, { Name = "${var.name}-${each.key}" })
}

resource "aws_eip" "this" {
  for_each          = local.machines
  domain            = "vpc"
  network_interface = aws_network_interface.this[each.key].id
  tags              = merge(local.tags, { Name = "${var.name}-${each.key}" })
  depends_on        = [aws_route.internet]
}

locals {
  edge = {
    account                   = local.account
    region                    = local.region
    vpc_id                    = aws_vpc.this.id
    range                     = var.range
    route_table_id            = aws_route_table.this.id
    subnet_ids                = concat([aws_subnet.this.id], values(aws_subnet.other)[*].id)
    hub_addresses             = values(local.hubs)[*].address
    hub_security_group_id     = aws_security_group.this["hub"].id
    gateway_addresses         = values(local.gateways)[*].address
    gateway_security_group_id = aws_security_group.this["gateway"].id
  }
}
