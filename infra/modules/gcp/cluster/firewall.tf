# GCP denies all ingress and allows all egress unless it is told otherwise.

locals {
  control_tag = "${local.title}-control"

  # Google's health checks, and its public proxies.
  google_ranges = ["35.191.0.0/16", "130.211.0.0/22"]

  node_protocols = { tcp = ["0-${local.talos_port - 1}", "${local.talos_port + 1}-65535"], udp = [], icmp = [] }

  ways_out = !local.is_isolated ? {} : {
    direct  = { ranges = concat([var.range], var.direct), protocol = "all", ports = [] }
    hub     = { ranges = formatlist("%s/32", var.edge.hub_addresses), protocol = "tcp", ports = ["7443"] }
    gateway = { ranges = formatlist("%s/32", var.edge.gateway_addresses), protocol = "udp", ports = ["51820"] }
  }
}

resource "google_compute_firewall" "nodes" {
  name          = "${local.title}-nodes"
  network       = google_compute_network.this.id
  source_ranges = [local.node_subnet]

  dynamic "allow" {
    for_each = local.node_protocols

    content {
      protocol = allow.key
      ports    = allow.value
    }
  }
}

resource "google_compute_firewall" "talos" {
  name        = "${local.title}-talos"
  network     = google_compute_network.this.id
  source_tags = [local.control_tag]

  allow {
    protocol = "tcp"
    ports    = [local.talos_port]
  }
}

resource "google_compute_firewall" "balancers" {
  name          = "${local.title}-balancers"
  network       = google_compute_network.this.id
  source_ranges = concat([google_compute_subnetwork.proxies.ip_cidr_range], local.google_ranges)

  allow {
    protocol = "tcp"
    ports    = setunion(local.control_ports, local.node_ports)
  }
}

resource "google_compute_firewall" "out" {
  for_each = local.ways_out

  name               = "${local.title}-to-${each.key}"
  network            = google_compute_network.this.id
  direction          = "EGRESS"
  destination_ranges = each.value.ranges

  allow {
    protocol = each.value.protocol
    ports    = each.value.ports
  }
}

resource "google_compute_firewall" "closed" {
  count = local.is_isolated ? 1 : 0

  name               = "${local.title}-closed"
  network            = google_compute_network.this.id
  direction          = "EGRESS"
  priority           = 1001
  destination_ranges = ["0.0.0.0/0"]

  deny {
    protocol = "all"
  }
}
