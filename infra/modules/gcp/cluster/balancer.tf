# The cluster's endpoint. It is a proxy, since a backend of a passthrough balancer only ever reaches itself there, and a
# control plane that joins would never find etcd.

resource "google_compute_subnetwork" "proxies" {
  name          = "${local.title}-proxies"
  network       = google_compute_network.this.id
  region        = local.region
  ip_cidr_range = cidrsubnet(var.range, 3, 7)
  purpose       = "REGIONAL_MANAGED_PROXY"
  role          = "ACTIVE"
}

resource "google_compute_address" "endpoint" {
  name         = "${local.title}-endpoint"
  region       = local.region
  subnetwork   = google_compute_subnetwork.nodes.id
  address_type = "INTERNAL"
  address      = local.endpoint_address
  purpose      = "SHARED_LOADBALANCER_VIP"
}

resource "google_compute_region_health_check" "control" {
  for_each = local.control_ports

  name   = "${local.title}-${each.key}"
  region = local.region

  tcp_health_check {
    port = each.key
  }
}

resource "google_compute_region_backend_service" "control" {
  for_each = local.control_ports

  name                  = "${local.title}-${each.key}"
  region                = local.region
  load_balancing_scheme = "INTERNAL_MANAGED"
  protocol              = "TCP"
  port_name             = "port-${each.key}"
  health_checks         = [google_compute_region_health_check.control[each.key].id]

  # An idle watch would otherwise be cut after 30 seconds.
  timeout_sec = 3600

  backend {
    group           = google_compute_region_instance_group_manager.pool[var.control.name].instance_group
    balancing_mode  = "UTILIZATION"
    capacity_scaler = 1
  }
}

resource "google_compute_region_target_tcp_proxy" "control" {
  for_each = local.control_ports

  name            = "${local.title}-${each.key}"
  region          = local.region
  backend_service = google_compute_region_backend_service.control[each.key].id
}

resource "google_compute_forwarding_rule" "endpoint" {
  for_each = local.control_ports

  name                  = "${local.title}-${each.key}"
  region                = local.region
  load_balancing_scheme = "INTERNAL_MANAGED"
  network               = google_compute_network.this.id
  subnetwork            = google_compute_subnetwork.nodes.id
  ip_address            = google_compute_address.endpoint.id
  port_range            = each.key
  target                = google_compute_region_target_tcp_proxy.control[each.key].id

  depends_on = [google_compute_subnetwork.proxies]
}
