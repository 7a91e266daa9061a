# Azure's own last rules admit every peered network, and let everything out. So each list ends in a denial.

locals {
  # The first rule that matches decides. A peer is a service tag, or a list of ranges.
  inbound = concat(
    [
      { name = "talos", access = "Allow", protocol = "Tcp", port = local.talos_port, from_control = true },
      { name = "talos-from-others", access = "Deny", protocol = "Tcp", port = local.talos_port, tag = "*" },
      { name = "nodes", access = "Allow", ranges = [local.node_subnet] },
      { name = "probes", access = "Allow", tag = "AzureLoadBalancer" },
    ],
    [for port in local.node_ports : { name = "ingress-${port}", access = "Allow", protocol = "Tcp", port = port, tag = "Internet" }],
    [{ name = "closed-in", access = "Deny", tag = "*" }],
  )

  outbound = [for rule in [
    # The resolver at 168.63.129.16 obeys no route and no other rule, and would carry DNS around the gateway.
    { name = "resolver", access = "Deny", tag = "AzurePlatformDNS" },
    { name = "direct", access = "Allow", ranges = concat([var.range], var.direct) },
    { name = "hub", access = "Allow", protocol = "Tcp", port = 7443, ranges = try(var.edge.hub_addresses, []) },
    { name = "gateway", access = "Allow", protocol = "Udp", port = 51820, ranges = try(var.edge.gateway_addresses, []) },
    { name = "closed-out", access = "Deny", tag = "*" },
  ] : rule if local.is_isolated]
}

# It only tells control planes from workers.
resource "azurerm_application_security_group" "control" {
  name                = "${local.title}-control"
  resource_group_name = var.resource_group
  location            = local.region
  tags                = local.tags
}

# Rules are written inline, so that one which is added by hand shows as drift.
resource "azurerm_network_security_group" "nodes" {
  name                = local.title
  resource_group_name = var.resource_group
  location            = local.region
  tags                = local.tags

  dynamic "security_rule" {
    for_each = local.inbound
    iterator = rule

    content {
      name                                  = rule.value.name
      direction                             = "Inbound"
      priority                              = 100 + rule.key
      access                                = rule.value.access
      protocol                              = try(rule.value.protocol, "*")
      source_address_prefix                 = try(rule.value.tag, null)
      source_address_prefixes               = try(rule.value.ranges, null)
      source_application_security_group_ids = can(rule.value.from_control) ? [azurerm_application_security_group.control.id] : null
      source_port_range                     = "*"
      destination_address_prefix            = "*"
      destination_port_range                = try(rule.value.port, "*")
    }
  }

  dynamic "security_rule" {
    for_each = local.outbound
    iterator = rule

    content {
      name                         = rule.value.name
      direction                    = "Outbound"
      priority                     = 100 + rule.key
      access                       = rule.value.access
      protocol                     = try(rule.value.protocol, "*")
      source_address_prefix        = "*"
      source_port_range            = "*"
      destination_address_prefix   = try(rule.value.tag, null)
      destination_address_prefixes = try(rule.value.ranges, null)
      destination_port_range       = try(rule.value.port, "*")
    }
  }
}

resource "azurerm_subnet_network_security_group_association" "nodes" {
  subnet_id                 = azurerm_subnet.nodes.id
  network_security_group_id = azurerm_network_security_group.nodes.id
}
