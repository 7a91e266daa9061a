# Workload identity: Entra ID verifies the cluster's service-account tokens by two public documents.

locals {
  issuer_documents = merge([for it in var.workload_identity[*] : {
    "openid-configuration" = it.discovery
    "jwks.json"            = it.keys
  }]...)
}

resource "azurerm_storage_account" "issuer" {
  count = length(var.workload_identity[*])

  name                            = regex("^https://([a-z0-9]+)", var.workload_identity.issuer)[0]
  resource_group_name             = var.resource_group
  location                        = local.region
  account_tier                    = "Standard"
  account_replication_type        = "ZRS"
  allow_nested_items_to_be_public = true
  shared_access_key_enabled       = false
  tags                            = local.tags

  lifecycle {
    precondition {
      condition     = alltrue([for key in jsondecode(var.workload_identity.keys).keys : key.kty == "RSA"])
      error_message = "Entra ID takes only RSA, and this cluster's service-account key is not."
    }
  }
}

# Anyone may read a blob by its name, and nobody may list them.
resource "azurerm_storage_container" "issuer" {
  count = length(azurerm_storage_account.issuer)

  name                  = basename(var.workload_identity.issuer)
  storage_account_id    = azurerm_storage_account.issuer[0].id
  container_access_type = "blob"
}

resource "azurerm_storage_blob" "issuer" {
  for_each = local.issuer_documents

  name                   = ".well-known/${each.key}"
  storage_account_name   = azurerm_storage_account.issuer[0].name
  storage_container_name = azurerm_storage_container.issuer[0].name
  type                   = "Block"
  content_type           = "application/json"
  source_content         = each.value

  # With this, a key that someone else has published there shows as drift.
  content_md5 = md5(each.value)
}
