data "azurerm_client_config" "this" {}

locals {
  tags = { postern-edge = var.name }

  edge = {
    account           = data.azurerm_client_config.this.subscription_id
    region            = local.region
    network_id        = azurerm_virtual_network.this.id
    range             = var.range
    hub_addresses     = values(local.hubs)[*].address
    gateway_addresses = values(local.gateways)[*].address
  }

  # The first rule that matches decides. `VirtualNetwork` covers the peered networks, so a new cluster needs no rule here.
  rules = { for role in local.roles : role => concat(
    [for port in local.operator_ports[role] : { name = "operators-${port}", protocol = "Tcp", port = port, ranges = var.operators }],
    [for rule in [
      { role = "hub", name = "nodes", protocol = "Tcp", port = 7443, tag = "VirtualNetwork" },
      { role = "gateway", name = "tunnels", protocol = "Udp", port = 51820, tag = "VirtualNetwork" },
      { role = "gateway", name = "grants", protocol = "Tcp", port = 51820, ranges = [local.subnet] },
      { role = role, name = "closed-in", access = "Deny", tag = "*" },
    ] : rule if rule.role == role],
    # For Azure's APIs, OpenTofu's registry, Debian's updates, the other hubs and the database.
    [for port in local.has_database ? distinct([443, 7443, var.database_port]) : [443] : {
      name = "out-${port}", direction = "Outbound", protocol = "Tcp", port = port, tag = "*"
    } if role == "hub"],
    [for name in ["closed-out"] : { name = name, direction = "Outbound", access = "Deny", tag = "*" } if role == "hub"],
  ) }
}

resource "azurerm_virtual_network" "this" {
  name                = var.name
  resource_group_name = var.resource_group
  location            = local.region
  address_space       = [var.range]
  tags                = local.tags
}

resource "azurerm_subnet" "this" {
  name                            = "edge"
  resource_group_name             = var.resource_group
  virtual_network_name            = azurerm_virtual_network.this.name
  address_prefixes                = [local.subnet]
  default_outbound_access_enabled = false
}

resource "azurerm_network_security_group" "this" {
  for_each = local.roles

  name                = "${var.name}-${each.key}"
  resource_group_name = var.resource_group
  location            = local.region
  tags                = local.tags

  dynamic "security_rule" {
    for_each = local.rules[each.key]
    iterator = rule

    content {
      name                       = rule.value.name
      direction                  = try(rule.value.direction, "Inbound")
      priority                   = 100 + rule.key
      access                     = try(rule.value.access, "Allow")
      protocol                   = try(rule.value.protocol, "*")
      source_address_prefix      = try(rule.value.tag, null)
      source_address_prefixes    = try(rule.value.ranges, null)
      source_port_range          = "*"
      destination_address_prefix = "*"
      destination_port_range     = try(rule.value.port, "*")
    }
  }
}

# These two outlive the machines, and with them both addresses.
resource "azurerm_public_ip" "this" {
  for_each = local.machines

  name                = "${var.name}-${each.key}"
  resource_group_name = var.resource_group
  location            = local.region
  allocation_method   = "Static"
  zones               = [substr(each.value.zone, -1, 1)]
  tags                = local.tags

  # Azure would forget an idle connection through a gateway after four minutes.
  idle_timeout_in_minutes = 30
}

resource "azurerm_network_interface" "this" {
  for_each = local.machines

  name                = "${var.name}-${each.key}"
  resource_group_name = var.resource_group
  location            = local.region
  tags                = local.tags

  ip_configuration {
    name                          = "eth0"
    subnet_id                     = azurerm_subnet.this.id
    private_ip_address            = each.value.address
    private_ip_address_allocation = "Static"
    public_ip_address_id          = azurerm_public_ip.this[each.key].id
  }
}

resource "azurerm_network_interface_security_group_association" "this" {
  for_each = local.machines

  network_interface_id      = azurerm_network_interface.this[each.key].id
  network_security_group_id = azurerm_network_security_group.this[each.value.role].id
}
