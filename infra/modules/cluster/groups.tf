locals {
  pools = merge(
    { for name, pool in var.workers : name => merge(pool, { role = "worker", max = coalesce(pool.max, pool.min) }) },
    { (var.control.name) = merge(var.control, { role = "controlplane", min = var.control.size, max = var.control.size, spot = false }) },
  )
  is_mixed = { for name, pool in local.pools : name => pool.spot || length(pool.instance_types) > 1 }

  # While a pool has no node to copy, the autoscaler reads from these what one would be like.
  node_template = "k8s.io/cluster-autoscaler/node-template"
  template_tags = { for name, pool in var.workers : name => merge(
    { "${local.node_template}/resources/ephemeral-storage" = "${pool.disk_size - 2}Gi" },
    { for key, value in pool.labels : "${local.node_template}/label/${key}" => value },
    { for key, taint in pool.taints : "${local.node_template}/taint/${key}" => strcontains(taint, ":") ? taint : ":${taint}" },
  ) }
}

resource "aws_launch_template" "pool" {
  for_each               = local.pools
  name                   = "${local.title}.${each.key}"
  image_id               = coalesce(each.value.image, var.image)
  instance_type          = each.value.instance_types[0]
  user_data              = base64encode(var.user_data)
  vpc_security_group_ids = concat([aws_security_group.nodes.id], each.value.role == "worker" ? [] : [aws_security_group.control.id])
  update_default_version = true
  tags                   = local.tags

  iam_instance_profile {
    arn = aws_iam_instance_profile.node[each.value.role].arn
  }

  # With one hop, only pods on the host's network get the instance's credentials.
  metadata_options {
    http_endpoint               = "enabled"
    http_tokens                 = "required"
    http_put_response_hop_limit = 1
  }

  block_device_mappings {
    device_name = "/dev/xvda"
    ebs {
      volume_size           = each.value.disk_size
      volume_type           = "gp3"
      encrypted             = true
      delete_on_termination = true
    }
  }

  # There are none, but moto shows the template's own tags there.
  lifecycle {
    ignore_changes = [tag_specifications]
  }
}

# A new launch template reaches only new instances. There is no instance refresh, which knows nothing of quorum.
resource "aws_autoscaling_group" "pool" {
  for_each            = local.pools
  name                = "${local.title}.${each.key}"
  min_size            = each.value.min
  max_size            = each.value.max
  vpc_zone_identifier = values(aws_subnet.nodes)[*].id
  target_group_arns   = [for port in each.value.role == "worker" ? local.node_ports : local.control_ports : aws_lb_target_group.nodes[port].arn]

  protect_from_scale_in = each.value.role == "controlplane"
  suspended_processes   = each.value.role == "controlplane" ? ["AZRebalance"] : []
  # Or it could not be destroyed while it has protected instances.
  force_delete = true
  # An instance may wait for a person to approve it.
  wait_for_capacity_timeout = "0"

  dynamic "launch_template" {
    for_each = local.is_mixed[each.key] ? [] : [each.key]
    content {
      id      = aws_launch_template.pool[each.key].id
      version = aws_launch_template.pool[each.key].latest_version
    }
  }

  dynamic "mixed_instances_policy" {
    for_each = local.is_mixed[each.key] ? [each.key] : []
    content {
      instances_distribution {
        on_demand_percentage_above_base_capacity = each.value.spot ? 0 : 100
        spot_allocation_strategy                 = "price-capacity-optimized"
      }
      launch_template {
        launch_template_specification {
          launch_template_id = aws_launch_template.pool[each.key].id
          version            = aws_launch_template.pool[each.key].latest_version
        }
        dynamic "override" {
          for_each = each.value.instance_types
          content {
            instance_type = override.value
          }
        }
      }
    }
  }

  # Unanswered, each lets the instance go on after five minutes, so a group works while the hub is down.
  dynamic "initial_lifecycle_hook" {
    for_each = { launch = "LAUNCHING", terminate = "TERMINATING" }
    content {
      name                 = "postern-${initial_lifecycle_hook.key}"
      lifecycle_transition = "autoscaling:EC2_INSTANCE_${initial_lifecycle_hook.value}"
      heartbeat_timeout    = 300
      default_result       = "CONTINUE"
    }
  }

  dynamic "tag" {
    for_each = merge(
      local.kubernetes_tags,
      { Name = "${local.title}.${each.key}" },
      each.value.role == "worker" ? { "k8s.io/cluster-autoscaler/enabled" = "true", "k8s.io/cluster-autoscaler/${var.name}" = "owned" } : {},
      lookup(local.template_tags, each.key, {}),
    )
    content {
      key                 = tag.key
      value               = tag.value
      propagate_at_launch = true
    }
  }

  # An instance must find the hub when it boots, and may not take one of the balancer's addresses.
  depends_on = [
    aws_lb_listener.endpoint,
    aws_route.from_edge,
    aws_route_table_association.nodes,
    aws_vpc_security_group_ingress_rule.edge,
  ]
}
