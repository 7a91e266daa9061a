locals {
  edge = {
    account                   = local.account
    region                    = local.region
    vpc_id                    = aws_vpc.this.id
    range                     = var.range
    route_table_id            = aws_route_table.this.id
    subnet_ids                = concat([aws_subnet.this.id], values(aws_subnet.other)[*].id)
    hub_addresses             = values(local.hubs)[*].address
    hub_security_group_id     = aws_security_group.this["hub"].id
    gateway_addresses         = values(local.gateways)[*].address
    gateway_security_group_id = aws_security_group.this["gateway"].id
  }
}

output "edge" {
  description = "For the cluster module's variable of this name."
  value       = local.edge
}

output "hub_address" {
  description = "Where operators reach the first hub."
  value       = "${aws_eip.this["hub"].public_ip}:8443"
}

output "hub_addresses" {
  description = "Where operators reach each hub. The `hub` of a CLI config takes them all, with commas."
  value       = [for key in keys(local.hubs) : "${aws_eip.this[key].public_ip}:8443"]
}

output "egress_addresses" {
  description = "Where the clusters' traffic comes from, for others' allow-lists."
  value       = [for key in keys(local.gateways) : aws_eip.this[key].public_ip]
}

output "instances" {
  description = "The private address of each hub and gateway, by the end of its group's name."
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
