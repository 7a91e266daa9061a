variable "zones" {
  description = "Availability zones of the provider's region, like eu-west-1a."
  type        = set(string)
  validation {
    condition     = length(var.zones) > 0 && alltrue([for zone in var.zones : can(regex("^[a-z]+(-[a-z]+)+-[0-9]+[a-g]$", zone))])
    error_message = "Name at least one availability zone, each like eu-west-1a."
  }
}

variable "image" {
  description = "An AMI of Talos with Postern's agent, from `postern image upload`."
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

variable "routes" {
  description = "For each range of `direct`, the transit gateway or peering connection that leads there."
  type        = map(string)
  default     = {}
  validation {
    condition     = alltrue([for range, target in var.routes : contains(var.direct, range) && can(regex("^(tgw|pcx)-", target))])
    error_message = "Each route is from a range of `direct` to an id that starts with tgw- or pcx-."
  }
}

variable "permissions_boundary" {
  description = "The ARN of a policy that bounds the nodes' roles."
  type        = string
  default     = null
}
