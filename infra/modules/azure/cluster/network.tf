locals {
  tags = { postern-cluster = var.name }
}

resource "azurerm_virtual_network" "this" {
  name                = local.title
  resource_group_name = var.resource_group
  location            = local.region
  address_space       = [var.range]
  tags                = local.tags
}

resource "azurerm_subnet" "nodes" {
  name                 = "nodes"
  resource_group_name  = var.resource_group
  virtual_network_name = azurerm_virtual_network.this.name
  address_prefixes     = [local.node_subnet]

  # By default Azure lends every machine a public address.
  default_outbound_access_enabled = false
}

# The way to the hub and the gateways.
resource "azurerm_virtual_network_peering" "edge" {
  count = length(var.edge[*])

  name                      = "edge"
  resource_group_name       = var.resource_group
  virtual_network_name      = azurerm_subnet.nodes.virtual_network_name
  remote_virtual_network_id = var.edge.network_id
}

resource "azurerm_virtual_network_peering" "from_edge" {
  count = length(var.edge[*])

  name                      = local.title
  resource_group_name       = split("/", var.edge.network_id)[4]
  virtual_network_name      = basename(var.edge.network_id)
  remote_virtual_network_id = azurerm_virtual_network.this.id

  depends_on = [azurerm_virtual_network_peering.edge]
}

# Nothing below exists unless egress is "nat".

resource "azurerm_public_ip" "nat" {
  count = var.egress == "nat" ? 1 : 0

  name                = "${local.title}-nat"
  resource_group_name = var.resource_group
  location            = local.region
  allocation_method   = "Static"
  tags                = local.tags
}

resource "azurerm_nat_gateway" "this" {
  count = length(azurerm_public_ip.nat)

  name                = local.title
  resource_group_name = var.resource_group
  location            = local.region
  tags                = local.tags
}

resource "azurerm_nat_gateway_public_ip_association" "this" {
  count = length(azurerm_nat_gateway.this)

  nat_gateway_id       = azurerm_nat_gateway.this[0].id
  public_ip_address_id = azurerm_public_ip.nat[0].id
}

resource "azurerm_subnet_nat_gateway_association" "this" {
  count = length(azurerm_nat_gateway.this)

  subnet_id      = azurerm_subnet.nodes.id
  nat_gateway_id = azurerm_nat_gateway.this[0].id
}
