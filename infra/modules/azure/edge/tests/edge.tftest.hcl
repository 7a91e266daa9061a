# The provider checks the form of each id that it is given.
mock_provider "azurerm" {
  mock_data "azurerm_client_config" {
    defaults = {
      subscription_id = "11111111-1111-1111-1111-111111111111"
      tenant_id       = "22222222-2222-2222-2222-222222222222"
      object_id       = "33333333-3333-3333-3333-333333333333"
    }
  }
  mock_resource "azurerm_user_assigned_identity" {
    defaults = {
      id           = "/subscriptions/s/resourceGroups/edge/providers/Microsoft.ManagedIdentity/userAssignedIdentities/a"
      principal_id = "44444444-4444-4444-4444-444444444444"
    }
  }
  mock_resource "azurerm_virtual_network" {
    defaults = { id = "/subscriptions/s/resourceGroups/edge/providers/Microsoft.Network/virtualNetworks/a" }
  }
  mock_resource "azurerm_subnet" {
    defaults = { id = "/subscriptions/s/resourceGroups/edge/providers/Microsoft.Network/virtualNetworks/a/subnets/a" }
  }
  mock_resource "azurerm_network_security_group" {
    defaults = { id = "/subscriptions/s/resourceGroups/edge/providers/Microsoft.Network/networkSecurityGroups/a" }
  }
  mock_resource "azurerm_public_ip" {
    defaults = { id = "/subscriptions/s/resourceGroups/edge/providers/Microsoft.Network/publicIPAddresses/a" }
  }
  mock_resource "azurerm_network_interface" {
    defaults = { id = "/subscriptions/s/resourceGroups/edge/providers/Microsoft.Network/networkInterfaces/a" }
  }
  mock_resource "azurerm_managed_disk" {
    defaults = { id = "/subscriptions/s/resourceGroups/edge/providers/Microsoft.Compute/disks/a" }
  }
  mock_resource "azurerm_linux_virtual_machine" {
    defaults = { id = "/subscriptions/s/resourceGroups/edge/providers/Microsoft.Compute/virtualMachines/a" }
  }
}

# The vaults' names follow from this id.
override_resource {
  target = terraform_data.edge
  values = { id = "0123456789abcdef" }
}

variables {
  resource_group          = "edge"
  cluster_resource_groups = ["prod"]
  zone                    = "westeurope-1"
  operators               = ["203.0.113.7/32"]
  programs = {
    postern = { url = "az://account/programs/postern", sha256 = "1111111111111111111111111111111111111111111111111111111111111111" }
    tofu    = { url = "az://account/programs/tofu", sha256 = "2222222222222222222222222222222222222222222222222222222222222222" }
  }
}

run "only_operators_and_peers_get_in_and_nobody_logs_in" {
  command = plan
  variables {
    gateway_settings = { POSTERN_METRICS_LISTEN = "0.0.0.0:9464" }
  }
  assert {
    condition = { for role, group in azurerm_network_security_group.this : role => { for it in group.security_rule : it.priority => join(" ", [
      it.direction, it.access, it.protocol, it.destination_port_range, try(coalesce(it.source_address_prefix), one(it.source_address_prefixes))
      ]) } } == {
      hub = {
        100 = "Inbound Allow Tcp 8443 203.0.113.7/32"
        101 = "Inbound Allow Tcp 7443 VirtualNetwork"
        102 = "Inbound Deny * * *"
        103 = "Outbound Allow Tcp 443 *"
        104 = "Outbound Deny * * *"
      }
      gateway = {
        100 = "Inbound Allow Tcp 9464 203.0.113.7/32"
        101 = "Inbound Allow Udp 51820 VirtualNetwork"
        102 = "Inbound Allow Tcp 51820 10.10.0.0/25"
        103 = "Inbound Deny * * *"
      }
    }
    error_message = "Another port is open, or a lone hub may reach more than HTTPS."
  }
  assert {
    condition     = keys(azurerm_network_interface_security_group_association.this) == ["gateway", "hub"] && azurerm_subnet.this.default_outbound_access_enabled == false
    error_message = "A machine is in no security group, or could leave from an address that Azure lends it."
  }
  assert {
    condition = alltrue([for it in azurerm_linux_virtual_machine.this : (
      it.admin_password == null && one(it.admin_ssh_key).public_key == local.no_key && it.allow_extension_operations == false &&
      strcontains(base64decode(it.custom_data), "\nsystemctl mask --now ssh.service ssh.socket\n")
    )])
    error_message = "A machine takes a login or an extension."
  }
}

run "the_gateway_gets_nothing_of_the_hubs" {
  command = plan
  assert {
    condition = { for key, it in azurerm_role_assignment.this : it.role_definition_name => basename(it.scope) if local.rights[key].who == "gateway" } == {
      "Key Vault Secrets User" = azurerm_key_vault.this["join"].name, "Storage Blob Data Reader" = "programs"
    }
    error_message = "The gateway can do more than read programs and its join token."
  }
  assert {
    condition     = !strcontains(local.user_data.gateway, azurerm_key_vault.this["hub"].name) && strcontains(output.key_secret, azurerm_key_vault.this["hub"].name)
    error_message = "The gateway's secret shares a vault with the hub's key."
  }
  assert {
    condition     = alltrue([for it in azurerm_key_vault.this : it.rbac_authorization_enabled]) && alltrue([for it in azurerm_managed_disk.data : it.network_access_policy == "DenyAll"])
    error_message = "A vault ignores roles, or a disk can be exported."
  }
  assert {
    condition = { for key, it in azurerm_role_assignment.hub : key => trimprefix(it.scope, "/subscriptions/${output.edge.account}") } == {
      "infra prod" = "/resourceGroups/prod", "edge network" = azurerm_virtual_network.this.id, "quotas everywhere" = ""
    } && alltrue([for action in azurerm_role_definition.this["quotas"].permissions[0].actions : endswith(action, "/read")])
    error_message = "The hub may change things outside the clusters' resource groups and the edge's peerings."
  }
  assert {
    condition     = !can(regex("(?i)Microsoft.Authorization|listKeys|storageAccounts/[*]|\"[*]", jsonencode(values(azurerm_role_definition.this)[*].permissions)))
    error_message = "The hub could widen its own rights, or read a storage account's shared keys."
  }
}

run "each_zone_has_a_gateway_and_one_has_the_hub" {
  command = plan
  variables {
    zones = ["westeurope-3"]
    arch  = "arm64"
  }
  assert {
    condition = { for key, it in azurerm_linux_virtual_machine.this : key => join(" ", [
      it.zone, azurerm_managed_disk.data[key].zone, one(azurerm_public_ip.this[key].zones), azurerm_network_interface.this[key].ip_configuration[0].private_ip_address,
      it.source_image_reference[0].sku,
    ]) } == { hub = "1 1 1 10.10.0.10 13-arm64", gateway = "1 1 1 10.10.0.11 13-arm64", gateway-3 = "3 3 3 10.10.0.31 13-arm64" }
    error_message = "A machine is missing, or has the wrong zone, address or image."
  }
  assert {
    condition = output.edge == {
      account       = "11111111-1111-1111-1111-111111111111", region = "westeurope", network_id = azurerm_virtual_network.this.id, range = "10.10.0.0/24"
      hub_addresses = ["10.10.0.10"], gateway_addresses = ["10.10.0.11", "10.10.0.31"]
    }
    error_message = "A cluster would be told the wrong things."
  }
  assert {
    condition     = !strcontains(local.user_data.gateway, "10.10.0.31") && strcontains(local.user_data.gateway-3, "POSTERN_ZONE=westeurope-3\n")
    error_message = "A new zone would replace the first gateway, or is not made known to its own."
  }
}

run "with_a_database_each_zone_has_a_hub" {
  command = plan
  variables {
    zones           = ["westeurope-3"]
    database_secret = "https://hub-9f9f5111f7b27a78.vault.azure.net/secrets/database"
    database_port   = 6432
  }
  assert {
    condition     = output.edge.hub_addresses == ["10.10.0.10", "10.10.0.30"] && [for key, text in local.user_data : key if strcontains(text, "IS_FIRST_HUB=true")] == ["hub"]
    error_message = "Each zone needs a hub, and just one may fill the database."
  }
  assert {
    condition = toset([
      for it in azurerm_network_security_group.this["hub"].security_rule : it.destination_port_range if it.direction == "Outbound" && it.access == "Allow"
    ]) == toset(["443", "7443", "6432"])
    error_message = "Hubs do not reach just HTTPS, each other and the database."
  }
}

run "a_secret_in_another_vault_is_refused" {
  command = plan
  variables {
    database_secret = "https://other.vault.azure.net/secrets/database"
  }
  expect_failures = [azurerm_linux_virtual_machine.this]
}

run "mistakes_are_refused" {
  command = plan
  variables {
    cluster_resource_groups = ["edge"]
    database_secret         = "postgres://postern:hunter2@db.example.com/postern"
    hub_secrets             = { POSTERN_WEBHOOK_URL = "https://hooks.example.com/key" }
  }
  expect_failures = [var.cluster_resource_groups, var.database_secret, var.hub_secrets]
}
