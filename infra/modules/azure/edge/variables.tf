variable "resource_group" {
  description = "The name of the resource group that holds the edge, the images, and the storage account of `programs`. That account needs the container edge-NAME, for backups."
  type        = string
}

variable "cluster_resource_groups" {
  description = "The names of the resource groups in which the hub may make clusters. They must exist."
  type        = set(string)

  validation {
    condition     = length(var.cluster_resource_groups) > 0 && !contains(var.cluster_resource_groups, var.resource_group)
    error_message = "Name at least one resource group, and not the edge's own, where the hub could change itself."
  }
}

variable "database_secret" {
  description = "A secret in the edge's vault that holds the URL of an empty PostgreSQL database, and on further lines any CA certificates for it. The store moves there for good."
  type        = string
  default     = null

  validation {
    condition     = var.database_secret == null || can(regex("^https://[a-z0-9-]+[.]vault[.]azure[.]net/secrets/[A-Za-z0-9-]+$", var.database_secret))
    error_message = "Name a secret like https://VAULT.vault.azure.net/secrets/NAME, and never give the database's URL itself."
  }
}

variable "hub_secrets" {
  description = "For POSTERN_WEBHOOK_URL, and for each of the hubs' variables that names a file, the secret in the edge's vault that holds it."
  type        = map(string)
  default     = {}

  validation {
    condition     = alltrue([for name, secret in var.hub_secrets : can(regex("^POSTERN_[A-Z_]+=https://[a-z0-9-]+[.]vault[.]azure[.]net/secrets/[A-Za-z0-9-]+$", "${name}=${secret}"))])
    error_message = "Name a secret like https://VAULT.vault.azure.net/secrets/NAME, and never give the value itself."
  }
}
