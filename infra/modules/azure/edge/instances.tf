locals {
  usual_types = {
    amd64 = { hub = "Standard_D2ls_v5", gateway = "Standard_D2ls_v5" }
    arm64 = { hub = "Standard_D2pls_v5", gateway = "Standard_D2pls_v5" }
  }

  storage_account = split("/", var.programs.postern.url)[2]

  # What startup.tf needs of a cloud.
  public_addresses = { for key, address in azurerm_public_ip.this : key => address.ip_address }
  volumes          = { for key in keys(local.machines) : key => 0 }
  storage          = { for folder in ["backups", "archive"] : folder => "az://${local.storage_account}/edge-${var.name}/${folder}" }
  cloud_settings   = { for role, identity in azurerm_user_assigned_identity.this : role => { AZURE_CLIENT_ID = identity.client_id } }

  secrets = { for name, vault in { key = "hub", admin = "hub", join = "join" } :
    name => "https://${azurerm_key_vault.this[vault].name}.vault.azure.net/secrets/${name}"
  }
}

resource "azurerm_managed_disk" "data" {
  for_each = local.machines

  name                 = "${var.name}-${each.key}-data"
  resource_group_name  = var.resource_group
  location             = local.region
  zone                 = substr(each.value.zone, -1, 1)
  storage_account_type = "StandardSSD_LRS"
  create_option        = "Empty"
  disk_size_gb         = each.value.role == "hub" ? 32 : 16
  tags                 = local.tags

  network_access_policy         = "DenyAll"
  public_network_access_enabled = false
}

# Its id is new with each edge. A vault's name is global, and a deleted vault keeps it.
resource "terraform_data" "edge" {}

# The first hub fills these at its first start, so no secret is ever in a plan or a state. Gateways read only `join`.
resource "azurerm_key_vault" "this" {
  for_each = toset(["hub", "join"])

  name                       = "${each.key}-${substr(sha256(terraform_data.edge.id), 0, 16)}"
  resource_group_name        = var.resource_group
  location                   = local.region
  tenant_id                  = data.azurerm_client_config.this.tenant_id
  sku_name                   = "standard"
  rbac_authorization_enabled = true
  tags                       = local.tags
}

# Azure restarts a machine whose host fails, with the same disks and addresses. So it needs no scale set.
resource "azurerm_linux_virtual_machine" "this" {
  for_each = local.machines

  name                  = "${var.name}-${each.key}"
  resource_group_name   = var.resource_group
  location              = local.region
  zone                  = substr(each.value.zone, -1, 1)
  size                  = local.types[each.value.role]
  network_interface_ids = [azurerm_network_interface.this[each.key].id]
  source_image_id       = var.image
  custom_data           = base64encode(local.user_data[each.key])
  tags                  = local.tags

  # An extension would run any command as root.
  allow_extension_operations = false
  admin_username             = local.no_user

  admin_ssh_key {
    username   = local.no_user
    public_key = local.no_key
  }

  identity {
    type         = "UserAssigned"
    identity_ids = [azurerm_user_assigned_identity.this[each.value.role].id]
  }

  os_disk {
    caching              = "ReadWrite"
    storage_account_type = "StandardSSD_LRS"
  }

  dynamic "source_image_reference" {
    for_each = var.image == null ? [var.arch == "arm64" ? "13-arm64" : "13-gen2"] : []

    content {
      publisher = "Debian"
      offer     = "debian-13"
      sku       = source_image_reference.value
      version   = "latest"
    }
  }

  boot_diagnostics {}

  lifecycle {
    replace_triggered_by = [terraform_data.release[each.key]]

    precondition {
      condition     = alltrue([for secret in concat(var.database_secret[*], values(var.hub_secrets)) : dirname(secret) == dirname(local.secrets.key)])
      error_message = "The hub reads secrets only from the vault that holds the output `key_secret`."
    }
  }

  depends_on = [azurerm_network_interface_security_group_association.this, azurerm_role_assignment.this]
}

resource "azurerm_virtual_machine_data_disk_attachment" "data" {
  for_each = local.machines

  virtual_machine_id = azurerm_linux_virtual_machine.this[each.key].id
  managed_disk_id    = azurerm_managed_disk.data[each.key].id
  lun                = local.volumes[each.key]
  caching            = "None"
}
