# Nothing here exists while egress is "tunnel".

locals {
  nat_slots = var.egress == "nat" ? local.slots : {}
}

resource "aws_internet_gateway" "this" {
  count  = local.is_isolated ? 0 : 1
  vpc_id = aws_vpc.this.id
  tags   = merge(local.tags, { Name = local.title })
}

resource "aws_subnet" "nat" {
  for_each          = local.nat_slots
  vpc_id            = aws_vpc.this.id
  availability_zone = each.key
  cidr_block        = cidrsubnet(cidrsubnet(var.range, 3, 7), 3, each.value)
  tags              = merge(local.tags, { Name = "${local.title} NAT ${each.key}" })
}

resource "aws_route_table" "nat" {
  count  = var.egress == "nat" ? 1 : 0
  vpc_id = aws_vpc.this.id
  tags   = merge(local.tags, { Name = "${local.title} NAT" })

  route {
    cidr_block = "0.0.0.0/0"
    gateway_id = aws_internet_gateway.this[0].id
  }
}

resource "aws_route_table_association" "nat" {
  for_each       = local.nat_slots
  subnet_id      = aws_subnet.nat[each.key].id
  route_table_id = aws_route_table.nat[0].id
}

resource "aws_eip" "nat" {
  for_each = local.nat_slots
  domain   = "vpc"
  tags     = merge(local.tags, { Name = "${local.title} NAT ${each.key}" })
}

resource "aws_nat_gateway" "this" {
  for_each      = local.nat_slots
  allocation_id = aws_eip.nat[each.key].id
  subnet_id     = aws_subnet.nat[each.key].id
  tags          = merge(local.tags, { Name = "${local.title} ${each.key}" })
  depends_on    = [aws_route_table_association.nat]
}
