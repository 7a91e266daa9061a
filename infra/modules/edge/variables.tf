variable "zone" {
  description = "The zone of the first hub and gateway, if not the alphabetically first of `zones`, or else of the region. It is fixed once they are made."
  type        = string
  default     = null
}

variable "zones" {
  description = "Availability zones, like eu-west-1a. Each gets a gateway, and with `database_secret` a hub. `zone` is always among them."
  type        = set(string)
  default     = []
  validation {
    condition     = alltrue([for zone in var.zones : can(regex("^[a-z]+(-[a-z]+)+-[0-9]+[a-g]$", zone))])
    error_message = "Each zone is like eu-west-1a, with a letter from a to g."
  }
}

variable "database_secret" {
  description = "The ARN of a secret in this region's Secrets Manager that holds the URL of an empty PostgreSQL database, and on further lines any CA certificates for it. The store moves there for good."
  type        = string
  default     = null
  validation {
    condition     = var.database_secret == null || can(regex("^arn:[a-z-]+:secretsmanager:[a-z0-9-]+:[0-9]{12}:secret:[A-Za-z0-9/_+=.@-]+-[A-Za-z0-9]{6}$", var.database_secret))
    error_message = "Give the whole ARN of a secret in Secrets Manager, and never the URL itself."
  }
}

variable "instance_types" {
  description = "By default t3.medium and c6i.large, or on arm64 t4g.medium and c7g.large."
  type        = object({ hub = optional(string), gateway = optional(string) })
  default     = {}
}

variable "image" {
  description = "An AMI like Debian 13's, if not the latest of those."
  type        = string
  default     = null
}

variable "iam_name" {
  description = "What the names of its IAM roles start with, if an edge in another region has taken `name`."
  type        = string
  default     = null
}

variable "hub_secrets" {
  description = "For POSTERN_WEBHOOK_URL, and for each of the hubs' variables that names a file, the ARN of the secret that holds it."
  type        = map(string)
  default     = {}
  validation {
    condition = alltrue([
      for name, arn in var.hub_secrets : can(regex("^POSTERN_[A-Z_]+=arn:[a-z-]+:secretsmanager:[A-Za-z0-9_+=.:@/-]+$", "${name}=${arn}"))
    ])
    error_message = "Give the ARN of a secret in Secrets Manager, and never the value itself."
  }
  validation {
    condition = alltrue([
      for pair in [["POSTERN_TLS_CERT", "POSTERN_TLS_KEY"], ["POSTERN_WEBHOOK_URL", "POSTERN_WEBHOOK_SECRET_FILE"]] :
      length(setintersection(pair, keys(var.hub_secrets))) != 1
    ])
    error_message = "A certificate needs its key, and a webhook its secret."
  }
}
