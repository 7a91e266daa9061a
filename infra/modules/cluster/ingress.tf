# A public load balancer in the edge. Across a peering it can only name addresses, and a group cannot keep those up to
# date, so it names the internal balancer's, which never change.

locals {
  has_ingress = length(var.ingress) > 0
}

resource "aws_security_group" "ingress" {
  count       = local.has_ingress ? 1 : 0
  name        = "${local.title} ingress"
  description = "The public load balancer"
  vpc_id      = var.edge.vpc_id
  tags        = local.tags

  dynamic "ingress" {
    for_each = var.ingress
    content {
      protocol    = "tcp"
      from_port   = ingress.key
      to_port     = ingress.key
      cidr_blocks = ["0.0.0.0/0"]
    }
  }

  egress {
    protocol    = "tcp"
    from_port   = 30000
    to_port     = 32767
    cidr_blocks = formatlist("%s/32", values(local.endpoint_addresses))
  }
}

resource "aws_lb" "ingress" {
  count                            = local.has_ingress ? 1 : 0
  name_prefix                      = "in-"
  load_balancer_type               = "network"
  enable_cross_zone_load_balancing = true
  subnets                          = var.edge.subnet_ids
  security_groups                  = aws_security_group.ingress[*].id
  tags                             = merge(local.tags, { Name = "${local.title} ingress" })
}

resource "aws_lb_target_group" "ingress" {
  for_each    = local.node_ports
  name_prefix = "${each.key}-"
  vpc_id      = var.edge.vpc_id
  target_type = "ip"
  protocol    = "TCP"
  port        = each.key
  tags        = merge(local.tags, { Name = "${local.title} ingress ${each.key}" })
}

resource "aws_lb_target_group_attachment" "ingress" {
  for_each          = { for pair in setproduct(local.node_ports, var.zones) : join(" ", pair) => pair }
  target_group_arn  = aws_lb_target_group.ingress[each.value[0]].arn
  target_id         = local.endpoint_addresses[each.value[1]]
  availability_zone = "all"
  depends_on        = [aws_route.from_edge]
}

resource "aws_lb_listener" "ingress" {
  for_each          = var.ingress
  load_balancer_arn = aws_lb.ingress[0].arn
  protocol          = "TCP"
  port              = each.key
  tags              = local.tags

  default_action {
    type             = "forward"
    target_group_arn = aws_lb_target_group.ingress[each.value].arn
  }
}
