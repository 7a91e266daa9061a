# A public proxy. Google's front ends reach the workers by paths of their own, so the network needs no route out.

resource "google_compute_global_address" "ingress" {
  count = length(var.ingress) > 0 ? 1 : 0

  name = "${local.title}-ingress"
}

resource "google_compute_health_check" "ingress" {
  for_each = local.node_ports

  name = "${local.title}-${each.key}"

  tcp_health_check {
    port = each.key
  }
}

resource "google_compute_backend_service" "ingress" {
  for_each = local.node_ports

  name                  = "${local.title}-${each.key}"
  load_balancing_scheme = "EXTERNAL_MANAGED"
  protocol              = "TCP"
  port_name             = "port-${each.key}"
  health_checks         = [google_compute_health_check.ingress[each.key].id]
  timeout_sec           = 600

  dynamic "backend" {
    for_each = var.workers

    content {
      group          = google_compute_region_instance_group_manager.pool[backend.key].instance_group
      balancing_mode = "UTILIZATION"
    }
  }
}

resource "google_compute_target_tcp_proxy" "ingress" {
  for_each = local.node_ports

  name            = "${local.title}-${each.key}"
  backend_service = google_compute_backend_service.ingress[each.key].id
}

resource "google_compute_global_forwarding_rule" "ingress" {
  for_each = var.ingress

  name                  = "${local.title}-in-${each.key}"
  load_balancing_scheme = "EXTERNAL_MANAGED"
  ip_address            = google_compute_global_address.ingress[0].id
  port_range            = each.key
  target                = google_compute_target_tcp_proxy.ingress[each.value].id
}
