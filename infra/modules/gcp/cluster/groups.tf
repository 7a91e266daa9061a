locals {
  usual_types = ["e2-standard-2"]
}

resource "google_compute_instance_template" "pool" {
  for_each = local.pools

  name_prefix  = substr("${each.value.group}-", 0, 37)
  region       = local.region
  machine_type = each.value.type
  tags         = each.value.is_control ? [local.control_tag] : []
  labels       = { postern-cluster = var.name }

  metadata = {
    user-data              = var.user_data
    block-project-ssh-keys = "TRUE"
    serial-port-enable     = "FALSE"
  }

  disk {
    source_image = each.value.image
    disk_size_gb = each.value.disk_size

    # The default is a hard disk, which is too slow for etcd. From the fourth generation on, a machine takes only Hyperdisk.
    disk_type = can(regex("^[a-z][4-9]", each.value.type)) ? "hyperdisk-balanced" : "pd-balanced"
  }

  network_interface {
    subnetwork = google_compute_subnetwork.nodes.id

    dynamic "access_config" {
      for_each = var.egress == "public" ? [true] : []

      content {}
    }
  }

  # With this scope alone, the instance's access token is good for nothing, whatever roles the account is given.
  service_account {
    email  = var.service_account
    scopes = ["https://www.googleapis.com/auth/userinfo.email"]
  }

  scheduling {
    provisioning_model          = each.value.spot ? "SPOT" : "STANDARD"
    preemptible                 = each.value.spot
    automatic_restart           = !each.value.spot
    instance_termination_action = each.value.spot ? "STOP" : null

    # An instance with a GPU cannot be moved to another host.
    on_host_maintenance = each.value.spot || can(regex("^[ag][0-9]", each.value.type)) ? "TERMINATE" : "MIGRATE"
  }

  lifecycle {
    create_before_destroy = true
  }
}

resource "google_compute_region_instance_group_manager" "pool" {
  for_each = local.pools

  name                           = each.value.group
  base_instance_name             = each.value.group
  region                         = local.region
  distribution_policy_zones      = var.zones
  list_managed_instances_results = "PAGINATED"
  target_size                    = each.value.min

  version {
    instance_template = google_compute_instance_template.pool[each.key].id
  }

  # The hub keeps the group within these, and drains an instance before it deletes one. The group would not.
  all_instances_config {
    labels = { postern-min = each.value.min, postern-max = each.value.max }
  }

  # A new template reaches only new instances, and no instance is deleted to even out the zones.
  update_policy {
    type                         = "OPPORTUNISTIC"
    instance_redistribution_type = "NONE"
    minimal_action               = "REPLACE"
    replacement_method           = "RECREATE"
    max_surge_fixed              = 0
    max_unavailable_fixed        = length(var.zones)
  }

  # A repair wipes the disk, and a control plane that has stopped may hold the last copy of etcd.
  instance_lifecycle_policy {
    default_action_on_failure = each.value.is_control ? "DO_NOTHING" : "REPAIR"
    force_update_on_repair    = each.value.is_control ? "NO" : "YES"
  }

  dynamic "named_port" {
    for_each = each.value.is_control ? local.control_ports : local.node_ports

    content {
      name = "port-${named_port.value}"
      port = named_port.value
    }
  }

  lifecycle {
    ignore_changes = [target_size]
  }

  # An instance must find the way out closed and the hub in reach, and may not take a reserved address.
  depends_on = [
    google_compute_address.endpoint,
    google_compute_firewall.closed,
    google_compute_firewall.out,
    google_compute_network_peering.from_edge,
    google_compute_route.internet,
    google_compute_router_nat.this,
    google_dns_policy.no_resolver,
  ]
}
