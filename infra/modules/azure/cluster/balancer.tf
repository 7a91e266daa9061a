# The cluster's endpoint, and a public load balancer for ingress.

locals {
  has_ingress = length(var.ingress) > 0
}

resource "azurerm_lb" "endpoint" {
  name                = local.title
  resource_group_name = var.resource_group
  location            = local.region
  tags                = local.tags

  frontend_ip_configuration {
    name                          = "endpoint"
    subnet_id                     = azurerm_subnet.nodes.id
    private_ip_address            = local.endpoint_address
    private_ip_address_allocation = "Static"
    zones                         = ["1", "2", "3"]
  }

  # Azure refuses an address in a subnet while that subnet is being changed.
  depends_on = [azurerm_subnet_nat_gateway_association.this, azurerm_subnet_network_security_group_association.nodes]
}

resource "azurerm_lb_backend_address_pool" "control" {
  name            = "control"
  loadbalancer_id = azurerm_lb.endpoint.id
}

# A backend that is sent to itself hangs. Both ports go by the API server's health, so a control plane gets nothing
# until it has joined, and from then on it uses KubePrism.
resource "azurerm_lb_probe" "control" {
  name                = "kubernetes"
  loadbalancer_id     = azurerm_lb.endpoint.id
  port                = 6443
  interval_in_seconds = 5
}

resource "azurerm_lb_rule" "endpoint" {
  for_each = local.control_ports

  name                           = each.key
  loadbalancer_id                = azurerm_lb.endpoint.id
  frontend_ip_configuration_name = "endpoint"
  protocol                       = "Tcp"
  frontend_port                  = each.key
  backend_port                   = each.key
  backend_address_pool_ids       = [azurerm_lb_backend_address_pool.control.id]
  probe_id                       = azurerm_lb_probe.control.id
  idle_timeout_in_minutes        = 30
  tcp_reset_enabled              = true
}

resource "azurerm_public_ip" "ingress" {
  count = local.has_ingress ? 1 : 0

  name                = "${local.title}-ingress"
  resource_group_name = var.resource_group
  location            = local.region
  allocation_method   = "Static"
  zones               = ["1", "2", "3"]
  tags                = local.tags
}

resource "azurerm_lb" "ingress" {
  count = local.has_ingress ? 1 : 0

  name                = "${local.title}-ingress"
  resource_group_name = var.resource_group
  location            = local.region
  tags                = local.tags

  frontend_ip_configuration {
    name                 = "ingress"
    public_ip_address_id = azurerm_public_ip.ingress[0].id
  }
}

resource "azurerm_lb_backend_address_pool" "workers" {
  count = local.has_ingress ? 1 : 0

  name            = "workers"
  loadbalancer_id = azurerm_lb.ingress[0].id
}

resource "azurerm_lb_probe" "ingress" {
  for_each = local.node_ports

  name            = each.key
  loadbalancer_id = azurerm_lb.ingress[0].id
  port            = each.key
}

resource "azurerm_lb_rule" "ingress" {
  for_each = var.ingress

  name                           = each.key
  loadbalancer_id                = azurerm_lb.ingress[0].id
  frontend_ip_configuration_name = "ingress"
  protocol                       = "Tcp"
  frontend_port                  = each.key
  backend_port                   = each.value
  backend_address_pool_ids       = azurerm_lb_backend_address_pool.workers[*].id
  probe_id                       = azurerm_lb_probe.ingress[each.value].id

  # By default a rule also lets its backends out, from the balancer's address.
  disable_outbound_snat = true
}
