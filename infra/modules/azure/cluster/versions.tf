terraform {
  required_version = ">= 1.10"

  required_providers {
    azurerm = {
      source  = "hashicorp/azurerm"
      version = "~> 4.74"
    }
  }
}

provider "azurerm" {
  # The hub may not register providers, nor use a storage account's keys.
  resource_provider_registrations = "none"
  storage_use_azuread             = true

  features {
    # By default a new image or size reimages every instance in turn, and so wipes etcd.
    virtual_machine_scale_set {
      roll_instances_when_required = false
      reimage_on_manual_upgrade    = false
    }
  }
}
