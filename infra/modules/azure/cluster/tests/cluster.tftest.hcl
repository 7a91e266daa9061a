# The provider checks the form of each id that it is given.
mock_provider "azurerm" {
  mock_resource "azurerm_virtual_network" {
    defaults = { id = "/subscriptions/s/resourceGroups/prod/providers/Microsoft.Network/virtualNetworks/a" }
  }
  mock_resource "azurerm_subnet" {
    defaults = { id = "/subscriptions/s/resourceGroups/prod/providers/Microsoft.Network/virtualNetworks/a/subnets/a" }
  }
  mock_resource "azurerm_network_security_group" {
    defaults = { id = "/subscriptions/s/resourceGroups/prod/providers/Microsoft.Network/networkSecurityGroups/a" }
  }
  mock_resource "azurerm_application_security_group" {
    defaults = { id = "/subscriptions/s/resourceGroups/prod/providers/Microsoft.Network/applicationSecurityGroups/a" }
  }
  mock_resource "azurerm_public_ip" {
    defaults = { id = "/subscriptions/s/resourceGroups/prod/providers/Microsoft.Network/publicIPAddresses/a" }
  }
  mock_resource "azurerm_nat_gateway" {
    defaults = { id = "/subscriptions/s/resourceGroups/prod/providers/Microsoft.Network/natGateways/a" }
  }
  mock_resource "azurerm_lb" {
    defaults = { id = "/subscriptions/s/resourceGroups/prod/providers/Microsoft.Network/loadBalancers/a" }
  }
  mock_resource "azurerm_storage_account" {
    defaults = { id = "/subscriptions/s/resourceGroups/prod/providers/Microsoft.Storage/storageAccounts/issuer" }
  }
}

override_resource {
  target = azurerm_lb_backend_address_pool.control
  values = { id = "/subscriptions/s/resourceGroups/prod/providers/Microsoft.Network/loadBalancers/a/backendAddressPools/control" }
}

override_resource {
  target = azurerm_lb_backend_address_pool.workers
  values = { id = "/subscriptions/s/resourceGroups/prod/providers/Microsoft.Network/loadBalancers/b/backendAddressPools/workers" }
}

override_resource {
  target = azurerm_lb_probe.control
  values = { id = "/subscriptions/s/resourceGroups/prod/providers/Microsoft.Network/loadBalancers/a/probes/kubernetes" }
}

override_resource {
  target = azurerm_lb_probe.ingress
  values = { id = "/subscriptions/s/resourceGroups/prod/providers/Microsoft.Network/loadBalancers/b/probes/ingress" }
}

variables {
  name           = "prod"
  resource_group = "prod"
  zones          = ["westeurope-1", "westeurope-3"]
  image          = "/subscriptions/s/resourceGroups/edge/providers/Microsoft.Compute/galleries/postern/images/talos/versions/1.0.0"
  user_data      = "kind: ExtensionServiceConfig"
  edge = {
    network_id        = "/subscriptions/s/resourceGroups/edge/providers/Microsoft.Network/virtualNetworks/postern"
    range             = "10.10.0.0/24"
    hub_addresses     = ["10.10.0.10", "10.10.0.30"]
    gateway_addresses = ["10.10.0.11", "10.10.0.31"]
  }
}

run "the_tunnel_is_the_only_way_out" {
  command = plan
  variables {
    direct  = ["10.50.0.0/24"]
    ingress = { 443 = 30443 }
  }
  assert {
    condition     = azurerm_subnet.nodes.default_outbound_access_enabled == false && length(azurerm_nat_gateway.this) == 0 && azurerm_lb_rule.ingress["443"].disable_outbound_snat == true
    error_message = "Azure, a NAT gateway or the public balancer lends the nodes an address."
  }
  assert {
    condition     = alltrue([for set in azurerm_linux_virtual_machine_scale_set.pool : length(set.network_interface[0].ip_configuration[0].public_ip_address) == 0])
    error_message = "A node has a public address."
  }
  assert {
    condition = { for it in azurerm_network_security_group.nodes.security_rule : it.priority => join(" ", [
      it.access, it.protocol, it.destination_port_range, try(coalesce(it.destination_address_prefix), join(",", it.destination_address_prefixes))
      ]) if it.direction == "Outbound" && it.source_address_prefix == "*" } == {
      100 = "Deny * * AzurePlatformDNS"
      101 = "Allow * * 10.20.0.0/16,10.50.0.0/24"
      102 = "Allow Tcp 7443 10.10.0.10,10.10.0.30"
      103 = "Allow Udp 51820 10.10.0.11,10.10.0.31"
      104 = "Deny * * *"
    }
    error_message = "Nodes may reach Azure's own resolver, or more or less than they should."
  }
  assert {
    condition     = azurerm_virtual_network_peering.from_edge[0].resource_group_name == "edge" && azurerm_virtual_network_peering.from_edge[0].virtual_network_name == "postern"
    error_message = "The edge's side of the peering is not in the edge's network."
  }
}

run "only_nodes_and_balancers_get_in" {
  command = plan
  variables {
    ingress = { 443 = 30443 }
  }
  assert {
    condition = { for it in azurerm_network_security_group.nodes.security_rule : it.priority => join(" ", [
      it.access, it.protocol, it.destination_port_range, try(coalesce(it.source_address_prefix), coalesce(one(it.source_address_prefixes)), one(it.source_application_security_group_ids))
      ]) if it.direction == "Inbound" } == {
      100 = "Allow Tcp 50000 ${azurerm_application_security_group.control.id}"
      101 = "Deny Tcp 50000 *"
      102 = "Allow * * 10.20.0.0/17"
      103 = "Allow * * AzureLoadBalancer"
      104 = "Allow Tcp 30443 Internet"
      105 = "Deny * * *"
    }
    error_message = "Strangers reach the nodes, or a worker reaches Talos's API."
  }
  assert {
    condition = [
      for pool, set in azurerm_linux_virtual_machine_scale_set.pool : pool if length(set.network_interface[0].ip_configuration[0].application_security_group_ids) > 0
    ] == ["control"]
    error_message = "Talos's API is not open to just the control planes."
  }
  assert {
    condition = alltrue([for set in azurerm_linux_virtual_machine_scale_set.pool : (
      set.admin_password == null && one(set.admin_ssh_key).public_key == local.no_key && length(set.identity) == 0 &&
      set.provision_vm_agent == false && set.extension_operations_enabled == false
    )])
    error_message = "A node takes a login or an extension, or has an identity that its pods could use."
  }
  assert {
    condition = azurerm_lb_rule.ingress["443"].backend_port == 30443 && (
      azurerm_linux_virtual_machine_scale_set.pool["workers"].network_interface[0].ip_configuration[0].load_balancer_backend_address_pool_ids ==
      toset(azurerm_lb_rule.ingress["443"].backend_address_pool_ids)
    )
    error_message = "Ingress does not lead to the workers' node port."
  }
}

run "a_joining_node_can_use_the_endpoint" {
  command = plan
  assert {
    condition = { for rule in azurerm_lb_rule.endpoint : rule.frontend_port => [rule.backend_port, rule.probe_id] } == {
      6443 = [6443, azurerm_lb_probe.control.id], 50001 = [50001, azurerm_lb_probe.control.id]
    } && azurerm_lb_probe.control.port == 6443
    error_message = "A control plane could be sent to itself before it has joined."
  }
  assert {
    condition = alltrue([for rule in azurerm_lb_rule.endpoint : (
      toset(rule.backend_address_pool_ids) == azurerm_linux_virtual_machine_scale_set.pool["control"].network_interface[0].ip_configuration[0].load_balancer_backend_address_pool_ids
    )])
    error_message = "A port does not lead to the control planes."
  }
  assert {
    condition     = output.endpoint_addresses == [for it in azurerm_lb.endpoint.frontend_ip_configuration : it.private_ip_address if it.private_ip_address_allocation == "Static"]
    error_message = "The endpoint's address is not fixed, or not made known."
  }
}

# `tofu test` cannot see the provider's `features`. A unit test in infra/src/module.rs checks that they reimage nothing.
run "azure_replaces_no_instance_by_itself" {
  command = plan
  variables {
    workers = { batch = { min = 0, max = 9, spot = true, labels = { "acme.com/team" = "ml" } } }
  }
  assert {
    condition = alltrue([for set in azurerm_linux_virtual_machine_scale_set.pool : (
      [set.upgrade_mode, set.overprovision, set.single_placement_group, set.zone_balance] == ["Manual", false, false, false] &&
      length(set.automatic_instance_repair) + length(set.automatic_os_upgrade_policy) + length(set.rolling_upgrade_policy) == 0
    )])
    error_message = "A set would repair, upgrade or overprovision its instances, or refuse a new one."
  }
  assert {
    condition = { for set in azurerm_linux_virtual_machine_scale_set.pool : set.name => join(" ", concat(
      [set.priority, coalesce(set.eviction_policy, "-"), set.tags.min, set.tags.max], set.termination_notification[*].timeout
    )) } == { postern-prod-batch = "Spot Delete 0 9", postern-prod-control = "Regular - 3 3 PT5M" }
    error_message = "A set has the wrong name, priority, limits or notice."
  }
  assert {
    condition     = azurerm_linux_virtual_machine_scale_set.pool["batch"].tags["k8s.io_cluster-autoscaler_node-template_label_acme.com_team"] == "ml"
    error_message = "The autoscaler is not told a new node's labels."
  }
}

run "nat_keeps_the_nodes_private" {
  command = plan
  variables {
    egress = "nat"
  }
  assert {
    condition = length(azurerm_subnet_nat_gateway_association.this) + length(azurerm_nat_gateway_public_ip_association.this) == 2 && alltrue([
      for set in azurerm_linux_virtual_machine_scale_set.pool : length(set.network_interface[0].ip_configuration[0].public_ip_address) == 0
    ])
    error_message = "Nodes are not private behind a NAT gateway."
  }
  assert {
    condition     = toset(azurerm_network_security_group.nodes.security_rule[*].direction) == toset(["Inbound"])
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
    condition = length(azurerm_nat_gateway.this) + length(azurerm_virtual_network_peering.edge) == 0 && alltrue([
      for set in azurerm_linux_virtual_machine_scale_set.pool : length(set.network_interface[0].ip_configuration[0].public_ip_address) == 1
    ])
    error_message = "Nodes do not have public addresses of their own."
  }
  assert {
    condition = toset([for it in azurerm_network_security_group.nodes.security_rule : "${it.direction} ${it.access} ${it.name}"]) == toset([
      "Inbound Allow talos", "Inbound Deny talos-from-others", "Inbound Allow nodes", "Inbound Allow probes", "Inbound Deny closed-in",
    ])
    error_message = "The way out is closed, or the internet gets in."
  }
}

run "only_the_issuers_two_documents_are_public" {
  command = plan
  variables {
    workload_identity = { issuer = "https://postern0123456789abcdef.blob.core.windows.net/oidc", discovery = "{}", keys = "{\"keys\":[{\"kty\":\"RSA\"}]}" }
  }
  assert {
    condition = { for it in azurerm_storage_blob.issuer : "https://${it.storage_account_name}.blob.core.windows.net/${it.storage_container_name}/${it.name}" => it.source_content } == {
      "${output.oidc_issuer}/.well-known/jwks.json"            = var.workload_identity.keys
      "${output.oidc_issuer}/.well-known/openid-configuration" = var.workload_identity.discovery
    }
    error_message = "Entra ID would not find a document."
  }
  assert {
    condition     = azurerm_storage_account.issuer[0].shared_access_key_enabled == false && azurerm_storage_container.issuer[0].container_access_type == "blob"
    error_message = "A shared key could publish other keys, or anyone may list the container."
  }
}

run "a_key_that_entra_id_would_not_take_is_refused" {
  command = plan
  variables {
    workload_identity = { issuer = "https://postern0123456789abcdef.blob.core.windows.net/oidc", discovery = "{}", keys = "{\"keys\":[{\"kty\":\"EC\"}]}" }
  }
  expect_failures = [azurerm_storage_account.issuer]
}

run "mistakes_are_refused" {
  command = plan
  variables {
    name    = "a-name-that-leaves-no-room-for-a-pools"
    edge    = null
    workers = {}
    zones   = ["westeurope"]
  }
  expect_failures = [var.egress, var.workers, var.zones]
}
