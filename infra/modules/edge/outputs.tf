output "edge" {
  description = "For the cluster module's variable of this name."
  value       = local.edge
}

output "hub_address" {
  description = "Where operators reach the first hub."
  value       = "${local.public_addresses["hub"]}:8443"
}

output "hub_addresses" {
  description = "Where operators reach each hub. The `hub` of a CLI config takes them all, with commas."
  value       = [for key in keys(local.hubs) : "${local.public_addresses[key]}:8443"]
}

output "egress_addresses" {
  description = "Where the clusters' traffic comes from, for others' allow-lists."
  value       = [for key in keys(local.gateways) : local.public_addresses[key]]
}

output "instances" {
  description = "The private address of each hub and gateway, by the end of its name."
  value       = { for key, it in local.machines : key => it.address }
}

output "admin_config_secret" {
  description = "The secret that holds the first CLI config, once the hub has started."
  value       = local.secrets.admin
}

output "key_secret" {
  description = "The secret without which the hub's store does not open."
  value       = local.secrets.key
}
