mock_provider "google" {
  mock_resource "google_compute_network" {
    defaults = { id = "projects/acme/global/networks/postern-prod" }
  }
  mock_resource "google_iam_workload_identity_pool" {
    defaults = { name = "projects/1/locations/global/workloadIdentityPools/pods" }
  }
}

override_resource {
  target = google_compute_address.endpoint
  values = { id = "endpoint" }
}

variables {
  name            = "prod"
  zones           = ["europe-west1-b", "europe-west1-c"]
  image           = "projects/acme/global/images/talos"
  user_data       = "kind: ExtensionServiceConfig"
  service_account = "postern-infra-nodes@acme.iam.gserviceaccount.com"
  edge = {
    network_id        = "projects/acme/global/networks/edge"
    range             = "10.10.0.0/24"
    hub_addresses     = ["10.10.0.10", "10.10.0.16"]
    gateway_addresses = ["10.10.0.11", "10.10.0.17"]
  }
}

run "the_tunnel_is_the_only_way_out" {
  command = plan
  variables {
    direct  = ["10.50.0.0/24"]
    ingress = { 443 = 30443 }
  }
  assert {
    condition     = google_compute_network.this.delete_default_routes_on_create && length(google_compute_route.internet) + length(google_compute_router_nat.this) == 0
    error_message = "A route or a NAT leads around the gateway."
  }
  assert {
    condition     = alltrue([for it in google_compute_instance_template.pool : length(it.network_interface[0].access_config) == 0])
    error_message = "A node has a public address."
  }
  assert {
    condition     = google_compute_subnetwork.nodes.private_ip_google_access == false && google_compute_network_peering.edge[0].import_custom_routes == false
    error_message = "Nodes have a route to Google's APIs, or take the edge's routes."
  }
  assert {
    condition = toset(flatten([for rule in google_compute_firewall.out : [
      for it in rule.allow : formatlist("%s ${it.protocol} ${join(",", it.ports)}", rule.destination_ranges)
      ]])) == toset([
      "10.20.0.0/16 all ", "10.50.0.0/24 all ", "10.10.0.10/32 tcp 7443", "10.10.0.16/32 tcp 7443", "10.10.0.11/32 udp 51820", "10.10.0.17/32 udp 51820",
    ])
    error_message = "Nodes may reach more or less than they should."
  }
  assert {
    # A rule's priority is 1000 unless it is set.
    condition = [for rule in google_compute_firewall.closed : [
      rule.direction, one(rule.destination_ranges), one(rule.deny).protocol, rule.target_tags == null,
      alltrue([for other in google_compute_firewall.out : other.direction == "EGRESS" && coalesce(other.priority, 1000) < rule.priority]),
    ]] == [["EGRESS", "0.0.0.0/0", "all", true, true]]
    error_message = "The last rule does not deny every node everything else."
  }
  assert {
    condition = [
      for it in google_dns_policy.no_resolver[0].alternative_name_server_config[0].target_name_servers : "${it.ipv4_address} ${it.forwarding_path}"
    ] == ["10.20.0.11 private"] && one(google_dns_policy.no_resolver[0].networks).network_url == google_compute_network.this.id
    error_message = "GCP's own resolver answers the nodes."
  }
  assert {
    condition     = google_compute_network.this.mtu >= 1480
    error_message = "A full packet of the tunnel does not fit."
  }
}

run "only_nodes_and_balancers_get_in" {
  command = plan
  variables {
    ingress = { 443 = 30443 }
  }
  assert {
    condition = google_compute_firewall.nodes.source_ranges == toset(["10.20.0.0/17"]) && one([
      for it in google_compute_firewall.nodes.allow : join(" ", it.ports) if contains(["tcp", "all"], it.protocol)
    ]) == "0-49999 50001-65535"
    error_message = "Strangers reach the nodes, or a worker reaches Talos's API."
  }
  assert {
    condition = google_compute_firewall.talos.source_ranges == null && [
      for pool, it in google_compute_instance_template.pool : pool if contains(it.tags, one(google_compute_firewall.talos.source_tags))
    ] == ["control"]
    error_message = "Talos's API is not open to just the control planes."
  }
  assert {
    condition = (
      google_compute_firewall.balancers.source_ranges == toset(["10.20.224.0/19", "35.191.0.0/16", "130.211.0.0/22"]) &&
      toset(one(google_compute_firewall.balancers.allow).ports) == toset(["6443", "50001", "30443"])
    )
    error_message = "The proxies and the probes reach more or less than they should."
  }
  assert {
    condition = alltrue([for it in google_compute_instance_template.pool : (
      it.metadata == tomap({ user-data = var.user_data, block-project-ssh-keys = "TRUE", serial-port-enable = "FALSE" }) &&
      it.service_account[0].scopes == toset(["https://www.googleapis.com/auth/userinfo.email"])
    )])
    error_message = "A node takes a login, or its access token opens an API."
  }
  assert {
    condition = google_compute_global_forwarding_rule.ingress["443"].port_range == "443" && [
      for it in google_compute_region_instance_group_manager.pool["workers"].named_port : [it.name, it.port]
    ] == [[google_compute_backend_service.ingress["30443"].port_name, 30443]]
    error_message = "Ingress does not lead to the workers' node port."
  }
}

run "a_joining_node_can_use_the_endpoint" {
  command = plan
  assert {
    condition = { for rule in google_compute_forwarding_rule.endpoint : rule.port_range => "${rule.load_balancing_scheme} ${rule.ip_address}" } == {
      6443 = "INTERNAL_MANAGED endpoint", 50001 = "INTERNAL_MANAGED endpoint"
    }
    error_message = "Both ports must go through a proxy, on one address."
  }
  assert {
    condition     = output.endpoint_addresses == [google_compute_address.endpoint.address] && google_compute_address.endpoint.purpose == "SHARED_LOADBALANCER_VIP"
    error_message = "The endpoint's address is not made known, or two rules cannot share it."
  }
  assert {
    condition = alltrue([for port, it in google_compute_region_backend_service.control : (
      it.timeout_sec >= 3600 &&
      one([for named in google_compute_region_instance_group_manager.pool["control"].named_port : named.port if named.name == it.port_name]) == tonumber(port)
    )])
    error_message = "The control planes do not serve a port, or idle streams are cut."
  }
}

run "gcp_replaces_no_instance_by_itself" {
  command = plan
  variables {
    workers = { batch = { min = 0, max = 9, spot = true, instance_types = ["n4-standard-2"] } }
  }
  assert {
    condition = alltrue([for group in google_compute_region_instance_group_manager.pool : length(group.auto_healing_policies) == 0 && [
      for it in group.update_policy : [it.type, it.instance_redistribution_type, it.max_surge_fixed]
    ] == [["OPPORTUNISTIC", "NONE", 0]]])
    error_message = "A group would heal, update, rebalance or overprovision its instances."
  }
  assert {
    condition = { for pool, group in google_compute_region_instance_group_manager.pool : pool => [
      group.instance_lifecycle_policy[0].default_action_on_failure, google_compute_instance_template.pool[pool].scheduling[0].provisioning_model
    ] } == { batch = ["REPAIR", "SPOT"], control = ["DO_NOTHING", "STANDARD"] }
    error_message = "Control planes must be on demand and never repaired, and these workers neither."
  }
  assert {
    condition = { for group in google_compute_region_instance_group_manager.pool : group.name => [
      for label in ["postern-min", "postern-max"] : group.all_instances_config[0].labels[label]
    ] } == { postern-prod-batch = ["0", "9"], postern-prod-control = ["3", "3"] }
    error_message = "The hub would not find a group, or its limits."
  }
  assert {
    condition     = { for pool, it in google_compute_instance_template.pool : pool => it.disk[0].disk_type } == { batch = "hyperdisk-balanced", control = "pd-balanced" }
    error_message = "A disk is too slow for etcd, or does not fit its machine."
  }
}

run "nat_keeps_the_nodes_private" {
  command = plan
  variables {
    egress = "nat"
  }
  assert {
    condition     = length(google_compute_router_nat.this) == 1 && alltrue([for it in google_compute_instance_template.pool : length(it.network_interface[0].access_config) == 0])
    error_message = "Nodes are not private behind a NAT."
  }
  assert {
    condition     = google_compute_route.internet[0].dest_range == "0.0.0.0/0" && length(google_compute_firewall.closed) + length(google_dns_policy.no_resolver) == 0
    error_message = "The way out or the resolver is closed."
  }
}

run "public_needs_no_edge" {
  command = plan
  variables {
    egress = "public"
    edge   = null
  }
  assert {
    condition = length(google_compute_router_nat.this) + length(google_compute_network_peering.edge) == 0 && alltrue([
      for it in google_compute_instance_template.pool : length(it.network_interface[0].access_config) == 1
    ])
    error_message = "Nodes do not have public addresses of their own."
  }
  assert {
    condition     = google_compute_route.internet[0].next_hop_gateway == "default-internet-gateway" && length(google_compute_firewall.closed) + length(google_dns_policy.no_resolver) == 0
    error_message = "The way out or the resolver is closed."
  }
}

run "gcp_is_handed_the_keys_of_pods_tokens" {
  command = plan
  variables {
    workload_identity = { issuer = "https://postern-0123456789abcdef.invalid", discovery = "{}", keys = "{\"keys\":[]}" }
  }
  assert {
    condition = [
      for it in google_iam_workload_identity_pool_provider.pods[0].oidc : [it.issuer_uri, it.jwks_json]
    ] == [[output.oidc_issuer, var.workload_identity.keys]]
    error_message = "The pool does not trust this cluster's issuer and keys."
  }
  assert {
    condition     = output.principal_prefix == "principal://iam.googleapis.com/projects/1/locations/global/workloadIdentityPools/pods/subject/system:serviceaccount:"
    error_message = "No role could be given to a service account."
  }
}

run "mistakes_are_refused" {
  command = plan
  variables {
    range   = "10.10.0.0/16"
    workers = { control = {} }
    zones   = ["europe-west1-b", "us-east1-b"]
  }
  expect_failures = [var.range, var.workers, var.zones]
}
