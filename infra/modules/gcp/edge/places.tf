# Where an edge's hubs and gateways are, in a cloud whose subnets span zones.

variable "zone" {
  description = "The zone of the first hub and gateway, like europe-west1-b or westeurope-1. It must not change."
  type        = string
}

variable "zones" {
  description = "Each gets a gateway, and with `database_secret` a hub. `zone` is always among them."
  type        = set(string)
  default     = []

  validation {
    condition     = length(distinct([for zone in setunion(var.zones, [var.zone]) : try(regex("^(.+)-[a-g1-4]$", zone)[0], "")])) == 1 && alltrue([for zone in setunion(var.zones, [var.zone]) : can(regex("-[a-g1-4]$", zone))])
    error_message = "Name zones of one region, each like europe-west1-b on GCP, or westeurope-1 on Azure."
  }
}

variable "instance_types" {
  description = "The hubs' and the gateways', if not the small ones in instances.tf."
  type        = object({ hub = optional(string), gateway = optional(string) })
  default     = {}
}

variable "image" {
  description = "An image like Debian 13's, if not the latest of those."
  type        = string
  default     = null
}

locals {
  region = substr(var.zone, 0, length(var.zone) - 2)
  roles  = toset(["hub", "gateway"])

  # `hub` and `gateway` are in the first zone, and `hub-c` and so on in the others. An address follows from the zone's
  # ending, so that adding a zone moves no other.
  endings = { for zone in setsubtract(var.zones, [var.zone]) : zone => substr(zone, -1, 1) }
  places = merge([for role, number in { hub = 10, gateway = 11 } : merge(
    { (role) = { role = role, zone = var.zone, address = cidrhost(local.subnet, number) } },
    { for zone, ending in local.endings : "${role}-${ending}" => {
      role = role, zone = zone, address = cidrhost(local.subnet, number + 2 + 2 * index(split("", "abcdefg1234"), ending))
    } },
  )]...)

  # The rest of the range is free for a database.
  subnet = cidrsubnet(var.range, 1, 0)

  has_database = var.database_secret != null
  gateways     = { for key, it in local.places : key => it if it.role == "gateway" }
  hubs         = { for key, it in local.places : key => it if key == "hub" || (it.role == "hub" && local.has_database) }
  machines     = merge(local.hubs, local.gateways)

  types = { for role in local.roles : role => coalesce(var.instance_types[role], local.usual_types[var.arch][role]) }

  # Metrics need no sign-in, so only the operators' addresses may read them.
  operator_ports = { for role, settings in { hub = var.hub_settings, gateway = var.gateway_settings } : role => concat(
    role == "hub" ? ["8443"] : [],
    regexall("[0-9]+$", lookup(settings, "POSTERN_METRICS_LISTEN", "")),
  ) }
}
