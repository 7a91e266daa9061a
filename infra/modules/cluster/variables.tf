variable "name" {
  description = "The cluster's name."
  type        = string
  validation {
    condition     = can(regex("^[a-z0-9]([a-z0-9-]{0,46}[a-z0-9])?$", var.name))
    error_message = "A name is up to 48 of a-z, 0-9 and inner hyphens."
  }
}

variable "zones" {
  description = "Availability zones of the provider's region, like eu-west-1a."
  type        = set(string)
  validation {
    condition     = length(var.zones) > 0 && alltrue([for zone in var.zones : can(regex("^[a-z]+(-[a-z]+)+-[0-9]+[a-g]$", zone))])
    error_message = "Name at least one availability zone, each like eu-west-1a."
  }
}

variable "image" {
  description = "An AMI of Talos with Postern's agent, from `postern image ami`."
  type        = string
}

variable "user_data" {
  description = "What `postern user-data` prints for any of the cluster's groups. It holds no secret."
  type        = string
}

variable "edge" {
  description = "The `edge` output of the edge module, which is in the same account and region."
  type = object({
    vpc_id                    = string
    range                     = string
    route_table_id            = string
    subnet_ids                = list(string)
    hub_addresses             = list(string)
    hub_security_group_id     = string
    gateway_addresses         = list(string)
    gateway_security_group_id = string
  })
  default = null
}

variable "range" {
  description = "The VPC's addresses."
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

variable "control" {
  description = "The pool of control planes."
  type = object({
    name           = optional(string, "control")
    size           = optional(number, 3)
    instance_types = optional(list(string), ["m6i.large"])
    disk_size      = optional(number, 50)
    image          = optional(string)
  })
  default = {}
  validation {
    condition     = contains([1, 3, 5, 7], var.control.size)
    error_message = "There are 1, 3, 5 or 7 control planes: an even number survives no more failures than one fewer."
  }
}

variable "workers" {
  description = "The pools of workers, by name. Between `min` and `max` a pool's size is an autoscaler's business, and `labels` and `taints` tell it what a new node will have."
  type = map(object({
    min            = optional(number, 2)
    max            = optional(number)
    instance_types = optional(list(string), ["m6i.large"])
    spot           = optional(bool, false)
    disk_size      = optional(number, 50)
    image          = optional(string)
    labels         = optional(map(string), {})
    taints         = optional(map(string), {})
  }))
  default = { workers = {} }
  validation {
    condition     = !contains(keys(var.workers), var.control.name)
    error_message = "A pool of workers has the control planes' name."
  }
}

variable "direct" {
  description = "Ranges outside the VPC that nodes may reach without the tunnel."
  type        = list(string)
  default     = []
}

variable "routes" {
  description = "For each range of `direct`, the transit gateway or peering connection that leads there."
  type        = map(string)
  default     = {}
  validation {
    condition     = alltrue([for range, target in var.routes : contains(var.direct, range) && can(regex("^(tgw|pcx)-", target))])
    error_message = "Each route is from a range of `direct` to an id that starts with tgw- or pcx-."
  }
}

variable "ingress" {
  description = "For each TCP port that a public load balancer opens in the edge, the workers' node port behind it."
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

variable "permissions_boundary" {
  description = "The ARN of a policy that bounds the nodes' roles."
  type        = string
  default     = null
}

variable "workload_identity" {
  description = "For a cluster with `workloadIdentity`: the URL and the two files that `postern infra issuer --cluster` gives."
  type        = object({ issuer = string, discovery = string, keys = string })
  default     = null
}
