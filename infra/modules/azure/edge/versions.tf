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
  features {
    # No backup opens without the key in the vault.
    key_vault {
      purge_soft_delete_on_destroy = false
    }
  }
}
