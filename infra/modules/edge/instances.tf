data "aws_ami" "debian" {
  count       = var.image == null ? 1 : 0
  owners      = ["136693071363"]
  most_recent = true

  filter {
    name   = "name"
    values = ["debian-13-${var.arch}-2*"]
  }
}

locals {
  usual_types = {
    amd64 = { hub = "t3.medium", gateway = "c6i.large" }
    arm64 = { hub = "t4g.medium", gateway = "c7g.large" }
  }

  bucket = split("/", var.programs.postern.url)[2]

  # What startup.tf needs of a cloud.
  public_addresses = { for key, address in aws_eip.this : key => address.public_ip }
  volumes          = { for key, volume in aws_ebs_volume.data : key => volume.id }
  storage          = { backups = "s3://${local.bucket}/backups/${var.name}", archive = "s3://${local.bucket}/archive/${var.name}" }
  cloud_settings = {
    hub     = { AWS_DEFAULT_REGION = local.region, AWS_REGION = local.region, POSTERN_INFRA_ROLE = aws_iam_role.infra.name }
    gateway = { AWS_DEFAULT_REGION = local.region }
  }
}

resource "aws_launch_template" "this" {
  for_each               = local.machines
  name                   = "${var.name}-${each.key}"
  image_id               = coalesce(var.image, one(data.aws_ami.debian[*].id))
  instance_type          = coalesce(var.instance_types[each.value.role], local.usual_types[var.arch][each.value.role])
  user_data              = base64encode(local.user_data[each.key])
  update_default_version = true
  tags                   = local.tags

  iam_instance_profile {
    arn = aws_iam_instance_profile.this[each.value.role].arn
  }

  network_interfaces {
    network_interface_id = aws_network_interface.this[each.key].id
    device_index         = 0
  }

  # With one hop, no packet that the gateway forwards can get a token.
  metadata_options {
    http_endpoint               = "enabled"
    http_tokens                 = "required"
    http_put_response_hop_limit = 1
  }

  block_device_mappings {
    device_name = "/dev/xvda"
    ebs {
      volume_size           = 10
      volume_type           = "gp3"
      encrypted             = true
      delete_on_termination = true
    }
  }

  # moto cannot launch from later user-data, and shows the template's own tags as specifications.
  lifecycle {
    replace_triggered_by = [terraform_data.release[each.key]]
    ignore_changes       = [tag_specifications]
    precondition {
      condition     = try(split(":", var.database_secret)[3], local.region) == local.region
      error_message = "The database's secret must be in ${local.region}."
    }
  }
}

# A group of one, so that an instance which dies is replaced.
resource "aws_autoscaling_group" "this" {
  for_each           = local.machines
  name               = "${var.name}-${each.key}"
  min_size           = 1
  max_size           = 1
  availability_zones = [each.value.zone]
  # `postern edge` waits for the hub itself. A first launch may fail while a role is new, and the group tries again.
  wait_for_capacity_timeout = "0"

  launch_template {
    id      = aws_launch_template.this[each.key].id
    version = aws_launch_template.this[each.key].latest_version
  }

  dynamic "tag" {
    for_each = merge(local.tags, { Name = "${var.name}-${each.key}" })
    content {
      key                 = tag.key
      value               = tag.value
      propagate_at_launch = true
    }
  }

  # The old instance must be gone before a new one can have its interface and its volume.
  lifecycle {
    replace_triggered_by = [aws_launch_template.this[each.key]]
  }

  depends_on = [
    aws_eip.this,
    aws_iam_role_policy.this,
    aws_route_table_association.other,
    aws_route_table_association.this,
    aws_vpc_security_group_egress_rule.database,
    aws_vpc_security_group_egress_rule.gateway,
    aws_vpc_security_group_egress_rule.hub,
    aws_vpc_security_group_egress_rule.other_hubs,
    aws_vpc_security_group_ingress_rule.grants,
    aws_vpc_security_group_ingress_rule.hub,
    aws_vpc_security_group_ingress_rule.operators,
  ]
}
