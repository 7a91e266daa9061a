# Rules are written inline, so that one which is added by hand shows as drift.

locals {
  talos_port = 50000
}

# It has no rule, and only tells control planes from workers.
resource "aws_security_group" "control" {
  name        = "${local.title} control planes"
  description = "Marks the control planes"
  vpc_id      = aws_vpc.this.id
  tags        = local.tags
  ingress     = []
  egress      = []
}

resource "aws_security_group" "nodes" {
  name        = "${local.title} nodes"
  description = "Every node"
  vpc_id      = aws_vpc.this.id
  tags        = local.tags

  dynamic "ingress" {
    for_each = [["tcp", 0, local.talos_port - 1], ["tcp", local.talos_port + 1, 65535], ["udp", 0, 65535], ["icmp", -1, -1]]
    content {
      protocol  = ingress.value[0]
      from_port = ingress.value[1]
      to_port   = ingress.value[2]
      self      = true
    }
  }

  # Until a node has its config, whoever reaches this port owns it.
  ingress {
    protocol        = "tcp"
    from_port       = local.talos_port
    to_port         = local.talos_port
    security_groups = [aws_security_group.control.id]
  }

  dynamic "ingress" {
    for_each = local.balanced_ports
    content {
      protocol        = "tcp"
      from_port       = ingress.value
      to_port         = ingress.value
      security_groups = [aws_security_group.balancer.id]
    }
  }

  egress {
    protocol    = "-1"
    from_port   = 0
    to_port     = 0
    cidr_blocks = local.is_isolated ? concat([var.range], var.direct) : ["0.0.0.0/0"]
  }

  dynamic "egress" {
    for_each = local.edge_ports
    content {
      protocol    = egress.value.protocol
      from_port   = egress.value.port
      to_port     = egress.value.port
      cidr_blocks = formatlist("%s/32", egress.value.addresses)
    }
  }
}

resource "aws_security_group" "balancer" {
  name        = "${local.title} balancer"
  description = "The internal load balancer"
  vpc_id      = aws_vpc.this.id
  tags        = local.tags

  dynamic "ingress" {
    for_each = local.balanced_ports
    content {
      protocol    = "tcp"
      from_port   = ingress.value
      to_port     = ingress.value
      cidr_blocks = [contains(local.control_ports, ingress.value) ? var.range : var.edge.range]
    }
  }

  egress {
    protocol    = "tcp"
    from_port   = 0
    to_port     = 65535
    cidr_blocks = [var.range]
  }
}
