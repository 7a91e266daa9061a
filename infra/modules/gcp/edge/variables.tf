variable "project" {
  description = "The id of the provider's project, which holds the clusters too."
  type        = string
}

variable "database_secret" {
  description = "A secret in Secret Manager that holds the URL of an empty PostgreSQL database, and on further lines any CA certificates for it. The store moves there for good."
  type        = string
  default     = null

  validation {
    condition     = var.database_secret == null || can(regex("^projects/[a-z0-9-]+/secrets/[A-Za-z0-9_-]+$", var.database_secret))
    error_message = "Name a secret like projects/PROJECT/secrets/NAME, and never give the database's URL itself."
  }
}

variable "hub_secrets" {
  description = "For POSTERN_WEBHOOK_URL, and for each of the hubs' variables that names a file, the secret in Secret Manager that holds it."
  type        = map(string)
  default     = {}

  validation {
    condition     = alltrue([for name, secret in var.hub_secrets : can(regex("^POSTERN_[A-Z_]+=projects/[a-z0-9-]+/secrets/[A-Za-z0-9_-]+$", "${name}=${secret}"))])
    error_message = "Name a secret like projects/PROJECT/secrets/NAME, and never give the value itself."
  }
}
