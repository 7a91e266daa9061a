variable "operators" {
  description = "The ranges from which people may reach the hub's operator port."
  type        = set(string)
  validation {
    condition     = length(var.operators) > 0 && alltrue([for range in var.operators : can(cidrnetmask(range))])
    error_message = "Name at least one IPv4 range, like 203.0.113.7/32."
  }
}

variable "programs" {
  description = "`postern` and `tofu` for Linux, each in S3. An instance runs neither unless its checksum is right. Backups go to the bucket of `postern`."
  type        = map(object({ url = string, sha256 = string }))
  validation {
    condition = toset(keys(var.programs)) == toset(["postern", "tofu"]) && alltrue([
      for it in values(var.programs) : can(regex("^s3://[A-Za-z0-9/._-]+ [0-9a-f]{64}$", "${it.url} ${it.sha256}"))
    ])
    error_message = "Give `postern` and `tofu`, each with a plain s3:// URL and a SHA-256 in hexadecimal."
  }
}

variable "name" {
  description = "Tells edges in one account apart."
  type        = string
  default     = "postern"
  validation {
    condition     = can(regex("^[a-z0-9]([a-z0-9-]{0,22}[a-z0-9])?$", var.name))
    error_message = "A name is up to 24 of a-z, 0-9 and inner hyphens."
  }
}

variable "range" {
  description = "The VPC's addresses. No cluster's may overlap them."
  type        = string
  default     = "10.10.0.0/24"
  validation {
    condition     = try(cidrsubnet(var.range, 0, 0) == var.range, false) && can(regex("^[0-9.]+/(1[6-9]|2[0-4])$", var.range))
    error_message = "The range is a whole IPv4 range from /16 to /24."
  }
}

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

variable "database_port" {
  description = "The port in that URL, which the hubs' security group lets out."
  type        = number
  default     = 5432
  validation {
    condition     = var.database_port >= 1 && var.database_port <= 65535 && floor(var.database_port) == var.database_port
    error_message = "A port is from 1 to 65535."
  }
}

variable "arch" {
  description = "That of `programs`."
  type        = string
  default     = "amd64"
  validation {
    condition     = contains(["amd64", "arm64"], var.arch)
    error_message = "The architecture is amd64 or arm64."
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

variable "hub_settings" {
  description = "More of the hubs' POSTERN_* variables. They are in user-data, which is no secret."
  type        = map(string)
  default     = {}
  validation {
    condition     = alltrue([for name, value in var.hub_settings : can(regex("^POSTERN_[A-Z_]+=[A-Za-z0-9_+=.,:@/-]+$", "${name}=${value}"))])
    error_message = "A name is like POSTERN_LOG_LEVEL, and a value has only letters, digits and _+=.,:@/-."
  }
}

variable "gateway_settings" {
  description = "The same for the gateways."
  type        = map(string)
  default     = {}
  validation {
    condition     = alltrue([for name, value in var.gateway_settings : can(regex("^POSTERN_[A-Z_]+=[A-Za-z0-9_+=.,:@/-]+$", "${name}=${value}"))])
    error_message = "A name is like POSTERN_LOG_LEVEL, and a value has only letters, digits and _+=.,:@/-."
  }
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
