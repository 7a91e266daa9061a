# A cluster's pools and zones, in a cloud whose groups and subnets span zones.

variable "zones" {
  description = "Zones of one region, like europe-west1-b or westeurope-1."
  type        = set(string)

  validation {
    condition     = length(distinct([for zone in var.zones : try(regex("^(.+)-[a-g1-4]$", zone)[0], "")])) == 1 && alltrue([for zone in var.zones : can(regex("-[a-g1-4]$", zone))])
    error_message = "Name zones of one region, each like europe-west1-b on GCP, or westeurope-1 on Azure."
  }
}

variable "image" {
  description = "An image of Talos with Postern's agent, from `postern image upload`."
  type        = string
}

variable "edge" {
  description = "The `edge` output of the edge module, which is in the same account and region."
  type        = object({ network_id = string, range = string, hub_addresses = list(string), gateway_addresses = list(string) })
  default     = null
}

variable "control" {
  description = "The pool of control planes."
  type = object({
    name           = optional(string, "control")
    size           = optional(number, 3)
    instance_types = optional(list(string))
    disk_size      = optional(number, 50)
    image          = optional(string)
  })
  default = {}

  validation {
    condition     = contains([1, 3, 5, 7], var.control.size)
    error_message = "There are 1, 3, 5 or 7 control planes."
  }
}

variable "workers" {
  description = "The pools of workers, by name. The hub keeps a pool's size from `min` to `max`, and within those it is an autoscaler's business."
  type = map(object({
    min            = optional(number, 2)
    max            = optional(number)
    instance_types = optional(list(string))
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

  validation {
    condition     = alltrue([for name in concat(keys(var.workers), [var.control.name]) : length("postern-${var.name}-${name}") <= 48])
    error_message = "A group's name, postern-CLUSTER-POOL, would have over 48 characters."
  }
}

locals {
  title  = "postern-${var.name}"
  region = substr(sort(var.zones)[0], 0, length(sort(var.zones)[0]) - 2)

  is_isolated      = var.egress == "tunnel"
  node_subnet      = cidrsubnet(var.range, 1, 0)
  endpoint_address = cidrhost(var.range, 10)

  # With discovery off, a worker gets its Talos certificate through the endpoint too.
  control_ports = toset(["6443", "50001"])
  node_ports    = toset([for port in values(var.ingress) : tostring(port)])

  # Until a node has its config, whoever reaches this port owns it.
  talos_port = 50000

  pools = { for name, pool in merge(
    { for name, pool in var.workers : name => merge(pool, { is_control = false, max = coalesce(pool.max, pool.min) }) },
    { (var.control.name) = merge(var.control, { is_control = true, min = var.control.size, max = var.control.size, spot = false }) },
    ) : name => merge(pool, {
      group = "${local.title}-${name}"
      image = coalesce(pool.image, var.image)
      type  = one(coalesce(pool.instance_types, local.usual_types))
  }) }
}
