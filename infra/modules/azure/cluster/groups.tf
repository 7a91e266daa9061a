locals {
  usual_types = ["Standard_D2s_v5"]

  # While a pool has no node to copy, the autoscaler reads from these what one would be like. A tag's name takes no `/`.
  node_template = "k8s.io_cluster-autoscaler_node-template"
  autoscaler_tags = { for name, pool in var.workers : name => merge(
    { cluster-autoscaler-enabled = "true", cluster-autoscaler-name = var.name },
    { for key, value in pool.labels : "${local.node_template}_label_${replace(replace(key, "_", "~2"), "/", "_")}" => value },
    { for key, taint in pool.taints : "${local.node_template}_taint_${replace(replace(key, "_", "~2"), "/", "_")}" => strcontains(taint, ":") ? taint : ":${taint}" },
  ) }
}

# A Uniform set, since any machine could be attached to a Flexible one.
resource "azurerm_linux_virtual_machine_scale_set" "pool" {
  for_each = local.pools

  name                = each.value.group
  resource_group_name = var.resource_group
  location            = local.region
  zones               = [for zone in var.zones : substr(zone, -1, 1)]
  sku                 = each.value.type
  instances           = each.value.min
  source_image_id     = each.value.image
  custom_data         = base64encode(var.user_data)
  priority            = each.value.spot ? "Spot" : "Regular"
  eviction_policy     = each.value.spot ? "Delete" : null

  # The hub keeps the set within `min` and `max`, and drains an instance before it deletes one.
  tags = merge(local.tags, { min = each.value.min, max = each.value.max }, lookup(local.autoscaler_tags, each.key, {}))

  # A new model reaches only new instances, and no spare instance boots only to vanish.
  upgrade_mode           = "Manual"
  overprovision          = false
  single_placement_group = false

  # Azure still spreads new instances over the zones. A strict balance would refuse a replacement while a zone is down.
  zone_balance = false

  # Talos has no guest agent, and no user.
  provision_vm_agent           = false
  extension_operations_enabled = false
  admin_username               = local.no_user

  admin_ssh_key {
    username   = local.no_user
    public_key = local.no_key
  }

  os_disk {
    caching      = "ReadWrite"
    disk_size_gb = each.value.disk_size

    # Only a size with an `s` in its name takes premium disks.
    storage_account_type = can(regex("^Standard_[A-Z]+[0-9-]+[a-z]*s", each.value.type)) ? "Premium_LRS" : "StandardSSD_LRS"
  }

  network_interface {
    name    = "eth0"
    primary = true

    ip_configuration {
      name                                   = "eth0"
      primary                                = true
      subnet_id                              = azurerm_subnet.nodes.id
      application_security_group_ids         = each.value.is_control ? [azurerm_application_security_group.control.id] : []
      load_balancer_backend_address_pool_ids = each.value.is_control ? [azurerm_lb_backend_address_pool.control.id] : azurerm_lb_backend_address_pool.workers[*].id

      dynamic "public_ip_address" {
        for_each = var.egress == "public" ? ["public"] : []

        content {
          name = public_ip_address.value
        }
      }
    }
  }

  # It gives the hub the time to drain an instance that someone else deletes. Spot instances cannot have it.
  dynamic "termination_notification" {
    for_each = each.value.spot ? [] : ["PT5M"]

    content {
      enabled = true
      timeout = termination_notification.value
    }
  }

  # The console shows a new node's fingerprint.
  boot_diagnostics {}

  lifecycle {
    ignore_changes = [instances]
  }

  # An instance must find the way out closed and the hub in reach, and may not take the endpoint's address.
  depends_on = [
    azurerm_lb_rule.endpoint,
    azurerm_subnet_nat_gateway_association.this,
    azurerm_subnet_network_security_group_association.nodes,
    azurerm_virtual_network_peering.from_edge,
  ]
}
