# The variables that are the same in every cloud.

variable "operators" {
  description = "The ranges from which people may reach the hub's operator port."
  type        = set(string)
  validation {
    condition     = length(var.operators) > 0 && alltrue([for range in var.operators : can(cidrnetmask(range))])
    error_message = "Name at least one IPv4 range, like 203.0.113.7/32."
  }
}

variable "programs" {
  description = "`postern` and `tofu` for Linux, each in the cloud's own storage. An instance runs neither unless its checksum is right. Backups go to the bucket of `postern`."
  type        = map(object({ url = string, sha256 = string }))
  validation {
    condition = toset(keys(var.programs)) == toset(["postern", "tofu"]) && alltrue([
      for it in values(var.programs) : can(regex("^(s3|gs|az)://[A-Za-z0-9/._-]+ [0-9a-f]{64}$", "${it.url} ${it.sha256}"))
    ])
    error_message = "Give `postern` and `tofu`, each with a plain s3://, gs:// or az:// URL and a SHA-256 in hexadecimal."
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
  description = "The network's addresses. No cluster's may overlap them."
  type        = string
  default     = "10.10.0.0/24"
  validation {
    condition     = try(cidrsubnet(var.range, 0, 0) == var.range, false) && can(regex("^[0-9.]+/(1[6-9]|2[0-4])$", var.range))
    error_message = "The range is a whole IPv4 range from /16 to /24."
  }
}

variable "database_port" {
  description = "The port in that URL, which the hubs' firewall lets out."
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
