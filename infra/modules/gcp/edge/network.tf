resource "google_compute_network" "this" {
  name                    = "${var.name}-${local.region}"
  description             = "postern:edge ${var.name} ${var.range}"
  auto_create_subnetworks = false
  mtu                     = 8896
}

resource "google_compute_subnetwork" "this" {
  name          = var.name
  network       = google_compute_network.this.id
  region        = local.region
  ip_cidr_range = local.subnet
}

# These two outlive the instances.
resource "google_compute_address" "private" {
  for_each = local.places

  name         = "${var.name}-${each.key}-private"
  region       = local.region
  subnetwork   = google_compute_subnetwork.this.id
  address_type = "INTERNAL"
  address      = each.value.address
}

resource "google_compute_address" "public" {
  for_each = local.machines

  name   = "${var.name}-${each.key}"
  region = local.region
}

locals {
  edge = {
    account           = var.project
    region            = local.region
    network_id        = google_compute_network.this.id
    range             = var.range
    hub_addresses     = values(local.hubs)[*].address
    gateway_addresses = values(local.gateways)[*].address
  }

  # Only a network that is peered to this one can send from a private address. So a new cluster needs no rule here.
  private_ranges = ["10.0.0.0/8", "100.64.0.0/10", "172.16.0.0/12", "192.168.0.0/16"]

  ways_in = {
    hub     = { role = "hub", ranges = local.private_ranges, protocol = "tcp", port = 7443 }
    tunnels = { role = "gateway", ranges = local.private_ranges, protocol = "udp", port = 51820 }
    grants  = { role = "gateway", ranges = [local.subnet], protocol = "tcp", port = 51820 }
  }
}

resource "google_compute_firewall" "operators" {
  for_each = { for role, ports in local.operator_ports : role => ports if length(ports) > 0 }

  name          = "${google_compute_network.this.name}-operators-${each.key}"
  network       = google_compute_network.this.id
  source_ranges = var.operators
  target_tags   = [each.key]

  allow {
    protocol = "tcp"
    ports    = each.value
  }
}

resource "google_compute_firewall" "in" {
  for_each = local.ways_in

  name          = "${google_compute_network.this.name}-${each.key}"
  network       = google_compute_network.this.id
  source_ranges = each.value.ranges
  target_tags   = [each.value.role]

  allow {
    protocol = each.value.protocol
    ports    = [each.value.port]
  }
}

# For GCP's APIs, OpenTofu's registry, Debian's updates, the other hubs and the database.
resource "google_compute_firewall" "hub_out" {
  name               = "${google_compute_network.this.name}-hub-out"
  network            = google_compute_network.this.id
  direction          = "EGRESS"
  destination_ranges = ["0.0.0.0/0"]
  target_tags        = ["hub"]

  allow {
    protocol = "tcp"
    ports    = local.has_database ? distinct([443, 7443, var.database_port]) : [443]
  }
}

resource "google_compute_firewall" "hub_closed" {
  name               = "${google_compute_network.this.name}-hub-closed"
  network            = google_compute_network.this.id
  direction          = "EGRESS"
  priority           = 1001
  destination_ranges = ["0.0.0.0/0"]
  target_tags        = ["hub"]

  deny {
    protocol = "all"
  }
}
