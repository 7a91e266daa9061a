locals {
  edge = {
    account                   = local.account
    region                    = local.region
    vpc_id                    = aws_vpc.this.id
    range                     = var.range
    route_table_id            = aws_route_table.this.id
    subnet_ids                = [aws_subnet.this.id]
    hub_addresses             = [local.addresses.hub]
    hub_security_group_id     = aws_security_group.this["hub"].id
    gateway_addresses         = [local.addresses.gateway]
    gateway_security_group_id = aws_security_group.this["gateway"].id
  }
}

output "edge" {
  description = "For the cluster module's variable of this name."
  value       = local.edge
}

output "hub_address" {
  description = "Where operators reach the hub."
  value       = "${aws_eip.this["hub"].public_ip}:8443"
}

output "egress_addresses" {
  description = "Where the clusters' traffic comes from, for others' allow-lists."
  value       = [aws_eip.this["gateway"].public_ip]
}

output "admin_config_secret" {
  description = "The secret that holds the first CLI config, once the hub has started."
  value       = local.secrets.admin
}

output "key_secret" {
  description = "The secret without which the hub's store does not open."
  value       = local.secrets.key
}
