output "endpoint_addresses" {
  description = "For the cluster file's `endpointAddresses`."
  value       = [local.endpoint_address]
}

output "groups" {
  description = "For each pool, its `vmss` in the cluster file."
  value       = { for pool, group in azurerm_linux_virtual_machine_scale_set.pool : pool => group.name }
}

output "network_id" {
  description = "For a database, or whatever else lives beside the nodes."
  value       = azurerm_virtual_network.this.id
}

output "ingress_address" {
  description = "The address of the public load balancer, if there is one."
  value       = one(azurerm_public_ip.ingress[*].ip_address)
}

output "oidc_issuer" {
  description = "With workload identity, the issuer of service accounts' tokens."
  value       = one(var.workload_identity[*].issuer)
}
