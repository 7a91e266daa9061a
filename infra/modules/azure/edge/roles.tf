resource "azurerm_user_assigned_identity" "this" {
  for_each = local.roles

  name                = "${var.name}-${each.key}"
  resource_group_name = var.resource_group
  location            = local.region
  tags                = local.tags
}

locals {
  subscription = "/subscriptions/${local.edge.account}"
  own_group    = "${local.subscription}/resourceGroups/${var.resource_group}"
  containers   = "${local.own_group}/providers/Microsoft.Storage/storageAccounts/${local.storage_account}/blobServices/default/containers"
  programs_in  = "${local.containers}/${split("/", var.programs.postern.url)[3]}"
  vaults       = { for key, vault in azurerm_key_vault.this : key => "${local.own_group}/providers/Microsoft.KeyVault/vaults/${vault.name}" }

  # `postern infra role` prints the first two as well.
  role_files = { for name in ["infra", "quotas", "edge"] : name => jsondecode(file("${path.module}/policies/${name}.json")) }

  hub_scopes = merge(
    { for name in var.cluster_resource_groups : "infra ${name}" => "${local.subscription}/resourceGroups/${name}" },
    { "edge network" = azurerm_virtual_network.this.id, "quotas everywhere" = local.subscription },
  )

  rights = {
    hub-programs     = { who = "hub", role = "Storage Blob Data Reader", scope = local.programs_in }
    gateway-programs = { who = "gateway", role = "Storage Blob Data Reader", scope = local.programs_in }
    backups          = { who = "hub", role = "Storage Blob Data Contributor", scope = "${local.containers}/edge-${var.name}" }
    images           = { who = "hub", role = "Reader", scope = local.own_group }
    hub-secrets      = { who = "hub", role = "Key Vault Secrets Officer", scope = local.vaults.hub }
    hub-join         = { who = "hub", role = "Key Vault Secrets Officer", scope = local.vaults.join }
    gateway-join     = { who = "gateway", role = "Key Vault Secrets User", scope = local.vaults.join }
  }
}

resource "azurerm_role_assignment" "this" {
  for_each = local.rights

  scope                = each.value.scope
  role_definition_name = each.value.role
  principal_id         = azurerm_user_assigned_identity.this[each.value.who].principal_id
  principal_type       = "ServicePrincipal"
}

# Whoever runs this reads the first CLI config from there.
resource "azurerm_role_assignment" "operator" {
  scope                = local.vaults.hub
  role_definition_name = "Key Vault Secrets Officer"
  principal_id         = data.azurerm_client_config.this.object_id
}

# None can give anyone a role, so the hub cannot widen its own.
resource "azurerm_role_definition" "this" {
  for_each = local.role_files

  name              = "${var.name}-${each.key}-${substr(terraform_data.edge.id, 0, 8)}"
  description       = each.value.Description
  scope             = local.subscription
  assignable_scopes = [local.subscription]

  permissions {
    actions      = each.value.Actions
    data_actions = each.value.DataActions
  }
}

resource "azurerm_role_assignment" "hub" {
  for_each = local.hub_scopes

  scope              = each.value
  role_definition_id = azurerm_role_definition.this[split(" ", each.key)[0]].role_definition_resource_id
  principal_id       = azurerm_user_assigned_identity.this["hub"].principal_id
  principal_type     = "ServicePrincipal"
}
