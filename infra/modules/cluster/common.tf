# The variables that are the same in every cloud.

variable "name" {
  description = "The cluster's name."
  type        = string
  validation {
    condition     = can(regex("^[a-z0-9]([a-z0-9-]{0,46}[a-z0-9])?$", var.name))
    error_message = "A name is up to 48 of a-z, 0-9 and inner hyphens."
  }
}

variable "user_data" {
  description = "What `postern user-data` prints for any of the cluster's groups. It holds no secret."
  type        = string
}

variable "range" {
  description = "The network's addresses."
  type        = string
  default     = "10.20.0.0/16"
  validation {
    condition     = try(cidrsubnet(var.range, 0, 0) == var.range, false) && can(regex("^[0-9.]+/(1[6-9]|20)$", var.range))
    error_message = "The range is a whole IPv4 range from /16 to /20."
  }
  validation {
    # Two ranges overlap if they start at the same address once both are cut to the shorter prefix.
    condition = alltrue([
      for other in concat(var.direct, var.edge[*].range) : try(length(distinct([
        for cidr in [var.range, other] : cidrhost("${split("/", cidr)[0]}/${min(split("/", var.range)[1], split("/", other)[1])}", 0)
      ])) == 2, false)
    ])
    error_message = "The range overlaps the edge's, or one of `direct`."
  }
}

variable "egress" {
  description = "`tunnel` has no way out but Postern's gateway. `nat` and `public` are for `egress.mode: bypass`."
  type        = string
  default     = "tunnel"
  validation {
    condition     = contains(["nat", "public"], var.egress) || (var.egress == "tunnel" && var.edge != null)
    error_message = "Egress is \"nat\", \"public\", or \"tunnel\" with an `edge`."
  }
}

variable "direct" {
  description = "Ranges outside the network that nodes may reach without the tunnel."
  type        = list(string)
  default     = []
}

variable "ingress" {
  description = "For each TCP port that a public load balancer opens, the workers' node port behind it."
  type        = map(number)
  default     = {}
  validation {
    condition     = length(var.ingress) == 0 || var.edge != null
    error_message = "Ingress needs an `edge`."
  }
  validation {
    condition     = alltrue([for port in values(var.ingress) : port >= 30000 && port <= 32767])
    error_message = "A node port is from 30000 to 32767."
  }
}

variable "workload_identity" {
  description = "For a cluster with `workloadIdentity`: the URL and the two files that `postern infra issuer --cluster` gives."
  type        = object({ issuer = string, discovery = string, keys = string })
  default     = null
}
