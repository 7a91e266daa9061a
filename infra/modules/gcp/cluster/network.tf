resource "google_compute_network" "this" {
  name                    = local.title
  auto_create_subnetworks = false
  mtu                     = 8896

  # A network takes no labels, and Postern finds its own by this.
  description = "postern:cluster ${var.name} ${var.range}"

  delete_default_routes_on_create = true
}

resource "google_compute_subnetwork" "nodes" {
  name          = local.title
  network       = google_compute_network.this.id
  region        = local.region
  ip_cidr_range = local.node_subnet

  # It would reach anyone's bucket.
  private_ip_google_access = false
}

# The resolver at 169.254.169.254 answers for public names, and no firewall rule stops it. So it is told to pass every
# query on to an address that nothing has.
resource "google_compute_address" "no_resolver" {
  count = local.is_isolated ? 1 : 0

  name         = "${local.title}-no-dns"
  region       = local.region
  subnetwork   = google_compute_subnetwork.nodes.id
  address_type = "INTERNAL"
  address      = cidrhost(var.range, 11)
}

resource "google_dns_policy" "no_resolver" {
  count = local.is_isolated ? 1 : 0

  name = local.title

  networks {
    network_url = google_compute_network.this.id
  }

  alternative_name_server_config {
    target_name_servers {
      ipv4_address    = google_compute_address.no_resolver[0].address
      forwarding_path = "private"
    }
  }
}

# The way to the hub and the gateways. It carries the routes of subnets, and no other.
resource "google_compute_network_peering" "edge" {
  count = length(var.edge[*])

  name         = "edge"
  network      = google_compute_network.this.id
  peer_network = var.edge.network_id

  import_custom_routes = false

  # A network takes one change of its subnets or its peerings at a time.
  depends_on = [google_compute_subnetwork.nodes, google_compute_subnetwork.proxies]
}

resource "google_compute_network_peering" "from_edge" {
  count = length(var.edge[*])

  name         = local.title
  network      = var.edge.network_id
  peer_network = google_compute_network_peering.edge[0].network

  export_custom_routes = false
}

# Nothing below exists while egress is "tunnel".

resource "google_compute_route" "internet" {
  count = local.is_isolated ? 0 : 1

  name             = local.title
  network          = google_compute_network.this.id
  dest_range       = "0.0.0.0/0"
  next_hop_gateway = "default-internet-gateway"

  depends_on = [google_compute_network_peering.from_edge]
}

resource "google_compute_router" "nat" {
  count = var.egress == "nat" ? 1 : 0

  name    = local.title
  network = google_compute_network.this.id
  region  = local.region
}

resource "google_compute_router_nat" "this" {
  count = length(google_compute_router.nat)

  name                               = local.title
  router                             = google_compute_router.nat[0].name
  region                             = local.region
  nat_ip_allocate_option             = "AUTO_ONLY"
  source_subnetwork_ip_ranges_to_nat = "ALL_SUBNETWORKS_ALL_IP_RANGES"

  # Otherwise a node has 64 ports for each destination.
  enable_dynamic_port_allocation      = true
  enable_endpoint_independent_mapping = false
}
